"""ctypes mirrors of the structures in csrc/layers.h. They do not keep their tensors alive."""

import ctypes
from typing import Any

from torch import Tensor, nn

from specdec.kernels.library import Int, Pointer, fields
from specdec.kernels.linear import Matrix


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


class LayerWeights(ctypes.Structure):
    _fields_ = fields((Sublayer, "self_attention cross_attention feed_forward"))

    @classmethod
    def of(cls, layer: Any) -> "LayerWeights":
        own, forward, cross = layer.self_attention, layer.feed_forward, Sublayer()
        if layer.is_decoder:
            across = layer.cross_attention
            cross = Sublayer.of(layer.cross_attention_norm, across.query, across.out)
        return cls(
            Sublayer.of(layer.self_attention_norm, own.qkv, own.out),
            cross,
            Sublayer.of(layer.feed_forward_norm, forward.up, forward.down),
        )


class StackWeights(ctypes.Structure):
    _fields_ = fields(
        (Pointer, "layers"),
        (Int, "depth heads head_width pre_norm activation"),
        (ctypes.c_double, "attention_scale"),
        (Pointer, "bias"),
        (Int, "reach"),
        (Norm, "final_norm"),
    )


class Store(ctypes.Structure):
    _fields_ = fields((Pointer, "data"), (Int, "slots capacity"))

    @classmethod
    def of(cls, store: Tensor) -> "Store":
        return cls(store.data_ptr(), store.shape[1], store.shape[4])


class Pass(ctypes.Structure):
    _fields_ = fields(
        (Pointer, "sequences"),
        (Int, "sequence_count"),
        (Pointer, "paths positions"),
        (Store, "target source"),
    )
