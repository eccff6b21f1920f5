"""The HTML in a Markdown file."""

import re
from dataclasses import replace

from specdec.documents.formats import Context, html
from specdec.documents.formats.html.attributes import translatable
from specdec.documents.formats.html.elements import Elements
from specdec.documents.formats.html.text import escape
from specdec.documents.formats.markdown.templates import MASKS
from specdec.documents.formats.source import LINE_END, TAG, Pieces
from specdec.documents.formats.tag import Tag
from specdec.documents.segments import Field, Markup

_QUOTED_LINE = re.compile(r"(\r\n?|\n)((?:[ \t]*>)+)")
_MASKED_LINE = re.compile(rf"(?<=[\r\n])[ \t]*[{MASKS}]+(?=[ \t]*[\r\n])")


class Fragments:
    """A file's HTML blocks. An element may open in one, and end in a later one."""

    def __init__(self, pieces: Pieces, masked: str, context: Context) -> None:
        self._pieces, self._masked, self._context = pieces, masked, context
        self._elements = Elements("en")

    @property
    def is_in_prose(self) -> bool:
        return self._elements.role == "prose"

    def pass_over(self, source: str) -> None:
        """An element may also end within a paragraph."""
        for tag in map(Tag.of, TAG.findall(source)):
            if isinstance(tag, Tag):
                self._elements.meet(tag)

    def add(self, start: int, end: int) -> None:
        """Template tags over several lines may hold code, so the HTML goes around them."""
        text = self._pieces.text
        is_quoted = ">" in LINE_END.split(text[max(start - 200, 0) : start])[-1]
        for tag in _MASKED_LINE.finditer(self._masked, start, end + 1):
            if LINE_END.search(text, *tag.span()):
                self._add(start, tag.start(), is_quoted)
                self._pieces.keep(*tag.span())
                start = tag.end()
        self._add(start, end, is_quoted)

    def _add(self, start: int, end: int, is_quoted: bool) -> None:
        """In a quote, each line has a prefix that is no part of the HTML."""
        source = content = self._pieces.text[start:end]
        prefix = ""
        if is_quoted and (quoted := _QUOTED_LINE.search(source)):
            content, prefix = _QUOTED_LINE.sub(r"\1", source), quoted[2]

        def quote(text: str) -> str:
            return source if text == content else LINE_END.sub(rf"\g<0>{prefix}", text)

        inner = html.parse(content, self._context, self._elements, self._pieces.line_at(start))
        self._pieces.replace(start, end, Field(inner, quote))


def structure(source: str) -> object:
    return html.structure(_QUOTED_LINE.sub(r"\1", source))


def inline_tag(source: str, line: int) -> Tag | Markup:
    """The tag, with the text of its attributes to translate."""
    if not isinstance(tag := Tag.of(source), Tag) or not tag.attributes:
        return tag
    return replace(tag, inner=translatable(Elements().meet(tag), line, (None, None), escape))
