"""One column of a CSV or TSV file. The `csv` module cannot say where a field is, so this does."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import islice

from specdec.documents.formats import Format
from specdec.documents.formats import text as plain
from specdec.documents.formats.source import Pieces
from specdec.documents.segments import Field, Piece, Segment
from specdec.errors import SpecDecError

_DELIMITERS = "\t,;|"
# Exports put a title, or Excel's `sep=;`, above the header.
_MOST_TITLE_ROWS = 20
_FORMULA_STARTS = ("=", "+", "-", "@")

Row = list[re.Match[str]]


def parse(text: str, column: str | None) -> list[Piece]:
    pieces = Pieces(text)
    if not text.strip():
        return pieces.finish()
    delimiter, header, index = _header(pieces, column)
    for row in _rows(pieces, delimiter, header[-1].end()):
        line = pieces.line_at(row[0].start())
        if any(map(_value, row[len(header) :])):
            raise SpecDecError(f"line {line} has {len(row)} fields, and the header {len(header)}")
        if index < len(row) and not (value := _value(row[index])).startswith("="):
            inner = plain.parse(value)
            inner = [replace(p, line=line) if isinstance(p, Segment) else p for p in inner]
            quote = partial(_quoted, row[index], delimiter)
            pieces.replace(*row[index].span(), Field(inner, quote))
    return pieces.finish()


def _header(pieces: Pieces, column: str | None) -> tuple[str, Row, int]:
    """The delimiter, the first row that names the column, and the column's index in it."""
    if not isinstance(column, str | None):
        raise SpecDecError(f"--column must be a name, not {column!r}")
    tops = {each: _top_rows(pieces, each) for each in _DELIMITERS}
    found = [
        (delimiter, row, names)
        for delimiter, rows in tops.items()
        for index, row in enumerate(rows)
        if all(_width(title) < _width(row) for title in rows[:index])
        if column is not None and _key(column) in (names := [_key(_value(f)) for f in row])
    ]
    if column is None or not found:
        widest = max((row for rows in tops.values() for row in rows[:3]), key=len, default=[])
        listed = ", ".join(repr(_value(field).strip()[:40]) for field in widest[:20])
        problem = (
            "name the column with --column" if column is None else f"there is no column {column!r}"
        )
        raise SpecDecError(f"{problem}; the header has {listed}")
    # In a file of one column every delimiter finds it, and the first is the least likely in text.
    delimiter, row, names = min(found, key=lambda each: (each[1][0].start(), -len(each[1])))
    if names.count(_key(column)) > 1:
        raise SpecDecError(f"there are two columns named {column!r}")
    return delimiter, row, names.index(_key(column))


def _key(name: str) -> str:
    return name.strip().casefold()


def _width(row: Row) -> int:
    return sum(bool(_value(field).strip()) for field in row)


def _top_rows(pieces: Pieces, delimiter: str) -> list[Row]:
    rows = []
    try:
        for row in islice(_rows(pieces, delimiter), _MOST_TITLE_ROWS + 1):
            rows += [row] if not row[0].string.startswith("sep=", row[0].start()) else []
    except SpecDecError:  # with the right delimiter, `parse` meets it again
        pass
    return rows


def _rows(pieces: Pieces, delimiter: str, at: int = 0) -> Iterator[Row]:
    text, other = pieces.text, f"[^{delimiter}\\r\\n]"
    field = re.compile(f'(?P<lead> *)"(?P<quoted>[^"]*(?:""[^"]*)*)" *(?!{other})|{other}*')
    row: Row = []
    while at <= len(text):
        row.append(found := field.match(text, at))  # type: ignore[arg-type]
        assert found
        # Many TSV files quote nothing, so there a quotation mark can be text.
        if found["quoted"] is None and found[0].startswith('"') and delimiter != "\t":
            raise SpecDecError(f"a quoted field at line {pieces.line_at(at)} does not end properly")
        at = found.end() + 1
        if not text.startswith(delimiter, found.end()):
            yield from [row] if len(row) > 1 or found[0] else []
            row = []


def _value(field: re.Match[str]) -> str:
    return field[0] if field["quoted"] is None else field["quoted"].replace('""', '"')


def _quoted(field: re.Match[str], delimiter: str, value: str) -> str:
    if value == _value(field):
        return field[0]
    if value.lstrip().startswith(_FORMULA_STARTS):  # a spreadsheet would run it
        value = f"'{value}"
    # A file of one column does not show its delimiter.
    is_alone = delimiter not in field.string[max(field.start() - 1, 0) : field.end() + 1]
    special = r'[\t\r\n]|\A *"' if delimiter == "\t" and not is_alone else f'[{delimiter},"\\r\\n]'
    if delimiter == ";":
        special = '[;"\\r\\n]'
    if field["quoted"] is None and not re.search(special, value):
        return value
    return (field["lead"] or "") + '"' + value.replace('"', '""') + '"'


FORMAT = Format(lambda text, context: parse(text, next(iter(context.columns), None)))
