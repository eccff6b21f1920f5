"""What a pass costs on this machine, by the number of tokens in it."""

import math
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np

from specdec.decoding.acceptance import Strict
from specdec.decoding.drafting import Row
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.members import Members
from specdec.decoding.native import NativeStep
from specdec.decoding.request import Request, Settings
from specdec.model.recording import Graphs
from specdec.model.transformer import EncoderDecoder
from specdec.timing import in_turns

# Below this many weights in a pass, Python takes much of its time, which is uneven.
_WORTH_TIMING = 16_000_000
_SOURCE_LENGTH, _MOST_ROUNDS, _AGREEMENT = 32, 6, 1.3
_TIMED_TOKENS = (1, 3, 6, 12, 24)


@dataclass(frozen=True)
class PassCosts:
    """The cost in plain passes at some rising numbers of tokens, and a line through those."""

    tokens: tuple[int, ...]
    costs: tuple[float, ...]
    # Seconds for a one-token pass, if the costs were timed.
    seconds: float = math.inf

    @property
    def are_timed(self) -> bool:
        return self.seconds < math.inf

    def of(self, tokens: int) -> float:
        end = min(max(bisect_left(self.tokens, tokens), 1), len(self.tokens) - 1)
        slope = (self.costs[end] - self.costs[end - 1]) / (self.tokens[end] - self.tokens[end - 1])
        return self.costs[end] + slope * (tokens - self.tokens[end])

    def worth_adding(self, tokens: int, gains: Sequence[float], price: float) -> int:
        """How many more tokens to verify, given each one's gain and the `price` of a plain pass."""
        totals = zip(accumulate(gains, initial=0.0), _costs(self, tokens, len(gains)), strict=True)
        profits = [gain - price * cost for gain, cost in totals]
        return profits.index(max(profits))


@lru_cache(maxsize=1024)
def _costs(costs: PassCosts, tokens: int, most_added: int) -> list[float]:
    return [costs.of(tokens + added) for added in range(most_added + 1)]


_ASSUMED = {
    "cpu": PassCosts((1, 6, 12, 24), (1.0, 1.3, 1.8, 3.0)),
    "cuda": PassCosts((1, 128, 512), (1.0, 1.2, 2.5)),
}


def assumed_costs(model: EncoderDecoder) -> PassCosts:
    return _ASSUMED[model.device.type]


def is_worth_timing(model: EncoderDecoder) -> bool:
    config = model.config
    per_layer = 6 * config.width + 2 * config.decoder.feed_forward_width
    weights = config.width * (config.decoder.layers * per_layer + config.decoder.vocab_size)
    return weights >= _WORTH_TIMING


def timed_costs(model: EncoderDecoder) -> PassCosts:
    """Only for the C code, where the size of a block cannot change a score.

    PyTorch's kernels round differently for each shape, so there timing would make outputs vary.
    """
    step = NativeStep(Members(model, ()), Graphs(model.device, records=False))
    step.cache.open([0], [_SOURCE_LENGTH])
    step.cache.source.zero_()
    request = Request([0] * _SOURCE_LENGTH, LogitRules(0, (), 2), Settings(Strict()))
    row = Row(request, 0, request.tokens, [])

    def run(count: int, _: int) -> None:
        block = row.empty_block()
        for _ in range(count - 1):
            block.add(0, 0, 1.0)
        step.verify([row], [block])

    rounds = []
    for timed in in_turns({n: partial(run, n) for n in _TIMED_TOKENS}, range(_MOST_ROUNDS)):
        rounds.append([each.seconds for each in timed.values()])
        best, *others = np.sort(rounds, axis=0)
        # The engine keeps these costs for life, so on a busy machine it goes on until they repeat.
        if others and (others[0] < _AGREEMENT * best).all():
            break
    # Noise only makes a timing too long, and no token costs more than a whole pass.
    best = np.minimum.accumulate(best[::-1])[::-1]
    costs = np.minimum(best / best[0], _TIMED_TOKENS)
    return PassCosts(_TIMED_TOKENS, tuple(costs.tolist()), float(best[0]))
