"""What the engine learns about its drafters: which one pays now, and how long a draft should be.

Time is counted in plain passes of the same batch, so a speed-up of 1 is that of plain decoding.
"""

import math
from collections.abc import Sequence

from specdec.decoding.step import PassReport
from specdec.engine.costs import PassCosts

LONGEST_DRAFT = 15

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

    def __init__(self, requests: int, drafters: int) -> None:
        # The larger the batch, the less there is to win by trying again.
        self._first_factor = min(_FIRST_PAUSE_FACTOR * requests, _LONGEST_PAUSE_FACTOR)
        self._savings, self._factor = 0.0, self._first_factor
        # The more drafters there are to try, the less time each may lose.
        self._growth = 1 + drafters
        # In passes, and the speed-up of the choice that it last lost to.
        self.pause, self._lost_to = 0, 1.0

    def wait(self, passes: int, rival: float) -> None:
        """`rival` is the speed-up of the best other choice. If it falls, the text has changed."""
        self.pause = max(self.pause - passes, 0)
        if rival < _FALLEN * self._lost_to:
            self.pause, self._lost_to = 0, rival

    def record(self, saved: float, rival: float) -> None:
        """After each of its passes: the time that it saved over the best other choice."""
        self._savings = min(self._savings + saved, _MOST_SAVINGS)
        if self._savings > _MOST_SAVINGS / 2:  # one lucky draft is not enough
            self._factor = self._first_factor
        elif self._savings < -_MOST_LOSS:
            # Cap the penalty: one slow pass may be noise rather than a slow drafter.
            self.pause = min(
                round(min(-self._savings, _MOST_SAVINGS) * self._factor), _LONGEST_PAUSE
            )
            self._savings, self._lost_to = 0.0, rival
            self._factor = min(self._growth * self._factor, _LONGEST_PAUSE_FACTOR)


class AdaptiveLength:
    """Verifies a drafter's likeliest tokens, as long as each is worth its time.

    A large batch is bound by arithmetic. There a draft token costs as much as a real one, and
    speculation fades out.
    """

    def __init__(self, costs: PassCosts, beams: int = 1, token_cost: float = 0.0) -> None:
        """`token_cost` is the least that drafting one more token takes, in plain passes."""
        self._costs, self._beams, self._token_cost = costs, beams, token_cost
        # For a request or a beam: the longest draft, a typical one, and the lowest threshold.
        self._limit, self._typical, self._lowest = (
            (LONGEST_DRAFT, 5, 0.03) if beams == 1 else (6, 2, 0.2)
        )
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
        return max(
            (1 + _BEST_ACCEPTANCE * k) / (of(tokens * (1 + k)) / of(tokens) + k * self._token_cost)
            for k in (1, 3, 7)
        )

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
            cost *= 1 + report.draft_seconds / report.verify_seconds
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
        self._back_offs = {index: BackOff(requests, len(lengths)) for index in lengths}
        self._best_speed_ups = {i: each.best_speed_up(requests) for i, each in lengths.items()}
        for turn, back_off in enumerate(self._back_offs.values()):
            back_off.pause = turn * _HEAD_START

    @property
    def leader(self) -> int:
        return max(self.lengths, key=lambda index: self.lengths[index].speed_up)

    def choose(self) -> int | None:
        """None if no drafter is worth asking."""
        ready = [index for index in self._able() if not self._back_offs[index].pause]
        # The leader is never paused for long, so the others go first.
        return min(ready, key=lambda index: self.lengths[index].speed_up, default=None)

    def plain_passes(self) -> float:
        """How many passes it will be until a pause ends."""
        pauses = (self._back_offs[index].pause for index in self._able())
        return min((pause for pause in pauses if pause), default=math.inf)

    def record(self, index: int | None, report: PassReport) -> None:
        """After a pass, with the drafter that was asked for it."""
        lead = max(self.lengths[self.leader].speed_up, 1)
        for back_off in self._back_offs.values():
            back_off.wait(report.passes, lead)
        if index is not None:
            rival = self._rival_of(index)
            made, spent = self.lengths[index].record(report)
            self._back_offs[index].record(made / rival - spent, rival)

    def _able(self) -> list[int]:
        """Those that could beat the best other choice."""
        return [i for i, best in self._best_speed_ups.items() if best > 1.1 * self._rival_of(i)]

    def _rival_of(self, index: int) -> float:
        """The speed-up of the best other choice. A paused drafter is no choice."""
        others = (i for i in self.lengths if i != index and not self._back_offs[i].pause)
        return max([1.0, *(self.lengths[i].speed_up for i in others)])
