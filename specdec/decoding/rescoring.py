"""The log-probabilities of given outputs. All of an output is known, so it takes one pass."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import NamedTuple

import torch

from specdec.decoding.step import overflow_error
from specdec.model.blocks import Block
from specdec.model.transformer import EncoderDecoder

# The cache holds this many tokens at most, padding included, unless one pair alone is longer.
_BATCH_TOKENS = 2048
_LOGITS_AT_ONCE = 256


class Pair(NamedTuple):
    source: list[int]
    # The start token, then the output.
    target: list[int]


def batches(pairs: Sequence[Pair]) -> Iterator[list[int]]:
    """The pairs' indices, with those of like length together."""
    sizes = [len(pair.source) + len(pair.target) for pair in pairs]
    ahead = iter(sorted(range(len(pairs)), key=lambda index: -sizes[index]))
    for longest in ahead:
        # The cache gives even the shortest output room for 64 tokens.
        yield [longest, *islice(ahead, max(_BATCH_TOKENS // max(sizes[longest], 64) - 1, 0))]


def log_probs(model: EncoderDecoder, pairs: Sequence[Pair]) -> list[list[float]]:
    """For each pair, one for every target token after the start token."""
    cache = model.new_cache()
    model.start(cache, range(len(pairs)), [pair.source for pair in pairs])
    blocks = [Block.chain(slot, pair.target[:-1]) for slot, pair in enumerate(pairs)]
    states = model.decode(cache, blocks)
    wanted = [token for pair in pairs for token in pair.target[1:]]
    found = (
        model.native.log_probs(states, wanted) if model.native else _chosen(model, states, wanted)
    )
    if error := overflow_error(found):
        raise error
    flat = iter(found)
    return [list(islice(flat, len(block.tokens))) for block in blocks]


def _chosen(model: EncoderDecoder, states: torch.Tensor, tokens: list[int]) -> list[float]:
    """In PyTorch: each token's log-probability after its row of [tokens, width] states."""
    found: list[float] = []
    parts = (each.split(_LOGITS_AT_ONCE) for each in (states, torch.tensor(tokens)))
    for own, wanted in zip(*parts, strict=True):
        table = model.logits(own).log_softmax(dim=-1)
        found += table.gather(1, wanted.to(table.device)[:, None]).flatten().tolist()
    return found
