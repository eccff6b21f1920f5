"""Bring one translated file up to date with its source."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from specdec.documents.formats import Context, Document, parse
from specdec.documents.formats.files import DocumentFile
from specdec.documents.formats.source import LINE_END
from specdec.documents.result import DocumentResult, Passage
from specdec.documents.rounds import Job
from specdec.documents.segments import Part, segments_of, words_of, written
from specdec.documents.translation import Translator
from specdec.errors import SpecDecError, option, prefixing_errors, unlogged, would_lose_input
from specdec.io.reading import MAX_DOCUMENT_BYTES, MAX_DOCUMENT_CHARACTERS, is_unicode
from specdec.io.writing import LineWriter
from specdec.projects.journal import digest
from specdec.projects.lines import letters
from specdec.projects.merging import Merged, merged_paragraphs, merged_text, paragraphs_of
from specdec.projects.outputs import Output
from specdec.projects.record import Header, Record
from specdec.projects.result import Correction, FileResult, Status
from specdec.projects.sentences import Answer, SentenceMemory
from specdec.projects.tree import Task


@dataclass(frozen=True)
class Rules:
    """What is the same for all the files of a run."""

    # As in `Header`.
    settings: str
    # What to do with an output that cannot be updated. By default it is refused.
    overwrite: bool
    adopt: bool
    # Raises SpecDecError for a file that even `overwrite` may not replace.
    check_is_replaceable: Callable[[str], None]
    # Called before anything is written.
    lock: Callable[[], object]


class _Found(NamedTuple):
    """The state of an output."""

    # Its bytes, if it exists.
    data: bytes
    record: Record | None
    # The file that a person may have edited. None if there is none to merge.
    edited: DocumentFile | None = None
    # Why there is no record, if there is none.
    reason: str = ""


class Update:
    """Raises SpecDecError if the source is malformed, or if the output is not ours to replace."""

    def __init__(
        self,
        task: Task,
        file: DocumentFile,
        columns: Sequence[str],
        translator: Translator,
        rules: Rules,
    ) -> None:
        self.task, self._file, self._translator, self._rules = task, file, translator, rules
        with prefixing_errors(file.name):
            self.document = translator.parse(file.text, file.format, columns, file.encoding)
        self._context = Context(translator.target_lang, columns, file.encoding, is_output=True)
        self._container = self.document.format.container
        self._output = Output(task.output)
        # Where the record and the corrections come from.
        self._origin = self._output
        if task.is_in_place and not self.document.format.is_bilingual:
            raise would_lose_input(task.output)
        self.record = None if task.is_in_place else self._find().record

    @property
    def has_output(self) -> bool:
        return self._output.path.exists()

    def go_on_from(self, origin: Output) -> None:
        """The source was renamed, and `origin` is the output of its old name."""
        self._origin = origin
        self.record = self._find().record

    def check(self) -> None:
        if not (self.record or self.task.is_in_place):
            self._check_is_ours(self._find())

    def job(self) -> Job[None]:
        record = self.record
        recorded = record.sentences if record else []
        is_outdated = bool(record and record.header.settings != self._rules.settings)
        self._memory = SentenceMemory(self._translator, self.document, recorded, is_outdated)
        self._result = yield from self._translator.job(self.document, self._memory.translate)
        # Only a changed source outranks a correction. So another model's or glossary's changes are
        # merged in a second step, after the changes that the source alone makes.
        self._steps = [self._result]
        if self._memory.has_met_outdated:
            recorded = [*self._memory.sentences, *recorded]
            memory = SentenceMemory(self._translator, self.document, recorded, takes_outdated=True)
            by_source_alone = yield from self._translator.job(self.document, memory.translate)
            self._steps.insert(0, by_source_alone)

    def finish(self) -> FileResult:
        """Merge and write. The output is read only now, as a person may have been editing it."""
        data = self._file.encoded(self._result.text)
        if self.task.is_in_place:
            return self._told(self._fill_in_place(data), self._result.flagged)
        output, found, new = self._output, self._find(), self._read_back(data, self._result)
        self._check_is_ours(found)
        record = Record(self._header(found.record), self._memory.sentences, self._base_of(new))
        kept, replaced = self._text_of(new), list[Correction]()
        if found.edited and (not found.record or _has_same_text(found.record, record)):
            data, kept = found.edited.data, self._text_of(found.edited.text)
        elif found.edited and found.record:
            data, kept, replaced = self._merged(found.record, found.edited, new, data)
        elif found.data.strip() and output.record_path.exists():  # it may hold corrections
            replaced = [self._copy_of(found.data)]

        earlier = output.replaced()
        moved = self._origin.replaced() if self._origin is not output else []
        status = self._save(data, record, found, [*moved, *replaced])
        flagged = self._flagged(self._text_of(new), kept, was_recorded=bool(found.record))
        return replace(
            self._told(status, flagged),
            replaced=tuple(replaced),
            replaced_earlier=tuple(each for each in [*earlier, *moved] if each not in replaced),
        )

    def _save(
        self, data: bytes, record: Record, found: _Found, replaced: list[Correction]
    ) -> Status:
        status: Status = "updated" if self.has_output else "created"
        output = self._output
        is_same = self.has_output and data == found.data
        is_recorded = record == found.record and self._origin is output and not output.is_unsettled
        if is_same and is_recorded:
            return "unchanged"
        self._rules.lock()
        output.add_replaced(replaced)
        if is_same:
            output.write_record(record)
        else:
            # A person's file that only follows a renamed source is still the person's.
            if self._container and not (found.edited and data == found.edited.data):
                record = replace(record, header=replace(record.header, output_digest=digest(data)))
            output.write(data, record, lambda: self._read(output) == found.data)
        if not self._origin.path.exists():
            self._origin.forget()
        return "unchanged" if is_same else status

    def _fill_in_place(self, data: bytes) -> Status:
        if data == self._file.data:
            return "unchanged"
        if self._read(self._output) != self._file.data:
            raise SpecDecError(f"{self._file.name} was changed during the run: run it again")
        with LineWriter(self.task.output) as writer:
            writer.write_bytes(data)
        return "updated"

    def _find(self) -> _Found:
        data = own = self._read(self._output)
        if not self.has_output:
            data = self._read(self._origin)
        try:
            file = self._opened(data) if data.strip() else None
        except SpecDecError as error:
            self._check_may_overwrite(f"{error.message}. Mend the file")
            return _Found(own, None)
        try:
            record = self._origin.record(lambda: self._base_of(file.text) if file else ())
            had, wanted = record and record.header.target_lang, self._translator.target_lang
            if had and wanted and had != wanted:
                raise SpecDecError(f"it was a translation into {had}")
            reason = "specdec has no record of writing it"
        except SpecDecError as error:
            record, reason = None, error.message
        return _Found(own, record, file if record or self._rules.adopt else None, reason)

    def _check_is_ours(self, found: _Found) -> None:
        if found.data.strip() and not (found.record or found.edited):
            advice = f"Give {option('adopt')} to keep it as the translation of today's source"
            self._check_may_overwrite(f"{found.reason}. {advice}")

    def _check_may_overwrite(self, problem: str) -> None:
        if not self._rules.overwrite:
            advice = f"or use {option('overwrite')} to replace it"
            raise SpecDecError(f"cannot update {self.task.output}: {problem}, {advice}")
        self._rules.check_is_replaceable(self.task.output)

    def _merged(
        self, record: Record, edited: DocumentFile, new: str, data: bytes
    ) -> tuple[bytes, str, list[Correction]]:
        """The file's next bytes, their text, and the corrections that have no place there."""
        base, text, replaced = record.base, self._text_of(edited.text), list[Correction]()
        if self._container:
            has_own_layout = digest(edited.data) != record.header.output_digest
        elif self._base_of(text) == base and _with_line_ends_of(text, new) == new:
            return data, self._text_of(new), []
        with unlogged():  # a change of encoding has had its warning
            steps = [self._read_back(self._file.encoded(s.text), s) for s in self._steps[:-1]]
        is_rebuilt = False
        try:
            for index, step in enumerate(map(self._text_of, [*steps, new])):
                merged = self._merge(base, text, step, keeps_edits=index > 0)
                base, text = self._base_of(step), merged.text
                is_rebuilt |= merged.is_rebuilt
                replaced += merged.replaced
        except SpecDecError as error:
            self._check_may_overwrite(f"{error.message}. Mend the file")
            return data, self._text_of(new), [self._copy_of(edited.data)]
        if self._container:
            data, is_rebuilt = self._file.encoded(text), has_own_layout
        else:
            data = edited.encoded("\ufeff" * edited.text.startswith("\ufeff") + text)
            replaced = [replace(each, line=_line_of(each.output, text)) for each in replaced]
        return data, text, replaced + ([self._copy_of(edited.data)] if is_rebuilt else [])

    def _merge(self, base: list[str], edited: str, new: str, keeps_edits: bool) -> Merged:
        if self._container:
            return merged_paragraphs(base, self._parsed(edited), self._parsed(new), keeps_edits)
        texts = _with_line_ends_of(edited, "\n".join(base)), edited, _with_line_ends_of(edited, new)
        return merged_text(*texts, self._parsed, keeps_edits)

    def _flagged(self, new: str, kept: str, was_recorded: bool) -> tuple[Passage, ...]:
        """A sentence that a person rewrote needs no look, unless its source has just changed."""
        answers = [each for each in self._memory.answers if each.is_new and was_recorded]
        flagged, gone = self._result.flagged, ""
        if new != kept and (answers or flagged):
            with suppress(SpecDecError):  # a file that needs no update may be in any state
                theirs, ours = (_readings(self._parsed(text)) for text in (new, kept))
                gone, added = "\n".join(theirs - ours), "\n".join(ours - theirs)
        if not gone:
            return flagged

        def is_rewritten(answer: Answer) -> bool:
            reading = _reading(answer.output)
            return bool(reading) and reading in gone and reading not in added

        doubted = {each.output for each in flagged}
        suspects = (each for each in self._memory.answers if written(each.output) in doubted)
        settled = {written(each.output) for each in suspects if is_rewritten(each)}
        changed = (
            Passage(
                line=line,
                source=written(source),
                output=written(output),
                warnings=("source_changed",),
            )
            for line, source, output, _ in filter(is_rewritten, answers)
        )
        left = (each for each in flagged if each.output not in settled)
        return tuple(sorted([*left, *changed], key=lambda each: each.line))

    def _header(self, earlier: Record | None) -> Header:
        source = self.task.source
        if source != "-":
            source = os.path.relpath(os.path.realpath(source), self._output.path.parent)
        header = Header(
            source.replace(os.sep, "/"), self._translator.target_lang, self._rules.settings
        )
        if not self._container:
            return header
        written_last = earlier.header.output_digest if earlier else None
        return replace(header, source_digest=digest(self._file.data), output_digest=written_last)

    def _base_of(self, text: str) -> list[str]:
        if self._container:
            return paragraphs_of(self._parsed(text))
        return LINE_END.split(self._text_of(text))

    def _read_back(self, data: bytes, result: DocumentResult) -> str:
        """The text that the next run will read. Encoding may respell it, as HTML's does."""
        if self._container or len(result.text) > MAX_DOCUMENT_CHARACTERS:
            return result.text
        return self._opened(data).text

    def _opened(self, data: bytes) -> DocumentFile:
        """An output is in Unicode, or else in its source's encoding."""
        is_evident = self._container or self._file.encoding == "utf-8" or is_unicode(data)
        encoding = None if is_evident else self._file.encoding
        return DocumentFile.of(self.task.output, data, self._file.format, encoding)

    def _read(self, output: Output) -> bytes:
        return output.read(self._container.most_bytes if self._container else MAX_DOCUMENT_BYTES)

    def _parsed(self, text: str) -> Document:
        return parse(text, self._file.format, self._context)

    @staticmethod
    def _text_of(text: str) -> str:
        return text.removeprefix("\ufeff")

    def _copy_of(self, data: bytes) -> Correction:
        return Correction(correction="", before="", output="", copy=self._output.keep_copy(data))

    def _told(self, status: Status, flagged: tuple[Passage, ...]) -> FileResult:
        return replace(self.task.result(status), flagged=flagged)


def _has_same_text(old: Record, new: Record) -> bool:
    return (old.base, old.header.source_digest) == (new.base, new.header.source_digest)


def _with_line_ends_of(model: str, text: str) -> str:
    """A text that mixes line ends, as a table with lines in its cells may, is left as it is."""
    wanted, own = (set(LINE_END.findall(each)) for each in (model, text))
    return LINE_END.sub(wanted.pop(), text) if len(wanted) == len(own) == 1 else text


def _line_of(passage: str, text: str) -> int | None:
    at = text.find(passage) if passage else -1
    return len(LINE_END.findall(text, 0, at)) + 1 if at >= 0 else None


def _reading(parts: Iterable[Part]) -> str:
    return letters("".join(words_of(parts)))


def _readings(document: Document) -> Counter[str]:
    return Counter(_reading(segment.parts) for segment in segments_of(document.pieces))
