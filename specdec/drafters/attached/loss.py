"""The attached drafter's training batches, its loss, and its tokens per pass in validation."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.drafters.attached.model import RECENT_TOKENS, AttachedModel
from specdec.drafters.attached.pointer import Choices, Offers
from specdec.model.layers import Context
from specdec.model.ragged import Ragged, padding_bias


@dataclass
class Example:
    """One example, or several end to end."""

    # [source tokens], by their ids in the output's dictionary, and [source tokens, verifier width].
    source: Tensor
    encoder_states: Tensor
    # The same for the output. Each state is the one that chose its token.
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


class Queries:
    """A block of queries at every position of the targets, all laid out for one pass.

    The query at place 0 of a block is its anchor. It stands for the position in later blocks, as
    it does in the cache when decoding.
    """

    def __init__(self, targets: Ragged, block_size: int, decay: float = 1.0) -> None:
        """Below 1, each place is trained `decay` times as often as the one before it.

        That weighs the loss to the early places, and spends no time on what weighs little.
        """
        device = targets.rows.device
        sizes = (targets.rows.bincount()[targets.rows] - targets.columns).clamp(max=block_size)
        if decay < 1:
            drawn = (1 - torch.rand(len(sizes), device=device)).log() / math.log(decay)
            sizes = sizes.minimum(1 + drawn.long())
        # [queries] each. `anchors` and `predicted` index the targets' tokens, end to end.
        self.anchors = torch.repeat_interleave(sizes)
        firsts = sizes.cumsum(0) - sizes
        self.places = torch.arange(len(self.anchors), device=device) - firsts[self.anchors]
        self.predicted = self.anchors + self.places
        self.positions = targets.columns[self.predicted]
        self.layout = Ragged(targets.rows[self.anchors].bincount().tolist(), device)

    def visible(self) -> Tensor:
        """[rows, longest, longest]: a query sees earlier anchors, and its block up to itself."""
        anchors, places = self.layout.pad(self.anchors), self.layout.pad(self.places)
        in_sight = (places[:, None] == 0) | (anchors[:, None] == anchors[:, :, None])
        return in_sight.tril()


# The output layer would cost more than all the rest, so training samples this many of its rows.
_SAMPLED_TOKENS = 384
# For a token that is neither frequent nor offered. It has no gradient.
_LEAST_PROBABILITY = 1e-9


@dataclass(frozen=True)
class Prediction:
    queries: Queries
    # [queries]: the right tokens.
    targets: Tensor
    # [queries, width] and [queries, offers]
    states: Tensor
    offer_logits: Tensor
    offers: Offers


def predict(
    model: AttachedModel,
    embedding: Tensor,
    batch: Batch,
    glosses: tuple[Tensor, Tensor],
    decay: float = 1.0,
) -> Prediction:
    """The head is given the right tokens before each place: after a wrong one, nothing is kept."""
    sources = Ragged(batch.source_lengths, batch.source.device)
    targets = Ragged(batch.target_lengths, batch.target.device)
    queries = Queries(targets, model.config.block_size, decay)
    attended, offers = model.read_sources(
        embedding, batch.source, batch.encoder_states, glosses, sources
    )

    def earlier(values: Tensor, steps: int) -> Tensor:
        return values.roll(steps, dims=0) * (targets.columns >= steps)[:, None]

    embedded = model.embed(embedding, batch.target)
    recent = [earlier(embedded, 1 + back) for back in range(RECENT_TOKENS)]
    anchors = model.anchors(batch.decoder_states.roll(1, dims=0), recent[0], targets.columns > 0)
    positions = queries.layout.pad(queries.positions)
    context = Context(
        queries.layout,
        model.attention_bias(queries.visible(), positions, positions),
        source=torch.stack([sources.pad(memory).movedim(1, 3) for memory in attended]),
        source_bias=padding_bias(batch.source_lengths, like=anchors),
    )
    ahead = model.look_ahead(
        F.embedding(queries.anchors, anchors), queries.places, queries.positions, context
    )
    states, offer_logits = model.head(
        ahead,
        F.embedding(queries.predicted, torch.cat(recent, dim=1)),
        _trails(offers, batch.target, targets)[queries.predicted],
        offers,
        queries.layout,
    )
    return Prediction(queries, batch.target[queries.predicted], states, offer_logits, offers)


def token_loss(model: AttachedModel, embedding: Tensor, prediction: Prediction) -> Tensor:
    """The right tokens' negative log-probabilities, summed. Training estimates the softmax."""
    vocabulary, targets = model.vocabulary, prediction.targets
    share = min(_SAMPLED_TOKENS / len(vocabulary), 1.0) if model.training else 1.0
    is_needed = torch.isin(vocabulary, targets)
    is_used = is_needed | (torch.rand(len(vocabulary), device=targets.device) < share)
    tokens = vocabulary[is_used]
    # A sampled token stands for all those that were left out with it.
    bias = (model.vocabulary_bias - math.log(share) * ~is_needed)[is_used]
    logits = F.linear(prediction.states, model.output_vectors(embedding, tokens), bias)

    shares = torch.cat([logits, prediction.offer_logits], dim=1).float().softmax(dim=1)
    offered = prediction.offers.tokens.flatten(1)[prediction.queries.layout.rows]
    is_right = torch.cat([tokens == targets[:, None], offered == targets[:, None]], dim=1)
    return -((shares * is_right).sum(dim=1) + _LEAST_PROBABILITY).log().sum()


def state_loss(
    model: AttachedModel, guess: nn.Module, batch: Batch, prediction: Prediction
) -> Tensor:
    """The error of a linear guess at the verifier's state for each query, summed.

    A state says far more than the token that it chose, and examples are what a short run lacks.
    """
    states = model.decoder_input.standardized(batch.decoder_states)[prediction.queries.predicted]
    return F.mse_loss(guess(prediction.states).float(), states, reduction="sum") / states.shape[1]


def count_passes(
    model: AttachedModel, embedding: Tensor, prediction: Prediction, lengths: list[int]
) -> int:
    """The passes that strict decoding takes for the targets, if a draft is one full chain."""
    queries, table = prediction.queries, model.output_vectors(embedding, model.vocabulary)
    _, guesses = Choices(model.vocabulary, prediction.offers).likeliest(
        F.linear(prediction.states, table, model.vocabulary_bias),
        prediction.offer_logits,
        queries.layout.rows,
        count=1,
    )
    is_right = guesses.new_zeros(sum(lengths), model.config.block_size)
    is_right[queries.anchors, queries.places] = (guesses[:, 0] == prediction.targets).long()
    passes = 0
    for kept in is_right.cumprod(dim=1).sum(dim=1).cpu().split(lengths):
        written = 0
        while written < len(kept):
            written += int(kept[written]) + 1
            passes += 1
    return passes


@torch.no_grad()
def _trails(offers: Offers, tokens: Tensor, layout: Ragged) -> Tensor:
    """The trail before each of the targets' tokens: [tokens, tracks, longest source]."""
    trails = [offers.empty_trails()]
    for column in layout.pad(tokens).T[:-1]:
        trails.append(offers.follow(trails[-1], column, slice(None)))
    return layout.unpad(torch.stack(trails, dim=1))
