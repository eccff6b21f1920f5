"""Spell text so that no dialect reads markup in it, with no more escapes than that takes."""

import re
from collections import Counter
from collections.abc import Iterable

from markdown_it.common.utils import unescapeAll

# From the mildest set of marks to the harshest. The first has the marks that some dialect reads as
# markup, though the rules here might not. In the source, such marks are protected words.
MARKS = [
    re.compile(marks)
    for marks in (
        r"[`\\{]|(?<! )\*|\*(?! )|(?<![^\W_])_(?! )|(?<! )_(?![^\W_])|<(?![ \d=])|&(?=#?\w+;)"
        r"|(?<!\w)@(?=\w)|\$(?=[^\W\d])|[~^](?=[^\s~^]+[~^])|(?<![^ ])#+\Z",
        r"[\[\]`\\*_<{}~^$@|#=]|&(?=#?\w+;)",
        r"[!-/:-@\[-`{-~]",
    )
]
_ESCAPE = re.compile(r"&#?\w{1,32};|\\.")
# Python-Markdown shows a backslash before any other mark.
_TAKES_BACKSLASH = "\\`*_{}[]()>#+-.!"
_ENTITIES = {"<": "&lt;", "&": "&amp;", '"': "&quot;"}
# The last character of a match is the one to escape.
_BLOCK_START = re.compile(
    r"[-+*:~|%](?=\s|\Z)|[#>]|[-=](?=[-=\s]*\Z|==)|!(?=!!)|\?(?=\?\?)|:(?=::)|/(?=//)"
    r"|(?:\d{1,9}|[a-z]|[ivx]{2,5})[.)](?=\s|\Z)|[A-Z]\)(?=\s)|\((?=\w{1,4}\)\s)"
)


def escaped(mark: str) -> str:
    if mark[0] in _TAKES_BACKSLASH:
        return f"\\{mark}"
    return _ENTITIES.get(mark, f"&#{ord(mark)};")


def starts_a_block(line: str) -> bool:
    return bool(_BLOCK_START.match(line))


def as_no_block(line: str) -> str:
    if not (found := _BLOCK_START.match(line)):
        return line
    return line[: found.end() - 1] + escaped(found[0][-1]) + line[found.end() :]


def spellings(source: str, markup: str, text: str, translation: str) -> dict[str, str]:
    """The source's escapes, for each character that its `text` has in no other way."""
    counts = Counter(_ESCAPE.findall(source)) - Counter(_ESCAPE.findall(markup))
    return {
        mark: escape
        for escape, count in counts.items()
        if len(mark := unescapeAll(escape)) == 1
        and translation.count(mark) <= text.count(mark) <= count
    }


def for_stray_brackets(text: str, translation: str) -> dict[str, str]:
    """Pandoc seeks a bracket's partner even in later paragraphs."""
    old, new = ("".join(re.findall(r"[\[\]]", each)) for each in (text, translation))
    return {} if new == old or not new.replace("[]", "") else {"[": "\\[", "]": "\\]"}


def spelled(
    text: str, marks: re.Pattern[str], settled: dict[str, str], reserved: Iterable[str]
) -> str:
    """`settled` has fixed spellings. `reserved` has the marks that would end the text early."""
    places = {found.start() for found in marks.finditer(text)}
    if not places and not any(mark in text for mark in [*settled, *reserved]):
        return text
    return "".join(
        settled.get(mark) or (escaped(mark) if at in places or mark in reserved else mark)
        for at, mark in enumerate(text)
    )
