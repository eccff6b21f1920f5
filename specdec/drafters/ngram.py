"""Draft from n-gram counts (Leviathan et al. 2023). It is seldom right, but almost free."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from specdec.decoding.drafting import Draft, OutputRow, SourceRow
from specdec.drafters.chain import Chain
from specdec.model.ngrams import Ngrams


class NgramDrafter:
    def __init__(self, ngrams: Ngrams) -> None:
        self._ngrams = ngrams

    def start(self, state: None, rows: Sequence[SourceRow]) -> None:
        return None

    def draft(self, state: None, rows: Sequence[OutputRow]) -> Draft:
        chains = [Chain(row) for row in rows]
        while growing := [chain for chain in chains if chain.is_open(chain.row.min_confidence)]:
            Chain.grow(growing, torch.stack([self._next_scores(chain) for chain in growing]))
        return Chain.as_draft(chains)

    def _next_scores(self, chain: Chain) -> Tensor:
        """[vocabulary] log-probabilities, by the longest context that allows any token."""
        scores = torch.full([self._ngrams.vocab_size], -math.inf)
        for tokens, counts in self._ngrams.followers(chain.history[1:]):
            scores.numpy()[tokens] = np.log(counts / counts.sum())
            chain.row.rules.apply(scores, chain.history)
            if scores.amax() > -math.inf:
                return scores
        return scores.zero_()
