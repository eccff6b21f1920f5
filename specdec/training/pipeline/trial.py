"""Time a new drafter beside plain greedy decoding, on held-out lines."""

import time
from dataclasses import dataclass
from typing import Any

from specdec.decoding.acceptance import Strict
from specdec.decoding.drafting import Drafter
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.loop import Loop
from specdec.drafters.none import NoDrafter
from specdec.loaders.fairseq.data_bin import TokenFile
from specdec.model.transformer import EncoderDecoder


@dataclass(frozen=True)
class Trial:
    lines: int
    tokens_per_pass: float
    speed_up: float

    def __str__(self) -> str:
        return (
            f"{self.tokens_per_pass:.2f} tokens per pass and {self.speed_up:.2f}x the speed of "
            f"--drafter none, on {self.lines} held-out lines (strict acceptance, batch size 1)"
        )


def try_drafter(
    verifier: EncoderDecoder,
    drafter: Drafter[Any],
    sources: TokenFile,
    rules: LogitRules,
    seconds: float,
    most_threads: int | None = None,
) -> Trial:
    """On as many lines as there is time for, and at least one."""
    drafted, plain = (
        Loop(verifier, each, Strict(), batch_size=1, most_threads=most_threads)
        for each in (drafter, NoDrafter())
    )
    for loop in (drafted, plain):  # warm-up
        list(loop.run([sources[0]], [rules]))
    tokens = passes = 0
    drafted_seconds = plain_seconds = 0.0
    for index in range(len(sources)):
        began = time.perf_counter()
        [row] = drafted.run([sources[index]], [rules])
        between = time.perf_counter()
        list(plain.run([sources[index]], [rules]))
        drafted_seconds += between - began
        plain_seconds += time.perf_counter() - between
        tokens, passes = tokens + len(row.tokens[1:]), passes + row.passes
        if drafted_seconds + plain_seconds > seconds:
            break
    return Trial(index + 1, tokens / passes, plain_seconds / drafted_seconds)
