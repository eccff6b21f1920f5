"""Find the sentences of a paragraph, and the best place to halve one that is too long."""

import re
from itertools import pairwise

import regex
from sentencex import get_sentence_boundaries

from specdec.checks import DENSE_SCRIPTS

# sentencex never splits inside quotation marks, and pairs them wrongly when one is missing. A model
# that is given two sentences often drops one, so the marks are hidden from it.
_QUOTE = re.compile(
    "[\"\u201c-\u201f\u00ab\u00bb\u300c-\u300f]|(?<!\\w)['\u2018\u2019]|['\u2018\u2019](?!\\w)|\\s"
)
# French has a space before its closing guillemet.
_CLOSERS = re.compile(
    "(?:[\"'\u2018\u2019\u201c\u201d\u00ab\u00bb\u300d\u300f)\\]]|\\s\u00bb(?!\\w))*"
)
_NEXT_WORD = re.compile(r"\W{0,9}(\w)")
# From the best place to halve a sentence to the worst.
_CLAUSE_ENDS = [
    re.compile(pattern)
    for pattern in (
        r"(?<=\w\w)[.!?]\W?(?=\s)",
        "[;:](?=\\s)|\\s[-|\u2013\u2014]+(?=\\s)|[\uff1b\uff1a]",
        ",\\W?(?=\\s)|[\uff0c\u3001]",
    )
]
_WORD_ENDS = [re.compile(r"\S(?=\s)"), re.compile(f"[{DENSE_SCRIPTS}]"), re.compile(r"\S")]

# A word with its combining marks, a Chinese or Japanese character, or any other sign.
TOKEN = regex.compile(f"(?:(?![{DENSE_SCRIPTS}])\\w)+|\\S")
Range = tuple[int, int]


def sentence_ranges(text: str, language: str) -> list[Range]:
    """Where each sentence is, without the white space around it."""
    hidden, ends = _QUOTE.sub(" ", text), [0]
    for sentence in get_sentence_boundaries(language, hidden)[:-1]:
        stop = sentence["start_index"] + len(sentence["text"].rstrip())
        end = _CLOSERS.match(text, stop).end()  # type: ignore[union-attr]
        # As in: "Why?" he asked.
        following = _NEXT_WORD.match(text, end)
        goes_on = following and following[1].islower() and (end > stop or text[stop - 1] != ".")
        if end > ends[-1] and not goes_on:
            ends.append(end)
    return _trimmed(text, [*ends, len(text)])


def halves(text: str, anywhere: bool = False) -> list[Range] | None:
    """Two ranges that meet at the end of a clause or, with `anywhere`, of anything."""
    for pattern in _CLAUSE_ENDS + _WORD_ENDS * anywhere:
        # Keeping off the ends also bounds the depth of repeated halving.
        margin = max(len(text) // 8, 1)
        ends = [each.end() for each in pattern.finditer(text, margin - 1, len(text) - margin + 1)]
        for end in sorted(ends, key=lambda end: abs(2 * end - len(text)))[:1]:
            if len(ranges := _trimmed(text, [0, end, len(text)])) == 2:
                return ranges
    return None


def _trimmed(text: str, edges: list[int]) -> list[Range]:
    ranges = []
    for start, end in pairwise(edges):
        if own := text[start:end].strip():
            first = text.index(own, start)
            ranges.append((first, first + len(own)))
    return ranges
