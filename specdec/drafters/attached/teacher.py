"""What training takes from the frozen verifier.

`Teacher` adds the verifier's states to each batch, `ShortlistCache` derives lexical shortlists from
them, and `initialize_drafter` sets a new drafter's vocabulary and first weights.
"""

import hashlib
from collections.abc import Callable, Iterable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.drafters.attached.loss import Batch, Example
from specdec.drafters.attached.model import AttachedModel, Projection, token_vectors
from specdec.loaders.identity import VerifierIdentity
from specdec.loaders.opening import AnyCheckpoint, target_ids
from specdec.model.backend import Backend
from specdec.model.blocks import Block
from specdec.model.transformer import EncoderDecoder

# Shortlists never change and cost a fifth of an update, so up to about 200 MB of them are cached.
_MOST_CACHED_TOKENS = 4_000_000
# At first the copy candidates are about as likely as the whole vocabulary, and a shortlist's tokens
# are ranked by their scores.
_INITIAL_COPY_BIAS, _INITIAL_SCORE_WEIGHT = 5.0, 0.5


class Teacher:
    """Builds training batches, with the verifier's states read from disk or computed."""

    def __init__(self, checkpoint: AnyCheckpoint, start_token: int) -> None:
        self.checkpoint, self.start_token = checkpoint, start_token
        self.identity = VerifierIdentity.of(checkpoint)
        shape = torch.Size([checkpoint.config.decoder.vocab_size, checkpoint.config.width])
        self.embedding = checkpoint.weights()("decoder.embedding.weight", shape).float()
        ids = target_ids(checkpoint)
        self._target_ids = None if ids is None else torch.tensor(ids)
        # Loaded only if some states are not stored.
        self._verifier: EncoderDecoder | None = None
        # Its output layer's weight and bias, which only the Blockwise heads need.
        self._output: list[Tensor] = []

    def logits(self, states: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, vocabulary], with gradients for the states."""
        config = self.checkpoint.config
        if not self._output:
            read, shape = self.checkpoint.weights(), self.embedding.shape
            self._output = [read("output.weight", shape).float() * config.output_scale]
            self._output += [read("output.bias", shape[:1]).float()] if config.output_bias else []
        self._output = [tensor.to(states.device) for tensor in self._output]
        return F.linear(states, *self._output)

    def in_output_ids(self, source: Tensor) -> Tensor:
        return source if self._target_ids is None else self._target_ids.to(source.device)[source]

    def batch(
        self, sources: Sequence[Tensor], targets: Sequence[Tensor], states: Sequence[Tensor] | None
    ) -> Batch:
        """`states` holds each example's [source and target tokens, width], if they are stored."""
        self.embedding = self.embedding.to(sources[0].device)
        examples = zip(
            sources, targets, states or self._compute_states(sources, targets), strict=True
        )
        return Batch.of(
            [
                Example(
                    self.in_output_ids(source), both[: len(source)], target, both[len(source) :]
                )
                for source, target, both in examples
            ]
        )

    @torch.no_grad()
    def _compute_states(self, sources: Sequence[Tensor], targets: Sequence[Tensor]) -> list[Tensor]:
        device = sources[0].device
        if self._verifier is None or self._verifier.device != device:
            self._verifier = self.checkpoint.load_model(Backend.choose(device))
        cache, slots = self._verifier.new_cache(), range(len(sources))
        blocks = [
            Block.chain(slot, [self.start_token, *target[:-1].tolist()])
            for slot, target in enumerate(targets)
        ]
        with torch.autocast(device.type, enabled=False):
            encoded = self._verifier.start(cache, slots, [source.tolist() for source in sources])
            decoded = self._verifier.decode(cache, blocks).split([len(t) for t in targets])
        return [torch.cat(states) for states in zip(encoded, decoded, strict=True)]


class ShortlistCache:
    """Computes each batch's lexical shortlists, and caches them until it is full.

    They share two tables. Small tensors that outlive an update would fragment the heap.
    """

    def __init__(self) -> None:
        self._apply_table: Callable[[Tensor], Tensor] | None = None
        # [tokens, shortlist size] each: scores and ids. Untouched rows take no memory.
        self._tables: list[Tensor] = []
        # By the digest of a batch's sources.
        self._rows: dict[bytes, slice] = {}
        self._tokens = 0

    @torch.no_grad()
    def shortlist(
        self, model: AttachedModel, embedding: Tensor, sources: Sequence[Tensor], batch: Batch
    ) -> tuple[Tensor, Tensor]:
        device = embedding.device
        key = hashlib.sha256(torch.cat([*sources]).cpu().numpy().tobytes()).digest()
        if rows := self._rows.get(key):
            scores, tokens = (table[rows] for table in self._tables)
        else:
            with torch.autocast(device.type, enabled=False):
                if self._apply_table is None:
                    table = model.shortlist_table(embedding)
                    self._apply_table = Backend.choose(device).rounded_linear(table)
                scores, tokens = model.shortlist(self._apply_table, batch.encoder_states)
            self._store(key, scores := scores.half(), tokens.int())
        return scores.to(device, torch.float32), tokens.to(device, torch.long)

    def _store(self, key: bytes, *found: Tensor) -> None:
        if (end := self._tokens + len(found[0])) > _MOST_CACHED_TOKENS:
            return
        shape = _MOST_CACHED_TOKENS, found[0].shape[1]
        self._tables = self._tables or [torch.empty(shape, dtype=each.dtype) for each in found]
        self._rows[key], self._tokens = slice(self._tokens, end), end
        for table, each in zip(self._tables, found, strict=True):
            table[self._rows[key]] = each


