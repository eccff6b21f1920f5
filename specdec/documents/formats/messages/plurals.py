"""What the model reads for a plural form: the singular or the plural, with a number that fits."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from specdec.documents.formats.messages.directives import FormatString
from specdec.documents.formats.placeholders import NAME_OF_A_COUNT
from specdec.documents.segments import Markup, Part

_INTEGER = re.compile(r"%(?:\(\w+\))?[^a-z]*(?:[ljz]*[diun]|<PRI\w+>)")
_ONE = re.compile(r"(?<!\S)(?:one|1)(?=\s|\Z)", re.IGNORECASE)
_ARTICLE = re.compile(r"(?<!\S)an?(?=\s)", re.IGNORECASE)


class Count(NamedTuple):
    """The directive that shows the number, and the number to read for it."""

    directive: str
    # The word after the directive, if the message has the same directive twice.
    following: str
    number: int

    def marked(self, parts: Sequence[Part]) -> Iterator[Part]:
        for part, after in zip(parts, [*parts[1:], ""], strict=True):
            is_it = isinstance(part, Markup) and part.source == self.directive
            if is_it and self.following in ("", _words(after)[0]):
                part = replace(part, number=self.number)  # type: ignore[type-var]
            yield part


def source_of(
    singular: str, plural: str, numbers: Sequence[int], format: FormatString
) -> tuple[str, Count | None]:
    """The source text and its count, for the plural form that these numbers select."""
    wanted, own = format.directives(plural), format.directives(singular)
    text, number = plural, next((n for n in numbers if n != 1), 1)
    # A language with one form has no singular.
    if 1 in numbers and not {4, 5} <= set(numbers):
        if own == wanted or (len(numbers) == 1 and format.may_replace(singular, plural)):
            text, number = singular, 1
        # Russian puts 21 with 1, so "One file" will not do.
        elif len(missing := set(wanted) - set(own)) == 1:
            word = _ONE if _ONE.search(singular) else _ARTICLE
            counted = word.sub(lambda _: "".join(missing), singular, count=1)
            text, number = (counted, 1) if format.directives(counted) == wanted else (text, number)
    return text, _count(text, singular if text == plural else plural, number, format)


def _count(text: str, other: str, number: int, format: FormatString) -> Count | None:
    """A count looks like a number, or is before the words that differ in the `other` message."""
    own, others = _contexts(text, format), _contexts(other, format)

    def evidence(context: tuple[str, ...]) -> int:
        is_number = _INTEGER.fullmatch(context[0]) or NAME_OF_A_COUNT.search(context[0])
        return 2 * bool(is_number) + (context not in others)

    if not own or not evidence(best := max(own, key=evidence)):
        return None
    is_repeated = sum(context[0] == best[0] for context in own) > 1
    return Count(best[0], best[1] if is_repeated else "", number)


def _contexts(text: str, format: FormatString) -> list[tuple[str, ...]]:
    """Each directive, with the words after it."""
    parts = list(format.read(text))
    return [
        (part.source, *_words(parts[index + 1]))
        for index, part in enumerate(parts)
        if isinstance(part, Markup)
    ]


def _words(part: Part) -> list[str]:
    return (re.findall(r"\w+", part)[:2] if isinstance(part, str) else []) or [""]
