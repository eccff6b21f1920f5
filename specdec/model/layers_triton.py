"""The residual sum with the norm after it, and an activation with its gate."""
# Triton reads a kernel's annotations as instructions, so only constants have any.
# mypy: allow-untyped-defs

from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from specdec.kernels.fusion import launch
from specdec.model.layers import ACTIVATIONS, Widened

_NAMES = {ACTIVATIONS[name]: name for name in ("relu", "gelu", "gelu_new", "silu")}
_TILE = 1024


def add_norm(states: Tensor, change: Tensor | None, norm: nn.Module) -> tuple[Tensor, Tensor]:
    inner = norm.layer if isinstance(norm, Widened) else norm
    if not isinstance(inner, nn.LayerNorm | nn.RMSNorm):
        return NotImplemented
    sums = states = states.contiguous()
    if change is not None:
        change = change.contiguous()
        sums = torch.empty_like(states, dtype=torch.promote_types(states.dtype, change.dtype))
    normed = torch.empty_like(sums, dtype=norm.gives if isinstance(norm, Widened) else None)
    width = states.shape[1]
    launch(
        _add_norm,
        (len(states),),
        states,
        change,
        norm_arguments(inner),
        sums,
        normed,
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
    )
    return sums, normed


def norm_arguments(norm: nn.LayerNorm | nn.RMSNorm) -> tuple:
    """For `normalized`. An RMS norm has no bias."""
    return norm.weight, norm.eps, *([norm.bias] if isinstance(norm, nn.LayerNorm) else [])


@triton.jit
def normalized(vector, norm, features, WIDTH: tl.constexpr):
    """`vector` is in float32, and holds zeros past its width. So does the result."""
    is_feature = features < WIDTH
    if len(norm) == 3:
        vector = tl.where(is_feature, vector - tl.sum(vector) / WIDTH, 0)
    vector *= tl.rsqrt(tl.sum(vector * vector) / WIDTH + norm[1])
    vector *= tl.load(norm[0] + features, is_feature, 0)
    if len(norm) == 3:
        vector += tl.load(norm[2] + features, is_feature, 0)
    return vector


@triton.jit
def _add_norm(states, change, norm, sums, normed, WIDTH: tl.constexpr, PADDED_WIDTH: tl.constexpr):
    features = tl.arange(0, PADDED_WIDTH)
    place, is_feature = tl.program_id(0).to(tl.int64) * WIDTH + features, features < WIDTH
    vector = tl.load(states + place, is_feature, 0)
    if change is not None:
        vector = vector.to(tl.float32) + tl.load(change + place, is_feature, 0)
        vector = vector.to(sums.dtype.element_ty)
        tl.store(sums + place, vector, is_feature)
    tl.store(normed + place, normalized(vector.to(tl.float32), norm, features, WIDTH), is_feature)


def activate(
    inner: Tensor, activation: Callable[[Tensor], Tensor], gated: bool, dtype: torch.dtype | None
) -> Tensor:
    width = inner.shape[1] // (1 + gated)
    result, grid = inner.new_empty(len(inner), width, dtype=dtype), (len(inner), -(-width // _TILE))
    launch(_activate, grid, inner, result, width, NAME=_NAMES[activation], GATED=gated, TILE=_TILE)
    return result


@triton.jit
def _activate(inner, result, width, NAME: tl.constexpr, GATED: tl.constexpr, TILE: tl.constexpr):
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    inner += row * width * (2 if GATED else 1) + column
    x = tl.load(inner, column < width, 0).to(tl.float32)
    if NAME == "relu":
        x = tl.where(x < 0, 0, x)
    elif NAME == "gelu":
        x *= 0.5 + 0.5 * tl.erf(x * 0.5**0.5)
    elif NAME == "gelu_new":  # 1 + tanh(y) is 2 * sigmoid(2 * y)
        x *= tl.sigmoid(1.5957691216 * (x + 0.044715 * x * x * x))
    else:
        x *= tl.sigmoid(x)
    if GATED:
        x *= tl.load(inner + width, column < width, 0)
    tl.store(result + row * width + column, x.to(inner.dtype.element_ty), column < width)
