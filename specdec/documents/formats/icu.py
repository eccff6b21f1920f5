"""ICU messages that choose among branches, by `plural`, `selectordinal` or `select`.

Grammar reaches beyond a branch, so the words around a choice move into each of its branches:
`You have {n, plural, one {# cat} other {# cats}}.` is translated as
`{n, plural, one {You have # cat.} other {You have # cats.}}`, in the target language's categories.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, partial
from itertools import chain, groupby
from typing import NamedTuple, TypeAlias

from babel import Locale, UnknownLocaleError

from specdec.documents.cancel import check_cancelled
from specdec.documents.formats.placeholders import NAME_OF_A_COUNT, SAMPLE_NUMBERS, parts_of
from specdec.documents.formats.source import Line, tokenized
from specdec.documents.segments import (
    Field,
    Markup,
    Missed,
    Part,
    Piece,
    Segment,
    assemble,
    written,
)

# After a backtick, a choice is an example and not a message.
CHOICE = re.compile(
    r"(?<!`)\{\s*+(?P<name>[\w.-]++)\s*+,\s*+(?P<kind>plural|selectordinal|select)\s*+,"
    r"(?:\s*+offset:\s*+(?P<offset>\d{1,9}))?"
)
_KEY = re.compile(r"\s*+(?:(?P<key>=-?\d{1,9}(?:\.\d+)?|[\w-]++)\s*+\{|\})")
_ARGUMENT = re.compile(r"\{\s*+(?P<name>[\w.-]*+)(?:[^{}]|\{[^{}]{0,999}+\}){0,999}+\}")
_TEXT = re.compile(r"[^{}#'\r\n]+|''|.", re.DOTALL)
_QUOTED = re.compile(r"'((?:[^']++|'')*+)'?")
_LINE_BREAK = re.compile(r"(?<!\s)[ \t]*+[\r\n]\s*+")
CATEGORIES = ("zero", "one", "two", "few", "many", "other")
_DEEPEST = 10
# Choices multiply, so more than this in one sentence are translated apart from it.
_MOST_MOVED = 2
# How many times its source's length a message may grow to.
_MOST_GROWTH = 100


class _Argument(NamedTuple):
    name: str
    source: str


class _Count(NamedTuple):
    """A `#`, which is its plural's number less the offset."""

    name: str
    offset: int


@dataclass(frozen=True)
class _Choice:
    name: str
    kind: str
    offset: int
    branches: Mapping[str, list["_Node"]]

    @property
    def count(self) -> _Count | None:
        return None if self.kind == "select" else _Count(self.name, self.offset)

    @property
    def question(self) -> object:
        """Two choices that ask the same take the same branch."""
        return self.name, self.kind, self.offset, self.branches.keys()


_Node: TypeAlias = str | _Argument | _Count | _Choice


class _Unusable(Exception):
    """The message is malformed, or too intricate."""


def joined(lines: Iterable[Line], text: str) -> Iterator[Line]:
    """The lines of the text, with each message's lines joined into one."""
    end = tried = 0
    for line in lines:
        if line.start < end:
            continue
        if line.start >= tried and CHOICE.search(line.text):
            reader = _Reader(text, line.start)
            with suppress(_Unusable):
                reader.message()
                line, end = line._replace(text=text[line.start : reader.at]), reader.at
            tried = reader.at
        yield line


def parse(source: str, line: int, language: str | None, escape: Callable[[str], str]) -> Piece:
    """`escape` is for the place that holds the message."""
    try:
        nodes = _Reader(source, 0).message()
        pieces = _Builder(line, language, escape, _MOST_GROWTH * len(source)).pieces(nodes, {})
    except _Unusable:
        return Missed(source, line)
    untouched = assemble(pieces, {})
    return Field(pieces, lambda text: source if text == untouched else text)


def arguments_of(source: str) -> set[str] | None:
    """The names that a message uses. None if it is malformed."""

    def names(nodes: Iterable[_Node]) -> Iterator[str]:
        for node in nodes:
            yield from [] if isinstance(node, str) else [node.name]
            if isinstance(node, _Choice):
                yield from names(chain.from_iterable(node.branches.values()))

    with suppress(_Unusable):
        return set(names(_Reader(re.sub("[\r\n]", " ", source), 0).message()))
    return None


