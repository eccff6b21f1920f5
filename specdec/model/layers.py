"""Transformer layers and position signals: trainable modules over flat [tokens, width] states.

A layer's parts are called by `forward`, as looking for hooks takes a twentieth of a small pass.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.kernels.fusion import fused
from specdec.model.attention import Mask, attend
from specdec.model.config import ModelConfig, RelativePositions, StackConfig

# The residual stream: states, and a change that is yet to be added. One kernel adds and normalises.
Stream = tuple[Tensor, Tensor | None]

# In place: a long source's second copy would be handed back to the system after every layer.
_tanh_gelu = partial(torch.ops.aten.gelu_, approximate="tanh")
_silu = partial(F.silu, inplace=True)
ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": torch.ops.aten.gelu_,
    "gelu_accurate": _tanh_gelu,
    "gelu_fast": _tanh_gelu,
    "gelu_new": _tanh_gelu,
    "gelu_pytorch_tanh": _tanh_gelu,
    "relu": torch.relu_,
    "silu": _silu,
    "swish": _silu,
}


class Context(NamedTuple):
    """What a stack's tokens attend to."""

    mask: Mask
    # Decoder only. [layers, rows, 2, heads, keys, head_width]: cached keys and values.
    past: Tensor | None = None
    # Like `past` and `mask`, over the source.
    source: Tensor | None = None
    source_mask: Mask | None = None


class Widened(nn.Module):
    """A float32 layer in a float16 model."""

    def __init__(self, layer: nn.Module, gives: torch.dtype) -> None:
        super().__init__()
        self.layer, self.gives = layer, gives

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layer(inputs.float()).to(self.gives)


def make_norm(config: ModelConfig) -> nn.Module:
    kind = nn.RMSNorm if config.norm == "rms" else nn.LayerNorm
    return kind(config.width, eps=config.norm_epsilon)


class Attention(nn.Module):
    """What self- and cross-attention share: the weighted sum and the output projection."""

    def __init__(self, config: ModelConfig, stack: StackConfig) -> None:
        super().__init__()
        self.head_shape = (stack.heads, stack.head_width)
        self.inner_width = stack.heads * stack.head_width
        self.scale = stack.head_width**-0.5 if config.scaled_attention else 1.0
        self.dropout = config.attention_dropout
        self.out = nn.Linear(self.inner_width, config.width, config.bias)

    def attend(
        self, queries: Tensor, new: Tensor | None, stored: Tensor | None, mask: Mask, layer: int
    ) -> Tensor:
        dropout = self.dropout if self.training else None
        return self.out(attend(queries, new, stored, mask, layer, self.scale, dropout))


class SelfAttention(Attention):
    def __init__(self, config: ModelConfig, stack: StackConfig) -> None:
        super().__init__(config, stack)
        self.qkv = nn.Linear(config.width, 3 * self.inner_width, config.bias)

    def forward(self, states: Tensor, context: Context, layer: int) -> Tensor:
        qkv = self.qkv(states).view(-1, 3, *self.head_shape)
        past = None if context.past is None else context.past[layer]
        return self.attend(qkv[:, 0], qkv[:, 1:], past, context.mask, layer)


class CrossAttention(Attention):
    def __init__(self, config: ModelConfig, stack: StackConfig) -> None:
        super().__init__(config, stack)
        self.query = nn.Linear(config.width, self.inner_width, config.bias)
        self.key_value = nn.Linear(config.width, 2 * self.inner_width, config.bias)

    def project_source(self, encoder_states: Tensor) -> Tensor:
        """[tokens, width] -> keys and values, [tokens, 2, heads, head_width]."""
        return self.key_value(encoder_states).view(-1, 2, *self.head_shape)

    def forward(self, states: Tensor, context: Context, layer: int) -> Tensor:
        assert context.source is not None
        assert context.source_mask
        queries = self.query(states).view(-1, *self.head_shape)
        return self.attend(queries, None, context.source[layer], context.source_mask, layer)


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, stack: StackConfig) -> None:
        super().__init__()
        self.gated = config.gated
        self.dropout = config.activation_dropout
        self.activation = ACTIVATIONS[config.activation]
        # Whether most of its hidden values are zero, once it is trained.
        self.is_sparse = config.activation == "relu" and not config.gated
        inner = stack.feed_forward_width
        self.up = nn.Linear(config.width, 2 * inner if config.gated else inner, config.bias)
        self.down = nn.Linear(inner, config.width, config.bias)

    def forward(self, states: Tensor) -> Tensor:
        dtype = torch.float32 if isinstance(self.down, Widened) else None
        inner = self.up(states)
        # By itself, an activation is one kernel already.
        is_alone = not (self.gated or dtype)
        inner = (
            self.activation(inner)
            if is_alone
            else activate(inner, self.activation, self.gated, dtype)
        )
        return self.down(F.dropout(inner, self.dropout) if self.training else inner)


