"""A Markdown file, as its blocks and the stretches of running text in each."""

import re
from typing import NamedTuple

from markdown_it.common.utils import normalizeReference

from specdec.documents.formats.markdown import templates
from specdec.documents.formats.markdown.blocks import Block, Blocks
from specdec.documents.formats.markdown.front_matter import FrontMatter
from specdec.documents.formats.markdown.inline import spans_of
from specdec.documents.formats.markdown.templates import STATEMENT
from specdec.documents.formats.markdown.tokens import ATTRIBUTES, Env, texts_in_attributes, title_in
from specdec.documents.sentences import Range

# What stands before the text of a line, in dialects that CommonMark reads as a plain paragraph.
_LEAD = rf"""(?:
    (?:[Tt]able)?: | [|%] | \[![\w-]+\][-+]?                    # a caption, a line, a callout
    | \(?(?:[a-z]|[ivx]{{2,5}}|\#|@[\w-]*|\d{{1,3}})[.)] | \(?[A-Z]\) | [A-Z]\.[ ]  # an item
    | {STATEMENT}+[ ]*(?:[-*+]|\d+\.|\#+)                       # Markdown's own, after a tag
)(?:[ \t]+|(?=[\r\n])\s[\s>]*|\Z)"""
_FIRST_LEAD = re.compile(_LEAD, re.VERBOSE)
_LATER_LEAD = re.compile(rf"(?<![ \t])[ \t]*(?:\r\n?|\n)[ \t>]*{_LEAD}", re.VERBOSE)
_CALLOUT_TITLE = re.compile(r"\[![^\r\n]*\](?:[^\r\n]*[^\s])?([ \t]*(?:\r\n?|\n)[ \t>]*)")
_LAST_ATTRIBUTES = re.compile(rf"(?<![\s)\]`*:])\s*{ATTRIBUTES}\Z|(?<!\s)\s+{ATTRIBUTES}\Z")
# The title in a marker's line.
_TITLE = re.compile(
    r"""
    (?:!!!|\?\?\?)[^"\r\n]*"(.+)" | :::+[\w-]+\[(.+)\] | ///+\ *(?!tab|html)[\w-]+\ *\|\ *(.+)
    | ===\S*\ +"(?P<tab>.+)"
    | (?:(?:!!!|\?\?\?\+?|:::+)\ *[a-z][\w-]*
      | (?:```+|~~~+|:::+)\ *\{(?!figure|image|div|container|only|version|depr|tab-)[a-z][\w-]*\}
      )\ +(?P<bare>[^\s{].*)
    """,
    re.VERBOSE,
)
# A tab's label is often a name, such as "Windows". Without quotes, small letters are options.
_IS_TEXT = {"tab": re.compile(r".* [a-z]{2}"), "bare": re.compile(r"[A-Z]")}
_FIRST_LINE = re.compile(r"[^\r\n]*")


class Heading(NamedTuple):
    level: int
    text: str
    # Where the text ends.
    end: int
    attributes: str


class Page:
    def __init__(self, text: str, outer: "Page | None" = None) -> None:
        """A cell of a grid table is a page within an `outer` one, and has its references."""
        self.text, self.front_matter = text, FrontMatter() if outer else FrontMatter.of(text)
        start = self.front_matter.end
        self.masked = " " * start + templates.masked(text[start:])
        blocks = Blocks(self.masked)
        self.blocks = blocks.found
        self.env: Env = outer.env if outer else blocks.env
        if not outer:
            self.env["headings"] = {normalizeReference(each.text) for each in self.headings()}

    def texts(self, block: Block) -> list[Range]:
        """The running text of a paragraph, a heading or a cell."""
        text, start, end = self.masked, block.start, block.end
        if text[end - 1] == "}" and (attributes := _LAST_ATTRIBUTES.search(text, start, end)):
            end = attributes.start()
        if block.kind != "paragraph" or not (lead := _FIRST_LEAD.match(text, start, end)):
            return [(start, end)]
        edges = [lead.end()]
        if (title := _CALLOUT_TITLE.match(text, start, end)) and title.start(1) > lead.end():
            edges += title.span(1)
        for later in _LATER_LEAD.finditer(text, edges[-1], end):
            edges += later.span()
        return list(zip(edges[::2], [*edges[1::2], end], strict=True))

    def titles(self, block: Block, names: bool = False) -> list[Range]:
        """The text in a marker or a reference's definition. `names` adds possible names."""
        text, start, end = self.masked, block.start, block.end
        if block.kind == "definition":
            label, _, rest = text[start:end].partition("]:")
            target = rest.split(maxsplit=1)[0]
            # `[//]: # (words)` is how people write a comment.
            first = text.index(target, start + len(label) + 2) + len(target)
            return [] if target in ("#", "<>") else title_in(text, first, end)
        if block.kind != "marker":
            return []
        end = start + len(_FIRST_LINE.match(text, start)[0].rstrip())  # type: ignore[index]
        if found := _TITLE.fullmatch(text, start, end):
            title, is_text = found.span(found.lastindex or 0), _IS_TEXT.get(found.lastgroup or "")
            return [title] if names or not is_text or is_text.match(text, *title) else []
        return texts_in_attributes(text, start, end)

    def headings(self) -> list[Heading]:
        found = []
        for block in self.blocks:
            if block.kind == "heading":
                [(start, end)] = self.texts(block)
                level = int(block.shape.split()[-2][1])
                found.append(Heading(level, self.text[start:end], end, self.text[end : block.end]))
        return found

    def named_headings(self) -> set[str]:
        """The headings that a link names by their text, as pandoc allows."""
        sources = (self.text[b.start : b.end] for b in self.blocks if b.kind in RUNNING)
        found = (span for each in sources if "[" in each for span in spans_of(each, self.env))
        return {span.target for span in found if span.type == "heading_name"}


RUNNING = ("paragraph", "heading", "cell")
