"""Time ways of decoding that take turns on the same batches."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from specdec.decoding.loop import Loop
from specdec.decoding.rows import Row
from specdec.engine.models import Models
from specdec.engine.prepare import Prepared
from specdec.errors import out_of_memory_advice
from specdec.options import Options

# Inputs by their numbers, which their random draws go by.
Batch = dict[int, Prepared]


@dataclass(frozen=True)
class Candidate:
    models: Models
    options: Options

    @property
    def flags(self) -> list[str]:
        """Those that tuning chooses."""
        options, flags = self.options, ["--drafter", self.models.choice.name]
        if options.block_size:
            flags += ["--block-size", str(options.block_size)]
        if options.beta > 1:
            flags += ["--beta", str(options.beta), "--tau", f"{options.tau:g}"]
        return [*flags, "--batch-size", str(options.batch_size)]


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    tokens_per_pass: float
    # Over plain decoding, for outputs as long as its own.
    speed_up: float


@dataclass
class _Clocked:
    loop: Loop
    seconds: float = 0.0
    tokens: int = 0
    passes: int = 0

    def run(self, batch: Batch) -> None:
        began = time.perf_counter()
        rows = decode(self.loop, batch)
        self.seconds += time.perf_counter() - began
        self.tokens += sum(len(row.log_probs) for row in rows)
        self.passes += sum(row.passes for row in rows)

    def seconds_for(self, tokens: int) -> float:
        """Under sampling or relaxed acceptance, a shorter output must not pass for speed."""
        encoder = self.loop.encoder_seconds
        return encoder + (self.seconds - encoder) * tokens / self.tokens


def decode(loop: Loop, batch: Batch) -> list[Row]:
    """The rows, in the batch's order."""
    sources, rules = [t.source for t in batch.values()], [t.rules for t in batch.values()]
    with out_of_memory_advice("lower --batch-size or --max-source-tokens"):
        return sorted(loop.run(sources, rules, list(batch)), key=lambda row: row.index)


def run_trials(
    plain: Candidate,
    candidates: Sequence[Candidate],
    batches: Sequence[Batch],
    on_batch: Callable[[], object],
) -> list[Trial]:
    clocks = [_Clocked(each.models.loop(each.options)) for each in (plain, *candidates)]
    baseline, *others = clocks
    for turn, batch in enumerate(batches):
        # A machine's speed drifts, so they take turns, and turns at going first.
        first = turn % len(clocks)
        for clock in clocks[first:] + clocks[:first]:
            clock.run(batch)
        on_batch()
    return [
        Trial(each, c.tokens / c.passes, baseline.seconds / c.seconds_for(baseline.tokens))
        for each, c in zip(candidates, others, strict=True)
    ]
