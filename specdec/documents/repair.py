"""Translate one sentence with its markup, and try other ways while the result is not sound."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from dataclasses import dataclass
from itertools import chain, groupby
from typing import NamedTuple

import regex

from specdec.documents.capitals import in_usual_case
from specdec.documents.glossary import Glossary
from specdec.documents.lexicon import Lexicon
from specdec.documents.measures import AMOUNT
from specdec.documents.rounds import Ban, Job, Prompt, together
from specdec.documents.segments import (
    OBJECT,
    Markup,
    Part,
    cut,
    is_kind,
    plain_text,
    words_of,
    written,
)
from specdec.documents.sentences import Range, halves
from specdec.documents.stand_ins import StandIns, punctuation_table, unreadable_words, with_terms
from specdec.documents.tags import SURE, Placement, Span, Unplaced

# A sentence with more markup than this is halved first.
_MOST_MARKUP = 40
_RUNAWAY = frozenset({"repetition", "length_limit"})
# With these warnings an output is known to be wrong, so the source is kept. The rest are doubts.
_WRONG = frozenset({"untranslated", "unknown_in_output", "changed_numbers", "changed_units"})
_QUOTES = '"\u201c\u201d\u201e\u00ab\u00bb\u300c\u300d'
_QUOTED = re.compile(f"[{_QUOTES}]([^{_QUOTES}]+)[{_QUOTES}]")
# From the first word to the last character that is no space.
_CORE = re.compile(r"(\w(?:.*\S)?)", re.DOTALL)
_NUMBER = re.compile(r"\d+(?:[.,:'\u00a0\u202f]\d+)*")
_ADDED_FULL_STOP = re.compile(r"(?<=[^\W\d])\.\Z")
_SPACE_BEFORE_STOP = re.compile(r"(?<=\d) (?=[.,](?!\S))")
# Symbols, or an emoji's name.
_ORNAMENT = re.compile(r"\W+|:[\w+-]+:")
_SYMBOL = regex.compile(rf"[^\w\s.,;?'(){_QUOTES}-]")
# A message whose branches were not found is kept whole, though it holds text.
_ICU_CHOICE = re.compile(r"\{\w+,\s*(?:plural|select)")


class Translated(NamedTuple):
    parts: list[Part]
    warnings: frozenset[str] = frozenset()


@dataclass
class SentenceTranslator:
    glossary: Glossary
    lexicon: Lexicon
    can_read: Callable[[str], bool]
    # Whether the model can take this text as one source.
    fits: Callable[[str], bool]

    def translate(self, source: list[Part], cautious: bool = False) -> Job[Translated]:
        """A `cautious` translation leaves the markup where it was, and adds no symbols."""
        text = plain_text(source)
        if self.lexicon.is_in_other_language(text):
            return Translated(source, frozenset({"other_language"}))
        terms = list(self.glossary.find(text))
        before, parts, after = _between_ornaments(with_terms(source, terms))
        parts, with_capitals = in_usual_case(parts, self.lexicon)
        plain = {} if text.isascii() else punctuation_table(self.can_read)
        parts = [p.translate(plain) if isinstance(p, str) else p for p in parts]
        parts = with_terms(parts, unreadable_words(plain_text(parts), self.can_read))
        if cautious and not all(isinstance(part, str) for part in parts):
            output, warnings = yield from self._between_markup(parts)
        else:
            output, warnings = yield from self._with_retries(parts)
        if cautious:
            output = [_without_new_symbols(text, p) if isinstance(p, str) else p for p in output]
        if any(
            isinstance(p, Markup) and not p.inner and _ICU_CHOICE.search(p.source) for p in source
        ):
            warnings |= {"untranslated"}
        # This keeps the white space and the punctuation of a sentence that has not changed.
        if not terms and words_of(output) == words_of(parts):
            return Translated(source, warnings)
        return Translated([*before, *with_capitals(output), *after], warnings)

    def _with_retries(self, parts: list[Part]) -> Job[Translated]:
        """The result always keeps the source's markup."""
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
        for faults, retry in self._remedies(parts) if best.warnings else ():
            if best.warnings & faults:
                best = _better(best, (yield from retry))
        if not best.parts or (best.warnings & _WRONG and "in_pieces" not in best.warnings):
            return Translated(parts, best.warnings - {"markup_guessed"} | {"untranslated"})
        return best

    def _remedies(self, parts: list[Part]) -> Iterator[tuple[Set[str], Job[Translated | None]]]:
        """Other ways to translate a sentence, each with the faults that it may cure."""
        text = plain_text(parts)
        yield _RUNAWAY, self._whole(parts, ban="repeats")
        yield {"unknown_in_output"}, self._whole(parts, ban="unknown")
        for fault, pattern in (("changed_units", AMOUNT), ("changed_numbers", _NUMBER)):
            terms = ((found.span(), found[0]) for found in pattern.finditer(text))
            yield {fault}, self._whole(with_terms(parts, terms))
        # Models take a label for a name or a numbered heading, unless it looks like a sentence.
        for reword in (_as_sentence, self._in_sentence_case):
            yield {"untranslated", "changed_numbers"}, self._whole(parts, reword=reword)
        # They copy what looks like a web page's boilerplate, but not a piece of running text.
        yield {"untranslated"}, self._whole(parts, reword=self._as_fragment)
        if ranges := halves(text):
            yield _RUNAWAY | _WRONG | {"too_short"}, self._in_pieces(parts, ranges)

    def _in_sentence_case(self, text: str) -> str:
        return _as_sentence(re.sub(r"\b[A-Z][a-z]+\b", self._lowered, text))

    def _as_fragment(self, text: str) -> str:
        return re.sub(r"\A[A-Z][a-z]+\b", self._lowered, text).rstrip(".")

    def _lowered(self, word: re.Match[str]) -> str:
        """Names keep their capitals, or a copy of one would pass for its translation."""
        return word[0].lower() if self.lexicon.needs_translating(word[0]) else word[0]

    def _whole(
        self, parts: list[Part], ban: Ban = None, reword: Callable[[str], str] = str
    ) -> Job[Translated | None]:
        """Translate the sentence as one prompt. None if some markup did not come through."""
        for stand_ins in StandIns.choices(parts):
            source = stand_ins.spelled(parts)
            if not (self.can_read(prompt := reword(source)) and self.fits(prompt)):
                continue
            [reply] = yield [Prompt(prompt, ban)]
            output = _in_the_form_of(source, _with_lost_edges(source, prompt, reply.text))
            if (words := stand_ins.restored(output)) is None:
                continue
            if not reply.text or reply.warnings & _RUNAWAY:  # it is going to be dropped
                return Translated([], reply.warnings)
            text, output = plain_text(parts), plain_text(words)
            if self.lexicon.is_copy(text, output) or self.lexicon.is_in_source_language(output):
                return Translated([], frozenset({"untranslated"}))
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
            span.hints.append(stand_ins.hidden(_in_the_form_of(held[span], reply.text)))
        placed = placement.parts(sentence)
        if unsure := [span for span in spans if span.likeness < SURE]:
            prompts = [Prompt(stand_ins.spelled(_quoting(parts, span))) for span in unsure]
            for span, reply in zip(unsure, (yield prompts), strict=True):
                span.hints += map(stand_ins.hidden, _QUOTED.findall(reply.text)[:1])
            placed = placement.parts(sentence)
        return placed, all(span.likeness >= SURE for span in spans)

    def _in_pieces(self, parts: list[Part], ranges: Iterable[Range]) -> Job[Translated]:
        pieces = cut(parts, ranges)
        done = yield from together(map(self._with_retries, pieces[1::2]))
        pieces[1::2] = [each.parts for each in done]
        return _from_pieces(chain.from_iterable(pieces), done)

    def _between_markup(self, parts: list[Part]) -> Job[Translated]:
        """The way that cannot lose markup: only the text between is translated."""
        if all(isinstance(part, str) for part in parts):
            return Translated(parts, frozenset({"untranslated"}))
        pieces: list[Part] = []
        unwrapped = (" " if is_kind(part, "wrap") else part for part in parts)
        for is_text, run in groupby(unwrapped, key=lambda part: isinstance(part, str)):
            own = list(run)
            pieces += _CORE.split(plain_text(own), 1) if is_text else own
        texts = [i for i, piece in enumerate(pieces) if isinstance(piece, str) and piece.strip()]
        done = yield from together(self._with_retries([pieces[index]]) for index in texts)
        for index, each in zip(texts, done, strict=True):
            pieces[index] = written(each.parts)
        return _from_pieces(pieces, done)


