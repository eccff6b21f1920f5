"""The record of a translated file: its sentences, and the text that the model's work amounted to.

A record is JSON Lines, so that git merges it as it merges the translation. It has a header, then an
object for each sentence, and then a string for each line of the translation, before any correction.
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

from specdec.checks import WARNINGS
from specdec.errors import SpecDecError, check_format

FORMAT_VERSION = 1
# git's marks at the start and the end of a conflict, and between its sides.
_CONFLICT_STARTS, _CONFLICT_ENDS, _CONFLICT_GOES_ON = (
    b"<<<<<<<",
    b">>>>>>>",
    (b"=======", b"|||||||"),
)


@dataclass(frozen=True)
class Header:
    # Relative to the translation's folder.
    source: str
    target_lang: str | None
    # A digest of the model and of the options that change its words.
    settings: str
    # For a file that is no text: digests of the source, and of the file that was last written.
    source_digest: str | None = None
    output_digest: str | None = None


@dataclass(frozen=True)
class Sentence:
    source: str
    # Text, the index of a piece of the source's markup, or a protected term in a list.
    translation: list[str | int | list[str]]
    warnings: list[str] = field(default_factory=list)
    # The translations that the glossary gave for the sentence's terms.
    terms: list[str] = field(default_factory=list)
    is_cautious: bool = False

    def __post_init__(self) -> None:
        terms = [part for part in self.translation if not isinstance(part, str | int)]
        texts = [self.source, *(term for [term] in terms)]
        if not all(isinstance(text, str) for text in texts) or set(self.warnings) - WARNINGS.keys():
            raise ValueError("not a sentence")


@dataclass(frozen=True)
class Record:
    header: Header
    sentences: list[Sentence]
    # The translation's lines or, for a file that is no text, its paragraphs.
    base: list[str]

    @classmethod
    def of(cls, name: str, data: bytes, output_lines: Callable[[], Iterable[str]]) -> "Record":
        headers, sentences, lines = [], [], []
        try:
            for row, is_in_conflict in _rows(data):
                if isinstance(row, str):
                    lines.append((row, is_in_conflict))
                elif "format_version" in row:
                    check_format(name, "record", row.pop("format_version"), FORMAT_VERSION)
                    headers.append(Header(**{"target_lang": None} | row))
                else:
                    sentences.append(Sentence(**row))
            if not isinstance(headers[0].source, str):
                raise ValueError("not a header")
            return cls(headers[0], sentences, _settled(lines, output_lines))
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
            raise SpecDecError(f"its record, {name}, is damaged") from None

    def encoded(self) -> bytes:
        header = {"format_version": FORMAT_VERSION} | _given(asdict(self.header))
        sentences = (_given(vars(sentence)) for sentence in self.sentences)
        # git takes changes to neighbouring lines for a conflict, so blank lines part the sentences.
        return b"\n".join(
            [*map(json_line, [header, *sentences]), b"".join(map(json_line, self.base))]
        )


def json_line(row: object) -> bytes:
    # A file's name may hold bytes that are not UTF-8, and JSON reads their escapes back.
    return json.dumps(row, ensure_ascii=False).encode(errors="backslashreplace") + b"\n"


def _rows(data: bytes) -> Iterator[tuple[Any, bool]]:
    """Each row, and whether it is within a conflict of git's."""
    is_in_conflict = False
    for line in data.splitlines():
        if line.startswith((_CONFLICT_STARTS, _CONFLICT_ENDS)):
            is_in_conflict = line.startswith(_CONFLICT_STARTS)
        elif line.strip() and not line.startswith(_CONFLICT_GOES_ON):
            yield json.loads(line), is_in_conflict


def _settled(lines: list[tuple[str, bool]], output_lines: Callable[[], Iterable[str]]) -> list[str]:
    """Within a conflict of git's, the lines that count are those that the output has too."""
    certain = [line for line, is_in_conflict in lines if not is_in_conflict]
    if len(certain) == len(lines):
        return certain
    spare, base = Counter(output_lines()) - Counter(certain), []
    for line, is_in_conflict in lines:
        if not is_in_conflict or spare[line] > 0:
            base.append(line)
            spare[line] -= is_in_conflict
    return base


def _given(fields: dict[str, Any]) -> dict[str, Any]:
    required = ("source", "translation")
    return {name: value for name, value in fields.items() if value or name in required}
