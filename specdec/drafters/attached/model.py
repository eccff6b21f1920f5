"""The attached Spec-Drafter: it has no encoder, and reads the states that the verifier has made.

Its layers run once a draft, over one query for each place in the block. Its small head then runs
once a place, and knows the tokens drafted before. Tokens are read and written through the
verifier's embedding table, which the caller supplies, so the drafter holds no copy.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.drafters.attached.pointer import NO_TOKEN, Offers, Pointer
from specdec.model.config import AbsolutePositions, ModelConfig, StackConfig
from specdec.model.layers import Context, FeedForward, Layer, run_layers
from specdec.model.ragged import Ragged, hide_unless

# The head reads this many of the tokens before a place.
RECENT_TOKENS = 2
_LONGEST_WAVE = 1000
# Each attention head looks further back than the one before it.
_FIRST_SLOPE, _SLOPE_RATIO = 0.5, 0.25
_FURTHEST_KEY = 2048


@dataclass(frozen=True, kw_only=True)
class AttachedConfig:
    verifier_width: int
    # How many frequent tokens it can draft. Any other must come from the source.
    vocabulary_size: int
    # The most tokens that it drafts in a row.
    block_size: int
    width: int
    layers: int
    heads: int
    feed_forward_width: int
    # How many likely translations each source token offers, beside itself.
    glosses: int

    def __post_init__(self) -> None:
        if not all(type(size) is int and size > 0 for size in vars(self).values()):
            raise ValueError(f"sizes must be positive whole numbers: {self}")
        if self.width % (2 * self.heads):
            raise ValueError(f"a width of {self.width} is no even multiple of {self.heads} heads")
        if self.glosses > self.vocabulary_size:
            raise ValueError(f"{self.vocabulary_size} tokens cannot give {self.glosses} glosses")

    @property
    def stack(self) -> StackConfig:
        sizes = (self.layers, self.heads, self.width // self.heads, self.feed_forward_width)
        return StackConfig(self.vocabulary_size, *sizes, pre_norm=True)


class Projection(nn.Module):
    """From the verifier's width to the drafter's, once each feature has been standardised."""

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
    """Rows of the verifier's table, normalised and in float32: [*tokens, verifier width]."""
    return F.layer_norm(embedding[tokens].float(), embedding.shape[1:])


def recent_tokens(history: list[int]) -> list[int]:
    """The last few, newest first. The start token is never read."""
    return [*history[:0:-1], *[NO_TOKEN] * RECENT_TOKENS][:RECENT_TOKENS]


