"""Translate one sentence with its markup, and try other ways while the result is not sound."""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby
from typing import NamedTuple

from specdec.documents.glossary import Glossary
from specdec.documents.rounds import Job, Prompt, together
from specdec.documents.segments import OBJECT, Markup, Part, cut, is_kind, plain_text, written
from specdec.documents.sentences import Range, halves
from specdec.documents.spans import (
    ICU_CHOICE,
    StandIns,
    numbers,
    punctuation_table,
    unreadable_words,
    with_terms,
)
from specdec.documents.tags import SURE, Placement, Span, Unplaced

# A sentence with more markup than this is halved first.
_MOST_MARKUP = 40
# Names and titles may be the same in both languages, but not this many ordinary words.
_PLAIN_WORD, _TOO_MANY_TO_COPY = re.compile(r"(?<!\S)[a-z]{3,}\b"), 4
_RUNAWAY = frozenset({"repetition", "length_limit"})
_QUOTES = '"\u201c\u201d\u201e\u00ab\u00bb\u300c\u300d'
_QUOTED = re.compile(f"[{_QUOTES}]([^{_QUOTES}]+)[{_QUOTES}]")
# From the first word to the last character that is no space.
_CORE = re.compile(r"(\w(?:.*\S)?)", re.DOTALL)
_ADDED_FULL_STOP = re.compile(r"(?<=[^\W\d])\.\Z")


class Translated(NamedTuple):
    parts: list[Part]
    warnings: frozenset[str] = frozenset()


