"""Find the text in an Office file's parts: paragraphs, alt texts, charts' labels and the title."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from functools import partial
from typing import TypeAlias

from specdec.documents.formats import text as plain
from specdec.documents.formats import xmltree
from specdec.documents.formats.office import workbook
from specdec.documents.formats.office.fields import Fields
from specdec.documents.formats.office.paragraphs import (
    DELETIONS,
    PARAGRAPHS,
    Paragraph,
    is_filled,
    is_free,
    visible_text,
)
from specdec.documents.formats.office.runs import text_of, writer_of
from specdec.documents.formats.office.styles import is_code_style
from specdec.documents.formats.xmltree import Element
from specdec.documents.segments import Field, Missed, Piece, Segment, segments_of, written

# Alt texts, and the text of a watermark.
ATTRIBUTES = {"docPr": ("descr", "title"), "p:cNvPr": ("descr", "title"), "textpath": ("string",)}
# Elements that hold bare text, by the name of an element around them.
LABELS = {
    "coreProperties": ("title", "subject", "description"),
    **dict.fromkeys(("c:strCache", "c:strLit", "c:multiLvlStrCache"), ("c:v",)),
    "p:cm": ("p:text",),
}
_WORDS = re.compile(r"[^\W\d_]{2}")

# A range of a part, and what it is read as.
_Found: TypeAlias = tuple[int, int, Piece]


class Reader:
    """Reads a file's parts in turn. A segment's `line` is the number of its paragraph."""

    def __init__(self, needed: Set[str], summarizes: bool) -> None:
        self._needed, self._summarizes = needed, summarizes
        self._count = 0

    def pieces(self, root: Element, links: Mapping[str, str]) -> list[Piece]:
        self._fields, self._links = Fields(root), links
        self._is_layout = root.name in ("p:sldLayout", "p:sldMaster")
        self._objects: dict[Element, list[_Found]] = {}
        return _spliced(root.document, 0, len(root.document), list(self._found(root)))

    def _found(self, element: Element) -> Iterator[_Found]:
        if self._is_left_out(element):
            return
        if element in self._objects:
            yield from self._objects[element]
        elif element.name in PARAGRAPHS:
            yield from self._paragraph(element)
        elif element.name == "w:altChunk":
            yield self._missed(element, "an embedded document")
        elif element.name == "w:sdt" and not is_free(element):
            if not is_filled(element) and _WORDS.search(text := visible_text(element)):
                yield self._missed(element, text)
        elif element.name in LABELS and not self._summarizes:
            for label in element.all(*LABELS[element.name]):
                yield from self._value(label, label.inner_start, label.inner_end, xmltree.escape)
        else:
            yield from sorted(self._attributes(element), key=lambda found: found[0])
            for child in element.children:
                yield from self._found(child)

    def _is_left_out(self, element: Element) -> bool:
        if self._is_layout and (place := element.find("p:nvSpPr", "p:nvPr", "p:ph")):
            return place.get("type") not in ("hdr", "ftr")  # its prompt shows on no slide
        if style := element.name == "w:p" and element.find("w:pPr", "w:pStyle"):
            name = style.get("val")
            return is_code_style(name) or (self._summarizes and name.startswith("TOC"))
        return self._summarizes and element.name in ("Fallback", *DELETIONS)

    def _paragraph(self, element: Element) -> Iterator[_Found]:
        line = self._count = self._count + (element.name not in DELETIONS)
        paragraph = Paragraph(element, self._fields, self._links, self._inner, self._summarizes)
        if not (text := text_of(paragraph.items).strip()):
            # An object may be within another.
            found = {own[0]: own for each in paragraph.objects for own in self._objects[each]}
            yield from map(found.__getitem__, sorted(found))
            return
        start, end = paragraph.range
        source, write = element.document[start:end], writer_of(paragraph.items, paragraph.spell)
        is_cell = element.name in ("x:si", "x:is")
        if is_cell and workbook.key_of(text) in self._needed:
            yield from [(start, end, Missed(source, line, text))] * bool(_WORDS.search(text))
        elif not (is_cell and text.startswith("=")):
            yield start, end, Segment(source, write.parts, line, write, written(write.parts))

    def _inner(self, element: Element) -> Sequence[Piece]:
        found = self._objects[element] = list(self._found(element))
        return _spliced(element.document, element.start, element.end, found) if found else ()

    def _attributes(self, element: Element) -> Iterator[_Found]:
        for name in () if self._summarizes else ATTRIBUTES.get(element.name, ()):
            if found := xmltree.attribute_range(element.start_tag, name):
                start, end = (element.start + offset for offset in found)
                yield from self._value(element, start, end, xmltree.quoted, name)

    def _value(
        self, element: Element, start: int, end: int, quote: Callable[[str], str], name: str = ""
    ) -> Iterator[_Found]:
        """The element's text, or its attribute of this name."""
        value, source = element.get(name) if name else element.text, element.document[start:end]
        pieces = plain.parse(value, first_line=max(self._count, 1))
        if any(segments_of(pieces)) and workbook.key_of(value) not in self._needed:
            yield start, end, Field(pieces, partial(plain.spelled, source, value, quote))

    def _missed(self, element: Element, text: str) -> _Found:
        return element.start, element.end, Missed(element.source, max(self._count, 1), text)


def _spliced(text: str, start: int, end: int, found: Sequence[_Found]) -> list[Piece]:
    pieces: list[Piece] = []
    for first, last, piece in found:
        pieces += [text[start:first], piece]
        start = last
    return [*pieces, text[start:end]]
