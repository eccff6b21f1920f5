"""What the engine learns about its drafters: which one pays now, and how long a draft should be.

Time is counted in plain passes of the same batch, so a speed-up of 1 is that of plain decoding.
"""

import math
from collections.abc import Sequence

from specdec.decoding.step import PassReport
from specdec.engine.costs import PassCosts

LONGEST_DRAFT = 15
# The longest draft, a typical one, and the lowest threshold.
_FOR_A_REQUEST, _FOR_A_BEAM = (LONGEST_DRAFT, 5, 0.03), (6, 2, 0.2)

# A drafter is not asked at all if its tokens would need to be likelier than this.
_HOPELESS = 0.85
# How much of the running averages is left after a pass.
_DECAY = 0.97
# A drafter's probabilities are believed until about this many accepted tokens say otherwise.
_TRUST_PRIOR = 4.0
# Where passes are not timed: what a draft is taken to cost, in plain passes.
_ASSUMED_DRAFT_COST = 0.1
# The best that a drafter is expected to do: this share of its tokens is accepted.
_BEST_ACCEPTANCE = 0.85
# About what Python takes for a round with drafts, and for each of its blocks.
_ROUND_SECONDS, _BLOCK_SECONDS = 3e-4, 5e-5
# A drafter is tried only if its best would beat the other choices by this factor.
_WORTH_TRYING = 1.25
# Drafts must beat plain decoding by this factor, as the rest of a step's time is not measured.
_MARGIN = 1.05
# The most savings that are remembered, and the loss that starts a pause.
_MOST_SAVINGS, _MOST_LOSS = 16.0, 1.5
# A pause lasts this many times the loss. The factor grows while drafting goes on losing.
_FIRST_PAUSE_FACTOR, _LONGEST_PAUSE_FACTOR = 2, 256
# In passes. This is how long it can take to notice that the text has changed.
_LONGEST_PAUSE = 1024
# In passes: how long each drafter has before the next in line gets its first try.
_HEAD_START = 8
# A pause ends early if the speed-up that it lost to falls below this share.
_FALLEN = 0.65


class BackOff:
    """Adds up the time that drafts save or lose, and pauses a drafter that loses."""

    def __init__(self, requests: int, drafters: int, paused_until: int) -> None:
        # The larger the batch, the less there is to win by trying again.
        self._first_factor = min(_FIRST_PAUSE_FACTOR * requests, _LONGEST_PAUSE_FACTOR)
        self._savings, self._factor = 0.0, self._first_factor
        # The more drafters there are to try, the less time each may lose.
        self._growth = 1 + drafters
        # The number of the pass that ends its pause, and the speed-up of the choice it lost to.
        self.paused_until, self._lost_to = paused_until, 1.0

    def watch(self, lead: float) -> None:
        """`lead` is the best choice's speed-up. If it falls, the text has changed."""
        if lead < _FALLEN * self._lost_to:
            self.paused_until, self._lost_to = 0, lead

    def record(self, saved: float, rival: float, now: int) -> None:
        """After each of its passes: the time that it saved over the best other choice."""
        self._savings = min(self._savings + saved, _MOST_SAVINGS)
        if self._savings > _MOST_SAVINGS / 2:  # one lucky draft is not enough
            self._factor = self._first_factor
        elif self._savings < -_MOST_LOSS:
            # Cap the penalty: one slow pass may be noise rather than a slow drafter.
            pause = round(min(-self._savings, _MOST_SAVINGS) * self._factor)
            self.paused_until = now + min(pause, _LONGEST_PAUSE)
            self._savings, self._lost_to = 0.0, rival
            self._factor = min(self._growth * self._factor, _LONGEST_PAUSE_FACTOR)


