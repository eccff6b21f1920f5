"""The attached drafter's head, by c/head.h, whose structures are mirrored here."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specdec.model.attached import AttachedModel
from specdec.model.head import Tips
from specdec.model.native.layers import Norm, Sublayer
from specdec.model.native.library import Int, Pointer, call, fields
from specdec.model.native.linear import Matrix, NativeLinear
from specdec.model.pointer import Choices, Offers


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
            self._library.follow(source.address, trail, token, trail)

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
        call(self._library.guess, *inputs, count, tokens.data_ptr(), probabilities.data_ptr())
        self._tip_trails, self._trail_memory = after, memory
        return probabilities, tokens