def quoted(text: str, special: str = "{}") -> str:
    """Literal text, where each apostrophe is doubled, as Java's MessageFormat needs."""
    return re.sub(f"[{special}][{special}']*", r"'\g<0>'", text.replace("'", "''"))


def unquoted(source: str) -> str:
    """The text of a doubled apostrophe, or of a stretch in apostrophes."""
    return "'" if source == "''" else _QUOTED.match(source)[1].replace("''", "'")  # type: ignore[index]


@dataclass
class _Reader:
    text: str
    at: int

    def message(self, count: _Count | None = None, depth: int = 0) -> list[_Node]:
        """Reads to the end of the branch or, outside any, of the line."""
        nodes: list[_Node] = []
        quotes = ("'{", "'}", "'#") if count else ("'{", "'}")
        while self.text[self.at : self.at + 1] not in ("}" if depth else "\r\n"):
            if self.text[self.at] == "{":
                nodes.append(self._argument(depth))
            elif self.text.startswith(quotes, self.at):
                nodes.append(unquoted(self._take(_QUOTED)[0]))
            else:
                own = self._take(_TEXT)[0]
                nodes.append(count if count and own == "#" else own.replace("''", "'"))
        return nodes

    def _argument(self, depth: int) -> _Node:
        check_cancelled()
        if not CHOICE.match(self.text, self.at):
            found = self._take(_ARGUMENT)
            return _Argument(found["name"], found[0])
        found, branches = self._take(CHOICE), dict[str, list[_Node]]()
        choice = _Choice(found["name"], found["kind"], int(found["offset"] or 0), branches)
        while depth < _DEEPEST and (key := self._take(_KEY)["key"]):
            branches.setdefault(key, self.message(choice.count, depth + 1))
            self.at += 1
        if "other" not in branches:
            raise _Unusable
        return choice

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str]:
        if not (found := pattern.match(self.text, self.at)):
            raise _Unusable
        self.at = found.end()
        return found


@dataclass
class _Builder:
    line: int
    language: str | None
    escape: Callable[[str], str]
    # How many more characters the message may grow by.
    room: int

    def pieces(
        self, nodes: Sequence[_Node], numbers: Mapping[str, int], count: _Count | None = None
    ) -> list[Piece]:
        """`numbers` are the values of arguments here, and `count` is what a `#` means here."""
        choices = [node for node in nodes if isinstance(node, _Choice)]
        # Within another choice, nothing can spell a count that has an offset.
        is_fixed = any(isinstance(node, _Count) and node.offset for node in nodes)
        is_few = len(choices) <= _DEEPEST and len({each.name for each in choices}) <= _MOST_MOVED
        if choices and is_few and not is_fixed:
            return self._choice(choices[0], nodes, numbers)
        return [self._segment(nodes, numbers, count)]

    def _choice(
        self, choice: _Choice, sentence: Sequence[_Node], numbers: Mapping[str, int]
    ) -> list[Piece]:
        offset = f" offset:{choice.offset}" if choice.offset else ""
        pieces: list[Piece] = [f"{{{choice.name}, {choice.kind},{offset}"]
        for key, source_key, number in _branches(choice, self.language):
            nodes: list[_Node] = []
            for node in sentence:
                is_chosen = isinstance(node, _Choice) and node.question == choice.question
                nodes += node.branches[source_key] if is_chosen else [node]  # type: ignore[union-attr]
            self._spend(len(nodes) + 1)
            names = {choice.name, *_names(choice, source_key)}
            known = numbers if number is None else {**numbers, **dict.fromkeys(names, number)}
            pieces += [f" {key} {{", *self.pieces(nodes, known, choice.count), "}"]
        return [*pieces, "}"]

    def _segment(
        self, nodes: Sequence[_Node], numbers: Mapping[str, int], count: _Count | None
    ) -> Segment:
        message: list[Part] = []
        for is_text, run in groupby(nodes, key=lambda node: isinstance(node, str)):
            if is_text:
                message += tokenized("".join(map(str, run)), _LINE_BREAK, _as_break)
            else:
                message += [self._word(node, numbers, count) for node in run]  # type: ignore[arg-type]
        escape = partial(_escaped, "{}#" if count else "{}")
        parts = parts_of(message, escape)
        self._spend(len(source := written(parts, escape)))
        write = partial(written, escape=lambda text: escape(self.escape(text)))
        return Segment(source, parts, self.line, write)

    def _word(
        self, node: _Argument | _Count | _Choice, numbers: Mapping[str, int], count: _Count | None
    ) -> Markup:
        if isinstance(node, _Choice):
            inner = self._choice(node, [node], numbers)
            return Markup("word", assemble(inner, {}), inner=inner)
        number = numbers.get(node.name)
        if isinstance(node, _Argument):
            return Markup("word", node.source, number=number)
        source = "#" if node == count else f"{{{node.name}, number}}"
        return Markup("word", source, number=number and max(number - node.offset, 0))

    def _spend(self, size: int) -> None:
        check_cancelled()
        self.room -= size
        if self.room < 0:
            raise _Unusable


