"""Cut a page into text, tags and the rest, where the HTML standard's tokenizer does.

The standard library's tokenizer differs between Python's patch releases, and knows no templates.
Libraries that build trees do not say where in the source a token is.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal, NamedTuple

import regex

from specdec.documents.cancel import check_cancelled
from specdec.documents.formats.html import templates
from specdec.documents.formats.html.elements import Element, Elements, Role
from specdec.documents.formats.tag import SPACE, TEMPLATE, VOID, Tag, names

# cut: a tag that the end of the file cuts off. A browser shows nothing of it.
Kind = Literal["text", "tag", "cut", templates.Use]

_MARKUP = regex.compile(
    rf"(?=[<{{])(?:(?P<template>{TEMPLATE})"
    rf"|(?P<tag><(?!(?i:wbr) ?/?>)/?(?:[A-Za-z]|(?={{{{){TEMPLATE}))"
    r"|<!--(?:-?>|.*?(?:--!?>|\Z))|(?P<declaration><[!?]|</(?!\Z)))",
    regex.DOTALL,
)
# A place where a word may be broken. Like a soft hyphen, it is part of the text.
WORD_BREAK = re.compile(r"<wbr ?/?>", re.IGNORECASE)
# As Jekyll and other site generators read it.
_FRONT_MATTER = re.compile(r"(---|\+\+\+)[ \t]*(?=[\r\n]).*?[\r\n]\1[ \t]*(?=[\r\n]|\Z)", re.DOTALL)
_XHTML = re.compile(r"<\?xml\s|<html[^<>]{1,500}/1999/xhtml")
# No tags are read within these.
_RAW_TEXT = names("iframe noembed noframes plaintext script style textarea title xmp")
_IN_SCRIPT = re.compile(rf"<!(?=--)|-->|</?script(?=[{SPACE}/>])", re.IGNORECASE)
_TEMPLATE = regex.compile(f"(?P<template>{TEMPLATE})")
_CONTENT = re.compile(r"[^<]{1,200}(?=</)")
# This pattern matches backwards, from the end of a text.
_OPEN_SENTENCE = regex.compile(r"(?r)[\w,]\s+")


class Token(NamedTuple):
    kind: Kind
    start: int
    source: str
    role: Role
    # What a tag opens or closes, or else the element that the token is in.
    element: Element
    tag: Tag | None = None

    @property
    def end(self) -> int:
        return self.start + len(self.source)


def tokens(text: str, elements: Elements, ignores_words: bool = False) -> Iterator[Token]:
    """The tokens' sources join to the text. With `ignores_words`, no role depends on wording."""
    is_xml, at = bool(_XHTML.search(text, 0, 2000)), 0
    if front_matter := _FRONT_MATTER.match(text):
        at = front_matter.end()
        yield _token("statement", text, 0, at, elements)
    while found := _MARKUP.search(text, at):
        check_cancelled()
        if at < (start := found.start()):
            yield _token("text", text, at, start, elements)
        is_in_sentence = ignores_words or bool(_OPEN_SENTENCE.match(text, at, start))
        follows_xml = is_xml or elements.is_foreign
        if not found["tag"]:
            yield (token := _other(found, elements, follows_xml))
            at = token.end
            continue
        if not (tag := Tag.at(text, start)):
            yield _token("cut", text, start, len(text), elements)
            return
        # In HTML, the slash of `<span/>` closes nothing.
        if tag.is_void and not (follows_xml or tag.name in VOID or tag.name in ("svg", "math")):
            tag = replace(tag, is_void=False)
        at = start + len(tag.source)
        content = None if ignores_words else _CONTENT.match(text, at)
        element = elements.meet(tag, content[0] if content else "", is_in_sentence)
        role = element.role if element.is_inline else "block"
        yield Token("tag", start, tag.source, role, element, tag)
        if tag.name in _RAW_TEXT and not (tag.closes or tag.is_void or elements.is_in_drawing):
            start, at = at, _end_of_raw_text(text, at, tag.name)
            yield from text_tokens(text, start, at, elements)
    yield from text_tokens(text, at, len(text), elements)


def text_tokens(text: str, at: int, end: int, elements: Elements) -> Iterator[Token]:
    """The tokens of a range in which only a template's tags are markup."""
    while elements.role == "prose" and (found := _TEMPLATE.search(text, at, end)):
        if at < found.start():
            yield _token("text", text, at, found.start(), elements)
        yield (token := _template(found, end, elements))
        at = token.end
    if at < end:
        yield _token("text", text, at, end, elements)


def _token(kind: Kind, text: str, start: int, end: int, elements: Elements) -> Token:
    role = "block" if kind in ("statement", "cut") else elements.role
    return Token(kind, start, text[start:end], role, elements.innermost)


def _template(found: regex.Match, limit: int, elements: Elements) -> Token:
    text, start = found.string, found.start()
    end = templates.end_of_code(text, start, found.end(), limit)
    return _token(templates.use_of(found[0]), text, start, end, elements)


def _other(found: regex.Match, elements: Elements, follows_xml: bool) -> Token:
    """A template's tag, a comment, or what a browser takes for a comment."""
    text, (start, end) = found.string, found.span()
    if found["template"]:
        return _template(found, len(text), elements)
    if found["declaration"]:
        closing = "]]>" if follows_xml and text.startswith("<![CDATA[", start) else ">"
        end = at + len(closing) if (at := text.find(closing, end)) >= 0 else len(text)
    return _token("comment", text, start, end, elements)


def _end_of_raw_text(text: str, start: int, name: str) -> int:
    if name != "script":
        found = re.compile(f"</{name}[{SPACE}/>]", re.IGNORECASE).search(text, start)
        return found.start() if found and name != "plaintext" else len(text)
    # After `<!--`, a script may write another script with its end tag.
    is_escaped = is_nested = False
    for found in _IN_SCRIPT.finditer(text, start):
        if (mark := found[0].lower()) == "</script" and not is_nested:
            return found.start()
        is_escaped = mark == "<!" or (is_escaped and mark != "-->")
        is_nested = is_escaped and (mark == "<script" or (is_nested and mark == "<!"))
    return len(text)
