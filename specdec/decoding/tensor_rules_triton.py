"""The logit rules in one kernel. `banned` also serves the kernel that grows a draft's tree."""
# Triton reads a kernel's annotations as instructions, so only constants have any.
# mypy: allow-untyped-defs

from dataclasses import fields
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from specdec.decoding import tensor_rules
from specdec.decoding.ranking_triton import TILE, WARPS
from specdec.decoding.tensor_rules import TensorRules
from specdec.kernels.fusion import launch

_FIRST_FREE, _NO_TOKEN = tl.constexpr(tensor_rules.FIRST_FREE), tl.constexpr(-1)
_BAN_TILE = tl.constexpr(64)
# The fields of `LogitRules` that these kernels apply, or that are none of their business.
_KNOWN = """start_token eos_tokens max_new_tokens min_new_tokens forced_first_token
    forced_last_token no_repeat_ngram_size repetition_penalty bad_words_ids suppress_tokens
    begin_suppress_tokens forced_prefix penalties renormalizes"""


def serves(rules: TensorRules) -> bool:
    """A rule that only the PyTorch form knows must never be skipped."""
    others = (each for each in fields(rules.given) if each.name not in _KNOWN.split())
    return all(getattr(rules.given, each.name) == each.default for each in others)


class Bans(NamedTuple):
    """The rules that ban tokens, as a kernel's argument. Triton takes no nested tuples."""

    suppressed: Tensor
    suppressed_first: Tensor
    eos: Tensor
    # [words, longest], flush right.
    words: Tensor
    suppressed_count: int
    suppressed_first_count: int
    eos_count: int
    word_count: int
    longest_word: int
    min_new_tokens: int
    ngram: int

    @classmethod
    def of(cls, rules: TensorRules) -> "Bans":
        lists = rules.suppressed, rules.suppressed_first, rules.eos, rules.bad_words
        limits = rules.given.min_new_tokens, rules.given.no_repeat_ngram_size
        return cls._make([*lists, *map(len, lists), rules.bad_words.shape[-1], *limits])


def scores(
    rules: TensorRules, logits: Tensor, histories: Tensor, positions: Tensor, forced: Tensor | None
) -> Tensor:
    if not serves(rules):
        return NotImplemented
    result = torch.empty_like(logits, memory_format=torch.contiguous_format)
    launch(
        _scores,
        (len(logits),),
        logits.contiguous(),
        logits.shape[1],
        histories,
        histories.stride(0),
        positions.contiguous(),
        forced,
        0 if forced is None else forced.stride(0),
        Bans.of(rules),
        None if (penalty := rules.given.repetition_penalty) == 1 else float(penalty),
        (rules.penalized, rules.penalties, len(rules.penalties)),
        result,
        TILE=TILE,
        num_warps=WARPS,
    )
    return result


@triton.jit
def is_among(tokens, listed, count):
    found, index = tokens != tokens, 0
    while index < count:
        found |= tokens == tl.load(listed + index)
        index += 1
    return found


@triton.jit
def ban_count(bans, longest):
    """How many entries `banned` has, for histories of at most this length."""
    fixed = bans.suppressed_count + bans.suppressed_first_count + bans.eos_count + bans.word_count
    return fixed + tl.where(bans.ngram > 0, longest, 0)


@triton.jit
def _listed(tokens, count, entry, applies):
    is_listed = (entry >= 0) & (entry < count)
    return tl.where(applies, tl.load(tokens + entry, is_listed, _NO_TOKEN), _NO_TOKEN)


