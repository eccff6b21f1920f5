"""Plain text: a paragraph on one line, or hard-wrapped. Other formats use it for their values."""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

from specdec.documents.formats import Format, icu
from specdec.documents.formats.source import Line, Pieces, lines_of, paired, text_and_tags
from specdec.documents.segments import Markup, Part, Piece, written

# Indentation and an e-mail's quote marks, then a bullet or a number.
_PREFIX = re.compile(
    "(?P<indent>[ \t>]*)(?P<marker>(?:[-*+\u2022]|#{1,6}|\\d{1,3}[.)]|[a-z]\\))[ \t]+)?"
)
# What parts the columns of a line, or the blocks of HTML that is stored as text.
_GAP = re.compile(
    r"([\t\f\v]|(?<![.!?]) {3,}|</?(?:p|div|h[1-6]|[ou]l|li|t[dhr]|table|tbody)(?: [^<>]{0,999})?>)"
)
_OPTION = re.compile(r"--?[A-Za-z]")
_SMALL_WORD = re.compile(r"(?:,| [a-z]{1,3}| (?:Mrs?|Ms|Dr)\.)\Z")
_SENTENCE_END = re.compile(
    "(?<!\\b[A-Z])(?<!\\b(?:Mr|Ms|Dr|St))(?<!\\bMrs)[.!?:\u2026][\"')\\]\u2019\u201d\u00bb]*\\Z"
)
# The widths that text is wrapped to.
_WIDTHS = range(30, 133)
# A line is full if the next word would take it past this share of the width.
_FULL = 0.8


def parse(
    text: str,
    escape: Callable[[str], str] = str,
    first_line: int = 1,
    language: str | None = None,
    read: Callable[[str], list[Part]] | None = None,
) -> list[Piece]:
    """`language` is the target's, for ICU's plurals. `read` finds the markup of a dialect."""
    pieces, read = Pieces(text, first_line), read or _parts
    if "</" in text:
        escape = partial(_without_tags, escape)
    write = partial(written, escape=escape)
    for block in _blocks(text):
        for lines, width in _paragraphs(block):
            first = lines[0]
            start = first.start + len(_prefix(first)[0])
            if icu.CHOICE.search(first.text):
                start = first.start + len(_prefix(first)["indent"])
                message = icu.parse(
                    text[start : first.stop], pieces.line_at(start), language, escape
                )
                pieces.replace(start, first.stop, message)
                continue
            if len(lines) == 1:
                for index, cell in enumerate(_GAP.split(text[start : first.stop])):
                    if not index % 2:
                        pieces.add_segment(start, start + len(cell), read(cell), write)
                    start += len(cell)
                continue
            bodies = [text[start : first.stop].rstrip(), *map(_body, lines[1:])]
            joined = re.sub(r"(?<=\w-)\n(?=\w)", "", "\n".join(bodies)).replace("\n", " ")
            end = lines[-1].start + len(lines[-1].text.rstrip())
            pieces.add_segment(start, end, read(joined), partial(_wrapped, escape, lines, width))
    return pieces.finish()


def _prefix(line: Line) -> re.Match[str]:
    return _PREFIX.match(line.text)  # type: ignore[return-value]


def _body(line: Line) -> str:
    return line.text[_prefix(line).end("indent") :].strip()


def _blocks(text: str) -> Iterator[list[Line]]:
    """Runs of lines with text. A long one is cut where no paragraph goes on, to bound memory."""
    block: list[Line] = []
    for line in icu.joined(lines_of(text), text):
        body = _body(line)
        if icu.CHOICE.search(line.text):  # a message stands alone
            yield from filter(None, [block, [line]])
            block = []
            continue
        if block and (not body or (len(block) > 100 and _needs(block[-1], line) < _WIDTHS[0] / 2)):
            yield block
            block = []
        block += [line] if body else []
    yield from [block] if block else []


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
    """Whether some full lines end in mid-sentence, unlike labels or whole sentences."""
    wrapped = sum(
        _needs(line, following) > _FULL * width
        and not _SENTENCE_END.search(_body(line))
        and bool(_body(following)[0].islower() or _SMALL_WORD.search(_body(line)))
        for line, following in pairwise(block)
    )
    return 10 * wrapped >= len(block)


def _needs(line: Line, following: Line) -> int:
    """The width that the line would have with the next word on it."""
    return len(line.text.rstrip()) + 1 + len(_body(following).split()[0])


def _goes_on(lines: list[Line], line: Line, width: int) -> bool:
    last, first, own = lines[-1], _prefix(lines[0]), _prefix(line)
    if any(_GAP.search(_body(each)) or not re.search(r"\w", each.text) for each in (last, line)):
        return False
    if _OPTION.match(_body(lines[0])) and _OPTION.match(_body(line)):  # a command's help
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


def _without_tags(escape: Callable[[str], str], text: str) -> str:
    """Text that has tags is going to be read as HTML, so the model may add none."""
    return escape(re.sub("<(?=[A-Za-z/!?])", "&lt;", text))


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
        written(unbroken, escape),
        width,
        initial_indent=first,
        subsequent_indent=_prefix(lines[1])["indent"],
        break_long_words=False,
        break_on_hyphens=False,
    )
    return lines[0].end.join(wrapped)[len(first) :].replace("\0", " ")


FORMAT = Format(lambda text, context: parse(text, language=context.target_lang))
