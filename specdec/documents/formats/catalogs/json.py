"""JSON catalogs, as of i18next, FormatJS, Vue and browser extensions, and Flutter's ARB files.

`json` checks the file and reads and writes each value. This module only finds the values' places.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

from specdec.documents.cancel import check_cancelled
from specdec.documents.formats import Context, Format, icu
from specdec.documents.formats.catalogs import signs
from specdec.documents.formats.catalogs.entries import Entries, Message, shape_of, space_before
from specdec.documents.segments import Piece, spliced
from specdec.errors import SpecDecError

_TOKEN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|[\[\]{}]|[^\s\[\]{},:]+')
_DEEPEST = 100
# ARB's and MediaWiki's metadata, a schema, and what people use for comments.
_METADATA = re.compile(r"@.*|\$schema|//.*|_+comments?\w*|smartling")
_MESSAGE_KEYS = ("message", "defaultMessage")
_BESIDE_A_MESSAGE = {"description", "placeholders", "id", "meaning", "example", "context"}
# i18next's keys, or a form's name alone.
_FORM = re.compile(rf"(?P<stem>.*_|)(?P<category>{'|'.join(icu.CATEGORIES)})", re.DOTALL)
# A browser extension spells a link as two placeholders. Within a tag, each reads as an edge of one.
_EDGE = re.compile(r"\$(?:(\w+)_)?(?:START|BEGIN|(END))(?:_(\w+))?\$")
_EDGE_IN_TAG = re.compile(r"</?edge\w* (\$\w+\$)>")


@dataclass(eq=False, slots=True)
class _Node:
    # Its name in an object or its index in an array, and where that name is.
    key: str
    key_start: int
    key_end: int
    start: int
    end: int
    # An empty dict or list for an object or an array.
    value: object
    children: list["_Node"] = field(default_factory=list)

    @property
    def members(self) -> list["_Node"]:
        return [child for child in self.children if not _METADATA.fullmatch(child.key)]


def _tree(text: str) -> _Node:
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        line, problem = getattr(error, "lineno", 1), getattr(error, "msg", "it nests too deep")
        raise SpecDecError(f"line {line} is not valid JSON: {problem}") from None
    stack, name = [_Node("", 0, 0, 0, 0, [])], None
    for token in _TOKEN.finditer(text):
        check_cancelled()
        parent = stack[-1]
        if token[0] in "]}":
            stack.pop().end = token.end()
        elif isinstance(parent.value, dict) and not name:
            name = token
        else:
            key = json.loads(name[0]) if name else str(len(parent.children))
            value = json.loads({"{": "{}", "[": "[]"}.get(token[0], token[0]))
            parent.children.append(
                node := _Node(key, *(name or token).span(), *token.span(), value)
            )
            stack += [node] * isinstance(value, dict | list)
            name = None
        if len(stack) > _DEEPEST:
            raise SpecDecError(f"its values nest over {_DEEPEST} deep")
    if not isinstance((root := stack[0].children[0]).value, dict | list):
        raise SpecDecError("a JSON catalog is an object with messages in it")
    return root


def _leaves(node: _Node, path: str = "") -> Iterator[tuple[str, _Node, _Node]]:
    """The values that may be messages, each after its parent's path and its parent."""
    members = node.members
    if not path and members and all(map(_has_one_message, members)):
        for entry in members:
            own = (child for child in entry.children if child.key in _MESSAGE_KEYS)
            yield from ((f"{entry.key}/", entry, child) for child in own)
        return
    for child in members:
        if isinstance(child.value, dict | list):
            yield from _leaves(child, f"{path}{child.key}/")
        else:
            yield path, node, child


def _has_one_message(node: _Node) -> bool:
    keys = [child.key for child in node.members if child.key not in _BESIDE_A_MESSAGE]
    return len(keys) == 1 and keys[0] in _MESSAGE_KEYS


def _parse(text: str, context: Context, has_plural_keys: bool = True) -> list[Piece]:
    entries, root = Entries(text, context), _tree(text)
    # A file that escapes its letters is read by something that may need that.
    quote = partial(_quoted, text.isascii() and bool(re.search(r"\\u(?!00[0-7])", text)))
    messages = {
        node: (parent, Message(path + node.key, node.start, node.end, _tagged(node.value), quote))
        for path, parent, node in _leaves(root)
        if isinstance(node.value, str)
    }
    edits: dict[_Node, tuple[int, int, Sequence[Piece]]] = {}
    parents = dict.fromkeys(parent for parent, _ in messages.values())
    for parent in parents if has_plural_keys and not context.is_output else ():
        own = {node: messages[node][1] for node in parent.children if node in messages}
        edits |= _plurals(entries, parent, own)
    for node, (_, message) in messages.items():
        if node not in edits:
            edits[node] = (
                node.start,
                node.end,
                [entries.keyed(message.key, [entries.value(message)])],
            )
    for node in root.children if context.target_lang and not context.is_output else ():
        if node.key == "@@locale":
            edits[node] = node.start, node.end, [quote(str(context.target_lang).replace("-", "_"))]
    for start, end, pieces in sorted(edits.values(), key=lambda edit: edit[0]):
        entries.replace(start, end, *pieces)
    return entries.finish()


