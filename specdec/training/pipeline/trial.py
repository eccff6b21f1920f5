"""Try a new drafter on held-out lines, and say what would help if it does not pay."""

from dataclasses import dataclass, replace

from specdec.api import Generator
from specdec.evaluation.harness import MIN_SPEED_UP, in_groups, run_experiment
from specdec.evaluation.harness.ours import Ours
from specdec.loaders.fairseq.data_bin import TokenFile
from specdec.options import Options

# Tokens per pass on this many lines is right to about 2%.
COUNTED_LINES = 100
_TIMED_LINES = 30
# On fewer lines, the figures are mostly chance.
ENOUGH_LINES = 20
_BLOCK_SIZE, _LINES_AT_ONCE = 11, 10
# Counting and timing each start no more lines after this long, so a kill loses little.
_MOST_SECONDS = 40
# What counting a line and timing a line cost, over distilling a line.
_COUNTING_COST, _TIMING_COST = 2.5, 9
# About what hours of training reach, and what counts as guessing well.
_BEST_TOKENS_PER_PASS, _GOOD_TOKENS_PER_PASS = 4.3, 2.5


@dataclass(frozen=True)
class Trial:
    """How a new drafter compares with plain greedy decoding, on held-out lines."""

    lines: int
    tokens_per_pass: float
    timed_lines: int
    speed_up: float
    dtype: str

    def __str__(self) -> str:
        lines = f"{self.lines} held-out line{'s' * (self.lines > 1)}"
        return (
            f"{self.tokens_per_pass:.2f} tokens per pass and {self.speed_up:.2f}x the speed of "
            f"--drafter none, on {lines} (counted at block size {_BLOCK_SIZE}; "
            f"{self.timed_lines} timed in {self.dtype}, at batch size 1)"
        )


def trial_seconds(lines: int, seconds_a_line: float) -> float:
    """About how long `try_drafter` takes, from how fast a process distills."""
    costs = _COUNTING_COST * min(lines, COUNTED_LINES), _TIMING_COST * min(lines, _TIMED_LINES)
    return sum(min(cost * seconds_a_line, _MOST_SECONDS) for cost in costs)


def try_drafter(drafted: Generator, plain: Generator, file: TokenFile, options: Options) -> Trial:
    # A blank line is stored as a bare EOS.
    every = range(len(file))
    lines = [line for line in every if len(file[line]) > 1] or every
    sources = [file[line] for line in lines[:: max(len(lines) // COUNTED_LINES, 1)]]
    counter = {"fixed": Ours(drafted, replace(options, block_size=_BLOCK_SIZE))}
    turns = in_groups(sources[:COUNTED_LINES], _LINES_AT_ONCE)
    [counted] = run_experiment(counter, turns, warm_up=0, time_limit=_MOST_SECONDS).values()

    systems = {generator: Ours(generator, options) for generator in (drafted, plain)}
    turns = in_groups(sources[:_TIMED_LINES], 1)
    new, baseline = run_experiment(systems, turns, time_limit=_MOST_SECONDS).values()
    return Trial(
        len(counted.outputs),
        counted.tokens / counted.passes,
        len(new.outputs),
        new.speed_up(baseline),
        plain.backend.precision_name,
    )


def advice(trial: Trial, trained_lines: int, spare_lines: int | None) -> list[str]:
    """Sentences for the user.

    `spare_lines` is how much of the text there was no time for, or None for distilled data.
    """
    rough = [f"Figures from under {ENOUGH_LINES} lines are rough."]
    rough *= trial.timed_lines < ENOUGH_LINES
    if trial.speed_up >= MIN_SPEED_UP:
        return rough
    verdict = "This drafter does not pay on this machine."
    at_best = trial.speed_up * max(_BEST_TOKENS_PER_PASS / trial.tokens_per_pass, 1)
    if trial.tokens_per_pass >= _GOOD_TOKENS_PER_PASS and at_best < MIN_SPEED_UP:
        cause = (
            "It guesses well, but a draft costs as much as the passes that it saves, as with a "
            "small verifier. More training will help little."
        )
        return [*rough, verdict, cause]
    cause = f"It learned from {trained_lines:,} lines, and a new drafter needs 10,000 or more."
    if spare_lines is None:
        remedies = ["Distill more text, or give more --minutes."]
    elif spare_lines:
        remedies = [
            f"Give more --minutes: there was no time for {spare_lines:,} lines of the text."
        ]
    else:
        remedies = ["Give more text: it used all that there was."]
    return [*rough, verdict, *[cause] * (trained_lines < 10_000), *remedies]
