"""The step for beam search. Its drafts save passes and change no result.

A pass scores the beams and, speculatively, some nodes that the search may need in later steps. The
search then takes as many steps as it has scores for. A row's `limit` is how many steps ahead of its
beams to look.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Container, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from specdec.decoding.beam_search import Search
from specdec.decoding.drafting import Row, Workspace
from specdec.decoding.members import BatchDrafter, Members
from specdec.decoding.packing import check_rules
from specdec.decoding.request import Request
from specdec.decoding.step import PassReport, Plan
from specdec.model.recording import Graphs

AnySearch = TypeVar("AnySearch", bound=Search)
# A drafter has this many slots for each beam: for the beam, and for a guess ahead of it.
DRAFTER_SLOTS_A_BEAM = 2
# That a predicted step goes as predicted. Chosen on newstest2013 and on CNN validation articles.
_STEP_PROBABILITY = 0.8
# In seconds: a step returns after about this long, so that other requests can join the batch.
_LONGEST_RUN = 0.01


class Guess(NamedTuple):
    """A node with no scores yet, and the probability that the search will need them."""

    path_prob: float
    search: Search
    node: Any
    # How many tokens the node has.
    length: int


class BeamStep(ABC, Generic[AnySearch]):
    """All but the pass itself, which beam_torch.py and beam_native.py have."""

    def __init__(self, members: Members, graphs: Graphs) -> None:
        self.model, self.graphs = members.model, graphs
        self.cache = members.model.new_cache(graphs)
        self.drafter = BatchDrafter(members, Workspace(self.cache, graphs))
        self._searches: dict[int, AnySearch] = {}
        # By the drafter's slot: the search that used it last, which of `auto`'s drafters that
        # asked, and the tokens that it was shown.
        self._shown: dict[int, tuple[Search, int, list[int]]] = {}

    def start(self, requests: Sequence[Request]) -> None:
        for request in requests:
            check_rules(request.rules, self.model.config.decoder)
        self._searches |= {request.slot: self.new_search(request) for request in requests}

    def run(self, plan: Plan) -> PassReport:
        began = time.perf_counter()
        searches = [self._searches[row.slot] for row in plan.rows]
        if plan.plain_passes > 1:
            return self._run_plainly(searches, plan.plain_passes)
        beams = sum(search.unscored_count for search in searches)
        guesses = self._guess(dict(zip(searches, plan.rows, strict=True)))
        plan.prune([[guess.path_prob for guess in own] for own in guesses], beams)
        likely = [
            [guess for guess in own if guess.path_prob >= row.threshold]
            for row, own in zip(plan.rows, guesses, strict=True)
        ]
        drafted = time.perf_counter()
        saved = self._run_pass(searches, [[guess.node for guess in own] for own in likely])
        path_probs = [[guess.path_prob for guess in own] for own in likely]
        seconds = drafted - began, time.perf_counter() - drafted
        return PassReport(path_probs, saved, beams + sum(map(len, likely)), *seconds)

    @abstractmethod
    def new_search(self, request: Request) -> AnySearch: ...

    @abstractmethod
    def advance(self, searches: list[AnySearch], guesses: list[list], keeps_states: bool) -> None:
        """Score each search's unscored beams and guesses, and take the steps that this allows."""

    def _run_plainly(self, searches: list[AnySearch], most_passes: int) -> PassReport:
        """Several passes without drafts, which spares a small model the scheduler's time."""
        # The cache has room for `most_passes` more cells, and a pass may take one for each beam.
        most_passes, passes = most_passes // searches[0].settings.size, 0
        began, nothing = time.perf_counter(), list[list]([[]] * len(searches))
        while True:
            beams = sum(search.unscored_count for search in searches)
            saved = self._run_pass(searches, nothing)
            passes, seconds = passes + 1, time.perf_counter() - began
            has_ended = any(search.request.is_finished for search in searches)
            if has_ended or any(saved) or passes >= most_passes or seconds > _LONGEST_RUN:
                return PassReport(nothing, saved, beams, 0, seconds, passes)

    def _run_pass(self, searches: list[AnySearch], guesses: list[list]) -> list[int]:
        """Returns how many passes each search has saved."""
        requests = [search.request for search in searches]
        keeps_states = any(request.settings.keeps_states for request in requests)
        self.advance(searches, guesses, keeps_states or self.drafter.members.reads_states)
        return [0 if request.error else request.accepted_lengths[-1] - 1 for request in requests]

    def _guess(self, searches: dict[Search, Row]) -> list[list[Guess]]:
        """Each search's guesses, the likeliest first, which puts each after its parent."""
        frontier = [
            Guess(_STEP_PROBABILITY**step, search, node, search.length + step)
            for search, row in searches.items()
            if row.limit
            for step, node in search.predicted(row.limit)
            if _STEP_PROBABILITY**step >= row.threshold
        ]
        if not frontier:
            return [[] for _ in searches]
        # The beams themselves are scored anyway.
        guesses = [guess for guess in frontier if guess.path_prob < 1]
        guesses += self._drafted(frontier, searches)
        # A drafter may name a token twice.
        distinct = {(g.search, g.node): g for g in sorted(guesses, key=lambda g: g.path_prob)}
        by_search: dict[Search, list[Guess]] = {search: [] for search in searches}
        for guess in sorted(distinct.values(), key=lambda g: (-g.path_prob, g.length)):
            by_search[guess.search].append(guess)
        return list(by_search.values())

    def _drafted(self, frontier: list[Guess], planned: dict[Search, Row]) -> list[Guess]:
        """Ask the drafter to go on from each of these nodes."""
        asked: dict[int, tuple[Guess, Row]] = {}
        for guess in frontier:
            if branch := self._branch(guess, planned[guess.search], taken=asked.keys()):
                asked[branch.slot] = guess, branch
        ordered = [asked[slot] for slot in sorted(asked)]
        blocks = self.drafter.draft([branch for _, branch in ordered]) if ordered else []

        guesses = []
        for ((path_prob, search, root, length), _), block in zip(ordered, blocks, strict=True):
            for index, node in enumerate(search.add_draft(root, block)):
                if index and block.tokens[index] not in search.rules.eos_tokens:
                    depth = len(block.paths[index]) - 1
                    own = block.path_probs[index] * (path_prob * _STEP_PROBABILITY**depth)
                    guesses.append(Guess(own, search, node, length + depth))
        return guesses

    def _branch(self, guess: Guess, row: Row, taken: Container[int]) -> Row | None:
        """Present a node to the drafter as a row.

        A node that continues the tokens of one of the drafter's slots takes that slot.
        """
        search = guess.search
        limit = min(search.length + row.limit, search.rules.max_new_tokens) - guess.length
        count = DRAFTER_SLOTS_A_BEAM * search.settings.size
        free = [s for s in range(row.slot * count, (row.slot + 1) * count) if s not in taken]
        if limit <= 0 or not free:
            return None
        tokens = search.tokens(guess.node)

        def tokens_seen(slot: int) -> int:
            """How many of the node's tokens the slot has seen, or 0 if it has seen any others."""
            owner, drafter, seen = self._shown.get(slot, (None, 0, []))
            is_own = owner is search and drafter == row.drafter and len(seen) < len(tokens)
            return len(seen) if is_own and tokens[: len(seen)] == seen else 0

        slot = max(free, key=tokens_seen)
        if not (seen := tokens_seen(slot)):
            self.drafter.forget([slot])
        self._shown[slot] = search, row.drafter, tokens
        reads_states = self.drafter.members.reads_states
        states = search.states(guess.node, max(seen - 1, 0)) if reads_states else []
        threshold = row.threshold / guess.path_prob
        return Row(row.request, slot, tokens, states, row.drafter, limit, threshold)
