"""What a pass costs on this machine, by the number of tokens in it."""

import time
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from weakref import WeakKeyDictionary

import numpy as np
import torch

from specdec.model.blocks import Block
from specdec.model.transformer import EncoderDecoder

# Below this many weights in a pass, its time goes by Python's and is too uneven to measure.
_WORTH_TIMING = 16_000_000
_SOURCE_LENGTH, _ROUNDS = 32, 2


@dataclass(frozen=True)
class PassCosts:
    """In plain passes, at some rising numbers of tokens. The last two give the slope beyond."""

    tokens: tuple[int, ...]
    costs: tuple[float, ...]
    # A plain pass's, if the costs were timed.
    seconds: float | None = None

    def of(self, tokens: int) -> float:
        end = min(max(bisect_left(self.tokens, tokens), 1), len(self.tokens) - 1)
        slope = (self.costs[end] - self.costs[end - 1]) / (self.tokens[end] - self.tokens[end - 1])
        return self.costs[end] + slope * (tokens - self.tokens[end])

    def worth_adding(self, tokens: int, gains: Sequence[float], price: float) -> int:
        """How many of these further tokens gain the most, if a plain pass costs `price`."""
        totals = enumerate(accumulate(gains, initial=0.0))
        profits = [gain - price * self.of(tokens + count) for count, gain in totals]
        return profits.index(max(profits))


_ASSUMED = {
    "cpu": PassCosts((1, 6, 12, 24), (1.0, 1.3, 1.8, 3.0)),
    "cuda": PassCosts((1, 128, 512), (1.0, 1.2, 2.5)),
}
_timed: WeakKeyDictionary[EncoderDecoder, dict[int, PassCosts]] = WeakKeyDictionary()


def pass_costs(model: EncoderDecoder) -> PassCosts:
    """Timed once for each thread count, but only where a block's size cannot change a score.

    PyTorch's kernels round by the shape of a pass, so there a clock would keep runs from repeating.
    """
    config, native = model.config, model.decoder.native
    per_layer = 6 * config.width + 2 * config.decoder.feed_forward_width
    weights = config.width * (config.decoder.layers * per_layer + config.decoder.vocab_size)
    if native is None or weights < _WORTH_TIMING:
        return _ASSUMED[model.device.type]
    known, threads = _timed.setdefault(model, {}), torch.get_num_threads()
    if threads not in known:
        known[threads] = _time_passes(model, native.tile_rows)
    return known[threads]


def _time_passes(model: EncoderDecoder, tile: int) -> PassCosts:
    # The kernel reads the weights once for each tile of tokens, so there is a step after one.
    counts = (1, tile // 2, tile, tile + 1, 2 * tile, 4 * tile)
    cache = model.new_cache()
    cache.open([0], [_SOURCE_LENGTH])

    def seconds(count: int) -> float:
        block = Block(0, [0] * count, [[0], *([0, leaf] for leaf in range(1, count))])
        began = time.perf_counter()
        model.logits(model.decode(cache, [block]))
        return time.perf_counter() - began

    best = np.min([[seconds(count) for count in counts] for _ in range(_ROUNDS)], axis=0)
    # A disturbed timing is too long, never too short, and no token costs more than a pass.
    best = np.minimum.accumulate(best[::-1])[::-1]
    costs = np.minimum(best / best[0], counts)
    return PassCosts(counts, tuple(costs.tolist()), float(best[0]))
