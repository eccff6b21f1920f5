"""The kernels of operations.py. A program serves one query, one row or one node of the frontier.

A vector over the source lies in registers, so each power of two of its length is compiled once.
"""
# Triton reads a kernel's annotations as instructions, so only constants have any.
# mypy: allow-untyped-defs

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from specdec.decoding.ranking_triton import TILE, WARPS, best_columns, log_sum_exp
from specdec.decoding.tensor_drafting import RowTensors
from specdec.drafters.attached import model as network
from specdec.drafters.attached import pointer_generator as pointer
from specdec.drafters.attached.operations import Copying
from specdec.drafters.attached.weights import AttachedWeights
from specdec.drafters.tensor_tree import Frontier
from specdec.kernels.fusion import launch
from specdec.model.blocks import Ragged
from specdec.model.layers_triton import norm_arguments, normalized

_LONGEST_SOURCE = 4096
# How many rows of a matrix a program multiplies at once.
_ROWS = tl.constexpr(64)
# Probabilities are summed as integers, so that the order of the atomic additions does not matter.
_UNIT = tl.constexpr(2.0**30)

_CHANNELS, _KEY_WIDTH = tl.constexpr(pointer.CHANNELS), tl.constexpr(pointer.KEY_WIDTH)
_BEFORE, _WINDOW = tl.constexpr(pointer.BEFORE), tl.constexpr(pointer.BEFORE + 1 + pointer.AFTER)
_DECAY, _MASKED = tl.constexpr(pointer.DECAY), tl.constexpr(pointer.MASKED)
_RUN_STEP, _RUN_DECAY = tl.constexpr(pointer.RUN_STEP), tl.constexpr(pointer.RUN_DECAY)
_COVERAGE_GAIN, _BIGRAM_GAIN = (
    tl.constexpr(pointer.COVERAGE_GAIN),
    tl.constexpr(network.BIGRAM_GAIN),
)
_BIGRAM_FACTORS, _BIGRAM_MODULUS = map(
    tl.constexpr, (network.BIGRAM_FACTORS, network.BIGRAM_MODULUS)
)


def anchor_inputs(
    weights: AttachedWeights,
    tokens: Tensor,
    states: Tensor,
    starts: Tensor,
    rows: RowTensors,
    layout: Ragged,
) -> tuple[Tensor, Tensor]:
    model, count, state_width = weights.model, sum(layout.sizes), states.shape[2]
    standardized = weights.embedded.new_empty(count, state_width)
    queries = standardized.new_empty(count, model.config.width)
    launch(
        _anchor_inputs,
        layout.shape,
        tokens,
        states,
        tokens.shape[1],
        starts,
        rows.lengths,
        rows.depth,
        model.decoder_input.mean,
        model.decoder_input.deviation,
        weights.embedded,
        model.places.weight,
        weights.sinusoid_rates,
        standardized,
        queries,
        STATE_WIDTH=state_width,
        PADDED_STATE_WIDTH=triton.next_power_of_2(state_width),
        **_widths(weights),
    )
    return standardized, queries


def cover(
    copying: Copying, sides: Tensor, tokens: Tensor, starts: Tensor, lengths: Tensor, most: int
) -> Tensor:
    if not (sizes := _sizes(copying)):
        return NotImplemented
    coverage = torch.empty_like(copying.coverage[:, 0], memory_format=torch.contiguous_format)
    given = copying.candidates, copying.coverage, sides, tokens, tokens.shape[1], starts, lengths
    launch(_cover, (len(sides),), *given, coverage, **sizes)
    return coverage


