"""Linear layers whose weights are laid out once for the fastest matrix product a CPU has.

A pass over a few rows spends its time reading weights, and `F.linear` rearranges them on every
call. The operators used here are private to PyTorch, so each is tried before it is trusted.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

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
        low, high = weight.aminmax()
        largest = max(-low.item(), high.item())
        # bfloat16's small values underflow in float16 unless a power of two lifts them first.
        lift = 2.0 ** min(15 - math.frexp(largest)[1], 24)
        for scale in (1.0, lift):
            if math.isfinite(largest) and _fits_float16(weight, scale):
                return cls(weight, bias, scale)
        return None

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


def working_kernels(dtype: torch.dtype, device: torch.device) -> list[Kernel]:
    """The kernels that run on this machine, the fastest first."""
    if device.type != "cpu":
        return []
    kernels: list[Kernel] = [HalfStoredLinear.if_exact, OneDnnLinear]
    if dtype != torch.float32:
        kernels.reverse()  # oneDNN takes 16 bits only where the CPU computes in them
    return [kernel for kernel in kernels if _works(kernel, dtype)]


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


def _fits_float16(weight: Tensor, scale: float) -> bool:
    # In slices, so that most misfits show at once and the copies stay in the CPU's cache.
    slices = (part.float() * scale for part in weight.split(128))
    return all(torch.equal(part.half().float(), part) for part in slices)


def _works(kernel: Kernel, dtype: torch.dtype) -> bool:
    weight = (torch.arange(32 * 16).view(32, 16) % 5 - 2).to(dtype)
    inputs, bias = weight[:3].clone(), weight[:, 0].clone()
    try:
        layer = kernel(weight, bias)
        return layer is not None and torch.equal(layer(inputs), F.linear(inputs, weight, bias))
    except (AttributeError, RuntimeError):
        return False
