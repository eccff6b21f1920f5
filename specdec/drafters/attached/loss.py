"""The attached drafter's teacher-forced pass over a batch, its losses, and its validation metric.

Every target position is an anchor, so one pass trains a draft from each of them.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.drafters.attached.model import RECENT_TOKENS, AttachedModel
from specdec.drafters.attached.pointer_generator import NO_TOKEN, CopyCandidates, ExtendedVocabulary
from specdec.model.attention import GivenMask, Mask
from specdec.model.blocks import Ragged
from specdec.model.layers import Context

# A sampled softmax over about this many tokens keeps the output layer from dominating the cost.
_SAMPLED_TOKENS = 384
# Keeps the loss finite for a target that is neither a frequent token nor a copy candidate.
_LEAST_PROBABILITY = 1e-9
# In bfloat16 a CPU compiles a kernel for each new shape of a product, which takes as long as the
# product does. So shapes are kept to multiples of this many rows.
ROW_STEP = 128


@dataclass
class Example:
    """A source and its target, with the verifier's states. A `Batch` concatenates several."""

    # [source tokens], as ids in the target dictionary, and [source tokens, verifier width].
    source: Tensor
    encoder_states: Tensor
    # The same for the target. Each state is the one that chose its token.
    target: Tensor
    decoder_states: Tensor


@dataclass
class Batch(Example):
    source_lengths: list[int]
    target_lengths: list[int]

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Batch":
        fields = zip(*(vars(example).values() for example in examples), strict=True)
        source, encoder_states, target, decoder_states = map(torch.cat, fields)
        return cls(
            source,
            encoder_states.float(),
            target,
            decoder_states.float(),
            [len(example.source) for example in examples],
            [len(example.target) for example in examples],
        )


class _Layout(Ragged):
    """Pads by one flat index, which is several times faster to differentiate than two."""

    @cached_property
    def _cells(self) -> Tensor:
        return self.rows * self.shape[1] + self.columns

    def pad(self, flat: Tensor) -> Tensor:
        padded = flat.new_zeros(self.shape[0] * self.shape[1], *flat.shape[1:])
        return padded.index_copy_(0, self._cells, flat).unflatten(0, self.shape)

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1).index_select(0, self._cells)


class Queries:
    """A block of queries at every position of the targets, all laid out for one pass.

    The query at depth 0 of a block is its anchor. Later blocks see only that query, just as the KV
    cache keeps only anchors in decoding.
    """

    def __init__(self, targets: Ragged, block_size: int, decay: float = 1.0) -> None:
        """Each depth is trained `decay` times as often as the one before it.

        Cutting blocks short at random weights the loss towards the early depths, and also saves
        computing the later ones.
        """
        device = targets.rows.device
        sizes = (targets.rows.bincount()[targets.rows] - targets.columns).clamp(max=block_size)
        if decay < 1:
            drawn = (1 - torch.rand(len(sizes), device=device)).log() / math.log(decay)
            sizes = _with_round_sum(sizes.minimum(1 + drawn.long()))
        # [queries] each. `anchors` and `predicted` index the concatenated target tokens.
        self.anchors = torch.repeat_interleave(sizes)
        firsts = sizes.cumsum(0) - sizes
        self.depths = torch.arange(len(self.anchors), device=device) - firsts[self.anchors]
        self.predicted = self.anchors + self.depths
        self.positions = targets.columns[self.predicted]
        self.layout = _Layout(targets.rows[self.anchors].bincount().tolist(), device)

    def visible(self) -> Tensor:
        """[examples, longest, longest]: a query sees earlier anchors, and its block causally."""
        anchors, depths = self.layout.pad(self.anchors), self.layout.pad(self.depths)
        is_visible = (depths[:, None] == 0) | (anchors[:, None] == anchors[:, :, None])
        return is_visible.tril()


def _with_round_sum(sizes: Tensor) -> Tensor:
    """Shorten some blocks by one query, so that the total is a multiple of `ROW_STEP`."""
    longer = (sizes > 1).nonzero()[:, 0]
    if (excess := int(sizes.sum()) % ROW_STEP) > len(longer) // 2:  # a tiny batch stays as it is
        return sizes
    sizes[longer[torch.randperm(len(longer), device=sizes.device)[:excess]]] -= 1
    return sizes


@dataclass(frozen=True)
class Prediction:
    queries: Queries
    # [queries]: the tokens to predict.
    targets: Tensor
    # [queries, width] and [queries, copy candidates]
    states: Tensor
    copy_logits: Tensor
    candidates: CopyCandidates


