"""The tags of Jekyll, Hugo and Jinja. Those programs run before Markdown is read.

A tag may stand anywhere and hold anything, so the parser reads a copy of the text that has a mask
over each tag. The copy has the same offsets.
"""

import re
from collections.abc import Iterator

from specdec.documents.cancel import check_cancelled
from specdec.documents.formats.tag import Tag
from specdec.documents.segments import Markup, spliced

# The masks: for what prints something, and for a statement, such as either tag of a pair.
OUTPUT, STATEMENT = "\ue000", "\ue001"
MASKS = OUTPUT + STATEMENT
# The names of tags and directives that hold no prose.
CODE_NAME = re.compile(
    r"code(?!-?tabs|-?group)|highlight|comment|math|[kl]atex|mermaid|plantuml|graphviz|chart|diagram"
    r"|terminal|console|script|style|toctree|eval|literal|\bhl\b|\bqr\b",
    re.IGNORECASE,
)

_TAG = re.compile(
    r"""
    (?<![`\\])(?P<ticks>`{1,2})(?!`)[^\r\n]{1,500}?(?<!`)(?P=ticks)(?!`)  # code shows its tags
    | \{\{[<%](?:(?!\{\{[<%]|```).)*?[>%]\}\}
    | \{%(?:(?!\{%|```).)*?%\}
    | \{\#\s(?:(?!\{\#|```).)*?\s\#\}
    | \{\{(?:(?!\n\s*\n|```)[^{}])*\}\}
    """,
    re.VERBOSE | re.DOTALL,
)
_NAME = re.compile(r"\{(?:\{[<%]|%)[-~+]?\s*(/|end_?)?\s*([\w./-]*\w)")
_STATEMENTS = {"else", "elsif", "elif", "when", "assign", "set", "break", "continue"}
_LINE_OF_CODE = re.compile(r"\s*(?:[$}\[]|[a-z_][\w.-]*(?::|\s*=|\())|.*(?:[{;]\s*$|-->| = )")
# The tags leave nothing behind, so these are fences.
_TAG_AND_FENCE = re.compile(f"(?<!{STATEMENT})({STATEMENT}+)(```+|~~~+)")
_FENCE_AND_TAG = re.compile(f"(?:(?<=```)|(?<=~~~)){STATEMENT}+")


def masked(text: str) -> str:
    text = spliced(text, ((a, b, mask * (b - a)) for a, b, mask in sorted(_masks(text))))
    if STATEMENT not in text:
        return text
    return _FENCE_AND_TAG.sub(lambda tag: " " * len(tag[0]), _TAG_AND_FENCE.sub(r"\2\1", text))


def items(source: str) -> Iterator[Markup | Tag]:
    """The tags under a run of `STATEMENT`."""
    for found in _TAG.finditer(source):
        name = _NAME.match(found[0])
        if name and name[2] not in _STATEMENTS:
            yield Tag("{" + name[2], found[0], bool(name[1]))
        else:
            yield Markup("point", found[0])


def _masks(text: str) -> list[tuple[int, int, str]]:
    masks: list[tuple[int, int, str]] = []
    # By name: the indices in `masks` of the tags that may yet be closed.
    opened: dict[str, list[int]] = {}
    for found in _TAG.finditer(text):
        check_cancelled()
        start, end = found.span()
        if found["ticks"]:  # for MkDocs and pandoc, a bar in code ends no cell
            masks += [(at, at + 1, OUTPUT) for at in range(start, end) if text[at] == "|"]
            continue
        closes, name = tag.groups() if (tag := _NAME.match(found[0])) else (None, "")
        is_statement = closes or name in _STATEMENTS or found[0].startswith("{#")
        masks.append((start, end, STATEMENT if is_statement else OUTPUT))
        if not closes:
            opened.setdefault(name, []).append(len(masks) - 1)
        elif opened.get(name) and (index := opened[name].pop()) < len(masks) - 1:
            first, body, _ = masks[index]
            masks[index] = (first, body, STATEMENT)
            if CODE_NAME.search(name) or (index == len(masks) - 2 and _is_code(text[body:start])):
                for inner_start, inner_end, _ in masks[index + 1 : -1]:
                    _forget(opened, text[inner_start:inner_end], index)
                masks[index:] = [(first, end, OUTPUT)]
    return masks


def _forget(opened: dict[str, list[int]], source: str, index: int) -> None:
    """A tag within code opens nothing."""
    own = opened.get(name[2], []) if (name := _NAME.match(source)) else []
    while own and own[-1] > index:
        own.pop()


def _is_code(body: str) -> bool:
    """For a pair of tags whose name says nothing."""
    lines = [line for line in body.splitlines() if line.strip()]
    code = sum(bool(_LINE_OF_CODE.match(line)) and "](" not in line for line in lines)
    return "```" not in body and "~~~" not in body and 2 * code > len(lines)
