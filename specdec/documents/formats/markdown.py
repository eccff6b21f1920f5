"""Markdown, in GitHub's dialect, with the extensions that site generators have in common.

markdown-it finds the blocks and the inline markup. A translation is parsed again before it is
used, as whether `*` or `[` is markup depends on the words around it.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from itertools import pairwise
from typing import Any

from markdown_it import MarkdownIt
from markdown_it.common.utils import unescapeAll
from markdown_it.rules_inline import StateInline
from markdown_it.token import Token
from mdit_py_plugins.admon import admon_plugin
from mdit_py_plugins.container import container_plugin
from mdit_py_plugins.deflist import deflist_plugin
from mdit_py_plugins.dollarmath import dollarmath_plugin
from mdit_py_plugins.footnote import footnote_plugin
from mdit_py_plugins.front_matter import front_matter_plugin

from specdec.documents.formats import Format, html
from specdec.documents.formats.source import TAG, Line, Pieces, Tag, lines_of, paired
from specdec.documents.segments import Field, Kind, Markup, Part, Piece, Segment, is_kind, written
from specdec.documents.spans import with_protected_words
from specdec.errors import SpecDecError

Rule = Callable[[StateInline, bool], bool]
# The document's link references and footnotes.
Env = dict[str, Any]

_TOML_FRONT_MATTER = re.compile(r"\+\+\+[ \t]*[\r\n].*?[\r\n]\+\+\+(?=\s|\Z)", re.DOTALL)
_HEADING_ID = re.compile(r" \{[#.:][^{}]*\}\Z")
# The rest of a URL, a placeholder, a wiki link, and math as LaTeX writes it.
_VERBATIM = re.compile(
    r"(?P<url>://[\w./?=&%#:+-]{0,2000}[^\W_])|\{_\w{1,60}\}|\[\[[^\[\]\n]{1,200}\]\](?![(\[])"
    r"|\\\((?=[^)]{0,300}?(?:\\\w|[=^]))[^\n]{1,300}?\\\)"
)
# A line that starts with one of these is no part of the sentence before it.
_LABEL = re.compile(r"\*\*[^*\n]{1,40}(?::\*\*|\*\*:)")
_EMPHASIS = ("em", "strong", "s")
_KINDS: dict[str, Kind] = {"softbreak": "wrap", "hardbreak": "break", "footnote_ref": "point"}
_MAY_BE_MARKUP = re.compile(r"[\\`*\[\]<|~]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)|(?<!\S)#+\Z")
_PUNCTUATION = re.compile(r"[!-/:-@\[-`{-~]")
_STARTS_A_BLOCK = re.compile(r"\A[ \t]*(?:(?=[-#>+=:]|!!!|\?\?\?)|(\d+)(?=[.)](?:\s|\Z)))")


@cache
def _parser() -> MarkdownIt:
    parser = MarkdownIt("gfm-like2", {"linkify": False, "strikethrough_single_tilde": False})
    parser.use(front_matter_plugin).use(footnote_plugin, inline=False, move_to_end=False)
    parser.use(dollarmath_plugin, allow_space=False, allow_digits=False, double_inline=True)
    parser.use(admon_plugin).use(deflist_plugin).use(
        container_plugin, "any", validate=lambda *_: True
    )
    rules = parser.inline.ruler
    rules.before("escape", "verbatim", _verbatim)
    for name, rule in zip(rules.get_active_rules(), rules.getRules(""), strict=True):
        rules.at(name, partial(_recording, name, rule))
    # `parse` then finds only the blocks.
    return parser.disable(["inline", "linkify", "text_join"])


def _verbatim(state: StateInline, silent: bool) -> bool:
    """An inline rule for what has no emphasis or escapes inside it."""
    if not (found := _VERBATIM.match(state.src, state.pos, state.posMax)):
        return False
    if not silent:
        state.push("text" if found["url"] else "verbatim", "", 0).content = found[0]
    state.pos = found.end()
    return True


def _recording(name: str, rule: Rule, state: StateInline, silent: bool) -> bool:
    """Run an inline rule, and note in its tokens where they are, which markdown-it does not."""
    start, count = state.pos, len(state.tokens)
    if not (matched := rule(state, silent)) or silent or len(state.tokens) == count:
        return matched
    tokens, end = state.tokens[count:], state.pos
    if name in ("emphasis", "strikethrough"):  # each delimiter is text until it finds a partner
        for token in reversed(tokens):
            token.meta["range"] = (end - len(token.content), end)
            if (end := end - len(token.content)) <= start:
                break
    elif name == "link":
        opening = next(token for token in tokens if token.type == "link_open")
        label_end = state.md.helpers.parseLinkLabel(state, start, True)
        opening.meta["range"], tokens[-1].meta["range"] = (start, start + 1), (label_end, end)
        tokens[-1].meta["label"] = state.src[start : label_end + 1]
    else:
        tokens[-1].meta["range"] = (start, end)
    return True


def parse(text: str) -> list[Piece]:
    pieces, lines, elements = Pieces(text), list(lines_of(text)), html.Elements()
    env: Env = {}
    at = toml.end() if (toml := _TOML_FRONT_MATTER.match(text)) else 0
    body = re.sub(r"[^\r\n]", " ", text[:at]) + text[at:]
    for block, token in pairwise([Token("", "", 0), *_parser().parse(body, env)]):
        if not (token.map and token.content):
            continue
        own, content = lines[token.map[0] : token.map[1] + 1], token.content
        if token.type == "html_block":
            _add_html(pieces, own, content.rstrip("\n"), elements)
        if token.type != "inline":
            continue
        if block.tag in ("th", "td"):
            content = content.replace("|", "\\|")
        content = re.sub(r"\n[ \t]+", "\n", content)
        first, *later = content.split("\n")
        if block.tag in ("th", "td"):
            start = text.find(first, max(at, own[0].start), own[0].stop)
        else:
            start = text.rfind(first, own[0].start, own[0].stop)
        if start < 0 or block.type.endswith("title_open") or re.match(r"\*\[.*\]:", first):
            continue
        if later:
            last = own[len(later)]
            at = text.rindex(later[-1], last.start, last.stop) + len(later[-1])
            newline = own[0].end + own[1].text[: own[1].text.rindex(later[0])]
        else:
            at, newline = start + len(first), "\n"
        kept = (
            found[0]
            if block.type == "heading_open" and (found := _HEADING_ID.search(content))
            else ""
        )
        if elements.role == "prose":
            inline = _Inline(content.removesuffix(kept), env, newline)
            pieces.add_segment(start, at - len(kept), inline.parts(), inline.write)
        else:  # the element may end within a paragraph
            for tag in map(Tag.of, TAG.findall(content)):
                elements.meet(tag) if isinstance(tag, Tag) else None
    return pieces.finish()


def _add_html(pieces: Pieces, lines: list[Line], content: str, elements: html.Elements) -> None:
    """In a quote or a list, each line of the block has a prefix that is no part of the HTML."""
    own = content.split("\n")
    prefix = lines[1].text.removesuffix(own[1]) if own[1:] else ""
    start, end = lines[0].stop - len(own[0]), lines[len(own) - 1].stop
    source = pieces.text[start:end]
    try:
        inner = html.parse(content, elements)
    except SpecDecError:  # a blank line ends the block, even within a comment, a script or a tag
        at = max(map(content.rfind, ("<!--", "<script", "<style")))
        at = content.rfind("<") if at < 0 else at
        inner = [content]
        with suppress(SpecDecError):
            inner = [*html.parse(content[:at], elements), content[at:]]
        if isinstance(tag := Tag.of(content[at:].partition(">")[0]), Tag):
            elements.meet(tag)

    def quote(text: str) -> str:
        return source if text == content else text.replace("\n", lines[0].end + prefix)

    before = lines[0].number - 1
    moved = [replace(p, line=p.line + before) if isinstance(p, Segment) else p for p in inner]
    pieces.replace(max(start, lines[0].start), end, Field(moved, quote))


class _Inline:
    """A paragraph, heading or cell. `newline` is a line end, with the next line's prefix."""

    def __init__(self, content: str, env: Env, newline: str) -> None:
        self._content, self._env, self._newline = content, env, newline
        # For a delimiter of emphasis, the tag that means the same.
        self._tags: dict[Part, Markup] = {}

    def parts(self) -> list[Part]:
        return paired(self._items(), _escaped, lone="word")

    def write(self, parts: Sequence[Part]) -> str | None:
        # A tag is markup wherever it stands, and so is the fallback for `*`.
        tagged = [" " if is_kind(p, "wrap") else self._tags.get(p, p) for p in parts]
        wanted = self._markup(self._content)
        for own, marks in (
            (parts, _MAY_BE_MARKUP),
            (tagged, _MAY_BE_MARKUP),
            (tagged, _PUNCTUATION),
        ):
            text = "".join(_lines(own, partial(_escaped, marks=marks)))
            blocks = [token.type for token in _parser().parse(text, {})]
            # A paragraph that opens with a tag may be no paragraph on its own, as in a cell.
            is_one_block = len(blocks) == 3 or (len(blocks) == 1 and "\n" not in text)
            if is_one_block and self._markup(text) == wanted:
                return text.replace("\n", self._newline)
        return None

    def _tokens(self, text: str) -> list[Token]:
        return _parser().inline.parse(text, _parser(), self._env, [])

    def _items(self) -> Iterator[Part | Tag]:
        text, at = self._content, 0
        for token in self._tokens(text):
            if token.type.startswith("text") or "range" not in token.meta:
                continue
            start, end = token.meta["range"]
            if token.tag in _EMPHASIS:  # `**` was two tokens, and this is the inner one
                size = len(token.markup)
                start, end = (end - size, end) if token.nesting > 0 else (start, start + size)
            elif token.type.endswith("break"):
                start = at + len(text[at:start].rstrip(" "))
            yield from with_protected_words(text[at:start], unescapeAll)
            yield self._item(token, text[start:end])
            at = end
        yield from with_protected_words(text[at:], unescapeAll)

    def _item(self, token: Token, source: str) -> Part | Tag:
        if token.type == "html_inline":
            return Tag.of(source)
        if not token.nesting or token.markup == "autolink":
            is_label = token.type == "softbreak" and _LABEL.match(
                self._content, token.meta["range"][1]
            )
            is_hard = token.type == "hardbreak" or bool(is_label)
            return Markup(_KINDS.get(token.type, "word"), source, is_hard)
        if source in ("]", "][]"):  # the link's text was also the name of its reference
            source = "]" + token.meta["label"]
        markup = Markup("open" if token.nesting > 0 else "close", source)
        if token.tag in _EMPHASIS:
            self._tags[markup] = Markup(markup.kind, _tag(token))
        return markup

    def _markup(self, text: str) -> Counter[object]:
        """All that the text renders as, apart from its words and their order."""
        return Counter(
            _tag(token)
            if token.tag in _EMPHASIS
            else token.content or (token.type, str(token.attrs))
            for token in self._tokens(text)
            if not token.type.startswith(("text", "softbreak"))
        )


def _tag(token: Token) -> str:
    return f"<{'/' * (token.nesting < 0)}{token.tag}>"


def _lines(parts: Sequence[Part], escape: Callable[[str], str]) -> Iterator[str]:
    ends = [i + 1 for i, p in enumerate(parts) if isinstance(p, Markup) and p.source[-1:] == "\n"]
    for start, end in pairwise([0, *ends, len(parts)]):
        yield _STARTS_A_BLOCK.sub(r"\1\\", written(parts[start:end], escape))


def _escaped(text: str, marks: re.Pattern[str] = _MAY_BE_MARKUP) -> str:
    # Even after a backslash, a bar turns an underlined heading into a table.
    return marks.sub(lambda mark: "&#124;" if mark[0] == "|" else f"\\{mark[0]}", text)


FORMAT = Format(lambda text, _: parse(text))
