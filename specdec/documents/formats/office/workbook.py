"""The texts that a workbook computes with. Translated, `"Yes"` would no longer match a formula's.

Sheets can be huge and hold no text, so they are searched once, and never parsed.
"""

import re
from collections.abc import Iterable, Mapping

from specdec.documents.formats import xmltree

# The listing travels with the parts, under a name that no part has.
_LISTING = "/needed"
_FORMULA = re.compile(rb"<(?:\w+:)?(f|formula[12]?|definedName)(?: [^<>]*)?>([^<]+)")
_LITERAL = re.compile(r'"((?:[^"]|"")*+)"')
# Excel takes a table whose header differs from its columns' names for damaged.
_NAMED = re.compile(
    rb"<(?:\w+:)?(?:tableColumn|cacheField|filter|customFilter|s)"
    rb' (?:[^<>]* )?(?:name|val|v)="([^"]*)"'
)
_CODED = re.compile(r"_x([\dA-Fa-f]{4})_")


def may_need_texts(content_type: str) -> bool:
    kinds = r"\.(?:worksheet|table|pivotCacheDefinition|sheet(?:\.macroEnabled)?\.main)\+xml"
    return bool(re.search(kinds, content_type))


def texts_needed_by(part: bytes) -> set[str]:
    texts = {_read(found[1]) for found in _NAMED.finditer(part)}
    for kind, formula in {found.groups() for found in _FORMULA.finditer(part)}:
        for literal in _LITERAL.findall(_read(formula)):
            # A cell's choices are one literal, and a criterion may start with its operator.
            choices = literal.split(",") if kind == b"formula1" else [literal.lstrip("<>=")]
            texts.update(choice.replace('""', '"') for choice in choices)
    return set(map(key_of, texts)) - {""}


def listing(texts: Iterable[str]) -> tuple[str, str]:
    items = "".join(f"<text>{xmltree.escape(text)}</text>" for text in sorted(texts))
    return _LISTING, f"<needed>{items}</needed>"


def needed_texts(parts: Mapping[str, str]) -> set[str]:
    return {each.text for each in xmltree.parse(parts.get(_LISTING, "<needed/>")).children}


def key_of(text: str) -> str:
    """Formulas compare without regard to case."""
    text = _CODED.sub(lambda found: chr(int(found[1], 16)), text)
    return " ".join(re.sub("[\0-\x1f\ud800-\udfff\ufffe\uffff]", " ", text).casefold().split())


def _read(source: bytes) -> str:
    return xmltree.unescape(source.decode(errors="replace"))
