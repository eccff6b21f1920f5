"""The two ways to run a stack of layers: with PyTorch, or in one call to the C code."""

import ctypes
from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from specdec.kernels.bindings import STORAGES, LayerWeights, Norm, Pass, StackWeights, Store, call
from specdec.model.blocks import Block, PassInputs, Ragged, cells_needed, hide_unless, padding_bias
from specdec.model.cache import KVCache
from specdec.model.config import StackConfig
from specdec.model.layers import ACTIVATIONS, Context, run_layers

# In the order of the C code's enum.
_ACTIVATIONS = [ACTIVATIONS[name] for name in ("relu", "gelu", "gelu_new", "silu")]

# Cross-attention's [layers, rows, 2, heads, longest, head_width], and each row's length.
Source = tuple[Tensor, Sequence[int]]


class LayerRunner(Protocol):
    """Runs the layers and the final norm on [tokens, width] states, which it may overwrite.

    Both runners are made from the layers, the final norm and an optional self-attention bias,
    [tables, heads, 2 * reach + 1], which is indexed by a key's position minus the query's.
    """

    def new_cache(self, config: StackConfig, dtype: torch.dtype, device: torch.device) -> KVCache:
        """An empty cache, in the layout that `decode` reads."""

    def bidirectional(
        self,
        states: Tensor,
        lengths: Sequence[int],
        source: Source | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Sequences whose tokens all see each other. For `positions`, see `run_layers`."""

    def decode(self, states: Tensor, cache: KVCache, blocks: Sequence[Block]) -> Tensor:
        """Blocks whose tokens see the cache and their own ancestors."""


class TorchRunner:
    def __init__(self, layers: Iterable[Any], final_norm: nn.Module, bias: Tensor | None) -> None:
        self._layers, self._final_norm, self._bias = layers, final_norm, bias

    def new_cache(self, config: StackConfig, dtype: torch.dtype, device: torch.device) -> KVCache:
        return KVCache(config, dtype, device)

    def bidirectional(
        self,
        states: Tensor,
        lengths: Sequence[int],
        source: Source | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        layout, bias = Ragged(lengths, states.device), padding_bias(lengths, like=states)
        context = Context(layout, bias)
        if source:
            source_bias = padding_bias(source[1], like=states)
            context = Context(layout, bias, source=source[0], source_bias=source_bias)
        steps = torch.arange(max(lengths), device=states.device)[None]
        context = context.with_relative_bias(self._bias, steps, steps)
        return self._final_norm(run_layers(self._layers, states, context, positions))

    def decode(self, states: Tensor, cache: KVCache, blocks: Sequence[Block]) -> Tensor:
        inputs = PassInputs(blocks, cache.lengths, states.device)
        context = cache.context(inputs, hide_unless(inputs.visible, states.dtype)[:, None])
        if self._bias is not None:
            query_positions = inputs.layout.pad(inputs.positions)
            context = context.with_relative_bias(self._bias, query_positions, inputs.key_positions)
        return self._final_norm(run_layers(self._layers, states, context))


class NativeRunner:
    """For layers whose weights were packed for the C code."""

    def __init__(self, layers: Iterable[Any], final_norm: nn.Module, bias: Tensor | None) -> None:
        layers = list(layers)
        first, bias = layers[0], None if bias is None else bias.contiguous()
        self._library = first.feed_forward.up.library
        weights = (LayerWeights * len(layers))(*map(LayerWeights.of, layers))
        # The C code points into these, so they must outlive it.
        self._kept = layers, final_norm, bias, weights
        self._stack = StackWeights(
            ctypes.addressof(weights),
            len(layers),
            *first.self_attention.head_shape,
            first.pre_norm,
            _ACTIVATIONS.index(first.feed_forward.activation),
            first.self_attention.scale,
            None if bias is None else bias.data_ptr(),
            *((0, 0) if bias is None else (len(bias), bias.shape[2] // 2)),
            Norm.of(final_norm),
        )
        self.address = ctypes.addressof(self._stack)
        # Beside int8 weights, a source's keys and values in float32 would be most of what a pass
        # reads, and their rounding to 16 bits is slight beside that of the weights.
        is_int8 = STORAGES[first.feed_forward.up.matrix.storage] == torch.int8
        self._source_dtype = torch.float16 if is_int8 else None

    def new_cache(self, config: StackConfig, dtype: torch.dtype, device: torch.device) -> KVCache:
        return KVCache(config, dtype, device, self._library, self._source_dtype)

    def bidirectional(
        self,
        states: Tensor,
        lengths: Sequence[int],
        source: Source | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        rows, store = np.zeros((len(lengths), 5), np.int64), Store()
        rows[:, 0], rows[:, 1] = np.cumsum(lengths) - lengths, lengths
        if source:
            memory = source[0].contiguous()
            rows[:, 2], rows[:, 4], store = range(len(rows)), source[1], Store.of(memory)
        positions = None if positions is None else positions.contiguous()
        added = None if positions is None else positions.data_ptr()
        return self._run(states, Pass(rows.ctypes.data, len(rows), None, added, Store(), store))

    def decode(self, states: Tensor, cache: KVCache, blocks: Sequence[Block]) -> Tensor:
        cache.reserve(cells_needed(blocks, cache.lengths))
        rows: list[int] = []
        paths: list[list[int]] = []
        for block in blocks:
            slot, count = block.slot, len(block.tokens)
            rows += [len(paths), count, slot, cache.lengths[slot], cache.source_lengths[slot]]
            paths += block.paths
        bounds = accumulate(map(len, paths), initial=len(paths) + 1)
        integers = np.array([*rows, *bounds, *chain.from_iterable(paths)], np.int64)
        start, stores = integers.ctypes.data, map(Store.of, (cache.target, cache.source))
        return self._run(states, Pass(start, len(blocks), start + 8 * len(rows), None, *stores))

    def _run(self, states: Tensor, inputs: Pass) -> Tensor:
        states = states.to(torch.float32).contiguous()
        call(self._library.run_stack, self.address, ctypes.byref(inputs), states.data_ptr())
        return states
