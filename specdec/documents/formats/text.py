"""Plain text: a paragraph on one line, or hard-wrapped. Other formats use it for their values."""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby, pairwise

from specdec.documents.formats.source import Line, Pieces, lines_of, paired, text_and_tags
from specdec.documents.segments import Markup, Part, Piece, is_kind, written

# Indentation and an e-mail's quote marks, then a bullet or a number.
_PREFIX = re.compile(
    "(?P<indent>[ \t>]*)(?P<marker>(?:[-*+\u2022]|#{1,6}|\\d{1,3}[.)]|[a-z]\\))[ \t]+)?"
)
_CELL = re.compile(r"[^\s](?:[^\t\f\v]*\S)?")
_SENTENCE_END = re.compile(
    "(?<!\\b[A-Z])(?<!\\b(?:Mr|Ms|Dr|St))(?<!\\bMrs)[.!?:\u2026][\"')\\]\u2019\u201d\u00bb]*\\Z"
)
# The widths that text is wrapped to.
_WIDTHS = range(30, 133)
# A line is full if the next word would take it past this share of the width.
_FULL = 0.8


def parse(text: str, escape: Callable[[str], str] = str) -> list[Piece]:
    pieces = Pieces(text)
    for has_text, block in groupby(lines_of(text), key=lambda line: bool(_body(line))):
        for lines, width in _paragraphs(list(block)) if has_text else ():
            first = lines[0]
            start = first.start + len(_prefix(first)[0])
            if len(lines) == 1:
                for cell in _CELL.finditer(text, start, first.stop):
                    pieces.add_segment(*cell.span(), _parts(cell[0]), partial(_written, escape))
                continue
            bodies = [text[start : first.stop].rstrip(), *map(_body, lines[1:])]
            joined = re.sub(r"(?<=\w-)\n(?=\w)", "", "\n".join(bodies)).replace("\n", " ")
            end = lines[-1].start + len(lines[-1].text.rstrip())
            pieces.add_segment(start, end, _parts(joined), partial(_wrapped, escape, lines, width))
    return pieces.finish()


def _prefix(line: Line) -> re.Match[str]:
    return _PREFIX.match(line.text)  # type: ignore[return-value]


def _body(line: Line) -> str:
    return line.text[_prefix(line).end("indent") :].strip()


def _paragraphs(block: list[Line]) -> Iterator[tuple[list[Line], int]]:
    """The lines of each, and the width that they are wrapped to."""
    # A line that is one long word, such as a URL, says nothing of the width.
    width = max((len(line.text.rstrip()) for line in block if " " in _body(line)), default=0)
    is_wrapped = width in _WIDTHS and _shows_wrapping(block, width)
    lines = block[:1]
    for line in block[1:]:
        if not (is_wrapped and _goes_on(lines, line, width)):
            yield lines, width
            lines = []
        lines.append(line)
    yield lines, width


def _shows_wrapping(block: list[Line], width: int) -> bool:
    """Whether many lines are full and end in mid-sentence, unlike labels or whole sentences."""
    is_prose = bool(_SENTENCE_END.search(_body(block[-1])))
    wrapped = sum(
        _needs(line, following) > _FULL * width
        and not _SENTENCE_END.search(_body(line))
        and (is_prose or _body(following)[0].islower())
        for line, following in pairwise(block)
    )
    return 4 * wrapped >= len(block)


def _needs(line: Line, following: Line) -> int:
    """The width that the line would have with the next word on it."""
    return len(line.text.rstrip()) + 1 + len(_body(following).split()[0])


def _goes_on(lines: list[Line], line: Line, width: int) -> bool:
    last, first, own = lines[-1], _prefix(lines[0]), _prefix(line)
    if any("\t" in _body(each) or not re.search(r"\w", each.text) for each in (last, line)):
        return False
    has_ended = _SENTENCE_END.search(_body(last))
    if own["marker"] and (has_ended or first["marker"]):
        return False
    if len(lines) > 1:
        is_aligned = own["indent"] == _prefix(last)["indent"]
    else:
        is_quoted_alike = own["indent"].count(">") == first["indent"].count(">")
        is_aligned = is_quoted_alike and (not has_ended or len(own["indent"]) <= len(first[0]))
    return is_aligned and _needs(last, line) > (width if has_ended else _FULL * width)


def _parts(text: str) -> list[Part]:
    return paired(text_and_tags(text), lone="word")


def _written(escape: Callable[[str], str], parts: Sequence[Part]) -> str:
    """Text that has tags is going to be read as HTML, so the model may add none."""
    if any(is_kind(part, "open", "close", "break") for part in parts):
        return written(parts, lambda text: escape(re.sub("<(?=[A-Za-z/!?])", "&lt;", text)))
    return written(parts, escape)


def _wrapped(
    escape: Callable[[str], str], lines: list[Line], width: int, parts: Sequence[Part]
) -> str:
    # No document holds a NUL, so it can stand for a space at which a line must not end.
    unbroken = [
        replace(part, source=part.source.replace(" ", "\0")) if isinstance(part, Markup) else part
        for part in parts
    ]
    first = _prefix(lines[0])[0]
    wrapped = textwrap.wrap(
        _written(escape, unbroken),
        width,
        initial_indent=first,
        subsequent_indent=_prefix(lines[1])["indent"],
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines[0].end.join(wrapped)[len(first) :].replace("\0", " ")
