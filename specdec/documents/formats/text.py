"""Plain text: a paragraph on one line, or hard-wrapped. Other formats use it for their values."""

import re
from collections.abc import Callable, Iterator
from functools import partial

from specdec.documents.formats import Format, icu
from specdec.documents.formats.source import Pieces, lines_of, paired, text_and_tags
from specdec.documents.formats.wrapping import GAP, Row, paragraphs, wrapped
from specdec.documents.segments import Part, Piece, written

# Past this many lines, a block ends wherever no paragraph can go on, which bounds the memory.
_LONG_BLOCK = 100


def parse(
    text: str,
    escape: Callable[[str], str] = str,
    first_line: int = 1,
    language: str | None = None,
    read: Callable[[str], list[Part]] | None = None,
) -> list[Piece]:
    """`language` is the target's, for ICU's plurals. `read` finds the markup of a dialect."""
    pieces, read = Pieces(text, first_line), read or _parts
    if "</" in text:
        escape = partial(_without_tags, escape)
    # A table calls this for each cell, and a writer for each would take more memory than its text.
    write = written if escape is str else partial(written, escape=escape)
    for block in _blocks(text):
        for rows, width in paragraphs(block):
            first, line = rows[0], rows[0].line
            start = line.start + len(first.prefix)
            if icu.CHOICE.search(line.text):
                start = line.start + len(first.indent)
                source = text[start : line.stop]
                message = icu.parse(source, pieces.line_at(start), language, escape)
                pieces.replace(start, line.stop, message)
            elif len(rows) == 1:
                for index, cell in enumerate(GAP.split(text[start : line.stop])):
                    if not index % 2:
                        pieces.add_segment(start, start + len(cell), read(cell), write)
                    start += len(cell)
            else:
                bodies = [text[start : line.stop].rstrip(), *(row.body for row in rows[1:])]
                joined = re.sub(r"(?<=\w-)\n(?=\w)", "", "\n".join(bodies)).replace("\n", " ")
                wrap = partial(wrapped, escape, first, rows[1].indent, width)
                pieces.add_segment(start, rows[-1].line.start + rows[-1].width, read(joined), wrap)
    return pieces.finish()


def spelled(source: str, value: str, quote: Callable[[str], str], translation: str) -> str:
    """For a `Field`: a value that has not changed keeps the file's own spelling."""
    return source if translation == value else quote(translation)


def _rows(text: str) -> Iterator[Row]:
    """An ICU message over several lines is one row."""
    return map(Row.of, icu.joined(lines_of(text), text))


def _blocks(text: str) -> Iterator[list[Row]]:
    """Runs of lines with text."""
    block: list[Row] = []
    for row in _rows(text):
        if icu.CHOICE.search(row.line.text):  # a message stands alone
            yield from filter(None, [block, [row]])
            block = []
            continue
        if block and (not row.body or (len(block) > _LONG_BLOCK and block[-1].is_never_full(row))):
            yield block
            block = []
        block += [row] if row.body else []
    yield from [block] if block else []


def _parts(text: str) -> list[Part]:
    return paired(text_and_tags(text), lone="word")


def _without_tags(escape: Callable[[str], str], text: str) -> str:
    """Text that has tags is going to be read as HTML, so the model may add none."""
    return escape(re.sub("<(?=[A-Za-z/!?])", "&lt;", text))


def _structure(text: str) -> object:
    """The blank lines, each block's indentation and bullet, and the tabs between columns.

    Wrapping moves the other line ends. A number is left out, as a date can start with "1.".
    """
    found, is_first = [], True
    for row in _rows(text):
        if is_first or not row.body:
            found += ["\n", row.indent, "" if row.marker[:1].isalnum() else row.marker]
        if not icu.CHOICE.search(row.body):  # a plural gets the branches that its language needs
            found += ["\t"] * row.body.count("\t")
        is_first = not row.body
    return found


FORMAT = Format(lambda text, context: parse(text, language=context.target_lang), _structure)
