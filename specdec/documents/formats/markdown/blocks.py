"""Find the blocks of a Markdown text. markdown-it does that, with added rules for the dialects."""

import re
from array import array
from collections.abc import Iterator
from functools import cache
from sys import intern
from typing import Any, Literal, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.rules_block import StateBlock
from markdown_it.rules_block.html_block import HTML_SEQUENCES
from markdown_it.token import Token
from mdit_py_plugins.deflist import deflist_plugin
from mdit_py_plugins.footnote import footnote_plugin

from specdec.documents.cancel import check_cancelled
from specdec.documents.formats.markdown.templates import CODE_NAME, MASKS, OUTPUT
from specdec.documents.formats.source import LINE_END
from specdec.errors import SpecDecError

# How deep lists, quotes and the like may nest. The parser recurses for each level.
MAX_DEPTH = 50

# marker: a dialect's own line, which may have a title. kept: code, math and the like.
# layout: a table whose cells are told apart by their columns.
Kind = Literal["paragraph", "heading", "cell", "html", "marker", "definition", "kept", "layout"]
_KINDS: dict[str, Kind] = {"heading_open": "heading", "th_open": "cell", "td_open": "cell"}
_LEAVES: dict[str, Kind] = {
    "html_block": "html",
    "marker": "marker",
    "definition": "definition",
    "layout": "layout",
}
_CONTAINERS = ("list_item_", "blockquote_", "dd_", "footnote_reference_", "box_")

# MkDocs' admonitions and tabs, whose body is indented.
_BOX = re.compile(r"""(?:!!!|\?\?\?\+?) *[A-Za-z"]|===[!+]{0,2} +["']""")
_MARKER = re.compile(
    rf"""
    :::.* | ///+(?:\ .*)?                       # a fenced div, a directive or a block
    | \{{(?::|\ *[.\#])[^{{}}]*\}}              # attributes
    | \*\[[^\]]+\]:.* | \([^\s()]+\)=           # an abbreviation, and MyST's target
    | -+8<-+.* | \[TOC\]                        # an included file, and the contents
    | import\ .*['"];?                          # MDX
    | [{MASKS}][{MASKS}\ \t]*
    """,
    re.VERBOSE,
)
# MyST's directives with backticks hold code, unless they are among these.
_PROSE_FENCE = re.compile(
    r"(```+|~~~+)\{(?:admonition|attention|caution|danger|error|hint|important|note|seealso|tip"
    r"|warning|todo|figure|figure-md|image|table|list-table|margin|sidebar|topic|epigraph|dropdown"
    r"|toggle|card|grid|grid-item|grid-item-card|tab-set|tab-item|div|container|only|deprecated"
    r"|versionadded|versionchanged)\}"
)
_COLON_FENCE = re.compile(r"(:::+) *\{([a-z][\w:-]*)\}")
_OPTIONS = re.compile(r"(?:\n[ \t>]*:[\w-]+:(?: .*)?(?=\n|\Z))+|\n *---(?:\n.+){1,40}?\n *---")
# TeX that is set apart. `$$` before words may be a price, so that is left to the inline rules.
_TEX = re.compile(
    r"""
    \$\$[ \t]*\n (?:[^$`]|\$(?!\$)){0,5000} (?<=[\n\t >}])\$\$ (?:[ \t]*[({].*)?
    | \$\$(?=.*[\\^_=]) (?:[^$`\n]|\n(?![ \t]*\n)){1,5000} \$\$ (?:[ \t]*[({].*)?
    | \\\[[ \t]*\n (?:(?!\\\[[ \t]*\n)[^`]){0,5000}? \\\]
    | \\begin\{([\w*]+)\} (?:(?!\\begin\{\1\})[^`]){0,5000}? \\end\{\1\}
    """,
    re.VERBOSE,
)
# Pandoc's grid tables, and its tables with dashes under each column.
_GRID = re.compile(r"\+(?:[-=:]+\+)+ *(?:\n[ \t>]*[+|].*){2,}")
_DASHES = r" *--+(?: +--+)+ *"
_COLUMNS = re.compile(
    rf"(?:---+ *\n(?:.*\w.*\n){{1,5}})?{_DASHES}\n(?:(?! *--).*\n){{1,300}} *---[- ]*(?=\n\n|\n?\Z)"
    rf"|(?:.*\n)?{_DASHES}(?:\n.*\S.*)+"
)
_RAW_HTML = re.compile(r"<!--|<(script|style|pre|textarea)(?=[\s>])", re.IGNORECASE)
_HOLDS_MARKDOWN = re.compile(r"<\w[^<>]*\smarkdown\b[^<>]*>")
# MkDocs and pandoc read these as Markdown even right after HTML.
_ENDS_HTML = re.compile(r"```|~~~|#{1,6} |:::|!!! |[-*] +[^\s<]|\[[^\]]+\]: ")
_PLACEHOLDER = Token("", "", 0)


