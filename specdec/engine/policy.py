"""The draft policy: which drafter each request asks, and for how many tokens.

    The request                    Its drafter                   Its draft length
    a draft can change its text    by its own misses             its block size, or by its misses
    it has a block size            the one that is paying now    that size
    any other                      the same, or none             what makes the most tokens a second

A request chooses only among the drafters that fit its task.
reproducible.py counts the misses, and adaptive.py learns what pays, for the engine's whole life.
"""

import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from specdec.decoding.drafting import Row
from specdec.decoding.members import Members, forced_draft
from specdec.decoding.request import Request
from specdec.decoding.step import PassReport, Plan
from specdec.engine.adaptive import AdaptiveLength, Selection, hoped_speed_up
from specdec.engine.costs import (
    LONGEST_DRAFT,
    PassCosts,
    assumed_costs,
    cache_cost,
    is_worth_timing,
    may_be_timed,
    timed_costs,
)
from specdec.engine.patience import Patience
from specdec.engine.reproducible import Misses
from specdec.engine.slowdown import SHORT_PASS, Slowdown
from specdec.errors import is_out_of_memory
from specdec.model.blocks import bucket
from specdec.model.recording import Graphs

logger = logging.getLogger(__name__)

# Adaptive drafts fill a pass to about this many tokens. Up to there, a GPU's pass costs no more.
MOST_ADAPTIVE_TOKENS = 256
# Adaptive drafts serve about this many of a batch's beams. Among more they do not pay, and the
# drafter's memory for each beam would only make the batch smaller.
_MOST_DRAFTING_BEAMS = 32
# Timing passes and building a second drafter each take about this many passes. So they wait until
# the engine has made as many tokens, and a short job never pays for them.
_SETTLING_TOKENS = 48


@dataclass
class PolicyPlan(Plan):
    """A plan, with what the policy needs to learn from its pass."""

    selection: Selection | None = None
    # The drafter that the selection chose, if any.
    chosen: int | None = None
    # Whether that drafter is yet to be loaded, so that the pass goes without it.
    is_held_back: bool = False
    adaptive: set[Row] = field(default_factory=set)
    reproducible: dict[Row, Misses] = field(default_factory=dict)
    # The rows whose draft is their forced prefix, which says nothing about the drafter.
    forced: set[Row] = field(default_factory=set)

    def prune(self, path_probs: Sequence[Sequence[float]], tokens: int) -> bool:
        if not (self.selection and self.chosen is not None and self.adaptive and any(path_probs)):
            return False
        pairs = zip(self.rows, path_probs, strict=True)
        optional = list(chain.from_iterable(own for row, own in pairs if row in self.adaptive))
        tokens += sum(map(len, path_probs)) - len(optional)
        cutoff = self.selection.lengths[self.chosen].cutoff(len(self.rows), tokens, optional)
        for row in self.adaptive:
            row.threshold = max(row.threshold, cutoff)
        return any(path_prob < cutoff for path_prob in optional)


class _Fitting(NamedTuple):
    """The indices of the drafters that fit a request's task, in the order in which to try them."""

    usual: tuple[int, ...]
    # Those to use where a draft can change the text.
    reproducible: tuple[int, ...]