@triton.jit
def banned(bans, entry, history, length, forced):
    """For each history: the token that each entry bans, or -1. `TensorRules.bans`, as a tile.

    entry: [1, entries]. history: [n, 1] pointers. `length` and `forced` hold for all of them.
    """
    for_all = tl.full(history.shape, True, tl.int1)
    # Triton makes an argument of 1 a constant, and cannot compile a loop `while 1 < 1`.
    one = tl.minimum(length, 1)
    # Each rule has its own range of entries, so the largest token is the only one.
    token = _listed(bans.suppressed, bans.suppressed_count, entry, length > 0)
    entry -= bans.suppressed_count
    token = tl.maximum(
        token,
        _listed(bans.suppressed_first, bans.suppressed_first_count, entry, forced == _FIRST_FREE),
    )
    entry -= bans.suppressed_first_count
    token = tl.maximum(
        token, _listed(bans.eos, bans.eos_count, entry, length <= bans.min_new_tokens)
    )
    entry -= bans.eos_count

    word = bans.words + (entry + 1) * bans.longest_word - 1
    is_word = (entry >= 0) & (entry < bans.word_count)
    fits, back = is_word & for_all, one
    while back < bans.longest_word:
        wanted = tl.load(word - back, is_word, _NO_TOKEN)
        written = tl.load(history + length - back, back <= length, -2)
        fits &= (wanted == _NO_TOKEN) | (wanted == written)
        back += 1
    token = tl.maximum(token, tl.where(fits, tl.load(word, is_word, _NO_TOKEN), _NO_TOKEN))
    entry -= bans.word_count

    # Here an entry is the position of a token that would repeat the n-gram that ends there.
    is_end = (bans.ngram > 0) & (entry >= bans.ngram - 1) & (entry < length)
    repeats, back = is_end & for_all, one
    while back < bans.ngram:
        written = tl.load(history + length - back, back <= length, -2)
        repeats &= tl.load(history + entry - back, repeats, _NO_TOKEN) == written
        back += 1
    return tl.maximum(token, tl.load(history + entry, repeats, _NO_TOKEN))


@triton.jit(
    do_not_specialize=["history_stride", "forced_stride"],
    do_not_specialize_on_alignment=["all_forced"],
)
def _scores(
    logits,
    size,
    histories,
    history_stride,
    positions,
    all_forced,
    forced_stride,
    bans,
    repetition_penalty,
    penalties,
    scores,
    TILE: tl.constexpr,
):
    """Each rule rewrites a few of the row's scores in memory, so a barrier follows each."""
    row = tl.program_id(0).to(tl.int64)
    logits, scores, history = (
        logits + row * size,
        scores + row * size,
        histories + row * history_stride,
    )
    length = tl.load(positions + row).to(tl.int32) + 1
    forced = _NO_TOKEN if all_forced is None else tl.load(all_forced + row * forced_stride)
    first = 0
    while first < size:
        column = first + tl.arange(0, TILE)
        tile = tl.load(logits + column, column < size)
        tile = tl.where(forced < 0, tile, tl.where(column == forced, 0.0, float("-inf")))
        tl.store(scores + column, tile, column < size)
        first += TILE
    tl.debug_barrier()

    # A forced token outranks every other rule.
    is_free, entries = forced < 0, tl.arange(0, _BAN_TILE)[None, :]
    if repetition_penalty is not None:
        first = 0
        while first < length:
            is_seen = (first + entries < length) & is_free
            seen = tl.load(history + first + entries, is_seen, 0)
            logit = tl.load(logits + seen, is_seen, 0)
            logit = tl.where(logit < 0, logit * repetition_penalty, logit / repetition_penalty)
            tl.store(scores + seen, logit, is_seen)
            first += _BAN_TILE
        tl.debug_barrier()
    index = 0
    while index < penalties[2]:
        place = scores + tl.load(penalties[0] + index)
        penalized = tl.load(place) - tl.load(penalties[1] + index)
        tl.debug_barrier()
        tl.store(place, penalized, is_free)
        tl.debug_barrier()
        index += 1
    first, count = 0, ban_count(bans, length)
    while first < count:
        token = banned(bans, first + entries, history + tl.zeros([1, 1], tl.int32), length, forced)
        tl.store(scores + token, float("-inf"), (token >= 0) & is_free)
        first += _BAN_TILE
