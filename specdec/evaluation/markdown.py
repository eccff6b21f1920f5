"""Markdown tables of measurements."""

from collections.abc import Mapping

# A table's cells, by their headings.
Row = dict[str, str]


def markdown(rows: list[Row]) -> str:
    """A table whose headings are the rows' keys. All columns but the first are right-aligned."""
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    first, *widths = (max(2, *map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    cells = ([name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)


def number(value: float | None, decimals: int = 2) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def settings_given(options: Mapping[str, object]) -> list[str]:
    return [f"{name}={value!r}" for name, value in options.items() if value not in (None, "")]
