"""Markdown, as GitHub, MkDocs, Jekyll, Hugo, pandoc, Quarto and MyST read it.

A file does not say which dialect it is in, so the markup of all of them is respected.
"""

import re
from dataclasses import replace

from specdec.documents.formats import Context, Format
from specdec.documents.formats.markdown import fragments
from specdec.documents.formats.markdown.anchors import with_old_anchors
from specdec.documents.formats.markdown.blocks import Block
from specdec.documents.formats.markdown.grids import Grid
from specdec.documents.formats.markdown.inline import Place, add_holes, add_text, markup_of, without
from specdec.documents.formats.markdown.page import RUNNING, Page
from specdec.documents.formats.source import Pieces
from specdec.documents.segments import Field, Missed, Piece

_SENTENCE = re.compile(r"[\s>*_-]*[A-Z][\w*]*(?:[,:]? [a-z]+){4}")
# No document holds a NUL.
_BETWEEN_CELLS = "\0"


def parse(text: str, context: Context) -> list[Piece]:
    return _pieces(Page(text), context, 1)


def structure(text: str) -> object:
    return _structure(Page(text))


def _pieces(page: Page, context: Context, first_line: int) -> list[Piece]:
    text, pieces = page.text, Pieces(page.text, first_line, accounts=True)
    html = fragments.Fragments(pieces, page.masked, context)
    page.front_matter.add_to(pieces, context)
    inner = Place(page.env, context.summarizes)
    places = {"paragraph": replace(inner, starts_line=True), "cell": replace(inner, reserved="|")}
    at = page.front_matter.end
    for block in page.blocks:
        start, end = block.start, block.end
        if "footnote_reference_open" in block.shape:  # the footnote's label
            pieces.keep(at, start)
        if block.kind == "html":
            html.add(start, end)
        elif not html.is_in_prose:
            html.pass_over(text[start:end] if block.kind in RUNNING else "")
            pieces.keep(start, end)
        elif block.kind in RUNNING:
            for first, last in page.texts(block):
                pieces.keep(start, first)
                add_text(pieces, first, last, places.get(block.kind, inner))
                start = last
            pieces.keep(start, end)
        elif block.kind == "layout":
            pieces.replace(start, end, _table(page, block, context, pieces.line_at(start)))
        elif block.shape.endswith("code_block") and _SENTENCE.match(text, start, end):
            # Indented text is code, but some dialect may show this as the body of something.
            pieces.miss(start, end)
        else:
            add_holes(pieces, start, end, page.titles(block), inner)
        at = end
    return pieces.finish()


def _table(page: Page, block: Block, context: Context, line: int) -> Piece:
    source = page.text[block.start : block.end]
    if not (grid := Grid.of(source)):
        return Missed(source, line)
    pieces: list[Piece] = []
    for text, offset in grid.cells:
        pieces += [*_pieces(Page(text, page), context, line + offset), _BETWEEN_CELLS]

    def drawn(cells: str) -> str:
        texts = cells.split(_BETWEEN_CELLS)[:-1]
        return source if texts == [text for text, _ in grid.cells] else grid.drawn(texts)

    return Field(pieces, drawn)


def _structure(page: Page) -> object:
    values = [(value.start, value.end) for value in page.front_matter.values or ()]
    front_matter = without(page.text, 0, page.front_matter.end, values)
    return front_matter, [(block.shape, _markup(page, block)) for block in page.blocks]


def _markup(page: Page, block: Block) -> object:
    text, start, end = page.text, block.start, block.end
    if block.kind == "html":
        return fragments.structure(text[start:end])
    if block.kind == "layout" and (grid := Grid.of(text[start:end])):
        return [_structure(Page(cell, page)) for cell, _ in grid.cells]
    if block.kind not in RUNNING:
        return without(text, start, end, page.titles(block, names=True))
    texts = page.texts(block)
    return without(text, start, end, texts), *(markup_of(text[a:b], page.env) for a, b in texts)


FORMAT = Format(parse, structure, with_old_anchors)