class DraftPolicy:
    def __init__(self, members: Members, graphs: Graphs) -> None:
        self._members, self._model, self._graphs = members, members.model, graphs
        self._described = described = members.descriptions
        self._samples = any(each.samples for each in described)
        # The drafters' indices, in the order in which to try them.
        self._usual = [i for i, each in enumerate(described) if not each.needs_hint]
        self._for_hints = [i for i, each in enumerate(described) if each.needs_hint]
        cheap = [i for i in self._usual if not described[i].token_cost(self._model)]
        self._reproducible = cheap or self._usual
        self._fitting: WeakKeyDictionary[Request, _Fitting] = WeakKeyDictionary()
        # A tiny model's timings are uneven, so if the user named its drafter, nothing is timed.
        is_worth_it = members.are_several or is_worth_timing(self._model.config)
        self._times_passes = may_be_timed(self._model) and is_worth_it

        # By the number of threads.
        self._costs: dict[int, PassCosts] = {}
        self._selections: dict[Hashable, Selection] = {}
        self._misses: WeakKeyDictionary[Request, Misses] = WeakKeyDictionary()
        self._left_out: set[int] = set()
        self._patience = Patience(members)
        self._tokens_made = 0
        # For the summary, summed over requests: all passes, and those that each drafter served.
        self._passes = 0
        self._drafted_passes: Counter[str] = Counter()

    def plan(self, requests: Sequence[Request], step_type: type) -> PolicyPlan:
        plan, with_block_size = PolicyPlan(list(map(Row.of, requests))), []
        if not self._described:
            plan.plain_passes = _most_plain_passes(requests)
            return plan
        for row in plan.rows:
            settings = row.request.settings
            if settings.acceptance.is_lossy or (settings.sampling and self._samples):
                plan.reproducible[row] = self._plan_reproducibly(row)
            elif settings.block_size is None:
                plan.adaptive.add(row)
            else:
                with_block_size.append(row)

        drafter = 0
        self._patience.observe(requests)
        tasks = {self._fitting_for(request).usual for request in requests}
        drafters = self._for_hints if any(request.hint for request in requests) else []
        drafters = drafters + sorted(set(chain.from_iterable(tasks)))
        if plan.adaptive or (with_block_size and len(drafters) > 1):
            fixed_size = None if plan.adaptive else with_block_size[0].request.settings.block_size
            plan.selection = selection = self._selection(
                requests, drafters, (step_type, fixed_size, len(tasks) > 1), bool(plan.adaptive)
            )
            plan.chosen = selection.choose()
            drafter = selection.leader if plan.chosen is None else plan.chosen
            if plan.adaptive:
                self._plan_adaptively(plan, requests)
            else:
                plan.chosen = drafter
        for row in with_block_size:
            self._assign(row, drafter, row.request.settings.block_size or 0, 0.0)
        plan.forced = {row for row in plan.rows if row.limit and forced_draft(row.request)}
        return plan

    def record(self, plan: PolicyPlan, report: PassReport) -> None:
        self._tokens_made += report.passes + max(report.accepted)
        self._passes += report.passes * len(plan.rows)
        if plan.selection:
            if plan.is_held_back:
                self._forgo(plan.selection, report.verify_seconds)
            cost = cache_cost(self._model, [row.request for row in plan.rows])
            plan.selection.record(
                None if plan.forced else plan.chosen, report._replace(cache_cost=cost)
            )
        for row, drafted, accepted in zip(
            plan.rows, report.path_probs, report.accepted, strict=True
        ):
            if drafted and row.limit and row not in plan.forced:
                self._drafted_passes[self._described[row.drafter].name] += 1
            if misses := plan.reproducible.get(row):
                # Where another drafter could take over, an empty draft is a miss too.
                others = self._fitting_for(row.request).reproducible[1:]
                misses.record(accepted, bool(drafted or (others and row.limit)))

    def summary(self) -> str:
        shares = [
            f"{name} in {max(count / self._passes, 0.01):.0%}"
            for name, count in self._drafted_passes.most_common()
        ]
        return f"drafted by {' and '.join(shares)} of passes" if shares else "no drafts"

    def _fitting_for(self, request: Request) -> _Fitting:
        if (fitting := self._fitting.get(request)) is None:
            tests = ((index, self._described[index].fits) for index in self._usual)
            usual = tuple(index for index, fits in tests if not fits or fits(request))
            reproducible = tuple(index for index in usual if index in self._reproducible)
            fitting = self._fitting[request] = _Fitting(usual, reproducible)
        return fitting

    def _plan_reproducibly(self, row: Row) -> Misses:
        if not row.request.passes:  # a request that starts again also counts again
            self._misses[row.request] = Misses()
        misses, size = self._misses[row.request], row.request.settings.block_size
        drafters = self._fitting_for(row.request).reproducible
        drafter = drafters[misses.switches % len(drafters)]
        self._assign(row, drafter, *((size, 0.0) if size else misses.limit_and_threshold()))
        return misses

    def _plan_adaptively(self, plan: PolicyPlan, requests: Sequence[Request]) -> None:
        assert plan.selection
        if plan.chosen is None:
            if len(plan.adaptive) == len(requests):
                plan.plain_passes = _most_plain_passes(requests)
            return
        if self._times_passes and self._patience.holds_back(plan.chosen):
            plan.is_held_back = True
            return
        limit, threshold = plan.selection.lengths[plan.chosen].plan(len(requests))
        # A graph pads the batch to a power of two, by its last slot.
        limit = min(limit, max(MOST_ADAPTIVE_TOKENS // bucket(requests[-1].slot + 1) - 1, 1))
        for row in plan.adaptive:
            beams = row.request.settings.beams
            is_served = not beams or row.slot < drafting_slots(beams.size)
            self._assign(row, plan.chosen, limit if is_served else 0, threshold)

    def _forgo(self, selection: Selection, seconds: float) -> None:
        drafter = selection.leader
        self._patience.forgo(drafter, seconds, selection.lengths[drafter].speed_up)
        if not self._patience.holds_back(drafter):
            self._selections.clear()  # its trials without drafts said nothing about it

    def _assign(self, row: Row, drafter: int, limit: int, threshold: float) -> None:
        """In a batch of several tasks, a row that the drafter cannot serve takes its own first."""
        described, request = self._described[drafter], row.request
        if described.fits or (described.needs_hint and not request.hint):
            own = self._fitting_for(request).usual
            drafter = drafter if drafter in own else own[0]
        if limit and self._load(drafter):
            # The correction or bonus token must fit under the length limit too.
            row.limit = min(limit, row.request.rules.max_new_tokens - len(row.tokens))
            row.drafter, row.threshold = drafter, threshold

    def _load(self, drafter: int) -> bool:
        """Load it before the step, so that loading is not timed as drafting."""
        if drafter in self._left_out:
            return False
        try:
            self._members.load(drafter)
        except Exception as error:
            # Without a drafter that decides the text, the output would not be reproducible.
            if drafter in self._reproducible or not is_out_of_memory(error):
                raise
            name = self._described[drafter].name
            logger.warning("there is no memory for the drafter %s, so it is left out", name)
            self._left_out.add(drafter)
        return drafter not in self._left_out

    def _selection(
        self, requests: Sequence[Request], drafters: list[int], kind: Hashable, may_pause: bool
    ) -> Selection:
        """What is learned of one `kind` of batch is not applied to another."""
        beams = requests[0].settings.beams.size if requests[0].settings.beams else 1
        threads, has_settled = torch.get_num_threads(), self._tokens_made >= _SETTLING_TOKENS
        # One for each power of two: what pays for two requests may not pay for sixteen.
        size = 1 << len(requests).bit_length() - 1
        is_timed = has_settled and self._times_passes
        usable = [i for i in drafters if i not in self._left_out]
        usable = [i for i in usable if beams == 1 or self._described[i].serves_beams]
        drafters = usable if has_settled else usable[:1]
        key = kind, beams, threads, size, is_timed, *drafters
        if key not in self._selections:
            if is_timed and threads not in self._costs:
                self._costs[threads] = timed_costs(self._model, self._graphs)
            costs = self._costs[threads] if is_timed else assumed_costs(self._model)
            lengths = {
                index: AdaptiveLength(costs, self._hope(index, costs, size * beams), beams)
                for index in drafters
            }
            is_short = self._model.native and costs.seconds < SHORT_PASS
            slowdown = Slowdown(costs) if is_short and may_pause else None
            self._selections[key] = Selection(lengths, slowdown)
        return self._selections[key]

    def _hope(self, drafter: int, costs: PassCosts, rows: int) -> float:
        """A drafter that the user named is tried whatever it is expected to cost."""
        if not self._members.are_several:
            return hoped_speed_up(costs, rows, 0.0, 0.0)
        described = self._described[drafter]
        # A GPU drafts for all rows at once.
        row_seconds = 0.0 if self._model.backend.is_gpu else described.row_seconds
        return hoped_speed_up(costs, rows, described.token_cost(self._model), row_seconds)


def drafting_slots(beams: int) -> int:
    """Under beam search, only a batch's first slots get adaptive drafts."""
    return max(_MOST_DRAFTING_BEAMS // beams, 1)


def _most_plain_passes(requests: Sequence[Request]) -> int:
    """The scheduler leaves room in the cache for as many tokens as the longest draft makes."""
    is_watched = any(request.settings.streams or request.settings.traces for request in requests)
    return 1 if is_watched else 1 + LONGEST_DRAFT
