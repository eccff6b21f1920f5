"""The float32 product of a few rows with a matrix."""
# Triton reads a kernel's annotations as instructions, so only constants have any.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.fusion import launch

# A program's tile, by the most rows that it is for. They were chosen by timing on an H100.
# Small tiles win, as a product of this size has little work for each of a GPU's cores.
_TILES = {
    2: {"ROWS": 1, "OUTPUTS": 2, "FEATURES": 128, "num_warps": 1},
    16: {"ROWS": 4, "OUTPUTS": 2, "FEATURES": 256, "num_warps": 2},
    32: {"ROWS": 8, "OUTPUTS": 2, "FEATURES": 128, "num_warps": 1},
    128: {"ROWS": 8, "OUTPUTS": 8, "FEATURES": 64, "num_warps": 1},
}
# Past this many multiplications or outputs, cuBLAS has work for every core, and is the faster.
_MOST_WORK = 160_000_000
_MOST_OUTPUTS = 8192


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs, width = weight.shape
    rows = inputs.numel() // width
    tile = next((tile for most, tile in _TILES.items() if rows <= most), None)
    is_small = outputs <= _MOST_OUTPUTS and 0 < rows * weight.numel() <= _MOST_WORK
    if not (tile and is_small and weight.is_contiguous()):
        return NotImplemented
    result = inputs.new_empty(*inputs.shape[:-1], outputs)
    grid = triton.cdiv(outputs, tile["OUTPUTS"]), triton.cdiv(rows, tile["ROWS"])
    launch(_linear, grid, inputs.contiguous(), weight, bias, result, rows, outputs, width, **tile)
    return result


@triton.jit(do_not_specialize=["rows", "outputs"])
def _linear(
    inputs,
    weight,
    bias,
    result,
    rows,
    outputs,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    FEATURES: tl.constexpr,
):
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)[None, :, None]
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)[:, None, None]
    # Each thread sums its own features, and the threads meet only once, at the end.
    sums = tl.zeros((ROWS, OUTPUTS, FEATURES), tl.float32)
    for first in tl.static_range(0, WIDTH, FEATURES):
        feature = first + tl.arange(0, FEATURES)[None, None, :]
        x = tl.load(inputs + row * WIDTH + feature, (row < rows) & (feature < WIDTH), 0)
        w = tl.load(weight + output * WIDTH + feature, (output < outputs) & (feature < WIDTH), 0)
        sums += x * w
    total = tl.sum(sums, 2, keep_dims=True)
    if bias is not None:
        total += tl.load(bias + output, output < outputs, 0)
    tl.store(result + row * outputs + output, total, (row < rows) & (output < outputs))
