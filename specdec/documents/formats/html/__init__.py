"""HTML, whole or a fragment. A segment is a run of text and inline tags between other tags."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby

from specdec.documents.formats import Context, Format
from specdec.documents.formats.html import attributes
from specdec.documents.formats.html.elements import Elements
from specdec.documents.formats.html.encoding import declared_encoding, declared_in, encode
from specdec.documents.formats.html.text import as_ascii, escape, parts_of, unescape
from specdec.documents.formats.html.tokens import WORD_BREAK, Token, tokens
from specdec.documents.formats.source import Pieces, joined, paired
from specdec.documents.formats.tag import Tag
from specdec.documents.segments import Markup, Part, Piece, plain_text, written

_LETTER = re.compile(r"[^\W\d_]")
_RUNNING_WORDS = re.compile(r"\s[^\W\d_]+\s+[^\W\d_]+[\s,.]")


def parse(
    text: str, context: Context, elements: Elements | None = None, first_line: int = 1
) -> list[Piece]:
    """`elements` has what earlier fragments of the same page left open."""
    pieces, elements = Pieces(text, first_line), elements or Elements("en")
    # Text that comes from no file may be saved in any encoding, whatever it declares.
    is_unsafe = not context.encoding and declared_in(text) not in (None, "utf-8")
    spell = (lambda text: as_ascii(escape(text))) if is_unsafe else escape

    def opened(token: Token) -> Token:
        if not token.tag or token.tag.closes or context.summarizes:
            return token
        languages = elements.language, context.target_lang
        inner = attributes.translatable(
            token.element, pieces.line_at(token.start), languages, spell
        )
        return token._replace(tag=replace(token.tag, inner=inner)) if inner else token

    for is_block, run in groupby(map(opened, tokens(text, elements)), key=_is_block):
        if is_block:
            _add_blocks(pieces, run)
        else:
            _add_sentences(pieces, list(run), spell)
    return pieces.finish()


def structure(text: str) -> list[object]:
    """The blocks in order, each with its inline markup in any order, and the text that stays."""
    found: list[object] = []
    for is_block, run in groupby(tokens(text, Elements(), True), key=_is_block):
        shapes = [shape for token in run if (shape := _shape(token))]
        found += shapes if is_block else [sorted(shapes)] * bool(shapes)
    return found


def _is_block(token: Token) -> bool:
    return token.role == "block"


def _shape(token: Token) -> str:
    """A token without what a translation may change in it."""
    if not (tag := token.tag):
        return "" if token.kind == "text" and token.role == "prose" else token.source
    return attributes.shape(tag)


def _add_blocks(pieces: Pieces, run: Iterable[Token]) -> None:
    for token in run:
        if token.tag and token.tag.inner:
            pieces.replace(token.start, token.end, *token.tag.inner)
        elif _hides_prose(token):
            pieces.miss(token.start, token.end)


def _hides_prose(token: Token) -> bool:
    """Whether text stays as it is for a reason that the user may not know of."""
    if tag := token.tag:
        return tag.name in ("html", "body") and tag.translates is False
    if token.kind == "cut":
        return bool(_RUNNING_WORDS.search(token.source))
    return token.kind == "text" and token.element.is_unclosed and _has_letters(token)


def _has_letters(token: Token) -> bool:
    return bool(_LETTER.search(unescape(WORD_BREAK.sub("", token.source))))


def _add_sentences(pieces: Pieces, run: Sequence[Token], spell: Callable[[str], str]) -> None:
    for own in _menu_items(run):
        parts = list(_with_gaps(paired(_items(own), spell)))
        pieces.add_segment(own[0].start, own[-1].end, parts, partial(written, escape=spell))


def _menu_items(run: Sequence[Token]) -> list[Sequence[Token]]:
    """Links with no words between them are no sentence, so each link is a separate run."""
    items: list[list[Token]] = [[]]
    is_in_link = False
    for token in run:
        items[-1].append(token)
        if (tag := token.tag) and tag.name == "a" and token.role == "prose":
            is_in_link = not tag.closes
            items.append([items[-1].pop()] if is_in_link else [])
        elif (
            token.kind == "text"
            and token.role != "point"
            and not is_in_link
            and _has_letters(token)
        ):
            return [run]
    return [item for item in items if item]


def _items(run: Sequence[Token]) -> Iterator[Part | Tag]:
    for role, group in groupby(run, key=lambda token: token.role):
        if role == "prose":
            for token in group:
                yield from [token.tag] if token.tag else parts_of(token)
        else:
            kept = [t.tag.markup("point") if t.tag else Markup("point", t.source) for t in group]
            yield joined("word" if role == "word" else "point", kept)


def _with_gaps(parts: Sequence[Part]) -> Iterator[Part]:
    """A picture or a field parts the words on its two sides, as a line break does."""
    for before, part, after in zip(["", *parts], parts, [*parts[1:], ""], strict=False):
        if isinstance(part, Markup) and part.kind == "point" and part.source[1:2].isalpha():
            edges = plain_text([before])[-1:], plain_text([after])[:1]
            if all(map(str.isalnum, edges)):
                part = replace(part, kind="break", is_hard=True)
        yield part


FORMAT = Format(parse, structure, declared_encoding=declared_encoding, encode=encode)
