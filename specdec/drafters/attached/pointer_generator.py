"""The attached drafter's pointer-generator, which drafts tokens by attending to the source.

Each source position has a few copy candidates: its own token (rank 0), and its lexical shortlist,
the tokens that the verifier would most likely translate it to. Coverage records which positions had
a candidate that matched the output so far, and so tells the pointer where to attend next.
"""

from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.model.blocks import Ragged

NO_TOKEN = -1
# Coverage has four channels. Three decay by these factors with each output token, so they mark the
# latest match, recent matches and all matches. The fourth grows along an unbroken run of copies.
DECAY = (0.0, 0.6, 1.0)
RUN_STEP, RUN_DECAY = 0.5, 0.75
CHANNELS = len(DECAY) + 1
# A position's score depends on the coverage of this many positions before and after it.
BEFORE, AFTER = 3, 1
KEY_WIDTH = 64
# The mask is finite, so that a row that is all padding still has a softmax.
MASKED = -1e4
# Scaling the coverage term and centring the scores lets a short run move the logits far enough.
COVERAGE_GAIN, _TYPICAL_SHORTLIST_SCORE = 3.0, 4.0


class CopyCandidates(NamedTuple):
    """A batch's copy candidates, padded. Each tensor starts with [requests, longest source]."""

    # [.., 1 + shortlist size]: the position's own token, then its shortlist. Padding holds 0.
    tokens: Tensor
    # Shaped like `tokens`: the coverage that a match with each one adds. Padding holds 0.
    strengths: Tensor
    # Shaped like `tokens`: the shortlist's centred scores, and 0 for the position's own token.
    scores: Tensor
    # [.., 1 + shortlist size, width]: the candidates' output embeddings.
    vectors: Tensor
    # [.., key width] and [.., width]: what the pointer attends to.
    pointer_keys: Tensor
    pointer_values: Tensor

    def empty_coverage(self) -> Tensor:
        """[requests, channels, longest]"""
        return self.strengths.new_zeros(len(self.tokens), CHANNELS, self.tokens.shape[1])

    def update_coverage(self, coverage: Tensor, tokens: Tensor, requests: Tensor | slice) -> Tensor:
        """Update [n, channels, longest] coverage with [n] tokens, which belong to `requests`."""
        matches = (self.tokens[requests] == tokens[:, None, None]) * self.strengths[requests]
        hits = matches.amax(dim=2)[:, None]
        # A token that matches many positions says little about any one of them.
        hits = hits * hits.sum(dim=2, keepdim=True).clamp(min=1).rsqrt()
        decayed = torch.stack([coverage[:, i] * rate for i, rate in enumerate(DECAY)], dim=1)
        runs = matches[:, None, :, 0] * (RUN_STEP + RUN_DECAY * F.pad(coverage[:, -1:], (1, -1)))
        return torch.cat([decayed.maximum(hits), runs], dim=1)


