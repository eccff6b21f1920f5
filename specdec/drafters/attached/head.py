"""The attached drafter's head in decoding: the next tokens for the tips of each row's tree."""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.drafters.attached.model import AttachedModel
from specdec.drafters.attached.pointer import Choices, Offers
from specdec.kernels.library import Int, Pointer, call, fields
from specdec.kernels.linear import Matrix, NativeLinear
from specdec.kernels.stack import Norm, Sublayer
from specdec.model.backend import Backend
from specdec.model.ragged import Ragged


@dataclass(frozen=True)
class Tips:
    """Those of one depth, row after row."""

    slots: list[int]
    # How many each row has.
    counts: list[int]
    # [tips][RECENT_TOKENS]: the tokens up to each, newest first.
    recent: list[list[int]]
    # Each one's index among the tips of the depth before, or None for the roots.
    parents: list[int] | None


class Head(Protocol):
    """One batch's: it holds each slot's offers and trail."""

    def start(self, slot: int, offers: Offers) -> None: ...

    def follow(self, slot: int, tokens: Sequence[int]) -> None:
        """Take in tokens that the output has gained."""

    def guess(self, tips: Tips, ahead: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Probabilities and ids, [tips, count] each. `ahead` is the layers' [rows, width]."""


class TorchHead:
    def __init__(
        self, model: AttachedModel, embedding: Tensor, vocabulary_logits: Callable[[Tensor], Tensor]
    ) -> None:
        self._model, self._embedding, self._vocabulary_logits = model, embedding, vocabulary_logits
        self._offers: dict[int, Offers] = {}
        # [1, tracks, source length]: each slot's trail, up to its newest token.
        self._trails: dict[int, Tensor] = {}
        # The slots of the last pass and their sources, which the next one is likely to need again.
        self._last: tuple[list[int], Offers, Choices] | None = None
        self._tip_trails = torch.empty(0)

    def start(self, slot: int, offers: Offers) -> None:
        self._offers[slot], self._trails[slot], self._last = offers, offers.empty_trails(), None

    def follow(self, slot: int, tokens: Sequence[int]) -> None:
        offers = self._offers[slot]
        for token in self._tensor(tokens):
            self._trails[slot] = offers.follow(self._trails[slot], token[None], slice(None))

    def guess(self, tips: Tips, ahead: Tensor, count: int) -> tuple[Tensor, Tensor]:
        offers, choices = self._sources(tips.slots)
        layout, recent = Ragged(tips.counts, ahead.device), self._tensor(tips.recent)
        if tips.parents is None:
            trails, longest = [self._trails[slot] for slot in tips.slots], offers.tokens.shape[1]
            padded = [F.pad(trail, (0, longest - trail.shape[2])) for trail in trails]
            self._tip_trails = torch.cat(padded)[layout.rows]
        else:
            before = self._tip_trails[tips.parents]
            self._tip_trails = offers.follow(before, recent[:, 0], layout.rows)
        embedded = self._model.embed(self._embedding, recent.flatten()).reshape(len(recent), -1)
        states, offer_logits = self._model.head(
            ahead[layout.rows], embedded, self._tip_trails, offers, layout
        )
        return choices.likeliest(self._vocabulary_logits(states), offer_logits, layout.rows, count)

    def _sources(self, slots: list[int]) -> tuple[Offers, Choices]:
        if self._last is None or self._last[0] != slots:
            offers = Offers.join([self._offers[slot] for slot in slots])
            self._last = slots, offers, Choices(self._model.vocabulary, offers)
        return self._last[1:]

    def _tensor(self, values: Sequence) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._embedding.device)


class _Offers(ctypes.Structure):
    _fields_ = fields(
        (Pointer, "tokens columns choices strengths scores vectors keys values"),
        (Int, "length ranks"),
    )


class _Weights(ctypes.Structure):
    _fields_ = fields(
        (Pointer, "embedding mean deviation"),
        (Int, "embedding_is_int8"),
        (Matrix, "token_input recent_input query trail_weights read rank_weights vocabulary"),
        (Norm, "pointer_norm final_norm"),
        (Sublayer, "feed_forward"),
    )


