"""One source's beam search, which steps on for as long as its beams have been scored.

Its beams are nodes of one tree in one slot of the cache, so they share the source's keys and
values, and those of their common tokens. Nothing is copied when beams change places.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain, count
from typing import NamedTuple

import torch
from torch import Tensor

from specdec.decoding.drafting import SourceRow
from specdec.decoding.rows import FinishReason, Row, shared_length
from specdec.model.blocks import Block
from specdec.options import BeamSettings


class Option(NamedTuple):
    """A next token."""

    token: int
    # After the logit rules, and before them.
    score: float
    log_prob: float


@dataclass(eq=False)
class Node:
    """A prefix of an output."""

    # The start token first.
    tokens: list[int]
    parent: "Node | None" = None
    # By token: those that the search has reached, or that were drafted.
    children: dict[int, "Node"] = field(default_factory=dict)
    # Once a pass has read it: its cells in the cache, its [width] state, and its best options.
    path: list[int] = field(default_factory=list)
    state: Tensor | None = None
    options: list[Option] | None = None

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node([*self.tokens, token], self)
        return self.children[token]

    def states(self, first: int, empty: Tensor) -> Tensor:
        """[n, width]: those of its tokens from index `first` to the one before its newest."""
        found: list[Tensor] = []
        node = self.parent
        while node and len(node.tokens) > first:
            assert node.state is not None
            found.append(node.state)
            node = node.parent
        return torch.stack(found[::-1]) if found else empty


class Beam(NamedTuple):
    score: float
    node: Node
    log_probs: tuple[float, ...] = ()


@dataclass(kw_only=True)
class Search(Row):
    """As a row, it holds the tokens that no later step can change."""

    settings: BeamSettings
    source: SourceRow
    # The best first, in both. A finished one's score has the length penalty.
    beams: list[Beam] = field(default_factory=list)
    finished: list[Beam] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.beams = [Beam(0.0, Node(list(self.tokens)))]

    @property
    def finish_reason(self) -> FinishReason | None:
        return None if self.beams else "eos"

    @property
    def options_needed(self) -> int:
        """Of any one node's."""
        return self.settings.size + len(self.rules.eos_tokens)

    def is_end(self, length: int, token: int) -> bool:
        """Whether an output ends with this token, after `length` others with the start token."""
        return token in self.rules.eos_tokens or length >= self.rules.max_new_tokens

    def block(self, nodes: list[Node]) -> Block:
        """Give cells to these unscored nodes, each of which comes after its parent."""
        taken = set(chain.from_iterable(node.path for node in self._scored_leaves()))
        free = (cell for cell in count() if cell not in taken)
        for node, cell in zip(nodes, free, strict=False):
            node.path = [*node.parent.path, cell] if node.parent else [cell]
        return Block(self.source.slot, [n.tokens[-1] for n in nodes], [n.path for n in nodes])

    def replay(self) -> None:
        """After a pass: take each step for which all beams are scored."""
        steps = 0
        while self.beams and all(beam.node.options is not None for beam in self.beams):
            self._step()
            steps += 1
        self.yields.append(steps)
        rivals = self.beams + self.finished if self.beams else self.finished[:1]
        if outputs := [beam.node.tokens for beam in rivals]:
            self.tokens = outputs[0][: shared_length(outputs)]

    def outputs(self) -> list[Row]:
        """The n-best list. If the logit rules leave fewer outputs, the last one fills it."""
        padded = self.finished + self.finished[-1:] * self.settings.outputs
        return [
            Row(
                index=self.index,
                sample=rank,
                rules=self.rules,
                tokens=node.tokens,
                states=self.states,
                log_probs=list(log_probs),
                yields=self.yields,
                kept_states=self.kept_states and [*self.kept_states, node.states(0, self.states)],
            )
            for rank, (_, node, log_probs) in enumerate(padded[: self.settings.outputs])
        ]

    def _step(self) -> None:
        size, length = self.settings.size, len(self.beams[0].node.tokens)
        candidates = [
            (beam.score + option.score, beam, option)
            for beam in self.beams
            for option in beam.node.options or ()
        ]
        candidates.sort(key=lambda candidate: -candidate[0])
        before, self.beams = self.beams, []
        for rank, (score, beam, option) in enumerate(candidates):
            ends = self.is_end(length, option.token)
            if rank < size or not ends:
                grown = Beam(
                    score, beam.node.child(option.token), (*beam.log_probs, option.log_prob)
                )
                if ends:
                    self.finished.append(grown._replace(score=self._penalized(score, length)))
                else:
                    self.beams.append(grown)
            if len(self.beams) == size:
                break
        for beam in before:  # frees the branches that were not taken
            beam.node.children = {}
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
        chosen = max(length - len(self.rules.forced_prefix), 1)
        return score / chosen**self.settings.length_penalty

    def _scored_leaves(self) -> Iterator[Node]:
        """Their paths hold every cell that may be read again."""
        stack = [beam.node for beam in self.beams]
        yield from (node.parent for node in stack if node.options is None and node.parent)
        while stack:
            if (node := stack.pop()).options is not None:
                stack += node.children.values()
                yield node
