"""What the catalogs share: a message as a field, its plural forms, and its shape for the proof."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from specdec.documents.formats import Context, icu
from specdec.documents.formats import text as plain
from specdec.documents.formats.messages import JAVA_CHOICE, Dialect
from specdec.documents.formats.messages.plurals import Count, source_of
from specdec.documents.formats.placeholders import SAMPLE_NUMBERS
from specdec.documents.formats.source import TAG, Pieces
from specdec.documents.segments import Field, Missed, Part, Piece, Segment

APP = frozenset({"app-format"})
_PRINTF = re.compile(r"%%|%(?:\d+\$)?[,\d.]*l*[sdiuf@](?![a-z]{2})|(?P<lone>%(?!\S))")
# Vue, Symfony and Laravel put a bar between plural forms.
_BAR = re.compile(r"\{[^{}]*\}|<[^<>]*>|`[^`]*`|(?P<bar> ?\| ?)")
# A setting, or a pattern for dates.
_NO_MESSAGE = re.compile(
    r"true|false|null|ltr|rtl|(?=.*(?:yy|YY|MM|mm))(?:([yYMdDEHhmsaAL])\1*+(?![a-z])|\W)++"
)


class Message(NamedTuple):
    key: str
    # Where the file spells it.
    start: int
    end: int
    text: str
    # Spells a text for that place.
    quote: Callable[[str], str]
    # Its format, as gettext's flags would name it.
    flags: frozenset[str] = APP


class Entries(Pieces):
    def __init__(self, text: str, context: Context) -> None:
        super().__init__(text)
        self.context, self._keys = context, Counter[str]()

    def add(self, message: Message) -> None:
        self.replace(message.start, message.end, self.keyed(message.key, [self.value(message)]))

    def keyed(self, key: str, pieces: list[Piece], fallback: str | None = None) -> Field:
        """A key that the file repeats gets a number."""
        self._keys[key] += 1
        return Field(pieces, str, fallback, f"{key}\n{self._keys[key]}".removesuffix("\n1"))

    def value(self, message: Message, text: str | None = None, count: Count | None = None) -> Piece:
        """The message, or another `text` in its place."""
        source, line = self.text[message.start : message.end], self.line_at(message.start)
        text = message.text if text is None else text
        if re.search("[\0\ud800-\udfff]", text):  # an escape spelled what no text may hold
            return Missed(source, line)
        if self.context.is_output:
            return Segment(source, [text], line, shown=text)
        if _NO_MESSAGE.fullmatch(text):
            return source
        if JAVA_CHOICE.search(text):
            return Missed(source, line, text)
        dialect, pieces, at = _dialect(message), list[Piece](), 0
        parse = partial(dialect.parse, line=line, language=self.context.target_lang, count=count)
        for bar in () if dialect.is_icu or " " not in text else _bars(text):
            pieces += [*parse(text[at : bar.start()]), bar[0]]
            at = bar.end()
        quote = partial(plain.spelled, source, message.text, message.quote)
        return Field([*map(_checked, [*pieces, *parse(text[at:])])], quote)

    def plural_values(self, forms: Mapping[str, Message], kind: str = "plural") -> dict[str, Piece]:
        """A value for each of the target language's categories. `forms` must have "other"."""
        categories = icu.categories_of(self.context.target_lang, kind)
        if self.context.is_output or not categories:
            return {category: self.value(message) for category, message in forms.items()}
        singular, plural = forms.get("one", forms["other"]), forms["other"]
        values = {}
        for category in filter(categories.__contains__, icu.CATEGORIES):
            # A category for fractions has no sample.
            numbers = categories[category] or SAMPLE_NUMBERS[:1]
            own = plural if category == "one" else forms.get(category, plural)
            if kind != "plural":
                english = icu.categories_of("en", kind)
                own = forms.get(next(k for k in english if numbers[0] in english[k]), plural)
            first = singular if kind == "plural" else own
            text, count = source_of(first.text, own.text, numbers, _dialect(own).format)
            values[category] = self.value(own if text == own.text else first, text, count)
        return values


def shape_of(message: str) -> object:
    """What a translation must share with its source. A plural's branches repeat their markup."""
    tags = TAG.findall(message)
    dialect = Dialect.of(message, APP)
    own = sorted(set(tags)) if dialect.is_icu else (sorted(tags), len(list(_bars(message))))
    return dialect.syntax_of(message), own


def space_before(text: str, offset: int) -> str:
    """The line end and indentation there, for a new neighbour."""
    before = text[max(offset - 200, 0) : offset]
    return before[len(before.rstrip()) :]


def _checked(piece: Piece) -> Piece:
    """The proof sees only the plural form that all languages have, so each form checks itself."""
    if not isinstance(segment := piece, Segment):
        return piece

    def write(parts: Sequence[Part]) -> str | None:
        text = segment.write(parts)
        return text if text is None or shape_of(text) == shape_of(segment.source) else None

    return replace(segment, write=write)


def _bars(text: str) -> Iterator[re.Match[str]]:
    return (found for found in _BAR.finditer(text) if found["bar"])


def _dialect(message: Message) -> Dialect:
    # Only in a format string is a percent sign doubled.
    signs = {found.lastgroup for found in _PRINTF.finditer(message.text)}
    is_printf = message.flags == APP and signs == {None}
    return Dialect.of(message.text, APP | {"c-format"} if is_printf else message.flags)
