"""What the formats share: lines with their ends, tags in running text, and building pieces."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from specdec.documents.segments import Markup, Part, Piece, Segment, plain_text, written
from specdec.documents.spans import with_protected_words

LINE_END = re.compile(r"\r\n|\r|\n")
TAG = re.compile(r"<(/?)([A-Za-z][\w:-]{0,40})(?:[\s.=/][^<>\n]{0,1000})?>")
# These hold code, or something else that is not prose.
NOT_PROSE = {
    "code",
    "kbd",
    "samp",
    "var",
    "tt",
    "pre",
    "script",
    "style",
    "textarea",
    "svg",
    "math",
}
_VOID = {
    "area",
    "base",
    "br",
    "col",
    "embed",
    "hr",
    "img",
    "input",
    "link",
    "meta",
    "source",
    "track",
    "wbr",
}
_NO_TRANSLATE = re.compile(
    r"""\stranslate\s*=\s*["']?no\b|\sclass\s*=\s*["']?[^"'>]*\bnotranslate\b""", re.IGNORECASE
)


class Line(NamedTuple):
    number: int
    start: int
    text: str
    # Its line end, or "" for a last line without one.
    end: str

    @property
    def stop(self) -> int:
        return self.start + len(self.text)


def lines_of(text: str) -> list[Line]:
    found = re.finditer(r"(?!\Z)([^\r\n]*)(\r\n|\r|\n|\Z)", text)
    return [Line(number, m.start(), m[1], m[2]) for number, m in enumerate(found, start=1)]


def line_end_of(text: str) -> str:
    return found[0] if (found := LINE_END.search(text)) else "\n"


class Pieces:
    """Collects a file's pieces in order. What is skipped stays as it is."""

    def __init__(self, text: str, first_line: int = 1) -> None:
        self.text, self._first_line = text, first_line
        self._line_starts = [found.end() for found in LINE_END.finditer(text)]
        self._pieces: list[Piece] = []
        self._at = 0

    def line_at(self, offset: int) -> int:
        return self._first_line + bisect_right(self._line_starts, offset)

    def replace(self, start: int, end: int, *pieces: Piece) -> None:
        assert self._at <= start <= end
        self._pieces += [self.text[self._at : start], *pieces]
        self._at = end

    def add_segment(
        self,
        start: int,
        end: int,
        parts: Sequence[Part],
        write: Callable[[Sequence[Part]], str | None] = written,
    ) -> None:
        if plain_text(parts).strip():
            self.replace(
                start, end, Segment(self.text[start:end], parts, self.line_at(start), write)
            )

    def finish(self) -> list[Piece]:
        return [*self._pieces, self.text[self._at :]]


@dataclass(frozen=True)
class Tag:
    """A tag whose partner is not known yet."""

    name: str
    source: str
    closes: bool

    @classmethod
    def of(cls, source: str) -> "Tag | Markup":
        """Comments and the like are points."""
        if found := re.match(r"<(/?)([A-Za-z][\w:-]*)", source):
            return cls(found[2].lower(), source, bool(found[1]))
        return Markup("point", source)

    @property
    def is_void(self) -> bool:
        return self.name in _VOID or self.source.endswith("/>")

    @property
    def holds_prose(self) -> bool:
        return self.name not in NOT_PROSE and not _NO_TRANSLATE.search(self.source)


def text_and_tags(source: str, unescape: Callable[[str], str] = str) -> list[Part | Tag]:
    """For formats in which tags are a convention, and not the grammar."""
    found: list[Part | Tag] = []
    at = 0
    for tag in TAG.finditer(source):
        found += [*with_protected_words(source[at : tag.start()], unescape), Tag.of(tag[0])]
        at = tag.end()
    return [*found, *with_protected_words(source[at:], unescape)]


def paired(
    items: Iterable[Part | Tag], escape: Callable[[str], str] = str, lone: str = "point"
) -> list[Part]:
    """Tags become pairs, or one word with all that they hold if that is no prose.

    `lone` is what a tag without a partner is: a point, or a word as in "give <name> a value".
    """
    parts: list[Part] = []
    # The tags that are open, each with its index in `parts`.
    stack: list[tuple[Tag, int]] = []
    for item in items:
        if not isinstance(item, Tag):
            parts.append(item)
            continue
        if item.name == "br":
            parts.append(Markup("break", item.source, is_hard=True))
            continue
        # Looking only so far back keeps this linear. A tag that is passed over stays lone.
        depths = range(len(stack) - 1, max(len(stack) - 9, -1), -1) if item.closes else ()
        if (depth := next((d for d in depths if stack[d][0].name == item.name), None)) is None:
            if not (item.closes or item.is_void):
                stack.append((item, len(parts)))
            is_word = lone == "word" and not item.is_void
            parts.append(Markup("word" if is_word else "point", item.source))
            continue
        opening, index = stack[depth]
        del stack[depth:]
        is_empty = not any(plain_text([parts[i]]).strip() for i in range(index + 1, len(parts)))
        if is_empty and not plain_text(parts[index + 1 :]):
            parts[index:] = [Markup("point", written(parts[index:], escape) + item.source)]
        elif is_empty or not opening.holds_prose:
            parts[index:] = [Markup("word", written(parts[index:], escape) + item.source)]
        else:
            parts[index] = Markup("open", opening.source)
            parts.append(Markup("close", item.source))
    return parts
