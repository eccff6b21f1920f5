"""What the formats share: lines with their ends, tags in running text, and building pieces."""

import re
from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from specdec.documents.cancel import check_cancelled
from specdec.documents.formats.tag import Tag
from specdec.documents.segments import (
    Kind,
    Markup,
    Missed,
    Part,
    Piece,
    Segment,
    is_kind,
    plain_text,
    written,
)
from specdec.documents.spans import with_protected_words

T = TypeVar("T")

LINE_END = re.compile(r"\r\n|\r|\n")
_LINE = re.compile(r"(?!\Z)([^\r\n]*)(\r\n|\r|\n|\Z)")
_WORD = re.compile(r"[^\W\d_]{2}")
# Its name may be a number, as in i18next. Several bare words in angle brackets are text.
TAG = re.compile(
    r"(?<!%)</?(?:\d\d?/?|(?![a-z]{2,40}(?: \w{1,40}){3}[^<>=]{0,1000}>)"
    r"[A-Za-z][\w:-]{0,40}(?:[\s.=/][^<>\n]{0,1000})?)>"
)
# What a subscript or a superscript makes one word with. After anything else, it is a footnote.
BASES = {"sub": re.compile(r"\w*\Z"), "sup": re.compile(r"\b(?:\w*\d|[b-z]|[ckm]m)\Z")}


class Line(NamedTuple):
    number: int
    start: int
    text: str
    # Its line end, or "" for a last line without one.
    end: str

    @property
    def stop(self) -> int:
        return self.start + len(self.text)


def lines_of(text: str) -> Iterator[Line]:
    for number, found in enumerate(_LINE.finditer(text), start=1):
        check_cancelled()
        yield Line(number, found.start(), found[1], found[2])


def line_end_of(text: str) -> str:
    return found[0] if (found := LINE_END.search(text)) else "\n"


class Pieces:
    """Collects a file's pieces in order.

    Skipped text stays as it is. With `accounts`, skipped text that has words is `Missed`, so
    text that is meant to stay must go through `keep`.
    """

    def __init__(self, text: str, first_line: int = 1, accounts: bool = False) -> None:
        self.text, self._first_line, self._accounts = text, first_line, accounts
        self._line_starts = array("q", (found.end() for found in LINE_END.finditer(text)))
        self._pieces: list[Piece] = []
        self._at = 0

    def line_at(self, offset: int) -> int:
        return self._first_line + bisect_right(self._line_starts, offset)

    def replace(self, start: int, end: int, *pieces: Piece) -> None:
        assert self._at <= start <= end
        check_cancelled()
        gap = self.text[self._at : start]
        if self._accounts and (word := _WORD.search(gap)):
            self._pieces.append(Missed(gap, self.line_at(self._at + word.start())))
        elif gap:
            self._pieces.append(gap)
        self._pieces += pieces
        self._at = end

    def keep(self, start: int, end: int) -> None:
        self.replace(start, end, self.text[start:end])

    def miss(self, start: int, end: int) -> None:
        self.replace(start, end, Missed(self.text[start:end], self.line_at(start)))

    def add_segment(
        self,
        start: int,
        end: int,
        parts: Sequence[Part],
        write: Callable[[Sequence[Part]], str | None] = written,
    ) -> None:
        if plain_text(parts).strip() or any(isinstance(p, Markup) and p.inner for p in parts):
            source = self.text[start:end]
            self.replace(start, end, Segment(source, tuple(parts), self.line_at(start), write))
        else:
            self.keep(start, end)

    def finish(self) -> list[Piece]:
        self.replace(len(self.text), len(self.text))
        return self._pieces


def tokenized(
    text: str,
    pattern: re.Pattern[str],
    read: Callable[[re.Match[str]], Iterable[T]],
    read_between: Callable[[str], Iterable[T | Part]] = lambda text: [text],
) -> Iterator[T | Part]:
    """What `read` makes of each match, and what `read_between` makes of the rest."""
    at = 0
    for found in pattern.finditer(text):
        yield from read_between(text[at : found.start()])
        yield from read(found)
        at = found.end()
    yield from read_between(text[at:])


