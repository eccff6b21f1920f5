"""How much of a draft to verify. It goes by a row's own history, never by a clock."""

from typing import Protocol


class BlockSize(Protocol):
    # Draft tokens less likely than this to be kept are not worth their place in a pass.
    min_confidence: float

    def limit(self) -> int:
        """The most tokens to draft for the next pass."""

    def record(self, drafted: int, kept: int) -> None:
        """Take note of how a pass went."""


class FixedBlockSize:
    min_confidence = 0.0

    def __init__(self, size: int) -> None:
        self.size = size

    def limit(self) -> int:
        return self.size

    def record(self, drafted: int, kept: int) -> None:
        pass


class AdaptiveBlockSize:
    """Trusts the drafter's confidence, until its drafts keep failing at their first token."""

    LONGEST = 16
    MISSES_FORGIVEN = 4
    LONGEST_PAUSE = 8

    def __init__(self, min_confidence: float = 0.15) -> None:
        self.min_confidence = min_confidence
        self.misses = 0
        self.pause = 0

    def limit(self) -> int:
        if self.pause:
            return 0
        return self.LONGEST if self.misses <= self.MISSES_FORGIVEN else 2

    def record(self, drafted: int, kept: int) -> None:
        if kept:
            self.misses = 0
        elif drafted:
            self.misses += 1
            self.pause = min(max(self.misses - 2 * self.MISSES_FORGIVEN, 0), self.LONGEST_PAUSE)
        elif self.pause:
            self.pause -= 1