def count_generated_tokens(pairs: Iterable[tuple[Tensor, Tensor]], size: int) -> Tensor:
    """[size]: how often each token is in an output, and could not be copied from its source."""
    counts = torch.zeros(size, dtype=torch.long)
    for source, target in pairs:
        generated = target[~torch.isin(target, source)]
        counts.index_add_(0, generated, torch.ones_like(generated))
    return counts


@torch.no_grad()
def initialize_drafter(
    model: AttachedModel, verifier: AnyCheckpoint, embedding: Tensor, counts: Tensor, sample: Batch
) -> None:
    """`counts` is from `count_generated_tokens`. `sample` is typical of the data."""
    _initialize_weights(model)
    frequent = counts.argsort(descending=True, stable=True)[: model.config.vocabulary_size]
    model.vocabulary.copy_(frequent.sort().values)
    model.vocabulary_bias.copy_(_first_bias(counts[model.vocabulary]))
    fit_to_verifier(model, verifier, embedding, sample)


@torch.no_grad()
def fit_to_verifier(
    model: AttachedModel, verifier: AnyCheckpoint, embedding: Tensor, sample: Batch
) -> None:
    """Set what training leaves alone: the statistics of the drafter's inputs, and its lens."""
    tokens = token_vectors(embedding, torch.cat([model.vocabulary, sample.target]))
    _standardize(model.encoder_input, sample.encoder_states)
    _standardize(model.decoder_input, sample.decoder_states)
    _standardize(model.token_input, tokens)
    model.token_output.load_state_dict(model.token_input.state_dict())

    model.lens.copy_(_logit_lens(verifier, embedding, model.vocabulary))
    centred = sample.encoder_states[:1000] - model.encoder_input.mean
    model.lens /= float((centred @ model.shortlist_table(embedding).T).std()) or 1


@torch.no_grad()
def update_vocabulary(model: AttachedModel, counts: Tensor) -> None:
    """For a trained drafter on new data: frequent new tokens replace the rarest unused ones.

    A token's output vector comes from the verifier's embedding, so only its bias is new.
    """
    biases = torch.full(counts.shape, -torch.inf)
    biases[model.vocabulary] = model.vocabulary_bias
    is_known = biases.isfinite()
    # A token that occurs once says too little to push out a known one.
    usage = counts.where(is_known | (counts > 1), 0)
    by_bias = biases.argsort(descending=True, stable=True)
    ranked = by_bias[usage[by_bias].argsort(descending=True, stable=True)]
    kept = ranked[: len(model.vocabulary)].sort().values
    model.vocabulary.copy_(kept)
    model.vocabulary_bias.copy_(biases.where(is_known, _first_bias(counts))[kept])


def _first_bias(counts: Tensor) -> Tensor:
    return counts.log1p() / 2 - 1


def _logit_lens(verifier: AnyCheckpoint, embedding: Tensor, vocabulary: Tensor) -> Tensor:
    """The matrix M for which `embedding @ M @ encoder_state` scores that state's translations.

    A cross-attention layer that attended to one source position alone would add that position's
    state, through its value and output matrices, to the decoder's residual stream. M sums those
    maps over the layers, and applies the gain of the last norm.
    """
    config, read = verifier.config, verifier.weights()
    width, stack = config.width, config.decoder
    inner = stack.heads * stack.head_width

    def weight(name: str, *shape: int) -> Tensor:
        return read(f"{name}.weight", torch.Size(shape)).float()

    lens = torch.zeros(width, width)
    for layer in range(stack.layers):
        name = f"decoder.layers.{layer}.cross_attention"
        values = weight(f"{name}.key_value", 2 * inner, width)[inner:]
        lens += weight(f"{name}.out", width, inner) @ values
    last_norm = f"layers.{stack.layers - 1}.feed_forward_norm"
    lens *= weight(f"decoder.{'final_norm' if stack.final_norm else last_norm}", width)[:, None]

    inputs = embedding[vocabulary].float()
    outputs = weight("output", stack.vocab_size, width)[vocabulary]
    if torch.equal(inputs, outputs):
        return lens
    # Drafting has only the input embeddings, so fit the untied output embeddings to them.
    return ridge_regression(inputs, outputs) @ lens


def ridge_regression(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The [m, n] matrix that best maps [examples, m] inputs to [examples, n] outputs."""
    gram = inputs.T @ inputs
    ridge = 0.01 * gram.diagonal().mean() * torch.eye(len(gram))
    return torch.linalg.solve(gram + ridge, inputs.T @ outputs)


def _standardize(projection: Projection, vectors: Tensor) -> None:
    """Set the projection's mean and deviation from a sample of its inputs."""
    deviation = vectors.std(dim=0, correction=0)
    projection.mean.copy_(vectors.mean(dim=0))
    projection.deviation.copy_(deviation.clamp(min=0.01 * float(deviation.mean()) + 1e-6))


def _initialize_weights(model: AttachedModel) -> None:
    for name, weight in model.named_parameters():
        if name.endswith("linear.weight"):
            nn.init.normal_(weight, std=0.7 * weight.shape[1] ** -0.5)
        elif name.endswith(("out.weight", "down.weight", "trail_weights.weight")):
            weight.mul_(0.3)
    nn.init.normal_(model.places.weight, std=0.5)
    bias, score_weight = model.pointer.rank_weights.bias.chunk(2)
    bias.fill_(_INITIAL_COPY_BIAS)
    score_weight.fill_(_INITIAL_SCORE_WEIGHT)
