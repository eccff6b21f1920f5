"""One version of a translated file, cut into the units that a merge compares.

The cuts come from the format's pieces, so no format has code of its own for updates.
"""

import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

from specdec.documents.formats import Document
from specdec.documents.segments import Field, Markup, Segment, assemble, spliced
from specdec.projects.matching import Unit

_LINE = re.compile(r"[^\r\n]+")
_AFTER_A_BLANK_LINE = re.compile(r"\n[ \t\r]*\n\Z")
_LONGEST_BLANK = 80
# A cut only has to fall alike in all versions, so an abbreviation does no harm.
_SENTENCE_END = re.compile("[.!?\u2026]['\"\u2019\u201c\u201d\u00bb)]*(?=\\s)|[\u3002\uff01\uff1f]")
_TRIMMED = re.compile(r"[^ \t\r\n](?:.*[^ \t\r\n])?", re.DOTALL)


class Span(NamedTuple):
    """Where the text has a segment or a field."""

    start: int
    end: int
    piece: Segment | Field

    @property
    def key(self) -> str | None:
        return self.piece.key if isinstance(self.piece, Field) else None


@dataclass(frozen=True)
class Version:
    text: str
    spans: Sequence[Span]

    @classmethod
    def of(cls, document: Document) -> "Version":
        text, at, spans = document.text, 0, []
        for piece in document.pieces:
            if not text.startswith(own := assemble([piece], {}), at):
                break  # the rest is merged line by line
            if isinstance(piece, Segment | Field) and (found := _TRIMMED.search(own)):
                spans.append(Span(at + found.start(), at + found.end(), piece))
            at += len(own)
        return cls(text, spans)

    def entries(self) -> dict[str, Span]:
        """A catalog's entries, by their keys."""
        return {span.key: span for span in self.spans if span.key is not None}

    def values(self) -> dict[str, Unit]:
        return {key: self.unit(span.start, span.end) for key, span in self.entries().items()}

    def with_values(self, values: Mapping[str, str]) -> "Version":
        edits, spans, shift = [], [], 0
        for span in self.spans:
            start = span.start + shift
            if span.key is not None and span.key in values:
                edits.append((span.start, span.end, values[span.key]))
                shift += len(values[span.key]) - (span.end - span.start)
            spans.append(Span(start, span.end + shift, span.piece))
        return Version(spliced(self.text, edits), spans)

    def unit(self, start: int, end: int, key: str | None = None) -> Unit:
        blank_line = _AFTER_A_BLANK_LINE.search(self.text, max(start - _LONGEST_BLANK, 0), start)
        spans = self.spans_in(start, end)
        prose = " ".join(self.text[max(each.start, start) : min(each.end, end)] for each in spans)
        return Unit(self.text[start:end], start, key, prose, bool(blank_line) or not start)

    def spans_in(self, start: int, end: int) -> Sequence[Span]:
        first = bisect_right(self.spans, start, key=lambda span: span.end)
        return self.spans[first : bisect_left(self.spans, end, key=lambda span: span.start)]

    def blocks(self) -> list[Unit]:
        """The lines with text. The lines of one segment are joined, and two entries are parted."""
        ranges: list[list[int]] = []
        for line in _LINE.finditer(self.text):
            if ranges and self.spans_in(ranges[-1][1], ranges[-1][1]):
                ranges[-1][1] = line.end()
            elif line[0].strip(" \t"):
                ranges.append(list(line.span()))
        units = []
        for start, end in ranges:
            entries = [span for span in self.spans_in(start, end) if span.key is not None]
            edges = [start, *(span.end for span in entries[:-1]), end]
            keys = [span.key for span in entries] or [None]
            units += [self.unit(*own, key) for own, key in zip(pairwise(edges), keys, strict=True)]
        return units

    def sentences(self, block: Unit) -> list[Unit]:
        """A block's sentences, its fields, and the syntax between them."""
        cuts = [block.start]
        for span in self.spans_in(block.start, block.end):
            is_prose = isinstance(span.piece, Segment)
            cuts += [span.start, *(self._cuts_in(span) if is_prose else ()), span.end]
        found = (_TRIMMED.search(self.text, *each) for each in pairwise([*cuts, block.end]))
        return [self.unit(*each.span()) for each in found if each]

    def _cuts_in(self, span: Span) -> Iterator[int]:
        """After a sentence and around a break, such as a cue's timing, but in no pair of tags."""
        assert isinstance(span.piece, Segment)
        at, depth = span.start, 0
        for markup, start, end in _located(span.piece.parts, self.text, span.start, span.end):
            if not depth:
                yield from (found.end() for found in _SENTENCE_END.finditer(self.text, at, start))
                yield from (start, end) if markup.kind == "break" else ()
            at, depth = end, max(depth + {"open": 1, "close": -1}.get(markup.kind, 0), 0)
        if not depth:
            yield from (found.end() for found in _SENTENCE_END.finditer(self.text, at, span.end))


def _located(
    parts: Iterable[object], text: str, at: int, end: int
) -> Iterator[tuple[Markup, int, int]]:
    for part in parts:
        if isinstance(part, Markup) and part.kind != "wrap":
            start = text.find(part.source, at, end) if part.source else -1
            if start >= 0:
                yield part, start, (at := start + len(part.source))
