"""How much to draft, and how much of a draft to verify."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol


class Allowance(NamedTuple):
    """What a row may draft: see `OutputRow`."""

    limit: int
    min_confidence: float


class Outcome(NamedTuple):
    """How a row's pass went."""

    # Each verified draft token's chance of being kept, as the drafter saw it.
    chances: Sequence[float]
    kept: int


class BlockSizes(Protocol):
    def start(self, slot: int) -> None:
        """A new row has taken this slot."""

    def allow(self, slots: Sequence[int]) -> list[Allowance]: ...

    def least_chance(self, chances: Sequence[Sequence[float]]) -> float:
        """Given each row's draft, the chance of being kept that earns a token its place."""

    def record(self, outcomes: Mapping[int, Outcome], draft_seconds: float) -> None: ...


@dataclass(frozen=True)
class FixedSize:
    size: int

    def start(self, slot: int) -> None:
        pass

    def allow(self, slots: Sequence[int]) -> list[Allowance]:
        return [Allowance(self.size, 0.0)] * len(slots)

    def least_chance(self, chances: Sequence[Sequence[float]]) -> float:
        return 0.0

    def record(self, outcomes: Mapping[int, Outcome], draft_seconds: float) -> None:
        pass


class RepeatableSizes:
    """For drafts that affect the text: a row goes by its own counts, on any machine.

    It asks for more confidence with each draft that fails outright, and in the end for pauses.
    """

    LIMIT = 11
    LEAST_DEMANDING, MOST_DEMANDING = 0.1, 0.7
    MISSES_BEFORE_PAUSING = 6
    LONGEST_PAUSE = 8

    def __init__(self) -> None:
        self._misses: dict[int, int] = {}
        self._pauses: dict[int, int] = {}

    def start(self, slot: int) -> None:
        self._misses[slot] = self._pauses[slot] = 0

    def allow(self, slots: Sequence[int]) -> list[Allowance]:
        return [
            Allowance(
                0 if self._pauses[slot] else self.LIMIT,
                min(self.LEAST_DEMANDING * (1 + self._misses[slot] / 4), self.MOST_DEMANDING),
            )
            for slot in slots
        ]

    def least_chance(self, chances: Sequence[Sequence[float]]) -> float:
        return 0.0

    def record(self, outcomes: Mapping[int, Outcome], draft_seconds: float) -> None:
        for slot, (chances, kept) in outcomes.items():
            if kept:
                self._misses[slot] = 0
            elif chances:
                self._misses[slot] += 1
                too_many = self._misses[slot] - self.MISSES_BEFORE_PAUSING
                self._pauses[slot] = min(max(too_many, 0), self.LONGEST_PAUSE)
            elif self._pauses[slot]:
                self._pauses[slot] -= 1
