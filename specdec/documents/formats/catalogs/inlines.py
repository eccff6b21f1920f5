"""The elements within an XML catalog's message. The message gets a short token for each.

`Hi <x id="NAME" equiv-text="{{ name }}"/>` reads as `Hi {NAME_5f3a}`, and `<g id="1">` as a tag. So
one reader serves all catalogs, and no attribute's braces or quotation marks confuse it.
"""

import re
import zlib
from collections.abc import Callable, Iterator
from itertools import chain, count

from specdec.documents.formats import xmltree
from specdec.documents.formats.source import tokenized
from specdec.documents.formats.xmltree import Element

# Text, or what is neither text nor an element: a comment, or an entity that the file declares.
_BETWEEN = re.compile(
    r"<!\[CDATA\[.*?]]>|(?P<mark><!--.*?-->|<\?.*?\?>)|(?P<entity>&(?!#|(?:lt|gt|amp|quot|apos);)[^;]+;)",
    re.DOTALL,
)
_TOKEN = re.compile(r"(?:\{|</?(?:br )?)\w{1,30}_[\da-f]{4,9}(?:\}|[: ][^{}<>]{1,20}\}|/?>)")
_DIRECTIVE = re.compile(r"%(?P<place>\d{1,2}\$)?[,\d.]{0,9}(?P<type>[a-z])")


class Token(str):
    """Stands for markup, where a plain string is text."""


class Inlines:
    def __init__(self) -> None:
        self._sources: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def read(self, parent: Element, child: Callable[[Element], Iterator[str]]) -> Iterator[str]:
        """The parent's text, and what `child` makes of each element in it."""
        at = parent.inner_start
        for element in parent.children:
            yield from self._between(parent.document[at : element.start])
            yield from child(element)
            at = element.end
        yield from self._between(parent.document[at : parent.inner_end])

    def word(self, name: str, source: str, key: str | None = None) -> Token:
        """A placeholder. Those with one `key` are the same. The token shows what it holds."""
        held = _DIRECTIVE.search(re.sub("<[^>]*>", "", source))
        name = self.name("count" if held and held["type"] == "d" else name, key or source)
        if held and not held["place"]:  # it must keep its place in the order
            return self.token(f"{{{name} {held[0]}}}", source)
        return self.token(f"{{{name}{':d' * bool(held and held['type'] == 'd')}}}", source)

    def line_break(self, source: str) -> Token:
        return self.token(f"<br {self.name('', source)}/>", source)

    def pair(self, element: Element, child: Callable[[Element], Iterator[str]]) -> Iterator[str]:
        name = self.name(element.name, element.start_tag)
        yield self.token(f"<{name}>", element.start_tag)
        yield from self.read(element, child)
        yield self.token(f"</{name}>", element.end_tag)

    def name(self, stem: str, key: str) -> str:
        """It depends on the markup and not on its place, so a translation has the same names."""
        stem = re.sub(r"\A[^A-Za-z]*|[^A-Za-z\d_]", "", stem)[:30] or "x"
        checksum = zlib.crc32(key.encode())
        names = (f"{stem}_{number:04x}" for number in chain([checksum % 2**16], count(checksum)))
        return next(name for name in names if self._names.setdefault(name, key) == key)

    def token(self, token: str, source: str) -> Token:
        self._sources.setdefault(token, source)
        return Token(token)

    def spelled(self, escape: Callable[[str], str], message: str) -> str:
        def read(found: re.Match[str]) -> list[str]:
            return [self._sources.get(found[0]) or escape(found[0])]

        return "".join(map(str, tokenized(message, _TOKEN, read, lambda text: [escape(text)])))

    def _between(self, source: str) -> Iterator[str]:
        at = 0
        for found in filter(lambda found: found.lastgroup, _BETWEEN.finditer(source)):
            yield xmltree.unescape(source[at : found.start()])
            if found["entity"]:
                yield self.word(found[0], found[0])
            else:
                yield self.token(f"<{self.name('comment', found[0])}/>", found[0])
            at = found.end()
        yield xmltree.unescape(source[at:])