class Block(NamedTuple):
    kind: Kind
    start: int
    end: int
    # The containers that begin and end before it, and what sort of block it is.
    shape: str


class Blocks:
    """`text` has masks over its template tags. The tokens are dropped as soon as they are read."""

    def __init__(self, text: str) -> None:
        self.found: list[Block] = []
        self._text, self._at = text, 0
        self._starts = array("q", [0])
        self._starts.extend(found.end() for found in LINE_END.finditer(text))
        self._shape: list[str] = []
        self._read = self.depth = 0
        self.env: dict[str, Any] = {"blocks": self}
        self.read(_parser().parse(text, self.env))
        del self.env["blocks"]

    def read(self, tokens: list[Token]) -> None:
        for index in range(self._read, len(tokens)):
            token, tokens[index] = tokens[index], _PLACEHOLDER
            if token.nesting:
                self.depth += token.nesting * token.type.startswith(_CONTAINERS)
                self._shape.append(token.type)
                self._shape += [token.tag] * (token.type == "heading_open")
            elif token.map and (token.content or token.type != "inline"):
                self._add(token, *token.map)
        self._read = len(tokens)

    def _add(self, token: Token, first: int, end: int) -> None:
        text = self._text
        if token.type == "inline":
            opening = self._shape[-2 if self._shape[-1][1:].isdigit() else -1]
            kind = _KINDS.get(opening, "paragraph")
            start, stop = self._located(token.content, first, kind == "cell")
        else:
            kind = _LEAVES.get(token.type, "kept")
            start, stop = self._starts[first], self._stop(end - 1)
            if kind in ("html", "marker", "layout"):
                start = self._located(token.content.partition("\n")[0].strip(), first, False)[0]
        if self._at <= start <= stop <= len(text):  # else it is left over, and so flagged
            shape = " ".join([*self._shape, token.type])
            self.found.append(Block(kind, start, stop, intern(shape)))
            self._shape.clear()
            self._at = stop

    def _located(self, content: str, line: int, is_cell: bool) -> tuple[int, int]:
        """The parser gives a block's lines without the prefixes of its containers."""
        text, start, stop = self._text, self._starts[line], self._stop(line)
        if is_cell:
            content = content.replace("|", "\\|")
            start = text.find(content, max(self._at, start), stop)
            return start, start + len(content)
        first, last = content.partition("\n")[0], content.rpartition("\n")[2].lstrip(" \t")
        line += content.count("\n")
        end = text.rfind(last, self._starts[line], self._stop(line)) + len(last)
        return text.rfind(first, start, stop), end

    def _stop(self, line: int) -> int:
        if line + 1 >= len(self._starts):
            return len(self._text)
        end = self._starts[line + 1]
        return end - 1 - self._text.endswith("\r\n", 0, end)


def shapes(text: str) -> Iterator[str]:
    return (block.shape for block in Blocks(text).found)


@cache
def _parser() -> MarkdownIt:
    options = {"alerts": False, "inline_definitions": True, "maxNesting": 2 * MAX_DEPTH + 9}
    parser = MarkdownIt("gfm-like2", options)
    parser.use(footnote_plugin, inline=False, move_to_end=False).use(deflist_plugin)
    parser.validateLink = lambda url: True  # type: ignore[method-assign]
    rules: Any = parser.block.ruler
    interrupts = {"alt": ["paragraph", "reference", "blockquote", "list"]}
    for rule in (_progress, _box, _directive, _marker, _tex):
        rules.before("table", rule.__name__, rule, interrupts)
    rules.before("table", "layout", _layout)
    rules.before("html_block", "html", _html)
    return parser.disable(["inline", "linkify", "text_join"])


def _progress(state: StateBlock, line: int, _end: int, silent: bool) -> bool:
    """A rule that matches nothing, and so runs before every block."""
    check_cancelled()
    if not silent:
        blocks = state.env["blocks"]
        blocks.read(state.tokens)
        if blocks.depth > MAX_DEPTH:
            raise SpecDecError(f"lists and quotes are nested more than {MAX_DEPTH} deep")
    return False


