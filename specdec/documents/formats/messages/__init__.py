"""A program's message, in its dialect: a format string, a menu's label, or a manual's paragraph."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from specdec.documents.formats import icu
from specdec.documents.formats import text as plain
from specdec.documents.formats.messages import sphinx
from specdec.documents.formats.messages.accelerators import Accelerator
from specdec.documents.formats.messages.directives import FormatString, format_string
from specdec.documents.formats.messages.plurals import Count
from specdec.documents.formats.placeholders import parts_of
from specdec.documents.formats.source import tokenized
from specdec.documents.segments import Markup, Part, Piece, Segment, plain_text

JAVA_CHOICE = re.compile(r"\{\d+, *choice,")
_ENTITY = re.compile(r"&#?\w{1,32};")
# French elides before a placeholder, and there ICU would begin to quote.
_ELISION = re.compile(r"(?<=[^\W\d])'(?=\{)")


@dataclass(frozen=True)
class Dialect:
    format: FormatString
    is_rst: bool
    is_xml: bool
    is_icu: bool

    @classmethod
    def of(cls, message: str, flags: frozenset[str], is_rst: bool = False) -> "Dialect":
        """`flags` are gettext's, such as "c-format"."""
        is_icu = bool(icu.CHOICE.search(message))
        own = format_string(frozenset() if is_icu else flags)
        return cls(own, is_rst and not is_icu, "kde-kuit-format" in flags, is_icu)

    def syntax_of(self, text: str) -> object:
        """What a translation must share with its source, or it would crash or lose a link."""
        if self.is_icu:
            return icu.arguments_of(text)
        return self.format.directives(text), self.is_rst and sphinx.markup_of(text)

    def parse(self, text: str, line: int, language: str | None, count: Count | None) -> list[Piece]:
        is_label = not (self.is_rst or self.is_icu)
        key = Accelerator.of(plain_text(self.format.read(text))) if is_label else None
        read, escape = partial(self._read, key, count), partial(self._escape, key)
        return [
            replace(piece, line=line, write=partial(self._write, key, piece))
            if isinstance(piece, Segment)
            else piece
            for piece in plain.parse(text, escape, line, language, read)
        ]

    def _read(self, key: Accelerator | None, count: Count | None, source: str) -> list[Part]:
        source = key.removed(source) if key else source
        parts: Iterable[Part] = sphinx.read(source) if self.is_rst else [source]
        for read in (self.format.read, _with_entities):
            parts = [own for p in parts for own in (read(p) if isinstance(p, str) else [p])]
        return parts_of(count.marked(list(parts)) if count else parts, self.format.escape)

    def _escape(self, key: Accelerator | None, text: str) -> str:
        if key:
            text = key.escape(text)
        if self.is_xml:
            text = re.sub(r"&(?=#?\w+;)", "&amp;", text).replace("<", "&lt;").replace("]>", "]&gt;")
        return self.format.escape(sphinx.escape(text) if self.is_rst else text)

    def _write(
        self, key: Accelerator | None, segment: Segment, parts: Sequence[Part]
    ) -> str | None:
        if key and key.word in segment.source:
            parts = key.placed(parts)
        if (text := segment.write(sphinx.spaced(parts) if self.is_rst else parts)) is None:
            return None
        text = _ELISION.sub("\u2019", text)
        return text if self.syntax_of(text) == self.syntax_of(segment.source) else None


def _with_entities(text: str) -> Iterable[Part]:
    return tokenized(text, _ENTITY, lambda found: [Markup("word", found[0])])
