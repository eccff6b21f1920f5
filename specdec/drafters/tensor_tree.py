"""Grow a batch's trees of the likeliest continuations in PyTorch. trees.h does so in C."""

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.drafting import PaddedDraft, RowTensors
from specdec.decoding.tensor_rules import TensorRules
from specdec.kernels.bindings import C
from specdec.model.blocks import Ragged
from specdec.model.recording import Graphs

MOST_GUESSES: int = C.MOST_GUESSES
# A graph cannot count the nodes that are worth extending, so it extends this many at each depth.
_RECORDED_FRONTIER = 4


class TensorTree:
    """Grows a depth at a time. No node is likelier than its parent, so the best form a tree.

    The frontier is the newest nodes whose children could still be among the likeliest.
    """

    def __init__(self, rows: RowTensors, rules: TensorRules, count: int, graphs: Graphs) -> None:
        """A tree keeps at most `count` nodes, and gets as deep as `rows.forced` reaches."""
        self._rows, self._rules, self._count, self._graphs = rows, rules, count, graphs
        self._depth, self._limits = 0, rows.sizes[:, 3:]
        # [rows, nodes]: the root, then the likeliest first. A dropped node has a path_prob of -1.
        self._tokens = self._parents = torch.zeros_like(self._limits)
        self._path_probs = torch.ones_like(self._limits, dtype=torch.float64)
        # The frontier's layout. Then each node's index, [rows, widest], and its path probability
        # and history, end to end.
        self.frontier = Ragged([1] * len(self._limits), graphs.device)
        self._indices, self._weights = self._parents, self._path_probs[:, 0]
        self._histories = rows.histories

    def grow(self, probabilities: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor] | None:
        """Take each frontier node's guesses, [nodes, guesses] each.

        Returns, for each node of the new frontier, its parent's place in the old frontier and its
        token. Returns None once the trees are whole.
        """
        rows, old, guesses = self._rows, self.frontier, tokens.shape[1]
        lengths = rows.sizes[:, 0][old.rows] + self._depth
        probabilities, tokens = self._allowed(probabilities.double(), tokens, lengths)
        children = old.pad(probabilities * self._weights[:, None]).flatten(1)
        children = children.where((children > 0) & (children >= rows.thresholds[:, None]), -1)

        known = self._tokens.shape[1]
        ranked, order = torch.cat([self._path_probs, children], dim=1).sort(
            dim=1, descending=True, stable=True
        )
        parents = torch.cat([self._parents, self._indices.repeat_interleave(guesses, dim=1)], dim=1)
        kept = order[:, : 1 + self._count]
        ranks = torch.arange(kept.shape[1], device=kept.device)
        self._parents = order.argsort(dim=1).gather(1, parents.gather(1, kept))
        self._tokens = torch.cat([self._tokens, old.pad(tokens).flatten(1)], dim=1).gather(1, kept)
        self._path_probs = ranked[:, : 1 + self._count].where(ranks <= self._limits, -1)
        self._depth += 1
        if self._depth == rows.forced.shape[1]:
            return None

        is_open = (kept >= known) & (self._path_probs > 0) & (ranks < self._limits)
        is_open &= ~self._rules.is_eos(self._tokens)
        self.frontier = new = self._graphs.layout(
            is_open.sum(dim=1), min(_RECORDED_FRONTIER, len(ranks))
        )
        if not new.shape[1]:
            return None
        self._indices = is_open.byte().argsort(dim=1, descending=True, stable=True)[
            :, : new.shape[1]
        ]
        nodes = new.rows, new.unpad(self._indices)
        self._weights, tokens = (self._path_probs * is_open)[nodes], self._tokens[nodes]
        places = old.pad(torch.arange(len(lengths), device=kept.device))
        origins = places[new.rows, (kept[nodes] - known).clamp(min=0) // guesses]
        if self._rules.reads_history:
            self._histories = self._histories[origins].scatter(
                1, lengths[origins, None], tokens[:, None]
            )
        return origins, tokens

    def draft(self) -> PaddedDraft:
        return PaddedDraft(self._tokens[:, 1:], self._parents[:, 1:], self._path_probs[:, 1:])

    def _allowed(
        self, probabilities: Tensor, tokens: Tensor, lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The guesses under the logit rules."""
        forced = self._rows.forced[:, self._depth][self.frontier.rows]
        if (bans := self._rules.bans(self._histories, lengths, forced)) is not None:
            lost = probabilities * (tokens[..., None] == bans[:, None]).any(dim=2)
            probabilities = (probabilities - lost) / (1 - lost.sum(1, keepdim=True)).clamp(min=1e-6)
        is_free = forced[:, None] < 0
        certain = F.pad(probabilities.new_ones(1), (0, tokens.shape[1] - 1))
        return probabilities.clamp(max=1).where(is_free, certain), tokens.where(
            is_free, forced[:, None]
        )
