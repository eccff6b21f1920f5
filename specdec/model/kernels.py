"""Linear layers whose weights are laid out once for the fastest matrix product a CPU has.

A pass over a few rows spends its time reading weights, and `F.linear` rearranges them on every
call. These are our C code and private operators of PyTorch, so each is tried before it is trusted.
"""

import math
from collections.abc import Callable
from ctypes import CDLL
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.hardware import cpu_name
from specdec.model.int8 import Int8Linear, quantized_weights
from specdec.model.native.library import library
from specdec.model.native.linear import NativeLinear

# A kernel gives the layer for a [outputs, inputs] weight and its bias, or None if it cannot.
Kernel = Callable[[Tensor, Tensor | None], nn.Module | None]


class HalfStoredLinear(nn.Module):
    """float32 arithmetic on weights that are stored in 16 bits without loss (FBGEMM).

    BART and T5 were trained in 16 bits and published in 32, so half of their bytes are zeros.
    Leaving those unread halves the time of a pass and changes no weight.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, scale: float) -> None:
        super().__init__()
        self.undo_scale = None if scale == 1 else torch.tensor(1 / scale, dtype=torch.float32)
        self.packed = torch.ops.quantized.linear_prepack_fp16(
            weight.float() * scale, None if bias is None else bias.float() * scale
        )

    @classmethod
    def if_exact(cls, weight: Tensor, bias: Tensor | None) -> nn.Module | None:
        scale = _exact_half_scale(weight)
        return None if scale is None else cls(weight, bias, scale)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != torch.float32:
            return self.forward(inputs.float()).to(inputs.dtype)
        outputs = torch.ops.quantized.linear_dynamic_fp16(inputs, self.packed)
        return outputs if self.undo_scale is None else outputs.mul_(self.undo_scale)


class OneDnnLinear(nn.Module):
    """float32 or bfloat16 weights in oneDNN's blocked layout."""

    # oneDNN picks a layout for a number of rows. This one is also the best for 512; 1 is not.
    _TYPICAL_ROWS = 16

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, self._TYPICAL_ROWS)
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        product = torch.ops.mkldnn._linear_pointwise
        return product(inputs, self.packed, self.bias, "none", [], "")


def native_float32(build: CDLL, weight: Tensor, bias: Tensor | None) -> nn.Module:
    """Our C kernel. Like FBGEMM's, it stores weights in 16 bits where that changes none."""
    if (scale := _exact_half_scale(weight)) is not None:
        weight = (weight if scale == 1 else weight * scale).half()
    return NativeLinear(build, weight, torch.full([len(weight)], 1 / (scale or 1)), bias)


def native_int8(build: CDLL, weight: Tensor, bias: Tensor | None) -> nn.Module:
    return NativeLinear(build, *quantized_weights(weight), bias)


def working_kernels(dtype: torch.dtype, device: torch.device) -> list[Kernel]:
    """The kernels that run on this machine, the fastest first."""
    if device.type != "cpu":
        return []
    kernels: list[Kernel] = [HalfStoredLinear.if_exact, OneDnnLinear]
    if dtype == torch.int8:
        kernels = [Int8Linear]
    elif dtype != torch.float32:
        kernels.reverse()  # oneDNN takes 16 bits only where the CPU computes in them
    probed_in = torch.float32 if dtype == torch.int8 else dtype
    native = {torch.float32: native_float32, torch.int8: native_int8}.get(dtype)
    if native and (build := library()):
        kernels.insert(0, partial(native, build))
    return [kernel for kernel in kernels if _works(kernel, probed_in)]


def computed_in(dtype: torch.dtype, device: torch.device, for_encoder: bool = False) -> torch.dtype:
    """What a model's states are held in, if its weights are rounded to `dtype`.

    A pass waits for memory, where bfloat16 weights in the C code's half storage are as small as
    any. An encoder waits for arithmetic, which some CPUs do faster in bfloat16.
    """
    if dtype == torch.bfloat16 and device.type == "cpu" and library():
        return dtype if for_encoder and _is_faster_in_bfloat16() else torch.float32
    return torch.float32 if dtype == torch.int8 else dtype


def has_bfloat16_arithmetic() -> bool:
    is_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", None)  # private to PyTorch
    return bool(is_supported and is_supported())


@cache
def _is_faster_in_bfloat16() -> bool:
    """Intel's vector units multiply it no faster than float32: only their AMX tiles do."""
    has_amx = getattr(torch.cpu, "_is_amx_tile_supported", bool)  # private to PyTorch
    return has_bfloat16_arithmetic() and (has_amx() or "Intel" not in cpu_name())


def pack(linear: nn.Linear, kernels: list[Kernel]) -> nn.Module:
    """An inference-only stand-in from the first kernel that takes the layer, else the layer."""
    for kernel in kernels:
        if (packed := kernel(linear.weight, linear.bias)) is not None:
            return packed
    return linear


def rounded_linear(weight: Tensor, bias: Tensor | None = None) -> Callable[[Tensor], Tensor]:
    """A packed float32 layer with its weights rounded to 16 bits, as a drafter can afford."""
    weight = weight.half().float()
    for kernel in working_kernels(torch.float32, weight.device):
        if (packed := kernel(weight, bias)) is not None:
            return packed
    return partial(F.linear, weight=weight, bias=bias)


def _exact_half_scale(weight: Tensor) -> float | None:
    """A power of two times which the weights fit float16 exactly, if there is one."""
    low, high = weight.aminmax()
    largest = max(-low.item(), high.item())
    # bfloat16's small values underflow in float16 unless they are lifted first.
    scales = (1.0, 2.0 ** min(15 - math.frexp(largest)[1], 24)) if math.isfinite(largest) else ()
    return next((scale for scale in scales if _fits_float16(weight, scale)), None)


def _fits_float16(weight: Tensor, scale: float) -> bool:
    # In slices, so that most misfits show at once and the copies stay in the CPU's cache.
    slices = (part.float() * scale for part in weight.split(128))
    return all(torch.equal(part.half().float(), part) for part in slices)


def _works(kernel: Kernel, dtype: torch.dtype) -> bool:
    weight = (torch.arange(32 * 16).view(32, 16) % 5 - 2).to(dtype)
    inputs, bias = weight[:27].clone(), weight[:, 0].clone()
    # With these, int8 holds both exactly. They never meet, so the sums fit bfloat16.
    weight[:, 0], weight[:, 1], inputs[:, 0], inputs[:, 1] = 127, 0, 0, -127
    try:
        layer = kernel(weight, bias)
        return layer is not None and torch.equal(layer(inputs), F.linear(inputs, weight, bias))
    except (AttributeError, RuntimeError):
        return False
