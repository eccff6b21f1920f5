"""Grow each row's tree by one depth, under the logit rules."""
# Triton reads a kernel's annotations as instructions, so only constants have any.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.decoding.tensor_blocks import PaddedDraft
from specdec.decoding.tensor_blocks_triton import LARGEST_BLOCK
from specdec.decoding.tensor_drafting import RowTensors
from specdec.decoding.tensor_rules_triton import Bans, ban_count, banned, is_among, serves
from specdec.drafters.tensor_tree import RECORDED_FRONTIER, Frontier
from specdec.kernels.fusion import launch
from specdec.model.blocks import Ragged
from specdec.model.recording import Graphs

_TILE = tl.constexpr(64)
# Below the -1 of a dropped node, so that a tile's padding is never ranked.
_ABSENT = tl.constexpr(-2.0)


def grown(
    nodes: PaddedDraft,
    old: Frontier,
    probabilities: Tensor,
    tokens: Tensor,
    by_row: bool,
    rows: RowTensors,
    depth: int,
    graphs: Graphs,
) -> tuple[PaddedDraft, Frontier]:
    if 1 + rows.most_tokens > LARGEST_BLOCK or not serves(rows.rules):
        return NotImplemented
    (count, old_width), known, guesses = old.layout.shape, nodes.tokens.shape[1], tokens.shape[1]
    kept = min(known + old_width * guesses, 1 + rows.most_tokens)
    width = min(RECORDED_FRONTIER, kept)
    new_nodes = PaddedDraft(*(part.new_empty(count, kept) for part in nodes))
    indices, new_tokens, origins = tokens.new_empty(3, count * width)
    capacity = 0 if old.histories is None else old.histories.shape[1]
    histories = tokens.new_empty(count * width, capacity) if capacity else None
    path_probs = torch.empty_like(indices, dtype=torch.float64)
    stride = tokens.stride(0)
    launch(
        _grow,
        (count,),
        nodes,
        known,
        old.indices,
        old.path_probs,
        old.histories,
        old.tokens if by_row else None,
        old_width,
        probabilities,
        tokens,
        stride if by_row else stride * old_width,
        0 if by_row else stride,
        guesses,
        rows.lengths,
        rows.limits,
        rows.thresholds,
        rows.forced,
        rows.depth,
        depth,
        Bans.of(rows.rules),
        new_nodes,
        kept,
        indices,
        path_probs,
        new_tokens,
        origins,
        histories,
        width,
        capacity,
        NODES=triton.next_power_of_2(1 + rows.most_tokens),
        FRONTIER=RECORDED_FRONTIER,
        GUESSES=triton.next_power_of_2(guesses),
    )
    layout, indices = Ragged([width] * count, graphs.device), indices.view(count, width)
    return new_nodes, Frontier(layout, indices, path_probs, new_tokens, origins, histories)


_SIZES = "known old_width row_stride node_stride depths depth kept width capacity"


