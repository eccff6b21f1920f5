"""XLIFF 1.2 and 2. Only units without a translation are filled in, and marked for review."""

import re
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from specdec.documents.formats import Context, Format, xmltree
from specdec.documents.formats.catalogs.entries import Entries, Message, shape_of, space_before
from specdec.documents.formats.catalogs.inlines import Inlines
from specdec.documents.formats.languages import language_of
from specdec.documents.formats.xmltree import Element
from specdec.documents.segments import Missed, Piece, leaves_of
from specdec.errors import SpecDecError

# The attributes for the two languages, by the major version.
_LANGUAGES = {"1": ("source-language", "target-language"), "2": ("srcLang", "trgLang")}
_UNTRANSLATED = ("new", "needs-translation", "initial")
_AROUND_WORDS = ("g", "pc", "mrk")
# Empty elements that stand for a tag of the original. Angular says so in a placeholder's name.
_OPENING, _CLOSING = ("bx", "bpt", "sc", "sm"), ("ex", "ept", "ec", "em")
_ANGULAR_TAG = re.compile(r"(START|CLOSE)_(\w+?)(?:_\d+)?")
# A tool broke the line to lay the file out.
_LAYOUT = re.compile(r"(?<=\S)[ \t]*\n[ \t]+(?=\S)")


class _Unit(NamedTuple):
    key: str
    # A `trans-unit`, or in version 2 a `segment`.
    element: Element
    source: Element
    target: Element | None
    keeps_spaces: bool


def _files(text: str) -> tuple[str, list[Element]]:
    """The major version, and the elements that name the languages."""
    root = xmltree.parse(text)
    if root.name != "xliff" or (version := root.get("version")[:1]) not in _LANGUAGES:
        raise SpecDecError("it is not XLIFF 1 or 2, which begins with <xliff version=...>")
    return version, list(root.all("file")) if version == "1" else [root]


def _units(
    element: Element, key: str = "", wanted: bool = True, space: str = ""
) -> Iterator[_Unit]:
    wanted = {"yes": True, "no": False}.get(element.get("translate"), wanted)
    key += f"/{element.get('original') or element.get('id')}" * (element.name != "group")
    space = element.get("space") or space
    if element.name not in ("trans-unit", "segment"):
        for child in element.children:
            if child.name in ("file", "body", "group", "unit", "trans-unit", "segment"):
                yield from _units(child, key, wanted, space)
    elif wanted and (source := element.find("seg-source") or element.find("source")):
        keeps_spaces = (source.get("space") or space) == "preserve"
        yield _Unit(key, element, source, element.find("target"), keeps_spaces)


def _message(unit: _Unit, element: Element) -> Message:
    """The unit's source or target."""
    inlines, opened = Inlines(), dict[str, list[str]]()

    def child(code: Element) -> Iterator[str]:
        label = code.get("equiv") or code.get("id")
        angular = _ANGULAR_TAG.fullmatch(label)
        pair = angular[2] if angular else code.get("rid") or code.get("startRef") or code.get("id")
        is_kept = code.get("mtype") == "protected" or code.get("translate") == "no"
        if code.name in _AROUND_WORDS and code.inner and not is_kept:
            yield from inlines.pair(code, child)
        elif code.name in _OPENING or (angular and angular[1] == "START"):
            opened.setdefault(pair, []).append(name := inlines.name(pair, code.source))
            yield inlines.token(f"<{name}>", code.source)
        elif (code.name in _CLOSING or angular) and opened.get(pair):
            yield inlines.token(f"</{opened[pair].pop()}>", code.source)
        elif code.get("ctype") == "lb" or code.get("subType") == "xlf:lb" or label == "LINE_BREAK":
            yield inlines.line_break(code.source)
        else:
            yield inlines.word(label, code.source)

    text = "".join(inlines.read(element, child))
    text = text if unit.keeps_spaces else _LAYOUT.sub(" ", text)
    quote = partial(inlines.spelled, xmltree.escape)
    return Message(unit.key, element.inner_start, element.inner_end, text, quote)


