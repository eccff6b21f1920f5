"""Which characters of a result the page shows as drafted, and which as flagged."""

import re
from collections.abc import Iterable
from itertools import groupby

from specdec.documents.result import DocumentResult

_WORD = re.compile(r"\s*(\w+|\S)")
# A result's word is looked up together with up to this many words, itself included.
_CONTEXT = 3
# A passage that is not found costs a search of the whole text.
MOST_MARKED, _LONGEST_MARKED = 200, 2000

# A text, whether it was drafted, and the index of its flagged passage if it has one.
Run = tuple[str, bool, int | None]


def runs(result: DocumentResult, outputs: Iterable[tuple[str, str]]) -> list[Run]:
    """`outputs` has the model's own texts, each with a mark for each of its characters."""
    marks = zip(_drafted(result.text, outputs), _flagged(result), strict=True)
    found, start = [], 0
    for (drafted, flagged), run in groupby(marks):
        end = start + sum(1 for _ in run)
        found.append((result.text[start:end], drafted == "1" and flagged is None, flagged))
        start = end
    return found


def _drafted(text: str, outputs: Iterable[tuple[str, str]]) -> list[str]:
    """Stand-ins, retries and wrapping come between the outputs and the text, so match by words."""
    written, marks = [], []
    for output, own in outputs:
        for word in _WORD.finditer(output):
            written.append(word[1])
            marks.append(own[word.start(1) : word.end()].ljust(len(word[1]), "0"))
    places: dict[tuple[str, ...], int] = {}
    for at in reversed(range(len(written))):
        places |= {tuple(written[at : at + size]): at for size in range(1, _CONTEXT + 1)}

    drafted, at, words = ["0"] * len(text), 0, _WORD.findall(text)
    for index, word in enumerate(_WORD.finditer(text)):
        if written[at : at + 1] != [word[1]]:
            phrases = (tuple(words[index : index + size]) for size in range(_CONTEXT, 0, -1))
            if (place := next((places[p] for p in phrases if p in places), None)) is None:
                continue
            at = place
        # A space goes with the token after it.
        drafted[word.start() : word.end()] = marks[at].rjust(len(word[0]), marks[at][0])
        at += 1
    return drafted


def _flagged(result: DocumentResult) -> list[int | None]:
    flagged: list[int | None] = [None] * len(result.text)
    at = 0
    for index, passage in enumerate(result.flagged[:MOST_MARKED]):
        # Wrapping may have put a line end and a quote mark in the place of a space.
        words = r"[\s>]+".join(map(re.escape, passage.output[:_LONGEST_MARKED].split()))
        # A short passage may also be the start of an earlier sentence, or a part of a word.
        ways = (
            rf"(?m)^[^\w\n]{{0,20}}({words})[^\w\n]*$",
            rf"(?<!\w)({words})(?!\w)",
            f"({words})",
        )
        is_line = not re.search(r"[.!?]", passage.output)
        found = (re.compile(way).search(result.text, at) for way in ways[not is_line :])
        if place := next(filter(None, found), None):
            start, at = place.span(1)
            flagged[start:at] = [index] * (at - start)
    return flagged
