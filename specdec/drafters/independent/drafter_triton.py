"""The independent drafter's inputs in one kernel: tokens, and masks with soft copy and anchor."""
# Triton reads a kernel's annotations as instructions, so only constants have any.
# mypy: allow-untyped-defs

from weakref import WeakKeyDictionary

import triton
import triton.language as tl
from torch import Tensor

from specdec.drafters.independent.model import MASK_TOKEN, SpecDrafter
from specdec.kernels.fusion import launch
from specdec.model.blocks import Ragged

_MASK_TOKEN, _TILE = tl.constexpr(MASK_TOKEN), tl.constexpr(16)
# The soft copy's query depends on the position alone, so it is a table.
_copy_queries: WeakKeyDictionary[SpecDrafter, Tensor] = WeakKeyDictionary()


def decoder_inputs(
    model: SpecDrafter,
    tokens: Tensor,
    lengths: Tensor,
    layout: Ragged,
    copied: Tensor,
    sources: Ragged,
) -> tuple[Tensor, Tensor]:
    decoder, width = model.decoder, model.config.model.width
    assert decoder.positions
    if model.copy_query and model not in _copy_queries:
        _copy_queries[model] = model.copy_query(decoder.positions.weight)
    inputs, positions = decoder.positions.weight.new_empty(2, sum(layout.sizes), width)
    launch(
        _decoder_inputs,
        layout.shape,
        tokens,
        tokens.stride(0),
        lengths,
        model.config.block_size,
        decoder.embedding.weight,
        float(decoder.embedding_scale),
        decoder.positions.weight,
        model.distances and model.distances.weight,
        model.start and model.start.weight,
        _copy_queries.get(model),
        copied,
        copied.stride()[:3],
        sources.lengths,
        inputs,
        positions,
        WIDTH=width,
        PADDED_WIDTH=triton.next_power_of_2(width),
        HEAD_WIDTH=copied.shape[4],
    )
    return inputs, positions


@triton.jit(do_not_specialize=["capacity"])
def _decoder_inputs(
    tokens,
    capacity,
    lengths,
    block_size,
    embedding,
    scale,
    position_table,
    distances,
    start,
    queries,
    copied,
    strides,
    source_lengths,
    inputs,
    positions,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    HEAD_WIDTH: tl.constexpr,
):
    row, column, features = (
        tl.program_id(0).to(tl.int64),
        tl.program_id(1),
        tl.arange(0, PADDED_WIDTH),
    )
    known, is_feature = tl.load(lengths + row) - 1, features < WIDTH
    is_mask = (column >= known) & (column < known + block_size)
    token = tl.where(is_mask, _MASK_TOKEN, tl.load(tokens + row * capacity + 1 + column))
    vector = tl.load(embedding + token * WIDTH + features, is_feature, 0).to(tl.float32) * scale

    if is_mask:  # noqa: SIM102 (Triton decides the inner test when it compiles)
        if queries is not None:
            query = tl.load(queries + column * WIDTH + features, is_feature, 0).to(tl.float32)
            keys = (
                copied
                + row * strides[0]
                + features // HEAD_WIDTH * strides[2]
                + features % HEAD_WIDTH
            )
            best, total, vector = -3e38, 0.0, tl.zeros([PADDED_WIDTH], tl.float32)
            first, length = 0, tl.load(source_lengths + row)
            while first < length:
                at = first + tl.arange(0, _TILE)
                place = keys[None, :] + at[:, None] * HEAD_WIDTH
                is_inside = (at < length)[:, None] & is_feature[None, :]
                scores = tl.sum(tl.load(place, is_inside, 0) * query[None, :], 1)
                scores = tl.where(at < length, scores, float("-inf"))
                new_best = tl.maximum(best, tl.max(scores))
                weights, decay = tl.exp(scores - new_best), tl.exp(best - new_best)
                values = tl.load(place + strides[1], is_inside, 0)
                vector = vector * decay + tl.sum(weights[:, None] * values, 0)
                best, total, first = new_best, total * decay + tl.sum(weights), first + _TILE
            vector /= total
    if distances is not None:
        # The padding right after a block follows a mask too.
        before = tl.where((column >= known) & (column <= known + block_size), known, column)
        depth = tl.minimum(column - before, block_size - 1)
        last = tl.load(tokens + row * capacity + before)
        anchor = tl.load(embedding + last * WIDTH + features, is_feature & (before > 0), 0)
        if start is not None:
            anchor += tl.load(start + features, is_feature & (before == 0), 0)
        distance = tl.load(distances + depth * WIDTH + features, is_feature, 0)
        anchor = (anchor.to(tl.float32) + distance) * scale
        if queries is not None:
            anchor += tl.where(is_mask, vector, 0)
        vector = tl.where(is_mask, anchor, vector) if start is None else anchor

    position = tl.load(position_table + column * WIDTH + features, is_feature, 0)
    place = (row * tl.num_programs(1) + column) * WIDTH + features
    tl.store(inputs + place, vector + position, is_feature)
    tl.store(positions + place, position, is_feature)
