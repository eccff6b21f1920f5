"""The formatting of a run of text."""

import re
from dataclasses import dataclass, field

from specdec.documents.formats.tag import names
from specdec.documents.formats.xmltree import Element

# Runs that differ only in these look alike: they are for spell checkers and for justified lines.
_UNSEEN = names(
    "lang altLang noProof dirty err smtClean smtId bmk hint webHidden kern spacing spc w"
    " rtl cs bCs iCs szCs ea eastAsia eastAsiaTheme cstheme family charset scheme extLst"
)
_CODE_STYLE = re.compile(
    r"(?:source|html|inline)?code(?:block|listing)?(?:char)?|verbatim(?:char)?|(?-i:\w+Tok)"
    r"|(?:html)?preformatted(?:text|char)?|(?:source|macro)text",
    re.IGNORECASE,
)
# Text in the last three is pictures.
_CODE_FONT = re.compile(
    r"Consolas|Menlo|Monaco|\b(?:Mono|Code|Console)\b|^Symbol$|W(?:ing|eb)dings"
)
_OFF = ("0", "false", "none", "off", "baseline")


@dataclass(frozen=True, slots=True)
class Style:
    # The run's properties, as the file spells them.
    xml: str = field(default="", compare=False)
    # The names and values of the properties that a reader sees.
    look: frozenset[tuple[str, str]] = frozenset()

    @classmethod
    def of(cls, properties: Element | None) -> "Style":
        if not properties:
            return cls()
        # DrawingML has attributes where the other two have children.
        look = set(properties.attributes.items())
        look |= {(child.name.rpartition(":")[2], _value(child)) for child in properties.children}
        seen = {(name, value) for name, value in look if value and name not in _UNSEEN}
        return cls(properties.source, frozenset(seen))

    def get(self, *wanted: str) -> str:
        """The value of the property with one of these names, or "" if it is off."""
        return next((v for name, v in self.look if name in wanted and v not in _OFF), "")

    @property
    def tag(self) -> str:
        """A name for people who read a report."""
        return "a" if self.is_link else next(filter(self.get, "biu"), "span")

    @property
    def emphasis(self) -> tuple[bool, ...]:
        """What every program saves alike. They differ in the names of styles and fonts."""
        wanted = ("b", "i", "strike", "highlight", "rStyle", "hlinkClick")
        return tuple(bool(self.get(name)) for name in wanted)

    @property
    def is_link(self) -> bool:
        return bool(self.get("hlinkClick", "hlinkMouseOver"))

    @property
    def font(self) -> str:
        return self.get("rFonts", "latin", "rFont")

    @property
    def is_code(self) -> bool:
        return is_code_style(self.get("rStyle")) or bool(_CODE_FONT.search(self.font))

    @property
    def position(self) -> str | None:
        """Whether it is "sub" or "sup"."""
        value = self.get("vertAlign", "baseline")
        return ("sub" if value.startswith(("sub", "-")) else "sup") if value else None


def is_code_style(name: str) -> bool:
    return bool(_CODE_STYLE.fullmatch(name))


def _value(element: Element) -> str:
    if element.name in ("w:rFonts", "a:latin"):
        return element.get("ascii") or element.get("asciiTheme") or element.get("typeface")
    values = [*element.attributes.values(), *map(_value, element.children)]
    return {"": "1", "true": "1", "false": "0"}.get(value := " ".join(values), value)