@triton.jit(
    do_not_specialize=_SIZES.split(), do_not_specialize_on_alignment=["probabilities", "tokens"]
)
def _grow(
    nodes,
    known,
    old_indices,
    old_path_probs,
    old_histories,
    repeats,
    old_width,
    probabilities,
    tokens,
    row_stride,
    node_stride,
    guesses,
    lengths,
    limits,
    thresholds,
    all_forced,
    depths,
    depth,
    bans,
    new_nodes,
    kept,
    indices,
    path_probs,
    new_tokens,
    origins,
    histories,
    width,
    capacity,
    NODES: tl.constexpr,
    FRONTIER: tl.constexpr,
    GUESSES: tl.constexpr,
):
    row = tl.program_id(0)
    length, limit = tl.load(lengths + row).to(tl.int32) + depth, tl.load(limits + row)
    forced = tl.load(all_forced + row * depths + depth)

    # The guesses, [frontier, guesses], as the logit rules leave them.
    node, guess = tl.arange(0, FRONTIER)[:, None], tl.arange(0, GUESSES)[None, :]
    is_guess, place = (node < old_width) & (guess < guesses), row * row_stride + node * node_stride
    token = tl.load(tokens + place + guess, is_guess, 0)
    probability = tl.load(probabilities + place + guess, is_guess, 0).to(tl.float64)
    owner = row * old_width + tl.minimum(node, old_width - 1)
    # Without histories, no rule reads one, and any pointer will do.
    history = (tokens if old_histories is None else old_histories) + owner * capacity
    is_banned, first, entries = tl.zeros([FRONTIER, GUESSES], tl.int32), 0, ban_count(bans, length)
    while first < entries:
        ban = banned(bans, first + tl.arange(0, _TILE)[None, :], history, length, forced)
        is_banned |= tl.max((token[:, :, None] == ban[:, None, :]).to(tl.int32), 2)
        first += _TILE
    if repeats is not None:
        is_banned |= (token == tl.load(repeats + owner)).to(tl.int32)
    lost = tl.where(is_banned > 0, probability, 0)
    probability = (probability - lost) / tl.maximum(1 - tl.sum(lost, 1, keep_dims=True), 1e-6)
    probability = tl.where(
        forced < 0, tl.where(probability > 1, 1, probability), (guess == 0).to(tl.float64)
    )
    token = tl.where(forced < 0, token, forced)
    prob = probability * tl.load(old_path_probs + owner)
    prob = tl.where((prob > 0) & (prob >= tl.load(thresholds + row)), prob, -1)

    # From here on the children are flat. They are merged with the old nodes, which are in order.
    CHILDREN: tl.constexpr = FRONTIER * GUESSES
    child, index = tl.arange(0, CHILDREN), tl.arange(0, NODES)
    prob, token = (
        tl.reshape(tl.where(is_guess, prob, _ABSENT), CHILDREN),
        tl.reshape(token, CHILDREN),
    )
    origin = row * old_width + tl.minimum(child // GUESSES, old_width - 1)
    is_old, old_place = index < known, row * known + index
    old_prob = tl.load(nodes.path_probs + old_place, is_old, _ABSENT)
    old_rank = index + _count(prob[None, :] > old_prob[:, None])
    is_tied = (prob[None, :] == prob[:, None]) & (child[None, :] < child[:, None])
    rank = _count(old_prob[None, :] >= prob[:, None]) + _count(
        (prob[None, :] > prob[:, None]) | is_tied
    )

    old_parent = _pick(old_rank, index, tl.load(nodes.parents + old_place, is_old, 0))
    old_token = tl.load(nodes.tokens + old_place, is_old, 0)
    _store_nodes(new_nodes, row, kept, limit, old_rank, is_old, old_token, old_parent, old_prob)
    parent = _pick(old_rank, index, tl.load(old_indices + origin))
    _store_nodes(new_nodes, row, kept, limit, rank, prob > _ABSENT, token, parent, prob)

    # The new frontier: the likeliest children that may have children.
    is_open = (
        (prob > 0) & (rank < limit) & (rank < kept) & ~is_among(token, bans.eos, bans.eos_count)
    )
    order = tl.where(is_open, _count(is_open[None, :] & (rank[None, :] < rank[:, None])), -1)
    node = tl.arange(0, FRONTIER)
    place, is_node = row * width + node, node < width
    token = _pick(token, order, node)
    origin = row * old_width + _pick(child // GUESSES, order, node)
    tl.store(indices + place, _pick(rank, order, node), is_node)
    tl.store(path_probs + place, _pick(prob, order, node), is_node)
    tl.store(new_tokens + place, token, is_node)
    tl.store(origins + place, origin, is_node)
    if histories is not None:
        first = 0
        while first < capacity:
            column = first + tl.arange(0, _TILE)[None, :]
            is_inside = is_node[:, None] & (column < capacity)
            copied = tl.load(old_histories + origin[:, None] * capacity + column, is_inside)
            copied = tl.where(column == length, token[:, None], copied)
            tl.store(histories + place[:, None] * capacity + column, copied, is_inside)
            first += _TILE


@triton.jit
def _count(holds):
    return tl.sum(holds.to(tl.int32), 1)


@triton.jit
def _pick(values, keys, wanted):
    """For each wanted key, the value that has it, or 0."""
    return tl.sum(tl.where(keys[None, :] == wanted[:, None], values[None, :], 0), 1)


@triton.jit
def _store_nodes(nodes, row, kept, limit, rank, is_node, token, parent, path_prob):
    place, is_kept = row * kept + rank, is_node & (rank < kept)
    tl.store(nodes.tokens + place, token, is_kept)
    tl.store(nodes.parents + place, parent, is_kept)
    tl.store(nodes.path_probs + place, tl.where(rank <= limit, path_prob, -1), is_kept)
