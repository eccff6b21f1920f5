"""Grow a batch's trees of the likeliest continuations in PyTorch. trees.h does so in C.

A tree grows a depth at a time. No node is likelier than its parent, so the likeliest form a tree.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.tensor_blocks import PaddedDraft
from specdec.decoding.tensor_drafting import Histories, RowTensors
from specdec.kernels.bindings import C
from specdec.kernels.fusion import fused
from specdec.model.blocks import Ragged, on_host
from specdec.model.recording import Graphs

MOST_GUESSES: int = C.MOST_GUESSES
# A graph cannot count the nodes that are worth extending, so it extends this many at each depth.
RECORDED_FRONTIER = 4


class Frontier(NamedTuple):
    """The newest nodes whose children could still be among the likeliest.

    In a graph, copies of the root with a path probability of 0 fill each row.
    """

    layout: Ragged
    # [rows, widest]: each node's index in its tree.
    indices: Tensor
    # [nodes] each. An origin is the parent's place in the last frontier, which the roots lack.
    path_probs: Tensor
    tokens: Tensor | None
    origins: Tensor | None
    # [nodes, any], if a logit rule reads them.
    histories: Tensor | None


class TensorTree:
    def __init__(
        self, roots: PaddedDraft, rows: RowTensors, histories: Histories, graphs: Graphs
    ) -> None:
        """`roots` are from `bare_roots`."""
        self._rows, self._graphs, self._nodes = rows, graphs, roots
        layout = Ragged([1] * len(rows.limits), graphs.device)
        own = histories.tokens[rows.slots] if rows.rules.reads_history else None
        self.frontier = Frontier(layout, roots.parents, roots.path_probs[:, 0], None, None, own)
        self.depth = 0

    def grow(self, probabilities: Tensor, tokens: Tensor, by_row: bool = False) -> bool:
        """Take the [nodes, guesses] guesses of each frontier node, or those of each row.

        A row's guesses were made without seeing the nodes, so they often repeat a node's token,
        which text seldom does. Such a guess is dropped, as a banned one is.

        Returns whether the trees can grow further.
        """
        given = probabilities, tokens, by_row, self._rows, self.depth, self._graphs
        self._nodes, frontier = grown(self._nodes, self.frontier, *given)
        self.frontier, self.depth = frontier or self.frontier, self.depth + 1
        return frontier is not None and self.depth < self._rows.depth

    def draft(self) -> PaddedDraft:
        return PaddedDraft(*(part[:, 1:] for part in self._nodes))


def bare_roots(rows: RowTensors) -> PaddedDraft:
    """On the host. They come with the message, as making them would take three launches."""
    zeros = on_host(np.zeros((len(rows.limits), 1)))
    return PaddedDraft(zeros, zeros, on_host(np.ones(zeros.shape), np.float64))


@fused()
def grown(
    nodes: PaddedDraft,
    old: Frontier,
    probabilities: Tensor,
    tokens: Tensor,
    by_row: bool,
    rows: RowTensors,
    depth: int,
    graphs: Graphs,
) -> tuple[PaddedDraft, Frontier | None]:
    """The trees with one more depth, and their frontier. `nodes` hold the root at index 0."""
    layout, guesses, limits = old.layout, tokens.shape[1], rows.limits[:, None]
    if by_row:
        probabilities, tokens = probabilities[layout.rows], tokens[layout.rows]
    probabilities, tokens = _allowed(probabilities.double(), tokens, by_row, old, rows, depth)
    children = layout.pad(probabilities * old.path_probs[:, None]).flatten(1)
    children = children.where(children >= rows.thresholds[:, None].clamp(min=1e-300), -1)

    known = nodes.tokens.shape[1]
    candidates = torch.cat([nodes.path_probs, children], dim=1)
    ranked, order = candidates.sort(dim=1, descending=True, stable=True)
    parents = torch.cat([nodes.parents, old.indices.repeat_interleave(guesses, dim=1)], dim=1)
    kept = order[:, : 1 + rows.most_tokens]
    ranks = torch.arange(kept.shape[1], device=kept.device)
    nodes = PaddedDraft(
        torch.cat([nodes.tokens, layout.pad(tokens).flatten(1)], dim=1).gather(1, kept),
        order.argsort(dim=1).gather(1, parents.gather(1, kept)),
        ranked[:, : 1 + rows.most_tokens].where(ranks <= limits, -1),
    )
    if depth + 1 == rows.depth and not graphs.records:
        return nodes, None

    is_open = (kept >= known) & (nodes.path_probs > 0) & (ranks < limits)
    is_open &= ~rows.rules.is_eos(nodes.tokens)
    new = graphs.layout(is_open.sum(dim=1), min(RECORDED_FRONTIER, len(ranks)))
    if not new.shape[1]:
        return nodes, None
    are_open, indices = is_open.sort(dim=1, descending=True, stable=True)
    indices = indices[:, : new.shape[1]] * are_open[:, : new.shape[1]]
    path_probs, tokens, sources = (
        new.unpad(part.gather(1, indices))
        for part in (nodes.path_probs * is_open, nodes.tokens, kept)
    )
    places = layout.pad(torch.arange(len(probabilities), device=kept.device))
    origins, histories = places[new.rows, (sources - known).clamp(min=0) // guesses], None
    if old.histories is not None:
        ends = rows.lengths[new.rows, None] + depth
        histories = old.histories[origins].scatter(1, ends, tokens[:, None])
    return nodes, Frontier(new, indices, path_probs, tokens, origins, histories)


def _allowed(
    probabilities: Tensor,
    tokens: Tensor,
    by_row: bool,
    frontier: Frontier,
    rows: RowTensors,
    depth: int,
) -> tuple[Tensor, Tensor]:
    """The guesses under the logit rules."""
    owners = frontier.layout.rows
    forced = None if rows.forced is None else rows.forced[owners, depth]
    bans = None
    if not rows.rules.are_idle:
        histories = tokens if frontier.histories is None else frontier.histories
        bans = rows.rules.bans(histories, rows.lengths[owners] + (depth - 1), forced)
    if by_row and frontier.tokens is not None:
        repeats = frontier.tokens[:, None]
        bans = repeats if bans is None else torch.cat([bans, repeats], dim=1)
    if bans is not None:
        lost = probabilities * (tokens[..., None] == bans[:, None]).any(dim=2)
        probabilities = (probabilities - lost) / (1 - lost.sum(1, keepdim=True)).clamp(min=1e-6)
    probabilities = probabilities.clamp(max=1)
    if forced is None:
        return probabilities, tokens
    is_free, certain = (
        forced[:, None] < 0,
        F.pad(probabilities.new_ones(1), (0, tokens.shape[1] - 1)),
    )
    return probabilities.where(is_free, certain), tokens.where(is_free, forced[:, None])
