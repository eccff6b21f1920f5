"""The likeliest few continuations of a row, grown as a tree one depth at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from specdec.decoding.drafting import Draft, OutputRow


@dataclass(frozen=True, eq=False)
class Node:
    # The row's tokens, then the drafted ones up to this.
    history: list[int]
    parent: "Node | None" = None
    # That this token is kept if those before it are, and that all of them are.
    confidence: float = 1.0
    chance: float = 1.0


class Tree:
    """No node is likelier than its parent, so the likeliest `row.limit` nodes are a tree."""

    def __init__(self, row: OutputRow) -> None:
        self._row = row
        self._nodes: list[Node] = []
        # The nodes whose children may still earn a place.
        self.tips = [Node(row.tokens)] if row.limit > 0 else []

    def grow(self, guesses: Sequence[dict[int, float]]) -> list[int]:
        """Take each tip's next tokens and their probabilities. Returns each new tip's old one."""
        children = {
            Node([*tip.history, token], tip, confidence, tip.chance * confidence): index
            for index, (tip, guess) in enumerate(zip(self.tips, guesses, strict=True))
            for token, confidence in self._allowed(tip, guess).items()
            if confidence and tip.chance * confidence >= self._row.min_confidence
        }
        ranked = sorted([*self._nodes, *children], key=lambda node: -node.chance)
        self._nodes = ranked[: self._row.limit]
        self.tips = [
            node
            for node in ranked[: self._row.limit - 1]
            if node in children and node.history[-1] not in self._row.rules.eos_tokens
        ]
        return [children[tip] for tip in self.tips]

    def _allowed(self, tip: Node, guess: dict[int, float]) -> dict[int, float]:
        if (forced := self._row.rules.forced(tip.history)) is not None:
            return {forced: 1.0}
        banned = guess.keys() & self._row.rules.banned(tip.history)
        left = max(1 - sum(guess[token] for token in banned), 1e-6)
        return {token: min(p / left, 1.0) for token, p in guess.items() if token not in banned}

    @staticmethod
    def as_draft(trees: Sequence["Tree"]) -> Draft:
        rows = [tree._nodes for tree in trees]
        draft = Draft.from_lists(
            [[node.history[-1] for node in nodes] for nodes in rows],
            [[node.confidence for node in nodes] for nodes in rows],
        )
        parents = [
            [nodes.index(n.parent) if n.parent in nodes else -1 for n in nodes] for nodes in rows
        ]
        return replace(draft, parents=Draft.from_lists(parents).tokens)
