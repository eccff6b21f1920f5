"""Try a new drafter on held-out lines, and say what would help if it does not pay."""

from collections.abc import Sequence
from dataclasses import dataclass

from specdec.api import Generator
from specdec.evaluation.harness import MIN_SPEED_UP, run_experiment
from specdec.evaluation.harness.ours import Ours
from specdec.loaders.fairseq.data_bin import TokenFile
from specdec.options import Options

# On fewer lines, the figures are mostly chance.
_ENOUGH_LINES = 20
# With this many tokens per pass, a drafter that does not pay is too slow, and not too often wrong.
_GOOD_TOKENS_PER_PASS = 2.5


@dataclass(frozen=True)
class Trial:
    """How a new drafter compares with plain greedy decoding, on held-out lines."""

    lines: int
    tokens_per_pass: float
    speed_up: float

    def __str__(self) -> str:
        lines = f"{self.lines} held-out line{'s' * (self.lines > 1)}"
        return (
            f"{self.tokens_per_pass:.2f} tokens per pass and {self.speed_up:.2f}x the speed of "
            f"--drafter none, on {lines} (strict acceptance, batch size 1)"
        )


def try_drafter(
    drafted: Generator, plain: Generator, sources: TokenFile, options: Options, seconds: float
) -> Trial:
    """Time both generators on as many lines as fit in `seconds`, and on at least one."""
    systems = {generator: Ours(generator, options) for generator in (drafted, plain)}
    turns = [[sources[line]] for line in range(len(sources))]
    new, baseline = run_experiment(systems, turns, time_limit=seconds).values()
    return Trial(len(new.outputs), new.tokens / new.passes, new.speed_up(baseline))


def advice(
    trial: Trial, trained_lines: int, spare_lines: int | None, starting_points: Sequence[str]
) -> list[str]:
    """Sentences for the user.

    `spare_lines` is how much of the text there was no time for, or None for distilled data.
    `starting_points` names the trained drafters that this run could have started from.
    """
    rough = [f"Figures from under {_ENOUGH_LINES} lines are rough."] * (trial.lines < _ENOUGH_LINES)
    if trial.speed_up >= MIN_SPEED_UP:
        return rough
    verdict = "This drafter does not pay on this machine."
    if trial.tokens_per_pass >= _GOOD_TOKENS_PER_PASS:
        cause = (
            "It guesses well, but a draft costs as much as the passes that it saves, as with a "
            "small verifier. More training will help little: decode without --drafter."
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
    remedies += [f"Or go on from a trained one: --start-from {name}." for name in starting_points]
    return [*rough, verdict, *[cause] * (trained_lines < 10_000), *remedies]
