"""When a large batch may load one of `auto`'s drafters that have weights.

Drafts gain little in a large batch, and the few passes at its end do not repay a load. So the
drafter's trials go without drafts, until they hope to have saved the time that loading takes.
"""

from collections import defaultdict
from collections.abc import Sequence

from specdec.decoding.members import Members
from specdec.decoding.request import Request

_LARGE_BATCH, _LOADING_SECONDS = 16, 0.25
# A trial's hope is about this many times the speed-up that follows.
_OPTIMISM = 1.5


class Patience:
    def __init__(self, members: Members) -> None:
        self._members = members
        # Whether the latest request joined a large batch.
        self._is_large = False
        # In seconds, by drafter.
        self._forgone: dict[int, float] = defaultdict(float)

    def observe(self, requests: Sequence[Request]) -> None:
        if not all(request.passes for request in requests):
            self._is_large = len(requests) >= _LARGE_BATCH

    def holds_back(self, drafter: int) -> bool:
        if not self._is_large or self._members.is_loaded(drafter):
            return False
        described = self._members.descriptions[drafter]
        has_weights = bool(described.fits or described.token_cost(self._members.model))
        return has_weights and self._forgone[drafter] < _LOADING_SECONDS

    def forgo(self, drafter: int, seconds: float, hoped_speed_up: float) -> None:
        """After a pass that took this long without the drafter."""
        self._forgone[drafter] += seconds * max(1 - _OPTIMISM / hoped_speed_up, 0)
