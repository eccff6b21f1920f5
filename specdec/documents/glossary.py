"""Terms with a fixed translation."""

import csv
import os
import unicodedata
from collections.abc import Iterator, Mapping

from specdec.documents.segments import OBJECT
from specdec.documents.sentences import TOKEN, Range
from specdec.errors import SpecDecError, failing_as
from specdec.io.reading import LineReader
from specdec.options import Name, check_text


class Glossary:
    def __init__(self, terms: Mapping[str, str]) -> None:
        self._targets: dict[tuple[str, ...], str] = {}
        for source, target in terms.items():
            for side in (source, target):
                check_text("a term of the glossary", side)
                if not side.strip() or OBJECT in side:
                    raise SpecDecError(f"the glossary has a blank term: {source!r}, {target!r}")
            self._targets[_key(source)] = " ".join(target.split())
        self._lengths = sorted(set(map(len, self._targets)), reverse=True)
        self._has_matched = False

    @classmethod
    def of(cls, given: Name | Mapping[str, str] | None, encoding: str | None = None) -> "Glossary":
        """`encoding` is the document's. A glossary that is saved in Unicode is read as that."""
        if isinstance(given, str | os.PathLike):
            return cls(_read(os.fspath(given), encoding))
        if not isinstance(given, Mapping | None):
            raise SpecDecError(f"glossary must be a path or a dict, not {type(given).__name__}")
        return cls(given or {})

    def overridden_by(self, other: "Glossary") -> "Glossary":
        both = Glossary({})
        both._targets = self._targets | other._targets
        both._lengths = sorted({*self._lengths, *other._lengths}, reverse=True)
        return both

    @property
    def is_unused(self) -> bool:
        return bool(self._targets) and not self._has_matched

    @property
    def keeps_every_term(self) -> bool:
        """Whether it only lists names that stay as they are, and so suits any language."""
        return all(_key(target) == source for source, target in self._targets.items())

    def find(self, text: str) -> Iterator[tuple[Range, str]]:
        """Whole words only, the longest term first.

        A term in lower case also matches with a capital, but "us" does not match the acronym "US".
        """
        tokens = list(TOKEN.finditer(text)) if self._targets else []
        words, index = [_spelling(token[0]) for token in tokens], 0
        is_in_capitals = text.isupper() and len(words) > 1
        lowered = [w.lower() if w.istitle() or is_in_capitals else w for w in words]
        while index < len(tokens):
            for length in self._lengths:
                own = tuple(words[index : index + length])
                target = self._targets.get(own)
                plain = tuple(lowered[index : index + length])
                if not target and (target := self._targets.get(plain)):
                    target = target[0].upper() + target[1:] if index == 0 else target
                if target:
                    self._has_matched = True
                    yield (tokens[index].start(), tokens[index + len(own) - 1].end()), target
                    index += len(own) - 1
                    break
            index += 1


def _spelling(token: str) -> str:
    return unicodedata.normalize("NFC", token).replace("\u2019", "'")


def _key(term: str) -> tuple[str, ...]:
    return tuple(map(_spelling, TOKEN.findall(term)))


def _read(path: str, encoding: str | None) -> dict[str, str]:
    reader = LineReader(path, encoding, prefers_unicode=True)
    with reader, failing_as(f"cannot read {path}", csv.Error):
        rows = {
            number: [cell.strip() for cell in next(csv.reader([line], delimiter="\t"))]
            for number, line in reader
        }
    # Without a column of remarks, several tabs in a row only line the terms up.
    has_remarks = any(sum(map(bool, row)) > 2 for row in rows.values())
    terms: dict[str, str] = {}
    for number, row in rows.items():
        if not any(row):
            continue
        cells = row if has_remarks else [cell for cell in row if cell]
        term, translation = [*cells, ""][:2]
        if not (term and translation):
            raise SpecDecError(f"line {number} of {path} is not a term, a tab and its translation")
        if terms.setdefault(term, translation) != translation:
            raise SpecDecError(f"line {number} of {path} gives {term!r} a second translation")
    return terms
