"""Word, PowerPoint and Excel files. A segment is a paragraph, or the text of a cell."""

from collections.abc import Iterator
from functools import partial

from specdec.documents.formats import Container, Context, Format
from specdec.documents.formats.office import package
from specdec.documents.formats.office.carrying import carried
from specdec.documents.formats.office.language import in_language
from specdec.documents.formats.office.reader import Reader
from specdec.documents.formats.office.structure import structure
from specdec.documents.formats.office.workbook import needed_texts
from specdec.documents.segments import Markup, Piece, Segment, segments_of


def format_for(context: Context) -> Format:
    container = Container(package.unpack, package.pack, package.MOST_BYTES)
    finish = partial(in_language, context.target_lang)
    return Format(_parse, structure, finish, container=container, carried=carried)


def _parse(text: str, context: Context) -> list[Piece]:
    parts = package.parts_of(text)
    reader = Reader(needed_texts(parts), context.summarizes)
    pieces: list[Piece] = []
    for name, xml in parts.items():
        root, links = package.tree_of(name, xml), package.links_of(name, parts)
        own = reader.pieces(root, links)
        if context.summarizes:  # the first part is the body
            return list(_with_text_boxes(own))
        pieces += [package.heading(name), *own]
    return pieces


def _with_text_boxes(pieces: list[Piece]) -> Iterator[Segment]:
    for segment in segments_of(pieces):
        yield segment
        for part in segment.parts:
            yield from _with_text_boxes(list(part.inner)) if isinstance(part, Markup) else ()
