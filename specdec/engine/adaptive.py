"""What the engine learns about its drafters: which one pays now, and how long a draft should be.

Each drafter has a running speed-up over plain decoding: the tokens that it made, over the time that
it spent, in plain passes of the same batch. The drafter with the highest speed-up drafts.

A trial sets a drafter's speed-up to a hopeful estimate, which its real passes soon outweigh. So a
poor drafter drafts for a few passes, and a drafter whose hope is too low is never asked.
"""

import math
from collections.abc import Sequence

from specdec.decoding.step import PassReport
from specdec.engine.costs import LONGEST_DRAFT, PassCosts
from specdec.engine.slowdown import COMPARED_PASSES, GREATEST_SLOWDOWN, Slowdown

# The longest draft, and the lowest threshold.
_FOR_A_BEAM = 6, 0.2
# A typical draft's length, and how many tokens a pass is hoped to make from such a draft.
_TYPICAL_DRAFT, _HOPED_TOKENS = 7, 6.0
# A trial's hope, and a drafter's probabilities, count as much as this many measured tokens.
_PRIOR_TOKENS = 3.0
# How much of the running sums is left after a pass.
_DECAY = 0.98
# About what Python takes for a round with drafts.
_ROUND_SECONDS = 3e-4
# Drafts must beat plain decoding by this factor, as a part of a step's time is not measured.
_MARGIN = 1.05
# In passes: the first wait for trials, a later wait as a multiple of the passes so far, and the
# longest wait, which is how long it can take to notice that the text has changed.
_FIRST_WAIT, _WAIT_FACTOR, _LONGEST_WAIT = 16, 3, 512


def hoped_speed_up(costs: PassCosts, rows: int, token_cost: float, row_seconds: float) -> float:
    """For a batch of `rows` outputs. The last two arguments are as in a `Description`."""
    overhead = (_ROUND_SECONDS + rows * row_seconds) / costs.seconds
    verifying = costs.of(rows * (1 + _TYPICAL_DRAFT))
    return _HOPED_TOKENS / ((verifying + overhead) / costs.of(rows) + _TYPICAL_DRAFT * token_cost)


class AdaptiveLength:
    """One drafter's speed-up, and the draft tokens that are worth their time at that speed.

    A large batch is bound by arithmetic. There a draft token costs as much as a real one, and
    speculation fades out.
    """

    def __init__(self, costs: PassCosts, hope: float, beams: int = 1) -> None:
        self._costs, self._hope, self._beams = costs, hope, beams
        # Running sums: the tokens made for each request, and the time spent in plain passes.
        self._made, self._spent = 0.0, 1.0
        # Running sums: the draft tokens accepted, and how many the drafter expected to be.
        self._accepted = self._expected = 0.0
        # The latest pass's: how many outputs it had, and its `cache_cost`.
        self._rows, self._cache_cost = 1, 0.0

    @property
    def speed_up(self) -> float:
        """It is 0 until the first trial."""
        return self._made / self._spent

    def begin_trial(self) -> None:
        # The hope leaves out the cache, which a pass reads once for all of a draft's tokens.
        share = self._cache_cost / self._pass_cost(self._rows)
        spent = (1 - share) / self._hope + share / _HOPED_TOKENS
        self._made, self._spent = _PRIOR_TOKENS, _PRIOR_TOKENS * spent
        self._accepted = self._expected = 0.0

    def plan(self, requests: int) -> tuple[int, float]:
        """Before drafting: the limit, and the path probability at which a typical token pays."""
        for_a_request = self._costs.longest_draft, self._costs.least_path_prob
        limit, lowest = for_a_request if self._beams == 1 else _FOR_A_BEAM
        rows = requests * self._beams
        drafted = rows * _TYPICAL_DRAFT
        token_cost = (self._costs.of(rows + drafted) - self._costs.of(rows)) / drafted
        return limit, max(token_cost * self._price(requests), lowest)

    def cutoff(self, requests: int, tokens: int, path_probs: Sequence[float]) -> float:
        """After drafting: the least path probability that pays, beside `tokens` other tokens."""
        ranked = sorted(path_probs, reverse=True)
        count = self._costs.worth_adding(tokens, ranked, self._price(requests))
        return ranked[count - 1] if count else math.inf

    def observe(self, report: PassReport) -> None:
        """After any step, whichever drafter it asked."""
        self._rows, self._cache_cost = len(report.accepted) * self._beams, report.cache_cost

    def record(self, report: PassReport) -> float:
        """Returns how many plain passes the draft has saved."""
        requests, accepted, costs = len(report.accepted), sum(report.accepted), self._costs
        cost = self._pass_cost(report.tokens)
        if costs.are_timed:  # measured against this pass, which cancels the machine's drift
            # Plain decoding runs many passes a step, so a step's bookkeeping is the draft's cost.
            cost *= 1 + (report.draft_seconds + report.other_seconds) / report.verify_seconds
        else:
            cost += costs.draft
        # No draft repays more than this, and a longer time may be a stall of the machine.
        spent = min(cost / self._pass_cost(requests * self._beams), 1 + LONGEST_DRAFT)
        self._made = _DECAY * self._made + 1 + accepted / requests
        self._spent = _DECAY * self._spent + spent
        if self._beams == 1:  # a beam's guesses are not accepted one by one, so they teach nothing
            self._accepted = _DECAY * self._accepted + accepted
            self._expected = _DECAY * self._expected + sum(map(sum, report.path_probs))
        return 1 + accepted / requests - spent

    def _price(self, requests: int) -> float:
        """The tokens that the batch makes in a one-token pass's time, as the drafter counts them.

        A drafter that expects twice the tokens that are accepted must promise twice as many.
        """
        rows = requests * self._beams
        speed_up = max(self.speed_up, 1) if self._beams == 1 else 1
        overconfidence = (self._expected + _PRIOR_TOKENS) / (self._accepted + _PRIOR_TOKENS)
        return overconfidence * speed_up * rows / self._pass_cost(rows)

    def _pass_cost(self, tokens: int) -> float:
        return self._costs.of(tokens) + self._cache_cost


