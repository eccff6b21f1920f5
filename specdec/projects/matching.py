"""Find which passages of an edited text are which of the original's, though they changed or moved.

Passages that occur once in each text are paired first, as in Heckel's diff. The others are then
paired by their neighbours and by their words.
"""

import re
import zlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, product

from rapidfuzz import process
from rapidfuzz.distance import Indel

from specdec.documents.sentences import TOKEN

# A no-break space is a person's choice, and no reformatting.
_SPACE = re.compile(r"[ \t\r\n]+")
# The least share of common words for a pair between the same neighbours, and for a guess there.
_ALIKE, _FAINTLY_ALIKE = 0.45, 0.25
# A pair with other neighbours needs this much more.
_COST_OF_A_MOVE = 0.15
# Syntax of fewer words and signs, such as a cue's number, is known only by its neighbours.
_TELLING = 3
# A passage is compared with this many on each side of its place, which keeps the time linear.
_REACH = 200
# Among more unlike passages than this, a guess is not worth making.
_MOST_GUESSED = 3

# Two costs, by which the candidates are sorted, and the index in each text.
_Candidate = tuple[float, int, int, int]


@dataclass(frozen=True)
class Unit:
    """A stretch of a text that is matched and merged as a whole."""

    text: str
    start: int = 0
    # A catalog's name for the entry.
    key: str | None = None
    # The part of the text that is in segments, if that is not all of it.
    prose: str | None = None
    # A blank line, or the text's start, is before it.
    starts_paragraph: bool = False

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    @property
    def is_syntax(self) -> bool:
        """Whether it has nothing to translate, as a cue's timing or a line of code has not."""
        return self.prose == ""

    @cached_property
    def unspaced(self) -> str:
        """The text, whatever its indentation and wrapping."""
        return _SPACE.sub(" ", self.text).strip(" ")

    @cached_property
    def words(self) -> str:
        """A character for each word, so that comparing strings compares words."""
        tokens = TOKEN.findall((self.prose or self.text).casefold())
        if not self.is_syntax:  # any two sentences have their punctuation in common
            tokens = [token for token in tokens if token[0].isalnum()] or tokens
        return "".join(chr(zlib.crc32(token.encode()) % 0xD800) for token in tokens)


def likeness(one: str, other: str) -> float:
    """From 0 to 1, for two units' `words`."""
    return Indel.normalized_similarity(one, other)


def matched(old: Sequence[Unit], new: Sequence[Unit], guesses: bool = True) -> dict[int, int]:
    """For each index of `old` that has a partner, the partner's index in `new`.

    With `guesses`, a passage that was written anew is paired by its place alone.
    """
    pairs = _Pairs(old, new)
    pairs.add_unique(is_syntax=False)
    pairs.add_heads()
    pairs.add_unique(is_syntax=True)
    pairs.add_equal_neighbours()
    nearby = [each for olds, news in pairs.gaps() for each in pairs.alike(olds, news, _ALIKE)]
    pairs.add_best(
        [*nearby, *pairs.alike(range(len(old)), range(len(new)), _ALIKE, _COST_OF_A_MOVE)]
    )
    pairs.add_heads()
    pairs.add_equal_neighbours()
    if guesses:
        for olds, news in pairs.gaps():
            if len(olds) != len(news):
                pairs.add_best(pairs.alike(olds, news, _FAINTLY_ALIKE))
        for olds, news in pairs.gaps():
            pairs.add_by_place(olds, news)
    pairs.drop_stray_heads()
    return {index: pairs.forward[index] for index in range(len(old)) if index in pairs.forward}


def in_place(order: Sequence[int]) -> set[int]:
    """The longest rising run of these distinct numbers. The others were moved."""
    ends: list[int] = []
    before: dict[int, int | None] = {}
    for number in order:
        length = bisect_left(ends, number)
        before[number] = ends[length - 1] if length else None
        ends[length : length + 1] = [number]
    found, last = set(), ends[-1] if ends else None
    while last is not None:
        found.add(last)
        last = before[last]
    return found


