"""What a pass costs on this machine, by the number of tokens in it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import accumulate

import numpy as np
import torch

from specdec.decoding.acceptance import Strict
from specdec.decoding.drafting import Description, Proposer, Row
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.members import Members
from specdec.decoding.native import NativeStep
from specdec.decoding.request import Request, Settings
from specdec.decoding.step import Plan
from specdec.decoding.torch_step import TorchStep
from specdec.model.blocks import Block
from specdec.model.cache import FIRST_CAPACITY, KVCache
from specdec.model.config import ModelConfig
from specdec.model.recording import Graphs
from specdec.model.transformer import EncoderDecoder
from specdec.timing import in_turns

LONGEST_DRAFT = 15
# Below this many weights in a pass, Python takes much of its time, which is uneven.
_WORTH_TIMING = 16_000_000
_SOURCE_LENGTH, _MOST_ROUNDS, _AGREEMENT = 32, 6, 1.3
_TIMED_TOKENS = (1, 3, 6, 12, 24)
# Rows, and the tokens in each.
_TIMED_GPU_PASSES = ((1, 1), (1, 16), (4, 16), (16, 16))


@dataclass(frozen=True)
class PassCosts:
    """The cost in plain passes at some rising numbers of tokens, and a line through those."""

    tokens: tuple[int, ...]
    costs: tuple[float, ...]
    # Seconds for a one-token pass, if the costs were timed.
    seconds: float = math.inf
    # Otherwise: what a draft is taken to cost, in plain passes.
    draft: float = 0.0
    # The most tokens in a draft whose length adapts, and their least path probability.
    longest_draft: int = LONGEST_DRAFT
    least_path_prob: float = 0.03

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


_ASSUMED_ON_A_CPU = PassCosts((1, 6, 12, 24), (1.0, 1.3, 1.8, 3.0), draft=0.1)
# An attached draft has about 0.6 times the launches of a pass of t5-base.
_ASSUMED_ON_A_GPU = PassCosts(
    (1, 128, 512), (1.0, 1.2, 2.5), draft=0.6, longest_draft=31, least_path_prob=0.005
)


def assumed_costs(model: EncoderDecoder) -> PassCosts:
    return _ASSUMED_ON_A_GPU if model.backend.is_gpu else _ASSUMED_ON_A_CPU


def may_be_timed(model: EncoderDecoder) -> bool:
    """Whether the text stays the same if timings decide the drafts, and so the shapes of passes.

    In the C code, a shape cannot change a score. A GPU's GEMMs round differently for each shape,
    which in 16 bits often breaks a tie another way, and in float32 almost never does.
    """
    is_recorded = model.device.type == "cuda" and model.backend.uses_graphs
    return bool(model.native) or (is_recorded and model.dtype == torch.float32)


def is_worth_timing(config: ModelConfig) -> bool:
    return config.layer_weights + config.output_weights >= _WORTH_TIMING


def cache_cost(model: EncoderDecoder, requests: Sequence[Request]) -> float:
    """In plain passes, where a pass costs the bytes that it reads. A timed pass reads a few too."""
    if not model.native:
        return 0.0
    config, native = model.config, model.native
    cells = max(sum(len(each.source) + each.cells for each in requests) - _SOURCE_LENGTH, 0)
    weight_bytes = (config.layer_weights + config.output_weights) * native.weight_bytes
    return cells * config.decoder.cached_values * native.cache_bytes / weight_bytes


def timed_costs(model: EncoderDecoder, graphs: Graphs) -> PassCosts:
    passes = _native_passes(model) if model.native else _recorded_passes(model, graphs)
    rounds = []
    for timed in in_turns(passes, range(_MOST_ROUNDS)):
        rounds.append([each.seconds for each in timed.values()])
        best, *others = np.sort(rounds, axis=0)
        # The engine keeps these costs for life, so on a busy machine it goes on until they repeat.
        if others and (others[0] < _AGREEMENT * best).all():
            break
    # Noise only makes a timing too long, and no token costs more than a whole pass.
    best = np.minimum.accumulate(best[::-1])[::-1]
    costs = np.minimum(best / best[0], list(passes))
    return replace(
        assumed_costs(model),
        tokens=tuple(passes),
        costs=tuple(costs.tolist()),
        seconds=float(best[0]),
    )


class _Filler(Proposer):
    """Fills each block to its limit, with children of the root."""

    def draft(self, rows: Sequence[Row]) -> list[Block]:
        blocks = [row.empty_block() for row in rows]
        for row, block in zip(rows, blocks, strict=True):
            for token in range(row.limit):  # equal tokens would wake the same few neurons
                block.add(token, 0, 1.0)
        return blocks


def _rows(cache: KVCache, count: int, size: int) -> list[Row]:
    """Requests that have just started in the cache's first slots, for blocks of this size."""
    cache.open(range(count), [_SOURCE_LENGTH] * count)
    rules, settings = LogitRules(0, (), FIRST_CAPACITY), Settings(Strict())
    requests = [Request([0] * _SOURCE_LENGTH, rules, settings) for _ in range(count)]
    return [Row(r, slot, r.tokens, [], limit=size - 1) for slot, r in enumerate(requests)]


def _native_passes(model: EncoderDecoder) -> dict[int, Callable[[int], object]]:
    """A function that runs a pass, for each number of tokens."""
    step = NativeStep(Members(model, ()), model.unpadded)
    rows = {size: _rows(step.cache, 1, size) for size in _TIMED_TOKENS}
    step.cache.make_room([0])
    step.cache.sources[0].zero_()

    def run(size: int, _: int) -> None:
        step.verify(rows[size], _Filler().draft(rows[size]))

    return {size: partial(run, size) for size in rows}


def _recorded_passes(model: EncoderDecoder, graphs: Graphs) -> dict[int, Callable[[int], object]]:
    """Like `_native_passes`, for passes that run as graphs."""
    members = Members(model, [Description("filler", lambda _: lambda _: _Filler())])

    def runner(count: int, size: int) -> Callable[[int], object]:
        step = TorchStep(members, graphs)
        plan = Plan(_rows(step.cache, count, size))
        recordings = -1
        while recordings != graphs.recordings:  # until its kernels are checked, and it is recorded
            recordings = graphs.recordings
            step.run(plan)
        return lambda _: step.run(plan)

    return {count * size: runner(count, size) for count, size in _TIMED_GPU_PASSES}
