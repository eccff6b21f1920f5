"""Find the accepted paths, take their log-probabilities, and extend the histories."""
# Triton reads a kernel's annotations as instructions, so only constants have any.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.decoding.acceptance import Verdicts
from specdec.decoding.ranking_triton import TILE, WARPS, log_sum_exp
from specdec.decoding.tensor_blocks import Trees
from specdec.decoding.tensor_blocks_triton import LARGEST_BLOCK
from specdec.kernels.fusion import launch
from specdec.model.blocks import Ragged
from specdec.model.recording import Graphs


def accept(
    stores: tuple[Tensor, ...],
    starts: Tensor,
    trees: Trees,
    verdicts: Verdicts,
    layout: Ragged,
    states: Tensor,
    logits: Tensor,
    temperature: float,
    graphs: Graphs,
) -> tuple[Tensor, Tensor]:
    (rows, size), (tokens, kept_states) = layout.shape, stores
    if size > LARGEST_BLOCK:
        return NotImplemented
    paths, summary = torch.empty_like(trees.tokens), logits.new_empty(rows, 1 + 4 * size)
    launch(
        _accept,
        (rows, size),
        tokens,
        kept_states,
        tokens.shape[1],
        starts,
        trees,
        verdicts,
        states,
        logits,
        logits.shape[1],
        1 / temperature,
        paths,
        summary,
        SIZE=size,
        WIDTH=states.shape[1],
        PADDED_WIDTH=triton.next_power_of_2(states.shape[1]),
        TILE=TILE,
        num_warps=WARPS,
    )
    return paths, summary


@triton.jit(do_not_specialize=["capacity"])
def _accept(
    kept_tokens,
    kept_states,
    capacity,
    starts,
    trees,
    verdicts,
    states,
    logits,
    vocabulary,
    scale,
    paths,
    summary,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
):
    """A program for each step of each path. Each finds its row's path for itself."""
    row, step, index = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.arange(0, SIZE)
    block = row * SIZE + index
    ancestors = tl.load(trees.ancestors + block[:, None] * SIZE + index[None, :])
    is_rejected = (index > 0) & ~tl.load(verdicts.acceptable + block)
    depths = tl.load(trees.depths + block).to(tl.int32)
    reached = tl.where(tl.max((ancestors & is_rejected[None, :]).to(tl.int32), 1) > 0, 0, depths)
    last = tl.max(reached)
    end = tl.min(tl.where(reached == last, index, SIZE))
    on_path = tl.load(trees.ancestors + (row * SIZE + end) * SIZE + index)
    node = tl.where(step <= last, tl.max(tl.where(on_path & (depths == step), index, 0)), step)
    child = tl.max(tl.where(on_path & (depths == step + 1), index, 0))
    place, drafted = row * SIZE + node, tl.load(trees.tokens + row * SIZE + child)
    token = tl.where(step < last, drafted, tl.load(verdicts.following + place))

    scores = logits + place * vocabulary
    log_prob = tl.load(scores + token) * scale - log_sum_exp(scores, vocabulary, scale, TILE)
    tl.store(paths + row * SIZE + step, node)
    own = summary + row * (1 + 4 * SIZE) + step
    tl.store(own, tl.load(trees.path_probs + row * SIZE + step))
    tl.store(own + SIZE, last + 1, step == 0)
    tl.store(own + 1 + SIZE, node)
    tl.store(own + 1 + 2 * SIZE, token)
    tl.store(own + 1 + 3 * SIZE, log_prob)

    position, features = (
        row * capacity + tl.load(starts + row) + 1 + step,
        tl.arange(0, PADDED_WIDTH),
    )
    tl.store(kept_tokens + position, token)
    state = tl.load(states + place * WIDTH + features, features < WIDTH)
    tl.store(kept_states + position * WIDTH + features, state, features < WIDTH)
