"""The inline markup of reStructuredText, which Sphinx leaves in the messages of a manual."""

import re
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise

from specdec.documents.formats.source import tokenized
from specdec.documents.segments import Markup, Part, is_kind, written

# Braces are MyST's way to name a role.
_ROLE = r":[A-Za-z][\w.:+-]{0,60}:|\{[\w:-]{1,60}\}"
_INLINE = re.compile(
    rf"""
    \\. | (?<![\w`*|]) (?:
        ``\S.{{0,999}}?(?<!\s)``(?!`)                                   # a literal
      | (?P<open>(?P<role>{_ROLE})?`) (?P<label>(?:[^`\\<]|\\.){{0,999}}(?<!\s))
        (?P<close>\s*<[^`<>]{{1,999}}>`(?(role)|__?))
      | (?P<plain_role>{_ROLE})?`(?P<text>[^`\s][^`]{{0,999}}+)`(?P<suffix>__?|{_ROLE})?
      | (?P<stars>\*\*?)(?P<stressed>[^\s*](?:[^*\\]|\\.){{0,999}}+)(?<!\s)(?P=stars)
      | \|[^\s|][^|]{{0,99}}+(?<!\s)\|_{{0,2}}                          # a substitution
      | \[[\w#*.-]{{1,99}}\]_ | [^\W_]{{1,99}}+__?                      # a footnote, a reference
    ) (?!\w)
    | ::\Z
    """,
    re.VERBOSE,
)
_SURE_SIGN = re.compile(rf"(?:{_ROLE})`[^`]|[^`\s]`__?(?!\w)|(?<!`)``[^`']{{1,300}}``")
# The text of the other roles is a name, or code.
_LABELLED_ROLES = {"ref", "doc", "term", "numref", "download", "any"}
_PROSE_ROLES = {"dfn", "emphasis", "strong"}
_LITERAL_ROLES = {"code", "literal", "math", "samp", "file", "kbd", "command", "regexp"}
_SPECIAL = re.compile(r"[\\*`|<@]|_(?![^\W_])|(?<=:):")
# What would make a list, a comment or a field of a paragraph.
_BLOCK_MARK = re.compile(
    r"(?:[-+\u2022]|\.\.|>>>|\(?(?:\d+|[A-Za-z#]|[IVXivx]+)[.)]|:[^:]+:)(?:\s|\Z)"
)
# Markup is seen only beside white space and some punctuation.
_BEFORE = "-:/'\"<([{\u201c\u201e\u00ab\u2018\u2019"
_AFTER = "-.,:;!?/'\")]}>\u201c\u201d\u00bb\u2019"


def is_used_in(message: str) -> bool:
    return bool(_SURE_SIGN.search(message))


def read(source: str) -> Iterator[Part]:
    return tokenized(source, _INLINE, _parts)


def markup_of(source: str) -> list[str]:
    """What no sound translation changes."""
    found = (part.source for part in read(source) if isinstance(part, Markup))
    return sorted(each.strip() for each in found if not each.startswith("\\"))


def escape(text: str) -> str:
    return _SPECIAL.sub(lambda found: "\\" + found[0], text)


def spaced(parts: Sequence[Part]) -> list[Part]:
    """With an escaped space, which shows as nothing, wherever the text would be misread."""
    out: list[Part] = [Markup("point", "\\ ")] if _BLOCK_MARK.match(written(parts)) else []
    if len(parts) > 1 and written(parts[-1:]) == "::" and isinstance(parts[-2], str):
        parts = [*parts[:-2], parts[-2].rstrip(":. "), parts[-1]]
    for before, after in pairwise(chain([""], filter(None, parts))):
        last, first = written([before])[-1:].strip(), written([after])[:1].strip()
        starts = _is_inline(after, "open") and not is_kind(before, "open") and last not in _BEFORE
        ends = _is_inline(before, "close") and not is_kind(after, "close") and first not in _AFTER
        if (starts or ends) and last and first != "\\":
            out.append(Markup("point", "\\ "))
        out.append(after)
    return out


def _is_inline(part: Part, tag: str) -> bool:
    if not isinstance(part, Markup) or part.source.startswith("\\"):
        return False
    return part.kind == tag or (part.kind == "word" and bool(_INLINE.fullmatch(part.source)))


def _parts(found: re.Match[str]) -> list[Part]:
    role = (found["role"] or found["plain_role"] or "").strip(":{}").rpartition(":")[2]
    if label := found["label"]:
        is_prose = not role or role in _LABELLED_ROLES or (" " in label and "(" not in label)
        name = "label" if is_prose and role not in _LITERAL_ROLES else None
    elif found["text"]:
        name = "text" if role in _PROSE_ROLES or (found["suffix"] == "__" and not role) else None
    else:
        # One word in italics is most often the name of a parameter.
        is_name = found["stars"] == "*" and " " not in found["stressed"]
        name = "stressed" if found["stars"] and not is_name else None
    if not name:
        is_point = found[0] in ("::", "\\ ") or found[0][0] == "["
        return [Markup("point" if is_point else "word", found[0])]
    start, end = found.span(name)
    opening, closing = found.string[found.start() : start], found.string[end : found.end()]
    return [
        Markup("open", opening),
        *tokenized(found[name], re.compile(r"\\."), lambda each: [Markup("word", each[0])]),
        Markup("close", closing),
    ]