def _from_pieces(parts: Iterable[Part], done: list[Translated]) -> Translated:
    warnings = frozenset({"in_pieces"}).union(*(each.warnings for each in done))
    return Translated(list(parts), warnings)


def _better(first: Translated, second: Translated | None) -> Translated:
    def faults(each: Translated) -> tuple[bool, int]:
        is_unusable = not each.parts or bool(each.warnings & _WRONG)
        return is_unusable, len(each.warnings - {"in_pieces", "markup_guessed"})

    return min(first, second or first, key=faults)


def _between_ornaments(parts: list[Part]) -> list[list[Part]]:
    """Set aside bullets, arrows and emoji at a sentence's ends: they are not in its grammar."""
    is_ornament = [
        not p.strip() if isinstance(p, str) else p.kind == "word" and _ORNAMENT.fullmatch(p.source)
        for p in parts
    ]
    if not (words := [index for index, own in enumerate(is_ornament) if not own]):
        return [[], parts, []]
    text = plain_text(parts)
    start = len(text) - len(text[len(plain_text(parts[: words[0]])) :].lstrip())
    end = len(plain_text(parts[: words[-1] + 1]).rstrip())
    if text[start : start + 1].islower():  # as in: * is a wildcard
        start = 0
    if start >= end or end - start == len(text):
        return [[], parts, []]
    return cut(parts, [(start, end)])


def _as_sentence(text: str) -> str:
    return text[:1].upper() + text[1:] + "." * text[-1:].isalnum()


def _with_lost_edges(source: str, prompt: str, output: str) -> str:
    """The first capital and the full stop that a rewording took from the source."""
    if source[:1].isupper() and prompt[:1].islower():
        output = output[:1].upper() + output[1:]
    if source.endswith(".") and not prompt.endswith("."):
        output = output.rstrip(".") + source[len(source.rstrip(".")) :]
    return output


def _in_the_form_of(source: str, output: str) -> str:
    """Models put a full stop after a heading or a label, and a space after a stand-in."""
    if not _SPACE_BEFORE_STOP.search(source):
        output = _SPACE_BEFORE_STOP.sub("", output)
    return _ADDED_FULL_STOP.sub("", output) if source[-1:].isalnum() else output


def _without_new_symbols(source: str, output: str) -> str:
    return _SYMBOL.sub(lambda symbol: symbol[0] * (symbol[0] in source), output)


def _quoting(parts: Sequence[Part], span: Span) -> list[Part]:
    """The sentence with quotation marks around this span alone."""
    bare = [re.sub(f"[{_QUOTES}]", "", p) if isinstance(p, str) else p for p in parts]
    return [*bare[: span.first], '"', *bare[span.first : span.end], '"', *bare[span.end :]]
