"""A run over a file or a folder, into one language or several."""

import os
import stat
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from collections.abc import Generator as Closable
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import count, groupby
from pathlib import Path, PurePath
from typing import Protocol

from specdec.documents.formats import NoFormat, format_named
from specdec.documents.formats.files import DocumentFile
from specdec.documents.formats.names import format_of
from specdec.documents.glossary import Glossary
from specdec.documents.result import Decode, Decoded
from specdec.documents.rounds import Job
from specdec.documents.translation import Translator
from specdec.drafters.choice import DrafterChoice
from specdec.errors import SpecDecError, failing_as, option, would_lose_input
from specdec.io.privacy import allowed_mode, made_from
from specdec.io.reading import Input, LineReader
from specdec.io.records import sampled_digest
from specdec.io.writing import is_regular_output
from specdec.job import Job as DecodingJob
from specdec.job import Progress
from specdec.loaders.opening import AnyCheckpoint
from specdec.model_files import check_outputs
from specdec.options import Name, Options
from specdec.preprocess import Preprocessor
from specdec.projects.journal import Journal, digest
from specdec.projects.outputs import FOLDER, Output
from specdec.projects.result import FileResult
from specdec.projects.sentences import key_of
from specdec.projects.tree import LANG, Route, Task, files_in, for_language, is_same_file, routes_of
from specdec.projects.update import Rules, Update
from specdec.resuming.description import describe_decoding
from specdec.resuming.parts import Shard

# Files are read until they have this many characters, or are this many, and then share batches.
# That is enough to fill the batches, and it bounds the memory.
_GROUP_CHARACTERS, _GROUP_FILES = 300_000, 512
# A new source is a renamed one if they have over this share of their sentences in common.
_SHARED_IF_RENAMED = 0.5


class Model(Protocol):
    """What a run uses of a `Generator`."""

    checkpoint: AnyCheckpoint
    drafter: DrafterChoice

    def translator(self, options: Options, glossary: Glossary) -> Translator: ...

    def decoder(self, progress: Progress | None) -> Callable[..., DecodingJob]: ...


@dataclass(frozen=True, kw_only=True)
class FileOptions:
    """The keywords of `Generator.translate_files` that are not about decoding."""

    format: str | None = None
    columns: Sequence[str] = ()
    glossary: Name | Mapping[str, str] | None = None
    encoding: str | None = None
    overwrite: bool = False
    adopt: bool = False
    # Files that the caller is going to write, which are no sources.
    reports: Sequence[str] = ()


