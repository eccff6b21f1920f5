"""Find the inline markup of a paragraph, and the text within that markup, such as a title."""

import re
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.common.utils import normalizeReference
from markdown_it.rules_inline import StateInline

from specdec.documents.cancel import check_cancelled
from specdec.documents.formats.markdown.templates import MASKS, OUTPUT, STATEMENT
from specdec.documents.sentences import Range

# The document's link references, and the names of its headings.
Env = dict[str, Any]
Rule = Callable[[StateInline, bool], bool]

ATTRIBUTES = (
    r"""\{(?::|\s*[-.#=]|\s*[\w-]+=|(?=[ ][\w-]+[ ]\}))(?:[^{}"]|"[^"]{0,2000}"){0,1000}\}"""
)
# These have no emphasis or links inside. A group's name is the token's type.
_VERBATIM = re.compile(
    rf"""
    (?P<text> ://[\w./?=&%\#:+-]{{0,2000}}[^\W_] )                      # the rest of a URL
    | (?P<statement> {STATEMENT}+ )
    | (?P<attributes> {ATTRIBUTES} )
    | (?P<point> \[\^[^\s\[\]]+\] )                                     # a footnote
    | (?P<role> (?:\{{[\w:+.-]{{1,60}}\}}|(?<!\w)(?::[\w+.-]{{1,40}}){{1,3}}:)
      `[^`]{{1,500}}` )
    | (?P<word> {OUTPUT}+ | \{{_\w{{1,60}}\}} | \*\|[\w:]{{1,80}}\|\*   # placeholders
      | !?\[\[[^\[\]\n]{{1,200}}\]\](?![(\[])                           # a wiki link
      | \[(?:[^\[\]@]{{0,200}}\s)?-?@[\w{{][^\[\]]{{0,500}}\](?![(\[{{])  # citations
      | (?<![\w.\\])@\w+(?:[:./-]\w+)*
      | \\\((?=[^)]{{0,300}}?(?:\\\w|[=^_])|\w\\)[^`]{{1,300}}?\\\)     # math
      | \\\[(?=[^\]]{{0,300}}?(?:\\\w|[=^]))[^`]{{1,300}}?\\\]
      | \$\$(?!(?:\s+[^\W\d_]{{2,}}[,.]?){{2}}[^$\\^_=]*\$)(?=\s*[^\s$])[^$`]{{1,2000}}\$\$
      | (?<![\d$])\$(?![\s$]|[\d.,]+\ [^\W\d_]{{2}})[^$`]{{1,500}}(?<![\s\\])\$(?![\w$]) )
    """,
    re.VERBOSE,
)
# Sphinx's roles that may have a label before their target.
_LABELLED_ROLE = re.compile(r"[{:](?:std:)?(?:ref|doc|term|download|any)[}:]`([^`<]*[^`<\s])\s*<")
_MARKED = re.compile(r"(?<![\w=^])(==|\^\^)(?=\w)[^=^`\[\]]{1,300}(?<=\S)\1(?![\w=^])")
# What makes brackets a span, or a link that CommonMark does not accept.
_TARGET = re.compile(
    rf"\((?:[^()]|\([^()]*\)){{0,500}}\)|(?:\n *)?\[[^\[\]]{{0,200}}\]|(?={ATTRIBUTES})"
)
_TITLE = re.compile(
    r"""(?<=\s)(?:"((?:[^"\\]|\\.)+)"|'((?:[^'\\]|\\.)+)'|\(([^()]+)\))\s*\)?\s*\Z"""
)
_TEXT_ATTRIBUTE = re.compile(r"""(?<=[\s{])(?:title|alt|fig-alt|fig-cap)=(?:"([^"]+)"|'([^']+)')""")
# Line breaks are left in the text, which spares two tokens for each line.
_MAY_START_MARKUP = re.compile(rf"[!$&*:<=@\[\\\]^_`{{~{MASKS}]")


class Span(NamedTuple):
    """A piece of inline markup."""

    type: str
    start: int
    end: int
    # 1 if it opens, and -1 if it closes.
    nesting: int
    # The text within it that is translated apart.
    holes: tuple[Range, ...]
    # For a reference that is named by its own text: that text, which the translation must spell.
    name: Range | None
    target: str


def spans(text: str, env: Env) -> Iterator[Span]:
    if not _MAY_START_MARKUP.search(text):
        return
    for token in _parser().inline.parse(text, _parser(), env, []):
        if token.type.startswith("text") or "range" not in (meta := token.meta):
            continue
        (start, end), name, nesting = meta["range"], token.type, token.nesting
        if token.tag in ("em", "strong", "s"):  # `**` was two tokens, and this is the inner one
            name, size = token.tag, len(token.markup)
            start, end = (end - size, end) if nesting > 0 else (start, start + size)
        elif token.markup == "autolink":
            name, nesting = "word", 0
        holes, target = tuple(meta.get("holes", ())), str(token.attrs.get("href", ""))
        yield Span(name, start, end, nesting, holes, meta.get("name"), target)


def title_in(text: str, start: int, end: int) -> list[Range]:
    """The title at the end of a link or of a reference's definition."""
    found = _TITLE.search(text, start, end)
    return [found.span(found.lastindex or 0)] if found else []


def texts_in_attributes(text: str, start: int, end: int) -> list[Range]:
    return [each.span(each.lastindex or 0) for each in _TEXT_ATTRIBUTE.finditer(text, start, end)]


@cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("gfm-like2", {"strikethrough_single_tilde": False})
    parser.disable(["linkify", "newline"])
    parser.validateLink = lambda url: True  # type: ignore[method-assign]
    parser.inline.terminator_re = _MAY_START_MARKUP
    rules = parser.inline.ruler
    for own in (_verbatim, _note, _marked):
        rules.before("escape", own.__name__, own)
    rules.after("link", "_bracketed", _bracketed)
    for name, rule in zip(rules.get_active_rules(), rules.getRules(""), strict=True):
        if name not in ("text", "entity") and not name.startswith("_"):  # added rules record ranges
            rules.at(name, partial(_recording, name, rule))
    return parser


def _recording(name: str, rule: Rule, state: StateInline, silent: bool) -> bool:
    """Run an inline rule, and note in its tokens where they are, which markdown-it does not."""
    start, count = state.pos, len(state.tokens)
    if not (matched := rule(state, silent)) or silent or len(state.tokens) == count:
        return matched
    tokens, end = state.tokens[count:], state.pos
    last = tokens[-1].meta
    last["range"] = (start, end)
    if name in ("emphasis", "strikethrough"):  # each delimiter is text until it finds a partner
        for token in reversed(tokens):
            token.meta["range"] = (end - len(token.content), end)
            if (end := end - len(token.content)) <= start:
                break
    elif name in ("link", "image"):
        bracket = start + (name == "image")
        label_end = state.md.helpers.parseLinkLabel(state, bracket, name == "link")
        rest = state.src[label_end:end]
        last["holes"] = title_in(state.src, label_end + 3, end) if rest[:2] == "](" else []
        last["name"] = (bracket + 1, label_end) if rest in ("]", "][]") else None
        if name == "image":
            last["holes"].insert(0, (bracket + 1, label_end))
        else:
            opening = next(token for token in tokens if token.type == "link_open")
            opening.meta["range"], last["range"] = (start, start + 1), (label_end, end)
    return True


def _verbatim(state: StateInline, silent: bool) -> bool:
    check_cancelled()
    if not (found := _VERBATIM.match(state.src, state.pos, state.posMax)):
        return False
    name, (start, end) = found.lastgroup or "", found.span()
    if silent:
        pass
    elif name == "text":
        state.append_pending(found[0])
    elif name == "role" and (role := _LABELLED_ROLE.match(state.src, start, end)):
        _push(state, name, start, role.start(1), 1)
        _push(state, name, role.end(1), end, -1)
    else:
        holes = texts_in_attributes(state.src, start, end) if name == "attributes" else []
        _push(state, name, start, end, holes=holes)
    state.pos = end
    return True


def _note(state: StateInline, silent: bool) -> bool:
    """Pandoc's `^[inline note]`."""
    start = state.pos
    if not state.src.startswith("^[", start, state.posMax):
        return False
    if (end := state.md.helpers.parseLinkLabel(state, start + 1)) < 0:
        return False
    if not silent:
        _push(state, "point", start, end + 1, holes=[(start + 2, end)])
    state.pos = end + 1
    return True


def _marked(state: StateInline, silent: bool) -> bool:
    """MkDocs' `==marked==` and `^^inserted^^`."""
    if not (found := _MARKED.match(state.src, state.pos, state.posMax)):
        return False
    return _pair(state, silent, (state.pos + 2, found.end() - 2), found.end())


def _bracketed(state: StateInline, silent: bool) -> bool:
    """A span, or a link whose target has spaces, is defined elsewhere, or is a heading's name."""
    text, start = state.src, state.pos
    # While the end of an outer link is sought, these must be plain brackets, as links do not nest.
    if silent or text[start] != "[" or (end := state.md.helpers.parseLinkLabel(state, start)) < 0:
        return False
    found = _TARGET.match(text, end + 1, state.posMax)
    if text[start - 1 : start].isalnum() and not (found and found[0][:1] != "["):
        return False  # as in a[i][j]
    stop = found.end() if found else end + 1
    name = (end + 2, stop - 1) if stop > end + 3 and text[end + 1] == "[" else (start + 1, end)
    # Pandoc finds a heading by its text, so the name is translated just as the heading is.
    is_reference = not found or found[0][:1] == "["
    key = normalizeReference(text[slice(*name)]) if is_reference else ""
    holes = [name] if key and key in state.env.get("headings", ()) else []
    if holes and name[0] < end:
        _push(state, "heading_name", start, stop, holes=holes).attrs["href"] = key
        state.pos = stop
        return True
    if not found:
        return False
    _pair(state, silent, (start + 1, end), stop)
    closing = state.tokens[-1]
    closing.meta["holes"] = holes or title_in(text, end + 3, stop)
    closing.meta["name"] = name if found[0] == "[]" else None
    if holes:
        closing.type, closing.attrs["href"] = "heading_name", key
    return True


def _pair(state: StateInline, silent: bool, inner: Range, end: int) -> bool:
    if not silent:
        outer_end = state.posMax
        _push(state, "pair", state.pos, inner[0], 1)
        state.pos, state.posMax = inner
        state.md.inline.tokenize(state)
        state.posMax = outer_end
        _push(state, "pair", inner[1], end, -1)
    state.pos = end
    return True


def _push(
    state: StateInline, name: str, start: int, end: int, nesting: Any = 0, **meta: object
) -> Any:
    token = state.push(name, "", nesting)
    token.meta = {"range": (start, end), **meta}
    return token
