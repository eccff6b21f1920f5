"""Grow a draft on the host: a tree of the likeliest continuations, or a single chain."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from torch import Tensor

from specdec.decoding.drafting import Row
from specdec.decoding.ranking import top_tokens
from specdec.decoding.sampler import sample_drafts
from specdec.decoding.tensor_rules import banned_tokens, ruled_scores
from specdec.model.blocks import Block


@dataclass(frozen=True, eq=False)
class Node:
    # The row's tokens, then the drafted ones up to this.
    history: list[int]
    parent: "Node | None" = None
    path_prob: float = 1.0


class Tree:
    """Grows a depth at a time. No node is likelier than its parent, so the best form a tree."""

    def __init__(self, row: Row) -> None:
        self._row, self._rules, self._root = row, row.request.rules, Node(row.tokens)
        self._nodes: list[Node] = []
        # The nodes whose children could still be among the likeliest.
        self.frontier = [self._root] if row.limit > 0 else []

    def grow(self, guess: Callable[[int, list[int]], dict[int, float]]) -> list[int]:
        """`guess` gives next tokens with probabilities, for a frontier node's index and its bans.

        Returns, for each node of the new frontier, its parent's index in the old frontier.
        """
        row, bans = self._row, banned_tokens(self._rules, [node.history for node in self.frontier])
        children = {
            Node([*node.history, token], node, node.path_prob * min(probability, 1)): index
            for index, node in enumerate(self.frontier)
            for token, probability in (self._forced(node) or guess(index, bans[index])).items()
            if probability and node.path_prob * probability >= row.threshold
        }
        ranked = sorted([*self._nodes, *children], key=lambda node: -node.path_prob)
        self._nodes = ranked[: row.limit]
        self.frontier = [
            node
            for node in ranked[: row.limit - 1]
            if node in children and node.history[-1] not in self._rules.eos_tokens
        ]
        return [children[node] for node in self.frontier]

    def block(self) -> Block:
        block = self._row.empty_block()
        indices: dict[Node | None, int] = {self._root: 0}
        for node in self._nodes:
            indices[node] = block.add(node.history[-1], indices[node.parent], node.path_prob)
        return block

    def _forced(self, node: Node) -> dict[int, float]:
        forced = self._rules.forced(node.history)
        return {} if forced is None else {forced: 1.0}


class Chain:
    """One continuation, grown a token at a time from a drafter's scores."""

    def __init__(self, row: Row) -> None:
        self.row, self.request, self.block = row, row.request, row.empty_block()
        # The row's tokens, then the drafted ones.
        self.history = list(row.tokens)

    def can_grow(self, threshold: float) -> bool:
        """Whether there is room for another token, and those so far are likely enough."""
        drafted = len(self.block.tokens) - 1
        has_ended = drafted and self.history[-1] in self.request.rules.eos_tokens
        has_room = drafted < self.row.limit and not has_ended
        return has_room and self.block.path_probs[-1] >= threshold

    def add(self, token: int, probability: float) -> None:
        block = self.block
        self.history.append(token)
        block.add(token, len(block.tokens) - 1, block.path_probs[-1] * probability)

    @staticmethod
    def scores(chains: Sequence["Chain"], logits: Tensor) -> Tensor:
        """[chains, vocabulary] logits of the next token, after the logit rules."""
        return ruled_scores(logits, ((chain.request.rules, chain.history) for chain in chains))

    @staticmethod
    def grow(chains: Sequence["Chain"], scores: Tensor) -> None:
        """Add the top token of each row of [chains, vocabulary] scores; under sampling, a draw."""
        # Taken before the temperature, as a low one makes any drafter look sure.
        confidence = scores.softmax(dim=-1).amax(dim=-1).tolist()
        tokens = top_tokens(scores).tolist()
        samplers = {
            row: s for row, chain in enumerate(chains) if (s := chain.request.draft_sampler)
        }
        if rows := list(samplers):
            histories = [chains[row].history for row in rows]
            drawn = sample_drafts(list(samplers.values()), scores[rows], histories)
            for row, token, distribution in zip(rows, *drawn, strict=True):
                block, tokens[row] = chains[row].block, token
                block.distributions[len(block.tokens) - 1] = distribution
        for chain, token, probability in zip(chains, tokens, confidence, strict=True):
            chain.add(token, probability)
