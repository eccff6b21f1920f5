"""A page's text as the parts of a segment, and the model's text as a page spells it."""

import html
import re
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator
from dataclasses import replace
from html.entities import html5

from specdec.documents.cancel import check_cancelled
from specdec.documents.formats.html.tokens import WORD_BREAK, Token
from specdec.documents.segments import Markup, Part
from specdec.documents.spans import with_protected_words

_LINE = re.compile(r"([^\r\n]*[^ \t\r\n]|)([ \t]*[\r\n][ \t\r\n]*|[ \t]+)?")
# Python refuses a number with thousands of digits. Eight are past the last character already.
_LONG_NUMBER = re.compile(r"(?<=&#)0*(\d{1,8})\d*")
_WITHOUT_SEMICOLON = re.compile(r"&([A-Za-z]\w*=?)(?![\w;])")
# A brace could start a template's tag.
_ESCAPES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "{": "&#123;"})


def escape(text: str) -> str:
    return text.translate(_ESCAPES)


def as_ascii(text: str) -> str:
    """Character references suit whatever charset a page is read in."""
    return text.encode("ascii", "xmlcharrefreplace").decode()


def unescape(source: str) -> str:
    return html.unescape(_LONG_NUMBER.sub(r"\1", source))


def unescape_value(source: str) -> str:
    """In an attribute, `&copy=1` and `&notes` hold no reference."""
    return unescape(
        _WITHOUT_SEMICOLON.sub(lambda m: m[0] if m[1] in html5 else f"&amp;{m[1]}", source)
    )


def parts_of(token: Token, unescape: Callable[[str], str] = unescape) -> Iterator[Part]:
    """The parts of any token other than a tag."""
    if token.kind != "text":
        yield Markup("word" if token.kind == "value" else "point", token.source)
        return
    for line in _LINE.finditer(token.source):
        check_cancelled()
        text, space = line.groups("")
        is_wrap = bool(space.strip(" \t"))
        yield from _without_word_breaks(text if is_wrap else line[0], unescape)
        if is_wrap:
            yield Markup("wrap", space)


def _without_word_breaks(source: str, unescape: Callable[[str], str]) -> Iterator[Part]:
    """The model reads whole words. Only a protected word, such as a URL, keeps its breaks."""
    text, at = WORD_BREAK.sub("", source), 0
    # Where each break was in `text`, and how much was taken out before it.
    places, removed = [], [0]
    for found in WORD_BREAK.finditer(source):
        places.append(found.start() - removed[-1])
        removed.append(removed[-1] + len(found[0]))
    for part in with_protected_words(text, unescape):
        if places and isinstance(part, Markup) and (start := text.find(part.source, at)) >= 0:
            at = start + len(part.source)
            first, last = bisect_right(places, start), bisect_left(places, at)
            yield replace(part, source=source[start + removed[first] : at + removed[last]])
        else:
            yield part
