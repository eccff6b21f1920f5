"""From scores to a distribution, and a request's random draws. sampling.h does so in C."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# A draw picks a bucket of this many tokens, and then a token in it.
_BUCKET = 256
# The nucleus is looked for among this many tokens first: sorting them all takes milliseconds.
_LIKELY_NUCLEUS = 64
# Beyond these, dividing float32 scores gives NaN.
_COLDEST, _HOTTEST = 1e-30, 1e30

# What a random stream is for.
_DRAFTING, _VERIFYING = range(2)


@dataclass(frozen=True, kw_only=True)
class SamplingSettings:
    seed: int
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float = 1.0

    @property
    def bounded_temperature(self) -> float:
        return min(max(self.temperature, _COLDEST), _HOTTEST)

    def distribution(self, scores: Tensor) -> Tensor:
        """[n, vocabulary] scores -> float32 probabilities: temperature, top-k, then top-p.

        Tokens that tie with the last one kept are kept too.
        """
        scores = scores.float()
        if self.top_k and self.top_k < scores.shape[1]:
            scores = scores.masked_fill(scores < scores.topk(self.top_k).values[:, -1:], -math.inf)
        if self.temperature != 1:
            scores = (scores - scores.amax(dim=1, keepdim=True)) / self.bounded_temperature
        probabilities = scores.softmax(dim=1)
        return _nucleus(probabilities, self.top_p) if self.top_p < 1 else probabilities

    def sampler(self, number: int, sample: int, source: Sequence[int]) -> "Sampler":
        """For one of the samples of the input with this number."""
        identity = repr([self.seed, number, sample, *source]).encode()
        return Sampler(self, int.from_bytes(hashlib.blake2b(identity, digest_size=16).digest()))


@dataclass(frozen=True)
class Sampler:
    """One request's randomness. It keeps no state: a draw depends on its position in the output."""

    settings: SamplingSettings
    key: int
    passes: int = 0

    def sample(self, scores: Tensor, history: Sequence[int]) -> tuple[int, Tensor]:
        """For drafters: a token to follow `history`, and the distribution that it came from.

        `scores` are [vocabulary] logits, after the logit rules.
        """
        [token], [distribution] = sample_drafts([self], scores[None], [history])
        return token, distribution

    def drafting_stream(self, position: int) -> np.random.Generator:
        # A new stream for each pass: rejected draws affect the next draft's length, so using
        # them again would bias the samples.
        return np.random.default_rng([self.key, _DRAFTING, position, self.passes])

    def verifying_stream(self, position: int) -> np.random.Generator:
        return np.random.default_rng([self.key, _VERIFYING, position])


def sample_drafts(
    samplers: Sequence[Sampler], scores: Tensor, histories: Sequence[Sequence[int]]
) -> tuple[list[int], Tensor]:
    """`Sampler.sample` for [rows, vocabulary] scores."""
    distributions = torch.empty_like(scores, dtype=torch.float32)
    for settings in {sampler.settings for sampler in samplers}:
        rows = [row for row, sampler in enumerate(samplers) if sampler.settings == settings]
        distributions[rows] = settings.distribution(scores[rows])
    streams = [s.drafting_stream(len(h)) for s, h in zip(samplers, histories, strict=True)]
    return draw(distributions, streams).tolist(), distributions


def draw(weights: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """A token from each row of [n, vocabulary] weights, which need not sum to 1.

    The largest weight over an exponential variate wins. Rounding, which differs from batch to
    batch, almost never changes that winner, where it would often move a cumulative sum's.
    """
    count, size = weights.shape
    buckets = F.pad(weights, (0, -size % _BUCKET)).view(count, -1, _BUCKET)
    variates = [stream.standard_exponential(buckets.shape[1] + _BUCKET) for stream in streams]
    inverses = torch.from_numpy(1 / np.array(variates)).to(weights)
    bucket = (buckets.sum(dim=2) * inverses[:, _BUCKET:]).argmax(dim=1)
    return bucket * _BUCKET + (buckets[range(count), bucket] * inverses[:, :_BUCKET]).argmax(dim=1)


def _nucleus(probabilities: Tensor, top_p: float) -> Tensor:
    """The fewest tokens that hold `top_p`, normalised."""
    size, count = probabilities.shape[1], _LIKELY_NUCLEUS
    while True:
        likeliest = probabilities.topk(min(count, size)).values
        short = likeliest.cumsum(dim=1) < top_p
        if count >= size or not short[:, -1].any():
            break
        count *= 16
    least = likeliest.gather(1, short[:, :-1].sum(dim=1, keepdim=True))
    kept = probabilities.masked_fill(probabilities < least, 0)
    return kept / kept.sum(dim=1, keepdim=True)
