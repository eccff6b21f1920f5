"""The attached Spec-Drafter's network. It is EAGLE-style: it reads the verifier's hidden states.

Its backbone is non-autoregressive: it runs once a draft, on one query for each depth in the block.
A small autoregressive head then runs once a depth, and sees the tokens drafted so far. The caller
supplies the verifier's embedding table, so the drafter has neither embeddings nor an encoder.

An *anchor* is an output token's embedding plus the verifier's decoder state that chose the token. A
draft starts from the newest anchor, and the drafter's KV cache has one entry for each anchor.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.drafters.attached.pointer_generator import NO_TOKEN, CopyCandidates, PointerGenerator
from specdec.model.attention import hide_unless
from specdec.model.blocks import Ragged
from specdec.model.config import AbsolutePositions, ModelConfig, StackConfig
from specdec.model.layers import Context, FeedForward, Layer, project_sources, run_layers

# The head sees this many of the preceding tokens.
RECENT_TOKENS = 2
_SINUSOID_BASE = 1000
# ALiBi slopes: each attention head looks further back than the one before it.
_FIRST_SLOPE, _SLOPE_RATIO = 0.5, 0.25
_FURTHEST_KEY = 2048
# The hash of a pair of tokens.
BIGRAM_FACTORS, BIGRAM_MODULUS = (1_103_515_245, 742_938_285), 2**31 - 1
# A bigram's vector is seldom updated, so it must move further each time than the other weights.
BIGRAM_GAIN = 8


@dataclass(frozen=True, kw_only=True)
class AttachedConfig:
    """The sizes of the network. The field names are the keys of `model` in config.json."""

    verifier_width: int
    # How many frequent tokens it can draft. Any other must come from the source.
    vocabulary_size: int
    # The greatest depth of a draft.
    block_size: int
    width: int
    layers: int
    heads: int
    feed_forward_width: int
    # The size of each source token's lexical shortlist.
    glosses: int
    # The rows of the head's table of bigrams. Format 1 has no such table.
    bigrams: int = 0

    def __post_init__(self) -> None:
        sizes = vars(self).items()
        if not all(type(size) is int and size >= (name != "bigrams") for name, size in sizes):
            raise ValueError(f"sizes must be positive whole numbers: {self}")
        if self.width % (2 * self.heads):
            raise ValueError(f"a width of {self.width} is no even multiple of {self.heads} heads")
        if self.glosses > self.vocabulary_size:
            raise ValueError(
                f"glosses ({self.glosses}) exceeds the vocabulary size ({self.vocabulary_size})"
            )

    @property
    def stack(self) -> StackConfig:
        sizes = (self.layers, self.heads, self.width // self.heads, self.feed_forward_width)
        return StackConfig(self.vocabulary_size, *sizes, pre_norm=True)

    @property
    def token_bytes(self) -> int:
        """The memory that the drafter needs for each cached token."""
        return 4 * (self.stack.cached_values + (3 + self.glosses) * self.width)


class Projection(nn.Module):
    """Standardises each feature, then projects from the verifier's width to the drafter's."""

    mean: Tensor
    deviation: Tensor

    def __init__(self, config: AttachedConfig) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(config.verifier_width))
        self.register_buffer("deviation", torch.ones(config.verifier_width))
        self.linear = nn.Linear(config.verifier_width, config.width, bias=False)

    def standardized(self, vectors: Tensor) -> Tensor:
        return (vectors - self.mean) / self.deviation

    def forward(self, vectors: Tensor) -> Tensor:
        return self.linear(self.standardized(vectors))


def token_vectors(embedding: Tensor, tokens: Tensor) -> Tensor:
    """The verifier's embeddings, layer-normalised and in float32: [*tokens, verifier width]."""
    return F.layer_norm(embedding[tokens].float(), embedding.shape[1:])


def recent_tokens(history: list[int]) -> list[int]:
    """The last RECENT_TOKENS tokens, newest first. NO_TOKEN pads them and hides the start token."""
    return [*history[:0:-1], *[NO_TOKEN] * RECENT_TOKENS][:RECENT_TOKENS]


