"""What a paragraph holds, in the XML of Word, of slides and drawings, or of a sheet's cell."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import regex

from specdec.documents.formats import xmltree
from specdec.documents.formats.office.fields import Field, Fields, holds_prose, name_of
from specdec.documents.formats.office.runs import Group, Inline, Item, Run, text_of
from specdec.documents.formats.office.styles import Style
from specdec.documents.formats.xmltree import Element
from specdec.documents.segments import Kind, Piece, leaves_of, shown

DELETIONS = ("w:del", "w:moveFrom")
# A deletion is read apart from its sentence.
PARAGRAPHS = ("w:p", "a:p", "x:si", "x:is", "x:text", *DELETIONS)
RUNS, TEXTS = ("w:r", "a:r", "x:r"), ("w:t", "w:delText", "a:t", "x:t")
# These describe the source's words, so a translation drops them.
DROPPED = ("w:proofErr", "w:softHyphen", "w:lastRenderedPageBreak", "x:rPh")
RANGES = {
    "w:bookmarkStart": "w:bookmarkEnd",
    "w:commentRangeStart": "w:commentRangeEnd",
    "w:permStart": "w:permEnd",
    "w:moveToRangeStart": "w:moveToRangeEnd",
}
RIGHT_TO_LEFT = regex.compile(r"[\p{Bidi_Class=R}\p{Bidi_Class=AL}]")

_PROPERTIES = re.compile(r"\w:(?:p|r|sdt|sdtEnd|smartTag|customXml|endParaR|phonetic)Pr")
_GROUPS = ("w:hyperlink", "w:ins", "w:moveTo", "w:smartTag", "w:customXml", "w:dir", "w:bdo")
_WORDS = ("m:oMath", "w:object", "w:sym", "w:ruby", "w:pgNum", "a:fld")
_BREAKS = {"w:br": "\n", "w:cr": "\n", "a:br": "\n", "m:oMathPara": "\n"}
_BREAKS |= {"w:tab": "\t", "w:ptab": "\t"}
_POINTS = dict.fromkeys(("w:footnoteReference", "w:endnoteReference"), "note")
_POINTS |= dict.fromkeys(DELETIONS, "del")
# Word fills these controls from a list or a calendar, or from its sources.
_FILLED = ("w:dropDownList", "w:comboBox", "w:date", "checkbox", "w:citation", "w:bibliography")
_TRANSLATED_PROPERTY = re.compile(r"coreProperties.*:(?:title|subject|description)\b")
# Word reverses such words in a right-to-left run.
_LEFT_TO_RIGHT = regex.compile(
    r"(\p{Bidi_Class=L}(?:[^\p{Bidi_Class=R}\p{Bidi_Class=AL}]*[\p{Bidi_Class=L}\d])?)"
)


class _Atom(NamedTuple):
    """A child of the paragraph, or of one of its runs."""

    element: Element
    run: Element | None = None

    @property
    def properties(self) -> Element | None:
        return self.run and self.run.find(f"{self.run.name}Pr")

    @property
    def edges(self) -> tuple[str, str]:
        """What makes it a run of its own."""
        if not self.run:
            return "", ""
        return self.run.start_tag + Style.of(self.properties).xml, self.run.end_tag


@dataclass
class Paragraph:
    element: Element
    fields: Fields
    # The targets of links and pictures, by their ids.
    links: Mapping[str, str]
    # An element as pieces, if it holds text of its own.
    inner: Callable[[Element], Sequence[Piece]]
    # A summary reads a field's result. Otherwise that is left out, as Word changes it.
    shows_results: bool

    def __post_init__(self) -> None:
        self._content = [c for c in self.element.children if not _PROPERTIES.fullmatch(c.name)]
        # The elements that are not prose, but may have some inside.
        self.objects: list[Element] = []
        self.items = self._items(list(_atoms(self.element)))

    @property
    def range(self) -> tuple[int, int]:
        return self._content[0].start, self._content[-1].end

    def spell(self, text: str, style: Style) -> str:
        prefix, dialect = self.element.prefix, self.element.name[0]
        name = prefix + ("delText" if self.element.name == "w:del" else "t")
        space = ' xml:space="preserve"' * (dialect != "a" and bool(re.search(r"\s", text)))
        is_mixed = dialect == "w" and RIGHT_TO_LEFT.search(text)
        texts = filter(None, _LEFT_TO_RIGHT.split(text) if is_mixed else [text])
        spelled = [f"<{name}{space}>{xmltree.escape(own)}</{name}>" for own in texts]
        if dialect == "x" and not self.element.find("x:r"):
            return "".join(spelled)
        return "".join(f"<{prefix}r>{style.xml}{own}</{prefix}r>" for own in spelled)

    def _items(self, atoms: list[_Atom], depth: int = 0) -> list[Item]:
        places = {atom.element: index for index, atom in enumerate(atoms)}
        ends = {(a.element.name, a.element.get("id")): index for index, a in enumerate(atoms)}
        items: list[Item] = []
        at = 0
        while at < len(atoms):
            element, may_nest = atoms[at].element, depth < 20
            field, end = self.fields.by_begin.get(element), at
            if may_nest and field and field.end in places:
                end = places[field.end]
                items += self._field(field, atoms[at : end + 1], depth)
            elif may_nest and ends.get((RANGES.get(element.name, ""), element.get("id")), 0) > at:
                end = ends[RANGES[element.name], element.get("id")]
                items += self._range(atoms[at : end + 1], depth)
            elif self.fields.keeps(element):
                while end + 1 < len(atoms) and self.fields.keeps(atoms[end + 1].element):
                    end += 1
                items.append(Inline("point", "", xml=_xml(atoms[at : end + 1]), identity="field"))
            else:
                items.append(self._item(atoms[at], depth))
            at = end + 1
        return items

    def _item(self, atom: _Atom, depth: int) -> Item:
        element, name = atom.element, atom.element.name
        if name in TEXTS or name == "w:noBreakHyphen":
            return Run(_text(element), Style.of(atom.properties))
        if name in _BREAKS:
            return Inline("break", _BREAKS[name], is_hard=True, xml=_xml([atom]))
        content = element.find("w:sdtContent") if name == "w:sdt" else element
        is_field, instruction = name == "w:fldSimple", element.get("instr")
        if name in _GROUPS or holds_prose(instruction) or (name == "w:sdt" and is_free(element)):
            items = self._items(list(_atoms(content)), depth + 1) if content else []
            if content and (_has_prose(items) if is_field else text_of(items).strip()):
                first, last = (held := list(_content_of(content)))[0], held[-1]
                text = element.document
                edges = text[element.start : first.start], text[last.end : element.end]
                is_link = name == "w:hyperlink" or name_of(instruction) == "HYPERLINK"
                return _group("a" * is_link, self._identity(element), edges, items)
            if items and all(isinstance(item, Run) for item in items) and not is_field:
                return Inline("break", " ", xml=element.source, identity=name)  # an inserted space
        if is_field:
            return self._result(instruction, [atom])
        tag = "image" if _is_picture(element) and name not in DELETIONS else _POINTS.get(name, "")
        is_word = name in _WORDS or (not tag and _visible(element))
        return self._object(atom, "word" if is_word else "point", tag)

    def _object(self, atom: _Atom, kind: Kind, tag: str) -> Inline:
        element, (before, after) = atom.element, atom.edges
        inner: Sequence[Piece] = ()
        if kind == "point" or element.name == "w:sdt":
            self.objects.append(element)
            inner = self.inner(element)
        held = " ".join(map(shown, leaves_of(inner)))
        source = tag and (f"<{tag}>{held}</{tag}>" if held else f"<{tag}/>")
        return Inline(
            kind,
            source if kind == "point" else _visible(element) or "{object}",
            inner=[before, *inner, after] if inner else (),
            xml=_xml([atom]),
            identity=self._identity(element),
        )

    def _field(self, field: Field, atoms: list[_Atom], depth: int) -> list[Item]:
        first = next((i + 1 for i, a in enumerate(atoms) if a.element is field.separator), -1)
        items = self._items(atoms[first:-1], depth + 1) if holds_prose(field.instruction) else []
        edges, identity = (_xml(atoms[:first]), _xml(atoms[-1:])), field.instruction.strip()
        if _has_prose(items):
            return [_group("a" * (name_of(identity) == "HYPERLINK"), identity, edges, items)]
        if any(isinstance(item, Inline) and item.inner for item in items):
            start, end = (Inline("point", "", xml=xml, identity=identity) for xml in edges)
            return [start, *items, end]
        return [self._result(identity, atoms)]

    def _result(self, instruction: str, atoms: list[_Atom]) -> Inline:
        result = "".join(_visible(atom.element) for atom in atoms)
        source = result if self.shows_results else f"{{{name_of(instruction)}}}"
        xml, identity = _xml(atoms), instruction.strip()
        # LibreOffice puts the tab before a page number into the number's field.
        if any(atom.element.name == "w:tab" for atom in atoms):
            return Inline("break", f"\t{source}", is_hard=True, xml=xml, identity=identity)
        return Inline(
            "word" if result else "point",
            source * bool(result),
            number=int(result) if re.fullmatch("[0-9]{1,4}", result) else None,
            xml=xml,
            identity=identity,
        )

    def _range(self, atoms: list[_Atom], depth: int) -> list[Item]:
        """A bookmark or a comment stays around its words."""
        items, start = self._items(atoms[1:-1], depth + 1), atoms[0].element
        if _has_prose(items) and start.get("name") != "_GoBack":
            return [_group("", self._identity(start), (start.source, _xml(atoms[-1:])), items)]
        return [self._item(atoms[0], depth), *items, self._item(atoms[-1], depth)]

    def _identity(self, element: Element) -> str:
        target = self.links.get(element.get("id"), "")
        named = (element.get(name).strip() for name in ("name", "anchor", "instr"))
        return " ".join(filter(None, [element.name, target, *named]))


def is_free(control: Element) -> bool:
    """Whether a content control holds text that Word does not fill in again."""
    properties = control.find("w:sdtPr")
    if not properties:
        return True
    binding = properties.find("w:dataBinding") or properties.find("dataBinding")
    is_bound = binding and not _TRANSLATED_PROPERTY.search(binding.get("xpath"))
    return not (is_bound or is_filled(control))


def is_filled(control: Element) -> bool:
    return any(control.find("w:sdtPr", name) for name in _FILLED)


def visible_text(element: Element) -> str:
    return " ".join(filter(None, map(_visible, element.all("w:p")))) or _visible(element)


def _visible(element: Element) -> str:
    return "".join(each.text for each in element.all("w:t", "a:t", "m:t")).strip()


def _content_of(parent: Element) -> Iterator[Element]:
    return (child for child in parent.children if not _PROPERTIES.fullmatch(child.name))


def _atoms(parent: Element) -> Iterator[_Atom]:
    for child in _content_of(parent):
        own = (
            [_Atom(c, child) for c in _content_of(child)] if child.name in RUNS else [_Atom(child)]
        )
        yield from (atom for atom in own if atom.element.name not in DROPPED)


def _xml(atoms: Sequence[_Atom]) -> str:
    return "".join(atom.element.source.join(atom.edges) for atom in atoms)


def _text(element: Element) -> str:
    if element.name == "w:noBreakHyphen":
        return "\u2011"
    if element.name.startswith("w:"):
        text = element.text.replace("\n", " ")
        return text if element.get("space") == "preserve" else text.strip(" ")
    return element.text


def _has_prose(items: Sequence[Item]) -> bool:
    return any(map(str.isalpha, text_of(items)))


def _is_picture(element: Element) -> bool:
    return any(element.all("w:drawing", "w:pict"))


def _group(tag: str, identity: str, edges: tuple[str, str], items: list[Item]) -> Group:
    opening = Inline("open", tag and f"<{tag}>", xml=edges[0], identity=identity)
    return Group(opening, items, Inline("close", tag and f"</{tag}>", xml=edges[1]))
