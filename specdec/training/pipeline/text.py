"""The text to train on: lines, a document, or a folder of documents."""

import hashlib
import logging
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path, PurePath
from typing import TYPE_CHECKING, TypeVar

from specdec.api import Generator
from specdec.documents.formats import PROSE
from specdec.documents.formats.files import DocumentFile
from specdec.documents.formats.names import format_of
from specdec.documents.result import Prompts
from specdec.drafters.attached.checkpoint import WEIGHTS, WORK
from specdec.drafters.task import Task
from specdec.errors import SpecDecError, failing_as, prefixing_errors
from specdec.io.reading import MAX_DOCUMENT_CHARACTERS, LineReader, bare_line
from specdec.io.writing import on_one_line
from specdec.loaders.opening import AnyCheckpoint
from specdec.loaders.readable import is_blank
from specdec.options import Options, flag
from specdec.training.distillation.corpora import Lines
from specdec.training.pipeline.workspace import RECORD

if TYPE_CHECKING:
    from specdec.documents.summary import Summarizer
    from specdec.documents.translation import Translator

logger = logging.getLogger(__name__)

T = TypeVar("T")

# A corpus may have any extension, such as .source. But these would be read with their syntax.
_NOT_LINES = ".adoc .doc .epub .jsonl .odt .parquet .pdf .rst .rtf .tex .tmx .xls .yaml .yml"
_MOST_NAMED, _LINES_COMPARED = 3, 256
# Prose shrinks by less than this.
_GZIP_RATIO = 5


class Text(ABC):
    """Passages for the verifier to decode. Each is a line, a sentence or a part of a document."""

    name: str
    # To check that a resumed run has the same text.
    digest: str
    count: int

    @abstractmethod
    def _lines(self, count: int) -> Iterable[str]: ...

    def evenly(self, count: int) -> list[str]:
        """About `count` passages, spread evenly over the text, and none of them twice."""
        if not (lines := list(dict.fromkeys(self._lines(count)))):
            raise SpecDecError(f"{self.name} has no text in the model's source language")
        return lines

    def _spread(self, items: Iterable[T], count: int) -> Iterator[T]:
        for index, item in enumerate(items):
            if (index + 1) * count // self.count > index * count // self.count:
                yield item


class LinesText(Text):
    """The lines of a file that are not blank. Lines are read on demand, and not kept."""

    def __init__(self, reader: LineReader, checkpoint: AnyCheckpoint) -> None:
        self._reader, self._checkpoint = reader, checkpoint
        self.name, self.digest = reader.name, Lines.of(reader).digest
        self.count = sum(1 for _ in self._all())
        if not self.count:
            raise SpecDecError(f"{reader.name} has only blank lines")

    def _lines(self, count: int) -> Iterator[str]:
        return self._spread(self._all(), count)

    def _all(self) -> Iterator[str]:
        return (line for _, line in self._reader if not is_blank(self._checkpoint, line))


class DocumentsText(Text):
    def __init__(self, name: str, documents: Iterable[tuple[str, list[Prompts]]]) -> None:
        """`documents` holds each one's text and its passages."""
        digest, self._passages = hashlib.sha256(), list[Prompts]()
        for text, passages in documents:
            # As for lines, since earlier releases read every file as lines.
            for line in text.removesuffix("\n").split("\n"):
                digest.update(bare_line(line).encode() + b"\n")
            self._passages += passages
        self.name, self.digest, self.count = name, digest.hexdigest(), len(self._passages)
        if not self.count:
            raise SpecDecError(f"{name} has no text to train on")

    def _lines(self, count: int) -> Iterator[str]:
        return (
            on_one_line(text) for each in self._spread(self._passages, count) for text in each()
        )


