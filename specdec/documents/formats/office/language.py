"""Tell Office the translation's language and direction, or it marks every word as misspelled."""

from collections.abc import Iterator

import regex

from specdec.documents.formats.languages import direction_of, script_of, with_region
from specdec.documents.formats.office import package
from specdec.documents.formats.office.paragraphs import RIGHT_TO_LEFT, TEXTS
from specdec.documents.formats.xmltree import Edit, Element
from specdec.documents.segments import spliced

_LEFT_TO_RIGHT = regex.compile(r"\p{Bidi_Class=L}")
_TEXT = regex.compile(r"<(?:\w+:)?t(?: [^<>]*)?>([^<]+)")
# The schema fixes the order of properties. Each of ours goes after any of these.
_AFTER = {
    "bidi": "pStyle keepNext keepLines pageBreakBefore framePr widowControl numPr pBdr shd tabs"
    " suppressLineNumbers suppressAutoHyphens kinsoku wordWrap overflowPunct topLinePunct"
    " autoSpaceDE autoSpaceDN",
    "bidiVisual": "tblStyle tblpPr tblOverlap",
    "rtl": "ins del moveFrom moveTo rStyle rFonts b bCs i iCs caps smallCaps strike dstrike outline"
    " shadow emboss imprint noProof snapToGrid vanish webHidden color spacing w kern position sz"
    " szCs highlight u effect bdr shd fitText vertAlign",
}
_DIRECTIONS = {"w:p": "bidi", "w:r": "rtl", "w:tbl": "bidiVisual"}
_SLIDE_PARAGRAPHS = ("a:pPr", *(f"a:lvl{level}pPr" for level in range(1, 10)))


def in_language(language: str | None, source: str, output: str) -> str:
    if not language:
        return output
    is_rtl = direction_of(language) == "rtl"
    turns = is_rtl or _is_right_to_left(source)
    pieces = []
    for name, xml in package.parts_of(output).items():
        root = package.tree_of(name, xml)
        edits = [*_tags(root, language), *(_directions(root, is_rtl) if turns else ())]
        pieces += [package.heading(name), spliced(xml, sorted(edits, key=lambda edit: edit[:2]))]
    return "".join(pieces)


def _is_right_to_left(source: str) -> bool:
    """Whether most of the letters are."""
    if not RIGHT_TO_LEFT.search(source):
        return False
    text = "".join(_TEXT.findall(source))
    return len(RIGHT_TO_LEFT.findall(text)) > len(_LEFT_TO_RIGHT.findall(text))


def _tags(root: Element, language: str) -> Iterator[Edit]:
    tag, slot = with_region(language), "val"
    if direction_of(language) == "rtl":
        slot = "bidi"
    elif script_of(language) in ("Hans", "Hant", "Jpan", "Kore"):
        slot = "eastAsia"
    for element in root.all("w:lang", "a:rPr", "a:endParaRPr", "a:defRPr", "language"):
        if element.name == "w:lang" and element.get("val") not in ("zxx", "x-none"):
            yield element.setting(**{element.prefix + slot: tag})
        elif element.get("lang"):
            yield element.setting(lang=tag)
        elif element.name == "language" and element.inner:
            yield element.inner_start, element.inner_end, tag


def _directions(root: Element, is_rtl: bool) -> Iterator[Edit]:
    """Text that stayed in the source's script, such as code, keeps its direction."""
    own, other = (RIGHT_TO_LEFT, _LEFT_TO_RIGHT) if is_rtl else (_LEFT_TO_RIGHT, RIGHT_TO_LEFT)
    # Right-to-left text has its own bold, italic and size, which become the source's.
    for properties in root.all("w:rPr") if is_rtl else ():
        for child in properties.children:
            if child.name in ("w:bCs", "w:iCs", "w:szCs"):
                yield child.start, child.end, ""
            elif child.name in ("w:b", "w:i", "w:sz"):
                name = child.prefix + child.name[2:]
                yield child.end, child.end, child.source.replace(name, f"{name}Cs")
    for element in root.all(*_DIRECTIONS, "a:p"):
        text = "".join(each.text for each in element.all(*TEXTS))
        if not own.search(text) or (element.name == "w:r" and other.search(text)):
            continue
        if element.name != "a:p":
            yield from _switched(element, _DIRECTIONS[element.name], is_rtl)
        elif is_rtl and not element.find("a:pPr"):
            yield element.inner_start, element.inner_start, f'<{element.prefix}pPr rtl="1"/>'
    for element in root.all(*_SLIDE_PARAGRAPHS):
        if (element.get("rtl") in ("1", "true")) != is_rtl:
            # On a slide, left is left in either direction.
            side = {"l": {"algn": "r"}, "r": {"algn": "l"}}.get(element.get("algn"), {})
            yield element.setting(rtl=str(int(is_rtl)), **side)


def _switched(element: Element, name: str, is_on: bool) -> Iterator[Edit]:
    """Set a property of a paragraph, a run or a table. Off is stated, as a style may have it on."""
    prefix, holder = element.prefix, f"{element.name[2:]}Pr"
    new = f"<{prefix}{name}/>" if is_on else f'<{prefix}{name} {prefix}val="0"/>'
    if not (properties := element.find(f"w:{holder}")):
        yield (
            element.inner_start,
            element.inner_start,
            f"<{prefix}{holder}>{new}</{prefix}{holder}>",
        )
    elif old := properties.find(f"w:{name}"):
        yield old.start, old.end, new
    elif not properties.children:
        yield properties.start, properties.end, properties.start_tag + new + properties.end_tag
    else:
        earlier = [c.end for c in properties.children if c.name[2:] in _AFTER[name].split()]
        at = max(earlier, default=properties.inner_start)
        yield at, at, new
