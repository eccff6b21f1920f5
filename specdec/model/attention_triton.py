"""One kernel for the encoder's attention, cross-attention, and tree attention with its cache."""
# Triton reads a kernel's annotations as instructions, so only constants have any.
# mypy: allow-untyped-defs

import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.fusion import launch
from specdec.model.attention import Mask, TreeMask

# A wider head's tiles would not fit in registers.
_WIDEST_HEAD = 128
# For float32: three products on the tensor cores, as in PyTorch's own attention. That keeps about
# 21 bits, where Triton's default keeps 10.
_PRECISION = tl.constexpr("tf32x3")


def attend(
    queries: Tensor,
    new: Tensor | None,
    stored: Tensor | None,
    mask: Mask,
    layer: int,
    scale: float,
    dropout: None,
) -> Tensor:
    (rows, tokens), (_, heads, width) = mask.layout.shape, queries.shape
    if width > _WIDEST_HEAD:
        return NotImplemented
    if stored is None:
        assert new is not None
        stored, new = mask.layout.pad(new).movedim(1, 3), None
    ancestry = mask.ancestry if isinstance(mask, TreeMask) else None
    table = None if mask.relative is None else mask.relative[layer % len(mask.relative)]
    mixed = queries.new_empty(rows * tokens, heads * width)
    padded_width = max(triton.next_power_of_2(width), 16)
    # Larger tiles spill registers.
    is_small = padded_width * queries.element_size() <= 128
    query_tile = min(max(triton.next_power_of_2(tokens), 16), 64 if is_small else 16)
    # A program that writes to the cache serves all the head's queries, so no other reads its cells.
    programs = triton.cdiv(tokens, query_tile) if new is None else 1
    launch(
        _attend,
        (rows, heads, programs),
        queries,
        queries.stride(0),
        new,
        None if new is None else new.stride(0),
        stored,
        stored.stride()[:4],
        mask.lengths,
        ancestry,
        None if ancestry is None else ancestry.cell_depths.shape[1],
        table,
        None if table is None else table.stride(),
        None if table is None else table.shape[1] // 2,
        mixed,
        tokens,
        stored.shape[3],
        scale,
        HEADS=heads,
        WIDTH=width,
        PADDED_WIDTH=padded_width,
        QUERY_TILE=query_tile,
        KEY_TILE=64 if is_small else 32,
    )
    return mixed


@triton.jit(do_not_specialize=["tokens", "capacity", "cells"])
def _attend(
    queries,
    query_stride,
    new,
    new_stride,
    stored,
    stored_strides,
    lengths,
    ancestry,
    cells,
    table,
    table_strides,
    reach,
    mixed,
    tokens,
    capacity,
    scale,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
):
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    features = tl.arange(0, PADDED_WIDTH)[None, :]
    is_feature = features < WIDTH
    keys = stored + row * stored_strides[0] + head * stored_strides[2] + features
    values = keys + stored_strides[1]
    # Every query sees the keys before `start`, and none sees those from `end` on.
    start = capacity if lengths is None else tl.load(lengths + row).to(tl.int32)
    end = start

    if new is not None:
        end = start + (tokens if ancestry is None else cells)
        first = 0
        while first < tokens:
            token = first + tl.arange(0, QUERY_TILE)[:, None]
            is_token = token < tokens
            cell = token
            if ancestry is not None:
                cell = tl.load(ancestry.cells + row * tokens + token, is_token, 0)
            given = new + (row * tokens + token) * new_stride + head * WIDTH + features
            place, is_given = (start + cell) * stored_strides[3], is_token & is_feature
            tl.store(keys + place, tl.load(given, is_given), is_given)
            tl.store(values + place, tl.load(given + HEADS * WIDTH, is_given), is_given)
            first += QUERY_TILE
        tl.debug_barrier()

    first = tl.program_id(2) * QUERY_TILE
    while first < tokens:
        token = first + tl.arange(0, QUERY_TILE)[:, None]
        is_token, flat = token < tokens, row * tokens + token
        query = tl.load(
            queries + flat * query_stride + head * WIDTH + features, is_token & is_feature, 0
        )
        position = token if new is None else start + token
        if ancestry is not None:
            position = start + tl.load(ancestry.depths + flat, is_token, 0).to(tl.int32)

        # The softmax is taken online: the best score so far, and sums that are relative to it.
        best = tl.full([QUERY_TILE, 1], -1e30, tl.float32)
        total = tl.zeros([QUERY_TILE, 1], tl.float32)
        sums = tl.zeros([QUERY_TILE, PADDED_WIDTH], tl.float32)
        first_key = 0
        while first_key < end:
            key = first_key + tl.arange(0, KEY_TILE)
            place, is_stored = key[:, None] * stored_strides[3], (key < end)[:, None] & is_feature
            key_tile = tl.load(keys + place, is_stored, 0)
            value_tile = tl.load(values + place, is_stored, 0)
            scores = tl.dot(query, tl.trans(key_tile), input_precision=_PRECISION) * scale

            key_position = key[None, :]
            if ancestry is not None:
                cell = key_position - start
                is_new = (cell >= 0) & (cell < cells)
                on_path = tl.load(ancestry.ancestors + flat * cells + cell, is_token & is_new, 0)
                is_visible = (cell < 0) | on_path
                depth = tl.load(ancestry.cell_depths + row * cells + cell, is_new, 0)
                key_position = tl.where(is_new, start + depth.to(tl.int32), key_position)
            elif new is not None:
                is_visible = key_position <= position
            else:
                is_visible = key_position < end
            if table is not None:
                offset = tl.minimum(tl.maximum(key_position - position, -reach), reach) + reach
                scores += tl.load(table + head * table_strides[0] + offset * table_strides[1])
            scores = tl.where(is_visible, scores, float("-inf"))

            new_best = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
            weights, decay = tl.exp(scores - new_best), tl.exp(best - new_best)
            total = total * decay + tl.sum(weights, 1, keep_dims=True)
            added = tl.dot(weights.to(value_tile.dtype), value_tile, input_precision=_PRECISION)
            sums, best = sums * decay + added, new_best
            first_key += KEY_TILE

        place = mixed + (flat * HEADS + head) * WIDTH + features
        tl.store(place, sums / tl.where(is_token, total, 1), is_token & is_feature)
        first += tl.num_programs(2) * QUERY_TILE
