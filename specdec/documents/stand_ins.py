"""Terms, which the model must not see, and the stand-ins that it reads for them and for markup."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, count

from specdec.checks import DENSE_SCRIPTS
from specdec.documents.segments import OBJECT, Markup, Part, cut, is_kind, plain_text
from specdec.documents.sentences import Range

# These take their values in order, or are a template's statements, so they cannot trade places.
_POSITIONAL = re.compile(r"%[-+#'\d.*]{0,9}[a-zA-Z@]|\{(?:[:!%][^}]{0,999})?\}")
# A placeholder that holds a number, by its type or by its name.
_COUNT = re.compile(
    r"""%(?:\(\w+\)|\d+\$)?[-+#'\d.]*(?:hh?|ll?|[zjtL])?[diufn] | \{\w*(?:, *number|:[\d,.]*[dfn])\}
    | \W+(?:n|num(?:ber)?(?:_\w+)?|(?:\w+[_.])?(?:count|total|quantity)|\w+Count)\W*?(?:\)s)?""",
    re.VERBOSE,
)
_WORD = re.compile(f"[{DENSE_SCRIPTS}]|[^\\s{OBJECT}{DENSE_SCRIPTS}]+")
_EDGE_PUNCTUATION = ".,;:!?\"'()\u2018\u2019\u201c\u201d"
# A tokenizer may read these as something else: `</s>` as the end, and "m²" as "m2".
_MISREAD = re.compile("<\\S+>|[\u00b2\u00b3\u00b9\u00bc-\u00be\u2070-\u209f\u2122\u2150-\u215e]")
# For a vocabulary that lacks the typographic ones.
_PLAIN_PUNCTUATION = {
    "\u2018\u2019": "'",
    "\u201c\u201d\u201e": '"',
    "\u2010\u2011\u2013\u2014": "-",
}


def punctuation_table(can_read: Callable[[str], bool]) -> dict[int, str]:
    """For `str.translate`: plain marks for the typographic ones that the model cannot read."""
    return {
        ord(mark): plain
        for marks, plain in _PLAIN_PUNCTUATION.items()
        for mark in marks
        if not can_read(mark)
    }


def unreadable_words(text: str, can_read: Callable[[str], bool]) -> Iterator[tuple[Range, str]]:
    """The range and spelling of each run of words that the model cannot read."""
    if can_read(text.replace(OBJECT, " ")) and not _MISREAD.search(text):
        return
    ranges: list[list[int]] = []
    for found in _WORD.finditer(text):
        word, start = found[0], found.start()
        if can_read(word) and not _MISREAD.search(word):
            continue
        bare = word.strip(_EDGE_PUNCTUATION)
        if bare and can_read(word.replace(bare, " ", 1)):
            word, start = bare, start + word.index(bare)
        if ranges and not text[ranges[-1][1] : start].strip():
            ranges[-1][1] = start + len(word)
        else:
            ranges.append([start, start + len(word)])
    yield from (((start, end), text[start:end]) for start, end in ranges)


def _is_positional(word: Markup) -> bool:
    is_code_or_url = word.source.startswith("`") or "://" in word.source
    return word.kind == "word" and not is_code_or_url and bool(_POSITIONAL.search(word.source))


def with_terms(parts: Sequence[Part], terms: Iterable[tuple[Range, str]]) -> list[Part]:
    """Each term is a range of the plain text, and its spelling in the translation."""
    found = dict(terms)
    pieces = cut(parts, found)
    for index, spelling in zip(range(1, len(pieces), 2), found.values(), strict=True):
        markup = [p for p in pieces[index] if is_kind(p, "open", "close", "point", "break")]
        opening = next((i for i, p in enumerate(markup) if not is_kind(p, "open")), len(markup))
        pieces[index] = [*markup[:opening], Markup("term", spelling), *markup[opening:]]
    return list(chain.from_iterable(pieces))


@dataclass(frozen=True)
class StandIns:
    """What the model reads in the place of a sentence's words of markup."""

    words: dict[str, Markup]

    @classmethod
    def choices(cls, parts: Sequence[Part]) -> Iterator["StandIns"]:
        """Names such as X1 suit most grammar. Numbers suit counts, and models copy them best."""
        text = plain_text(parts)
        words = [p for p in parts if isinstance(p, Markup) and p.reading == OBJECT]
        letter = next((each for each in "XYZQ" if not re.search(rf"{each}\d", text)), "X")
        counts = [w for w in words if w.number is not None or _COUNT.fullmatch(w.source[:80])]
        tried = []
        for numbered, samples in ((counts, True), (words, False), ([], False)):
            names = (f"{letter}{number}" for number in count(1))
            numbers = map(str, count(417, 31))
            chosen: dict[str, Markup] = {}
            for word in words:
                sample = [str(word.number)] if samples and word.number is not None else []
                own = chain(sample, numbers) if word in numbered else names
                chosen[next(n for n in own if n not in text and n not in chosen)] = word
            stand_ins = cls(chosen)
            # A stand-in may run into a digit.
            if chosen not in tried and stand_ins.restored(stand_ins.spelled(parts)) is not None:
                tried.append(chosen)
                yield stand_ins

    def spelled(self, parts: Iterable[Part]) -> str:
        """The plain text of some of the sentence's parts, with its stand-ins."""
        names: dict[Part, str] = {word: name for name, word in self.words.items()}
        return " ".join(plain_text(names.get(part, part) for part in parts).split())

    def hidden(self, text: str) -> str:
        """With `OBJECT` for each stand-in."""
        return OBJECT.join(self._split(text)[::2])

    def restored(self, text: str) -> list[Part] | None:
        """None unless each stand-in is there exactly once, and in an order that is allowed."""
        pieces = self._split(text)
        if sorted(pieces[1::2]) != sorted(self.words):
            return None
        ordered = [n for n, word in self.words.items() if _is_positional(word)]
        if [name for name in pieces[1::2] if name in ordered] != ordered:
            return None
        return [self.words[p] if index % 2 else p for index, p in enumerate(pieces) if p]

    def _split(self, text: str) -> list[str]:
        """Every second piece is a stand-in."""
        names = "|".join(
            rf"(?<![\dXYZQ]){name}" if name.isdecimal() else name for name in self.words
        )
        return re.split(rf"({names})(?!\d)", text) if names else [text]
