"""Transformer layers: ordinary trainable modules over flat [tokens, width] states."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.model.config import ModelConfig, StackConfig
from specdec.model.ragged import Ragged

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
        return self.attend(qkv[:, 0], memory, context.bias, context.layout)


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
