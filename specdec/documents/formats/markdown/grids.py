"""Pandoc's grid tables. Their borders must line up, so a translated table is drawn again."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from unicodedata import combining, east_asian_width

from specdec.documents.formats.source import LINE_END


@dataclass(frozen=True)
class Grid:
    # Each border, as its stretches between the plus signs.
    borders: list[list[str]]
    # Row by row. Each is a Markdown text, with the line that it starts in, from 0.
    cells: list[tuple[str, int]]
    # A line's end, with the next line's prefix.
    newline: str

    @classmethod
    def of(cls, source: str) -> "Grid | None":
        """None for another kind of table, and for a grid with merged cells."""
        if source[0] != "+" or not (newline := re.search(r"(?:\r\n?|\n)[ \t>]*", source)):
            return None
        lines = [line.lstrip(" \t>").rstrip() for line in LINE_END.split(source)]
        corners = [at for at, mark in enumerate(lines[0]) if mark == "+"]
        rows = [_split(line, corners) for line in lines]
        edges = [index for index, line in enumerate(lines) if line.startswith("+")]
        if not all(rows) or edges[-1] < len(lines) - 1:
            return None
        cells = [
            (_cell([row[column] for row in rows[top + 1 : bottom]]), top + 1)
            for top, bottom in pairwise(edges)
            for column in range(len(corners) - 1)
        ]
        if any("+-" in text and "-+\n" in text for text, _ in cells):  # a grid within a grid
            return None
        return cls([rows[index] for index in edges], cells, newline[0])

    def drawn(self, texts: Sequence[str]) -> str:
        """The table with these texts as its cells. No column gets narrower."""
        size, cells = len(self.borders[0]), [text.split("\n") for text in texts]
        widths = [
            max(len(stretch), *(_width(line) + 2 for cell in cells[column::size] for line in cell))
            for column, stretch in enumerate(self.borders[0])
        ]
        lines = []
        for number, border in enumerate(self.borders):
            grown = [_grown(stretch, width) for stretch, width in zip(border, widths, strict=True)]
            lines.append("+".join(["", *grown, ""]))
            row = cells[number * size : (number + 1) * size]
            for index in range(max(map(len, row), default=0)):
                own = [" " + "".join(cell[index : index + 1]) for cell in row]
                padded = [each + " " * (widths[n] - _width(each)) for n, each in enumerate(own)]
                lines.append("|".join(["", *padded, ""]))
        return self.newline.join(lines)


def _split(line: str, corners: Sequence[int]) -> list[str]:
    """What is between the corners' columns. Nothing, unless the line has a border at each."""
    wanted, found, column = set(corners), [], 0
    for at, mark in enumerate(line):
        found += [at] * (column in wanted and mark == line[0])
        column += _width(mark)
    if len(found) != len(corners) or found[-1] != len(line) - 1:
        return []
    return [line[start + 1 : end] for start, end in pairwise(found)]


def _cell(lines: Sequence[str]) -> str:
    return "\n".join(line.removeprefix(" ").rstrip() for line in lines)


def _grown(stretch: str, width: int) -> str:
    """A longer stretch of border. The colons, which align the column, stay at the ends."""
    return stretch[:1] + ("=" if "=" in stretch else "-") * (width - len(stretch)) + stretch[1:]


def _width(text: str) -> int:
    return sum(0 if combining(each) else 1 + (east_asian_width(each) in "WF") for each in text)
