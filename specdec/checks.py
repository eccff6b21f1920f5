"""Checks on an output's text, for what models get wrong without a sign."""

import re
import zlib
from collections import Counter
from collections.abc import Set
from functools import cached_property, lru_cache

# What each warning says of a line. The codes are public, and keep this order.
WARNINGS = {
    "unknown_task": "the source names no task that the model knows",
    "source_truncated": "the source was cut (see --max-source-tokens)",
    "unknown_in_source": "the source has characters that the model cannot read",
    "unknown_in_output": "the model wrote its unknown token, so a character is missing",
    "changed_numbers": "the numbers differ from the source's",
    "repetition": "the output repeats itself",
    "length_limit": "the output hit the length limit (see --max-new-tokens)",
    "too_short": "the output is far shorter than the source",
    "padded": "the source is shorter than the least output, so text may be invented",
    # Only documents get these.
    "in_pieces": "a sentence was translated in pieces",
    "changed_units": "a currency differs from the source's",
    "other_language": "a sentence is not in the source language, so it was left as it was",
    "markup_guessed": "a tag may be around the wrong words",
    "untranslated": "text was left as it was, for want of a usable translation",
    "source_changed": "the source changed, and a person's own translation was kept",
}

_NUMBER = re.compile(r"(?<!\d)\d{1,3}(?:[.,' \u00a0\u2009\u202f\u2019]\d{3})+(?!\d)|\d+")
_DECIMAL = re.compile(rf"(?:{_NUMBER.pattern})(?:[.,]\d+)*")
_DIGITS_AND_SIGNS = re.compile(r"\d+(?:\W\d+)*")
# Other languages use the 24-hour clock.
_TIME_OF_DAY = re.compile(r"\b\d\d?(?:[:.]\d\d)?\s?[ap]\.?m\b", re.IGNORECASE)
# Chinese and Japanese, which have no spaces, and where a character says as much as three letters.
DENSE_SCRIPTS = "\u3040-\u30ff\u3400-\u9fff"
_DENSE = re.compile(f"[{DENSE_SCRIPTS}\uac00-\ud7af]")
# In newstest2013, 0.2% of the German lines are under this share of the English, and 2% the reverse.
_LEAST_SHARE, _SHORTEST_JUDGED = 0.62, 40
_LEAST_SHARE_WITH_FEWER_SENTENCES = 0.85
# Between two sentences, and not after a short abbreviation.
_FULL_STOP = re.compile("(?<=\\w{3})[.!?]\\W? (?![a-z])|[\u3002\uff01\uff1f](?=\\w)")
# Prose compresses less than this, and a loop far more. Whisper has the same test.
_MOST_COMPRESSION = 2.4


class _Source:
    """What the checks compare an output with. An input's samples share this work."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def digit_groups(self) -> Counter[str]:
        return Counter(_groups(_TIME_OF_DAY.sub("", self.text)))

    @cached_property
    def numbers(self) -> str:
        runs = _DIGITS_AND_SIGNS.findall(self.text)
        return "|".join(f" {' '.join(_groups(run))} " for run in runs)

    @cached_property
    def size_and_stops(self) -> tuple[int, int]:
        return _size(self.text), len(_FULL_STOP.findall(self.text))

    @cached_property
    def compression(self) -> float:
        return _compression(self.text)


_source = lru_cache(maxsize=2)(_Source)


def text_warnings(source: str, output: str, is_translation: bool) -> set[str]:
    found, known = set(), _source(source)
    if is_translation:
        written = Counter(_groups(output))
        if any(count > written[group] for group, count in known.digit_groups.items()):
            found.add("changed_numbers")
        size, stops = known.size_and_stops
        lost_a_sentence = len(_FULL_STOP.findall(output)) < stops
        least = size * (_LEAST_SHARE_WITH_FEWER_SENTENCES if lost_a_sentence else _LEAST_SHARE)
        if not output.strip() or (size >= _SHORTEST_JUDGED and _size(output) < least):
            found.add("too_short")
    elif new_numbers(source, output):
        found.add("changed_numbers")
    if (ratio := _compression(output)) > _MOST_COMPRESSION and ratio > 1.5 * known.compression:
        found.add("repetition")
    return found


def new_numbers(source: str, output: str) -> list[str]:
    """The output's numbers that the source lacks. "4.4" is new beside "4", but not "4:4"."""
    written = _DECIMAL.findall(output)
    return [n for n in written if f" {' '.join(_groups(n))} " not in _source(source).numbers]


def in_order(warnings: Set[str]) -> tuple[str, ...]:
    return tuple(code for code in WARNINGS if code in warnings)


def _groups(text: str) -> list[str]:
    """The runs of digits, without thousands separators or leading zeros, and in ASCII."""
    return [
        "".join(str(int(digit)) for digit in number if digit.isdecimal()).lstrip("0")
        for number in _NUMBER.findall(text)
    ]


def _size(text: str) -> int:
    return len(text) + 2 * len(_DENSE.findall(text))


def _compression(text: str) -> float:
    encoded = text.encode()
    return len(encoded) / len(zlib.compress(encoded))
