"""Columns of a CSV or TSV file. The `csv` module is not used, as it gives no field's offset."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache, partial
from itertools import islice
from typing import NamedTuple

from specdec.documents.cancel import check_cancelled
from specdec.documents.formats import Context, Format
from specdec.documents.formats import text as plain
from specdec.documents.formats.bom import encode_with_bom
from specdec.documents.formats.source import Pieces
from specdec.documents.segments import Field, Piece
from specdec.errors import SpecDecError, option

_DELIMITERS = "\t,;|"
# Exports put a title, or Excel's `sep=;`, above the header.
_MOST_TITLE_ROWS = 20
_FORMULA_STARTS = ("=", "+", "-", "@")

Row = list[re.Match[str]]


class _Quoting(NamedTuple):
    """How a cell is written. Cells that are alike share one, to save memory."""

    delimiter: str
    is_alone: bool
    is_quoted: bool
    # The source's first character, if a formula can start with it.
    sign: str

    def written(self, value: str) -> str:
        start = value.lstrip()[:1]
        if start in _FORMULA_STARTS and start != self.sign:  # a spreadsheet would run it
            value = f"'{value}"
        if self.is_quoted or self.needs_quotes(value):
            return '"' + value.replace('"', '""') + '"'
        return value

    def needs_quotes(self, value: str) -> bool:
        if self.delimiter == "\t" and not self.is_alone:  # many readers of TSV know no quotes
            return bool(re.search(r'[\t\r\n]|\A *"', value))
        # A file of one column does not show its delimiter.
        return bool(re.search(f'[{self.delimiter}{"," * self.is_alone}"\\r\\n]', value))


def format_for(context: Context) -> Format:
    return Format(_parse, partial(_structure, context.columns), encode=_encode)


def _parse(text: str, context: Context) -> list[Piece]:
    pieces = Pieces(text)
    if not text.strip():
        return pieces.finish()
    delimiter, header, indices = _header(pieces, context.columns)
    shared = cache(lambda quoting: quoting.written)
    for row in _rows(pieces, delimiter, header[-1].end()):
        line = pieces.line_at(row[0].start())
        if any(map(_value, row[len(header) :])):
            raise SpecDecError(f"line {line} has {len(row)} fields, and the header {len(header)}")
        for field in (row[index] for index in indices if index < len(row)):
            value, is_quoted = _value(field), field["quoted"] is not None
            if not (start := value.lstrip()[:1]) or start == "=":
                continue
            quoting = _Quoting(
                delimiter, len(header) == 1, is_quoted, start * (start in _FORMULA_STARTS)
            )
            quote = shared(quoting)
            if not is_quoted and quoting.needs_quotes(value):
                quote = partial(plain.spelled, value, value, quoting.written)
            inner = tuple(plain.parse(value, first_line=line, language=context.target_lang))
            pieces.replace(*field.span("whole" if is_quoted else 0), Field(inner, quote))
    return pieces.finish()


def _structure(columns: Sequence[str], text: str) -> object:
    """Each row's other cells, and which of its translated cells are empty."""
    pieces = Pieces(text)
    delimiter, header, indices = _header(pieces, columns)
    return [
        hash(tuple(bool(_value(f)) if i in indices else f[0] for i, f in enumerate(row)))
        for row in _rows(pieces, delimiter, header[-1].end())
    ]


def _encode(source: str, output: str, encoding: str) -> bytes:
    # Excel ignores UTF-8's BOM before a `sep=` line.
    has_hint = source.lower().lstrip('"').startswith("sep=")
    return encode_with_bom(source, output, encoding, "utf-16-le" if has_hint else "utf-8")


def _header(pieces: Pieces, columns: Sequence[str]) -> tuple[str, Row, list[int]]:
    """The delimiter, the first row that names all the columns, and their indices from the left."""
    for column in columns:
        if not isinstance(column, str):
            raise SpecDecError(f"{option('column')} must be a name, not {column!r}")
    tops = {each: _top_rows(pieces, each) for each in _DELIMITERS}
    found = [
        (delimiter, row, names)
        for delimiter, rows in tops.items()
        for index, row in enumerate(rows)
        if all(_width(title) < _width(row) for title in rows[:index])
        if columns and set(map(_key, columns)) <= set(names := _names(row))
    ]
    if not found:
        widest = max((row for rows in tops.values() for row in rows[:3]), key=len, default=[])
        listed = ", ".join(repr(_value(field).strip()[:40]) for field in widest[:20])
        lacking = [column for column in columns if _key(column) not in _names(widest)] or columns
        problem = f"name the column with {option('column')}"
        if columns:
            problem = f"there is no column {lacking[0]!r}"
        raise SpecDecError(f"{problem}; the header has {listed}")
    # In a file of one column every delimiter finds it, and the first is the least likely in text.
    delimiter, row, names = min(found, key=lambda each: (each[1][0].start(), -len(each[1])))
    for column in columns:
        if names.count(_key(column)) > 1:
            raise SpecDecError(f"there are two columns named {column!r}")
    return delimiter, row, sorted({names.index(_key(column)) for column in columns})


def _key(name: str) -> str:
    return name.strip().casefold()


def _names(row: Row) -> list[str]:
    return [_key(_value(field)) for field in row]


def _width(row: Row) -> int:
    return sum(map(bool, _names(row)))


def _top_rows(pieces: Pieces, delimiter: str) -> list[Row]:
    rows = []
    with suppress(SpecDecError):  # with the right delimiter, `_parse` meets the error again
        for row in islice(_rows(pieces, delimiter), _MOST_TITLE_ROWS + 1):
            rows += [row] if not _names(row)[0].startswith("sep=") else []
    return rows


def _rows(pieces: Pieces, delimiter: str, at: int = 0) -> Iterator[Row]:
    text, other = pieces.text, f"[^{delimiter}\\r\\n]"
    field = re.compile(f' *(?P<whole>"(?P<quoted>[^"]*+(?:""[^"]*+)*+)") *(?!{other})|{other}*')
    row: Row = []
    while at <= len(text):
        check_cancelled()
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