class _Pairs:
    def __init__(self, old: Sequence[Unit], new: Sequence[Unit]) -> None:
        self._old, self._new = old, new
        # The texts' starts are partners, and so are their ends.
        self.forward = {-1: -1, len(old): len(new)}
        self._taken = set(self.forward.values())

    def add_unique(self, is_syntax: bool) -> None:
        news = _unique(self._new)
        for name, index in _unique(self._old).items():
            unit = self._old[index]
            is_wanted = unit.is_syntax == is_syntax and name in news
            if is_wanted and not (is_syntax and len(unit.words) < _TELLING):
                self.add_best([(0, 0, index, news[name])])

    def add_heads(self) -> None:
        """The syntax that opens a paragraph, such as a cue's timing, goes with its text."""
        for index, other in list(self.forward.items()):
            if 0 <= index < len(self._old) and not self._old[index].is_syntax:
                olds, news = _head(self._old, index), _head(self._new, other)
                if len(olds) == len(news):
                    self.add_best((0, 0, *pair) for pair in zip(olds, news, strict=True))

    def drop_stray_heads(self) -> None:
        """Two cues or entries with unrelated texts share no head, however alike the heads are."""
        olds, news = _owners(self._old), _owners(self._new)
        for index, owner in olds.items():
            other = news.get(self.forward.get(index, -1))
            if other is not None and self.forward.get(owner) != other:
                self._taken.remove(self.forward.pop(index))

    def add_equal_neighbours(self) -> None:
        for step in (1, -1):
            for index in range(len(self._old))[::step]:
                if index not in self.forward and index - step in self.forward:
                    other = self.forward[index - step] + step
                    is_free = other not in self._taken
                    if is_free and _name(self._old[index]) == _name(self._new[other]):
                        self._add(index, other)

    def gaps(self) -> Iterator[tuple[list[int], list[int]]]:
        """Each run of old units with no partner, and the free new units beside its neighbours."""
        for is_paired, run in groupby(range(len(self._old)), key=self.forward.__contains__):
            if not is_paired:
                olds = list(run)
                news = {*self._free_from(olds[0] - 1, 1), *self._free_from(olds[-1] + 1, -1)}
                yield olds, sorted(news)

    def alike(
        self, olds: Sequence[int], news: Sequence[int], least: float, cost: float = 0
    ) -> Iterator[_Candidate]:
        olds, news = self._without_partner_or_key(olds, news)
        words = [self._new[other].words for other in news]
        for place, index in enumerate(olds if news else ()):
            middle = place * len(news) // len(olds)
            first = max(middle - _REACH, 0)
            for _, score, offset in process.extract(
                self._old[index].words,
                words[first : middle + _REACH],
                scorer=Indel.normalized_similarity,
                score_cutoff=least + cost,
                limit=8,
            ):
                unit, other = self._old[index], news[first + offset]
                # Syntax is too uniform to be known again in another place by its likeness.
                if not (cost and (unit.is_syntax or self._new[other].is_syntax)):
                    yield cost - score, abs(first + offset - middle), index, other

    def add_best(self, candidates: Iterable[_Candidate]) -> None:
        for *_, index, other in sorted(candidates):
            if index not in self.forward and other not in self._taken:
                self._add(index, other)

    def add_by_place(self, olds: Sequence[int], news: Sequence[int]) -> None:
        """In order if that leaves none out, and otherwise those of the nearest lengths."""
        olds, news = self._without_partner_or_key(olds, news)
        if len(olds) == len(news):
            self.add_best((0, 0, *pair) for pair in zip(olds, news, strict=True))
        elif max(len(olds), len(news)) <= _MOST_GUESSED:
            self.add_best(
                (abs(len(self._old[index].text) - len(self._new[other].text)), 0, index, other)
                for index, other in product(olds, news)
                if not (self._old[index].is_syntax or self._new[other].is_syntax)
            )

    def _without_partner_or_key(
        self, olds: Sequence[int], news: Sequence[int]
    ) -> tuple[list[int], list[int]]:
        return (
            [i for i in olds if i not in self.forward and self._old[i].key is None],
            [i for i in news if i not in self._taken and self._new[i].key is None],
        )

    def _free_from(self, neighbour: int, step: int) -> Iterator[int]:
        other = self.forward[neighbour] + step
        while other not in self._taken:
            yield other
            other += step

    def _add(self, index: int, other: int) -> None:
        self.forward[index] = other
        self._taken.add(other)


def _head(units: Sequence[Unit], index: int) -> range:
    """The units from a paragraph's start to `index`, if all of them are syntax."""
    first = index
    while not units[first].starts_paragraph:
        if not (first and units[first - 1].is_syntax):
            return range(0)
        first -= 1
    return range(first, index)


def _owners(units: Sequence[Unit]) -> dict[int, int]:
    """In each paragraph that is a head and one unit of text: that unit, for the head's units."""
    ends = (i for i in range(len(units)) if i + 1 == len(units) or units[i + 1].starts_paragraph)
    return {index: end for end in ends if not units[end].is_syntax for index in _head(units, end)}


def _name(unit: Unit) -> tuple[str | None, str]:
    return unit.key, unit.unspaced if unit.key is None else ""


def _unique(units: Sequence[Unit]) -> dict[object, int]:
    found: dict[object, int | None] = {}
    for index, name in enumerate(map(_name, units)):
        found[name] = None if name in found else index
    return {name: index for name, index in found.items() if index is not None}
