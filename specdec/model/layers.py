"""Transformer layers and position signals: trainable modules over flat [tokens, width] states."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.model.blocks import Ragged
from specdec.model.config import ModelConfig, RelativePositions, StackConfig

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


@dataclass(frozen=True)
class Context:
    """What a stack's tokens attend to. Biases are added to the scores; -inf hides a key."""

    layout: Ragged
    # Broadcasts to [rows, heads, longest, keys].
    bias: Tensor | None
    # Decoder only. [layers, rows, 2, heads, keys, head_width]: cached keys and values.
    past: Tensor | None = None
    # [tokens]: where along `past`'s keys each new token is written.
    cells: Tensor | None = None
    # Like `past` and `bias`, over the source.
    source: Tensor | None = None
    source_bias: Tensor | None = None
    # Gives what one layer adds to `bias`.
    layer_bias: Callable[[int], Tensor] | None = None

    def with_relative_bias(self, tables: Tensor | None, queries: Tensor, keys: Tensor) -> "Context":
        """`tables` is from `RelativeBias.by_offset`. The positions are as in `offset_bias`."""
        if tables is None:
            return self
        if len(tables) > 1:  # all layers' biases at once would take too much memory
            return replace(self, layer_bias=lambda layer: offset_bias(tables[layer], queries, keys))
        return replace(self, bias=self._plus(offset_bias(tables[0], queries, keys)))

    def bias_of(self, layer: int) -> Tensor | None:
        return self._plus(self.layer_bias(layer)) if self.layer_bias else self.bias

    def _plus(self, bias: Tensor) -> Tensor:
        return (bias if self.bias is None else self.bias + bias).contiguous()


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
        self, queries: Tensor, memory: Tensor, bias: Tensor | None, layout: Ragged
    ) -> Tensor:
        """[tokens, heads, head_width] over [rows, 2, heads, keys, head_width] -> [tokens, width]"""
        keys, values = memory.unbind(1)
        queries = layout.pad(queries).transpose(1, 2)
        dropout = self.dropout if self.training else 0.0
        if self.training and torch.is_autocast_enabled("cpu"):
            # On a CPU, the fused kernel's backward pass can be ten times slower in bfloat16.
            scores = queries * self.scale @ keys.mT
            scores = scores if bias is None else scores + bias.to(scores.dtype)
            mixed = F.dropout(scores.softmax(dim=-1), dropout) @ values
        else:
            mixed = F.scaled_dot_product_attention(
                queries, keys, values, bias, dropout, scale=self.scale
            )
        return self.out(layout.unpad(mixed.transpose(1, 2)).flatten(1))


class SelfAttention(Attention):
    def __init__(self, config: ModelConfig, stack: StackConfig) -> None:
        super().__init__(config, stack)
        self.qkv = nn.Linear(config.width, 3 * self.inner_width, config.bias)

    def forward(self, states: Tensor, context: Context, layer: int) -> Tensor:
        qkv = self.qkv(states).view(-1, 3, *self.head_shape)
        if context.past is None:
            memory = context.layout.pad(qkv[:, 1:]).movedim(1, 3)
        else:
            memory = context.past[layer]
            memory[context.layout.rows, :, :, context.cells] = qkv[:, 1:]
        return self.attend(qkv[:, 0], memory, context.bias_of(layer), context.layout)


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
        queries = self.query(states).view(-1, *self.head_shape)
        return self.attend(queries, context.source[layer], context.source_bias, context.layout)


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, stack: StackConfig) -> None:
        super().__init__()
        self.gated = config.gated
        self.dropout = config.activation_dropout
        self.activation = ACTIVATIONS[config.activation]
        inner = stack.feed_forward_width
        self.up = nn.Linear(config.width, 2 * inner if config.gated else inner, config.bias)
        self.down = nn.Linear(inner, config.width, config.bias)

    def forward(self, states: Tensor) -> Tensor:
        if self.gated:
            gate, inner = self.up(states).chunk(2, dim=-1)
            inner = self.activation(gate.clone()) * inner
        else:
            inner = self.activation(self.up(states))
        return self.down(F.dropout(inner, self.dropout) if self.training else inner)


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

    def forward(self, states: Tensor, context: Context, layer: int) -> Tensor:
        states = self._add(self.self_attention, self.self_attention_norm, states, context, layer)
        if self.is_decoder:
            states = self._add(
                self.cross_attention, self.cross_attention_norm, states, context, layer
            )
        return self._add(self.feed_forward, self.feed_forward_norm, states)

    def _add(self, sublayer: nn.Module, norm: nn.Module, states: Tensor, *rest: object) -> Tensor:
        change = sublayer(norm(states) if self.pre_norm else states, *rest)
        states = states + (F.dropout(change, self.dropout) if self.training else change)
        return states if self.pre_norm else norm(states)


def run_layers(
    layers: Iterable[nn.Module], states: Tensor, context: Context, positions: Tensor | None = None
) -> Tensor:
    """[tokens, width] in and out. `positions` are added again before each layer after the first."""
    for index, layer in enumerate(layers):
        if index and positions is not None:
            states = states + positions
        states = layer(states, context, index)
    return states


def offset_bias(table: Tensor, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """[heads, 2 * reach + 1], [rows, queries] and [rows, keys] -> [rows, heads, queries, keys].

    A key that is out of reach gets the bias at the nearer end of the table.
    """
    reach = table.shape[1] // 2
    offsets = key_positions[:, None, :] - query_positions[:, :, None]
    return table[:, offsets.clamp(-reach, reach) + reach].movedim(0, 1)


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
