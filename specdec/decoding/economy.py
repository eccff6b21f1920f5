"""The block sizes that make the most tokens a second, for drafts that cannot change the text."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain

from specdec.decoding.block_size import Allowance, Outcome
from specdec.decoding.costs import PassCosts

_LONGEST_DRAFT, _TYPICAL_DRAFT = 15, 5
# Drafters are not asked for tokens less likely than the first, nor at all above the second.
_LEAST_ASKED, _HOPELESS = 0.03, 0.85
# How much of the running figures is left after a pass.
_MEMORY = 0.95
# A drafter's stated chances are believed until about this many kept tokens say otherwise.
_TRUST_PRIOR = 4.0
# Where there is no clock: what a draft is taken to cost, in plain passes.
_ASSUMED_DRAFT_COST = 0.1
# In plain passes: the savings that a drafter may live on, and the loss that earns it a pause.
_MOST_CREDIT, _MOST_DEBT = 16.0, 1.5
# A pause lasts this many times the loss. It doubles while drafting goes on failing.
_FIRST_PAUSE, _LONGEST_PAUSE = 2, 64


class Ledger:
    """Weighs what drafts save against what they cost, and pauses a drafter that loses time."""

    def __init__(self, costs: PassCosts, rows: int = 1) -> None:
        self._plain_seconds = costs.seconds
        # The more rows, the less there is to win by trying again.
        self._first_pause = min(_FIRST_PAUSE * rows, _LONGEST_PAUSE)
        self._credit, self._pause_factor = 0.0, self._first_pause
        # In passes.
        self.pause = 0

    def draft_cost(self, seconds: float) -> float:
        return seconds / self._plain_seconds if self._plain_seconds else _ASSUMED_DRAFT_COST

    def settle(self, gain: float) -> None:
        """After each pass: the plain passes that it saved, less those that it cost."""
        self.pause = max(self.pause - 1, 0)
        self._credit = min(self._credit + gain, _MOST_CREDIT)
        if self._credit > _MOST_DEBT:
            self._pause_factor = self._first_pause
        elif self._credit < -_MOST_DEBT:
            # A stalled machine looks like a dear draft, so one loss counts for only so much.
            self.pause = round(min(-self._credit, _MOST_CREDIT) * self._pause_factor)
            self._credit, self._pause_factor = 0.0, min(2 * self._pause_factor, _LONGEST_PAUSE)


class EconomicalSizes:
    """All rows share a pass, and it takes the likeliest tokens that are worth their cost.

    Time is worth the tokens that it has lately been yielding. A full batch is bound by
    arithmetic, so there a draft token costs as much as a real one and speculation shrinks away.
    """

    def __init__(self, costs: PassCosts) -> None:
        self._costs = costs
        # Running sums. The first is over the tokens that plain passes would make in the same time.
        self._made = self._made_plainly = 1.0
        self._kept = self._promised = 0.0
        self._ledgers: dict[int, Ledger] = {}
        self._is_drafting = False

    def start(self, slot: int) -> None:
        pass

    def allow(self, slots: Sequence[int]) -> list[Allowance]:
        rows, drafted = len(slots), _TYPICAL_DRAFT * len(slots)
        extra_cost = self._costs.of(rows + drafted) - self._costs.of(rows)
        least = max(self._tokens_a_pass(rows) * extra_cost / drafted, _LEAST_ASKED)
        self._is_drafting = not self._ledger(rows).pause and least < _HOPELESS
        return [Allowance(_LONGEST_DRAFT if self._is_drafting else 0, least)] * rows

    def least_chance(self, chances: Sequence[Sequence[float]]) -> float:
        if not (stated := sorted(chain.from_iterable(chances), reverse=True)):
            return 0.0
        trust = (self._kept + _TRUST_PRIOR) / (self._promised + _TRUST_PRIOR)
        gains = [min(trust * chance, 1) for chance in stated]
        count = self._costs.worth_adding(len(chances), gains, self._tokens_a_pass(len(chances)))
        return stated[count - 1] if count else math.inf

    def record(self, outcomes: Mapping[int, Outcome], draft_seconds: float) -> None:
        rows, kept = len(outcomes), sum(outcome.kept for outcome in outcomes.values())
        chances = [chance for outcome in outcomes.values() for chance in outcome.chances]
        plain = self._costs.of(rows)
        cost = self._costs.of(rows + len(chances))
        if self._is_drafting:
            cost += self._ledger(rows).draft_cost(draft_seconds)
        self._made = _MEMORY * self._made + 1 + kept / rows
        self._made_plainly = _MEMORY * self._made_plainly + cost / plain
        self._kept = _MEMORY * self._kept + kept
        self._promised = _MEMORY * self._promised + sum(chances)
        self._ledger(rows).settle(1 + kept / rows - cost / plain)

    def _ledger(self, rows: int) -> Ledger:
        """One for each power of two: what a batch's last rows win says nothing of a full one."""
        if (size := 1 << rows.bit_length() - 1) not in self._ledgers:
            self._ledgers[size] = Ledger(self._costs, size)
        return self._ledgers[size]

    def _tokens_a_pass(self, rows: int) -> float:
        """What the time of a plain pass over one token is worth."""
        return max(self._made / self._made_plainly, 1) * rows / self._costs.of(rows)
