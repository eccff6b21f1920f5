"""One request's beam search, which takes as many steps as it has scores for.

Its beams are nodes of one tree in one slot of the cache, so they share the source's keys and
values, and those of their common tokens. Nothing is copied when beams are reordered.

The ranking is transformers'. fairseq's differs in two ways: forced tokens count towards a beam's
score and length, and the outputs are the first that finish rather than the best.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count
from typing import Generic, NamedTuple, TypeVar

from torch import Tensor

from specdec.decoding.request import Output, Request, shared_length
from specdec.errors import SpecDecError
from specdec.model.blocks import Block

# How a backend names a node.
AnyNode = TypeVar("AnyNode")
# Of the best token after a beam that has no scores yet. Chosen on newstest2013 and CNN's dev set.
USUAL_SCORE = -0.15


class Search(ABC, Generic[AnyNode]):
    """What drafting needs of a search. `TreeSearch` is in Python, and beam_native.py has C's."""

    def __init__(self, request: Request) -> None:
        assert request.settings.beams
        self.request, self.rules, self.settings = request, request.rules, request.settings.beams
        # How many tokens each beam has, with the start token.
        self.length = 1

    @property
    @abstractmethod
    def unscored_count(self) -> int:
        """How many beams the next pass must read."""

    @abstractmethod
    def predicted(self, steps: int) -> list[tuple[int, AnyNode]]:
        """Run ahead on the known scores. Lists the unscored nodes on the way, with their steps."""

    @abstractmethod
    def add_draft(self, root: AnyNode, block: Block) -> list[AnyNode]:
        """The node for each token of a block that begins at `root`."""

    @abstractmethod
    def tokens(self, node: AnyNode) -> list[int]:
        """The start token first."""

    @abstractmethod
    def states(self, node: AnyNode, first: int) -> list[Tensor]:
        """[1, width] each: the states that chose the node's tokens after index `first`."""

    def _count_pass(self, steps: int) -> None:
        self.request.accepted_lengths.append(steps)
        self.length += steps

    def _output(
        self, tokens: list[int], log_probs: list[float], score: float, states: list[Tensor]
    ) -> Output:
        reason = self.rules.finish_reason(tokens)
        assert reason
        return self.request.output(tokens, log_probs, reason, states)._replace(score=score)

    def _finish(self, outputs: Sequence[Output]) -> None:
        """With the best outputs, as many as were asked for or as there are."""
        request, wanted = self.request, self.settings.outputs
        if not outputs:
            message = "the logit rules ban every token, so beam search has no output"
            request.error = SpecDecError(message)
            return
        request.tokens = [self.rules.start_token, *outputs[0].tokens]
        # If the logit rules leave too few outputs, the last one fills the list.
        request.finish([*outputs, *[outputs[-1]] * (wanted - len(outputs))])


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


class Beam(NamedTuple):
    score: float
    node: Node
    log_probs: tuple[float, ...] = ()


class TreeSearch(Search[Node]):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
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

    def _is_end(self, length: int, token: int) -> bool:
        """Whether an output ends with this token, after `length` others with the start token."""
        return token in self.rules.eos_tokens or length >= self.rules.max_new_tokens

    def unscored(self) -> list[Node]:
        """The beams that the next pass must read."""
        return [beam.node for beam in self.beams if beam.node.candidates is None]

    @property
    def unscored_count(self) -> int:
        return len(self.unscored())

    def predicted(self, steps: int) -> list[tuple[int, Node]]:
        beams: list[tuple[float, Node | None]] = [(beam.score, beam.node) for beam in self.beams]
        met = []
        for step in range(steps + 1):
            ranked: list[tuple[float, Node | None, int]] = []
            for score, node in beams:
                if node and node.candidates is not None:
                    length = len(node.tokens)
                    going_on = (c for c in node.candidates if not self._is_end(length, c.token))
                    ranked += [(score + each.score, node, each.token) for each in going_on]
                    continue
                ranked.append((score + USUAL_SCORE, None, 0))
                if node:
                    met.append((step, node))
            best = sorted(ranked, key=lambda entry: -entry[0])[: self.settings.size]
            beams = [(score, parent and parent.child(token)) for score, parent, token in best]
        return met

    def add_draft(self, root: Node, block: Block) -> list[Node]:
        nodes = [root]
        for token, parent in zip(block.tokens[1:], block.parents[1:], strict=True):
            nodes.append(nodes[parent].child(token))
        return nodes

    def tokens(self, node: Node) -> list[int]:
        return node.tokens

    def states(self, node: Node, first: int) -> list[Tensor]:
        found: list[Tensor] = []
        above = node.parent
        while above and len(above.tokens) > first:
            assert above.pass_states is not None
            found.append(above.pass_states[above.row : above.row + 1])
            above = above.parent
        return found[::-1]

    def block(self, nodes: list[Node]) -> Block:
        """Give cells to these unscored nodes, each of which comes after its parent."""
        taken = set(chain.from_iterable(node.path for node in self._scored_leaves()))
        free = (cell for cell in count() if cell not in taken)
        for node, cell in zip(nodes, free, strict=False):
            node.path = [*node.parent.path, cell] if node.parent else [cell]
            self.request.cells = max(self.request.cells, cell + 1)
        tokens, paths = [node.tokens[-1] for node in nodes], [node.path for node in nodes]
        return Block(self.request.slot, tokens, [], [], paths)

    def advance(self) -> None:
        """After a pass, take every step for which all beams are scored."""
        request, steps = self.request, 0
        while self.beams and all(beam.node.candidates is not None for beam in self.beams):
            self._step()
            steps += 1
        self._count_pass(steps)
        if self.beams:
            tails = [beam.node.tokens[len(request.tokens) :] for beam in self.beams + self.finished]
            request.tokens = request.tokens + tails[0][: shared_length(tails)]
        else:
            self._finish(list(map(self._output_of, self.finished[: self.settings.outputs])))

    def _output_of(self, beam: Beam) -> Output:
        states = self.states(beam.node, 0) if self.request.settings.keeps_states else []
        return self._output(beam.node.tokens, list(beam.log_probs), beam.score, states)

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
            ends = self._is_end(length, candidate.token)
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
