"""Which elements are open at each place, by the HTML standard's rules for building a tree."""

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from specdec.documents.formats.languages import language_of
from specdec.documents.formats.tag import NOT_PROSE, Tag, names

# prose: it is translated. The others stay as they are: as a word of a sentence, at a point between
# its words, or as a block that is in no sentence.
Role = Literal["prose", "word", "point", "block"]

_FORMATTING = names("a b big code em font i nobr s small strike strong tt u")
_INLINE = _FORMATTING | names(
    "abbr acronym bdi bdo br cite data del dfn img input ins kbd mark math picture q rb rp rt ruby"
    " samp source span sub sup svg time var wbr"
)
_HEADINGS = names("h1 h2 h3 h4 h5 h6")
_ENDS_PARAGRAPH = _HEADINGS | names(
    "address article aside blockquote center dd details dialog dir div dl dt fieldset figcaption"
    " figure footer form header hgroup hr li listing main menu nav ol p plaintext pre search"
    " section summary table ul xmp"
)
_CELLS = names("caption td th")
_ROWS = _CELLS | {"colgroup", "tr"}
_TABLE_PARTS = _ROWS | names("tbody tfoot thead")
_SCOPE = _CELLS | names("applet html marquee object table template")
_SPECIAL = (_ENDS_PARAGRAPH | _TABLE_PARTS | _SCOPE) | names(
    "body button frameset head iframe noembed noframes noscript script select style textarea title"
)
# What is in neither set, such as a button or a custom element, goes by the text before it.
_BLOCKS = (_SPECIAL - {"button"}) | names(
    "area audio base canvas col embed frame legend link map meta optgroup option param track video"
)
_FOREIGN = names("svg math")
# Within SVG and MathML, these hold HTML. Elsewhere in them, an HTML element ends the drawing.
_HOLDS_HTML = names("foreignobject desc title annotation-xml mi mn mo ms mtext")
_ENDS_FOREIGN = (_FORMATTING - {"a", "font"}) | _HEADINGS | names(
    "blockquote body br center dd div dl dt embed head hr img li listing menu meta ol p pre ruby"
    " span sub sup table ul var"
)  # fmt: skip

_TABLE_SCOPE = names("table template")
_BUTTON_SCOPE = _SCOPE | {"button"}
_ITEM_SCOPE = _SPECIAL - names("address div p")
_DEFINITIONS, _RUBY = names("dd dt"), names("rb rp rt")
# Start tags, the open elements that they end, and the elements that hide those from them.
_IMPLIED_ENDS = [
    ({"li"}, names("li"), _ITEM_SCOPE),
    (_DEFINITIONS, _DEFINITIONS, _ITEM_SCOPE),
    (_ENDS_PARAGRAPH, names("p"), _BUTTON_SCOPE),
    (_HEADINGS, _HEADINGS, _SPECIAL),
    (_TABLE_PARTS, _CELLS | {"colgroup"}, _TABLE_SCOPE),
    (_TABLE_PARTS - {"td", "th"}, _ROWS, _TABLE_SCOPE),
    (_TABLE_PARTS - {"td", "th", "tr"}, _TABLE_PARTS, _TABLE_SCOPE),
    ({"option", "optgroup"}, names("option"), _SPECIAL),
    ({"optgroup"}, names("optgroup"), _SPECIAL),
    (_RUBY, _RUBY, _SPECIAL),
    ({"a"}, names("a"), _SCOPE),
    ({"button"}, names("button"), _SCOPE),
    ({"body"}, names("head"), _SCOPE),
]
_GROUPS = {group for _, *groups in _IMPLIED_ENDS for group in groups} | {_FOREIGN, _HOLDS_HTML}
# A browser too gives up on misnested elements at some number. The limit keeps the time linear.
_MOST_REOPENED = 8


@dataclass(frozen=True, slots=True)
class Element:
    tag: Tag
    # The role of the element's content.
    role: Role = "prose"
    is_inline: bool = False
    translates: bool = True
    is_in_other_language: bool = False
    is_code: bool = False
    # Its text stays only because an end tag is missing, which the author cannot have meant.
    is_unclosed: bool = False

    @property
    def is_wanted(self) -> bool:
        """Whether the author allows a translation, and no other language is marked."""
        return self.translates and not self.is_in_other_language


