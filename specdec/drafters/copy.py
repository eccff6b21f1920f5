"""Draft by copying from the source. It needs no training, and suits summaries and edits."""

import ctypes
from array import array
from collections.abc import Sequence
from functools import partial
from struct import pack

import numpy as np

from specdec.decoding.drafting import LoadedDrafter, Proposer
from specdec.decoding.request import Request
from specdec.drafters.trees import Tree, native_drafts
from specdec.kernels.bindings import call
from specdec.model.blocks import Block
from specdec.model.transformer import EncoderDecoder

# How an output moves through its source. Chosen on summaries of CNN validation articles.
_GOES_ON = 0.8  # after a copied token, the next one in the source follows
_STAYS_NEAR = 0.5  # otherwise it skips a little way ahead, and does not jump anywhere
_SKIP_DECAY = 0.85
_LEAD_TOKENS = 200  # jumps favour the start of the source
_NOVELTY = 3e-4  # the weight of "this token was not copied"

_MOST_CHILDREN = 4
# After a pause, tokens further back than this hardly affect the alignment.
_REMEMBERED = 16
_SKIPS = (1 - _SKIP_DECAY) * _SKIP_DECAY ** np.arange(24)


def copy_drafter(model: EncoderDecoder, target_ids: Sequence[int] | None) -> LoadedDrafter:
    if model.native:
        return LoadedDrafter(partial(NativeCopyDrafter, model.native.library, target_ids))
    return LoadedDrafter(partial(CopyDrafter, target_ids))


class _Source:
    """Tracks the alignment: for each source position, the probability that it is copied next.

    That grows with the length of the position's match with the end of the output. Unlike the
    longest match alone, it also breaks ties, survives an edit, and says how sure it is.
    """

    def __init__(self, tokens: list[int]) -> None:
        self.tokens = np.array(tokens)
        self.distinct, self.kinds = np.unique(self.tokens, return_inverse=True)
        self.kind_of = {token: kind for kind, token in enumerate(self.distinct.tolist())}
        jumps = 1 / (_LEAD_TOKENS + np.arange(len(tokens)))
        self.jumps = jumps / jumps.sum()
        self._alignment = self._after_jump(np.eye(1, len(tokens))[0])
        # How many of the output's tokens that has taken in. The start token is never copied.
        self._seen = 1

    def packed(self) -> array:
        """As the `CopySource` of copy.h, which from then on updates the alignment."""
        arrays = self.tokens, self.kinds, self.distinct, self.jumps, self._alignment
        sizes = len(self.tokens), len(self.distinct), self._seen
        return array("q", [*(each.ctypes.data for each in arrays), *sizes])

    def alignment_after(self, output: list[int]) -> np.ndarray:
        for token in output[max(self._seen, len(output) - _REMEMBERED) :]:
            self._alignment = self.after(self._alignment, token)
        self._seen = len(output)
        return self._alignment

    def after(self, alignment: np.ndarray, token: int) -> np.ndarray:
        """The alignment once `token` has been written."""
        copied = np.zeros_like(alignment)
        copied[1:] = (alignment * (self.tokens == token))[:-1]
        total = copied.sum() + _NOVELTY
        strayed = (1 - _GOES_ON) * copied + _NOVELTY * alignment
        return (_GOES_ON * copied + self._after_jump(strayed)) / total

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
    def __init__(self, target_ids: Sequence[int] | None = None) -> None:
        """`target_ids` gives each source token's id in the output, where the two differ."""
        self._target_ids = target_ids
        # By slot. A source is indexed only once it is drafted from.
        self._sources: dict[int, _Source] = {}

    def start(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._sources.pop(request.slot, None)

    def draft(self, requests: Sequence[Request]) -> list[Block]:
        return [self._draft(each) if each.draft_limit else each.empty_block() for each in requests]

    def _draft(self, request: Request) -> Block:
        if (source := self._sources.get(request.slot)) is None:
            source = self._sources[request.slot] = _Source(request.source_as(self._target_ids))
        # For each node of the frontier.
        tree, alignments = Tree(request), [source.alignment_after(request.tokens)]
        while tree.frontier:
            banned = (request.rules.banned(node.history) for node in tree.frontier)
            parents = tree.grow(list(map(source.likeliest, alignments, banned)))
            grown = zip(parents, tree.frontier, strict=True)
            alignments = [source.after(alignments[old], node.history[-1]) for old, node in grown]
        return tree.block()


class NativeCopyDrafter(Proposer):
    """The same drafts from one call to the C code."""

    _MODEL = pack(
        "3d3qP",
        *(_GOES_ON, _STAYS_NEAR, _NOVELTY),
        *(_MOST_CHILDREN, _REMEMBERED, len(_SKIPS), _SKIPS.ctypes.data),
    )

    def __init__(self, library: ctypes.CDLL, target_ids: Sequence[int] | None) -> None:
        self._library, self._target_ids = library, target_ids
        self._sources: dict[int, tuple[array, _Source]] = {}

    def start(self, requests: Sequence[Request]) -> None:
        for request in requests:
            self._sources.pop(request.slot, None)

    def draft(self, requests: Sequence[Request]) -> list[Block]:
        return native_drafts(requests, self._draft)

    def _draft(self, requests: list[Request], *packed: object) -> None:
        for request in requests:
            if request.slot not in self._sources:
                source = _Source(request.source_as(self._target_ids))
                self._sources[request.slot] = source.packed(), source
        sources = array("q", [self._sources[r.slot][0].buffer_info()[0] for r in requests])
        call(self._library.draft_copies, self._MODEL, sources.tobytes(), *packed)
