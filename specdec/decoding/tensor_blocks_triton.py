"""Cut a draft, and write it into a pass's trees."""
# Triton reads a kernel's annotations as instructions, so only constants have any.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from specdec.decoding.tensor_blocks import PaddedDraft, Trees
from specdec.decoding.tensor_rules_triton import is_among
from specdec.kernels.fusion import launch

# A program holds a [size, size] matrix in its registers.
LARGEST_BLOCK = 128


def fill(trees: Trees, draft: PaddedDraft, limits: Tensor, thresholds: Tensor, eos: Tensor) -> None:
    if (size := trees.tokens.shape[1]) > LARGEST_BLOCK:
        return NotImplemented
    strides = tuple(part.stride(0) for part in draft)
    rows, count = draft.tokens.shape
    launch(
        _fill, (rows,), trees, draft, strides, count, limits, thresholds, eos, len(eos), SIZE=size
    )


@triton.jit(do_not_specialize=["count", "eos_count"])
def _fill(trees, draft, strides, count, limits, thresholds, eos, eos_count, SIZE: tl.constexpr):
    row, index = tl.program_id(0), tl.arange(0, SIZE)
    limit = tl.load(limits + row)
    if limit > 0:
        # These point one before the draft, so that they take an index in the block.
        tokens, parents = draft.tokens + row * strides[0] - 1, draft.parents + row * strides[1] - 1
        is_drafted = (index > 0) & (index <= count)
        parent = tl.load(parents + index, is_drafted, 0)
        path_prob = tl.load(draft.path_probs + row * strides[2] - 1 + index, is_drafted, -1)
        above = tl.load(tokens + parent, (parent > 0) & (parent <= count), -1)
        is_wanted = (path_prob >= tl.load(thresholds + row)) & (index <= limit)
        is_wanted &= ~is_among(above, eos, eos_count)
        is_kept = (index > 0) & (index < tl.min(tl.where(is_wanted | (index == 0), SIZE, index)))

        # Every token climbs to the root, a step at a time.
        node = tl.where(is_kept, index, 0)
        ancestors = (index[None, :] == 0) | (index[None, :] == node[:, None])
        while tl.max(node) > 0:
            node = tl.load(parents + node, node > 0, 0).to(tl.int32)
            ancestors |= index[None, :] == node[:, None]

        place, is_below_root = row * SIZE + index, index > 0
        root = tl.load(trees.tokens + row * SIZE)
        token = tl.where(is_kept, tl.load(tokens + index, is_kept, 0), root)
        tl.store(trees.tokens + place, token, is_below_root)
        tl.store(trees.parents + place, tl.where(is_kept, parent, 0))
        tl.store(trees.path_probs + place, tl.where(is_kept, path_prob, -1), is_below_root)
        tl.store(trees.depths + place, tl.sum(ancestors.to(tl.int32), 1) - 1)
        tl.store(trees.ancestors + place[:, None] * SIZE + index[None, :], ancestors)
