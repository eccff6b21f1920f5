"""The step for beam search. Its drafts save passes and change no result.

A pass scores the beams and, speculatively, some nodes that the search may need in later steps. The
search then takes as many steps as it has scores for. A row's `limit` is how many steps ahead of its
beams to look.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from torch import Tensor

from specdec.decoding.beam_search import Candidate, Node, Search
from specdec.decoding.drafting import Row, Workspace
from specdec.decoding.members import BatchDrafter, Members
from specdec.decoding.packing import check_rules
from specdec.decoding.request import Request
from specdec.decoding.step import PassReport, Plan, overflow_error
from specdec.model.recording import Graphs

# The logits of at most this many nodes are in memory at once.
NODES_AT_ONCE = 256
# A drafter has this many slots for each beam: for the beam, and for a guess ahead of it.
DRAFTER_SLOTS_A_BEAM = 2
# Chosen on newstest2013 and on CNN validation articles.
_STEP_PROBABILITY = 0.8  # that a predicted step goes as predicted
_USUAL_SCORE = -0.15  # of the best token after a beam that has no scores yet
# In seconds: a step returns after about this long, so that other requests can join the batch.
_LONGEST_RUN = 0.01


class Guess(NamedTuple):
    """A node with no scores yet, and the probability that the search will need them."""

    path_prob: float
    search: Search
    node: Node


class Scored(NamedTuple):
    # [any, width]
    states: Tensor
    # For each node: its row of the states, and its best next tokens.
    rows: Iterable[int]
    candidates: Iterable[list[Candidate]]


class BeamStep(ABC):
    """All but the scoring, which beam_scoring.py has for each backend."""

    def __init__(self, members: Members, graphs: Graphs) -> None:
        self.model, self.graphs = members.model, graphs
        self.cache = members.model.new_cache(graphs)
        self.drafter = BatchDrafter(members, Workspace(self.cache, graphs))
        self._searches: dict[int, Search] = {}
        # By the drafter's slot: the search that used it last, which of `auto`'s drafters that
        # asked, and the tokens that it was shown.
        self._shown: dict[int, tuple[Search, int, list[int]]] = {}

    def start(self, requests: Sequence[Request]) -> None:
        for request in requests:
            check_rules(request.rules, self.model.config.decoder)
        self._searches |= {request.slot: Search(request) for request in requests}

    def run(self, plan: Plan) -> PassReport:
        began = time.perf_counter()
        searches = [self._searches[row.slot] for row in plan.rows]
        if plan.plain_passes > 1:
            return self._run_plainly(searches, plan.plain_passes)
        nodes = [search.unscored() for search in searches]
        guesses = self._guess(dict(zip(searches, plan.rows, strict=True)))
        plan.prune([[g.path_prob for g in own] for own in guesses], sum(map(len, nodes)))
        path_probs = []
        for row, own_nodes, own_guesses in zip(plan.rows, nodes, guesses, strict=True):
            likely = [guess for guess in own_guesses if guess.path_prob >= row.threshold]
            own_nodes += [guess.node for guess in likely]
            path_probs.append([guess.path_prob for guess in likely])
        drafted = time.perf_counter()

        self._score(searches, nodes)
        scored = time.perf_counter()
        saved = [0 if search.request.error else search.advance() - 1 for search in searches]
        seconds, other = (drafted - began, scored - drafted), time.perf_counter() - scored
        return PassReport(path_probs, saved, sum(map(len, nodes)), *seconds, other_seconds=other)

    def _run_plainly(self, searches: list[Search], most_passes: int) -> PassReport:
        """Several passes without drafts, which spares a small model the scheduler's time."""
        # The cache has room for `most_passes` more cells, and a pass may take one for each beam.
        most_passes, passes = most_passes // searches[0].settings.size, 0
        deadline, scoring = time.perf_counter() + _LONGEST_RUN, 0.0
        while True:
            nodes = [search.unscored() for search in searches]
            began = time.perf_counter()
            self._score(searches, nodes)
            scoring += time.perf_counter() - began
            saved = [0 if search.request.error else search.advance() - 1 for search in searches]
            passes += 1
            has_ended = any(search.request.is_finished for search in searches)
            if has_ended or any(saved) or passes >= most_passes or time.perf_counter() > deadline:
                return PassReport(
                    [[]] * len(saved), saved, sum(map(len, nodes)), 0, scoring, passes
                )

    def _score(self, searches: list[Search], nodes: list[list[Node]]) -> None:
        pairs = list(zip(searches, nodes, strict=True))
        keeps_states = any(search.request.settings.keeps_states for search in searches)
        keeps_states |= self.drafter.members.reads_states
        needed = max(search.candidates_needed for search in searches)
        scored = self.scored(pairs, min(needed, self.model.config.decoder.vocab_size))
        states = self.graphs.copy_out(scored.states) if keeps_states else None
        flat = [(search, node) for search, own in pairs for node in own]
        for (search, node), row, candidates in zip(
            flat, scored.rows, scored.candidates, strict=True
        ):
            node.pass_states, node.row = states, row
            node.candidates = search.usable(node, candidates)
            if error := overflow_error([candidates[0].log_prob]):
                search.request.error = error

    @abstractmethod
    def scored(self, nodes: list[tuple[Search, list[Node]]], count: int) -> Scored:
        """One pass over each search's nodes, for the `count` best tokens after each node."""

    def _guess(self, searches: dict[Search, Row]) -> list[list[Guess]]:
        """Each search's guesses, the likeliest first, which puts each after its parent."""
        frontier = [
            guess
            for search, row in searches.items()
            if row.limit
            for guess in _predicted(search, row.limit)
            if guess.path_prob >= row.threshold
        ]
        if not frontier:
            return [[] for _ in searches]
        # The beams themselves are scored anyway.
        guesses = [guess for guess in frontier if guess.path_prob < 1]
        guesses += self._drafted(frontier, searches)
        # A drafter may name a token twice.
        distinct = {guess.node: guess for guess in sorted(guesses, key=lambda g: g.path_prob)}
        by_search: dict[Search, list[Guess]] = {search: [] for search in searches}
        for guess in sorted(distinct.values(), key=lambda g: (-g.path_prob, len(g.node.tokens))):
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
        for (guess, _), block in zip(ordered, blocks, strict=True):
            nodes = [guess.node]
            for index in range(1, len(block.tokens)):
                nodes.append(nodes[block.parents[index]].child(block.tokens[index]))
                if block.tokens[index] not in guess.search.rules.eos_tokens:
                    discount = guess.path_prob * _STEP_PROBABILITY ** (len(block.paths[index]) - 1)
                    guesses.append(
                        Guess(block.path_probs[index] * discount, guess.search, nodes[-1])
                    )
        return guesses

    def _branch(self, guess: Guess, row: Row, taken: Container[int]) -> Row | None:
        """Present a node to the drafter as a row.

        A node that continues the tokens of one of the drafter's slots takes that slot.
        """
        search, tokens = guess.search, guess.node.tokens
        reach = len(search.beams[0].node.tokens) + row.limit
        limit = min(reach, search.rules.max_new_tokens) - len(tokens)
        count = DRAFTER_SLOTS_A_BEAM * search.settings.size
        free = [s for s in range(row.slot * count, (row.slot + 1) * count) if s not in taken]
        if limit <= 0 or not free:
            return None

        def tokens_seen(slot: int) -> int:
            """How many of the node's tokens the slot has seen, or 0 if it has seen any others."""
            owner, drafter, seen = self._shown.get(slot, (None, 0, []))
            is_own = owner is search and drafter == row.drafter and len(seen) < len(tokens)
            return len(seen) if is_own and tokens[: len(seen)] == seen else 0

        slot = max(free, key=tokens_seen)
        if not (seen := tokens_seen(slot)):
            self.drafter.forget([slot])
        self._shown[slot] = search, row.drafter, tokens
        states = guess.node.states(max(seen - 1, 0)) if self.drafter.members.reads_states else []
        threshold = row.threshold / guess.path_prob
        return Row(row.request, slot, tokens, states, row.drafter, limit, threshold)


def _predicted(search: Search, steps: int) -> list[Guess]:
    """Run the search ahead on the scores that are known, and list the unscored nodes it meets."""
    beams: list[tuple[float, Node | None]] = [(beam.score, beam.node) for beam in search.beams]
    met = []
    for step in range(steps + 1):
        ranked: list[tuple[float, Node | None, int]] = []
        for score, node in beams:
            if node and node.candidates is not None:
                length = len(node.tokens)
                going_on = (c for c in node.candidates if not search.is_end(length, c.token))
                ranked += [(score + each.score, node, each.token) for each in going_on]
                continue
            ranked.append((score + _USUAL_SCORE, None, 0))
            if node:
                met.append(Guess(_STEP_PROBABILITY**step, search, node))
        best = sorted(ranked, key=lambda entry: -entry[0])[: search.settings.size]
        beams = [(score, parent and parent.child(token)) for score, parent, token in best]
    return met