@dataclass
class SentenceTranslator:
    glossary: Glossary
    can_read: Callable[[str], bool]
    # Whether the model can take this text as one source.
    fits: Callable[[str], bool]

    def __post_init__(self) -> None:
        self._punctuation = punctuation_table(self.can_read)

    def translate(self, source: list[Part], cautious: bool = False) -> Job[Translated]:
        parts = with_terms(source, self.glossary.find)
        parts = [p.translate(self._punctuation) if isinstance(p, str) else p for p in parts]
        parts = with_terms(parts, partial(unreadable_words, can_read=self.can_read))
        has_markup = not all(isinstance(part, str) for part in parts)
        done = yield from (self._between_markup if cautious and has_markup else self._sound)(parts)
        # This keeps the white space and the punctuation of a sentence that has not changed.
        is_same = _reading(done.parts) == _reading(parts) and not any(
            self.glossary.find(plain_text(source))
        )
        is_copy = is_same and len(_PLAIN_WORD.findall(plain_text(parts))) >= _TOO_MANY_TO_COPY
        if is_copy or ICU_CHOICE.search(written(source)):
            done = done._replace(warnings=done.warnings | {"untranslated"})
        return done._replace(parts=source) if is_same else done

    def _sound(self, parts: list[Part]) -> Job[Translated]:
        """It has all the markup, whatever the model writes."""
        text = plain_text(parts)
        if not any(map(str.isalpha, text)):
            return Translated(parts)
        markup = sum(isinstance(part, Markup) for part in parts)
        if markup > _MOST_MARKUP or not self.fits(text.replace(OBJECT, "X10")):
            if ranges := halves(text, anywhere=True):
                return (yield from self._in_pieces(parts, ranges))
            return Translated(parts, frozenset({"untranslated"}))

        best = yield from self._whole(parts)
        if best is None:
            if ranges := halves(text):
                return (yield from self._in_pieces(parts, ranges))
            return (yield from self._between_markup(parts))
        if best.warnings & _RUNAWAY:
            best = _better(best, (yield from self._whole(parts, bans_repeats=True)))
        if best.warnings & (_RUNAWAY | {"too_short"}) and (ranges := halves(text)):
            best = _better(best, (yield from self._in_pieces(parts, ranges)))
        if "changed_numbers" in best.warnings:
            best = _better(best, (yield from self._whole(with_terms(parts, numbers))))
        if not best.parts:
            return Translated(parts, best.warnings | {"untranslated"})
        return best

    def _whole(self, parts: list[Part], bans_repeats: bool = False) -> Job[Translated | None]:
        """None if some markup did not come through."""
        for stand_ins in StandIns.choices(parts):
            if not (self.can_read(source := stand_ins.spelled(parts)) and self.fits(source)):
                continue
            [reply] = yield [Prompt(source, bans_repeats)]
            if (words := stand_ins.restored(_without_added_stop(source, reply.text))) is None:
                continue
            if not reply.text or reply.warnings & _RUNAWAY:  # it is going to be dropped
                return Translated([], reply.warnings)
            try:
                placed, is_sure = yield from self._with_tags(parts, words, stand_ins)
            except Unplaced:
                return None
            return Translated(placed, reply.warnings | (set() if is_sure else {"markup_guessed"}))
        return None

    def _with_tags(
        self, parts: list[Part], words: list[Part], stand_ins: StandIns
    ) -> Job[tuple[list[Part], bool]]:
        """A span's hints are its translation alone, and then how it comes out in quotes."""
        sentence = Span.of(parts)
        if not (sentence.children or sentence.marks):
            return words, True
        placement, whole = Placement(parts, words), stand_ins.spelled(parts)
        held = {s: stand_ins.spelled(parts[s.first : s.end]) for s in sentence.descendants()}
        spans = [s for s in held if held[s] != whole and re.search(r"[^\W\d]{2}", held[s])]
        for span, reply in zip(spans, (yield [Prompt(held[s]) for s in spans]), strict=True):
            span.hints.append(stand_ins.hidden(_without_added_stop(held[span], reply.text)))
        placed = placement.parts(sentence)
        if unsure := [span for span in spans if span.likeness < SURE]:
            prompts = [Prompt(stand_ins.spelled(_quoting(parts, span))) for span in unsure]
            for span, reply in zip(unsure, (yield prompts), strict=True):
                span.hints += map(stand_ins.hidden, _QUOTED.findall(reply.text)[:1])
            placed = placement.parts(sentence)
        return placed, all(span.likeness >= SURE for span in spans)

    def _in_pieces(self, parts: list[Part], ranges: Iterable[Range]) -> Job[Translated]:
        pieces = cut(parts, ranges)
        done = yield from together(map(self._sound, pieces[1::2]))
        pieces[1::2] = [each.parts for each in done]
        return _from_pieces(chain.from_iterable(pieces), done)

    def _between_markup(self, parts: list[Part]) -> Job[Translated]:
        """The way that cannot lose markup: only the text between is translated."""
        pieces: list[Part] = []
        unwrapped = (" " if is_kind(part, "wrap") else part for part in parts)
        for is_text, run in groupby(unwrapped, key=lambda part: isinstance(part, str)):
            own = list(run)
            pieces += _CORE.split(plain_text(own), 1) if is_text else own
        texts = [i for i, piece in enumerate(pieces) if isinstance(piece, str) and piece.strip()]
        if all(isinstance(part, str) for part in parts):
            return Translated(parts, frozenset({"untranslated"}))
        done = yield from together(self._sound([pieces[index]]) for index in texts)
        for index, each in zip(texts, done, strict=True):
            pieces[index] = written(each.parts)
        return _from_pieces(pieces, done)


def _from_pieces(parts: Iterable[Part], done: list[Translated]) -> Translated:
    warnings = frozenset({"in_pieces"}).union(*(each.warnings for each in done))
    return Translated(list(parts), warnings)


def _better(first: Translated, second: Translated | None) -> Translated:
    def faults(each: Translated) -> tuple[bool, int]:
        is_unusable = not each.parts or "untranslated" in each.warnings
        return is_unusable, len(each.warnings - {"in_pieces", "markup_guessed"})

    return min(first, second or first, key=faults)


def _without_added_stop(source: str, output: str) -> str:
    """Models end a heading or a label with a full stop that it did not have."""
    return _ADDED_FULL_STOP.sub("", output) if source[-1:].isalnum() else output


def _quoting(parts: Sequence[Part], span: Span) -> list[Part]:
    """The sentence with quotation marks around this span alone."""
    bare = [re.sub(f"[{_QUOTES}]", "", p) if isinstance(p, str) else p for p in parts]
    return [*bare[: span.first], '"', *bare[span.first : span.end], '"', *bare[span.end :]]


def _reading(parts: Iterable[Part]) -> list[str]:
    """Its words, where a word of markup is told from the others by what it is."""
    return written(p if is_kind(p, "word", "term") else plain_text([p]) for p in parts).split()