def _parse(text: str, context: Context) -> list[Piece]:
    entries, (version, files) = Entries(text, context), _files(text)
    for file in files:
        source, stated = map(file.get, _LANGUAGES[version])
        own, wanted = language_of(stated), context.target_lang
        # Xcode and Symfony keep the original's text as a "translation" into its own language.
        is_original = bool(own and own == language_of(source) and own != language_of(wanted))
        if wanted and not context.is_output and (is_original or not own):
            entries.replace(*file.setting(**{_LANGUAGES[version][1]: wanted}))
        elif wanted and own and own != language_of(wanted):
            raise SpecDecError(
                f"its target language is {stated}, and the translation is to {wanted}"
            )
        for unit in _units(file):
            if context.is_output:
                _add_translation(entries, unit)
            elif is_original or _is_wanted(unit):
                _fill(entries, unit, wanted)
    return entries.finish()


def _is_wanted(unit: _Unit) -> bool:
    """A state alone does not tell, as people and tools often leave it at "new"."""
    if unit.element.get("approved") == "yes" or unit.element.get("state") in ("reviewed", "final"):
        return False
    if not (unit.target and unit.target.inner.strip()):
        return not (unit.target and unit.target.get("state") in ("final", "signed-off"))
    state = unit.target.get("state") or unit.element.get("state")
    return state in _UNTRANSLATED and unit.target.inner == unit.source.inner


def _add_translation(entries: Entries, unit: _Unit) -> None:
    element, target, text = unit.element, unit.target, entries.text
    pieces: list[Piece] = [text[element.start : (end := (target or unit.source).end)]]
    if target and target.inner:
        value = entries.value(_message(unit, target))
        pieces = [text[element.start : target.inner_start], value, target.end_tag]
    entries.replace(element.start, end, entries.keyed(unit.key, pieces))


def _fill(entries: Entries, unit: _Unit, language: str | None) -> None:
    """One field reaches from the unit's start to its target, so that all of it changes or none."""
    element, source, target, text = unit.element, unit.source, unit.target, entries.text
    if target and target.start < source.start:
        raise SpecDecError(
            f"the target at line {entries.line_at(target.start)} is before its source"
        )
    message = _message(unit, target if target and target.inner.strip() else source)
    if not message.text.strip():
        return
    value, end = entries.value(message), (target or source).end
    if any(isinstance(leaf, Missed) for leaf in leaves_of([value])):
        line = entries.line_at(element.start)
        entries.replace(element.start, end, Missed(text[element.start : end], line, message.text))
        return
    if target:
        between, tag = text[element.inner_start : target.start], target.start_tag
    else:
        indent = space_before(text, source.start)
        between, tag = text[element.inner_start : end] + indent, f"<{source.prefix}target>"
    start_tag, attributes = element.start_tag, {}
    if element.name == "segment":
        start_tag = xmltree.with_attributes(start_tag, {"state": "translated"})
    else:
        attributes["state"] = "needs-review-translation"
    if language and target and target.get("lang"):
        attributes["xml:lang"] = language
    if source.get("space"):
        attributes["xml:space"] = source.get("space")
    pieces = [start_tag, between, xmltree.with_attributes(tag, attributes), value]
    pieces.append(f"</{(target or source).prefix}target>")
    entries.replace(element.start, end, entries.keyed(unit.key, pieces, text[element.start : end]))


def _structure(text: str) -> object:
    """Each unit's source, and the markup of its target, or of its source where it has none."""
    found = []
    for unit in (unit for file in _files(text)[1] for unit in _units(file)):
        own = unit.target if unit.target and unit.target.inner.strip() else unit.source
        found.append((unit.key, unit.source.inner, shape_of(_message(unit, own).text)))
    return found


FORMAT = Format(
    _parse,
    _structure,
    declared_encoding=xmltree.declared_encoding,
    encode=xmltree.encode,
    is_bilingual=True,
)
