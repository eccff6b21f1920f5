"""How much of a draft to verify. It goes by counts and never by a clock, so runs repeat."""

from typing import Protocol

import torch


class BlockSize(Protocol):
    def limit(self) -> int:
        """The most tokens to draft for the next pass."""

    def min_confidence(self, rows: int) -> float:
        """The chance of being kept that earns a token its place in a pass over `rows` rows."""

    def record(self, drafted: int, kept: int) -> None:
        """Take note of how a pass went."""


class FixedBlockSize:
    def __init__(self, size: int) -> None:
        self.size = size

    def limit(self) -> int:
        return self.size

    def min_confidence(self, rows: int) -> float:
        return 0.0

    def record(self, drafted: int, kept: int) -> None:
        pass


class AdaptiveBlockSize:
    """Asks for more confidence with each draft that fails outright, and in the end for pauses."""

    # An AVX2 kernel multiplies this many tokens in the time it takes to read the weights.
    TILE = 6
    MISSES_BEFORE_PAUSING = 6
    LONGEST_PAUSE = 8
    MOST_DEMANDING = 0.7

    def __init__(self, frugal: bool) -> None:
        """`frugal` fits drafts to this CPU, and to the number of rows that share it."""
        self.frugal = frugal
        self.second_tile_is_dear = frugal and torch.backends.cpu.get_cpu_capability() != "AVX512"
        self.filled_a_tile = False
        self.misses = 0
        self.pause = 0

    def limit(self) -> int:
        if self.pause:
            return 0
        tiles = 1 if self.second_tile_is_dear and not self.filled_a_tile else 2
        return tiles * self.TILE - 1  # the row's newest token takes one place

    def min_confidence(self, rows: int) -> float:
        # The more rows share the reading of the weights, the less a saved pass is worth.
        rows = rows if self.frugal else 1
        crowding = rows / (rows + self.TILE)
        return self.MOST_DEMANDING * min(crowding * (1 + self.misses / 4), 1)

    def record(self, drafted: int, kept: int) -> None:
        self.filled_a_tile = kept == drafted >= self.TILE - 1
        if kept:
            self.misses = 0
        elif drafted:
            self.misses += 1
            self.pause = min(max(self.misses - self.MISSES_BEFORE_PAUSING, 0), self.LONGEST_PAUSE)
        elif self.pause:
            self.pause -= 1