class AttachedModel(nn.Module):
    """The backbone and the head.

    Attribute names are state-dict keys and optimizer checkpoints rely on the order of parameters,
    so neither may change. `lens` and `gloss_input` compute and embed the lexical shortlist,
    `places` embeds the depth, and `pointer` is the pointer-generator, whose `trail_weights` weigh
    coverage and whose `rank_weights` weigh copy candidates by rank.
    """

    # [vocabulary size]: the frequent tokens' ids, in ascending order.
    vocabulary: Tensor
    # [verifier width, verifier width]: a logit lens, which turns encoder states into token scores.
    lens: Tensor

    def __init__(self, config: AttachedConfig, dropout: float = 0.0) -> None:
        super().__init__()
        self.config, self.dropout = config, dropout
        width, stack = config.width, config.stack
        shared = ModelConfig(
            width, stack, stack, AbsolutePositions(), "relu", bias=False, dropout=dropout
        )
        self.register_buffer("vocabulary", torch.zeros(config.vocabulary_size, dtype=torch.long))
        self.register_buffer("lens", torch.zeros(config.verifier_width, config.verifier_width))
        self.encoder_input, self.decoder_input = Projection(config), Projection(config)
        self.token_input, self.token_output = Projection(config), Projection(config)
        self.gloss_input = nn.Linear(width, width, bias=False)
        self.source_norm = nn.LayerNorm(width)
        self.places = nn.Embedding(config.block_size, width)
        self.layers = nn.ModuleList(Layer(shared, stack, True) for _ in range(config.layers))

        self.recent_input = nn.Linear(RECENT_TOKENS * width, width, bias=False)
        self.pointer = PointerGenerator(width, config.glosses)
        self.feed_forward = FeedForward(shared, stack)
        self.feed_forward_norm, self.final_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.vocabulary_bias = nn.Parameter(torch.zeros(config.vocabulary_size))
        # It is no linear map, and its third dimension keeps Muon from taking it for one.
        table = torch.zeros(config.bigrams, 1, width)
        self.bigrams = nn.Parameter(table) if config.bigrams else None

    def embed(self, embedding: Tensor, tokens: Tensor) -> Tensor:
        """[*tokens, width], with zeros for NO_TOKEN."""
        vectors = self.token_input(token_vectors(embedding, tokens))
        return vectors * (tokens != NO_TOKEN)[..., None]

    def output_vectors(self, embedding: Tensor, tokens: Tensor) -> Tensor:
        """The output embeddings, [tokens, width], which turn the head's state into logits."""
        return self.token_output(token_vectors(embedding, tokens)) * 2 * self.config.width**-0.5

    def shortlist_table(self, embedding: Tensor) -> Tensor:
        """The matrix that `shortlist` applies: [vocabulary size, verifier width]."""
        table = self.lens.new_empty(len(self.vocabulary), len(self.lens))
        # In parts, as a drafter may be loaded while a batch's memory is at its peak.
        for tokens, rows in zip(self.vocabulary.split(1024), table.split(1024), strict=True):
            rows.copy_(embedding[tokens].float() @ self.lens)
        return table

    def shortlist(
        self, apply_table: Callable[[Tensor], Tensor], encoder_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The scores and ids of each source token's shortlist: [tokens, shortlist size] each."""
        logits = apply_table(encoder_states - self.encoder_input.mean)
        scores, columns = logits.topk(self.config.glosses)
        return scores, self.vocabulary[columns]

    def read_sources(
        self,
        embedding: Tensor,
        tokens: Tensor,
        encoder_states: Tensor,
        shortlist: tuple[Tensor, Tensor],
        layout: Ragged,
        for_drafting: bool = False,
    ) -> tuple[list[Tensor], CopyCandidates]:
        """Prepare concatenated sources for cross-attention and for copying.

        Returns each layer's keys and values, [tokens, 2, heads, head_width], and the candidates.
        For drafting, only a position's own token gets a vector, and no shape depends on a value.
        """
        scores, shortlist_ids = shortlist
        candidate_ids = torch.cat([tokens[:, None], shortlist_ids], dim=1)
        weights = scores.float().softmax(dim=1)
        if for_drafting:
            translations = (weights[:, None] @ token_vectors(embedding, shortlist_ids))[:, 0]
            outputs = self.output_vectors(embedding, tokens)[:, None]
        else:  # a batch's candidates repeat often
            distinct, inverse = candidate_ids.unique(return_inverse=True)
            vectors = token_vectors(embedding, distinct)
            translations = F.embedding_bag(
                inverse[:, 1:], vectors, mode="sum", per_sample_weights=weights
            )
            outputs = F.embedding(inverse, self.output_vectors(embedding, distinct))
        states = self._dropout(self.encoder_input(encoder_states) + self.embed(embedding, tokens))
        states = states + self.gloss_input(self.token_input(translations))
        states = self.source_norm(states + self._sinusoids(layout.columns))
        candidates = self.pointer.candidates(states, candidate_ids, scores, outputs, layout)
        return list(project_sources(self.layers, states)), candidates

    def anchors(self, decoder_states: Tensor, embedded: Tensor, has_state: Tensor) -> Tensor:
        """The anchors, [tokens, width]. `has_state` is false for the start token."""
        return self._dropout(self.decoder_input(decoder_states) * has_state[:, None] + embedded)

    def attention_bias(self, visible: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """Add ALiBi to a [requests, queries, keys] mask -> [requests, heads, queries, keys]."""
        distances = (queries[:, :, None] - keys[:, None])[:, None]
        return hide_unless(visible, torch.float32)[:, None] - self._slopes()[..., None] * distances

    def bias_by_offset(self) -> Tensor:
        """ALiBi as a [1, heads, offsets] table, for keys up to `_FURTHEST_KEY` either side."""
        offsets = torch.arange(-_FURTHEST_KEY, _FURTHEST_KEY + 1, device=self.vocabulary.device)
        return self._slopes()[None] * offsets

    def queries(self, anchors: Tensor, depths: Tensor, positions: Tensor) -> Tensor:
        """The backbone's input, [queries, width]: anchors plus depth and position embeddings."""
        return anchors + self.places(depths) + self._sinusoids(positions)

    def backbone(
        self, anchors: Tensor, depths: Tensor, positions: Tensor, context: Context
    ) -> Tensor:
        """Run the layers on each query's anchor, depth and output position -> [queries, width]."""
        queries = self.queries(anchors, depths, positions)
        return run_layers(self.layers, nn.Identity(), (queries, None), context)

    def read_recent(self, tokens: Tensor, embedded: Tensor) -> Tensor:
        """What the head takes from the preceding tokens: [queries, width].

        tokens: [queries, RECENT_TOKENS], newest first. `embedded` is those from `embed`.
        """
        states = self.recent_input(embedded.flatten(1))
        if self.bigrams is None:
            return states
        hashes = (tokens[:, 0] + 1) * BIGRAM_FACTORS[0] + (tokens[:, 1] + 1) * BIGRAM_FACTORS[1]
        rows = hashes % BIGRAM_MODULUS % self.config.bigrams
        return states + BIGRAM_GAIN * F.embedding(rows, self.bigrams.squeeze(1))

    def head(
        self,
        states: Tensor,
        recent: Tensor,
        coverage: Tensor,
        candidates: CopyCandidates,
        layout: Ragged,
    ) -> tuple[Tensor, Tensor]:
        """The final states, [queries, width], and the logits of the copy candidates.

        recent: [queries, width], from `read_recent`.
        coverage: [queries, channels, longest source], after all the preceding tokens.
        """
        states, log_probs = self.point(states, recent, coverage, candidates, layout)
        states = states + self._dropout(self.feed_forward(self.feed_forward_norm(states)))
        states = self.final_norm(states)
        return states, self.pointer.logits(states, log_probs, candidates, layout)

    def point(
        self,
        states: Tensor,
        recent: Tensor,
        coverage: Tensor,
        candidates: CopyCandidates,
        layout: Ragged,
    ) -> tuple[Tensor, Tensor]:
        """The first half of `head`: the states, and the pointer's log-probabilities."""
        states = states + self._dropout(recent)
        log_probs, context = self.pointer.attend(states, coverage, candidates, layout)
        return states + self._dropout(context), log_probs

    def sinusoid_rates(self) -> Tensor:
        """[width / 2]"""
        waves = torch.arange(self.config.width // 2, device=self.vocabulary.device).float()
        return (waves * -math.log(_SINUSOID_BASE) / len(waves)).exp()

    def _slopes(self) -> Tensor:
        heads = torch.arange(self.config.heads, device=self.vocabulary.device).float()
        return _FIRST_SLOPE * (heads[:, None] * math.log(_SLOPE_RATIO)).exp()

    def _sinusoids(self, positions: Tensor) -> Tensor:
        angles = positions[:, None] * self.sinusoid_rates()
        return torch.cat([angles.sin(), angles.cos()], dim=1)

    def _dropout(self, states: Tensor) -> Tensor:
        return F.dropout(states, self.dropout) if self.training else states
