"""Draft by copying from the source, which suits summaries and edits, or from a request's hint."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from specdec.decoding.drafting import Description, NewProposer, Proposer, Row
from specdec.decoding.request import Request
from specdec.drafters.native import NativeDrafts
from specdec.drafters.trees import Tree
from specdec.kernels.bindings import Library, Pointer, array_of, buffer, struct
from specdec.model.blocks import Block
from specdec.model.transformer import EncoderDecoder

# How an output moves through its source. Chosen on summaries of CNN validation articles.
_GOES_ON = 0.8  # after a copied token, the next one in the source follows
_STAYS_NEAR = 0.5  # otherwise it skips a little way ahead, and does not jump anywhere
_SKIP_DECAY = 0.85
_LEAD_TOKENS = 200  # jumps favour the start of the source
_NOVELTY = 3e-4  # the weight of "this token was not copied"
# An output follows an earlier one more closely. Chosen on edits of newstest2013.
_GOES_ON_IN_A_HINT, _STARTS_ALIKE = 0.95, 0.8

_MOST_CHILDREN = 4
# After a pause, tokens further back than this hardly affect the alignment.
_REMEMBERED = 16
_SKIPS = (1 - _SKIP_DECAY) * _SKIP_DECAY ** np.arange(24)


class _Origin(NamedTuple):
    """What to copy from, in the output's token ids."""

    tokens: Callable[[Request], list[int]]
    goes_on: float
    # The probability that the output starts where this does.
    starts_alike: float = 0.0

    def indexed(self, request: Request) -> "_Source":
        return _Source(self.tokens(request), self.goes_on, self.starts_alike)


def copy_drafter(target_ids: Callable[[], Sequence[int] | None]) -> Description:
    """`target_ids` gives each source token's id in the output, where the two differ."""
    return Description("copy", lambda model: _load(source_origin(target_ids()), model))


def source_origin(target_ids: Sequence[int] | None) -> _Origin:
    return _Origin(lambda request: request.source_as(target_ids), _GOES_ON)


def _load(origin: _Origin, model: EncoderDecoder) -> NewProposer:
    """A GPU waits for this draft, so its host uses the C code too."""
    library = model.native.library if model.native else model.backend.host_library
    return lambda _: NativeCopyDrafter(library, origin) if library else CopyDrafter(origin)


_HINT = _Origin(lambda request: request.hint, _GOES_ON_IN_A_HINT, _STARTS_ALIKE)
HINT_DRAFTER = Description("hint", partial(_load, _HINT), needs_hint=True)


class _Source:
    """Tracks the alignment: for each source position, the probability that it is copied next.

    That grows with the length of the position's match with the end of the output. Unlike the
    longest match alone, it also breaks ties, survives an edit, and says how sure it is.
    """

    def __init__(self, tokens: list[int], goes_on: float, starts_alike: float) -> None:
        self.tokens, self._goes_on = np.array(tokens), goes_on
        self.distinct, self.kinds = np.unique(self.tokens, return_inverse=True)
        self.kind_of = {token: kind for kind, token in enumerate(self.distinct.tolist())}
        jumps = 1 / (_LEAD_TOKENS + np.arange(len(tokens)))
        self.jumps = jumps / jumps.sum()
        start = np.eye(1, len(tokens))[0]
        self.alignment = starts_alike * start + (1 - starts_alike) * self._after_jump(start)
        # How many of the output's tokens that has taken in. The start token is never copied.
        self.seen = 1

    def alignment_after(self, output: list[int]) -> np.ndarray:
        for token in output[max(self.seen, len(output) - _REMEMBERED) :]:
            self.alignment = self.after(self.alignment, token)
        self.seen = len(output)
        return self.alignment

    def after(self, alignment: np.ndarray, token: int) -> np.ndarray:
        """The alignment once `token` has been written."""
        copied = np.zeros_like(alignment)
        copied[1:] = (alignment * (self.tokens == token))[:-1]
        total = copied.sum() + _NOVELTY
        strayed = (1 - self._goes_on) * copied + _NOVELTY * alignment
        return (self._goes_on * copied + self._after_jump(strayed)) / total

    def likeliest(self, alignment: np.ndarray, banned: list[int]) -> dict[int, float]:
        """The likeliest few tokens, and their probabilities."""
        by_kind = np.bincount(self.kinds, alignment)
        by_kind[[self.kind_of[token] for token in banned if token in self.kind_of]] = 0
        best = (-by_kind).argpartition(min(_MOST_CHILDREN, len(by_kind) - 1))[:_MOST_CHILDREN]
        return dict(zip(self.distinct[best].tolist(), by_kind[best].tolist(), strict=True))

    def _after_jump(self, alignment: np.ndarray) -> np.ndarray:
        near = _STAYS_NEAR * np.convolve(alignment, _SKIPS)[: len(alignment)]
        return near + (alignment.sum() - near.sum()) * self.jumps


class CopyDrafter(Proposer):
    def __init__(self, origin: _Origin) -> None:
        self._origin = origin
        # By slot. A source is indexed only once it is drafted from.
        self._sources: dict[int, _Source] = {}

    def start(self, rows: Sequence[Row]) -> None:
        for row in rows:
            self._sources.pop(row.slot, None)

    def draft(self, rows: Sequence[Row]) -> list[Block]:
        return [self._draft(row) if row.limit else row.empty_block() for row in rows]

    def _draft(self, row: Row) -> Block:
        if (source := self._sources.get(row.slot)) is None:
            source = self._sources[row.slot] = self._origin.indexed(row.request)
        # For each node of the frontier.
        tree, alignments = Tree(row), [source.alignment_after(row.tokens)]
        while tree.frontier:
            parents = tree.grow(lambda node, banned: source.likeliest(alignments[node], banned))
            grown = zip(parents, tree.frontier, strict=True)
            alignments[:] = [source.after(alignments[old], node.history[-1]) for old, node in grown]
        return tree.block()


class NativeCopyDrafter(Proposer):
    """The same drafts from one call to the C code."""

    def __init__(self, library: Library, origin: _Origin) -> None:
        self._drafts, self._origin = NativeDrafts(library.draft_copies), origin
        self._model = struct(
            "CopyModel",
            goes_on=self._origin.goes_on,
            stays_near=_STAYS_NEAR,
            novelty=_NOVELTY,
            most_children=_MOST_CHILDREN,
            remembered=_REMEMBERED,
            skips=array_of("double", _SKIPS.tolist()),
        )
        # By slot: a `CopySource`.
        self._sources: dict[int, Pointer] = {}

    def start(self, rows: Sequence[Row]) -> None:
        self._sources |= {r.slot: _source_struct(self._origin.indexed(r.request)) for r in rows}

    def draft(self, rows: Sequence[Row]) -> list[Block]:
        sources = array_of("CopySource *", [self._sources[row.slot] for row in rows])
        return self._drafts.blocks(rows, self._model, sources)


def _source_struct(source: _Source) -> Pointer:
    arrays = {
        name: buffer(torch.from_numpy(getattr(source, name)))
        for name in ("tokens", "distinct", "kinds", "jumps", "alignment")
    }
    return struct("CopySource", **arrays, seen=source.seen)