class PointerGenerator(nn.Module):
    """Attends to the source and scores its candidates. The attribute names are stored keys."""

    def __init__(self, width: int, shortlist_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.query, self.key = nn.Linear(width, KEY_WIDTH), nn.Linear(width, KEY_WIDTH)
        # Predicts the weights of a convolution over the coverage.
        self.trail_weights = nn.Linear(width, CHANNELS * (BEFORE + 1 + AFTER))
        self.out = nn.Linear(width, width, bias=False)
        # Predicts, for each rank of candidate, a bias and the weight of its shortlist score.
        self.rank_weights = nn.Linear(width, 2 * (1 + shortlist_size))

    def candidates(
        self, states: Tensor, tokens: Tensor, scores: Tensor, vectors: Tensor, layout: Ragged
    ) -> CopyCandidates:
        """Each tensor starts with [concatenated source tokens]. `scores` are the shortlists'."""
        strengths = F.pad(((scores - scores[:, :1]) / 2).exp(), (1, 0), value=1.0)
        centred = F.pad(scores - _TYPICAL_SHORTLIST_SCORE, (1, 0))
        flat = (tokens, strengths, centred, vectors, self.key(states), self.out(states))
        return CopyCandidates(*map(layout.pad, flat))

    def attend(
        self, states: Tensor, coverage: Tensor, candidates: CopyCandidates, layout: Ragged
    ) -> tuple[Tensor, Tensor]:
        """Log attention weights, [queries, longest], and context vectors, [queries, width]."""
        states = self.norm(states)
        by_content = (
            dot_products(self.query(states), candidates.pointer_keys, layout) * KEY_WIDTH**-0.5
        )
        by_coverage = _convolve(coverage, self.trail_weights(states) * COVERAGE_GAIN)
        is_padding = candidates.strengths[layout.rows, :, 0] == 0
        log_probs = (by_content + by_coverage).masked_fill(is_padding, MASKED).log_softmax(dim=1)
        return log_probs, dot_products(log_probs.exp(), candidates.pointer_values.mT, layout)

    def logits(
        self, states: Tensor, log_probs: Tensor, candidates: CopyCandidates, layout: Ragged
    ) -> Tensor:
        """[queries, longest * (1 + shortlist size)], to share a softmax with the vocabulary."""
        by_content = dot_products(states, candidates.vectors.flatten(1, 2), layout)
        return self.position_logits(states, log_probs, candidates, layout).flatten(1) + by_content

    def position_logits(
        self, states: Tensor, log_probs: Tensor, candidates: CopyCandidates, layout: Ragged
    ) -> Tensor:
        """[queries, longest, 1 + shortlist size]: the part that ignores the candidates' vectors."""
        bias, weight = self.rank_weights(states)[:, None].chunk(2, dim=2)
        return log_probs[:, :, None] + bias + weight * candidates.scores[layout.rows]


def _convolve(coverage: Tensor, weights: Tensor) -> Tensor:
    """[queries, channels, longest] with each query's [channels * window] -> [queries, longest].

    The channels are mixed first, so that no copy of the coverage is made for each offset.
    """
    mixed = weights.unflatten(1, (CHANNELS, -1)).mT @ F.pad(coverage, (BEFORE, AFTER))
    shifted = (row.narrow(1, i, coverage.shape[2]) for i, row in enumerate(mixed.unbind(1)))
    return reduce(torch.add, shifted)


def dot_products(queries: Tensor, keys: Tensor, layout: Ragged) -> Tensor:
    """Multiply [queries, width] by their own request's [requests, n, width] -> [queries, n]."""
    return layout.unpad(layout.pad(queries) @ keys.mT)


class ExtendedVocabulary(NamedTuple):
    """The tokens that each request can draft: the frequent ones, then those of its source."""

    # [requests, frequent tokens + longest source]
    tokens: Tensor
    # Shaped like the candidates: the first column of `tokens` that holds each candidate's id.
    columns: Tensor

    @classmethod
    def of(cls, vocabulary: Tensor, candidates: CopyCandidates) -> "ExtendedVocabulary":
        """`vocabulary` holds the frequent tokens' ids in ascending order."""
        source = candidates.tokens[:, :, 0]
        tokens = torch.cat([vocabulary.expand(len(source), -1), source], dim=1)
        frequent = torch.searchsorted(vocabulary, candidates.tokens).clamp(max=len(vocabulary) - 1)
        first = (source[:, :, None] == source[:, None]).byte().argmax(2, keepdim=True)
        rare = len(vocabulary) + first
        is_frequent = vocabulary[frequent] == candidates.tokens
        return cls(tokens, frequent.where(is_frequent, rare))

    def top_k(
        self, vocabulary_logits: Tensor, copy_logits: Tensor, requests: Tensor, count: int
    ) -> tuple[Tensor, Tensor]:
        """Probabilities and ids, [queries, count] each, summed over all ways to draft a token."""
        size = vocabulary_logits.shape[1]
        probs = torch.cat([vocabulary_logits, copy_logits], dim=1).softmax(dim=1)
        by_token = F.pad(probs[:, :size], (0, self.tokens.shape[1] - size))
        by_token.scatter_add_(1, self.columns[requests].flatten(1), probs[:, size:])
        probabilities, columns = by_token.topk(min(count, size))
        return probabilities, self.tokens[requests[:, None], columns]