class Elements:
    """The elements that are open, which decide whether text is prose."""

    def __init__(self, language: str | None = None) -> None:
        """Elements marked as another language are kept. The page may override `language`."""
        self.language = language
        self._stack = [Element(Tag("", "", False))]
        # For a name or a group of names: where such elements are on the stack.
        self._depths: defaultdict[str | frozenset[str], list[int]] = defaultdict(list)

    @property
    def innermost(self) -> Element:
        return self._stack[-1]

    @property
    def role(self) -> Role:
        return self.innermost.role

    @property
    def is_in_drawing(self) -> bool:
        return self._depth(_FOREIGN) > 0

    @property
    def is_foreign(self) -> bool:
        """SVG and MathML follow XML's rules."""
        return self._depth(_FOREIGN) > self._depth(_HOLDS_HTML)

    def meet(self, tag: Tag, content: str = "", is_in_sentence: bool = True) -> Element:
        """Returns the element that the tag opens or closes, or else the element around the tag.

        `content` is the text after the tag, if that is all that the element holds.
        """
        if self.is_foreign and tag.name in _ENDS_FOREIGN and not tag.closes:
            self._close(self._depth(_FOREIGN))
        if tag.closes:
            return self._end(tag)
        for ended, scope in () if self.is_foreign else _implied_ends(tag.name):
            self._close(self._depth(ended, scope))
        element = self._element(tag, content, is_in_sentence)
        if not tag.is_void:
            self._open(element)
        return element

    def _element(self, tag: Tag, content: str = "", is_in_sentence: bool = True) -> Element:
        parent, name = self.innermost, tag.name
        is_other = parent.is_in_other_language
        if self.language and (language := language_of(tag.get("lang") or tag.get("xml:lang"))):
            if name in ("html", "body"):
                self.language = language
            is_other = language != self.language
        # A reading of Chinese characters is of no use in a translation, so it stands aside too.
        is_point = tag.is_icon(content) or name in ("rp", "rt")
        element = Element(
            tag,
            is_inline=name in _INLINE
            or (name not in _BLOCKS and (is_in_sentence or parent.role != "prose"))
            or self.is_in_drawing,
            translates=parent.translates if tag.translates is None else tag.translates,
            is_in_other_language=is_other,
            is_code=parent.is_code or name in NOT_PROSE or is_point,
            is_unclosed=parent.is_unclosed,
        )
        if element.is_wanted and not element.is_code:
            return element if parent.role == "prose" else replace(element, is_inline=False)
        if not element.is_inline or parent.role != "prose":
            return replace(element, role=parent.role if element.is_inline else "block")
        return replace(element, role="point" if is_point else "word")

    def _end(self, tag: Tag) -> Element:
        name = tag.name
        if name in _TABLE_PARTS | _TABLE_SCOPE:
            scope = _TABLE_SCOPE
        else:
            scope = _SCOPE if name in _SPECIAL or name in _FORMATTING else _SPECIAL
        if name in _FOREIGN:
            scope = _SCOPE
        depth = self._depth(_HEADINGS if name in _HEADINGS else name, scope)
        if not depth or name in ("body", "html"):  # what follows these is still in the body
            return replace(self.innermost, is_inline=name in _INLINE)
        element = self._stack[depth]
        self._close(depth)
        return element

    def _depth(self, key: str | frozenset[str], scope: frozenset[str] | None = None) -> int:
        """The innermost such element's depth. 0 if none is open within the innermost `scope`."""
        depth = depths[-1] if (depths := self._depths.get(key)) else 0
        return 0 if depth and scope and self._depth(scope) > depth else depth

    def _open(self, element: Element) -> None:
        for key in _keys(element.tag.name):
            self._depths[key].append(len(self._stack))
        self._stack.append(element)

    def _close(self, depth: int) -> None:
        """Formatting outlasts the block that it began in, and a block outlasts formatting."""
        if not depth:
            return
        closed, *within = self._stack[depth:]
        while len(self._stack) > depth:
            for key in _keys(self._stack.pop().tag.name):
                self._depths[key].pop()
        if closed.tag.name in _SCOPE | _TABLE_PARTS | _FOREIGN:
            return
        for each in within[:_MOST_REOPENED]:
            if (name := each.tag.name) in _SCOPE:
                break
            if name in _FORMATTING:
                again = self._element(each.tag)
                is_kept = again.role != "prose" and self.role == "prose"
                self._open(replace(again, role="block", is_unclosed=True) if is_kept else again)
            elif name in _SPECIAL and closed.tag.name in _FORMATTING:
                self._open(self._element(each.tag))


@lru_cache(maxsize=256)
def _keys(name: str) -> list[str | frozenset[str]]:
    return [name, *(group for group in _GROUPS if name in group)]


@lru_cache(maxsize=256)
def _implied_ends(name: str) -> list[tuple[frozenset[str], frozenset[str]]]:
    return [(ended, scope) for starts, ended, scope in _IMPLIED_ENDS if name in starts]