class Project:
    """Raises SpecDecError for a mistake that concerns all the files. No weights load before `run`.

    `options` have no target language, and have a seed only if the user gave one.
    """

    def __init__(
        self,
        generator: Model,
        source: str,
        output: str,
        languages: Sequence[str | None],
        options: Options,
        files: FileOptions,
        shard: Shard | None = None,
    ) -> None:
        if files.overwrite and files.adopt:
            raise SpecDecError(f"{option('overwrite')} and {option('adopt')} cannot go together")
        if files.format is not None:
            format_named(files.format)
        self._generator, self._files, self._shard = generator, files, shard or Shard(0, 1, 0)
        self._routes, self.options = routes_of(source, output, languages), options.seeded()
        self._glossaries = self._glossary_files(languages)
        self._translators = {each: self._translator(each, len(languages)) for each in languages}
        first = self._routes[0]
        if not first.is_folder and LANG not in output and not is_regular_output(output):
            raise SpecDecError(f"cannot write {output}: it is not a regular file")
        if files.columns and first.is_folder and not self._has_a_table():
            raise SpecDecError(
                f"{option('column')} is for CSV and TSV files, and {source} has none"
            )
        self.is_one_file = len(self._routes) == 1 and not first.is_folder
        described = describe_decoding(
            generator.checkpoint, options, generator.drafter.name, sampled_digest
        )
        place = (
            Path(first.output, FOLDER, ".run")
            if first.is_folder
            else Output(first.output).beside(".run")
        )
        self._journal = Journal(place, first.output, self._shard, digest(described))
        self._rules = Rules(
            digest(described), files.overwrite, files.adopt, self._check_is_replaceable, self._lock
        )
        self._orphans = cache(self._orphans_with_sentences)
        self._has_unsaved_work = False
        # For a progress bar: how many of `count_tasks` have been read.
        self.tasks_read = 0

    def count_tasks(self) -> int:
        return sum(isinstance(each, Task) for each in self._tasks())

    def run(
        self, progress: Progress | None = None, before_decoding: Callable[[], object] = lambda: None
    ) -> Closable[FileResult, None, None]:
        """A result for each file, once it is written. If there is one file, its error is raised."""
        decode = partial(self._decode, partial(self._submit, progress, cache(before_decoding)))
        with self._journal:
            group, size = list[Update](), 0
            for each in self._updates():
                if isinstance(each, FileResult):
                    yield each
                    continue
                group.append(each)
                size += len(each.document.text)
                if size >= _GROUP_CHARACTERS or len(group) >= _GROUP_FILES:
                    yield from self._finished(group, decode)
                    group, size = [], 0
            yield from self._finished(group, decode)
            if not self._has_unsaved_work:
                self._journal.clear(is_last=True)
        if self._shard.world_size == 1:  # otherwise another process may have had the files
            for translator in self._translators.values():
                translator.warn_of_unused_glossary()
        if self._shard.rank == 0:
            yield from self._orphaned()

    def _has_a_table(self) -> bool:
        for found in files_in(self._routes[0].source, set()):
            with suppress(NoFormat):
                if isinstance(found, str) and format_of(found) == "csv":
                    return True
        return False

    def _updates(self) -> Iterator[Update | FileResult]:
        read: tuple[str, DocumentFile | SpecDecError] | None = None
        for task in self._tasks():
            if isinstance(task, FileResult):
                yield task
                continue
            self.tasks_read += 1
            # A source is read once for all languages, as it may be a pipe.
            if is_first := not (read and read[0] == task.source):
                try:
                    read = task.source, self._read(task)
                except SpecDecError as error:
                    read = task.source, error
            assert read
            if not isinstance(file := read[1], SpecDecError):
                try:
                    yield self._update(task, file)
                except SpecDecError as error:
                    yield self._failed(task, error)
            elif not (isinstance(file, NoFormat) and task.route.is_folder):
                yield self._failed(task, file)
            elif is_first:
                yield task.result("skipped", file)

    def _tasks(self) -> Iterator[Task | FileResult]:
        """This process's share. A folder is shared out by file, and a single file by language."""
        shard, turns = self._shard, count()
        others = [route.output for route in self._routes if not route.is_in_place]
        others += [*self._glossaries.values(), *self._files.reports]
        left_out = set(map(os.path.realpath, others))
        for source, own in groupby(self._routes, key=lambda route: route.source):
            routes = list(own)
            if not routes[0].is_folder:
                if source == "-" and shard.world_size > 1:
                    raise SpecDecError("under torchrun, the processes cannot share standard input")
                tasks = (route.task_for("") for route in routes)
                yield from (task for task in tasks if next(turns) % shard.world_size == shard.rank)
                continue
            for found in files_in(source, left_out):
                if next(turns) % shard.world_size == shard.rank:
                    if isinstance(found, str):
                        yield from (route.task_for(found) for route in routes)
                    else:
                        yield found

    def _read(self, task: Task) -> DocumentFile:
        format, encoding, language = (
            self._files.format,
            self._files.encoding,
            self.options.source_lang,
        )
        if task.route.is_folder:
            self._check_is_wanted(task)
            # In a folder, `format` selects files, and `encoding` is for those that need one.
            is_binary = format_named(format_of(task.source, language)).container
            format, encoding = None, None if is_binary else encoding
        with LineReader(task.source, encoding) as reader:
            return DocumentFile.read(reader, format, language)

    def _check_is_wanted(self, task: Task) -> None:
        """Raises NoFormat for a file of a folder that is to be left alone."""
        format, wanted = format_of(task.source, self.options.source_lang), self._files.format
        name = PurePath(task.source.removesuffix(".gz"))
        if wanted not in (None, format):
            reason = f"it is {format}, and {option('format')} is {wanted}"
        elif not name.suffix and not wanted:  # such as Makefile
            reason = f"a file with no extension needs {option('format')} text"
        elif format == "csv" and not self._files.columns:
            reason = f"a table needs {option('column')}"
        elif task.is_in_place and (name.suffix == ".pot" or not format_named(format).is_bilingual):
            reason = "it cannot be filled in place"
        else:
            return
        raise NoFormat(f"{task.source}: {reason}")

    def _update(self, task: Task, file: DocumentFile) -> Update:
        task.check()
        if os.path.realpath(task.output) in map(os.path.realpath, self._files.reports):
            raise SpecDecError(
                f"{option('output')} and {option('report')} cannot go to the same place"
            )
        columns = self._files.columns if file.format == "csv" or not task.route.is_folder else ()
        translator = self._translators[task.route.language]
        update = Update(task, file, columns, translator, self._rules)
        if task.route.is_folder and not (update.record or task.is_in_place):
            self._follow_rename(update, translator)
        update.check()
        return update

    def _follow_rename(self, update: Update, translator: Translator) -> None:
        """If the output was renamed too, only a record that has lost its file can be its record."""
        orphans = self._orphans(update.task.route)
        if not orphans:
            return
        own = set(map(hash, map(key_of, translator.sentences_in(update.document.pieces))))
        shares = (
            (len(own & sentences) / max(len(own), len(sentences), 1), index)
            for index, (output, sentences) in enumerate(orphans)
            if not (update.has_output and output.path.exists())
        )
        share, index = max(shares, default=(0, 0))
        if share > _SHARED_IF_RENAMED:
            update.go_on_from(orphans[index][0])

    def _orphans_with_sentences(self, route: Route) -> list[tuple[Output, set[int]]]:
        found = route.orphans(self._translators[route.language].target_lang)
        return [(output, {hash(each.source) for each in own.sentences}) for output, own in found]

    def _orphaned(self) -> Iterator[FileResult]:
        for route in self._routes:
            if route.is_folder and not route.is_in_place:
                for output, record in route.orphans(self._translators[route.language].target_lang):
                    source = os.path.join(os.path.dirname(output.name), record.header.source)
                    if output.path.exists():
                        yield Task(route, os.path.normpath(source), output.name).result("orphaned")

    def _finished(self, group: list[Update], decode: Decode) -> Iterator[FileResult]:
        jobs = [
            (self._translators[each.task.route.language], _error_of(each.job())) for each in group
        ]
        for update, error in zip(group, Translator.run_jobs(jobs, decode), strict=True):
            try:
                if error:
                    raise SpecDecError(f"{update.task.source}: {error.message}")
                with self._writing(update.task):
                    result = update.finish()
            except SpecDecError as error:
                self._has_unsaved_work = True
                result = self._failed(update.task, error)
            yield result
        if not self._has_unsaved_work:
            self._journal.clear()

    def _failed(self, task: Task, error: SpecDecError) -> FileResult:
        if self.is_one_file:
            raise error
        return task.result("failed", SpecDecError(error.message))  # a traceback would hold the file

    def _writing(self, task: Task) -> AbstractContextManager[None]:
        """Make the output's folders. Each is as private as its source, and so is the output."""
        inside = PurePath(task.source).relative_to(task.route.source).parents
        folders = [Path(task.route.source, each) for each in reversed(inside)]
        with made_from(_statuses(folders)):
            _make_folder(Path(task.output).parent)
        glossary = self._glossaries.get(task.route.language)
        return made_from(_statuses([*folders, task.source, *filter(None, [glossary])]))

    def _lock(self) -> None:
        first = self._routes[0]
        if not self._journal.is_claimed:
            with made_from(_statuses([first.source] * first.is_folder)):
                _make_folder(Path(first.output) if first.is_folder else Path(first.output).parent)
            self._journal.claim()

    def _decode(
        self, submit: Callable[..., DecodingJob], preprocessor: Preprocessor, inputs: list[Input]
    ) -> Iterable[Decoded]:
        if not inputs:  # a run with nothing new loads no weights, and writes nothing
            return ()
        self._lock()
        return self._journal.decode(submit, preprocessor, inputs)

    def _submit(
        self,
        progress: Progress | None,
        before_decoding: Callable[[], object],
        preprocessor: Preprocessor,
        inputs: list[Input],
    ) -> DecodingJob:
        before_decoding()
        try:
            self._generator.drafter.check_hint(preprocessor.options)
        except SpecDecError:  # nobody asked for hints
            inputs = [replace(given, hint=None) for given in inputs]
        return self._generator.decoder(progress)(preprocessor, inputs)

    def _check_is_replaceable(self, output: str) -> None:
        check_outputs([output], self._generator.checkpoint, [self._generator.drafter.name])
        if any(is_same_file(output, glossary) for glossary in self._glossaries.values()):
            raise would_lose_input(output)

    def _glossary_files(self, languages: Sequence[str | None]) -> dict[str | None, str]:
        if not isinstance(given := self._files.glossary, str | os.PathLike):
            return {}
        return {each: for_language(os.fspath(given), each) for each in languages}

    def _translator(self, language: str | None, languages: int) -> Translator:
        given = self._files.glossary
        glossary = Glossary.of(self._glossaries.get(language, given), self._files.encoding)
        is_shared = languages > 1 and len(set(self._glossaries.values())) < languages
        if is_shared and (given == "-" or not glossary.keeps_every_term):
            raise SpecDecError(
                f"{option('glossary')} is in one language: name a file for each, as in {LANG}.tsv"
            )
        return self._generator.translator(replace(self.options, target_lang=language), glossary)


def _error_of(job: Job[None]) -> Job[SpecDecError | None]:
    try:
        yield from job
    except SpecDecError as error:
        return error
    return None


def _make_folder(path: Path) -> None:
    with failing_as(f"cannot write to {path}", OSError):
        for folder in reversed([each for each in (path, *path.parents) if not each.is_dir()]):
            folder.mkdir(allowed_mode(folder), exist_ok=True)


def _statuses(paths: Sequence[str | Path]) -> list[os.stat_result]:
    """Of the files and folders among the paths. A pipe's mode says nothing of its text."""
    found = []
    for path in paths:
        with suppress(OSError):
            found.append(os.stat(path))
    return [each for each in found if stat.S_ISREG(each.st_mode) or stat.S_ISDIR(each.st_mode)]
