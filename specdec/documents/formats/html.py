"""HTML, whole or a fragment. A segment is a run of text and inline tags between other tags.

It uses the standard library's tokenizer, as a tree's serializer would respell the markup.
"""

import html
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial, partialmethod
from html.parser import HTMLParser
from itertools import groupby, pairwise
from typing import Any, Literal

from specdec.documents.formats import Format
from specdec.documents.formats.source import NOT_PROSE, Pieces, Tag, paired
from specdec.documents.segments import Markup, Part, Piece, written
from specdec.documents.spans import with_protected_words
from specdec.errors import SpecDecError

_INLINE = frozenset(
    """a abbr b bdi bdo big br cite code data del dfn em font i img input ins kbd mark math q s samp
    acronym nobr ruby small span strike strong sub sup svg time tt u var wbr""".split()  # noqa: SIM905
)
# An element whose end tag may be left out, and the start tags that end it.
_ENDED_BY = {
    "li": {"li"},
    "dt": {"dt", "dd"},
    "dd": {"dt", "dd"},
    "td": {"td", "th", "tr"},
    "th": {"td", "th", "tr"},
    "tr": {"tr"},
    "option": {"option", "optgroup"},
}
_LETTER = re.compile(r"[^\W\d_]")
_WRAP = re.compile(r"((?<![ \t])[ \t]*[\r\n][ \t\r\n]*)")
_OTHER_CHARSET = re.compile(
    r"""<(?:meta\b[^<>]*charset|\?xml[^<>]*encoding)\s*=\s*["']?(?!utf-?8)\w""", re.IGNORECASE
)
# PHP, ERB and the like.
_SERVER_CODE = re.compile(r"<([?%])(?:(?!<\1).)*?\1>", re.DOTALL)
_TRANSLATE_YES = re.compile(r"""\stranslate\s*=\s*["']?yes\b""", re.IGNORECASE)

Kind = Literal["text", "tag", "comment"]
# prose: it is translated. word: it stays as it is, within a sentence. block: it is in no sentence.
Role = Literal["prose", "word", "block"]


@dataclass
class _Token:
    kind: Kind
    start: int
    source: str = ""
    role: Role = "prose"

    @property
    def tag(self) -> Tag | None:
        tag = Tag.of(self.source) if self.kind == "tag" else None
        return tag if isinstance(tag, Tag) else None


class _Tokenizer(HTMLParser):
    def __init__(self, text: str) -> None:
        super().__init__()
        self.tokens: list[_Token] = []
        self._line_starts = [0, *(found.end() for found in re.finditer("\n", text))]

    def _add(self, kind: Kind, *_: object) -> None:
        line, column = self.getpos()
        if not (kind == "text" and self.tokens and self.tokens[-1].kind == "text"):
            self.tokens.append(_Token(kind, self._line_starts[line - 1] + column))

    handle_data: Any = partialmethod(_add, "text")
    handle_starttag: Any = partialmethod(_add, "tag")
    handle_comment: Any = partialmethod(_add, "comment")
    handle_endtag = handle_startendtag = handle_starttag
    handle_decl = handle_pi = unknown_decl = handle_comment


class Elements:
    """The elements that are open, which decide whether text is prose."""

    def __init__(self) -> None:
        self._stack: list[tuple[str, Role]] = []
        self._counts: Counter[str] = Counter()

    @property
    def role(self) -> Role:
        return self._stack[-1][1] if self._stack else "prose"

    def meet(self, tag: Tag) -> Role:
        """Open or close an element. Returns the role of the tag itself."""
        if tag.closes:
            role = self._close(tag.name) if self._counts[tag.name] else self.role
        else:
            while self._stack and self._is_ended_by(tag):
                self._close(self._stack[-1][0])
            role = self._role_within(tag)
            if not tag.is_void:
                self._stack.append((tag.name, role))
                self._counts[tag.name] += 1
        return "block" if role == "prose" and tag.name not in _INLINE else role

    def _is_ended_by(self, tag: Tag) -> bool:
        name = self._stack[-1][0]
        return tag.name not in _INLINE if name == "p" else tag.name in _ENDED_BY.get(name, ())

    def _role_within(self, tag: Tag) -> Role:
        if self.role == "prose" and not tag.holds_prose:
            return "word" if tag.name in _INLINE else "block"
        is_code = self.role == "block" and any(self._counts[name] for name in NOT_PROSE)
        if self.role == "block" and not is_code and _TRANSLATE_YES.search(tag.source):
            return "prose"
        return self.role

    def _close(self, name: str) -> Role:
        while True:
            closed, role = self._stack.pop()
            self._counts[closed] -= 1
            if closed == name:
                return role