@dataclass
class TextReader:
    """Opens a path as `translate` or `summarize` would, or else as lines."""

    checkpoint: AnyCheckpoint
    options: Options
    # It closes the files.
    files: ExitStack
    # A document format, or "lines". None goes by each file's name.
    format: str | None = None
    columns: Sequence[str] = ()
    encoding: str | None = None

    def open(self, path: str) -> Text:
        if os.path.isdir(path):
            if self.format == "lines":
                raise SpecDecError(f"--format lines is for one file, and {path} is a folder")
            return DocumentsText(path, self._documents_in(Path(path)))
        reader = self.files.enter_context(LineReader(path, self.encoding))
        format = self.format or self._format_of_file(path)
        if format != "lines" and reader.is_regular:
            return DocumentsText(reader.name, [self._document(reader, self.columns)])
        if self.columns:
            raise SpecDecError(f"--column is for CSV and TSV files, and {path} is read as lines")
        return LinesText(reader, self.checkpoint)

    def _format_of_file(self, path: str) -> str:
        name = PurePath(path.lower().removesuffix(".gz"))
        try:
            format = format_of(path, self.options.source_lang)
        except SpecDecError as error:
            if name.suffix in _NOT_LINES.split():
                advice = "If each line is one text, give --format lines"
                raise SpecDecError(f"{error.message}. {advice}") from None
            return "lines"
        if format != "text":
            return format
        # A corpus is named for its language, or is huge. Only translation goes by sentences.
        options, tasks = self.options, self.checkpoint.tasks
        translates = options.target_lang or tasks.is_translation(options.prefix)
        is_document = translates and name.suffix in (".txt", ".text")
        most_bytes = MAX_DOCUMENT_CHARACTERS // (_GZIP_RATIO if path.endswith(".gz") else 1)
        return "text" if is_document and os.path.getsize(path) <= most_bytes else "lines"

    def _documents_in(self, folder: Path) -> Iterator[tuple[str, list[Prompts]]]:
        _ = self._reading  # a mistake in the options is not one file's fault
        left_out: list[str] = []
        formats = set()
        for path in map(str, files_in(folder)):
            try:
                format = self.format or format_of(path, self.options.source_lang)
                formats.add(format)
                with LineReader(path, self.encoding) as reader:
                    yield self._document(reader, self.columns if format == "csv" else ())
            except SpecDecError as error:
                left_out.append(error.worded(flag))
        if self.columns and "csv" not in formats:
            raise SpecDecError(f"--column is for CSV and TSV files, and {folder} has none")
        for reason in left_out[:_MOST_NAMED]:
            logger.warning("left out: %s", reason)
        if more := len(left_out[_MOST_NAMED:]):
            logger.warning("left out: %d more file%s", more, "s" * (more > 1))

    def _document(self, reader: LineReader, columns: Sequence[str]) -> tuple[str, list[Prompts]]:
        from specdec.documents.translation import Translator

        file = DocumentFile.read(reader, self.format, self.options.source_lang)
        text, format, encoding, reading = file.text, file.format, file.encoding, self._reading
        with prefixing_errors(reader.name):
            if isinstance(reading, Translator):
                return text, reading.prompts(reading.parse(text, format, columns, encoding))
            if format not in PROSE or columns:
                raise SpecDecError(f"a summarizer reads {', '.join(PROSE)}, and no columns")
            return text, reading.prompts(reading.parse(text, format))

    @cached_property
    def _reading(self) -> "Translator | Summarizer":
        # Training on lines needs none of the packages that these two import.
        from specdec.documents.summary import Summarizer
        from specdec.documents.translation import Translator

        kind = Summarizer if self._summarizes else Translator
        return kind(self.checkpoint, self.options)

    @property
    def _summarizes(self) -> bool:
        tasks, prefix = self.checkpoint.tasks, self.options.prefix
        if tasks.reads_prefix:
            return "summar" in prefix.lower()
        return bool(tasks.summarization) and not tasks.targets


def task_of(text: Text, generator: Generator, options: Options) -> Task:
    """The task that the options name, or else the one that every line gives T5 before a colon."""
    task, tasks = generator.task(options), generator.checkpoint.tasks
    if task.options or not tasks.reads_prefix:
        return task
    lines = text.evenly(_LINES_COMPARED)
    shared = re.match(r"[^:]+: ?", lines[0])
    if shared and len(lines) > 1 and all(line.startswith(shared[0]) for line in lines):
        return generator.task(replace(options, prefix=shared[0]))
    if all(map(tasks.lacks_task, lines)):
        logger.warning("%s is given no task: see --target-lang and --prefix", tasks.name)
    return task


def files_in(folder: Path) -> Iterator[Path]:
    """Its regular files at any depth, in a fixed order, without hidden ones and drafters."""
    with failing_as(f"cannot read {folder}", OSError):
        paths = sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    for path in paths:
        if path.is_file():
            yield path
        elif path.is_dir() and not (path.is_symlink() or _is_a_drafters(path)):
            yield from files_in(path)


def _is_a_drafters(folder: Path) -> bool:
    """Were a run to read its own work folder, its text would change and it could not resume."""
    return any(os.path.exists(folder / name) for name in (WEIGHTS, f"{WORK}/{RECORD}"))
