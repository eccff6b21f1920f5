"""The step for beam search. Its drafts save passes and change no result.

A pass scores the beams and, speculatively, some nodes that the search may need in later steps. The
search then takes as many steps as it has scores for. A request's `draft_limit` is how many steps
ahead of its beams to look.
"""

import time
from collections.abc import Container, Hashable, Iterable, Sequence
from copy import copy
from itertools import islice
from typing import ClassVar, NamedTuple

from torch import Tensor

from specdec.decoding.acceptance import overflow_error
from specdec.decoding.beam_search import Candidate, Node, Search
from specdec.decoding.drafting import LoadedDrafter, trimmed
from specdec.decoding.logit_rules import apply_rules
from specdec.decoding.packing import check_rules, request_list
from specdec.decoding.request import Request
from specdec.decoding.step import PassReport, Plan
from specdec.kernels.bindings import buffer, call, zeros
from specdec.model.transformer import EncoderDecoder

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


class BeamStep:
    is_reusable: ClassVar[bool] = False

    def __init__(self, model: EncoderDecoder, drafter: LoadedDrafter) -> None:
        self.model, self.cache, self.proposer = model, model.new_cache(), drafter.new_proposer()
        self._searches: dict[int, Search] = {}
        # By the drafter's slot: the search that used it last, which of `auto`'s drafters that
        # asked, and the tokens that it was shown.
        self._shown: dict[int, tuple[Search, int, list[int]]] = {}

    @staticmethod
    def batch_key(request: Request) -> Hashable:
        return request.settings.beams and request.settings.beams.size

    def start(self, requests: Sequence[Request]) -> None:
        for request in requests:
            check_rules(request.rules, self.model.config.decoder)
        self._searches |= {request.slot: Search(request) for request in requests}

    def run(self, requests: Sequence[Request], plan: Plan) -> PassReport:
        began = time.perf_counter()
        searches = [self._searches[request.slot] for request in requests]
        if plan.plain_passes > 1:
            return self._run_plainly(searches, plan.plain_passes)
        nodes = [search.unscored() for search in searches]
        guesses = self._guess(searches)
        plan.prune(requests, [[g.path_prob for g in own] for own in guesses], sum(map(len, nodes)))
        path_probs = []
        for request, own_nodes, own_guesses in zip(requests, nodes, guesses, strict=True):
            likely = [guess for guess in own_guesses if guess.path_prob >= request.draft_threshold]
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
        states = self.model.decode(self.cache, [search.block(own) for search, own in pairs])
        flat = [(search, node) for search, own in pairs for node in own]
        if self.proposer.reads_states or any(s.request.settings.keeps_states for s in searches):
            for row, (_, node) in enumerate(flat):
                node.pass_states, node.row = states, row
        needed = max(search.candidates_needed for search in searches)
        needed = min(needed, self.model.config.decoder.vocab_size)
        in_c = self.model.native and not any(search.rules.renormalizes for search in searches)
        best_candidates = _native_candidates if in_c else _best_candidates
        for first in range(0, len(flat), NODES_AT_ONCE):
            part = slice(first, first + NODES_AT_ONCE)
            found = best_candidates(self.model, states[part], flat[part], needed)
            for (search, node), candidates in zip(flat[part], found, strict=True):
                node.candidates = search.usable(node, candidates)
                if error := overflow_error([candidates[0].log_prob]):
                    search.request.error = error

    def _guess(self, searches: list[Search]) -> list[list[Guess]]:
        """Each search's guesses, the likeliest first, which puts each after its parent."""
        frontier = [
            guess
            for search in searches
            if search.request.draft_limit
            for guess in _predicted(search)
            if guess.path_prob >= search.request.draft_threshold
        ]
        if not frontier:
            return [[] for _ in searches]
        # The beams themselves are scored anyway.
        guesses = [guess for guess in frontier if guess.path_prob < 1] + self._drafted(frontier)
        # A drafter may name a token twice.
        distinct = {guess.node: guess for guess in sorted(guesses, key=lambda g: g.path_prob)}
        by_search: dict[Search, list[Guess]] = {search: [] for search in searches}
        for guess in sorted(distinct.values(), key=lambda g: (-g.path_prob, len(g.node.tokens))):
            by_search[guess.search].append(guess)
        return list(by_search.values())

    def _drafted(self, frontier: list[Guess]) -> list[Guess]:
        """Ask the drafter to go on from each of these nodes."""
        asked: dict[int, tuple[Guess, Request]] = {}
        starting = []
        for guess in frontier:
            if lent := self._lend_slot(guess, taken=asked.keys()):
                branch, is_new = lent
                asked[branch.slot] = guess, branch
                starting += [branch] if is_new else []
        if starting:
            self.proposer.start(starting)
        ordered = [asked[slot] for slot in sorted(asked)]
        blocks = self.proposer.draft([branch for _, branch in ordered]) if ordered else []

        guesses = []
        for (guess, branch), raw in zip(ordered, blocks, strict=True):
            block, nodes = trimmed(raw, branch, self.model.config.decoder.vocab_size), [guess.node]
            for index in range(1, len(block.tokens)):
                nodes.append(nodes[block.parents[index]].child(block.tokens[index]))
                if block.tokens[index] not in branch.rules.eos_tokens:
                    discount = guess.path_prob * _STEP_PROBABILITY ** (len(block.paths[index]) - 1)
                    guesses.append(
                        Guess(block.path_probs[index] * discount, guess.search, nodes[-1])
                    )
        return guesses

    def _lend_slot(self, guess: Guess, taken: Container[int]) -> tuple[Request, bool] | None:
        """Present a node to the drafter as a request, and say whether its slot starts anew.

        A node that continues the tokens of one of the drafter's slots takes that slot.
        """
        search, tokens, request = guess.search, guess.node.tokens, guess.search.request
        reach = len(search.beams[0].node.tokens) + request.draft_limit
        limit = min(reach, search.rules.max_new_tokens) - len(tokens)
        count = DRAFTER_SLOTS_A_BEAM * search.settings.size
        free = [
            s for s in range(request.slot * count, (request.slot + 1) * count) if s not in taken
        ]
        if limit <= 0 or not free:
            return None
        slot = max(free, key=lambda slot: self._tokens_seen(slot, search, tokens))
        seen = self._tokens_seen(slot, search, tokens)
        self._shown[slot] = search, request.drafter, tokens

        branch = copy(request)
        branch.slot, branch.tokens, branch.draft_limit = slot, tokens, limit
        branch.draft_threshold = request.draft_threshold / guess.path_prob
        if self.proposer.reads_states:
            branch.decoder_states = guess.node.states(max(seen - 1, 0))
        return branch, not seen

    def _tokens_seen(self, slot: int, search: Search, tokens: list[int]) -> int:
        """How many of these tokens the slot has seen, or 0 if it has seen any others."""
        owner, drafter, seen = self._shown.get(slot, (None, 0, []))
        is_own = owner is search and drafter == search.request.drafter
        continues = is_own and len(seen) < len(tokens) and tokens[: len(seen)] == seen
        return len(seen) if continues else 0


