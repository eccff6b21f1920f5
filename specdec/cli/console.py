"""What the commands show on stderr: one-line warnings and errors, progress bars and traces."""

from __future__ import annotations

import logging
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tqdm import tqdm

from specdec.checks import WARNINGS, in_order
from specdec.io.writing import on_one_line
from specdec.options import Options

if TYPE_CHECKING:
    from specdec.postprocess import Trace

_MOST_LINES = 5
# For each part of a traced pass: its opening mark, its closing mark and its ANSI colour.
_TRACE_STYLES = {
    "kept": ("", "", "32"),
    "rejected": ("[-", "-]", "9;31"),
    "own": ("{+", "+}", "1;34"),
}
# These characters are escaped, so that text cannot move the cursor or change the text's direction.
_CONTROL = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def _escaped(text: str) -> str:
    return _CONTROL.sub(lambda found: ascii(found[0])[1:-1], text)


class _OneLineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = _escaped(on_one_line(record.getMessage()))
        tqdm.write(f"specdec: {record.levelname.lower()}: {message}", file=sys.stderr)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("specdec"), _OneLineHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


class WarningTally:
    """Collects line numbers by warning code, so that each code gets a single message."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_lines: dict[str, list[tuple[str, int]]] = {}

    def add(self, line: int, warnings: Iterable[str], file: str = "") -> None:
        for code in warnings:
            self._counts[code] += 1
            places = {*self._first_lines.get(code, ()), (file, line)}
            self._first_lines[code] = sorted(places)[:_MOST_LINES]

    def show(self, **details: str) -> None:
        """`details` maps a code to text that is added to its message."""
        for code in in_order(set(self._counts)):
            lines, count = self._first_lines[code], self._counts[code]
            where = ", ".join(f"{file}:{line}" if file else str(line) for file, line in lines)
            where = where if lines[0][0] else f"line{'s' * (len(lines) > 1)} {where}"
            where += f" and more, {count:,} in all" * (len(lines) == _MOST_LINES < count)
            logging.getLogger("specdec").warning(
                "%s: %s%s [%s]", where, WARNINGS[code], details.get(code, ""), code
            )


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def progress_bar(total: int | None, unit: str, hidden: bool = False) -> tqdm:
    """A progress bar that is drawn only on a terminal."""
    return tqdm(total=total, unit=unit, disable=hidden or None, leave=False, smoothing=0)


def speed_figures(tokens: int, passes: int, seconds: float) -> Iterator[str]:
    yield f"{tokens} tokens"
    if passes:
        yield f"{tokens / passes:.2f} tokens per pass"
        yield f"{tokens / seconds:.1f} tokens per second"


def acceptance_notes(options: Options) -> Iterator[str]:
    if options.is_random:
        yield f"sampled with --seed {options.seed}"
    if options.lossy_rule:
        yield f"{options.lossy_rule} (lossy)"


def show_trace(label: str, trace: Trace) -> None:
    has_colour = sys.stderr.isatty() and not os.environ.get("NO_COLOR")
    has_colour &= os.environ.get("TERM") != "dumb"

    def marked(**parts: str) -> str:
        pieces = []
        for part, text in parts.items():
            opening, closing, colour = _TRACE_STYLES[part]
            piece = opening + _escaped(text) + closing
            if text:
                pieces.append(f"\x1b[{colour}m{piece}\x1b[0m" if has_colour else piece)
        return "".join(pieces)

    legend = marked(kept="accepted ", rejected="rejected", own="correction or bonus token")
    lines = [f"{label}: pass, tokens accepted/drafted, {legend}"]
    for number, each in enumerate(trace, start=1):
        counts = f"{each['kept_count']:2}/{each['drafted_count']:<2}"
        text = marked(kept=each["kept"], rejected=each["rejected"], own=each["own"])
        lines.append(f"{number:4}  {counts}  {text}".rstrip())
    tqdm.write("\n".join(lines), file=sys.stderr)
