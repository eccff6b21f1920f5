"""Word's fields: an instruction, such as `PAGEREF`, and the result that Word last made of it."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass

from specdec.documents.formats.tag import names
from specdec.documents.formats.xmltree import Element

# The result of these is the document's own prose. That of any other is data, or a citation.
_OF_PROSE = names("HYPERLINK REF STYLEREF TOC INDEX FORMTEXT TITLE SUBJECT SHAPE")


@dataclass
class Field:
    """Three marks in the row of runs delimit it, and they may be in different paragraphs."""

    begin: Element
    instruction: str = ""
    separator: Element | None = None
    end: Element | None = None


class Fields:
    def __init__(self, root: Element) -> None:
        self.by_begin = {field.begin: field for field in _fields_in(root)}
        # The edges of the ranges that hold no prose, in order.
        self._edges: list[int] = []
        for field in self.by_begin.values():
            last = field.end and ((holds_prose(field.instruction) and field.separator) or field.end)
            if last and field.begin.start >= (self._edges or [0])[-1]:
                self._edges += [field.begin.start, last.end]

    def keeps(self, element: Element) -> bool:
        """Whether the element is in an instruction, or in a result that is no prose."""
        return bisect_right(self._edges, element.start) % 2 == 1


def name_of(instruction: str) -> str:
    return next(iter(instruction.upper().split()), "")


def holds_prose(instruction: str) -> bool:
    return name_of(instruction) in _OF_PROSE


def _fields_in(root: Element) -> Iterator[Field]:
    stack: list[Field] = []
    for element in root.all("w:fldChar", "w:instrText"):
        kind = element.get("fldCharType")
        if kind == "begin":
            stack.append(Field(element))
            yield stack[-1]
        elif stack and kind == "separate":
            stack[-1].separator = element
        elif stack and kind == "end":
            stack.pop().end = element
        elif stack:
            stack[-1].instruction += element.text