def parse(text: str, elements: Elements | None = None) -> list[Piece]:
    """`elements` has what earlier fragments of the same page left open."""
    pieces, elements = Pieces(text), elements or Elements()
    tokens = _tokens(pieces)
    for token in tokens:
        token.role = elements.meet(tag) if (tag := token.tag) else elements.role
    escape = _as_ascii if _OTHER_CHARSET.search(text) else partial(html.escape, quote=False)
    for is_block, run in groupby(tokens, key=lambda token: token.role == "block"):
        for own in () if is_block else _menu_items(list(run)):
            parts = paired(_items(own), escape)
            end = own[-1].start + len(own[-1].source)
            pieces.add_segment(own[0].start, end, parts, partial(written, escape=escape))
    return pieces.finish()


def _tokens(pieces: Pieces) -> list[_Token]:
    # `close` takes quadratic time on unclosed markup. A last tag flushes the text as well.
    text, tokenizer = pieces.text, _Tokenizer(pieces.text)
    try:
        tokenizer.feed(_SERVER_CODE.sub(_as_one_token, text) + "<br>")
    except AssertionError as error:  # how it refuses an unknown kind of <![
        raise SpecDecError(f"line {tokenizer.getpos()[0]} is not HTML: {error}") from None
    tokens = tokenizer.tokens
    if not tokens or tokens[-1].start != len(text):
        start = tokens[-1].start if tokens else 0
        start = text.find("<", start) if tokens and tokens[-1].kind == "text" else start
        raise SpecDecError(f"a tag, comment or script at line {pieces.line_at(start)} never ends")
    for token, following in pairwise(tokens):
        token.source = text[token.start : following.start]
    return tokens[:-1]


def _as_one_token(code: re.Match[str]) -> str:
    return f"<?{code[0][2:-1].replace('>', ' ')}>"


def _menu_items(run: list[_Token]) -> list[list[_Token]]:
    """Links with no words between them are no sentence, so each is a run of its own."""
    items: list[list[_Token]] = [[]]
    is_in_link = False
    for token in run:
        items[-1].append(token)
        if (tag := token.tag) and tag.name == "a" and token.role == "prose":
            is_in_link = not tag.closes
            items.append([items[-1].pop()] if is_in_link else [])
        elif (
            token.kind == "text" and not is_in_link and _LETTER.search(html.unescape(token.source))
        ):
            return [run]
    return [item for item in items if item]


def _items(run: list[_Token]) -> Iterator[Part | Tag]:
    for role, tokens in groupby(run, key=lambda token: token.role):
        if role == "word":
            source = "".join(token.source for token in tokens)
            is_icon = source[:4].lower() == "<svg"
            yield Markup("point" if is_icon else "word", source)
            continue
        for token in tokens:
            if token.kind == "text":
                yield from _text(token.source)
            else:
                prints = token.source.startswith(("<?=", "<%="))
                yield token.tag or Markup("word" if prints else "point", token.source)


def _text(source: str) -> Iterator[Part]:
    for index, piece in enumerate(_WRAP.split(source)):
        yield from (
            [Markup("wrap", piece)] if index % 2 else with_protected_words(piece, html.unescape)
        )


def _as_ascii(text: str) -> str:
    """Character references suit whatever charset the page declares."""
    return html.escape(text, quote=False).encode("ascii", "xmlcharrefreplace").decode()


FORMAT = Format(lambda text, _: parse(text))
