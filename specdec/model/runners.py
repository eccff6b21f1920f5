"""The two ways to run a stack of layers: with PyTorch, or in one call to the C code."""

from collections.abc import Iterable, Sequence
from itertools import accumulate, chain
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from specdec.kernels.bindings import (
    ABSENT,
    Buffer,
    C,
    Fields,
    Pointer,
    array_of,
    buffer,
    call,
    integers,
    struct,
)
from specdec.model.attention import Mask
from specdec.model.blocks import Block, Ragged
from specdec.model.config import StackConfig
from specdec.model.layers import ACTIVATIONS, Context, Stream, run_layers
from specdec.model.native_cache import NativeCache, store_list

_C_ACTIVATIONS = {
    ACTIVATIONS["relu"]: C.RELU,
    ACTIVATIONS["gelu"]: C.GELU,
    ACTIVATIONS["gelu_new"]: C.TANH_GELU,
    ACTIVATIONS["silu"]: C.SILU,
}

# Cross-attention's [layers, rows, 2, heads, longest, head_width], and the sources' layout.
Source = tuple[Tensor, Ragged]


class LayerRunner(Protocol):
    """Runs the layers and the final norm on [tokens, width] states, which it may overwrite.

    Both runners are made from the layers, the final norm and an optional self-attention bias,
    [tables, heads, 2 * reach + 1], which is indexed by a key's position minus the query's.
    """

    def bidirectional(
        self,
        states: Tensor,
        layout: Ragged,
        source: Source | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        """Sequences whose tokens all see each other. For `positions`, see `run_layers`."""


class TorchRunner:
    def __init__(self, layers: Iterable[Any], final_norm: nn.Module, bias: Tensor | None) -> None:
        self._layers, self._final_norm, self.bias = layers, final_norm, bias

    def bidirectional(
        self,
        states: Tensor,
        layout: Ragged,
        source: Source | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        context = Context(Mask(layout, layout.lengths, self.bias))
        if source:
            context = Context(context.mask, None, source[0], Mask(layout, source[1].lengths))
        return self.run((states, None), context, positions)

    def run(self, stream: Stream, context: Context, positions: Tensor | None = None) -> Tensor:
        return run_layers(self._layers, self._final_norm, stream, context, positions)


class NativeRunner:
    """For layers whose weights were packed for the C code."""

    def __init__(self, layers: Iterable[Any], final_norm: nn.Module, bias: Tensor | None) -> None:
        layers = list(layers)
        first, bias = layers[0], None if bias is None else bias.contiguous()
        self._library = first.feed_forward.up.library
        heads, head_width = first.self_attention.head_shape
        self.stack = struct(
            "Stack",
            layers=array_of("Layer", [_layer_fields(layer) for layer in layers]),
            heads=heads,
            head_width=head_width,
            pre_norm=first.pre_norm,
            activation=_C_ACTIVATIONS[first.feed_forward.activation],
            attention_scale=first.self_attention.scale,
            bias=buffer(bias),
            tables=0 if bias is None else len(bias),
            reach=0 if bias is None else bias.shape[2] // 2,
            final_norm=norm_fields(final_norm),
        )
        # Beside int8 weights, keys and values in float32 would be most of what a batch's pass
        # reads, and their rounding to 16 bits is slight beside that of the weights.
        is_int8 = first.feed_forward.up.weight_dtype == torch.int8
        self.cache_dtype = torch.float16 if is_int8 else torch.float32

    def new_cache(self, config: StackConfig) -> NativeCache:
        return NativeCache(config, self.cache_dtype, self._library)

    def bidirectional(
        self,
        states: Tensor,
        layout: Ragged,
        source: Source | None = None,
        positions: Tensor | None = None,
    ) -> Tensor:
        stores: Fields = {}
        details: list[Fields] = [{}] * len(layout.sizes)
        if source:
            stores = {"source": store_list(each.contiguous() for each in source[0].unbind(1))}
            details = [{"slot": row, "source_length": n} for row, n in enumerate(source[1].sizes)]
        sequences = sequence_list(layout.sizes, details)
        added = buffer(None if positions is None else positions.contiguous())
        return self._run(states, struct("Cache", **stores), sequences, ABSENT, added)

    def decode(self, states: Tensor, cache: NativeCache, blocks: Sequence[Block]) -> Tensor:
        """Blocks whose tokens see the cache and their own ancestors."""
        cache.reserve({block.slot: cache.lengths[block.slot] + block.cells for block in blocks})
        details = [
            {
                "slot": slot,
                "cached": cache.lengths[slot],
                "source_length": cache.source_lengths[slot],
            }
            for slot in (block.slot for block in blocks)
        ]
        sequences = sequence_list([len(block.tokens) for block in blocks], details)
        paths = [path for block in blocks for path in block.paths]
        bounds = accumulate(map(len, paths), initial=len(paths) + 1)
        mask = integers([*bounds, *chain.from_iterable(paths)])
        return self._run(states, cache.native(), sequences, mask, ABSENT)

    def _run(
        self, states: Tensor, cache: Pointer, sequences: Buffer, paths: Buffer, positions: Buffer
    ) -> Tensor:
        states = states.to(torch.float32).contiguous()
        call(
            self._library.run_stack, self.stack, cache, sequences, paths, positions, buffer(states)
        )
        return states


def sequence_list(lengths: Sequence[int], details: Sequence[Fields]) -> Buffer:
    """`Sequence`s of these lengths, end to end. `details` has the other fields of each."""
    rows, first = [], 0
    for length, others in zip(lengths, details, strict=True):
        rows.append({"first": first, "count": length, **others})
        first += length
    return array_of("Sequence", rows)


def norm_fields(norm: Any) -> Fields:
    if isinstance(norm, nn.Identity):
        return {}
    bias = norm.bias if isinstance(norm, nn.LayerNorm) else None
    return {"weight": buffer(norm.weight), "bias": buffer(bias), "epsilon": norm.eps}


def sublayer_fields(norm: nn.Module, first: Any, second: Any) -> Fields:
    return {"norm": norm_fields(norm), "in": first.matrix, "out": second.matrix}


def _layer_fields(layer: Any) -> Fields:
    attention, forward = layer.self_attention, layer.feed_forward
    fields = {
        "self_attention": sublayer_fields(layer.self_attention_norm, attention.qkv, attention.out),
        "feed_forward": sublayer_fields(layer.feed_forward_norm, forward.up, forward.down),
    }
    if layer.is_decoder:
        norm, cross = layer.cross_attention_norm, layer.cross_attention
        fields["cross_attention"] = sublayer_fields(norm, cross.query, cross.out)
    return fields
