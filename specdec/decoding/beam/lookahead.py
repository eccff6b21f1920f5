"""Which prefixes a beam search is likely to need after its next step, and drafts for them."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from specdec.decoding.beam.search import Node, Search
from specdec.decoding.drafting import Drafter, OutputRow
from specdec.decoding.proposals import proposals_from

# Chosen on summaries of CNN validation articles.
_STEP_CHANCE = 0.9  # that a foreseen step goes as foreseen
_USUAL_SCORE = -0.3  # of the best token after a beam that has no scores yet


class Guess(NamedTuple):
    """An unscored node."""

    # That the search will need it.
    chance: float
    search: Search
    node: Node


def foreseen(search: Search, steps: int) -> list[Guess]:
    """The unscored nodes that the search meets in its next steps, if each of them goes on well."""
    beams: list[tuple[float, Node | None]] = [(beam.score, beam.node) for beam in search.beams]
    met = []
    for step in range(steps + 1):
        candidates: list[tuple[float, Node | None, int]] = []
        for score, node in beams:
            if node and node.options is not None:
                going_on = (o for o in node.options if not search.is_end(len(node.tokens), o.token))
                candidates += [(score + option.score, node, option.token) for option in going_on]
                continue
            candidates.append((score + _USUAL_SCORE, None, 0))
            if node:
                met.append(Guess(_STEP_CHANCE**step, search, node))
        best = sorted(candidates, key=lambda candidate: -candidate[0])[: search.settings.size]
        beams = [(score, parent and parent.child(token)) for score, parent, token in best]
    return met


@dataclass
class BeamDrafts:
    """Lends a drafter's slots to beams. A beam that goes on from a slot's tokens takes that one."""

    drafter: Drafter[Any]
    vocab_size: int
    # The drafter has this many slots for each of the batch's.
    slots_each: int
    state: Any = None
    # By the drafter's slot: its search, and the tokens that it was last shown.
    _shown: dict[int, tuple[Search, list[int]]] = field(default_factory=dict)

    def extend(self, tips: Sequence[Guess], steps: int, least_chance: float) -> list[Guess]:
        """Drafts that follow these nodes, to at most `steps` past their searches' beams."""
        rows: dict[int, tuple[Guess, OutputRow]] = {}
        starting = []
        for tip in tips:
            search, tokens = tip.search, tip.node.tokens
            reach = min(len(search.beams[0].node.tokens) + steps, search.rules.max_new_tokens)
            first = search.source.slot * self.slots_each
            free = [slot for slot in range(first, first + self.slots_each) if slot not in rows]
            if reach <= len(tokens) or not free:
                continue
            slot = max(free, key=lambda slot: self._tokens_known(slot, search, tokens))
            if not (known := self._tokens_known(slot, search, tokens)):
                starting.append(replace(search.source, slot=slot))
            self._shown[slot] = search, tokens
            row = OutputRow(
                slot=slot,
                tokens=list(tokens),
                states=tip.node.states(max(known - 1, 0), search.states),
                limit=reach - len(tokens),
                min_confidence=least_chance / tip.chance,
                rules=search.rules,
            )
            rows[slot] = tip, row
        if starting:
            self.state = self.drafter.start(self.state, starting)
        return self._drafted([rows[slot] for slot in sorted(rows)]) if rows else []

    def _drafted(self, asked: list[tuple[Guess, OutputRow]]) -> list[Guess]:
        rows = [row for _, row in asked]
        proposals = proposals_from(self.drafter.draft(self.state, rows), rows, self.vocab_size)
        guesses = []
        for (tip, row), proposal in zip(asked, proposals, strict=True):
            block, nodes = proposal.block, [tip.node]
            for token, path, chance in zip(
                block.tokens[1:], block.paths[1:], proposal.chances, strict=True
            ):
                nodes.append(nodes[path[-2]].child(token))
                if token not in row.rules.eos_tokens:
                    chance *= tip.chance * _STEP_CHANCE ** (len(path) - 1)
                    guesses.append(Guess(chance, tip.search, nodes[-1]))
        return guesses

    def _tokens_known(self, slot: int, search: Search, tokens: list[int]) -> int:
        """How many of these the slot has seen, or 0 if it has seen any others."""
        owner, seen = self._shown.get(slot, (None, []))
        fits = owner is search and len(seen) < len(tokens) and tokens[: len(seen)] == seen
        return len(seen) if fits else 0
