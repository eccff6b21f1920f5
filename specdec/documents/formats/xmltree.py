"""XML as a tree whose elements know their place in the text, so that all else keeps its bytes."""

import html
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from xml.parsers import expat

from specdec.documents.cancel import check_cancelled
from specdec.errors import SpecDecError

# Readers walk the tree by recursion.
_DEEPEST = 100
_START_TAG = re.compile(r"""<(?:[^>"']++|"[^"]*+"|'[^']*+')*+>""")
_ATTRIBUTE = re.compile(r"""\s+([^\s=]+)\s*=\s*(?:"[^"]*"|'[^']*')""")
_NOT_LITERAL = re.compile(r"<!\[CDATA\[(.*?)]]>|<!--.*?-->|<\?.*?\?>|&#?\w+;", re.DOTALL)
_DECLARATION = re.compile(r"""\ufeff?<\?xml[^>]*encoding\s*=\s*["']([^"'>]*)""")

# A range of a text, and the new text for it.
Edit = tuple[int, int, str]


@dataclass(eq=False, slots=True)
class Element:
    document: str
    # The local name, after the label of its namespace.
    name: str
    # As the file spells it, with its colon.
    prefix: str
    # By their local names.
    attributes: dict[str, str]
    start: int
    inner_start: int
    inner_end: int
    end: int
    children: list["Element"]

    @property
    def source(self) -> str:
        return self.document[self.start : self.end]

    @property
    def inner(self) -> str:
        return self.document[self.inner_start : self.inner_end]

    @property
    def start_tag(self) -> str:
        """For `<a/>` it is `<a>`."""
        tag = self.document[self.start : self.inner_start]
        return f"{tag[:-2].rstrip()}>" if self.inner_start == self.end else tag

    @property
    def end_tag(self) -> str:
        tag = self.document[self.inner_end : self.end]
        return tag or f"</{self.prefix}{self.name.rpartition(':')[2]}>"

    @property
    def text(self) -> str:
        """The text of an element that has no children."""
        return unescape(self.inner)

    def get(self, name: str) -> str:
        return self.attributes.get(name, "")

    def find(self, *path: str) -> "Element | None":
        """The first child of the first name, its first child of the second name, and so on."""
        child = next((child for child in self.children if child.name == path[0]), None)
        return child.find(*path[1:]) if child and path[1:] else child

    def all(self, *names: str) -> Iterator["Element"]:
        """This element and those in it, in the text's order, that have one of the names."""
        stack = [self]
        while stack:
            if (element := stack.pop()).name in names:
                yield element
            stack += reversed(element.children)

    def setting(self, **values: str) -> Edit:
        """The edit that sets these attributes."""
        tag = self.document[self.start : self.inner_start]
        return self.start, self.inner_start, with_attributes(tag, values)


def parse(text: str, label: Callable[[str], str] = lambda namespace: "") -> Element:
    """`label` gives what goes before the names of a namespace. Entities are not expanded."""
    data, document = text.encode(), Element(text, "", "", {}, 0, 0, 0, 0, [])
    stack, names = [document], dict[str, tuple[str, str]]()
    parser = expat.ParserCreate("utf-8", namespace_separator="\f")
    parser.namespace_prefixes = True
    bytes_read = characters_read = 0

    def offset() -> int:
        nonlocal bytes_read, characters_read
        characters_read += len(data[bytes_read : (bytes_read := parser.CurrentByteIndex)].decode())
        return characters_read

    def named(spelled: str) -> tuple[str, str]:
        namespace, name, *prefix = spelled.split("\f") if "\f" in spelled else ("", spelled)
        return label(namespace) + name, "".join(f"{each}:" for each in prefix)

    def on_start(spelled: str, attributes: dict[str, str]) -> None:
        check_cancelled()
        if len(stack) > _DEEPEST:
            raise SpecDecError(f"its elements nest over {_DEEPEST} deep")
        name, prefix = names.get(spelled) or names.setdefault(spelled, named(spelled))
        own = {k.split("\f")[1] if "\f" in k else k: v for k, v in attributes.items()}
        end = _START_TAG.match(text, start := offset()).end()  # type: ignore[union-attr]
        stack.append(Element(text, name, prefix, own, start, end, end, end, []))
        stack[-2].children.append(stack[-1])

    def on_end(_: str) -> None:
        element = stack.pop()
        if text[element.inner_start - 2] != "/":
            element.inner_end = offset()
            element.end = text.index(">", element.inner_end) + 1

    def on_doctype(*_: object) -> None:
        parser.DefaultHandler = len  # with this handler, expat leaves entities as they are

    parser.StartElementHandler, parser.EndElementHandler = on_start, on_end
    parser.StartDoctypeDeclHandler = on_doctype
    try:
        parser.Parse(data, True)
    except expat.ExpatError as error:
        problem = expat.ErrorString(error.code)
        raise SpecDecError(f"line {error.lineno} is not valid XML: {problem}") from None
    return document.children[0]


def unescape(source: str) -> str:
    """Text between tags, as a parser reads it."""

    def read(found: re.Match[str]) -> str:
        if found[0].startswith("&#"):  # HTML reads some numbers as Windows-1252
            number = found[0][2:-1]
            return chr(int(number[1:], 16) if number[0] == "x" else int(number))
        return html.unescape(found[0]) if found[0][0] == "&" else found[1] or ""

    return _NOT_LITERAL.sub(read, source.replace("\r\n", "\n").replace("\r", "\n"))


def escape(text: str) -> str:
    return html.escape(text, quote=False).replace("\r", "&#13;")


def quoted(value: str) -> str:
    """An attribute's value, with its quotation marks."""
    value = escape(value).replace('"', "&quot;").replace("\n", "&#10;").replace("\t", "&#9;")
    return f'"{value}"'


def attribute_range(tag: str, name: str) -> tuple[int, int] | None:
    """Where a start tag has an attribute's value, with its quotation marks."""
    for found in _ATTRIBUTE.finditer(tag):
        if found[1] == name:
            return tag.index(found[0][-1], found.end(1)), found.end()
    return None


def with_attributes(tag: str, values: dict[str, str]) -> str:
    for name, value in values.items():
        if found := attribute_range(tag, name):
            tag = f"{tag[: found[0]]}{quoted(value)}{tag[found[1] :]}"
        else:
            at = len(tag[:-1].removesuffix("/").rstrip())
            tag = f"{tag[:at]} {name}={quoted(value)}{tag[at:]}"
    return tag


def declared_encoding(data: bytes) -> str | None:
    return found[1] if (found := _DECLARATION.match(data[:200].decode("latin-1"))) else None


def encode(source: str, output: str, encoding: str) -> bytes:
    """Encode as the source was, or change to UTF-8 if that encoding lacks a letter."""
    with suppress(UnicodeEncodeError):
        return output.encode(encoding)
    if found := _DECLARATION.match(output):
        output = f"{output[: found.start(1)]}UTF-8{output[found.end(1) :]}"
    return output.encode()