class AdaptiveLength:
    """Verifies a drafter's likeliest tokens, as long as each is worth its time.

    A large batch is bound by arithmetic. There a draft token costs as much as a real one, and
    speculation fades out.
    """

    def __init__(
        self,
        costs: PassCosts,
        beams: int = 1,
        token_cost: float = 0.0,
        row_seconds: float = 0.0,
    ) -> None:
        """`token_cost` and `row_seconds` are those of the drafter's `Description`."""
        self._costs, self._beams = costs, beams
        self._token_cost, self._row_seconds = token_cost, row_seconds
        self._limit, self._typical, self._lowest = _FOR_A_REQUEST if beams == 1 else _FOR_A_BEAM
        # Running sums: tokens made, and the tokens that plain passes would make in the same time.
        self._made = self._made_plainly = 1.0
        # Running sums: draft tokens accepted, and how many the drafter expected to be.
        self._accepted = self._expected = 0.0

    @property
    def speed_up(self) -> float:
        """Over its latest passes."""
        return self._made / self._made_plainly

    def best_speed_up(self, requests: int) -> float:
        """What it would reach if nearly all its tokens were accepted."""
        tokens, of = requests * self._beams, self._costs.of
        overhead = _ROUND_SECONDS + tokens * (_BLOCK_SECONDS + self._row_seconds)

        def cost(k: int) -> float:
            in_passes = of(tokens * (1 + k)) + overhead / self._costs.seconds
            return in_passes / of(tokens) + k * self._token_cost

        return max((1 + _BEST_ACCEPTANCE * k) / cost(k) for k in (1, 3, 7))

    def plan(self, requests: int) -> tuple[int, float]:
        """The draft limit and threshold for a pass over this many requests."""
        tokens = requests * self._beams
        drafted = self._typical * tokens
        extra_cost = self._costs.of(tokens + drafted) - self._costs.of(tokens)
        price = self._price(requests)
        threshold = price * extra_cost / drafted
        # The first tokens of a pass are often far cheaper than the typical ones.
        cheapest = price * (self._costs.of(2 * tokens) - self._costs.of(tokens)) / tokens
        threshold = max((threshold + min(cheapest, threshold)) / 2, self._lowest)
        return self._limit if threshold < _HOPELESS else 0, threshold

    def cutoff(self, requests: int, tokens: int, path_probs: Sequence[float]) -> float:
        """The least path probability that is worth verifying, beside `tokens` other tokens."""
        ranked = sorted(path_probs, reverse=True)
        trust = (self._accepted + _TRUST_PRIOR) / (self._expected + _TRUST_PRIOR)
        gains = [min(trust * path_prob, 1) for path_prob in ranked]
        count = self._costs.worth_adding(tokens, gains, self._price(requests))
        return ranked[count - 1] if count else math.inf

    def record(self, report: PassReport) -> tuple[float, float]:
        """Learn from one of its passes. Returns the plain passes replaced, and the time taken."""
        requests, accepted, costs = len(report.accepted), sum(report.accepted), self._costs
        cost = costs.of(report.tokens)
        if costs.are_timed:  # measured against this pass, which cancels the machine's drift
            # Plain decoding runs many passes a step, so a step's bookkeeping is the draft's cost.
            cost *= 1 + (report.draft_seconds + report.other_seconds) / report.verify_seconds
        else:
            cost += _ASSUMED_DRAFT_COST
        made, spent = 1 + accepted / requests, cost / costs.of(requests * self._beams)
        self._made = _DECAY * self._made + made
        self._made_plainly = _DECAY * self._made_plainly + spent
        if self._beams == 1:  # a beam's guesses are not accepted one by one, so they teach nothing
            self._accepted = _DECAY * self._accepted + accepted
            self._expected = _DECAY * self._expected + sum(map(sum, report.path_probs))
        return made, spent

    def _price(self, requests: int) -> float:
        """How many tokens this batch makes in the time of a plain pass over one token."""
        tokens = requests * self._beams
        return (max(self.speed_up, 1) if self._beams == 1 else 1) * tokens / self._costs.of(tokens)


class Selection:
    """Chooses the drafter for each pass, among batches of about one size.

    Each drafter is held against the best other choice, which may be plain decoding. It drafts until
    it has lost a little time to that, and then pauses, for longer each time.
    """

    def __init__(self, lengths: dict[int, AdaptiveLength], requests: int) -> None:
        """`lengths` has one for each drafter, by its index, in the order in which to try them."""
        self.lengths = lengths
        self._back_offs = {
            index: BackOff(requests, len(lengths), turn * _HEAD_START)
            for turn, index in enumerate(lengths)
        }
        self._best_speed_ups = {i: each.best_speed_up(requests) for i, each in lengths.items()}
        # How many passes there have been, and the number of the next that may have a draft.
        self._now, self._idle_until = 0, 0.0

    @property
    def leader(self) -> int:
        return max(self.lengths, key=lambda index: self.lengths[index].speed_up)

    def choose(self) -> int | None:
        """None if no drafter is worth asking."""
        if self._now < self._idle_until:
            return None
        able = [
            i for i, best in self._best_speed_ups.items() if best > _WORTH_TRYING * self._rival(i)
        ]
        if ready := [index for index in able if not self._is_paused(index)]:
            # The slowest goes first: its pause has ended, so it is due for another try.
            return min(ready, key=lambda index: self.lengths[index].speed_up)
        self._idle_until = min((self._back_offs[i].paused_until for i in able), default=math.inf)
        return None

    def plain_passes(self) -> float:
        """How many passes it will be until a pause ends."""
        return self._idle_until - self._now if self._now < self._idle_until else math.inf

    def record(self, index: int | None, report: PassReport) -> None:
        """After a pass, with the drafter that was asked for it."""
        self._now += report.passes
        if index is None:
            return
        rival = self._rival(index)
        made, spent = self.lengths[index].record(report)
        self._back_offs[index].record(made / rival - spent, rival, self._now)
        lead = max(self.lengths[self.leader].speed_up, 1)
        for back_off in self._back_offs.values():
            back_off.watch(lead)

    def _is_paused(self, index: int) -> bool:
        return self._now < self._back_offs[index].paused_until

    def _rival(self, index: int) -> float:
        """The speed-up of the best other choice. A paused drafter is no choice."""
        others = (i for i in self.lengths if i != index and not self._is_paused(i))
        return max([_MARGIN, *(self.lengths[i].speed_up for i in others)])
