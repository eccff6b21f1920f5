"""One request's beam search, which takes as many steps as it has scores for.

Its beams are nodes of one tree in one slot of the cache, so they share the source's keys and
values, and those of their common tokens. Nothing is copied when beams are reordered.

The ranking is transformers'. fairseq's differs in two ways: forced tokens count towards a beam's
score and length, and the outputs are the first that finish rather than the best.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from typing import NamedTuple

from torch import Tensor

from specdec.decoding.request import Output, Request, shared_length
from specdec.errors import SpecDecError
from specdec.model.blocks import Block


class Candidate(NamedTuple):
    """A token that may follow a node."""

    token: int
    # After the logit rules, and before them.
    score: float
    log_prob: float


@dataclass(eq=False, slots=True)
class Node:
    """A prefix of an output."""

    # The start token first.
    tokens: list[int]
    parent: "Node | None" = None
    # By token: those that the search has reached, or that were drafted.
    children: dict[int, "Node"] = field(default_factory=dict)
    # Once a pass has read it: its cache cells, the pass's states with its own row, and its best
    # next tokens.
    path: list[int] = field(default_factory=list)
    pass_states: Tensor | None = None
    row: int = 0
    candidates: list[Candidate] | None = None

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node([*self.tokens, token], self)
        return self.children[token]

    def states(self, first: int) -> list[Tensor]:
        """[1, width] each: the states that chose its tokens after index `first`."""
        found: list[Tensor] = []
        node = self.parent
        while node and len(node.tokens) > first:
            assert node.pass_states is not None
            found.append(node.pass_states[node.row : node.row + 1])
            node = node.parent
        return found[::-1]


class Beam(NamedTuple):
    score: float
    node: Node
    log_probs: tuple[float, ...] = ()


class Search:
    """One request's beams."""

    def __init__(self, request: Request) -> None:
        assert request.settings.beams
        self.request, self.rules, self.settings = request, request.rules, request.settings.beams
        self._like_fairseq = request.settings.ranks_like_fairseq
        # The best first, in both. A finished beam's score has the length penalty.
        self.beams = [Beam(0.0, Node(list(request.tokens)))]
        self.finished: list[Beam] = []

    @property
    def candidates_needed(self) -> int:
        """How many of a node's best next tokens a step can use."""
        return self.settings.size + len(self.rules.eos_tokens)

    def usable(self, node: Node, candidates: list[Candidate]) -> list[Candidate]:
        """Those of a node's best next tokens, the best first, that a step can use."""
        allowed = [each for each in candidates[: self.candidates_needed] if each.score > -math.inf]
        if self._like_fairseq and self.rules.forced(node.tokens) is not None:
            penalties = dict(self.rules.penalties)
            return [c._replace(score=c.log_prob - penalties.get(c.token, 0)) for c in allowed]
        return allowed

    def is_end(self, length: int, token: int) -> bool:
        """Whether an output ends with this token, after `length` others with the start token."""
        return token in self.rules.eos_tokens or length >= self.rules.max_new_tokens

    def unscored(self) -> list[Node]:
        """The beams that the next pass must read."""
        return [beam.node for beam in self.beams if beam.node.candidates is None]

    def block(self, nodes: list[Node]) -> Block:
        """Give cells to these unscored nodes, each of which comes after its parent."""
        taken = set(chain.from_iterable(node.path for node in self._scored_leaves()))
        free = (cell for cell in count() if cell not in taken)
        for node, cell in zip(nodes, free, strict=False):
            node.path = [*node.parent.path, cell] if node.parent else [cell]
            self.request.cells = max(self.request.cells, cell + 1)
        tokens, paths = [node.tokens[-1] for node in nodes], [node.path for node in nodes]
        return Block(self.request.slot, tokens, [], [], paths)

    def advance(self) -> int:
        """After a pass, take every step for which all beams are scored. Returns how many."""
        request, steps = self.request, 0
        while self.beams and all(beam.node.candidates is not None for beam in self.beams):
            self._step()
            steps += 1
        request.accepted_lengths.append(steps)
        rivals = self.beams + self.finished if self.beams else self.finished[:1]
        if not rivals:
            request.error = SpecDecError(
                "the logit rules ban every token, so beam search has no output"
            )
            return steps
        tails = [beam.node.tokens[len(request.tokens) :] for beam in rivals]
        request.tokens = request.tokens + tails[0][: shared_length(tails)]
        if not self.beams:
            # If the logit rules leave too few outputs, the last one fills the list.
            padded = self.finished + self.finished[-1:] * self.settings.outputs
            request.finish([self._output(beam) for beam in padded[: self.settings.outputs]])
        return steps

    def _output(self, beam: Beam) -> Output:
        request, tokens = self.request, beam.node.tokens
        reason = self.rules.finish_reason(tokens)
        assert reason
        states = beam.node.states(0) if request.settings.keeps_states else []
        return request.output(tokens, list(beam.log_probs), reason, states)._replace(
            score=beam.score
        )

    def _step(self) -> None:
        size, length = self.settings.size, len(self.beams[0].node.tokens)
        ranked = [
            (beam.score + candidate.score, beam, candidate)
            for beam in self.beams
            for candidate in beam.node.candidates or ()
        ]
        ranked.sort(key=lambda entry: -entry[0])
        before, self.beams = self.beams, []
        for rank, (score, beam, candidate) in enumerate(ranked):
            ends = self.is_end(length, candidate.token)
            if rank < size or not ends:
                grown = Beam(
                    score, beam.node.child(candidate.token), (*beam.log_probs, candidate.log_prob)
                )
                if ends:
                    self.finished.append(grown._replace(score=self._penalized(score, length)))
                else:
                    self.beams.append(grown)
            if len(self.beams) == size:
                break
        for beam in before:  # frees the branches that were not taken
            beam.node.children, beam.node.candidates = {}, []
        if self._like_fairseq:
            del self.finished[size:]
        self.finished = sorted(self.finished, key=lambda beam: -beam.score)[:size]
        if self.beams and len(self.finished) == size and self._should_stop(length):
            self.beams = []

    def _should_stop(self, length: int) -> bool:
        """Once there are as many finished outputs as beams."""
        if self.settings.early_stopping is True:
            return True
        if self.settings.early_stopping == "never" and self.settings.length_penalty > 0:
            length = self.rules.max_new_tokens
        return self._penalized(self.beams[0].score, length) <= self.finished[-1].score

    def _penalized(self, score: float, length: int) -> float:
        if not self._like_fairseq:
            length = max(length - len(self.rules.forced_prefix), 1)
        return score / length**self.settings.length_penalty

    def _scored_leaves(self) -> Iterator[Node]:
        """Their paths hold every cell that may be read again."""
        stack = [beam.node for beam in self.beams]
        yield from (node.parent for node in stack if node.candidates is None and node.parent)
        while stack:
            if (node := stack.pop()).candidates is not None:
                stack += node.children.values()
                yield node
