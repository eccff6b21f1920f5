"""The draft policy: which drafter each request asks, and how many tokens are drafted and verified.

A request with a block size drafts that many. If its draft can change its text, the drafter and the
draft length depend only on the request's earlier passes, so the output is reproducible. For all
others they adapt, to make the most tokens a second, and the engine keeps what it learns.
"""

import logging
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from itertools import chain

import torch

from specdec.decoding.drafting import LoadedDrafter, Member, forced_draft
from specdec.decoding.request import Request
from specdec.decoding.step import PassReport
from specdec.drafters.choice import DrafterChoice
from specdec.engine.adaptive import LONGEST_DRAFT, AdaptiveLength, Selection
from specdec.engine.costs import PassCosts, assumed_costs, is_worth_timing, timed_costs
from specdec.errors import is_out_of_memory
from specdec.model.graphs import bucket
from specdec.model.transformer import EncoderDecoder

logger = logging.getLogger(__name__)

# Adaptive drafts fill a pass to about this many tokens. Up to there, a GPU's pass costs no more.
MOST_ADAPTIVE_TOKENS = 256
# Adaptive drafts serve about this many of a batch's beams. Among more they do not pay, and the
# drafter's memory for each beam would only make the batch smaller.
_MOST_DRAFTING_BEAMS = 32
# Timing passes and building a second drafter each take about this many passes. So they wait until
# the engine has made as many tokens, and a short job never pays for them.
_SETTLING_TOKENS = 48

# Reproducible drafts: their length, the range of their threshold, and when they pause.
_REPRODUCIBLE_LIMIT, _LOWEST_THRESHOLD, _HIGHEST_THRESHOLD = 11, 0.1, 0.7
_MISSES_BEFORE_SWITCHING, _MISSES_BEFORE_PAUSING, _LONGEST_OWN_PAUSE = 3, 6, 8


@dataclass
class Plan:
    """The policy's part in one step."""

    plain_passes: int = 1
    selection: Selection | None = None
    # The drafter that the selection chose, if any.
    chosen: int | None = None
    adaptive: set[Request] = field(default_factory=set)
    # Those whose draft is their forced prefix, which says nothing about the drafter.
    forced: set[Request] = field(default_factory=set)
    # With their indices in the batch.
    reproducible: dict[int, Request] = field(default_factory=dict)

    def prune(
        self, requests: Sequence[Request], path_probs: Sequence[Sequence[float]], tokens: int
    ) -> bool:
        if not (self.selection and self.chosen is not None and self.adaptive and any(path_probs)):
            return False
        pairs = zip(requests, path_probs, strict=True)
        optional = list(chain.from_iterable(own for r, own in pairs if r in self.adaptive))
        tokens += sum(map(len, path_probs)) - len(optional)
        cutoff = self.selection.lengths[self.chosen].cutoff(len(requests), tokens, optional)
        for request in self.adaptive:
            request.draft_threshold = max(request.draft_threshold, cutoff)
        return any(path_prob < cutoff for path_prob in optional)


