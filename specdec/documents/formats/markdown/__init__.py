"""Markdown, as GitHub, MkDocs, Jekyll, Hugo, pandoc, Quarto and MyST read it.

A file does not say which dialect it is in, so the markup of all of them is respected.
"""

import re
from dataclasses import replace

from specdec.documents.formats import Context, Format
from specdec.documents.formats.markdown import fragments
from specdec.documents.formats.markdown.anchors import with_old_anchors
from specdec.documents.formats.markdown.blocks import Block
from specdec.documents.formats.markdown.inline import Place, add_holes, add_text, markup_of, without
from specdec.documents.formats.markdown.page import RUNNING, Page
from specdec.documents.formats.source import Pieces
from specdec.documents.segments import Missed, Piece

_SENTENCE = re.compile(r"\s*[A-Z][a-z]*(?:,? [a-z]+){4}")


def parse(text: str, context: Context) -> list[Piece]:
    page, pieces = Page(text), Pieces(text, accounts=True)
    html = fragments.Fragments(pieces, page.masked, context)
    page.front_matter.add_to(pieces, context)
    inner = Place(page.env, context.summarizes)
    places = {"paragraph": replace(inner, starts_line=True), "cell": replace(inner, reserved="|")}
    at, before = page.front_matter.end, ""
    for block in page.blocks:
        start, end = block.start, block.end
        if "footnote_reference_open" in block.shape:  # its label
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
        elif block.kind == "layout" or _may_be_prose(text, block, before):
            pieces.replace(start, end, Missed(text[start:end], pieces.line_at(start)))
        else:
            add_holes(pieces, start, end, page.titles(block), inner)
        at, before = end, block.kind
    return pieces.finish()


def structure(text: str) -> object:
    page = Page(text)
    values = page.front_matter.values or ()
    front_matter = without(text, 0, page.front_matter.end, [(v.start, v.end) for v in values])
    return front_matter, [(block.shape, _markup(page, block)) for block in page.blocks]


def _markup(page: Page, block: Block) -> object:
    text, start, end = page.text, block.start, block.end
    if block.kind == "html":
        return fragments.structure(text[start:end])
    if block.kind == "layout":
        return None
    if block.kind not in RUNNING:
        return without(text, start, end, page.titles(block, names=True))
    texts = page.texts(block)
    return without(text, start, end, texts), *(markup_of(text[a:b], page.env) for a, b in texts)


def _may_be_prose(text: str, block: Block, before: str) -> bool:
    """Indented text is code, but after a marker or a tag some dialect may show it as a body."""
    is_indented = block.shape.endswith("code_block") and before in ("marker", "html")
    return is_indented and bool(_SENTENCE.match(text, block.start, block.end))


FORMAT = Format(parse, structure, with_old_anchors)
