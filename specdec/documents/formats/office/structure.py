"""All that Office reads in a file apart from its words and their runs, for the proof."""

from collections.abc import Iterator

from specdec.documents.formats.office import package
from specdec.documents.formats.office.paragraphs import DROPPED, PARAGRAPHS, RANGES, RUNS, TEXTS
from specdec.documents.formats.office.reader import ATTRIBUTES
from specdec.documents.formats.xmltree import Element

_OF_WORDS = (*DROPPED, *TEXTS, "w:noBreakHyphen", "w:rPr", "a:rPr", "x:rPr")
# A corrector may add these, and a translation cannot lose them.
_BREAKS = ("w:tab", "w:br", "a:br")
_STARTS = {end: start for start, end in RANGES.items()}
# Excel's limit for a cell.
_LONGEST_CELL = 32_767


def structure(text: str) -> object:
    parts = package.parts_of(text).items()
    return [
        (name, _shape(root := package.tree_of(name, xml)), _faults(root)) for name, xml in parts
    ]


def _shape(element: Element, is_inline: bool = False) -> int:
    """Within a paragraph, things may trade places."""
    is_inline = is_inline or element.name in PARAGRAPHS
    translated = ATTRIBUTES.get(element.name, ())
    attributes = [each for each in element.attributes.items() if each[0] not in translated]
    children = [_shape(child, is_inline) for child in _contents(element)]
    own: list[object] = [element.name, *attributes, *(sorted(children) if is_inline else children)]
    if element.name in PARAGRAPHS:
        own.append(frozenset(link.get("id") for link in element.all("a:hlinkClick")))
    if element.name in ("x:si", "x:is"):
        text = "".join(each.text for each in element.all("x:t")).lstrip()
        # Excel takes it for a formula as soon as the cell is edited.
        own += [text[:1] * text.startswith(tuple("=+-@")), len(text) > _LONGEST_CELL]
    return hash(tuple(own))


def _contents(element: Element) -> Iterator[Element]:
    for child in element.children:
        if child.name in RUNS:
            yield from _contents(child)
        elif child.name not in _OF_WORDS + _BREAKS:
            yield child


def _faults(root: Element) -> list[str]:
    """What is out of order: an end before its start, and words within a field's instruction."""
    faults, started, fields = [], set(), []
    for element in root.all("w:fldChar", "w:t", *RANGES, *_STARTS):
        name, kind = element.name, element.get("fldCharType")
        if kind == "begin":
            fields.append(kind)
        elif kind and not fields:
            faults.append(kind)
        elif kind:
            fields[-1:] = [kind] * (kind == "separate")
        elif name in RANGES:
            started.add((name, element.get("id")))
        elif name in _STARTS and (_STARTS[name], element.get("id")) not in started:
            faults.append(name)
        elif name == "w:t" and fields[-1:] == ["begin"]:
            faults.append(element.text)
    return faults
