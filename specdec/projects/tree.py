"""Which files a run translates, and where each translation goes."""

import os
from collections.abc import Iterator, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from specdec.errors import SpecDecError, first_line, option, would_lose_input
from specdec.projects.outputs import FOLDER, RECORD, Output
from specdec.projects.record import Record
from specdec.projects.result import FileResult, Status

LANG = "{lang}"
# Hidden files, and the files with which Office marks a document as open.
_HIDDEN = (".", "~$")


def languages_in(given: str | Sequence[str] | None) -> list[str | None]:
    """From a list of codes, or from codes with commas between them."""
    if given is None:
        return [None]
    codes = given.split(",") if isinstance(given, str) else given
    if not (
        isinstance(codes, list | tuple)
        and codes
        and all(isinstance(c, str) and c.strip() for c in codes)
    ):
        raise SpecDecError(f"{option('target_lang')} must be one code or several, not {given!r}")
    return [code.strip() for code in codes]


def for_language(path: str, language: str | None) -> str:
    if LANG in path and not language:
        raise SpecDecError(f"{path} holds {LANG}, so give {option('target_lang')}")
    return path.replace(LANG, language or "")


@dataclass(frozen=True)
class Route:
    """A file or a folder, and where it goes in one language."""

    source: str
    output: str
    language: str | None

    @cached_property
    def is_folder(self) -> bool:
        return self.source != "-" and os.path.isdir(self.source)

    @cached_property
    def is_in_place(self) -> bool:
        return self.source != "-" and is_same_file(self.source, self.output)

    def task_for(self, relative: str) -> "Task":
        """`relative` is a file's path within the folder, or empty if the source is a file."""
        if not relative:
            return Task(self, self.source, self.output)
        source = os.path.join(self.source, relative)
        # A template's translation is a catalog.
        if relative.endswith(".pot") and not (self.is_in_place or os.path.lexists(source[:-1])):
            relative = relative[:-1]
        return Task(self, source, os.path.join(self.output, relative))

    def orphans(self, target_lang: str | None) -> Iterator[tuple[Output, Record]]:
        """The outputs whose source is gone, with their records."""
        for folder, inner, _ in os.walk(self.output):
            inner[:] = sorted(name for name in inner if not name.startswith(_HIDDEN))
            for path in sorted(Path(folder, FOLDER).glob(f"*{RECORD}")):
                name = os.path.join(folder, path.stem)
                if os.path.lexists(os.path.join(self.source, os.path.relpath(name, self.output))):
                    continue
                output = Output(name)
                with suppress(SpecDecError):
                    if (record := output.record()) and record.header.target_lang == target_lang:
                        source = _source_of(output, record)
                        if _is_within(source, self.source) and not os.path.lexists(source):
                            yield output, record


@dataclass(frozen=True)
class Task:
    """One file in one language."""

    route: Route
    source: str
    output: str

    @property
    def is_in_place(self) -> bool:
        return self.route.is_in_place

    def check(self) -> None:
        """Refuse an output that is a source, as links and nested folders can make it."""
        if self.is_in_place or not self.route.is_folder:
            return
        sources, outputs = self.route.source, self.route.output
        is_set_apart = _is_within(outputs, sources) and _is_within(self.output, outputs)
        is_a_source = _is_within(self.output, sources) and not is_set_apart
        if is_a_source or is_same_file(self.source, self.output):
            raise would_lose_input(self.output)

    def result(self, status: Status, error: SpecDecError | None = None) -> FileResult:
        if status == "skipped":
            return FileResult(source=self.source, status=status, error=error)
        language = self.route.language
        return FileResult(
            source=self.source, output=self.output, target_lang=language, status=status, error=error
        )


def routes_of(source: str, output: str, languages: Sequence[str | None]) -> list[Route]:
    if len(languages) > 1 and LANG not in output:
        raise SpecDecError(
            f"with several languages, {option('output')} must hold {LANG}, as in out/{LANG}"
        )
    if twice := [each for each in languages if languages.count(each) > 1]:
        raise SpecDecError(f"{option('target_lang')} has {twice[0]} twice")
    routes = [Route(for_language(source, own), for_language(output, own), own) for own in languages]
    for route in routes:
        if route.is_folder and os.path.exists(route.output) and not os.path.isdir(route.output):
            raise SpecDecError(f"{route.source} is a folder, so {route.output} must be one too")
    return routes


def files_in(root: str, left_out: Set[str], folder: str = "") -> Iterator[str | FileResult]:
    """Each source's path within `root` in a fixed order, or the reason why a path gives none.

    `left_out` has the real paths of the run's outputs, which may be inside `root`.
    """
    try:
        names = sorted(os.listdir(place := os.path.join(root, folder)))
    except OSError as error:
        problem = SpecDecError(f"cannot read {place}: {first_line(error)}")
        yield FileResult(source=place, status="failed", error=problem)
        return
    has_records = FOLDER in names
    for name in names:
        path, relative = os.path.join(place, name), os.path.join(folder, name)
        if name.startswith(_HIDDEN) or os.path.realpath(path) in left_out:
            continue
        if os.path.isfile(path):
            if not (has_records and _is_translated_from(root, path)):
                yield relative
        elif os.path.isdir(path) and not os.path.islink(path):
            yield from files_in(root, left_out, relative)
        else:
            kind = "a link to a folder" if os.path.isdir(path) else "not a regular file"
            yield FileResult(source=path, status="skipped", error=SpecDecError(f"{path}: {kind}"))


def is_same_file(one: str, other: str) -> bool:
    with suppress(OSError, ValueError):
        return os.path.samefile(one, other)
    return False


def _is_translated_from(root: str, path: str) -> bool:
    """Whether a run, perhaps for another language, wrote this file from a source in `root`."""
    output = Output(path)
    with suppress(SpecDecError):
        record = output.record()
        return bool(
            record and record.header.source != "-" and _is_within(_source_of(output, record), root)
        )
    return True


def _source_of(output: Output, record: Record) -> str:
    return os.path.normpath(output.path.parent / record.header.source)


def _is_within(path: str, folder: str) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))
