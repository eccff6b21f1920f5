"""The draft policy: how many tokens each request drafts, and how many of those are verified.

A request with a block size drafts that many. If its draft can change its text, the draft length
depends only on the request's earlier passes, so the output is reproducible. For all others it
adapts, to make the most tokens a second, and the engine keeps what it learns from call to call.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch

from specdec.decoding.request import Request
from specdec.decoding.step import PassReport
from specdec.drafters.choice import DrafterChoice
from specdec.engine.costs import PassCosts, pass_costs
from specdec.model.graphs import bucket
from specdec.model.transformer import EncoderDecoder

LONGEST_DRAFT = 15
# Adaptive drafts fill a pass to about this many tokens. Up to there, a GPU's pass costs no more.
MOST_ADAPTIVE_TOKENS = 256

# Reproducible drafts: their length, the range of their threshold, and when they pause.
_REPRODUCIBLE_LIMIT, _LOWEST_THRESHOLD, _HIGHEST_THRESHOLD = 11, 0.1, 0.7
_MISSES_BEFORE_PAUSING, _LONGEST_OWN_PAUSE = 6, 8

# A drafter is not asked at all if its tokens would need to be likelier than this.
_HOPELESS = 0.85
# How much of the running averages is left after a pass.
_DECAY = 0.95
# A drafter's probabilities are believed until about this many accepted tokens say otherwise.
_TRUST_PRIOR = 4.0
# Where passes are not timed: what a draft is taken to cost, in plain passes.
_ASSUMED_DRAFT_COST = 0.1
# In plain passes: the most savings that are remembered, and the loss that starts a pause.
_MOST_SAVINGS, _MOST_LOSS = 16.0, 1.5
# A pause lasts this many times the loss. The factor doubles while drafting goes on losing.
_FIRST_PAUSE_FACTOR, _LONGEST_PAUSE_FACTOR = 2, 256
# In passes. This is how long it can take to notice that the text has changed.
_LONGEST_PAUSE = 1024


class BackOff:
    """Adds up the time that drafts save or lose, and pauses a drafter that loses."""

    def __init__(self, requests: int) -> None:
        # The larger the batch, the less there is to win by trying again.
        self._first_factor = min(_FIRST_PAUSE_FACTOR * requests, _LONGEST_PAUSE_FACTOR)
        self._savings, self._factor = 0.0, self._first_factor
        # In passes.
        self.pause = 0

    def record(self, saved: float) -> None:
        """After each pass: the plain passes that it replaced, minus its own cost in those."""
        self.pause = max(self.pause - 1, 0)
        self._savings = min(self._savings + saved, _MOST_SAVINGS)
        if self._savings > _MOST_SAVINGS / 2:  # one lucky draft is not enough
            self._factor = self._first_factor
        elif self._savings < -_MOST_LOSS:
            # Cap the penalty: one slow pass may be noise rather than a slow drafter.
            self.pause = min(
                round(min(-self._savings, _MOST_SAVINGS) * self._factor), _LONGEST_PAUSE
            )
            self._savings, self._factor = 0.0, min(2 * self._factor, _LONGEST_PAUSE_FACTOR)


class AdaptiveLength:
    """Verifies the likeliest draft tokens of a batch, as long as each is worth its time.

    A large batch is bound by arithmetic. There a draft token costs as much as a real one, and
    speculation fades out.
    """

    def __init__(self, costs: PassCosts, beams: int = 1) -> None:
        self._costs, self._beams = costs, beams
        # For a request or a beam: the longest draft, a typical one, and the lowest threshold.
        self._limit, self._typical, self._lowest = (
            (LONGEST_DRAFT, 5, 0.03) if beams == 1 else (6, 2, 0.2)
        )
        # Running sums: tokens made, and the tokens that plain passes would make in the same time.
        self._made = self._made_plainly = 1.0
        # Running sums: draft tokens accepted, and how many the drafter expected to be.
        self._accepted = self._expected = 0.0
        self._back_offs: dict[int, BackOff] = {}
        self._is_drafting = False

    def plan(self, requests: int) -> tuple[int, float]:
        """The draft limit and threshold for a pass over this many requests."""
        if self._back_off(requests).pause:
            self._is_drafting = False
            return 0, 1.0
        tokens = requests * self._beams
        drafted = self._typical * tokens
        extra_cost = self._costs.of(tokens + drafted) - self._costs.of(tokens)
        threshold = max(self._price(requests) * extra_cost / drafted, self._lowest)
        self._is_drafting = threshold < _HOPELESS
        return self._limit if self._is_drafting else 0, threshold

    def cutoff(self, requests: int, tokens: int, path_probs: Sequence[float]) -> float:
        """The least path probability that is worth verifying, beside `tokens` other tokens."""
        ranked = sorted(path_probs, reverse=True)
        trust = (self._accepted + _TRUST_PRIOR) / (self._expected + _TRUST_PRIOR)
        gains = [min(trust * path_prob, 1) for path_prob in ranked]
        count = self._costs.worth_adding(tokens, gains, self._price(requests))
        return ranked[count - 1] if count else math.inf

    def record(self, report: PassReport) -> None:
        requests, accepted, costs = len(report.accepted), sum(report.accepted), self._costs
        cost = costs.of(report.tokens)
        if self._is_drafting:
            cost += report.draft_seconds / costs.seconds if costs.seconds else _ASSUMED_DRAFT_COST
        made, spent = 1 + accepted / requests, cost / costs.of(requests * self._beams)
        self._back_off(requests).record(made - spent)
        if self._beams == 1:  # a beam's guesses are not accepted one by one, so they teach nothing
            self._made = _DECAY * self._made + made
            self._made_plainly = _DECAY * self._made_plainly + spent
            self._accepted = _DECAY * self._accepted + accepted
            self._expected = _DECAY * self._expected + sum(map(sum, report.path_probs))

    def _back_off(self, requests: int) -> BackOff:
        """One for each power of two: what pays for two requests may not pay for sixteen."""
        if (size := 1 << requests.bit_length() - 1) not in self._back_offs:
            self._back_offs[size] = BackOff(size)
        return self._back_offs[size]

    def _price(self, requests: int) -> float:
        """How many tokens this batch makes in the time of a plain pass over one token."""
        tokens = requests * self._beams
        return max(self._made / self._made_plainly, 1) * tokens / self._costs.of(tokens)


@dataclass
class Plan:
    """The policy's part in one pass."""

    learner: AdaptiveLength | None = None
    adaptive: set[Request] = field(default_factory=set)
    # With their indices in the batch.
    reproducible: dict[int, Request] = field(default_factory=dict)

    def prune(
        self, requests: Sequence[Request], path_probs: Sequence[Sequence[float]], tokens: int
    ) -> bool:
        """See `Prune`."""
        if self.learner is None or not any(path_probs):
            return False
        pairs = zip(requests, path_probs, strict=True)
        optional = list(chain.from_iterable(own for r, own in pairs if r in self.adaptive))
        tokens += sum(map(len, path_probs)) - len(optional)
        cutoff = self.learner.cutoff(len(requests), tokens, optional)
        for request in self.adaptive:
            request.draft_threshold = max(request.draft_threshold, cutoff)
        return any(path_prob < cutoff for path_prob in optional)

    def record(self, report: PassReport) -> None:
        if self.learner:
            self.learner.record(report)
        for index, request in self.reproducible.items():
            if report.accepted[index]:
                request.draft_misses = 0
            elif report.path_probs[index]:
                request.draft_misses += 1
                too_many = request.draft_misses - _MISSES_BEFORE_PAUSING
                request.draft_pause = min(max(too_many, 0), _LONGEST_OWN_PAUSE)
            elif request.draft_pause:
                request.draft_pause -= 1