def _best_candidates(
    model: EncoderDecoder, states: Tensor, nodes: list[tuple[Search, Node]], count: int
) -> Iterable[list[Candidate]]:
    """Each node's best next tokens, from the nodes' [nodes, width] states.

    As in transformers' beam search, the logit rules act on log-probabilities.
    """
    log_probs = model.logits(states).log_softmax(dim=-1)
    scores = log_probs.clone()
    apply_rules(scores, ((search.rules, node.tokens) for search, node in nodes))
    if rows := [row for row, (search, _) in enumerate(nodes) if search.rules.renormalizes]:
        # A row whose tokens are all banned stays so.
        scores[rows] -= scores[rows].logsumexp(-1, keepdim=True).nan_to_num(neginf=0)
    best, tokens = scores.topk(count)
    columns = tokens.tolist(), best.tolist(), log_probs.gather(1, tokens).tolist()
    return (list(map(Candidate, *own)) for own in zip(*columns, strict=True))


def _native_candidates(
    model: EncoderDecoder, states: Tensor, nodes: list[tuple[Search, Node]], count: int
) -> Iterable[list[Candidate]]:
    """The same in one call to the C code."""
    native = model.native
    assert native
    requests = request_list((s.request for s, _ in nodes), (node.tokens for _, node in nodes))
    found = zeros("Candidate", len(nodes) * count)
    call(native.library.best_candidates, native.decoder, requests, buffer(states), count, found)
    candidates = (Candidate(each.token, each.score, each.log_prob) for each in found.data)
    return (list(islice(candidates, count)) for _ in nodes)


def _predicted(search: Search) -> list[Guess]:
    """Run the search ahead on the scores that are known, and list the unscored nodes it meets."""
    beams: list[tuple[float, Node | None]] = [(beam.score, beam.node) for beam in search.beams]
    met = []
    for step in range(search.request.draft_limit + 1):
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
