"""Restore the letters that a vocabulary lacks. T5 has ä but no Ä, so it writes `<unk>nderung`."""

from collections import defaultdict
from collections.abc import Callable
from functools import cache, cached_property

import regex

from specdec.documents.lexicon import frequencies

GAP = "\ufffd"
_WORD_WITH_GAP = regex.compile(rf"(?<![\p{{L}}{GAP}])\p{{L}}*+{GAP}[\p{{L}}{GAP}]*+")
_AFTER_A_WORD = regex.compile(r"(?r)[\w,][ '\u2019]\Z")
# A letter belongs to a language if it is in this share of the words of its texts.
_LEAST_SHARE = 5e-5
# A gap is filled only if a listed word has this many of the characters around it.
_LEAST_CONTEXT, _MOST_CONTEXT = 3, 8
_APOSTROPHE = "'"


@cache
def _words_by_letter(language: str | None) -> dict[str, dict[str, float]]:
    """Each word is between spaces. A server makes a Speller for each request, so this is cached."""
    words: dict[str, dict[str, float]] = defaultdict(dict)
    for word, frequency in frequencies(language).items():
        for letter in () if word.isascii() else filter(str.isalpha, word):
            words[letter][f" {word} "] = frequency
    return {letter: own for letter, own in words.items() if sum(own.values()) >= _LEAST_SHARE}


class Speller:
    def __init__(self, language: str | None, can_write: Callable[[str], bool]) -> None:
        self._language, self._can_write = language, can_write

    def restored(self, text: str) -> str:
        """A gap stays where the language's words do not say what it held."""
        return _WORD_WITH_GAP.sub(self._filled, text) if GAP in text else text

    @cached_property
    def _words(self) -> dict[str, dict[str, float]]:
        """For each letter that the vocabulary lacks in some case: its words."""
        by_letter = _words_by_letter(self._language).items()
        return {c: words for c, words in by_letter if not self._can_write(c + c.upper())}

    def _filled(self, found: regex.Match) -> str:
        word, follows_a_word = found[0], _AFTER_A_WORD.search(found.string, 0, found.start())
        for index in (index for index, character in enumerate(word) if character == GAP):
            before, after = word[:index], word[index + 1 :]
            is_in_capitals = (before + after).isupper() and len(word) > 2
            # Only a word's first letter can be a capital, and a lone one only opens a sentence.
            may_be_capital = is_in_capitals or not (before or (follows_a_word and not after))
            letters = [each for each in self._words if may_be_capital or not self._can_write(each)]
            letter = self._likeliest(letters, f" {before.casefold()}", f"{after.casefold()} ")
            is_capital = is_in_capitals or self._can_write(letter) or not (before or follows_a_word)
            word = before + (letter.upper() if is_capital else letter) + after
        return word

    def _likeliest(self, letters: list[str], before: str, after: str) -> str:
        """The letter for a gap, judged by the words that share the most context with the gap."""
        before, after = before[-_MOST_CONTEXT:], after[:_MOST_CONTEXT]
        whole = len(before) + len(after)
        for size in range(whole, min(whole, _LEAST_CONTEXT) - 1, -1):
            sides = range(max(size - len(after), 1), min(size - 1, len(before)) + 1)
            contexts = [(before[-left:], after[: size - left]) for left in sides]
            scores = {
                letter: sum(
                    frequency
                    for context in map(letter.join, contexts)
                    for word, frequency in self._words[letter].items()
                    if context in word
                )
                for letter in letters
            }
            if any(scores.values()):
                return max(scores, key=scores.__getitem__)
            # Web text has many kinds of apostrophe, so a vocabulary lacks some.
            if size == whole and len(before) <= 3 and self._is_elision(before, after):
                return _APOSTROPHE
        # A compound may begin with a short word, as "Ölpreis" does.
        return next((c for c in letters if f"{before}{c}{after[0]} " in self._words[c]), GAP)

    def _is_elision(self, before: str, after: str) -> bool:
        listed = frequencies(self._language)
        return min(listed.get(side.strip(), 0) for side in (before, after)) > 1e-4
