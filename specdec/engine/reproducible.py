"""The length of a draft that can change the text. Only the request's earlier passes decide it."""

from dataclasses import dataclass

_LIMIT, _LOWEST_THRESHOLD, _HIGHEST_THRESHOLD = 11, 0.1, 0.7
_MISSES_BEFORE_SWITCHING, _MISSES_BEFORE_PAUSING, _LONGEST_PAUSE = 3, 6, 8


@dataclass
class Misses:
    """A miss is a draft that is rejected whole. Misses raise the threshold, then pause."""

    in_a_row: int = 0
    # How many passes are still to go without a draft.
    pause: int = 0
    # How often misses have made the request try the next drafter.
    switches: int = 0

    def limit_and_threshold(self) -> tuple[int, float]:
        threshold = min(_LOWEST_THRESHOLD * (1 + self.in_a_row / 4), _HIGHEST_THRESHOLD)
        return 0 if self.pause else _LIMIT, threshold

    def record(self, accepted: int, was_tried: bool) -> None:
        if accepted:
            self.in_a_row = 0
        elif was_tried:
            self.in_a_row += 1
            self.pause = min(max(self.in_a_row - _MISSES_BEFORE_PAUSING, 0), _LONGEST_PAUSE)
            self.switches += self.in_a_row % _MISSES_BEFORE_SWITCHING == 0
        elif self.pause:
            self.pause -= 1
