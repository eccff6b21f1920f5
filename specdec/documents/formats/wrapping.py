"""Tell a hard-wrapped paragraph from lines that each stand alone, and wrap its translation.

Lines of about one length may be either, so lengths only say which lines can be a paragraph. They
are joined only if their words also show a sentence that runs over a line's end.
"""

import re
import textwrap
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import regex

from specdec.documents.cancel import check_cancelled
from specdec.documents.formats.source import Line
from specdec.documents.segments import Markup, Part, written

# Indentation and an e-mail's quote marks, then a bullet or a number.
_PREFIX = re.compile(
    r"([ \t>]*)((?:[-*+\u2022]|#{1,6}|(?:\d{1,3}\.){1,4}|\(?(?:\d{1,3}|[a-z]|[ivx]{2,4})\))[ \t]+|)"
)
# What parts the columns of a line, or the blocks of HTML that is stored as text.
GAP = re.compile(
    r"([\t\f\v]|(?<![.!?]) {3,}|</?(?:p|div|h[1-6]|[ou]l|li|t[dhr]|table|tbody)(?: [^<>]{0,999})?>)"
)
_OPTION = re.compile(r"--?[A-Za-z]")
_SENTENCE_END = re.compile(
    "(?<!\\b[A-Z])(?<!\\b(?:Mr|Ms|Dr|St))(?<!\\bMrs)[.!?:\u2026][\"')\\]\u2019\u201d\u00bb]*\\Z"
)
_FULL_STOP = re.compile(r"\w\w\.(?:\Z| +[^a-z ])")
# Articles, prepositions and the like, with which an item of a list does not end.
_LEADING_WORDS = (
    "a an the and or but of to for with from by at as that which is are was were has have its "
    "their his our your if than into be will mr. mrs. ms. dr. "
    "der die das den dem des und oder eine einen einer von für im zum zur dass "
    "le la les du de et un une dans pour que qui el los las del y en con por para il di che e"
)
_LEADS_ON = frozenset(_LEADING_WORDS.split())
_CAPITALIZED = regex.compile(r"\p{Lu}(?:\p{Ll}|\W+\p{Ll})")
# The widths that text is wrapped to.
_WIDTHS = range(30, 133)
# A line is full if the next word would take it past this share of the width.
_FULL = 0.8


class Row(NamedTuple):
    """A line, with its indentation, its bullet or number, and its text after the indentation."""

    line: Line
    indent: str
    marker: str
    body: str

    @classmethod
    def of(cls, line: Line) -> "Row":
        indent, marker = _PREFIX.match(line.text).groups()  # type: ignore[union-attr]
        return cls(line, indent, marker, line.text[len(indent) :].strip())

    @property
    def prefix(self) -> str:
        return self.indent + self.marker

    @property
    def width(self) -> int:
        return len(self.line.text.rstrip())

    @property
    def ends_sentence(self) -> bool:
        return bool(_SENTENCE_END.search(self.body[-12:]))

    @property
    def starts_sentence(self) -> bool:
        return self.body.startswith(("The ", "A ", "An ", "This ", "It ", "We ", "You ", "If "))

    def width_with(self, following: "Row") -> int:
        """The line's width with the next line's first word added."""
        return self.width + 1 + len(following.body.split(maxsplit=1)[0])

    def is_never_full(self, following: "Row") -> bool:
        return self.width_with(following) <= _FULL * _WIDTHS[0]


def paragraphs(block: list[Row]) -> Iterator[tuple[list[Row], int]]:
    """The rows of each paragraph, and the width that they are wrapped to."""
    # A line that is one long word, such as a URL, says nothing of the width.
    width = max((row.width for row in block if " " in row.body), default=0)
    runs = [block[:1]]
    for row in block[1:]:
        check_cancelled()
        if not (width in _WIDTHS and _can_go_on(runs[-1], row, width)):
            runs.append([])
        runs[-1].append(row)
    signs = [_signs_of_wrapping(run) for run in runs]
    # Among many lines that stand alone, a few signs are chance.
    is_wrapped = 3 * sum(signs) >= sum(not row.marker for row in block[1:])
    for run, count in zip(runs, signs, strict=True):
        if count and is_wrapped:
            yield run, width
        else:
            yield from (([row], width) for row in run)


def _can_go_on(rows: list[Row], row: Row, width: int) -> bool:
    first, last = rows[0], rows[-1]
    if any(GAP.search(each.body) or not re.search(r"\w", each.body) for each in (last, row)):
        return False
    if _OPTION.match(first.body) and _OPTION.match(row.body):  # a command's help
        return False
    has_ended = last.ends_sentence
    if row.marker and (has_ended or first.marker):
        return False
    if len(rows) > 1:
        is_aligned = row.indent == last.indent
    else:
        is_quoted_alike = row.indent.count(">") == first.indent.count(">")
        is_aligned = is_quoted_alike and (not has_ended or len(row.indent) <= len(first.prefix))
    return is_aligned and last.width_with(row) > (width if has_ended else _FULL * width)


def _signs_of_wrapping(rows: list[Row]) -> int:
    """How strongly the words show a sentence that runs over a line's end."""
    breaks = [
        (row, following)
        for row, following in pairwise(rows)
        if not (row.ends_sentence or following.starts_sentence)
    ]
    if not breaks:
        return 0
    has_end = rows[-1].ends_sentence or rows[-1].body.endswith((";", ","))
    signs = 2 * sum(row.body.rpartition(" ")[2].lower() in _LEADS_ON for row, _ in breaks)
    if len(rows) > 2 and all(_CAPITALIZED.match(row.body) for row in rows):
        return signs * has_end  # in verse, a comma shows nothing
    signs += 2 * sum(bool(re.search(r"(?:,|\w-)\Z", row.body[-2:])) for row, _ in breaks)
    small = [following for _, following in breaks if not following.body[0].isupper()]
    if rows[0].marker and len(rows[1].indent) == len(rows[0].prefix):  # a hanging indent
        signs += len(breaks)
    elif rows[0].marker and not rows[0].marker.startswith("#"):  # a new item would have a bullet
        signs += len(small)
    text = "\n".join(row.body for row in rows)
    if text.islower() or text.isupper():  # capitals show nothing, and a list too may end in a stop
        stops = len(re.findall(r"\w\w\. ", text))
        return signs + stops + (1 + len(breaks) // 2) * (has_end and (stops > 0 or ", " in text))
    if has_end:
        return signs + 1 + len(small)
    return signs + sum(rows[0].starts_sentence or bool(_FULL_STOP.search(r.body)) for r in small)


def wrapped(
    escape: Callable[[str], str], first: Row, indent: str, width: int, parts: Sequence[Part]
) -> str:
    """The text from the end of `first`'s prefix. The later lines have `indent`."""
    # No document holds a NUL, so it can stand for a space at which a line must not end.
    unbroken = [
        replace(part, source=part.source.replace(" ", "\0")) if isinstance(part, Markup) else part
        for part in parts
    ]
    lines = textwrap.wrap(
        # At a line's start, these would be a bullet or a quote.
        re.sub(" (?=[-*+\u2022#] |>)", "\0", written(unbroken, escape)),
        width,
        initial_indent=first.prefix,
        subsequent_indent=indent,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return first.line.end.join(lines)[len(first.prefix) :].replace("\0", " ")
