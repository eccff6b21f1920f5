"""Answer a document's sentences from its record, and ask the model only about the others."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import count
from typing import NamedTuple

from rapidfuzz import process
from rapidfuzz.fuzz import ratio

from specdec.checks import in_order
from specdec.documents.formats import Document
from specdec.documents.repair import Translated
from specdec.documents.rounds import Job, with_fields
from specdec.documents.segments import Markup, Part, is_kind, plain_text
from specdec.documents.translation import Translator
from specdec.projects.record import Sentence

# How a sentence's key shows markup. A link's target or a cue's timing can change at no cost.
_MARKS = {"open": "<>", "close": "</>", "point": "<.>", "break": "<br>", "wrap": " "}
# In percent. A sentence that is less like a new one is not its earlier form.
_ALIKE = 50
# Finding a hint among more sentences than this would cost more than the hint saves.
_MOST_CANDIDATES = 10_000


class Answer(NamedTuple):
    line: int
    source: list[Part]
    output: list[Part]
    # Whether the record lacked the source.
    is_new: bool


class SentenceMemory:
    """One pass over a document. `translate` is for `Translator.job`."""

    def __init__(
        self,
        translator: Translator,
        document: Document,
        recorded: Iterable[Sentence],
        is_outdated: bool = False,
        takes_outdated: bool = False,
    ) -> None:
        """A sentence is outdated if the model, an option or its terms in the glossary changed."""
        self._translator, self._document = translator, document
        self._recorded = {(each.source, each.is_cautious): each for each in recorded}
        self._is_outdated, self._takes_outdated = is_outdated, takes_outdated
        self._used: dict[tuple[str, bool], Sentence | None] = {}
        self.answers: list[Answer] = []
        self.has_met_outdated = False

    @property
    def sentences(self) -> list[Sentence]:
        """For the next record, in the document's order."""
        return list(filter(None, self._used.values()))

    def translate(self, source: list[Part], cautious: bool, line: int) -> Job[Translated]:
        key = key_of(source), cautious
        self._used.setdefault(key)
        terms = [target for _, target in self._translator.glossary.find(plain_text(source))]
        known, done = self._recorded.get(key), None
        if known and (self._takes_outdated or (known.terms == terms and not self._is_outdated)):
            done = _restored(known, source)
        if done is None:
            self.has_met_outdated |= known is not None
            job = self._translator.sentences.translate(source, cautious)
            done = yield from with_fields(job, hint=_hint(known or self._most_alike(key[0])))
            warnings = list(in_order(done.warnings))
            sentence = Sentence(key[0], _stored(done.parts, source), warnings, terms, cautious)
            self._used[key] = sentence
            # This run then writes what every later run will.
            done = _restored(sentence, source) or done
        else:
            self._used[key] = known
        self.answers.append(Answer(line, source, done.parts, known is None))
        return done

    def _most_alike(self, source: str) -> Sentence | None:
        found = process.extractOne(source, self._gone, scorer=ratio, score_cutoff=_ALIKE)
        return self._recorded[found[0], False] if found else None

    @cached_property
    def _gone(self) -> list[str]:
        """The recorded sentences that the document no longer has."""
        if not self._recorded:
            return []
        present = set(map(key_of, self._translator.sentences_in(self._document.pieces)))
        gone = [key for key, cautious in self._recorded if not cautious and key not in present]
        return gone[:_MOST_CANDIDATES]


def key_of(sentence: Iterable[Part]) -> str:
    """A sentence's words and markup, however its lines are wrapped."""

    def spelled(markup: Markup) -> str:
        # A plural's forms have one source, and differ only in the number that the model reads.
        number = "" if markup.number is None else f"={markup.number}"
        return _MARKS.get(markup.kind, markup.source) + number

    return " ".join("".join(p if isinstance(p, str) else spelled(p) for p in sentence).split())


def _markup(parts: Iterable[Part]) -> list[Markup]:
    return [part for part in parts if isinstance(part, Markup) and part.kind != "wrap"]


def _stored(output: Sequence[Part], source: Sequence[Part]) -> list[str | int | list[str]]:
    """A wrap is -1, as the source may be wrapped anew."""
    indices = {markup: index for index, markup in enumerate(_markup(source))}
    stored: list[str | int | list[str]] = []
    for part in output:
        if isinstance(part, Markup):
            stored.append(-1 if part.kind == "wrap" else indices.get(part, [part.source]))
        elif stored and isinstance(stored[-1], str):
            stored[-1] += part
        elif part:
            stored.append(part)
    return stored


def _restored(sentence: Sentence, source: Sequence[Part]) -> Translated | None:
    """None if the recorded translation does not have each piece of this source's markup."""
    markup, wraps = _markup(source), (part for part in source if is_kind(part, "wrap"))
    indices = [part for part in sentence.translation if isinstance(part, int) and part >= 0]
    if sorted(indices) != list(range(len(markup))):
        return None
    parts: list[Part] = []
    for part in sentence.translation:
        if isinstance(part, int):
            parts.append(markup[part] if part >= 0 else next(wraps, " "))
        else:
            parts.append(part if isinstance(part, str) else Markup("term", part[0]))
    return Translated(parts, frozenset(sentence.warnings))


def _hint(sentence: Sentence | None) -> str | None:
    """The model writes a stand-in, such as X1, for a protected term."""
    if sentence is None:
        return None
    numbers = count(1)
    return "".join(
        part if isinstance(part, str) else " " if isinstance(part, int) else f"X{next(numbers)}"
        for part in sentence.translation
    )
