"""The attributes that a translation changes: text for people, and the page's language."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby

from specdec.documents.formats.html.elements import Element, Elements
from specdec.documents.formats.html.text import parts_of, unescape_value
from specdec.documents.formats.html.tokens import text_tokens
from specdec.documents.formats.languages import direction_of, language_of
from specdec.documents.formats.source import Pieces
from specdec.documents.formats.tag import Attribute, Tag, names
from specdec.documents.segments import Field, Missed, Piece, written

_READ_ANYWHERE = names(
    "alt title placeholder aria-label aria-description aria-placeholder aria-roledescription"
    " aria-valuetext"
)
_READ_IN = {"label": names("optgroup option track"), "abbr": {"th"}, "summary": {"table"}}
_READ_METADATA = names(
    "description keywords og:title og:description og:image:alt twitter:title twitter:description"
    " twitter:image:alt"
)
_QUOTES = {'"': "&quot;", "'": "&#39;"}


def _is_read(tag: Tag, name: str) -> bool:
    """Whether this attribute is text for people."""
    if name == "value":
        return tag.name == "input" and tag.get("type") in ("button", "reset", "submit")
    if name == "content" and tag.name == "meta":
        return not _READ_METADATA.isdisjoint(map(tag.get, ("name", "property", "itemprop")))
    if tag.name in ("link", "style"):  # a title names a set of style sheets
        return False
    return name in _READ_ANYWHERE or tag.name in _READ_IN.get(name, ())


def _names_language(tag: Tag, name: str) -> bool:
    return name in ("lang", "xml:lang") or (
        name == "content" and tag.get("http-equiv") == "content-language"
    )


def shape(tag: Tag) -> str:
    """The tag without what a translation may change in it."""
    fixed = [
        each.name if _is_read(tag, each.name) else f"{each.name}={each.value}"
        for each in tag.attributes
        if each.name != "dir" and not _names_language(tag, each.name)
    ]
    return " ".join(["<" + "/" * tag.closes + tag.name, *fixed])


def translatable(
    element: Element,
    line: int,
    languages: tuple[str | None, str | None],
    escape: Callable[[str], str],
) -> list[Piece]:
    """The element's start tag in pieces, or [] if unchanged. `languages` are source and target."""
    tag, (source, target) = element.tag, languages
    if not ((tag.attributes or tag.name == "html") and element.is_wanted):
        return []
    pieces = Pieces(tag.source, line)
    turns = source and target and direction_of(source) != direction_of(target)
    needs_direction = turns and tag.get("dir") is None
    for each in tag.attributes:
        if each.value and _is_read(tag, each.name):
            pieces.replace(
                each.start, each.end, *_value(tag, each, pieces.line_at(each.start), escape)
            )
        elif element.is_code or not (source and target):
            continue
        elif _names_language(tag, each.name) and language_of(each.value) == source:
            added = each.quote
            if needs_direction and each.name != "content":
                added, needs_direction = f'{added} dir="{direction_of(target)}"', False
            pieces.replace(each.start, each.end + len(each.quote), target + added)
        elif turns and each.name == "dir" and each.value.lower() == direction_of(source):
            pieces.replace(each.start, each.end, direction_of(target))
    if needs_direction and target and tag.name == "html":
        pieces.replace(len(tag.source) - 1, len(tag.source) - 1, f' dir="{direction_of(target)}"')
    found = pieces.finish()
    return found if found != [tag.source] else []


def _value(
    tag: Tag, attribute: Attribute, line: int, escape: Callable[[str], str]
) -> Iterator[Piece]:
    source, quote = attribute.value, attribute.quote or '"'
    if attribute.name == "value" and tag.get("type") == "submit" and tag.get("name"):
        yield Missed(source, line)  # the form sends it, so the server may depend on it
        return
    pieces = Pieces(source, line)
    write = partial(written, escape=lambda text: escape(text).replace(quote, _QUOTES[quote]))
    found = text_tokens(source, 0, len(source), Elements())
    for is_block, group in groupby(found, key=lambda token: token.role == "block"):
        if not is_block and (run := list(group)):
            parts = [part for token in run for part in parts_of(token, unescape_value)]
            pieces.add_segment(run[0].start, run[-1].end, parts, write)
    if attribute.quote:
        yield from pieces.finish()
    else:
        yield Field(pieces.finish(), lambda text: text if text == source else f'"{text}"')
