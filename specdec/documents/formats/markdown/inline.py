"""Running text as a segment's parts, and translated parts as Markdown again.

A translation is parsed before it is used, as its words decide whether `*` or `[` is markup.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, pairwise

from markdown_it.common.utils import unescapeAll

from specdec.documents.formats.markdown import escapes, templates
from specdec.documents.formats.markdown.blocks import shapes
from specdec.documents.formats.markdown.fragments import inline_tag
from specdec.documents.formats.markdown.tokens import ATTRIBUTES, Env, Span, spans
from specdec.documents.formats.source import LINE_END, Pieces, joined, paired
from specdec.documents.formats.tag import Tag
from specdec.documents.segments import Kind, Markup, Part, Piece, is_kind, written
from specdec.documents.sentences import Range
from specdec.documents.spans import with_protected_words

# A line's end, with the next line's prefix.
_NEWLINE = re.compile(r"(?:\r\n?|\n)[ \t>]*")
_BREAK = re.compile(rf"((?<![ \t])[ \t]*{_NEWLINE.pattern})")
# A line that starts like this is no part of the sentence before it.
_LABEL = re.compile(r"\*\*[^*\r\n]{1,40}(?::\*\*|\*\*:)")
_ATTRIBUTES = re.compile(ATTRIBUTES)
_EMPHASIS = ("em", "strong", "s")
_KINDS: dict[str | int, Kind] = {1: "open", -1: "close", "point": "point", "hardbreak": "break"}
# By the mark before a hole: what would end the hole.
_ENDED_BY = {"[": "[]", "(": "()", '"': '"', "'": "'"}


@dataclass(frozen=True, slots=True)
class Place:
    """Where running text stands."""

    env: Env
    summarizes: bool = False
    # Whether a block could begin where the text does.
    starts_line: bool = False
    # The marks that a translation may not add.
    reserved: str = ""


def add_text(pieces: Pieces, start: int, end: int, place: Place) -> None:
    inline = _Inline(pieces.text[start:end], place)
    pieces.add_segment(start, end, inline.parts(pieces.line_at(start)), inline.write)


def add_holes(pieces: Pieces, start: int, end: int, holes: Iterable[Range], place: Place) -> None:
    """Keep a stretch of markup, apart from the text in its `holes`."""
    for first, last in () if place.summarizes else holes:
        reserved = place.reserved + _ENDED_BY.get(pieces.text[first - 1], "")
        pieces.keep(start, first)
        add_text(pieces, first, last, replace(place, starts_line=False, reserved=reserved))
        start = last
    pieces.keep(start, end)


def without(source: str, start: int, end: int, holes: Iterable[Range]) -> str:
    edges = [start, *(edge for hole in holes for edge in hole), end]
    return "".join(source[first:last] for first, last in zip(edges[::2], edges[1::2], strict=True))


def spans_of(source: str, env: Env) -> Iterator[Span]:
    return spans(_NEWLINE.sub(lambda end: "\n".ljust(len(end[0])), templates.masked(source)), env)


def markup_of(source: str, env: Env) -> list[tuple[str, int]]:
    """All that the text renders as, apart from its words and their order."""
    found: Counter[str] = Counter()
    # A heading's name changes with the heading.
    for span in spans_of(source, {**env, "headings": ()}):
        own = _spelling(span, source)
        own = without(own, 0, len(own), _holes(span))
        if span.type in _EMPHASIS:
            own = _tag(span.type, span.nesting < 0)
        elif span.type == "html_inline" and isinstance(tag := Tag.of(own), Tag):
            own = _tag(tag.name, tag.closes)
        elif span.type == "pair" and own.startswith("]["):
            own = "][]"
        # Masks that touch are one span.
        found.update(own if span.type in ("word", "statement") else [own])
    return sorted(found.items())


@dataclass(frozen=True, slots=True)
class _Inline:
    source: str
    place: Place

    def parts(self, line: int) -> list[Part]:
        return paired(_joined(self._items(line)), _mildly_escaped, lone="word")

    def write(self, parts: Sequence[Part]) -> str | None:
        source, env = self.source, self.place.env
        before = self.parts(0)
        text = "".join(part for part in before if isinstance(part, str))
        markup = " ".join(part.source for part in before if isinstance(part, Markup))
        translation = "".join(part for part in parts if isinstance(part, str))
        settled = escapes.spellings(source, markup, text, translation)
        settled |= escapes.for_stray_brackets(text, translation)
        wanted = markup_of(source, env)
        unwrapped = [" " if is_kind(part, "wrap") else part for part in parts]
        tagged = list(_with_tags(unwrapped))
        mild, firm, harsh = escapes.MARKS
        for each, marks in ((parts, mild), (unwrapped, firm), (tagged, mild), (tagged, harsh)):
            reserved = [mark for mark in self.place.reserved if marks is firm or mark not in text]
            escape = partial(escapes.spelled, marks=marks, settled=settled, reserved=reserved)
            output = self._lines(each, escape)
            if markup_of(output, env) == wanted and self._shapes(output) == self._shapes(source):
                return output
        return None

    def _lines(self, parts: Sequence[Part], escape: partial[str]) -> str:
        """No line may begin a block. A wrap before such a line is dropped."""
        ends = [i for i, p in enumerate(parts) if _ends_line(p)]
        out: list[str] = []
        for before, end in pairwise([-1, *ends, len(parts)]):
            line = written(parts[before + 1 : end], escape)
            if before < 0:
                is_new = self.place.starts_line and not escapes.starts_a_block(self.source)
                out.append(escapes.as_no_block(line) if is_new else line)
            elif is_kind(parts[before], "wrap") and escapes.starts_a_block(line):
                out += [" ", line]
            else:
                out += [written([parts[before]]), escapes.as_no_block(line)]
        return "".join(out)

    def _shapes(self, text: str) -> list[str]:
        if not self.place.starts_line or (text[:1].isalpha() and not LINE_END.search(text)):
            return ["paragraph_open inline"]
        return list(shapes(_NEWLINE.sub("\n", templates.masked(text))))

    def _items(self, line: int) -> Iterator[Part | Tag]:
        source, at = self.source, 0
        for span in spans_of(source, self.place.env):
            yield from self._text(at, span.start)
            own, at = source[span.start : span.end], span.end
            if span.type == "statement":
                yield from templates.items(own)
            elif span.type == "html_inline":
                yield Tag.of(own) if self.place.summarizes else inline_tag(own, line)
            else:
                yield self._markup(span, line)
        yield from self._text(at, len(source))

    def _text(self, at: int, end: int) -> Iterator[Part]:
        for index, piece in enumerate(_BREAK.split(self.source[at:end])):
            at += len(piece)
            if index % 2 == 0:
                yield from with_protected_words(piece, unescapeAll)
            elif piece.startswith("  "):
                yield Markup("break", piece, is_hard=True)
            else:
                yield Markup("wrap", piece, is_hard=bool(_LABEL.match(self.source, at)))

    def _markup(self, span: Span, line: int) -> Markup:
        own = _spelling(span, self.source)
        kind = _KINDS.get(span.nesting or span.type, "word")
        if span.type == "image" and self.place.summarizes:
            kind = "point"
        inner: Sequence[Piece] = ()
        if span.holes and not self.place.summarizes:
            pieces = Pieces(own, line)
            add_holes(pieces, 0, len(own), _holes(span), self.place)
            inner = pieces.finish()
        return Markup(kind, own, is_hard=kind == "break", inner=inner)


def _joined(items: Iterable[Part | Tag]) -> Iterator[Part | Tag]:
    """Join markup that must not come apart, such as a link and its attributes."""
    run: list[Markup] = []
    kind: Kind = "word"
    for item in chain(items, [""]):
        if run and isinstance(item, Markup) and (both := _joined_kind(kind, item)):
            run.append(item)
            kind = both
            continue
        yield from [joined(kind, run)] if len(run) > 1 else run
        run = [item] if isinstance(item, Markup) else []
        if run:
            kind = run[0].kind
        elif item:
            yield item


def _joined_kind(kind: Kind, following: Markup) -> Kind | None:
    if following.kind == "word" and (kind == "word" or _ATTRIBUTES.match(following.source)):
        return kind if kind in ("word", "close") else None
    return "word" if (kind, following.kind) == ("open", "close") else None


def _holes(span: Span) -> list[Range]:
    return [(start - span.start, end - span.start) for start, end in span.holes]


def _spelling(span: Span, source: str) -> str:
    """A reference that is named by its text gets that name, as the text is going to change."""
    own = source[span.start : span.end]
    if not span.name:
        return own
    return f"{own.removesuffix('[]')}[{_NEWLINE.sub(' ', source[slice(*span.name)])}]"


def _tag(name: str, closes: bool) -> str:
    return f"<{'/' * closes}{name}>"


def _with_tags(parts: Iterable[Part]) -> Iterator[Part]:
    """A tag is markup wherever it stands, and so is the fallback for `*`."""
    names = {"*": "em", "_": "em", "**": "strong", "__": "strong", "~~": "s"}
    for part in parts:
        if isinstance(part, Markup) and is_kind(part, "open", "close") and part.source in names:
            part = Markup(part.kind, _tag(names[part.source], part.kind == "close"))
        yield part


def _ends_line(part: Part) -> bool:
    return isinstance(part, Markup) and part.reading == " " and bool(LINE_END.search(part.source))


def _mildly_escaped(text: str) -> str:
    return escapes.spelled(text, escapes.MARKS[0], {}, "")
