"""The two ways to grow a draft: a tree of the likeliest continuations, or a single chain."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from specdec.decoding.acceptance import top_tokens
from specdec.decoding.request import Request
from specdec.decoding.sampler import sample_drafts
from specdec.kernels.bindings import C
from specdec.model.blocks import Block

MOST_GUESSES: int = C.MOST_GUESSES


@dataclass(frozen=True, eq=False)
class Node:
    # The request's tokens, then the drafted ones up to this.
    history: list[int]
    parent: "Node | None" = None
    path_prob: float = 1.0


class Tree:
    """Grows a depth at a time. No node is likelier than its parent, so the best form a tree."""

    def __init__(self, request: Request) -> None:
        self._request, self._root = request, Node(request.tokens)
        self._nodes: list[Node] = []
        # The nodes whose children could still be among the likeliest.
        self.frontier = [self._root] if request.draft_limit > 0 else []

    def grow(self, guesses: Sequence[dict[int, float]]) -> list[int]:
        """Take the next tokens of each frontier node, with their probabilities.

        Returns, for each node of the new frontier, its parent's index in the old one.
        """
        request = self._request
        children = {
            Node([*node.history, token], node, node.path_prob * probability): index
            for index, (node, guess) in enumerate(zip(self.frontier, guesses, strict=True))
            for token, probability in self._allowed(node, guess).items()
            if probability and node.path_prob * probability >= request.draft_threshold
        }
        ranked = sorted([*self._nodes, *children], key=lambda node: -node.path_prob)
        self._nodes = ranked[: request.draft_limit]
        self.frontier = [
            node
            for node in ranked[: request.draft_limit - 1]
            if node in children and node.history[-1] not in request.rules.eos_tokens
        ]
        return [children[node] for node in self.frontier]

    def block(self) -> Block:
        block = self._request.empty_block()
        indices: dict[Node | None, int] = {self._root: 0}
        for node in self._nodes:
            indices[node] = block.add(node.history[-1], indices[node.parent], node.path_prob)
        return block

    def _allowed(self, node: Node, guess: dict[int, float]) -> dict[int, float]:
        """The guess under the logit rules."""
        if (forced := self._request.rules.forced(node.history)) is not None:
            return {forced: 1.0}
        banned = guess.keys() & self._request.rules.banned(node.history)
        left = max(1 - sum(guess[token] for token in banned), 1e-6)
        return {token: min(p / left, 1.0) for token, p in guess.items() if token not in banned}


class Chain:
    """One continuation, grown a token at a time from a drafter's scores."""

    def __init__(self, request: Request) -> None:
        self.request, self.block = request, request.empty_block()
        # The request's tokens, then the drafted ones.
        self.history = list(request.tokens)

    def can_grow(self, threshold: float) -> bool:
        """Whether there is room for another token, and those so far are likely enough."""
        drafted = len(self.block.tokens) - 1
        has_ended = drafted and self.history[-1] in self.request.rules.eos_tokens
        has_room = drafted < self.request.draft_limit and not has_ended
        return has_room and self.block.path_probs[-1] >= threshold

    def add(self, token: int, probability: float) -> None:
        block = self.block
        self.history.append(token)
        block.add(token, len(block.tokens) - 1, block.path_probs[-1] * probability)

    @staticmethod
    def grow(
        chains: Sequence["Chain"], scores: Tensor, confidence: Sequence[float] | None = None
    ) -> None:
        """Add the top token of each row of [chains, vocabulary] scores; under sampling, a draw.

        `confidence` is the probability that each is accepted: by default, the top token's.
        """
        # Taken before the temperature, as a low one makes any drafter look sure.
        confidence = confidence or scores.softmax(dim=-1).amax(dim=-1).tolist()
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
