"""Read the outputs back from what `fairseq-generate` or `fairseq-interactive` printed."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count, islice

from specdec.errors import SpecDecError
from specdec.io.reading import bare_line

# Source, target, hypothesis, detokenized hypothesis, token scores, steps.
# Editors strip trailing tabs, so the tab before an empty field is optional.
_ENTRY = re.compile(r"([STHDPI])-([0-9]{1,18})(?:\t(.*))?", re.DOTALL)
_SCORED_TEXT = re.compile(r"-?(?:[0-9][0-9.e+-]*|inf|nan)(?:\t(.*)| *)", re.DOTALL)
_IDS_SHOWN = 5


@dataclass(frozen=True)
class LoggedOutput:
    text: str
    reference: str | None = None
    # The number of scores in the P- line, which includes EOS.
    tokens: int | None = None
    # From the I- line that --print-step adds.
    passes: int | None = None
    source: str | None = None


def is_log(lines: Iterable[str]) -> bool:
    """Whether any line is a whole hypothesis entry: logging of any length can come before it."""
    entries = filter(None, map(_ENTRY.fullmatch, lines))
    return any(entry[1] in "HD" and _SCORED_TEXT.fullmatch(entry[3] or "") for entry in entries)


def read_log(lines: Iterable[str]) -> list[LoggedOutput]:
    """The best output for each id, in id order. Lines of other kinds are passed over."""
    examples: dict[int, dict[str, str]] = defaultdict(dict)
    for number, line in enumerate(lines, 1):
        if not (entry := _ENTRY.fullmatch(bare_line(line))):
            continue
        kind, example_id = entry[1], int(entry[2])
        label = f"line {number} of the log ({kind}-{example_id})"
        # An n-best list repeats the other kinds, but only a second run repeats these.
        if kind in "ST" and kind in examples[example_id]:
            raise SpecDecError(f"{label} repeats an id: it holds two runs, or one shard twice")
        examples[example_id].setdefault(kind, _value(kind, entry[3] or "", label))
    _check_complete(examples)
    return [_output(examples[example_id]) for example_id in range(len(examples))]


def _value(kind: str, rest: str, label: str) -> str:
    if kind in "HD":
        if not (scored := _SCORED_TEXT.fullmatch(rest)):
            raise SpecDecError(f"{label} must have a score, a tab and the text")
        return scored[1] or ""
    if kind == "I" and not re.fullmatch("[0-9]{1,18}", rest.strip()):
        raise SpecDecError(f"{label} must have a whole number of steps")
    return rest


def _check_complete(examples: dict[int, dict[str, str]]) -> None:
    # H- lines are tokenized, so they cannot stand in for some of the D- lines.
    kind = "D" if any("D" in fields for fields in examples.values()) else "H"
    present = {example_id for example_id, fields in examples.items() if kind in fields}
    if not present:
        raise SpecDecError("the log has no H- or D- lines: did the run fail, or have --quiet?")
    total = max(examples) + 1
    if missing := total - len(present):
        absent = (str(example_id) for example_id in count() if example_id not in present)
        shown = ", ".join(islice(absent, min(missing, _IDS_SHOWN)))
        raise SpecDecError(
            f"the log has no {kind}- line for {missing} of the ids from 0 to {total - 1} "
            f"({shown}{', ...' if missing > _IDS_SHOWN else ''}): "
            "a shard is missing, the run was cut short, or it skipped long inputs"
        )


def _output(fields: dict[str, str]) -> LoggedOutput:
    return LoggedOutput(
        text=fields["D" if "D" in fields else "H"],
        reference=fields.get("T"),
        tokens=len(fields["P"].split()) if "P" in fields else None,
        passes=int(fields["I"]) if "I" in fields else None,
        source=fields.get("S"),
    )
