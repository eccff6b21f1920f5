"""From scores to a distribution, and a request's random draws. sampling.h does so in C."""

import hashlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.model.blocks import to_device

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

    @property
    def shaping(self) -> "SamplingSettings":
        """Without the seed, which `distribution` does not read."""
        return replace(self, seed=0)

    def distribution(self, scores: Tensor, may_wait: bool = True) -> Tensor:
        """[n, vocabulary] scores -> float32 probabilities: temperature, top-k, then top-p.

        Tokens that tie with the last one kept are kept too. A graph may not wait for the device.
        """
        scores = scores.float()
        if self.top_k and self.top_k < scores.shape[1]:
            scores = scores.masked_fill(scores < scores.topk(self.top_k).values[:, -1:], -math.inf)
        if self.temperature != 1:
            scores = (scores - scores.amax(dim=1, keepdim=True)) / self.bounded_temperature
        probabilities = scores.softmax(dim=1)
        if self.top_p == 1:
            return probabilities
        return _nucleus(probabilities, self.top_p, _LIKELY_NUCLEUS if may_wait else scores.shape[1])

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

    def drafting_numbers(self, position: int, vocab_size: int) -> np.ndarray:
        """For the drafter's `draw` at this position."""
        # A new stream for each pass: rejected draws affect the next draft's length, so using
        # them again would bias the samples.
        stream = np.random.default_rng([self.key, _DRAFTING, position, self.passes])
        return race_numbers(stream, vocab_size)

    def verifying_numbers(self, position: int, vocab_size: int) -> np.ndarray:
        """A uniform number for the rejection test, then those for the verifier's `draw`."""
        return _verifying_numbers(self.key, position, vocab_size)


# A draft looks at the same positions in several passes.
@lru_cache(maxsize=1024)
def _verifying_numbers(key: int, position: int, vocab_size: int) -> np.ndarray:
    stream = np.random.default_rng([key, _VERIFYING, position])
    return np.concatenate([[stream.random()], race_numbers(stream, vocab_size)], dtype=np.float32)


def race_size(vocab_size: int) -> int:
    """A number for each token of a bucket, and one for each bucket."""
    return _BUCKET + -(-vocab_size // _BUCKET)


def race_numbers(stream: np.random.Generator, vocab_size: int) -> np.ndarray:
    """The inverses of exponential variates."""
    return 1 / stream.standard_exponential(race_size(vocab_size))


def sample_drafts(
    samplers: Sequence[Sampler], scores: Tensor, histories: Sequence[Sequence[int]]
) -> tuple[list[int], Tensor]:
    """`Sampler.sample` for [rows, vocabulary] scores."""
    distributions = torch.empty_like(scores, dtype=torch.float32)
    for settings in {sampler.settings for sampler in samplers}:
        rows = [row for row, sampler in enumerate(samplers) if sampler.settings == settings]
        distributions[rows] = settings.distribution(scores[rows])
    pairs = zip(samplers, histories, strict=True)
    numbers = [
        sampler.drafting_numbers(len(history), scores.shape[1]) for sampler, history in pairs
    ]
    return draw(
        distributions, to_device(numbers, scores.device, np.float32)
    ).tolist(), distributions


def draw(weights: Tensor, numbers: Tensor) -> Tensor:
    """A token from each row of [n, vocabulary] weights, which need not sum to 1.

    `numbers` holds each row's `race_numbers`.

    The largest weight over an exponential variate wins. Rounding, which differs from batch to
    batch, almost never changes that winner, where it would often move a cumulative sum's.
    """
    count, size = weights.shape
    buckets = F.pad(weights, (0, -size % _BUCKET)).view(count, -1, _BUCKET)
    bucket = (buckets.sum(dim=2) * numbers[:, _BUCKET:]).argmax(dim=1)
    within = buckets.take_along_dim(bucket[:, None, None], dim=1)[:, 0]
    return bucket * _BUCKET + (within * numbers[:, :_BUCKET]).argmax(dim=1)


def _nucleus(probabilities: Tensor, top_p: float, count: int) -> Tensor:
    """The fewest tokens that hold `top_p`, normalised. It looks among the best `count` first."""
    size = probabilities.shape[1]
    while True:
        likeliest = probabilities.topk(min(count, size)).values
        short = likeliest.cumsum(dim=1) < top_p
        if count >= size or not short[:, -1].any():
            break
        count *= 16
    least = likeliest.gather(1, short[:, :-1].sum(dim=1, keepdim=True))
    kept = probabilities.masked_fill(probabilities < least, 0)
    return kept / kept.sum(dim=1, keepdim=True)