class AttachedModel(nn.Module):
    # [vocabulary size]: the frequent tokens' ids, rising.
    vocabulary: Tensor
    # [verifier width] x 2: from an encoder state to what it adds to the verifier's logits.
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
        self.pointer = Pointer(width, config.glosses)
        self.feed_forward = FeedForward(shared, stack)
        self.feed_forward_norm, self.final_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.vocabulary_bias = nn.Parameter(torch.zeros(config.vocabulary_size))

    def embed(self, embedding: Tensor, tokens: Tensor) -> Tensor:
        """[*tokens, width], with zeros for NO_TOKEN."""
        vectors = self.token_input(token_vectors(embedding, tokens))
        return vectors * (tokens != NO_TOKEN)[..., None]

    def output_vectors(self, embedding: Tensor, tokens: Tensor) -> Tensor:
        """[tokens, width]: a token's logit is the product of the head's state with its row."""
        return self.token_output(token_vectors(embedding, tokens)) * 2 * self.config.width**-0.5

    def gloss_table(self, embedding: Tensor) -> Tensor:
        """[vocabulary size, verifier width], for `glosses`."""
        return embedding[self.vocabulary].float() @ self.lens

    def glosses(
        self, times_table: Callable[[Tensor], Tensor], encoder_states: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The scores and ids of each source token's likely translations: [tokens, glosses] each."""
        logits = times_table(encoder_states - self.encoder_input.mean)
        scores, columns = logits.topk(self.config.glosses)
        return scores, self.vocabulary[columns]

    def read_sources(
        self,
        embedding: Tensor,
        tokens: Tensor,
        encoder_states: Tensor,
        glosses: tuple[Tensor, Tensor],
        layout: Ragged,
    ) -> tuple[list[Tensor], Offers]:
        """Sources end to end -> each layer's [tokens, 2, heads, head_width], and their offers."""
        scores, glossed = glosses
        offered = torch.cat([tokens[:, None], glossed], dim=1)
        distinct, kinds = offered.unique(return_inverse=True)
        vectors = token_vectors(embedding, distinct)
        meanings = F.embedding_bag(
            kinds[:, 1:], vectors, mode="sum", per_sample_weights=scores.float().softmax(dim=1)
        )
        states = self._dropped(self.encoder_input(encoder_states) + self.embed(embedding, tokens))
        states = states + self.gloss_input(self.token_input(meanings))
        states = self.source_norm(states + self._sinusoids(layout.columns))
        attended = []
        for layer in self.layers:
            assert isinstance(layer, Layer)
            attended.append(layer.cross_attention.project_source(states))
        outputs = F.embedding(kinds, self.output_vectors(embedding, distinct))
        return attended, self.pointer.offers(states, offered, scores, outputs, layout)

    def anchors(self, decoder_states: Tensor, embedded: Tensor, was_chosen: Tensor) -> Tensor:
        """Each token with the state that chose it -> [tokens, width]. The start token has none."""
        return self._dropped(self.decoder_input(decoder_states) * was_chosen[:, None] + embedded)

    def attention_bias(self, visible: Tensor, queries: Tensor, keys: Tensor) -> Tensor:
        """[rows, queries, keys] and both sides' positions -> [rows, heads, queries, keys]."""
        distances = (queries[:, :, None] - keys[:, None])[:, None]
        return hide_unless(visible, torch.float32)[:, None] - self._slopes()[..., None] * distances

    def bias_by_offset(self) -> Tensor:
        """The same as [heads, offsets], for keys up to `_FURTHEST_KEY` before or after a query."""
        return self._slopes() * torch.arange(-_FURTHEST_KEY, _FURTHEST_KEY + 1)

    def queries(self, anchors: Tensor, places: Tensor, positions: Tensor) -> Tensor:
        """What the layers start from."""
        return anchors + self.places(places) + self._sinusoids(positions)

    def look_ahead(
        self, anchors: Tensor, places: Tensor, positions: Tensor, context: Context
    ) -> Tensor:
        """The layers: each query's anchor, place in the block and position -> [queries, width]."""
        return run_layers(self.layers, self.queries(anchors, places, positions), context)

    def head(
        self, states: Tensor, recent: Tensor, trails: Tensor, offers: Offers, layout: Ragged
    ) -> tuple[Tensor, Tensor]:
        """The final states, [queries, width], and the logits of the source's offers.

        recent: [queries, RECENT_TOKENS * width], the tokens before each place, embedded, newest
        first. trails: what `pointer.follow` has made of all the tokens before it.
        """
        states = states + self._dropped(self.recent_input(recent))
        pointed, read = self.pointer.point(states, trails, offers, layout)
        states = states + self._dropped(read)
        states = states + self._dropped(self.feed_forward(self.feed_forward_norm(states)))
        states = self.final_norm(states)
        return states, self.pointer.logits(states, pointed, offers, layout)

    def _slopes(self) -> Tensor:
        heads = torch.arange(self.config.heads, device=self.vocabulary.device)
        return _FIRST_SLOPE * (heads[:, None] * math.log(_SLOPE_RATIO)).exp()

    def _sinusoids(self, positions: Tensor) -> Tensor:
        waves = self.config.width // 2
        rates = (
            torch.arange(waves, device=positions.device) * -math.log(_LONGEST_WAVE) / waves
        ).exp()
        angles = positions[:, None] * rates
        return torch.cat([angles.sin(), angles.cos()], dim=1)

    def _dropped(self, states: Tensor) -> Tensor:
        return F.dropout(states, self.dropout) if self.training else states