class _Source:
    def __init__(self, offers: Offers, vocabulary: Tensor) -> None:
        choices = Choices(vocabulary, offers)
        arrays = [offers.tokens, choices.columns, choices.tokens, offers.strengths, offers.scores]
        arrays += [offers.vectors, offers.keys, offers.values]
        self._kept = [array.contiguous() for array in arrays]
        self._offers = _Offers(*(a.data_ptr() for a in self._kept), *offers.tokens.shape[1:])
        self.address = ctypes.addressof(self._offers)
        self.trail = offers.empty_trails()


class NativeHead:
    """A `Head`. Its layers are packed for the C code, and the table is float32 or int8."""

    def __init__(self, model: AttachedModel, embedding: Tensor, vocabulary: NativeLinear) -> None:
        self._model, self._kept, self._library = model, (embedding, vocabulary), vocabulary.library
        tokens, pointer, forward = model.token_input, model.pointer, model.feed_forward
        linears: list[Any] = [tokens.linear, model.recent_input, pointer.query]
        linears += [pointer.trail_weights, pointer.out, pointer.rank_weights, vocabulary]
        self._weights = _Weights(
            *(table.data_ptr() for table in (embedding, tokens.mean, tokens.deviation)),
            embedding.dtype == torch.int8,
            *(linear.matrix for linear in linears),
            Norm.of(pointer.norm),
            Norm.of(model.final_norm),
            Sublayer.of(model.feed_forward_norm, forward.up, forward.down),
        )
        up: Any = forward.up
        matrices = [linear.matrix for linear in [*linears, up]]
        self._widest = max(max(matrix.inputs, matrix.outputs) for matrix in matrices)
        self._sources: dict[int, _Source] = {}
        # The last tips' trails: their addresses, and the memory that holds them.
        self._tip_trails: list[int] = []
        self._trail_memory: np.ndarray | None = None

    def start(self, slot: int, offers: Offers) -> None:
        self._sources[slot] = _Source(offers, self._model.vocabulary)

    def follow(self, slot: int, tokens: Sequence[int]) -> None:
        source = self._sources[slot]
        for token in tokens:
            trail = source.trail.data_ptr()
            self._library.update_coverage(source.address, trail, token, trail)

    def guess(self, tips: Tips, ahead: Tensor, count: int) -> tuple[Tensor, Tensor]:
        rows = [row for row, tips_in_row in enumerate(tips.counts) for _ in range(tips_in_row)]
        sources = [self._sources[tips.slots[row]] for row in rows]
        memory = np.empty((len(rows), max(source.trail.numel() for source in sources)), np.float32)
        if tips.parents is None:
            before = after = [source.trail.data_ptr() for source in sources]
        else:
            before = [self._tip_trails[parent] for parent in tips.parents]
            first = memory.ctypes.data
            after = [first + tip * memory.strides[0] for tip in range(len(rows))]
        ahead_of = [ahead.data_ptr() + 4 * row * ahead.stride(0) for row in rows]
        described = np.array(
            [
                (source.address, *addresses, *recent)
                for source, recent, *addresses in zip(
                    sources, tips.recent, ahead_of, before, after, strict=True
                )
            ],
            np.int64,
        )
        probabilities = torch.zeros(len(rows), count, dtype=torch.float32)
        tokens = torch.zeros(len(rows), count, dtype=torch.long)
        inputs = ctypes.byref(self._weights), self._widest, described.ctypes.data, len(rows)
        outputs = tokens.data_ptr(), probabilities.data_ptr()
        call(self._library.expand_frontier, *inputs, count, *outputs)
        self._tip_trails, self._trail_memory = after, memory
        return probabilities, tokens


def head_type(backend: Backend, embedding: Tensor) -> Callable[[AttachedModel, Tensor, Any], Head]:
    if embedding.dtype == torch.float16:  # the C code reads float32 and int8 tables only
        return TorchHead
    return {"torch": TorchHead, "c": NativeHead}[backend.name]
