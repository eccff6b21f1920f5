"""Android's string resources: strings, arrays of them, and plurals."""

import re
from collections.abc import Iterable, Iterator
from functools import partial

from specdec.documents.formats import Context, Format, xmltree
from specdec.documents.formats.catalogs.entries import Entries, Message, shape_of, space_before
from specdec.documents.formats.catalogs.inlines import Inlines, Token
from specdec.documents.formats.source import TAG
from specdec.documents.formats.xmltree import Element
from specdec.documents.segments import Piece
from specdec.errors import SpecDecError

_KINDS = ("string", "string-array", "plurals")
_SYNTAX = re.compile(rf'{TAG.pattern}|\\u[\dA-Fa-f]{{4}}|\\.|"|[ \t\n]+|[^<\\" \t\n]+|.', re.DOTALL)
_ESCAPE = re.compile(r"\\(?:u([\dA-Fa-f]{4})|(.))", re.DOTALL)
_ESCAPES = {"\\": r"\\", "\n": r"\n", "\t": r"\t", "'": r"\'", '"': r"\""}
# Android would fold or drop these spaces, and people cannot see the rest.
_UNSEEN = re.compile(r"(?<= ) |[^\S ]|[\0-\x1f\ufffe\uffff]")


def _resources(text: str) -> tuple[Element, list[Element]]:
    """The root, and the resources to translate."""
    if (root := xmltree.parse(text)).name != "resources":
        raise SpecDecError(f"Android's strings are in <resources>, and not in <{root.name}>")
    own = [each for each in root.children if each.name in _KINDS]
    return root, [each for each in own if "false" not in _switches(root, each)]


def _switches(*elements: Element) -> list[str]:
    return [element.get("translatable") for element in elements]


def _messages(resource: Element) -> dict[Element, Message]:
    """A reference to another resource is none."""
    inlines, messages = Inlines(), {}
    key = "/".join(filter(None, [resource.name, resource.get("name"), resource.get("product")]))

    def child(element: Element) -> Iterator[str]:
        if element.name == "br":
            yield inlines.line_break(element.source)
        elif element.name == "g" or not element.inner:
            yield inlines.word(element.get("id"), element.source, element.get("id") + element.inner)
        else:
            yield from inlines.pair(element, child)

    for index, item in enumerate([resource] if resource.name == "string" else resource.children):
        if item.inner.lstrip().startswith(("@", "?")) or "false" in _switches(item):
            continue
        text = _unescaped(inlines.read(item, child))
        is_cdata = "<![CDATA[" in item.inner and not item.children
        own = key if item is resource else f"{key}/{item.get('quantity') or index}"
        quote = partial(_quoted, inlines, is_cdata)
        messages[item] = Message(own, item.inner_start, item.inner_end, text, quote)
    return messages


def _unescaped(pieces: Iterable[str]) -> str:
    """Outside quotation marks, white space folds into one space, and goes at the two ends."""
    out: list[str | None] = []
    is_quoted = False
    for piece in pieces:
        for own in [piece] if isinstance(piece, Token) else _SYNTAX.findall(piece):
            if own == '"':
                is_quoted = not is_quoted
            elif own[0] in " \t\n" and not is_quoted:
                out += [None] * bool(out and out[-1])
            else:
                out.append(own if isinstance(own, Token) else _ESCAPE.sub(_escaped, own))
    text = "".join(own or " " for own in (out[:-1] if out[-1:] == [None] else out))
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def _escaped(found: re.Match[str]) -> str:
    return chr(int(found[1], 16)) if found[1] else {"n": "\n", "t": "\t"}.get(found[2], found[2])


def _quoted(inlines: Inlines, is_cdata: bool, message: str) -> str:
    def escape(text: str) -> str:
        text = text.translate(str.maketrans(_ESCAPES))
        text = _UNSEEN.sub(lambda found: f"\\u{ord(found[0]):04x}", text)
        # A leading @ or ? would make it a reference.
        text = re.sub(r"\A[@?]", r"\\\g<0>", text) if message.startswith(("@", "?")) else text
        if is_cdata and "<" in text and "]]>" not in text:
            return f"<![CDATA[{text}]]>"
        return xmltree.escape(text)

    spelled = inlines.spelled(escape, message)
    return re.sub(r"(?:\A|(?<=\A<!\[CDATA\[)) | (?=(?:]]>)?\Z)", r"\\u0020", spelled)


def _parse(text: str, context: Context) -> list[Piece]:
    entries, (root, resources) = Entries(text, context), _resources(text)
    if root.get("locale") and context.target_lang and not context.is_output:
        entries.replace(*root.setting(**{"tools:locale": context.target_lang}))
    for resource in resources:
        messages = _messages(resource)
        forms = {item.get("quantity"): message for item, message in messages.items()}
        if "other" in forms and len(forms) == len(resource.children) and not context.is_output:
            _add_plurals(entries, resource, forms)
        else:
            for message in messages.values():
                entries.add(message)
    return entries.finish()


def _add_plurals(entries: Entries, resource: Element, forms: dict[str, Message]) -> None:
    """The target's quantities take the place of the source's. Comments stay with their items."""
    values, text = entries.plural_values(forms), entries.text
    items = {item.get("quantity"): item for item in resource.children}
    ends = [resource.inner_start, *(item.end for item in resource.children)]
    gaps = {
        name: text[end : item.start] for end, (name, item) in zip(ends, items.items(), strict=False)
    }
    indent = space_before(text, items["other"].start)
    pieces: list[Piece] = [gap.rstrip() for name, gap in gaps.items() if name not in values]
    for name, value in values.items():
        item, key = items.get(name, items["other"]), forms["other"].key.removesuffix("other") + name
        tag = xmltree.with_attributes(item.start_tag, {"quantity": name})
        pieces += [gaps.get(name, indent), tag, entries.keyed(key, [value]), item.end_tag]
    entries.replace(ends[0], ends[-1], *pieces)


def _structure(text: str) -> object:
    """Of a plural, only the form that every language has."""
    return [
        (message.key, shape_of(message.text))
        for resource in _resources(text)[1]
        for item, message in _messages(resource).items()
        if item.get("quantity") in ("", "other")
    ]


def _mismatch(name: str, text: str) -> str | None:
    if re.search(r"<resources[\s>]", text) and re.search(rf"<(?:{'|'.join(_KINDS)})\s", text):
        return None
    return "it has none of Android's strings, and there is no format for other XML"


FORMAT = Format(
    _parse,
    _structure,
    declared_encoding=xmltree.declared_encoding,
    encode=xmltree.encode,
    mismatch=_mismatch,
)