class DraftPolicy:
    def __init__(self, model: EncoderDecoder, drafter: DrafterChoice) -> None:
        self._model, self._drafter = model, drafter
        # By the number of threads.
        self._costs: dict[int, PassCosts] = {}
        self._learners: dict[Hashable, AdaptiveLength] = {}

    def plan(self, requests: Sequence[Request], step_type: type) -> Plan:
        """Set each request's `draft_limit` and `draft_threshold` for the next pass."""
        plan, adaptive = Plan(), (0, 0.0)
        if self._drafter.max_block_size == 0:
            return plan
        for index, request in enumerate(requests):
            settings = request.settings
            if settings.block_size is not None:
                limit, threshold = settings.block_size, 0.0
            elif settings.acceptance.is_lossy or (settings.sampling and self._drafter.samples):
                plan.reproducible[index] = request
                limit, threshold = _reproducible_length(request)
            else:
                if plan.learner is None:
                    plan.learner = self._learner(request, step_type)
                    adaptive = plan.learner.plan(len(requests))
                plan.adaptive.add(request)
                # The CUDA-graph step pads the batch to a power of two, by its last slot.
                most = max(MOST_ADAPTIVE_TOKENS // bucket(requests[-1].slot + 1) - 1, 1)
                limit, threshold = min(adaptive[0], most), adaptive[1]
            # The correction or bonus token must fit under the length limit too.
            request.draft_limit = min(limit, request.rules.max_new_tokens - len(request.tokens))
            request.draft_threshold = threshold
        return plan

    def _learner(self, request: Request, step_type: type) -> AdaptiveLength:
        beams = request.settings.beams.size if request.settings.beams else 1
        threads = torch.get_num_threads()
        if (key := (step_type, beams, threads)) not in self._learners:
            if threads not in self._costs:
                self._costs[threads] = pass_costs(self._model)
            self._learners[key] = AdaptiveLength(self._costs[threads], beams)
        return self._learners[key]


def _reproducible_length(request: Request) -> tuple[int, float]:
    """The threshold rises with each draft that is rejected whole, until drafting pauses."""
    threshold = min(_LOWEST_THRESHOLD * (1 + request.draft_misses / 4), _HIGHEST_THRESHOLD)
    return 0 if request.draft_pause else _REPRODUCIBLE_LIMIT, threshold
