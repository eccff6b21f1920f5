"""Tell prose from the rest. Whatever is not words and ordinary punctuation is protected.

A chunk is a run of text between spaces, and its core is that without the punctuation around it.
`(settings/colors.json),` has a core that is no word, so the model never sees that core.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence

import regex

from specdec.documents.cancel import check_cancelled
from specdec.documents.segments import OBJECT, Kind, Markup, Part, spliced

# A start, an end, and the kind of markup between them.
_Span = tuple[int, int, Kind]

# Only what may hold a space, or may touch a word, needs a pattern. The lengths are bounded, so that
# a search takes linear time.
_DELIMITED = re.compile(
    r"""
    (?P<point> \x1b\[[\d;]{0,20}m                                       # a terminal's colours
      | (?<=[.,;:!?])(?:(?:\[\d{1,3}\])+|\*{1,3}(?!\S)))             # a footnote
    | (?<!`)(?P<ticks>`{1,3})(?![\w%.-]{1,60}'\W)[^`\n]{1,300}(?P=ticks)  # code, but no `quote'
    | \b[A-Za-z][A-Za-z0-9+]{1,15}://                                   # a URL
      (?:[^\s<>"()\[\]\u2014\u2018-\u201f\u3000-\u303f\uff00-\uff1f]
      | \([^\s()]{0,200}\) | \[\w{0,60}\]){1,2000}(?<![.,;:!?'*\u00bb])
    | [$%\#\\]?\{(?:[^{}]{1,999}+|\{(?:[^{}]{1,999}+|\{[^{}]{0,999}+\}){0,30}+\}){0,30}+\}
    | (?<![\w'\u2019])[a-z]\ (?:[!=<>]=|[<>=])\ -?(?:[a-z]|\d{1,9})(?![\w'\u2019]|[.,]\d)  # a != b
    | %% | %<\w{1,60}>[a-z]? | %L?\d{1,2}(?![\d$.])(?![a-zA-Z])
    | (?<![0-9])%(?:\([\w.-]{1,60}\)|\d{1,2}\$)?[-+\#0']?(?:\d{1,3}|\*)?(?:\.(?:\d{1,3}|\*))?
      (?:hh?|ll?|[zjtL])?[a-zA-Z@](?:\w{1,40}%(?!\w))?                  # printf, and %NAME%
    | [\x01-\x08\x0e-\x1f\ufffc]
    """,
    re.VERBOSE,
)
# People write Markdown's emphasis and links in any kind of text.
_PAIR = re.compile(
    r"""
    (?<![^\s("'\u201c]) (?P<open>\*{1,3}|_|(?P<link>!?\[)) (?=[^\W_]|\ufffc)
    [^*_\[\]\n]{1,300} (?<!\s) (?P<close>(?(link)\]\([^\s()]{1,2000}\)|(?P=open)(?![\w*])))
    """,
    re.VERBOSE,
)
_EMOJI = r"[\p{Extended_Pictographic}\p{Regional_Indicator}\p{Emoji_Modifier}--\xa9\xae\u2122]"
# These scripts have no spaces, so each of their characters ends a chunk, as a long dash does.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_SEPARATORS = rf"\s\u2014\u2026\u3000-\u303f\u30fb\u30fc\uff01-\uff65{_UNSPACED}"
_CHUNK = regex.compile(
    rf"(?V1){_EMOJI}[{_EMOJI}\u200d\ufe0f]*|[^{_SEPARATORS}{_EMOJI}]+",
)
_QUOTES = "\"'\u2018\u2019\u201a\u201c\u201d\u201e\u00ab\u00bb\u2039\u203a"
_OPENERS = f"([\u00bf\u00a1{_QUOTES}"
_CLOSERS = f")].,;:!?\u060c\u061b\u061f\u06d4\u0589\u0964\u0965\u1362\u1363{_QUOTES}"
_UNIT = r"""(?:
      [-+\u2212\u00b1]? (?:\p{Lu}{0,3}\p{Sc})? (?!\d+\.\d+\.\d)         # a number, but no version
      \d++ (?:[.,:'\u2019]\d++)*+ [\p{Sc}%\u2030\u00b0]? \p{L}{0,10}+
    | \p{L}(?:\.\p{L}\b)++\.? | \p{Lu}\p{Ll}?(?:\.\p{Lu}\p{Ll}?\b)++\.?  # e.g, Ph.D
    | \p{Lu}++&\p{Lu}++ | \u00b0[CF] | \p{Lu}{1,3}\p{Sc}
    | (?:(?!\p{Ll}{2}\p{Lu}|\p{Ll}\d)[\p{L}\p{M}\p{N}\ufffc\u200c\u200d])++   # no camelCase
      (?:\(e?s\)|%)?
)"""
_WORD = rf"{_UNIT}(?:(?:[-\u2010-\u2013'\u2019\u00b7\u05be\u05f3\u05f4,]|--|\.\.\.){_UNIT})*+-?"
# One slash may stand for "or" or "per". More are a path, or a date.
_PROSE = regex.compile(
    rf"(?:\.\.\.|\u2013)?{_WORD}(?:/{_WORD})?|\d++(?:/\d++)++|[-\u2013&/%+\p{{Sc}}]|--|",
    regex.VERBOSE,
)
_SMILEY = re.compile(r"\(\)|\[\]|[:;]-?[()]|::")
# Most text has no chunk that needs a closer look.
_SURELY_PROSE = re.compile(r"(?:[A-Z]?[a-z]++(?:[.,;:!?]?(?:\s++|\Z))|\s++)*+")
# These characters only say where a line may break, or which way it runs.
_INVISIBLE = re.compile("[\u00ad\u200b\u200e\u200f\u2060\ufeff]")


def with_protected_words(source: str, unescape: Callable[[str], str] = str) -> list[Part]:
    """A stretch of a file as text and markup. The markup has the file's own spelling."""
    if _SURELY_PROSE.fullmatch(source):
        return [source] if source else []
    text, offsets = _as_read(source, unescape)
    parts: list[Part] = []
    at = 0
    for start, end, kind in sorted(_spans(text), key=lambda span: (span[0], -span[1])):
        if at <= offsets[start] < offsets[end]:  # else it is within the last one
            own = source[offsets[start] : offsets[end]]
            parts += [_as_read(source[at : offsets[start]], unescape)[0], Markup(kind, own)]
            at = offsets[end]
    return [part for part in [*parts, _as_read(source[at:], unescape)[0]] if part]


def _as_read(source: str, unescape: Callable[[str], str]) -> tuple[str, Sequence[int]]:
    """The text without escapes or soft hyphens, and each of its offsets in the source."""
    if unescape(source) == source and not _INVISIBLE.search(source):
        return source, range(len(source) + 1)
    text, offsets = [], []
    backslash = "" if unescape("\\&") == "\\&" else r"\\?"
    for found in re.finditer(rf"&#?\w{{1,32}};?|{backslash}.", source, re.DOTALL):
        own = unescape(found[0])
        is_literal = own == found[0]
        for index, character in enumerate(own):
            if not _INVISIBLE.match(character):
                text.append(character)
                offsets.append(found.start() + index * is_literal)
    return "".join(text), [*offsets, len(source)]


def _spans(text: str) -> Iterator[_Span]:
    """Each step hides what it finds from the next, whose spans may then enclose it."""
    found: list[_Span] = [
        (*each.span(), "point" if each["point"] else "word") for each in _DELIMITED.finditer(text)
    ]
    stars = [span for span in found if text[span[0]] == "*"]
    text = _masked(text, (span for span in found if text[span[0]] != "*"))
    pairs: list[_Span] = []
    for each in _PAIR.finditer(text):
        pairs += [(*each.span("open"), "open"), (*each.span("close"), "close")]
    yield from pairs + found
    for chunk in _CHUNK.finditer(_masked(_masked(text, pairs), stars)):
        if not _SURELY_PROSE.fullmatch(chunk[0]):
            check_cancelled()
            start, end = _core(chunk[0])
            if not _PROSE.fullmatch(chunk[0], start, end):
                yield chunk.start() + start, chunk.start() + end, "word"


def _masked(text: str, spans: Iterable[_Span]) -> str:
    masks = ((a, b, (OBJECT if kind == "word" else " ") * (b - a)) for a, b, kind in spans)
    return spliced(text, masks)


def _core(chunk: str) -> tuple[int, int]:
    """The core's range. The core keeps the brackets and quotation marks that pair inside it."""
    if smiley := _SMILEY.match(chunk):
        return 0, max(smiley.end(), len(chunk.rstrip(_CLOSERS)))
    start = len(chunk) - len(chunk.lstrip(_OPENERS))
    end = max(start, len(chunk.rstrip(_CLOSERS)))
    if chunk[start:].startswith(":") and chunk[end:].startswith(":") and start < end:  # :bread:
        end += 1
    if _PROSE.fullmatch(chunk, start, end):
        return start, end
    for opener, closer in ("()", "[]", '""', "''"):
        opened, closed = chunk.count(opener, start, end), chunk.count(closer, start, end)
        unclosed = opened % 2 if opener == closer else opened - closed
        for _ in range(unclosed):
            end = chunk.find(closer, end) + 1 or end
        if unclosed < 0 and opener in chunk[:start]:
            start = chunk.rindex(opener, 0, start)
    is_bracketed = start and chunk[start - 1] + chunk[end : end + 1] == "[]"
    return (start - 1, end + 1) if is_bracketed else (start, end)