def predict(
    model: AttachedModel,
    embedding: Tensor,
    batch: Batch,
    shortlist: tuple[Tensor, Tensor],
    decay: float = 1.0,
) -> Prediction:
    """Run the drafter with teacher forcing, since no token after a wrong one is accepted anyway."""
    sources = _Layout(batch.source_lengths, batch.source.device)
    targets = _Layout(batch.target_lengths, batch.target.device)
    queries = Queries(targets, model.config.block_size, decay)
    keys_values, candidates = model.read_sources(
        embedding, batch.source, batch.encoder_states, shortlist, sources
    )

    # [tokens, RECENT_TOKENS] each: where the tokens before each one are, and whether they exist.
    steps = torch.arange(1, RECENT_TOKENS + 1, device=batch.target.device)
    earlier = (torch.arange(len(batch.target), device=steps.device)[:, None] - steps).clamp(min=0)
    exists = targets.columns[:, None] >= steps
    embedded = F.embedding(earlier, model.embed(embedding, batch.target)) * exists[..., None]
    recent = model.read_recent(batch.target[earlier].where(exists, NO_TOKEN), embedded)
    anchors = model.anchors(batch.decoder_states.roll(1, dims=0), embedded[:, 0], exists[:, 0])
    positions = queries.layout.pad(queries.positions)
    context = Context(
        GivenMask(queries.layout, model.attention_bias(queries.visible(), positions, positions)),
        source=torch.stack([sources.pad(memory).movedim(1, 3) for memory in keys_values]),
        source_mask=Mask(queries.layout, sources.lengths),
    )
    hidden = model.backbone(
        F.embedding(queries.anchors, anchors), queries.depths, queries.positions, context
    )
    states, copy_logits = model.head(
        hidden,
        F.embedding(queries.predicted, recent),
        _target_coverage(candidates, batch.target, targets).index_select(0, queries.predicted),
        candidates,
        queries.layout,
    )
    return Prediction(queries, batch.target[queries.predicted], states, copy_logits, candidates)


def token_loss(model: AttachedModel, embedding: Tensor, prediction: Prediction) -> Tensor:
    """The summed negative log-likelihood of the targets. Training uses a sampled softmax."""
    vocabulary, targets = model.vocabulary, prediction.targets
    is_needed = torch.isin(vocabulary, targets)
    needed, count = int(is_needed.sum()), len(vocabulary)
    if model.training:
        count = min(round((needed + _SAMPLED_TOKENS) / ROW_STEP) * ROW_STEP, count)
    used = (is_needed + torch.rand(len(vocabulary), device=targets.device)).topk(count).indices
    tokens, rate = vocabulary[used], max(count - needed, 1) / max(len(vocabulary) - needed, 1)
    # Correct for sampling: each sampled token stands for 1 / rate tokens.
    bias = (model.vocabulary_bias - math.log(rate) * ~is_needed)[used]
    logits = F.linear(prediction.states, model.output_vectors(embedding, tokens), bias)

    probs = torch.cat([logits, prediction.copy_logits], dim=1).float().softmax(dim=1)
    layout, candidate_ids = prediction.queries.layout, prediction.candidates.tokens.flatten(1)
    is_right_copy = candidate_ids.index_select(0, layout.rows) == targets[:, None]
    is_right = torch.cat([tokens == targets[:, None], is_right_copy], dim=1)
    return -((probs * is_right).sum(dim=1) + _LEAST_PROBABILITY).log().sum()


def state_loss(
    model: AttachedModel, predictor: nn.Module, batch: Batch, prediction: Prediction
) -> Tensor:
    """The summed error of predicting the verifier's decoder state from each query's final state.

    This is EAGLE's feature regression. A state carries far more information than the token that it
    chose, which helps when there are few examples.
    """
    states = model.decoder_input.standardized(batch.decoder_states)[prediction.queries.predicted]
    return (
        F.mse_loss(predictor(prediction.states).float(), states, reduction="sum") / states.shape[1]
    )


def count_passes(
    model: AttachedModel, embedding: Tensor, prediction: Prediction, lengths: list[int]
) -> int:
    """The passes that strict decoding needs for the targets, if each draft is a full chain."""
    queries, table = prediction.queries, model.output_vectors(embedding, model.vocabulary)
    _, guesses = ExtendedVocabulary.of(model.vocabulary, prediction.candidates).top_k(
        F.linear(prediction.states, table, model.vocabulary_bias),
        prediction.copy_logits,
        queries.layout.rows,
        count=1,
    )
    is_right = guesses.new_zeros(sum(lengths), model.config.block_size)
    is_right[queries.anchors, queries.depths] = (guesses[:, 0] == prediction.targets).long()
    passes = 0
    for kept in is_right.cumprod(dim=1).sum(dim=1).cpu().split(lengths):
        written = 0
        while written < len(kept):
            written += int(kept[written]) + 1
            passes += 1
    return passes


@torch.no_grad()
def _target_coverage(candidates: CopyCandidates, tokens: Tensor, layout: Ragged) -> Tensor:
    """The coverage before each target token: [tokens, channels, longest source]."""
    coverage = [candidates.empty_coverage()]
    for column in layout.pad(tokens).T[:-1]:
        coverage.append(candidates.update_coverage(coverage[-1], column, slice(None)))
    return layout.unpad(torch.stack(coverage, dim=1))