def text_and_tags(source: str, unescape: Callable[[str], str] = str) -> Iterator[Part | Tag]:
    """For formats in which tags are a convention, and not the grammar."""
    read_text = partial(with_protected_words, unescape=unescape)
    return tokenized(source, TAG, lambda tag: [Tag.of(tag[0])], read_text)


def paired(
    items: Iterable[Part | Tag], escape: Callable[[str], str] = str, lone: Kind = "point"
) -> list[Part]:
    """Tags become pairs, or one word with all that they hold if that is no prose.

    `lone` is what a tag without a partner is: a point, or a word as in "give <name> a value".
    """
    parts: list[Part] = []
    # The tags that are open, each with its index in `parts`, and the `size` and `ink` before it.
    stack: list[tuple[Tag, int, int, int]] = []
    # How many characters there have been, and how many that are no white space.
    size = ink = 0
    formula = None
    for item in items:
        if not isinstance(item, Tag):
            text = plain_text([item])
            size, ink = size + len(text), ink + len(text.strip())
            if formula and parts[-1] is formula and isinstance(item, str):  # as the O of H2O
                rest = re.sub(r"\A\w*", "", item)
                parts[-1] = joined("word", [formula, item.removesuffix(rest)])
                item = rest
            parts += [item] if item else []
            continue
        if item.name == "br":
            parts.append(Markup("break", item.source, is_hard=True))
            size += 1
            continue
        # Looking only so far back keeps this linear. A tag that is passed over stays lone.
        depths = range(len(stack) - 1, max(len(stack) - 9, -1), -1) if item.closes else ()
        if (depth := next((d for d in depths if stack[d][0].name == item.name), None)) is None:
            if not (item.closes or item.is_void):
                stack.append((item, len(parts), size, ink))
            parts.append(item.markup("point" if item.is_void else lone))
            continue
        opening, index, size_before, ink_before = stack[depth]
        del stack[depth:]
        is_icon = opening.is_icon(written(parts[-1:]) if len(parts) == index + 2 else "")
        if ink > ink_before and opening.holds_prose and not (is_icon or opening.name in BASES):
            parts[index] = opening.markup("open")
            parts.append(Markup("close", item.source))
            continue
        held = [*parts[index:], item.markup("close")]
        del parts[index:]
        if opening.name not in BASES:
            parts.append(
                joined("word" if size > size_before and not is_icon else "point", held, escape)
            )
        elif (
            parts
            and isinstance(last := parts[-1], str)
            and (base := BASES[opening.name].search(last[-40:]))
        ):
            formula = joined("word", [base[0], *held], escape)
            parts[-1:] = filter(None, [last.removesuffix(base[0]), formula])
        else:
            parts.append(joined("point", held, escape))
    return list(_with_seams(parts))


def joined(kind: Kind, parts: Sequence[Part], escape: Callable[[str], str] = str) -> Markup:
    """The parts as one piece of markup, in which the text of their attributes is still found."""
    inner: list[Piece] = []
    if any(isinstance(part, Markup) and part.inner for part in parts):
        for part in parts:
            own = part.inner if isinstance(part, Markup) else ()
            inner += own or [written([part], escape)]
    return Markup(kind, written(parts, escape), inner=inner)


def _with_seams(parts: list[Part]) -> Iterator[Part]:
    """A style sheet sets `<i>Price</i><i>In stock</i>` apart, so it gets a break with no text."""
    for index, part in enumerate(parts):
        if index > 1 and is_kind(part, "open") and is_kind(parts[index - 1], "close"):
            before = plain_text(parts[max(index - 4, 0) : index])
            after = plain_text(parts[index : index + 4])
            if before[-1:].strip() and after[:1].isupper():
                yield Markup("break", "", is_hard=True)
        yield part
