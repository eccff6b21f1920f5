"""Top-k and log-sum-exp over a vocabulary. A program scans one row, a tile at a time."""
# Triton reads a kernel's annotations as instructions, so only constants have any.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.kernels.fusion import launch

TILE, WARPS = 4096, 8
# Each rank takes a reduction for each tile, so for more ranks PyTorch's radix selection is better.
_MOST_RANKS = 32
_BELOW_ALL, _ABOVE_ALL = tl.constexpr(-(2**63)), tl.constexpr(2**63 - 1)


def top_k(scores: Tensor, count: int, as_probabilities: bool) -> tuple[Tensor, Tensor]:
    if count > _MOST_RANKS:
        return NotImplemented
    values = scores.new_empty(len(scores), count, dtype=torch.float32)
    tokens = torch.empty_like(values, dtype=torch.long)
    launch(
        _top_k,
        (len(scores),),
        scores.contiguous(),
        scores.shape[1],
        values,
        tokens,
        COUNT=count,
        RANKS=triton.next_power_of_2(count),
        AS_PROBABILITIES=as_probabilities,
        TILE=TILE,
        num_warps=WARPS,
    )
    return values, tokens


@triton.jit
def log_sum_exp(scores, size, scale, TILE: tl.constexpr):
    """Of `size` scores in memory, each times `scale`."""
    best, total, first = -3e38, 0.0, 0
    while first < size:
        column = first + tl.arange(0, TILE)
        tile = tl.load(scores + column, column < size, float("-inf")).to(tl.float32) * scale
        new_best = tl.maximum(best, tl.max(tile))
        total = total * tl.exp(best - new_best) + tl.sum(tl.exp(tile - new_best))
        best, first = new_best, first + TILE
    return best + tl.log(total)


@triton.jit
def best_columns(scores, size, COUNT: tl.constexpr, RANKS: tl.constexpr, TILE: tl.constexpr):
    """[RANKS]: the columns of the `COUNT` best of `size` scores in memory. In a tie, the first."""
    rank, first = tl.arange(0, RANKS), 0
    best = tl.full([RANKS], _BELOW_ALL, tl.int64)
    while first < size:
        column = first + tl.arange(0, TILE)
        bits = tl.load(scores + column, column < size, 0).to(tl.float32).to(tl.int32, bitcast=True)
        # One integer holds a score above its column, and sorts as the score does.
        ordered = tl.where(bits < 0, bits ^ 0x7FFFFFFF, bits).to(tl.int64)
        keys = tl.where(column < size, (ordered << 32) + (size - column), _BELOW_ALL)
        earlier, bound = best, tl.full([], _ABOVE_ALL, tl.int64)
        for place in tl.static_range(COUNT):
            from_tile = tl.max(tl.where(keys < bound, keys, _BELOW_ALL))
            bound = tl.maximum(from_tile, tl.max(tl.where(earlier < bound, earlier, _BELOW_ALL)))
            best = tl.where(rank == place, bound, best)
        first += TILE
    return size - (best & 0x7FFFFFFF)


@triton.jit
def _top_k(
    scores,
    size,
    values,
    tokens,
    COUNT: tl.constexpr,
    RANKS: tl.constexpr,
    AS_PROBABILITIES: tl.constexpr,
    TILE: tl.constexpr,
):
    row, rank = tl.program_id(0).to(tl.int64), tl.arange(0, RANKS)
    scores += row * size
    token = best_columns(scores, size, COUNT, RANKS, TILE)
    value = tl.load(scores + token, rank < COUNT, 0).to(tl.float32)
    if AS_PROBABILITIES:
        value = tl.exp(value - log_sum_exp(scores, size, 1.0, TILE))
    tl.store(values + row * COUNT + rank, value, rank < COUNT)
    tl.store(tokens + row * COUNT + rank, token, rank < COUNT)
