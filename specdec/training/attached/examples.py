"""The distilled examples that a drafter learns from, and their batches."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


class Sample(NamedTuple):
    """Some examples, as `Teacher.batch` takes them."""

    sources: list[Tensor]
    targets: list[Tensor]
    # [source and target tokens, verifier width] each, or None if they are not stored.
    states: list[Tensor] | None

    def to(self, device: torch.device) -> "Sample":
        def moved(tensors: list[Tensor]) -> list[Tensor]:
            # One transfer for all.
            return list(torch.cat(tensors).to(device).split([len(each) for each in tensors]))

        if device.type == "cpu":
            return self
        return Sample(moved(self.sources), moved(self.targets), self.states and moved(self.states))


@dataclass(frozen=True)
class Examples:
    """Examples are read on demand, so memory does not grow with the data."""

    # [examples] each, in tokens.
    source_lengths: np.ndarray
    target_lengths: np.ndarray
    # From an example's index: its source and its target, and its states if they are stored.
    read_pair: Callable[[int], tuple[Tensor, Tensor]]
    read_states: Callable[[int, int], Tensor] | None

    def __len__(self) -> int:
        return len(self.source_lengths)

    @cached_property
    def sizes(self) -> np.ndarray:
        """[examples]: the length of each example's longer side."""
        return np.maximum(self.source_lengths, self.target_lengths)

    def evenly(self, count: int) -> list[int]:
        return np.linspace(0, len(self) - 1, min(count, len(self)), dtype=int).tolist()

    def sample(self, indices: Iterable[int]) -> Sample:
        pairs = {index: self.read_pair(index) for index in indices}
        sources, targets = map(list, zip(*pairs.values(), strict=True))
        if not (read := self.read_states):
            return Sample(sources, targets, None)
        return Sample(sources, targets, [read(i, len(s) + len(t)) for i, (s, t) in pairs.items()])

    def batches(
        self, max_tokens: int, max_examples: int | None = None, among: Sequence[int] | None = None
    ) -> list[list[int]]:
        """Batches of similar examples. Padding counts, and a longer example is a batch alone."""
        indices = np.arange(len(self)) if among is None else np.array(among)
        order = np.lexsort((self.source_lengths[indices], self.target_lengths[indices]))
        batches: list[list[int]] = []
        longest = 0
        for index in indices[order].tolist():
            longest = max(longest, size := int(self.sizes[index]))
            count = len(batches[-1]) if batches else 0
            if not count or count == max_examples or (count + 1) * longest > max_tokens:
                batches.append([])
                longest = size
            batches[-1].append(index)
        return batches