class DraftPolicy:
    def __init__(self, model: EncoderDecoder, choice: DrafterChoice, loaded: LoadedDrafter) -> None:
        self._model, self._choice = model, choice
        self._members = loaded.members or [Member(choice.name, lambda: loaded)]
        # Their indices, in the order in which to try them.
        self._usual = [i for i, member in enumerate(self._members) if not member.needs_hint]
        self._with_hints = [
            i for i in range(len(self._members)) if i not in self._usual
        ] + self._usual
        # A graph has one drafter for its whole batch, so there a request keeps to the first.
        reproducible = [i for i in self._usual if not self._members[i].token_cost]
        self._reproducible = reproducible[:1] if model.backend.uses_graphs else reproducible
        # A tiny model's timings are uneven, so if the user named its drafter, nothing is timed.
        self._times_passes = bool(model.native) and (bool(loaded.members) or is_worth_timing(model))
        # By the number of threads.
        self._costs: dict[int, PassCosts] = {}
        self._selections: dict[Hashable, Selection] = {}
        self._tokens_made = 0
        self._left_out: set[int] = set()
        # For the summary, summed over requests: all passes, and those that each drafter served.
        self._passes = 0
        self._drafted_passes: Counter[str] = Counter()

    def plan(self, requests: Sequence[Request], step_type: type) -> Plan:
        """Set each request's `drafter`, `draft_limit` and `draft_threshold` for the next pass."""
        plan, with_block_size = Plan(), []
        if self._choice.max_block_size == 0:
            plan.plain_passes = _most_plain_passes(requests)
            return plan
        for index, request in enumerate(requests):
            settings = request.settings
            if settings.acceptance.is_lossy or (settings.sampling and self._choice.samples):
                plan.reproducible[index] = request
                self._assign(request, self._own_drafter(request), *_reproducible_length(request))
            elif settings.block_size is None:
                plan.adaptive.add(request)
            else:
                with_block_size.append(request)

        drafter = 0
        drafters = self._with_hints if any(request.hint for request in requests) else self._usual
        if plan.adaptive or (with_block_size and len(drafters) > 1):
            fixed_size = None if plan.adaptive else with_block_size[0].settings.block_size
            plan.selection = selection = self._selection(requests, drafters, step_type, fixed_size)
            plan.chosen = selection.choose()
            if with_block_size:
                drafter = selection.leader if plan.chosen is None else plan.chosen
            if plan.adaptive:
                self._adapt(plan, requests)
            else:
                plan.chosen = drafter
        for request in with_block_size:
            self._assign(request, drafter, request.settings.block_size or 0, 0.0)
        plan.forced = {r for r in requests if r.draft_limit and forced_draft(r)}
        return plan

    def record(self, plan: Plan, requests: Sequence[Request], report: PassReport) -> None:
        self._tokens_made += report.passes + max(report.accepted)
        self._passes += report.passes * len(requests)
        if plan.selection:
            plan.selection.record(None if plan.forced else plan.chosen, report)
        for request, path_probs in zip(requests, report.path_probs, strict=True):
            if path_probs and request.draft_limit and request not in plan.forced:
                self._drafted_passes[self._members[request.drafter].name] += 1
        for index, request in plan.reproducible.items():
            if report.accepted[index]:
                request.draft_misses = 0
            elif report.path_probs[index] or (len(self._reproducible) > 1 and request.draft_limit):
                request.draft_misses += 1
                too_many = request.draft_misses - _MISSES_BEFORE_PAUSING
                request.draft_pause = min(max(too_many, 0), _LONGEST_OWN_PAUSE)
                request.drafter_switches += request.draft_misses % _MISSES_BEFORE_SWITCHING == 0
            elif request.draft_pause:
                request.draft_pause -= 1

    def summary(self) -> str:
        shares = [
            f"{name} in {max(count / self._passes, 0.01):.0%}"
            for name, count in self._drafted_passes.most_common()
        ]
        return f"drafted by {' and '.join(shares)} of passes" if shares else "no drafts"

    def _adapt(self, plan: Plan, requests: Sequence[Request]) -> None:
        assert plan.selection
        if (drafter := plan.chosen) is not None:
            limit, threshold = plan.selection.lengths[drafter].plan(len(requests))
            # The CUDA-graph step pads the batch to a power of two, by its last slot.
            limit = min(limit, max(MOST_ADAPTIVE_TOKENS // bucket(requests[-1].slot + 1) - 1, 1))
            if limit:
                for request in plan.adaptive:
                    beams = request.settings.beams
                    is_served = not beams or request.slot < drafting_slots(beams.size)
                    self._assign(request, drafter, limit if is_served else 0, threshold)
                return
        plan.chosen = None
        for request in plan.adaptive:
            request.draft_limit = 0
        if len(plan.adaptive) == len(requests):
            most = _most_plain_passes(requests)
            plan.plain_passes = int(min(most, plan.selection.plain_passes()))

    def _assign(self, request: Request, drafter: int, limit: int, threshold: float) -> None:
        if self._members[drafter].needs_hint and not request.hint:
            # A graph has one drafter for its whole batch.
            drafter, limit = (
                (drafter, 0) if self._model.backend.uses_graphs else (self._usual[0], limit)
            )
        # The correction or bonus token must fit under the length limit too.
        request.draft_limit = min(limit, request.rules.max_new_tokens - len(request.tokens))
        request.drafter, request.draft_threshold = drafter, threshold
        if limit and not self._build(drafter):
            request.draft_limit = 0

    def _build(self, drafter: int) -> bool:
        """Build it before the step, so that building is not timed as drafting."""
        if drafter in self._left_out:
            return False
        member = self._members[drafter]
        try:
            member.load()
        except Exception as error:
            # Without a drafter that decides the text, the output would not be reproducible.
            if drafter in self._reproducible or not is_out_of_memory(error):
                raise
            logger.warning("there is no memory for the drafter %s, so it is left out", member.name)
            self._left_out.add(drafter)
            self._selections.clear()
        return drafter not in self._left_out

    def _own_drafter(self, request: Request) -> int:
        return self._reproducible[request.drafter_switches % len(self._reproducible)]

    def _selection(
        self,
        requests: Sequence[Request],
        drafters: list[int],
        step_type: type,
        block_size: int | None,
    ) -> Selection:
        beams = requests[0].settings.beams.size if requests[0].settings.beams else 1
        threads, has_settled = torch.get_num_threads(), self._tokens_made >= _SETTLING_TOKENS
        # One for each power of two: what pays for two requests may not pay for sixteen.
        size = 1 << len(requests).bit_length() - 1
        is_timed = has_settled and self._times_passes
        drafters = drafters if has_settled else drafters[:1]
        key = step_type, beams, threads, size, block_size, is_timed, *drafters
        if key not in self._selections:
            if is_timed and threads not in self._costs:
                self._costs[threads] = timed_costs(self._model)
            costs = self._costs[threads] if is_timed else assumed_costs(self._model)
            lengths = {
                index: AdaptiveLength(costs, beams, member.token_cost, member.request_seconds)
                for index in drafters
                if ((member := self._members[index]).serves_beams or beams == 1)
                and index not in self._left_out
            }
            self._selections[key] = Selection(lengths, size)
        return self._selections[key]


def drafting_slots(beams: int) -> int:
    """Under beam search, only a batch's first slots get adaptive drafts."""
    return max(_MOST_DRAFTING_BEAMS // beams, 1)


def _most_plain_passes(requests: Sequence[Request]) -> int:
    """The scheduler leaves room in the cache for as many tokens as the longest draft makes."""
    is_watched = any(request.settings.streams or request.settings.traces for request in requests)
    return 1 if is_watched else 1 + LONGEST_DRAFT


def _reproducible_length(request: Request) -> tuple[int, float]:
    """The threshold rises with each draft that is rejected whole, until drafting pauses."""
    if request.settings.block_size is not None:
        return request.settings.block_size, 0.0
    threshold = min(_LOWEST_THRESHOLD * (1 + request.draft_misses / 4), _HIGHEST_THRESHOLD)
    return 0 if request.draft_pause else _REPRODUCIBLE_LIMIT, threshold
