"""SRT and WebVTT. A segment is the lines that a sentence runs over, in one cue or several."""

import html
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import groupby

from specdec.documents.formats import Format
from specdec.documents.formats.bom import encode_with_bom
from specdec.documents.formats.source import TAG, Line, Pieces, Tag, lines_of, paired, text_and_tags
from specdec.documents.segments import Markup, Part, Piece, written
from specdec.errors import SpecDecError

_TIME = r"(?:(\d{1,4}):)?(\d{1,2}):(\d{1,2})(?:[,.](\d{1,3}))?"
_TIMING = re.compile(rf"\s*{_TIME}\s*-->\s*{_TIME}")
_BROKEN_TIMING = re.compile(r"\s*\d+:\d[\w:,.]*\s*(?:-*>|\u2192|\W{1,4}\d+:\d+[:,.]\d[\d,.]*\s*\Z)")
# A style such as {\an8}, or the time at which the next word is spoken.
_POINT = re.compile(r"(\{\\[^{}]{0,200}\}|<\d[\d:.]{4,15}>)")
_ORNAMENT = f"{_POINT.pattern}|[\\s\u266a\u266b]"
_DASH = "[-\u2010\u2013\u2014](?!\\d)|>>|&gt;&gt;"
_VOICE = "<v[ .][^<>]*>"
_SENTENCE_END = re.compile("[.!?:\u2026\u3002\uff01\uff1f)\\]][\"'\u2019\u201d\u00bb]*\\Z")
# After a longer pause, in seconds, a capital letter starts a new sentence.
_LONGEST_PAUSE = 1.5
# SRT has no escapes, so what players would take for markup gets a character that looks like it.
_SRT_MARKUP = re.compile(r"<(?![\s=]*\d)|\{(?=\\|\w:)|\\(?=[Nnh])|(?<=--)>")
_FULLWIDTH = 0xFEE0


@dataclass
class _Said:
    """A line of a cue, without the dash, notes and tags that are around all of it."""

    line: Line
    start: int
    end: int
    text: str
    opens_a_turn: bool
    # Seconds since the cue before, on a cue's first line.
    pause: float | None


def parse_srt(text: str) -> list[Piece]:
    def escape(text: str) -> str:
        return _SRT_MARKUP.sub(lambda found: chr(ord(found[0]) + _FULLWIDTH), text)

    return _parse(text, _blocks(text), escape, str)


def parse_vtt(text: str) -> list[Piece]:
    if not re.match(r"WEBVTT(\s|\Z)", text):
        raise SpecDecError("a WebVTT file starts with WEBVTT, and this does not")
    other = re.compile(r"(WEBVTT|NOTE|STYLE|REGION)(\s|\Z)")
    blocks = [
        block
        for block in _blocks(text)
        if not other.match(block[0].text) or any(_TIMING.match(line.text) for line in block)
    ]
    return _parse(text, blocks, partial(html.escape, quote=False), html.unescape)


def _blocks(text: str) -> list[list[Line]]:
    runs = groupby(lines_of(text), key=lambda line: bool(line.text.strip()))
    return [list(lines) for has_text, lines in runs if has_text]


def _parse(
    text: str,
    blocks: list[list[Line]],
    escape: Callable[[str], str],
    unescape: Callable[[str], str],
) -> list[Piece]:
    pieces = Pieces(text)
    runs: list[list[_Said]] = []
    for said in _lines_said(blocks):
        if not (runs and _goes_on(runs[-1][-1], said)):
            runs.append([])
        runs[-1].append(said)
    for run in runs:
        items: list[Part | Tag] = []
        for before, said in zip([None, *run], run, strict=False):
            if before:
                between = text[before.end : said.start]
                items.append(Markup("break" if between.strip() else "wrap", between))
            for index, piece in enumerate(_POINT.split(said.text)):
                items += [Markup("point", piece)] if index % 2 else text_and_tags(piece, unescape)
        parts = paired(items, escape)
        pieces.add_segment(run[0].start, run[-1].end, parts, partial(written, escape=escape))
    return pieces.finish()


def _lines_said(blocks: list[list[Line]]) -> Iterator[_Said]:
    ended, pause = 0.0, None
    is_in_cue = False
    for block in blocks:
        timings = [_TIMING.match(line.text) for line in block]
        # In WebVTT, a line of one space is a part of its cue. In SRT, a stray blank line is too.
        is_in_cue &= not any(timings[:2])
        for index, (line, timing) in enumerate(zip(block, timings, strict=True)):
            is_name = any(timings[index + 1 : index + 2]) and (
                not index or line.text.strip().isdecimal()
            )
            if timing:
                pause, ended = _seconds(timing.groups()[:4]) - ended, _seconds(timing.groups()[4:])
                is_in_cue = True
            elif not is_name and (not is_in_cue or _BROKEN_TIMING.match(line.text)):
                raise SpecDecError(f"line {line.number} is not in a cue that has a valid timing")
            elif not is_name and (said := _said(line, pause)).text:
                yield said
                pause = None


def _seconds(time: tuple[str | None, ...]) -> float:
    hours, minutes, seconds, fraction = (each or "0" for each in time)
    return 3600 * int(hours) + 60 * int(minutes) + float(f"{seconds}.{fraction}")


def _said(line: Line, pause: float | None) -> _Said:
    for outer in (f"{_ORNAMENT}|{TAG.pattern}", f"{_ORNAMENT}|{_VOICE}"):
        start = re.match(f"(?:{outer}|{_DASH})*", line.text).end()  # type: ignore[union-attr]
        end = len(line.text)
        for found in reversed(list(re.compile(outer).finditer(line.text, start))):
            end = found.start() if found.end() == end else end
        if not TAG.search(line.text, start, end):  # else the outer tags may have partners inside
            break
    opens_a_turn = re.search(f"{_DASH}|{_VOICE}", _POINT.sub("", line.text[:start]))
    text = line.text[start:end]
    return _Said(line, line.start + start, line.start + end, text, bool(opens_a_turn), pause)


def _goes_on(before: _Said, said: _Said) -> bool:
    if said.opens_a_turn:
        return False
    last, own = (TAG.sub("", each.text) for each in (before, said))
    if own.lstrip(".\u2026 ")[:1].islower():
        return not re.search(r"(?<!\.)[.!?]\Z", last) or said.pause is None
    if last.isupper() != own.isupper():  # a sign, a title or a speaker's name
        return False
    return not _SENTENCE_END.search(last) and (said.pause or 0) <= _LONGEST_PAUSE


SRT = Format(lambda text, _: parse_srt(text), encode=encode_with_bom)
# Browsers read WebVTT only as UTF-8.
VTT = Format(lambda text, _: parse_vtt(text), encode=lambda _, output, __: output.encode())
