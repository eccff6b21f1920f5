"""The commit: move the keys and values of each accepted path together."""
# Triton reads a kernel's annotations as instructions, so only constants have any.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.fusion import launch


def close_gaps(store: Tensor, starts: Tensor, paths: Tensor) -> None:
    layers, rows, _, heads, _, width = store.shape
    launch(
        _close_gaps,
        (rows, layers, 2),
        store,
        store.stride()[:5],
        starts,
        paths,
        paths.shape[1],
        heads,
        width,
        HEADS=triton.next_power_of_2(heads),
        WIDTH=triton.next_power_of_2(width),
    )


@triton.jit(do_not_specialize=["steps"])
def _close_gaps(
    store, strides, starts, paths, steps, heads, width, HEADS: tl.constexpr, WIDTH: tl.constexpr
):
    row, layer = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    head, feature = tl.arange(0, HEADS)[:, None], tl.arange(0, WIDTH)[None, :]
    root = store + layer * strides[0] + row * strides[1] + tl.program_id(2) * strides[2]
    root += head * strides[3] + tl.load(starts + row) * strides[4] + feature
    is_inside = (head < heads) & (feature < width)
    # A path rises, so no move overwrites a cell that a later move reads.
    step = 1
    while step < steps:
        cell = tl.load(paths + row * steps + step)
        if cell != step:
            moved = tl.load(root + cell * strides[4], is_inside)
            tl.store(root + step * strides[4], moved, is_inside)
            tl.debug_barrier()
        step += 1