def _box(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    if state.is_code_block(line) or not _BOX.match(state.src, _start(state, line)):
        return False
    if not silent:
        _push(state, "marker", line, line + 1)
        body = state.skipEmptyLines(line + 1)
        if body < end and state.sCount[body] > state.sCount[line]:
            _push_body(state, body, end, min(state.sCount[body], state.sCount[line] + 4))
    return True


def _directive(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    """A MyST directive. Around prose its fences are markers, and the first has its options."""
    start = _start(state, line)
    colons = _COLON_FENCE.match(state.src, start)
    if state.is_code_block(line) or not (fence := colons or _PROSE_FENCE.match(state.src, start)):
        return False
    if silent:
        return True
    options = _OPTIONS.match(state.src, state.eMarks[line])
    body = min(line + 1 + (options[0].count("\n") if options else 0), end)
    holds_code = colons and CODE_NAME.search(colons[2])
    if colons and not holds_code:
        _push(state, "marker", line, body)
        return True
    closing = re.compile(f"{fence[1]}+")
    lines = (each for each in range(body, end) if not state.is_code_block(each))
    last = next((each for each in lines if closing.fullmatch(_text(state, each))), end)
    if holds_code:
        _push(state, "fence", line, min(last + 1, end))
        return True
    _push(state, "marker", line, body)
    line_max, state.lineMax = state.lineMax, last
    _push_body(state, body, last, state.blkIndent)
    state.lineMax = line_max
    if state.line >= last and last < end:
        _push(state, "fence", last, last + 1)
    return True


def _marker(state: StateBlock, line: int, _end: int, silent: bool) -> bool:
    text = _text(state, line)
    # MyST's comment. At the top of a file, it is pandoc's title.
    is_comment = line and not silent and text[:2] in ("%", "% ") and "|" not in text
    if not (is_comment or _MARKER.fullmatch(text)):
        return False
    if silent:  # a tag that prints may be a word of a wrapped sentence
        before = _text(state, line - 1)[-1:]
        return bool(text.strip(OUTPUT)) or not (before.islower() or before == ",")
    if state.is_code_block(line) and text[0] not in MASKS:
        return False
    _push(state, "marker", line, line + 1)
    return True


def _tex(state: StateBlock, line: int, end: int, silent: bool) -> bool:
    if state.is_code_block(line) or not (found := _TEX.match(state.src, _start(state, line))):
        return False
    last = line + found[0].count("\n")
    if last >= end or state.src[found.end() : state.eMarks[last]].strip(" \t.,"):
        return False
    if not silent:
        _push(state, "math", line, last + 1)
    return True


def _layout(state: StateBlock, line: int, end: int, _silent: bool) -> bool:
    start = _start(state, line)
    found = _GRID.match(state.src, start) or _COLUMNS.match(state.src, start)
    if not found or state.is_code_block(line) or state.src.startswith(("```", "~~~", "#"), start):
        return False
    _push(state, "layout", line, min(line + 1 + found[0].count("\n"), end))
    return True


def _html(state: StateBlock, first: int, end: int, _silent: bool) -> bool:
    """CommonMark's HTML blocks that end at a blank line, but never within a comment or script."""
    text = _text(state, first)
    starts = [bool(opening.match(text)) for opening, _, _ in HTML_SEQUENCES if text[:1] == "<"]
    if not any(starts[5:]) or any(starts[:5]):
        return False
    line, raw_end = first, 0
    while True:
        check_cancelled()
        raw_end = _raw_end(state, max(raw_end, _start(state, line)), state.eMarks[line])
        opens_markdown = _HOLDS_MARKDOWN.search(text)
        following = state.skipEmptyLines(line + 1)
        # Within deeply indented HTML, what follows a blank line is not meant as code.
        is_deep = following < end and state.is_code_block(line) and state.is_code_block(following)
        if (line := following if is_deep and "summary>" not in text else line + 1) >= end:
            break
        if (text := _text(state, line)) and state.sCount[line] < state.blkIndent:
            break
        is_markdown = _ENDS_HTML.match(text) and not state.is_code_block(line)
        if raw_end <= _start(state, line) and (not text or opens_markdown or is_markdown):
            break
    _push(state, "html_block", first, line)
    return True


def _raw_end(state: StateBlock, at: int, line_end: int) -> int:
    """Where the last comment or script that begins in this stretch ends."""
    unclosed = state.env.setdefault("unclosed", set())
    while found := _RAW_HTML.search(state.src, at, line_end):
        closing = f"</{found[1]}" if found[1] else "-->"
        if closing in unclosed or (at := state.src.find(closing, found.end())) < 0:
            unclosed.add(closing)
            at = found.end()
    return at


def _start(state: StateBlock, line: int) -> int:
    return state.bMarks[line] + state.tShift[line]


def _text(state: StateBlock, line: int) -> str:
    return state.src[_start(state, line) : state.eMarks[line]].rstrip()


def _push(state: StateBlock, name: str, first: int, end: int) -> None:
    token = state.push(name, "", 0)
    token.map, token.content, state.line = [first, end], _text(state, first), end


def _push_body(state: StateBlock, first: int, end: int, indent: int) -> None:
    outer, state.blkIndent = state.blkIndent, indent
    state.push("box_open", "div", 1)
    state.md.block.tokenize(state, first, end)
    state.push("box_close", "div", -1)
    state.blkIndent = outer