def _tagged(text: str) -> str:
    def tag(edge: re.Match[str]) -> str:
        name = (edge[1] or "") + (edge[3] or "")
        return f"<{'/' * bool(edge[2])}edge{name[:30]} {edge[0]}>" if name else edge[0]

    edges = [bool(edge[2]) for edge in _EDGE.finditer(text)]
    return _EDGE.sub(tag, text) if 2 * sum(edges) == len(edges) else text


def _quoted(is_ascii: bool, text: str) -> str:
    return json.dumps(_EDGE_IN_TAG.sub(r"\1", text), ensure_ascii=is_ascii)


def _plurals(
    entries: Entries, parent: _Node, messages: dict[_Node, Message]
) -> Iterator[tuple[_Node, tuple[int, int, Sequence[Piece]]]]:
    """The target's forms take the place of a plural's first form, and its other forms go."""
    groups: dict[str, dict[str, _Node]] = {}
    for node in messages:
        if found := _FORM.fullmatch(node.key):
            groups.setdefault(found["stem"], {}).setdefault(found["category"], node)
    before = {node: previous for previous, node in pairwise(parent.children)}
    for stem, nodes in groups.items():
        forms = {category: messages[node] for category, node in nodes.items()}
        if not _is_plural(stem, forms, parent):
            continue
        kind = "selectordinal" if stem.endswith("_ordinal_") else "plural"
        values = entries.plural_values(forms, kind)
        if "zero" in forms and "zero" not in values:  # i18next asks for it in any language
            values = {"zero": entries.value(forms["zero"]), **values}
        first, *others = nodes.values()
        text, path = entries.text, forms["other"].key.removesuffix("other")
        space = space_before(text, max(node.key_start for node in nodes.values()))
        pieces: list[Piece] = []
        for category, value in values.items():
            name = forms["other"].quote(stem + category) + text[first.key_end : first.start]
            pieces += [f",{space}", name, entries.keyed(path + category, [value])]
        yield first, (first.key_start, first.end, pieces[1:])
        yield from ((node, (before[node].end, node.end, [])) for node in others)


def _is_plural(stem: str, forms: dict[str, Message], parent: _Node) -> bool:
    """`gender_other` is none, nor are `step_one` and `step_two`."""
    if "other" not in forms:
        return False
    if not stem:
        return "one" in forms and len(forms) == len(parent.members)
    return forms.keys() - {"zero"} == {"one", "other"} or "{{count" in forms["other"].text


def _structure(text: str) -> object:
    """Of a plural, only the form that every language has."""
    return sorted(
        (
            (path + node.key, shape_of(node.value) if isinstance(node.value, str) else node.value)
            for path, _, node in _leaves(_tree(text))
            if not (found := _FORM.fullmatch(node.key)) or found["category"] == "other"
        ),
        key=lambda entry: entry[0],
    )


def _mismatch(name: str, text: str) -> str | None:
    try:
        root = _tree(text.removeprefix("\ufeff"))
    except SpecDecError:  # under a catalog's name, `parse` will say what is wrong
        return None if signs.has_catalogs_name(name) else signs.refusal("json")
    leaves = list(_leaves(root))
    # A list of objects is a table of data.
    has_records = any(
        re.search(r"(?:\A|/)\d+/\Z", path) and leaf.key in ("id", "type")
        for path, _, leaf in leaves
    )
    if has_records or (
        isinstance(root.value, list) and not any(map(_has_one_message, root.members))
    ):
        return signs.refusal("json")
    return signs.mismatch(name, "json", [leaf.value for _, _, leaf in leaves])


def _with_commas(text: str) -> str:
    """A comma between any two members, and nowhere else."""
    edits = []
    for first, second in pairwise(_TOKEN.finditer(text)):
        if ":" not in (gap := text[first.end() : second.start()]):
            is_needed = first[0] not in ("[", "{") and second[0] not in ("]", "}")
            if gap.count(",") != is_needed:
                edits.append((first.end(), second.start(), "," * is_needed + gap.replace(",", "")))
    return spliced(text, edits)


JSON = Format(_parse, _structure, mismatch=_mismatch, rejoined=_with_commas)
ARB = Format(partial(_parse, has_plural_keys=False), _structure, rejoined=_with_commas)
