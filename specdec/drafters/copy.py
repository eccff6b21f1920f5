"""Draft by copying from the source. It needs no training, and suits summaries and edits."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from specdec.decoding.drafting import Draft, OutputRow, SourceRow
from specdec.drafters.tree import Tree

# How an output moves through its source. Chosen on summaries of CNN validation articles.
_GOES_ON = 0.8  # after a copied token, the next one in the source follows
_STAYS_NEAR = 0.5  # otherwise it skips a little way ahead, and does not jump anywhere
_SKIP_DECAY = 0.85
_LEAD_TOKENS = 200  # jumps favour the start of the source
_NOVELTY = 3e-4  # the weight of "this token was not copied"

_MOST_CHILDREN = 4
# After a pause, tokens further back than this say next to nothing.
_REMEMBERED = 16
_SKIPS = (1 - _SKIP_DECAY) * _SKIP_DECAY ** np.arange(24)


class _Source:
    """Tracks where in the source the output is copying from, as a chance for each position.

    A position's chance grows with the length of its match with the output's suffix. Unlike the
    longest match alone, it also breaks ties, outlasts an edit, and says how sure it is.
    """

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = np.array(tokens)
        self.distinct, self.kinds = np.unique(self.tokens, return_inverse=True)
        self.kind_of = {token: kind for kind, token in enumerate(self.distinct.tolist())}
        jumps = 1 / (_LEAD_TOKENS + np.arange(len(tokens)))
        self.jumps = jumps / jumps.sum()

    def first_chances(self) -> np.ndarray:
        return self._wandered(np.eye(1, len(self.tokens))[0])

    def after(self, chances: np.ndarray, token: int) -> np.ndarray:
        """The chance that each position is copied next, once `token` has been written."""
        copied = np.zeros_like(chances)
        copied[1:] = (chances * (self.tokens == token))[:-1]
        total = copied.sum() + _NOVELTY
        strayed = (1 - _GOES_ON) * copied + _NOVELTY * chances
        return (_GOES_ON * copied + self._wandered(strayed)) / total

    def likeliest(self, chances: np.ndarray, banned: list[int]) -> dict[int, float]:
        """The likeliest few tokens, and their chances."""
        by_kind = np.bincount(self.kinds, chances)
        by_kind[[self.kind_of[token] for token in banned if token in self.kind_of]] = 0
        best = (-by_kind).argpartition(min(_MOST_CHILDREN, len(by_kind) - 1))[:_MOST_CHILDREN]
        return dict(zip(self.distinct[best].tolist(), by_kind[best].tolist(), strict=True))

    def _wandered(self, chances: np.ndarray) -> np.ndarray:
        near = _STAYS_NEAR * np.convolve(chances, _SKIPS)[: len(chances)]
        return near + (chances.sum() - near.sum()) * self.jumps


@dataclass
class _Slot:
    source: _Source
    chances: np.ndarray
    # How many of the row's tokens `chances` has taken in. The start token is never copied.
    seen: int = 1


class CopyDrafter:
    def __init__(self, target_ids: Sequence[int] | None = None) -> None:
        """`target_ids` gives each source token's id in the output, where the two differ."""
        self._target_ids = target_ids

    def start(self, state: dict[int, _Slot] | None, rows: Sequence[SourceRow]) -> dict[int, _Slot]:
        slots = state or {}
        for row in rows:
            ids = self._target_ids
            source = _Source(row.tokens if ids is None else [ids[token] for token in row.tokens])
            slots[row.slot] = _Slot(source, source.first_chances())
        return slots

    def draft(self, state: dict[int, _Slot], rows: Sequence[OutputRow]) -> Draft:
        trees = [_continue(state[row.slot], row) for row in rows]
        return Tree.as_draft(trees)


def _continue(slot: _Slot, row: OutputRow) -> Tree:
    tree, source = Tree(row), slot.source
    if not tree.tips:
        return tree
    for token in row.tokens[max(slot.seen, len(row.tokens) - _REMEMBERED) :]:
        slot.chances = source.after(slot.chances, token)
    slot.seen = len(row.tokens)

    chances = [slot.chances]  # those of each tip
    while tree.tips:
        banned = (row.rules.banned(tip.history) for tip in tree.tips)
        parents = tree.grow(list(map(source.likeliest, chances, banned)))
        grown = zip(parents, tree.tips, strict=True)
        chances = [source.after(chances[parent], tip.history[-1]) for parent, tip in grown]
    return tree