def _as_break(found: re.Match[str]) -> list[Part]:
    return [Markup("break", found[0], is_hard=True)]


def _escaped(special: str, text: str) -> str:
    """Some libraries show both of two apostrophes, so one within plain text stays single."""
    pieces = re.split(r"((?<=\w)'(?=[\w ]))", text)
    pieces[::2] = [quoted(piece, special) for piece in pieces[::2]]
    return "".join(pieces)


def _branches(choice: _Choice, language: str | None) -> Iterator[tuple[str, str, int | None]]:
    """Each key of the translation, the key of its source, and a value that selects it."""
    if choice.kind == "select":
        yield from ((key, key, None) for key in choice.branches)
        return
    exact = {key: key for key in choice.branches if key.startswith("=")}
    categories = categories_of(language, choice.kind) or {
        key: categories_of("en", choice.kind).get(key, ()) for key in choice.branches.keys() - exact
    }
    # "One file" will not do for 21 or for 0, which some languages put with 1.
    is_only_for_one = choice.kind == "plural" and _names(choice, "other") - _names(choice, "one")
    if is_only_for_one and "one" in choice.branches and categories.get("one") != (1,):
        exact.setdefault(f"={1 + choice.offset}", "one")
    for key, source_key in exact.items():
        yield key, source_key, int(key[1:]) if key[1:].isdecimal() else None
    for key in filter(categories.__contains__, CATEGORIES):
        free = [n for n in categories[key] if f"={n + choice.offset}" not in exact]
        if categories[key] and not free:
            continue
        number = 1 if key == "one" and 1 in free else next(iter(free), SAMPLE_NUMBERS[0])
        english = next(k for k, own in categories_of("en", choice.kind).items() if number in own)
        # Only a source in another language has plural branches beyond "one".
        wanted = [key] * (choice.kind == "plural" and key != "one") + [english, "other"]
        yield key, next(filter(choice.branches.__contains__, wanted)), number + choice.offset


def _names(choice: _Choice, key: str) -> set[str]:
    """The names under which a branch shows the choice's number. Programs may format it apart."""
    names = {node.name for node in choice.branches.get(key, ()) if not isinstance(node, str)}
    return names & {choice.name} or set(filter(NAME_OF_A_COUNT.search, names))


@cache
def categories_of(language: str | None, kind: str) -> dict[str, tuple[int, ...]]:
    """The sample numbers in each of a language's categories. A category for fractions has none."""
    try:
        locale = Locale.parse(language, sep="-")
    except (TypeError, ValueError, UnknownLocaleError):
        return {}
    rule = locale.plural_form if kind == "plural" else locale.ordinal_form
    return {k: tuple(n for n in SAMPLE_NUMBERS if rule(n) == k) for k in rule.tags | {"other"}}
