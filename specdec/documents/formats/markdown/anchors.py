"""Keep links to headings alive. An anchor is made from a heading's words, so it changes with them.

GitHub, MkDocs and pandoc each have their own rule, and links in other files are out of reach. So no
link is rewritten: the translated heading also gets the anchors that it had.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator, Sequence
from urllib.parse import unquote

import regex
from markdown_it.common.utils import normalizeReference, unescapeAll

from specdec.documents.formats.markdown.inline import spans_of, without
from specdec.documents.formats.markdown.page import Heading, Page
from specdec.documents.segments import spliced

_OWN_ID = re.compile(r"\{[^{}]*?(?:#|\bid=)[^\s{}]")
_ID = re.compile(r"""\b(?:id|name)=["']([^"'\s]+)""")
_FRAGMENT = re.compile(r"""#([^\s#"'()<>]+)""")
_RELATIVE_LINK = re.compile(r"\](?:\(|: +)(?![a-z]+:)(?:[^\s()]{0,300}(?:\.q?md|\.html|/)[\s)#]|#)")
_HUGO_TAG = re.compile(r"\{\{[<%]")


def with_old_anchors(source: str, output: str) -> str:
    old = Page(source)
    if not (before := old.headings()) or not _is_linkable(old):
        return output
    after = Page(output).headings()
    linked = {unquote(fragment) for fragment in _FRAGMENT.findall(source)}
    named = old.named_headings()
    taken = set(_ID.findall(source))
    # Hugo drops HTML, and has attributes instead.
    is_hugo = old.front_matter.is_toml or bool(_HUGO_TAG.search(source))
    edits = []
    for heading, new, had, has in zip(
        before, after, _anchors(old, before), _anchors(old, after), strict=True
    ):
        lost = [own for own, now in zip(had, has, strict=True) if own and own != now]
        wanted = [own for own in lost if own in linked]
        # Other files link to a page's title without an anchor. Pandoc finds a name by its spelling.
        if not wanted and heading.level > 1 and normalizeReference(heading.text) not in named:
            wanted = lost[:1] if is_hugo else lost
        ids = [own for own in dict.fromkeys(wanted) if own not in taken]
        if not ids or _OWN_ID.search(heading.attributes):
            continue
        taken.update(ids)
        attribute = f" {{#{ids.pop(0)}}}" if is_hugo and not heading.attributes else ""
        spans = "".join(f'<span id="{anchor}"></span>' for anchor in ids)
        edits.append((new.end, new.end, spans + attribute))
    return spliced(output, edits)


def _is_linkable(page: Page) -> bool:
    """Whether the text is a page of a site. A message's reader may show an anchor's HTML."""
    has_markers = any(block.kind == "marker" for block in page.blocks)
    has_links = _RELATIVE_LINK.search(page.text) or 'href="#' in page.text
    return bool(page.front_matter.end or has_markers or has_links)


def _anchors(page: Page, headings: Sequence[Heading]) -> Iterator[list[str]]:
    """For each heading: GitHub's anchor, MkDocs' and pandoc's. A repeated one gets a number."""
    seen: Counter[tuple[object, str]] = Counter()
    for heading in headings:
        words, own = _words(heading.text, page), []
        for rule, separator in ((_github, "-"), (_mkdocs, "_"), (_pandoc, "-")):
            anchor = rule(words)
            own.append(f"{anchor}{separator}{n}" if (n := seen[rule, anchor]) else anchor)
            seen[rule, anchor] += 1
        yield own


def _words(source: str, page: Page) -> str:
    """The heading as it is shown. The rules drop the backticks of code."""
    hidden = [
        (span.start, span.end)
        for span in spans_of(source, page.env)
        if span.nesting or span.type in ("html_inline", "image", "point", "attributes")
    ]
    return unescapeAll(without(source, 0, len(source), hidden)).lower()


def _github(words: str) -> str:
    return regex.sub(r"[^\w -]", "", words).replace(" ", "-")


def _mkdocs(words: str) -> str:
    plain = unicodedata.normalize("NFKD", words).encode("ascii", "ignore").decode()
    return re.sub(r"[-\s]+", "-", re.sub(r"[^\w\s-]", "", plain).strip())


def _pandoc(words: str) -> str:
    # It reads runs of hyphens and dots as dashes and ellipses.
    kept = re.sub(r"--+|\.\.\.|[^\w\s.-]", "", words)
    return re.sub(r"\A[\W\d_]+", "", "-".join(kept.split())) or "section"