@fused()
def activate(
    inner: Tensor, activation: Callable[[Tensor], Tensor], gated: bool, dtype: torch.dtype | None
) -> Tensor:
    """Applies the gate, if `inner` has one in its first half, and converts to `dtype`."""
    parts = inner.chunk(2, dim=-1) if gated else [inner]
    inner = activation(parts[0].clone())
    inner = inner * parts[1] if gated else inner
    return inner.to(dtype) if dtype else inner


class Layer(nn.Module):
    """Self-attention, cross-attention in a decoder, then the feed-forward network."""

    def __init__(self, config: ModelConfig, stack: StackConfig, is_decoder: bool) -> None:
        super().__init__()
        self.pre_norm = stack.pre_norm
        self.dropout = config.dropout
        self.is_decoder = is_decoder
        self.self_attention = SelfAttention(config, stack)
        self.self_attention_norm = make_norm(config)
        if is_decoder:
            self.cross_attention = CrossAttention(config, stack)
            self.cross_attention_norm = make_norm(config)
        self.feed_forward = FeedForward(config, stack)
        self.feed_forward_norm = make_norm(config)

    def forward(self, stream: Stream, context: Context, layer: int) -> Stream:
        stream = self._add(self.self_attention, self.self_attention_norm, stream, context, layer)
        if self.is_decoder:
            stream = self._add(
                self.cross_attention, self.cross_attention_norm, stream, context, layer
            )
        return self._add(self.feed_forward, self.feed_forward_norm, stream)

    def _add(self, sublayer: nn.Module, norm: nn.Module, stream: Stream, *rest: object) -> Stream:
        states, inputs = add_norm(*stream, norm) if self.pre_norm else (stream[0], stream[0])
        change = sublayer.forward(inputs, *rest)
        change = F.dropout(change, self.dropout) if self.training else change
        return (states, change) if self.pre_norm else (add_norm(states, change, norm)[1], None)


@fused()
def add_norm(states: Tensor, change: Tensor | None, norm: nn.Module) -> tuple[Tensor, Tensor]:
    """The sum and its norm, [tokens, width] each."""
    states = states if change is None else states + change
    return states, norm.forward(states)


def run_layers(
    layers: Iterable[nn.Module],
    final_norm: nn.Module,
    stream: Stream,
    context: Context,
    positions: Tensor | None = None,
) -> Tensor:
    """[tokens, width] in and out. `positions` are added again before each layer after the first."""
    states, change = stream
    for index, layer in enumerate(layers):
        if index and positions is not None:
            states = states + positions
        states, change = layer.forward((states, change), context, index)
    return add_norm(states, change, final_norm)[1]


def project_sources(layers: Iterable[nn.Module], states: Tensor) -> Iterator[Tensor]:
    """From an encoder's states: each decoder layer's [tokens, 2, heads, head_width] memory."""
    for layer in layers:
        assert isinstance(layer, Layer)
        yield layer.cross_attention.project_source(states)


def marian_sinusoids(count: int, width: int) -> Tensor:
    """[count, width]: sines, then cosines, with the frequencies of Vaswani et al. 2017."""
    frequencies = 10000 ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.arange(count)[:, None] * frequencies
    return torch.cat([angles.sin(), angles[:, : width // 2].cos()], dim=1).float()


def fairseq_sinusoids(count: int, width: int) -> Tensor:
    """[count, width]: the same, but the last frequency is exactly 1/10000."""
    half = width // 2
    frequencies = torch.exp(torch.arange(half) * -(math.log(10000) / (half - 1)))
    angles = torch.arange(count)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos(), torch.zeros(count, width % 2)], dim=1)


class RelativeBias(nn.Module):
    """A learned attention bias for each head and each bucket of distances."""

    buckets: Tensor

    def __init__(self, config: RelativePositions, stack: StackConfig, causal: bool) -> None:
        super().__init__()
        self.tables = stack.layers if config.by_layer else 1
        self.weight = nn.Parameter(torch.zeros(self.tables * config.buckets, stack.heads))
        self.register_buffer("buckets", _bucket_of_each_offset(config, causal), persistent=False)

    def by_offset(self) -> Tensor:
        """[tables, heads, 2 * reach + 1]. There is one table for all layers, or one for each."""
        return self.weight.unflatten(0, (self.tables, -1))[:, self.buckets].mT


def _bucket_of_each_offset(config: RelativePositions, causal: bool) -> Tensor:
    """[2 * max_distance + 1]: near distances get a bucket each, far ones share by logarithm."""
    offsets = torch.arange(-config.max_distance, config.max_distance + 1, device="cpu")
    per_side = config.buckets if causal else config.buckets // 2
    near = per_side // 2
    distances = offsets.abs()
    farness = torch.log(distances.clamp(min=near) / near) / math.log(config.max_distance / near)
    far_buckets = (near + (farness * (per_side - near)).long()).clamp(max=per_side - 1)
    buckets = torch.where(distances < near, distances, far_buckets)
    return buckets if causal else buckets + per_side * (offsets > 0)
