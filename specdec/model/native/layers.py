"""Run a stack's layers in one call to c/layers.h, whose structures are mirrored here."""

import ctypes
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from specdec.model.blocks import Block, cells_needed
from specdec.model.cache import KVCache
from specdec.model.layers import ACTIVATIONS, Layer
from specdec.model.native.library import Int, Pointer, call, fields
from specdec.model.native.linear import Matrix, NativeLinear

_ACTIVATIONS = [ACTIVATIONS[name] for name in ("relu", "gelu", "gelu_new", "silu")]


class Norm(ctypes.Structure):
    _fields_ = fields((Pointer, "weight bias"), (ctypes.c_double, "epsilon"))

    @classmethod
    def of(cls, norm: Any) -> "Norm":
        if isinstance(norm, nn.Identity):
            return cls()
        bias = norm.bias.data_ptr() if isinstance(norm, nn.LayerNorm) else None
        return cls(norm.weight.data_ptr(), bias, norm.eps)


class Sublayer(ctypes.Structure):
    _fields_ = fields((Norm, "norm"), (Matrix, "in_ out"))

    @classmethod
    def of(cls, norm: nn.Module, in_: Any, out: Any) -> "Sublayer":
        return cls(Norm.of(norm), in_.matrix, out.matrix)


class _Layer(ctypes.Structure):
    _fields_ = fields((Sublayer, "self_attention cross_attention feed_forward"))

    @classmethod
    def of(cls, layer: Layer) -> "_Layer":
        own, forward, cross = layer.self_attention, layer.feed_forward, Sublayer()
        if layer.is_decoder:
            across = layer.cross_attention
            cross = Sublayer.of(layer.cross_attention_norm, across.query, across.out)
        return cls(
            Sublayer.of(layer.self_attention_norm, own.qkv, own.out),
            cross,
            Sublayer.of(layer.feed_forward_norm, forward.up, forward.down),
        )


class _Stack(ctypes.Structure):
    _fields_ = fields(
        (Pointer, "layers"),
        (Int, "depth heads head_width pre_norm activation"),
        (ctypes.c_double, "attention_scale"),
        (Pointer, "bias"),
        (Int, "reach"),
        (Norm, "final_norm"),
    )


class _Store(ctypes.Structure):
    _fields_ = fields((Pointer, "data"), (Int, "slots capacity"))

    @classmethod
    def of(cls, store: Tensor) -> "_Store":
        return cls(store.data_ptr(), store.shape[1], store.shape[4])


class _Pass(ctypes.Structure):
    _fields_ = fields(
        (Pointer, "rows"), (Int, "row_count"), (Pointer, "paths again"), (_Store, "target source")
    )


class NativeLayers:
    """Each token's result is the same to the bit, whatever else is in its block or batch."""

    def __init__(self, layers: list[Layer], final_norm: nn.Module, bias: Tensor | None) -> None:
        first = layers[0]
        assert isinstance(first.feed_forward.up, NativeLinear)
        self.library = first.feed_forward.up.library
        # What the C code points into must outlive it.
        self._kept = layers, final_norm, bias, (_Layer * len(layers))(*map(_Layer.of, layers))
        self._stack = _Stack(
            ctypes.addressof(self._kept[-1]),
            len(layers),
            *first.self_attention.head_shape,
            first.pre_norm,
            _ACTIVATIONS.index(first.feed_forward.activation),
            first.self_attention.scale,
            None if bias is None else bias.data_ptr(),
            0 if bias is None else bias.shape[1] // 2,
            Norm.of(final_norm),
        )

    @classmethod
    def of(
        cls, layers: Iterable[Any], final_norm: nn.Module, bias_by_offset: Tensor | None
    ) -> "NativeLayers | None":
        """None unless the layers were packed for the C code.

        bias_by_offset: [heads, 2 * reach + 1], for self-attention, by a key's position less the
        query's. Keys out of reach get the nearest end.
        """
        layers = list(layers)
        if not isinstance(layers[0].feed_forward.up, NativeLinear):
            return None
        bias = None if bias_by_offset is None else bias_by_offset.contiguous()
        return cls(layers, final_norm, bias)

    @property
    def tile_rows(self) -> int:
        """How many tokens share one reading of the weights."""
        return self.library.tile_rows()

    def whole(
        self,
        states: Tensor,
        lengths: Sequence[int],
        source: tuple[Tensor, Sequence[int]] | None = None,
        again: Tensor | None = None,
    ) -> Tensor:
        """Rows whose tokens all see each other: [tokens, width], which may be overwritten.

        source: like `Context.source`, with each row's length.
        again: like `states`, to add before each layer after the first.
        """
        rows, store = np.zeros((len(lengths), 5), np.int64), _Store()
        rows[:, 0], rows[:, 1] = np.cumsum(lengths) - lengths, lengths
        if source:
            memory = source[0].contiguous()
            rows[:, 2], rows[:, 4], store = range(len(rows)), source[1], _Store.of(memory)
        again = None if again is None else again.contiguous()
        added = None if again is None else again.data_ptr()
        return self._run(states, _Pass(rows.ctypes.data, len(rows), again=added, source=store))

    def decode(self, states: Tensor, cache: KVCache, blocks: Sequence[Block]) -> Tensor:
        """The same for a pass's blocks."""
        cache.reserve(cells_needed(blocks, cache.lengths))
        rows: list[int] = []
        paths: list[list[int]] = []
        for block in blocks:
            slot, count = block.slot, len(block.tokens)
            rows += [len(paths), count, slot, cache.lengths[slot], cache.source_lengths[slot]]
            paths += block.paths
        bounds = accumulate(map(len, paths), initial=len(paths) + 1)
        integers = np.array([*rows, *bounds, *chain.from_iterable(paths)], np.int64)
        start, stores = integers.ctypes.data, map(_Store.of, (cache.target, cache.source))
        return self._run(states, _Pass(start, len(blocks), start + 8 * len(rows), None, *stores))

    def _run(self, states: Tensor, inputs: _Pass) -> Tensor:
        states = states.to(torch.float32).contiguous()
        stack = ctypes.byref(self._stack)
        call(self.library.run_stack, stack, ctypes.byref(inputs), states.data_ptr())
        return states