def point(
    weights: AttachedWeights,
    hidden: Tensor,
    newest: Tensor,
    depth: int,
    frontier: Frontier,
    recent: Tensor,
    coverage: Tensor,
    copying: Copying,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    if not (sizes := _sizes(copying)):
        return NotImplemented
    model, nodes = weights.model, sum(frontier.layout.sizes)
    states, normed = hidden.new_empty(2, nodes, hidden.shape[1])
    log_probs = hidden.new_empty(nodes, coverage.shape[2])
    new_recent, new_coverage = (old.new_empty(nodes, *old.shape[1:]) for old in (recent, coverage))
    results = states, normed, log_probs, new_recent, new_coverage
    launch(
        _point,
        frontier.layout.shape,
        hidden,
        newest,
        depth,
        frontier.tokens,
        frontier.origins,
        recent,
        coverage,
        copying.candidates,
        weights.embedded,
        model.recent_input.weight,
        model.bigrams,
        model.config.bigrams,
        norm_arguments(model.pointer.norm),
        _affine(model.pointer.query),
        _affine(model.pointer.trail_weights),
        norm_arguments(model.feed_forward_norm),
        *results,
        **sizes,
        **_widths(weights),
        num_warps=WARPS,
    )
    return results


def guess(
    weights: AttachedWeights,
    states: Tensor,
    logits: Tensor,
    log_probs: Tensor,
    copying: Copying,
    layout: Ragged,
    count: int,
) -> tuple[Tensor, Tensor]:
    if not (sizes := _sizes(copying)):
        return NotImplemented
    (nodes, frequent), model = logits.shape, weights.model
    count = min(count, frequent)
    probabilities = states.new_empty(nodes, count)
    tokens = torch.empty_like(probabilities, dtype=torch.long)
    launch(
        _guess,
        layout.shape,
        states,
        logits,
        model.vocabulary_bias,
        frequent,
        log_probs,
        copying.candidates,
        copying.extended,
        _affine(model.pointer.rank_weights),
        torch.empty_like(log_probs),
        logits.new_empty(nodes, copying.extended.tokens.shape[1], dtype=torch.int32),
        probabilities,
        tokens,
        COUNT=count,
        PADDED_COUNT=triton.next_power_of_2(count),
        PADDED_RANKS=triton.next_power_of_2(sizes["RANKS"]),
        TILE=TILE,
        **sizes,
        **_widths(weights),
        num_warps=WARPS,
    )
    return probabilities, tokens


def _sizes(copying: Copying) -> dict[str, int] | None:
    """None for sources that the kernels do not serve."""
    _, longest, ranks = copying.candidates.tokens.shape
    return {"LONGEST": longest, "RANKS": ranks} if longest <= _LONGEST_SOURCE else None


def _widths(weights: AttachedWeights) -> dict[str, int]:
    width = weights.model.config.width
    return {"WIDTH": width, "PADDED_WIDTH": triton.next_power_of_2(width)}


def _affine(linear: nn.Linear) -> tuple[Tensor, Tensor]:
    return linear.weight, linear.bias


@triton.jit
def _times(matrix, rows, is_row, stride, vector, features, width):
    """These rows of a matrix in memory, times a vector in registers."""
    is_inside = is_row[:, None] & (features < width)[None, :]
    tile = tl.load(matrix + rows[:, None] * stride + features[None, :], is_inside, 0)
    return tl.sum(tile * vector[None, :], 1)


@triton.jit
def _outputs(linear, rows, is_row, vector, features, WIDTH: tl.constexpr):
    product = _times(linear[0], rows, is_row, WIDTH, vector, features, WIDTH)
    return product + tl.load(linear[1] + rows, is_row, 0)


@triton.jit
def _embedding(table, token, features, WIDTH: tl.constexpr):
    return tl.load(table + token * WIDTH + features, (features < WIDTH) & (token >= 0), 0)


@triton.jit
def _source_length(strengths, LONGEST: tl.constexpr, RANKS: tl.constexpr):
    return tl.sum((tl.load(strengths + tl.arange(0, LONGEST) * RANKS) > 0).to(tl.int32))


@triton.jit(do_not_specialize=["capacity", "depths"])
def _anchor_inputs(
    tokens,
    states,
    capacity,
    starts,
    lengths,
    depths,
    mean,
    deviation,
    embedded,
    places,
    rates,
    standardized,
    queries,
    STATE_WIDTH: tl.constexpr,
    PADDED_STATE_WIDTH: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    query, position = (
        row * tl.num_programs(1) + tl.program_id(1),
        tl.load(starts + row) + tl.program_id(1),
    )
    anchor = tl.minimum(position, tl.load(lengths + row) - 1)

    features = tl.arange(0, PADDED_STATE_WIDTH)
    is_feature = features < STATE_WIDTH
    state = tl.load(states + (row * capacity + anchor) * STATE_WIDTH + features, is_feature, 0)
    state = state.to(tl.float32) - tl.load(mean + features, is_feature, 0)
    state /= tl.load(deviation + features, is_feature, 1)
    tl.store(
        standardized + query * STATE_WIDTH + features, tl.where(anchor > 0, state, 0), is_feature
    )

    features = tl.arange(0, PADDED_WIDTH)
    token = tl.load(tokens + row * capacity + anchor, anchor > 0, -1)
    angles = position.to(tl.float32) * tl.load(rates + features % (WIDTH // 2))
    vector = _embedding(embedded, token, features, WIDTH)
    vector += _embedding(places, tl.minimum(position - anchor, depths - 1), features, WIDTH)
    vector += tl.where(features < WIDTH // 2, tl.sin(angles), tl.cos(angles))
    tl.store(queries + query * WIDTH + features, vector, features < WIDTH)


@triton.jit
def _update_coverage(old, new, token, candidates, row, LONGEST: tl.constexpr, RANKS: tl.constexpr):
    """`old` and `new` point to [channels, longest], and may be equal. No token only copies."""
    position, channel = tl.arange(0, LONGEST), tl.arange(0, _CHANNELS)[:, None]
    first = (row * LONGEST + position) * RANKS
    matches = tl.load(candidates.tokens + first) == token
    copied = tl.where(matches, tl.load(candidates.strengths + first), 0)
    hits = copied
    for rank in tl.static_range(1, RANKS):
        matches = tl.load(candidates.tokens + first + rank) == token
        hits = tl.maximum(hits, tl.where(matches, tl.load(candidates.strengths + first + rank), 0))
    hits *= tl.rsqrt(tl.maximum(tl.sum(hits), 1))

    before = tl.load(old + channel * LONGEST + position[None, :])
    run = tl.load(old + (_CHANNELS - 1) * LONGEST + position - 1, position > 0, 0)
    after = tl.broadcast_to((copied * (_RUN_STEP + _RUN_DECAY * run))[None, :], _CHANNELS, LONGEST)
    for index in tl.static_range(_CHANNELS - 1):
        after = tl.where(channel == index, tl.maximum(before * _DECAY[index], hits[None, :]), after)
    tl.debug_barrier()
    tl.store(new + channel * LONGEST + position[None, :], tl.where(token >= 0, after, before))
    tl.debug_barrier()


@triton.jit(do_not_specialize=["capacity"])
def _cover(
    candidates,
    stored,
    sides,
    tokens,
    capacity,
    starts,
    lengths,
    coverage,
    LONGEST: tl.constexpr,
    RANKS: tl.constexpr,
):
    row, cells = tl.program_id(0).to(tl.int64), tl.arange(0, _CHANNELS * LONGEST)
    side, coverage = tl.load(sides + row), coverage + row * _CHANNELS * LONGEST
    tl.store(coverage + cells, tl.load(stored + (2 * row + side) * _CHANNELS * LONGEST + cells))
    tl.debug_barrier()
    position, length = tl.maximum(tl.load(starts + row), 1), tl.load(lengths + row)
    while position < length:
        token = tl.load(tokens + row * capacity + position)
        _update_coverage(coverage, coverage, token, candidates, row, LONGEST, RANKS)
        position += 1
    tl.store(stored + (2 * row + 1 - side) * _CHANNELS * LONGEST + cells, tl.load(coverage + cells))


@triton.jit(do_not_specialize=["depth"])
def _point(
    hidden,
    newest,
    depth,
    tokens,
    origins,
    old_recent,
    old_coverage,
    candidates,
    embedded,
    recent_input,
    bigrams,
    bigram_count,
    pointer_norm,
    query_input,
    coverage_input,
    feed_forward_norm,
    states,
    normed,
    log_probs,
    recent,
    coverage,
    LONGEST: tl.constexpr,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    node = row * tl.num_programs(1) + tl.program_id(1)
    features, tile = tl.arange(0, PADDED_WIDTH), tl.arange(0, _ROWS)
    states, log_probs = states + node * WIDTH, log_probs + node * LONGEST
    coverage += node * _CHANNELS * LONGEST

    if tokens is None:
        origin, last, second = (
            node,
            tl.load(old_recent + 2 * node),
            tl.load(old_recent + 2 * node + 1),
        )
    else:
        origin, last = tl.load(origins + node), tl.load(tokens + node)
        second = tl.load(old_recent + 2 * origin)
    tl.store(recent + 2 * node, last)
    tl.store(recent + 2 * node + 1, second)
    old_coverage += origin * _CHANNELS * LONGEST
    _update_coverage(
        old_coverage, coverage, -1 if tokens is None else last, candidates, row, LONGEST, RANKS
    )

    # What the head takes from the two preceding tokens goes through memory, a tile at a time.
    last_vector = _embedding(embedded, last, features, WIDTH)
    second_vector = _embedding(embedded, second, features, WIDTH)
    for first in tl.static_range(0, WIDTH, _ROWS):
        outputs = first + tile
        read = _times(
            recent_input, outputs, outputs < WIDTH, 2 * WIDTH, last_vector, features, WIDTH
        )
        read += _times(
            recent_input + WIDTH,
            outputs,
            outputs < WIDTH,
            2 * WIDTH,
            second_vector,
            features,
            WIDTH,
        )
        tl.store(states + outputs, read, outputs < WIDTH)
    tl.debug_barrier()
    state = tl.load(states + features, features < WIDTH, 0)
    state += _embedding(hidden, tl.load(newest + row) + depth, features, WIDTH)
    if bigrams is not None:
        hashed = (last + 1) * _BIGRAM_FACTORS[0] + (second + 1) * _BIGRAM_FACTORS[1]
        state += _BIGRAM_GAIN * _embedding(
            bigrams, hashed % _BIGRAM_MODULUS % bigram_count, features, WIDTH
        )

    # The pointer scores each position by its content, and by the coverage around it.
    vector, key_features = (
        normalized(state, pointer_norm, features, WIDTH),
        tl.arange(0, _KEY_WIDTH),
    )
    query = _outputs(query_input, key_features, key_features >= 0, vector, features, WIDTH)
    tap = tl.arange(0, 32)
    is_tap = tap < _CHANNELS * _WINDOW
    tap_weights = _COVERAGE_GAIN * _outputs(coverage_input, tap, is_tap, vector, features, WIDTH)
    length = _source_length(candidates.strengths + row * LONGEST * RANKS, LONGEST, RANKS)
    keys, start = candidates.pointer_keys + row * LONGEST * _KEY_WIDTH, 0
    while start < length:
        at = start + tile
        score = _times(keys, at, at < length, _KEY_WIDTH, query, key_features, _KEY_WIDTH)
        near = at[:, None] + (tap % _WINDOW - _BEFORE)[None, :]
        is_near = is_tap[None, :] & (near >= 0) & (near < LONGEST)
        covered = tl.load(coverage + (tap // _WINDOW * LONGEST)[None, :] + near, is_near, 0)
        score = score * _KEY_WIDTH**-0.5 + tl.sum(covered * tap_weights[None, :], 1)
        tl.store(log_probs + at, score, at < length)
        start += _ROWS
    tl.debug_barrier()
    position = tl.arange(0, LONGEST)
    scores = tl.load(log_probs + position, position < length, _MASKED)
    scores -= tl.max(scores)
    tl.debug_barrier()
    tl.store(log_probs + position, scores - tl.log(tl.sum(tl.exp(scores))))
    tl.debug_barrier()

    values, start = candidates.pointer_values + row * LONGEST * WIDTH + features[None, :], 0
    while start < length:
        at = start + tile[:, None]
        weight = tl.exp(tl.load(log_probs + at, at < length, float("-inf")))
        is_inside = (at < length) & (features < WIDTH)[None, :]
        state += tl.sum(weight * tl.load(values + at * WIDTH, is_inside, 0), 0)
        start += _ROWS
    tl.store(states + features, state, features < WIDTH)
    vector = normalized(state, feed_forward_norm, features, WIDTH)
    tl.store(normed + node * WIDTH + features, vector, features < WIDTH)


@triton.jit
def _copy_logits(
    at,
    row,
    products,
    logits,
    bias,
    log_probs,
    candidates,
    columns,
    by_rank,
    LONGEST: tl.constexpr,
    RANKS: tl.constexpr,
):
    """For [positions, 1] positions: the candidates' logits and columns, [positions, ranks] each."""
    rank_bias, rank_weight = by_rank
    rank = tl.arange(0, rank_bias.shape[0])[None, :]
    place, is_inside = (row * LONGEST + at) * RANKS + rank, (at < LONGEST) & (rank < RANKS)
    column = tl.load(columns + place, is_inside, 0)
    is_listed = is_inside & (rank > 0)
    listed = tl.load(logits + column, is_listed, 0) - tl.load(bias + column, is_listed, 0)
    logit = tl.where(rank > 0, listed, tl.load(products + at, at < LONGEST, 0))
    logit += tl.load(log_probs + at, at < LONGEST, 0) + rank_bias[None, :]
    logit += rank_weight[None, :] * tl.load(candidates.scores + place, is_inside, 0)
    return tl.where(is_inside, logit, float("-inf")), column


@triton.jit
def _guess(
    states,
    logits,
    bias,
    frequent,
    log_probs,
    candidates,
    extended,
    rank_input,
    products,
    sums,
    probabilities,
    tokens,
    COUNT: tl.constexpr,
    PADDED_COUNT: tl.constexpr,
    PADDED_RANKS: tl.constexpr,
    TILE: tl.constexpr,
    LONGEST: tl.constexpr,
    RANKS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
):
    row, size = tl.program_id(0).to(tl.int64), frequent + LONGEST
    node = row * tl.num_programs(1) + tl.program_id(1)
    logits, sums = logits + node * frequent, sums + node * size
    log_probs, products = log_probs + node * LONGEST, products + node * LONGEST
    features, tile, rank = (
        tl.arange(0, PADDED_WIDTH),
        tl.arange(0, _ROWS),
        tl.arange(0, PADDED_RANKS),
    )
    state = tl.load(states + node * WIDTH + features, features < WIDTH, 0)
    by_rank = (
        _outputs(rank_input, rank, rank < RANKS, state, features, WIDTH),
        _outputs(rank_input, RANKS + rank, rank < RANKS, state, features, WIDTH),
    )
    # A slot that was never started has no source, and attends to all positions alike.
    length = _source_length(candidates.strengths + row * LONGEST * RANKS, LONGEST, RANKS)
    length = tl.where(length > 0, length, LONGEST)
    vectors, start = candidates.vectors + row * LONGEST * WIDTH, 0
    while start < length:
        at = start + tile
        tl.store(products + at, _times(vectors, at, at < length, WIDTH, state, features, WIDTH))
        start += _ROWS
    tl.debug_barrier()

    # The frequent tokens and the copy candidates share one softmax.
    total, start = log_sum_exp(logits, frequent, 1.0, TILE), 0
    while start < length:
        logit, _ = _copy_logits(
            start + tile[:, None],
            row,
            products,
            logits,
            bias,
            log_probs,
            candidates,
            extended.columns,
            by_rank,
            LONGEST,
            RANKS,
        )
        best = tl.maximum(total, tl.max(logit))
        total = best + tl.log(tl.exp(total - best) + tl.sum(tl.exp(logit - best)))
        start += _ROWS
    start = 0
    while start < size:
        column = start + tl.arange(0, TILE)
        generated = tl.exp(tl.load(logits + column, column < frequent, float("-inf")) - total)
        tl.store(sums + column, (generated * _UNIT).to(tl.int32), column < size)
        start += TILE
    tl.debug_barrier()
    start = 0
    while start < length:
        logit, columns = _copy_logits(
            start + tile[:, None],
            row,
            products,
            logits,
            bias,
            log_probs,
            candidates,
            extended.columns,
            by_rank,
            LONGEST,
            RANKS,
        )
        copied = (tl.exp(logit - total) * _UNIT).to(tl.int32)
        tl.atomic_add(sums + columns, copied, copied > 0, scope="cta")
        start += _ROWS
    tl.debug_barrier()

    place, chosen = tl.arange(0, PADDED_COUNT), best_columns(sums, size, COUNT, PADDED_COUNT, TILE)
    is_guess = place < COUNT
    probability = tl.load(sums + chosen, is_guess, 0).to(tl.float32) / _UNIT
    tl.store(probabilities + node * COUNT + place, probability, is_guess)
    tl.store(
        tokens + node * COUNT + place,
        tl.load(extended.tokens + row * size + chosen, is_guess),
        is_guess,
    )
