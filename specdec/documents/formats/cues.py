"""Read the cues of an SRT or WebVTT file."""

import re
from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from specdec.documents.formats.source import Line, lines_of
from specdec.errors import SpecDecError

_TIME = r"(?:(\d{1,4}):)?(\d{1,2}):(\d{1,2})(?:[,.](\d{1,3}))?"
_TIMING = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}")
_BROKEN_TIMING = re.compile(r"\s*\d+:\d[\w:,.]*\s*(?:-*>|\u2192|\W{1,4}\d+:\d+[:,.]\d[\d,.]*\s*\Z)")
_NO_CUE = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s|\Z)")


class Cue(NamedTuple):
    # The line with its times and settings.
    timing: str
    # In seconds.
    start: float
    end: float
    lines: list[Line]


def cues_of(text: str, is_vtt: bool) -> Iterator[Cue]:
    """Raises SpecDecError for text that is in no cue."""
    if is_vtt and not re.match(r"WEBVTT(\s|\Z)", text):
        raise SpecDecError("a WebVTT file starts with WEBVTT, and this does not")
    cue = None
    for has_text, run in groupby(lines_of(text), key=lambda line: bool(line.text.strip())):
        block = list(run)
        timings = [_TIMING.match(line.text) for line in block]
        if not has_text or (is_vtt and _NO_CUE.match(block[0].text) and not any(timings)):
            continue
        # In WebVTT, a line of one space is a part of its cue. In SRT, a stray blank line is too.
        for index, (line, timing) in enumerate(zip(block, timings, strict=True)):
            if timing:
                yield from [cue] if cue else []
                times = timing.groups()
                cue = Cue(line.text, _seconds(times[:4]), _seconds(times[4:]), [])
            elif any(timings[index + 1 : index + 2]) and (
                not index or line.text.strip().isdecimal()
            ):
                continue  # the cue's number or name
            elif not cue or _BROKEN_TIMING.match(line.text):
                raise SpecDecError(f"line {line.number} is not in a cue that has a valid timing")
            else:
                cue.lines.append(line)
    yield from [cue] if cue else []


def _seconds(time: tuple[str | None, ...]) -> float:
    hours, minutes, seconds, fraction = (each or "0" for each in time)
    return 3600 * int(hours) + 60 * int(minutes) + float(f"{seconds}.{fraction}")
