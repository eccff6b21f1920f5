"""The harness that measures speed. An experiment is a list of systems and inputs, run in turns.

Nothing here imports torch, so that a peer's process holds only what the peer needs.
"""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any, TypeVar

from specdec.decoding.logit_rules import LogitRules
from specdec.evaluation.markdown import Row, number, ratio
from specdec.options import BeamSettings, Options, TextFiles
from specdec.timing import in_turns

Key = TypeVar("Key")

# A smaller speed-up could be timing noise.
MIN_SPEED_UP = 1.05


@dataclass(frozen=True)
class Setup:
    """What a system needs to do the same work as the others, in a process of its own."""

    model: str
    device: str
    dtype: str
    threads: int
    options: Options
    rules: LogitRules
    text_files: TextFiles = field(default_factory=TextFiles)
    beams: BeamSettings | None = None
    # For a hub model, so that every system loads the same files.
    commit: str | None = None


@dataclass
class Measurement:
    """What a system made and what that cost, in one turn or in several."""

    # One for each input. Token ids leave out the start token, and include the EOS.
    outputs: list[Any] = field(default_factory=list)
    tokens: int = 0
    # A system may time its turn by itself, to leave out what is no part of the work.
    turn_seconds: list[float] = field(default_factory=list)
    # In bytes, by device type.
    peak_memory: dict[str, int] = field(default_factory=dict)

    # Only specdec reports the rest. In `batch_passes`, a pass over a whole batch counts once.
    passes: int = 0
    batch_passes: int = 0
    # For each output, the tokens that each pass added.
    accepted_lengths: list[list[int]] = field(default_factory=list)
    # The seconds of "encode", "draft" and "verify", as in `Generator.take_times`.
    parts: dict[str, float] = field(default_factory=dict)

    @classmethod
    def of(cls, outputs: list[Any], **facts: Any) -> "Measurement":
        """From outputs that are sequences of tokens."""
        return cls(outputs, sum(map(len, outputs)), **facts)

    def add(self, turn: "Measurement") -> None:
        self.outputs += turn.outputs
        self.tokens += turn.tokens
        self.turn_seconds += turn.turn_seconds
        self.passes += turn.passes
        self.batch_passes += turn.batch_passes
        self.accepted_lengths += turn.accepted_lengths
        for part, seconds in turn.parts.items():
            self.parts[part] = self.parts.get(part, 0) + seconds
        for device, size in turn.peak_memory.items():
            self.peak_memory[device] = max(self.peak_memory.get(device, 0), size)

    @property
    def seconds(self) -> float:
        return sum(self.turn_seconds)

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds

    @property
    def tokens_per_pass(self) -> float | None:
        return self.tokens / self.passes if self.passes else None

    @property
    def acceptance_by_position(self) -> list[float]:
        """How often a draft's first, second, ... token was accepted, once those before it were.

        A token that was not drafted counts as rejected. An output's last pass is left out, as EOS
        cuts it short.
        """
        lengths = Counter(length for own in self.accepted_lengths for length in own[:-1])
        reached = list(accumulate(lengths[n] for n in range(max(lengths, default=0), 0, -1)))[::-1]
        return [accepted / judged for judged, accepted in pairwise(reached)]

    def speed_up(self, baseline: "Measurement") -> float:
        """Compares the time for a token, so that a shorter output does not count as speed.

        Where the outputs are equal, this is the ratio of the times.
        """
        return self.tokens_per_second / baseline.tokens_per_second


# A system is called with one turn's inputs.
System = Callable[[Any], Measurement]
Report = Mapping[str, Measurement]


def run_experiment(
    systems: Mapping[Key, System],
    turns: Sequence[Sequence[Any]],
    *,
    warm_up: int = 1,
    on_turn: Callable[[], object] = lambda: None,
    time_limit: float = math.inf,
) -> dict[Key, Measurement]:
    """Run every system on each turn's inputs, after an untimed run of the first `warm_up` inputs.

    No further turn starts once the systems together have taken `time_limit` seconds.
    """
    if warm_up:
        next(in_turns(systems, [turns[0][:warm_up]]))
    report = {key: Measurement() for key in systems}
    for timed in in_turns(systems, turns):
        for key, (measurement, seconds) in timed.items():
            measurement.turn_seconds = measurement.turn_seconds or [seconds]
            report[key].add(measurement)
        on_turn()
        if sum(each.seconds for each in report.values()) > time_limit:
            break
    return report


def in_groups(inputs: Sequence[Any], size: int) -> list[Any]:
    return [inputs[start : start + size] for start in range(0, len(inputs), size)]


def comparison(
    report: Report,
    baselines: Mapping[str, str] | None = None,
    columns: Callable[[str], Row] = lambda _: {},
) -> list[Row]:
    """A row for each system, with the `columns` that its name gives.

    `baselines` maps headings to the systems to compare with. By default there is one, the first
    system, and a column counts the outputs that equal its outputs.
    """
    first = next(iter(report))

    def row(name: str, own: Measurement) -> Row:
        cells = {"System": name} | columns(name)
        if baselines is None:
            equal = sum(a == b for a, b in zip(own.outputs, report[first].outputs, strict=True))
            cells["= first"] = f"{equal}/{len(own.outputs)}"
        if any(each.passes for each in report.values()):
            cells["Tokens per pass"] = number(own.tokens_per_pass)
        cells["Seconds"] = number(own.seconds)
        over = (baselines or {"Speed-up": first}).items()
        return cells | {heading: ratio(own.speed_up(report[other])) for heading, other in over}

    return [row(name, own) for name, own in report.items()]
