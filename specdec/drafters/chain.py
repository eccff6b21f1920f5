"""One continuation of a row, grown a token at a time from a drafter's scores."""

from collections.abc import Sequence

import torch
from torch import Tensor

from specdec.decoding.acceptance import top_tokens
from specdec.decoding.drafting import Draft, OutputRow
from specdec.decoding.sampler import sample_drafts


class Chain:
    def __init__(self, row: OutputRow) -> None:
        self.row = row
        # The row's tokens, then the drafted ones.
        self.history = list(row.tokens)
        self._confidence: list[float] = []
        self._distributions: list[Tensor] = []
        self._chance = 1.0

    def is_open(self, min_confidence: float) -> bool:
        """Whether there is room for another token, and those so far are likely enough."""
        drafted = len(self._confidence)
        ended = drafted and self.history[-1] in self.row.rules.eos_tokens
        return drafted < self.row.limit and self._chance >= min_confidence and not ended

    @staticmethod
    def grow(chains: Sequence["Chain"], scores: Tensor) -> None:
        """Add the top token of each row of [chains, vocabulary] scores; under sampling, a draw."""
        # From the scores as they are: a low temperature makes any drafter look sure.
        confidence, tokens = scores.softmax(dim=-1).amax(dim=-1), top_tokens(scores).tolist()
        if samplers := [chain.row.sampler for chain in chains if chain.row.sampler]:
            tokens, distributions = sample_drafts(samplers, scores, [c.history for c in chains])
            for chain, distribution in zip(chains, distributions, strict=True):
                chain._distributions.append(distribution)
        for chain, token, chance in zip(chains, tokens, confidence.tolist(), strict=True):
            chain.history.append(token)
            chain._confidence.append(chance)
            chain._chance *= chance

    @staticmethod
    def as_draft(chains: Sequence["Chain"], device: torch.device | str = "cpu") -> Draft:
        return Draft.from_lists(
            [chain.history[len(chain.row.tokens) :] for chain in chains],
            [chain._confidence for chain in chains],
            probabilities=[chain._distributions for chain in chains],
            device=device,
        )