class Selection:
    """Chooses the drafter for each pass, among batches of about one size.

    The first drafter begins with a trial. Later, at growing intervals, every idle drafter gets one.
    When drafts stop paying after a good run, the intervals start again: one odd output may be all.
    Where a `slowdown` could undo the leader's gain, plain decoding gets a trial too.
    """

    def __init__(
        self, lengths: dict[int, AdaptiveLength], slowdown: Slowdown | None = None
    ) -> None:
        """`lengths` has one for each drafter, by its index, the likeliest to pay first."""
        self.lengths, self._slowdown = lengths, slowdown
        self._passes, self._next_trials = 0, _FIRST_WAIT
        # The passes that are left of plain decoding's trial.
        self._plain_trial = 0
        # In plain passes, since drafting last stopped.
        self._saved = 0.0
        next(iter(lengths.values())).begin_trial()

    @property
    def leader(self) -> int:
        return max(self.lengths, key=lambda index: self.lengths[index].speed_up)

    def choose(self) -> int | None:
        """None if plain decoding is the fastest."""
        leader, least = self.leader, _MARGIN * (self._slowdown.factor if self._slowdown else 1)
        return leader if self.lengths[leader].speed_up > least and not self._plain_trial else None

    def record(self, index: int | None, report: PassReport) -> None:
        """After a step, with the drafter that was asked for it."""
        for length in self.lengths.values():
            length.observe(report)
        # An empty draft's pass is of neither kind.
        if self._slowdown and (index is None or any(report.path_probs)):
            self._slowdown.record(report)
        self._plain_trial = max(self._plain_trial - report.passes, 0)
        if index is not None:
            self._saved += self.lengths[index].record(report)
            if self.choose() is None:
                if self._saved > _FIRST_WAIT:  # that pays for the trials
                    self._passes, self._next_trials = 0, _FIRST_WAIT
                self._saved = 0.0
        self._passes += report.passes
        if self._passes >= self._next_trials:
            self._next_trials += min(_WAIT_FACTOR * self._next_trials, _LONGEST_WAIT)
            self._begin_trials()

    def _begin_trials(self) -> None:
        chosen = self.choose()
        for idle in self.lengths.keys() - {chosen}:
            self.lengths[idle].begin_trial()
        if not self._slowdown:
            return
        if chosen is None:
            self._slowdown.begin_trial()
        elif self.lengths[chosen].speed_up < GREATEST_SLOWDOWN:
            self._plain_trial = COMPARED_PASSES
