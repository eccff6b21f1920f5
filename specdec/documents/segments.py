"""What a format makes of a file: pieces that stay as they are, and segments to translate.

`<p>Click <b>Save</b>, {name}.</p>` has three pieces: "<p>", a segment and "</p>". The segment's
parts are "Click ", an open `Markup`, "Save", a close, ", ", a word and ".". Its translation has the
same `Markup` objects, each once and nested as before, among new text.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from specdec.documents.cancel import check_cancelled

# How a word of markup reads in plain text: Unicode's object replacement character.
OBJECT = "\ufffc"

# word: it has a place in the sentence's grammar, as a placeholder or inline code has.
# term: a word that is text, so the format escapes it. Only the translator makes these.
# open, close: around words. Within a segment they nest, and one may lack its partner.
# point: between words, as an image or a comment is.
# break: in the place of a space, as between two subtitles. wrap: the same, but it may be dropped.
Kind = Literal["word", "term", "open", "close", "point", "break", "wrap"]
_READINGS = {"word": OBJECT, "term": OBJECT, "break": " ", "wrap": " "}


@dataclass(frozen=True, eq=False, slots=True)
class Markup:
    kind: Kind
    # What the file gets for it.
    source: str
    # For a break: the author chose it, so it may end a sentence that has no full stop.
    is_hard: bool = False
    # For a word that is a count: the number that the model reads in its place, if one suits best.
    number: int | None = None
    # `source` in pieces, if it holds text of its own, as an image does. That is translated apart,
    # and `Segment.write` gets a copy of this markup with the result as its `source`.
    inner: Sequence["Piece"] = ()

    @property
    def reading(self) -> str:
        return _READINGS.get(self.kind, "")


Part: TypeAlias = str | Markup


def plain_text(parts: Iterable[Part]) -> str:
    return "".join([part if isinstance(part, str) else part.reading for part in parts])


def written(parts: Iterable[Part], escape: Callable[[str], str] = str) -> str:
    """Neighbouring texts are escaped as one, as two harmless halves can make markup."""
    out, text = [], []
    for part in parts:
        if isinstance(part, str) or part.kind == "term":
            text.append(part if isinstance(part, str) else part.source)
        else:
            out += [escape("".join(text)), part.source]
            text.clear()
    return "".join([*out, escape("".join(text))])


def words_of(parts: Iterable[Part]) -> list[str]:
    """A word of markup counts by its source, and not as `OBJECT`."""
    return written(p if is_kind(p, "word", "term") else plain_text([p]) for p in parts).split()


@dataclass(frozen=True, eq=False, slots=True)
class Segment:
    """Running text with inline markup: a paragraph, a heading, a cell, some subtitles."""

    # The file's own spelling, which stays if the translation is no different.
    source: str
    parts: Sequence[Part]
    line: int
    # Spells a translation for its place in the file. None if that cannot be done safely.
    write: Callable[[Sequence[Part]], str | None] = written
    # What a report shows, if `source` is not for people to read.
    shown: str = ""


@dataclass(frozen=True, slots=True)
class Field:
    """Pieces that the file holds as one quoted value."""

    pieces: Sequence["Piece"]
    quote: Callable[[str], str]
    # What the file gets if any of the text had to be kept, where the source would mislead.
    fallback: str | None = None
    # What names this entry of a catalog, in the source and in its translations alike.
    key: str | None = None


@dataclass(frozen=True, slots=True)
class Missed:
    """Words that the format found no way to translate. They stay as they are, and are flagged."""

    source: str
    line: int
    # As for a segment.
    shown: str = ""


Piece: TypeAlias = str | Segment | Field | Missed


def leaves_of(pieces: Iterable[Piece]) -> Iterator[Segment | Missed]:
    for piece in pieces:
        if isinstance(piece, Field):
            yield from leaves_of(piece.pieces)
        elif not isinstance(piece, str):
            yield piece


def shown(leaf: Segment | Missed) -> str:
    return (leaf.shown or leaf.source).strip()


def segments_of(pieces: Iterable[Piece]) -> Iterator[Segment]:
    return (leaf for leaf in leaves_of(pieces) if isinstance(leaf, Segment))


def segments_with_fallback(pieces: Iterable[Piece]) -> Iterator[Segment]:
    for piece in pieces:
        if isinstance(piece, Field):
            own = segments_with_fallback if piece.fallback is None else segments_of
            yield from own(piece.pieces)


def assemble(pieces: Iterable[Piece], texts: Mapping[Segment, str]) -> str:
    """A segment that has no text keeps its source."""

    def spelled(piece: Piece) -> str:
        if isinstance(piece, Field):
            if piece.fallback is None or all(s in texts for s in segments_of(piece.pieces)):
                return piece.quote(assemble(piece.pieces, texts))
            return piece.fallback
        if isinstance(piece, Segment):
            return texts.get(piece, piece.source)
        return piece if isinstance(piece, str) else piece.source

    return "".join(map(spelled, pieces))


def cut(parts: Iterable[Part], ranges: Iterable[tuple[int, int]]) -> list[list[Part]]:
    """Split at ranges of the plain text, into what is before the first, in it, after it, and so on.

    An opening tag at a range's start, and a closing tag at its end, go inside the range.
    """
    edges = [edge for each in ranges for edge in each][::-1]
    out: list[list[Part]] = [[]]
    at = 0

    def pass_an_edge() -> None:
        check_cancelled()
        edges.pop()
        before, moved = out[-1], []
        while len(out) % 2 and before and is_kind(before[-1], "open"):
            moved.append(before.pop())
        out.append(moved[::-1])

    for part in parts:
        if isinstance(part, str):
            first = 0
            while edges and edges[-1] < at + len(part):
                if first < (end := edges[-1] - at):
                    out[-1].append(part[first:end])
                first = end
                pass_an_edge()
            out[-1] += [part[first:]] if part else []
            at += len(part)
            continue
        is_inside = not len(out) % 2
        while edges and edges[-1] == at and (part.reading or (is_inside and part.kind != "close")):
            pass_an_edge()
            is_inside = not is_inside
        out[-1].append(part)
        at += len(part.reading)
    while edges:
        pass_an_edge()
    return out


def spliced(text: str, edits: Iterable[tuple[int, int, str]]) -> str:
    """Each edit is a start, an end and the new text for that range. The edits are in order."""
    pieces, at = [], 0
    for start, end, new in edits:
        pieces += [text[at:start], new]
        at = end
    return "".join([*pieces, text[at:]])


def is_kind(part: Part, *kinds: Kind) -> bool:
    return isinstance(part, Markup) and part.kind in kinds
