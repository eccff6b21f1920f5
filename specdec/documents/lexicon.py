"""What word frequencies say of a text: whether it is in the source language, or was translated."""

import math
from collections.abc import Mapping
from functools import cache, lru_cache
from statistics import fmean
from typing import Any

import regex
from wordfreq import available_languages, get_frequency_dict

from specdec.checks import DENSE_SCRIPTS

WORD = regex.compile(rf"(?V1)[{DENSE_SCRIPTS}]|[\p{{L}}\p{{M}}--[{DENSE_SCRIPTS}]]+")
# The lists hold the words that are at least this frequent.
_RARE = 1e-6
# How many times as frequent a word must be in the source language as in the target, to need
# translating. More is asked of a word that may be a name.
_LEAD, _LEAD_IF_CAPITALIZED = 3, 10
_COPIED_SHARE = 2 / 3
# Without word lists, only this many copied words show that they are no name or title.
_TOO_MANY_TO_COPY = 4
# A text is in another language only if it has this many words, under this share of them are
# common in the source language, and they are this many times as frequent in the other.
_FEWEST_JUDGED, _COMMON, _COMMON_SHARE, _OTHER_LEAD = 3, 1e-5, 0.7, 8
# These languages' lists hold words that spaces do not set apart.
_UNSPACED = ("ja", "ko", "zh")


@cache
def frequencies(language: str | None) -> Mapping[str, float]:
    """Frequencies by word, in lower case. Empty for a language that has no list."""
    return get_frequency_dict(language, "small") if language in available_languages("small") else {}


@cache
def language_identifier() -> Any:
    # Imported here, as few texts need it.
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


class Lexicon:
    def __init__(self, source_lang: str | None, target_lang: str | None) -> None:
        """Each language is an ISO code, or None if it is not known."""
        self._source_lang = source_lang
        self._source = frequencies(None if source_lang in _UNSPACED else source_lang)
        self._target = frequencies(target_lang)
        self.needs_translating = lru_cache(maxsize=1 << 14)(self._needs_translating)

    def frequency(self, word: str) -> float:
        return self._source.get(word.casefold(), _RARE)

    def _needs_translating(self, word: str) -> bool:
        """False for names, acronyms and loanwords, as both languages have them."""
        if not (self._source and self._target):
            return len(word) >= 3
        lead = _LEAD if word.islower() else _LEAD_IF_CAPITALIZED
        return self.frequency(word) > lead * self._target.get(word.casefold(), _RARE)

    def is_copy(self, source: str, output: str) -> bool:
        """Whether the output still has most of the words that need translating."""
        # Case counts, as German's "Disc" is a translation of "disc", but not in the first word.
        words, written = WORD.findall(source), WORD.findall(output)
        written = {*written, *(word[0].swapcase() + word[1:] for word in written[:1])}
        has_lists = bool(self._source and self._target)
        is_title = has_lists and not any(word.islower() and len(word) > 3 for word in words)
        plain = words if is_title else words[:1] + [word for word in words[1:] if word.islower()]
        own = [word for word in plain if len(word) > 1 and self.needs_translating(word)]
        return len(own) >= (1 if has_lists else _TOO_MANY_TO_COPY) and all(
            fmean(word in written for word in each) >= _COPIED_SHARE for each in (own, words)
        )

    def is_in_source_language(self, output: str) -> bool:
        """A model may answer with some other sentence of the source language, which is no copy."""
        words = [word for word in WORD.findall(output) if word.islower()]
        if not (self._source and self._target) or len(words) < _FEWEST_JUDGED:
            return False
        return fmean(map(self.needs_translating, words)) > _COPIED_SHARE

    def is_in_other_language(self, text: str) -> bool:
        words = WORD.findall(text)
        words = [word.casefold() for word in words[:1] + [w for w in words[1:] if not w.istitle()]]
        if not self._source or len(words) < _FEWEST_JUDGED:
            return False
        if fmean(self.frequency(word) >= _COMMON for word in words) >= _COMMON_SHARE:
            return False
        language, confidence = language_identifier().classify(text)
        if language == self._source_lang:
            return False
        if not (other := frequencies(language)):
            return confidence > 0.99 and fmean(word in self._source for word in words) < 0.4
        leads = (math.log(other.get(word, _RARE) / self.frequency(word)) for word in words)
        return fmean(leads) > math.log(_OTHER_LEAD)
