"""A tag and its attributes, as a browser reads them once a template engine has run."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import regex

from specdec.documents.segments import Kind, Markup, Piece


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _delimited(opening: str, closing: str) -> str:
    """A tag of code. It ends at no string's braces, and holds no end tag outside a string."""
    strings = "|".join(rf"{q}(?:(?!{opening})(?:\\.|[^{q}\\\n]))*+{q}" for q in "\"'`")
    return rf"{opening}(?:(?!{opening}|{closing}|</\w)(?:{strings}|\\\W|.))*+{closing}"


# Jinja, Django, Liquid, Go, Handlebars, PHP and ERB. No search passes the next opening of its own
# kind, so that tags which never end take linear time.
TEMPLATE = "(?s:{})".format(
    "|".join(
        [
            r"\{\{-? ?/\*(?:(?!\{\{-? ?/\*).)*?\*/ ?-?\}\}",
            r"\{\{!--(?:(?!\{\{!--).)*?--\}\}",
            r"\{\#(?:(?!\{\#).)*?\#\}",
            _delimited(r"\{\{\{", r"\}\}\}"),
            _delimited(r"\{\{", r"\}\}"),
            _delimited(r"\{%", r"%\}"),
            r"<\?(?:php\b|=).*?(?:\?>|\Z)",
            r"<\?(?:(?!<\?).)*?\?>",
            r"<%(?:(?!<%).)*?%>",
        ]
    )
)
SPACE = r"\t\n\f\r "


def _until(ends: str) -> str:
    """A run of characters, in which a template's tag may hold any."""
    return rf"(?:[^{ends}{{<]++|{TEMPLATE}|[{{<])*+"


# A value's closing quote is missing only where the file is cut off.
_VALUE = "|".join(
    rf"(?P<quote>{quote})(?P<value>{_until(quote or f'{SPACE}>')})(?:{quote})?"
    for quote in ('"', "'", "")
)
_ATTRIBUTE = regex.compile(
    rf"[{SPACE}/]*+(?P<name>{TEMPLATE}|[^>](?:(?!{TEMPLATE})[^{SPACE}/>=])*+)"
    rf"(?:[{SPACE}]*+=[{SPACE}]*+(?|{_VALUE}))?"
)
_NAME = regex.compile(rf"</?((?:(?!{TEMPLATE})[^{SPACE}/>])*+)")
_END = re.compile(f"[{SPACE}/]*>")

# These hold code, or something else that is not prose.
NOT_PROSE = names(
    "code kbd samp var tt pre listing xmp plaintext script style textarea svg math"
    " iframe noembed noframes"
)
VOID = names(
    "area base basefont bgsound br col embed frame hr img input keygen link meta param source"
    " track wbr"
)
# These fonts draw a name, such as "delete", as a picture.
_ICON_FONT = re.compile(r"(?<!\S)(?:material|google)-(?:icons|symbols)")
_ICON_HINT = re.compile(r"icon|symbol", re.IGNORECASE)
_ICON_NAME = re.compile(r"\s*[a-z][a-z\d_-]*\s*")


class Attribute(NamedTuple):
    name: str
    # As the file spells it, between the quotes.
    value: str
    # Where the value is in the tag.
    start: int
    quote: str

    @property
    def end(self) -> int:
        return self.start + len(self.value)


@dataclass(frozen=True, slots=True)
class Tag:
    """A tag whose partner is not known yet."""

    name: str
    source: str
    closes: bool
    is_void: bool = False
    # In order. A template may give a name twice, in different branches.
    attributes: Sequence[Attribute] = ()
    # As for `Markup`: the source in pieces, if it holds text to translate.
    inner: Sequence[Piece] = ()

    @classmethod
    def at(cls, text: str, start: int) -> "Tag | None":
        """The tag at this offset. None if the text ends first."""
        found = _NAME.match(text, start)
        name, at, attributes = found[1].lower(), found.end(), []
        while not (end := _END.match(text, at)):
            if not (found := _ATTRIBUTE.match(text, at)):
                return None
            at, value = found.end(), found["value"]
            place = (at if value is None else found.start("value")) - start
            attributes.append(
                Attribute(found["name"].lower(), value or "", place, found["quote"] or "")
            )
        is_void = name in VOID or end[0].endswith("/>")
        return cls(name, text[start : end.end()], text[start + 1] == "/", is_void, attributes)

    @classmethod
    def of(cls, source: str) -> "Tag | Markup":
        """Comments and the like are points. A name ends at a dot, as in WebVTT's `<c.loud>`."""
        if not (found := re.match(r"<(/?)(\w[\w:-]*)", source)):
            return Markup("point", source)
        tag = cls.at(source, 0) or cls("", source, False, source.endswith("/>"))
        return cls(found[2].lower(), source, bool(found[1]), tag.is_void, tag.attributes)

    def get(self, name: str) -> str | None:
        """An attribute's value, in lower case."""
        return next((each.value.lower() for each in self.attributes if each.name == name), None)

    def markup(self, kind: Kind) -> Markup:
        return Markup(kind, self.source, inner=self.inner)

    @property
    def translates(self) -> bool | None:
        """What the author asks for. None if that is left to the elements around."""
        if "notranslate" in re.findall(r"[\w-]+", self.get("class") or ""):
            return False
        return {"no": False, "yes": True, "": True, None: None}.get(self.get("translate"))

    @property
    def holds_prose(self) -> bool:
        return not (self.name in NOT_PROSE or self.translates is False or self.is_icon())

    def is_icon(self, content: str = "") -> bool:
        """Where the tag only hints at an icon, `content` decides: it must be one bare name."""
        classes = self.get("class") or ""
        if _ICON_FONT.search(classes) or self.name in ("svg", "mat-icon", "md-icon", "v-icon"):
            return True
        if not _ICON_NAME.fullmatch(content):
            return False
        return (
            bool(_ICON_HINT.search(f"{self.name} {classes}")) or self.get("aria-hidden") == "true"
        )
