"""A run of `specdec translate` that writes files: its progress, its messages and its report."""

import logging
import os
import time
from argparse import Namespace
from collections import Counter
from contextlib import closing, suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from specdec.cli.console import WarningTally, counted, progress_bar
from specdec.cli.document import REPORT_START, close_run, work_figures, write_report
from specdec.cli.flags import checked_options
from specdec.cli.loading import open_generator
from specdec.errors import SpecDecError, failing_as, would_lose_input
from specdec.io.privacy import made_from
from specdec.io.writing import is_regular_output
from specdec.options import flag
from specdec.projects.outputs import warn_of_replaced
from specdec.projects.result import FileResult
from specdec.projects.tree import LANG, for_language, languages_in
from specdec.resuming.parts import Shard

if TYPE_CHECKING:
    from specdec.api import Generator
    from specdec.projects.project import Project

logger = logging.getLogger(__name__)

_MOST_LISTED = 20


def writes_files(flags: Namespace) -> bool:
    """False for one document that goes to a stream. Raises if a stream cannot serve the flags."""
    languages = languages_in(flags.target_lang)
    source = for_language(flags.file, languages[0])
    is_folder = source != "-" and os.path.isdir(source)
    if flags.output != "-" and (
        is_folder or LANG in flags.output or is_regular_output(flags.output)
    ):
        return True
    if is_folder:
        raise SpecDecError(f"{source} is a folder: name a folder for its translation with -o")
    if len(languages) > 1:
        raise SpecDecError(f"with several languages, -o must hold {LANG}, as in out/{LANG}")
    if flags.adopt:
        raise SpecDecError("--adopt needs the name of the translated file, as -o")
    return False


def run(flags: Namespace) -> None:
    from specdec.projects.project import FileOptions, Project

    # A seed that was drawn for this run must not make the earlier translations outdated.
    options = replace(checked_options(flags), target_lang=None, seed=flags.seed)
    shard = Shard.from_torchrun()
    report = _report_path(flags, shard)
    files = FileOptions(
        format=flags.format,
        columns=flags.column or (),
        glossary=flags.glossary,
        encoding=flags.encoding,
        overwrite=flags.overwrite,
        adopt=flags.adopt,
        reports=[] if report is None else _report_paths(flags.report, shard),
    )
    generator = open_generator(flags, gpu=shard.local_rank if shard.world_size > 1 else None)
    languages = languages_in(flags.target_lang)
    project = Project(generator, flags.file, flags.output, languages, options, files, shard)
    account = _Account(project.is_one_file, has_report=report is not None)
    figures = _work(generator, project, account, hides_bar=shard.local_rank > 0)
    account.show()
    if report is not None:
        with made_from(list(account.modes.values())):
            write_report(report, account.report)
    close_run(account.figures() + figures, account.flagged, report is not None, project.options)
    if failed := account.statuses["failed"]:
        raise SpecDecError(f"{counted(failed, 'translation')} failed")


def _work(
    generator: "Generator", project: "Project", account: "_Account", hides_bar: bool
) -> list[str]:
    """Gives the figures of the decoding, if any was needed."""
    from specdec.job import Progress

    began = 0.0

    def load() -> None:
        nonlocal began
        generator.load_weights(project.options)
        began = time.perf_counter()

    def advance(_: object) -> None:
        # The files that are still unread are taken to be like the others.
        bar.total = progress.total * max(tasks, project.tasks_read) // project.tasks_read
        bar.update()

    progress = Progress(advance)
    with (
        progress_bar(0, "sentence", hides_bar) as bar,
        closing(project.run(progress, load)) as results,
    ):
        tasks = 0 if bar.disable else project.count_tasks()
        for result in results:
            account.add(result)
    seconds = time.perf_counter() - began
    return work_figures(generator, project.options, progress, seconds)


class _Account:
    """Tells of each file as it ends, and keeps what the report and the closing line need."""

    def __init__(self, is_one_file: bool, has_report: bool) -> None:
        self._is_one_file, self._has_report, self._tally = is_one_file, has_report, WarningTally()
        self.statuses: Counter[str] = Counter()
        self.flagged = self._replaced = 0
        self._last_problem: str | None = None
        self.report: dict[str, list[dict[str, Any]]] = {"flagged": []}
        # One source of each mode and group, as the report is as private as any of them.
        self.modes: dict[tuple[int, int], os.stat_result] = {}

    def add(self, result: FileResult) -> None:
        self.statuses[result.status] += 1
        self.flagged += len(result.flagged)
        self._replaced += sum(not each.copy for each in result.replaced)
        for passage in result.flagged:
            self._tally.add(
                passage.line, passage.warnings, "" if self._is_one_file else result.source
            )
        problem = result.error.worded(flag) if result.error else None
        if result.status == "failed":
            if problem != self._last_problem:  # a bad source fails in each language
                logger.error("%s", problem)
            self._last_problem = problem
        elif result.status == "skipped" and self.statuses["skipped"] <= _MOST_LISTED:
            logger.warning("left alone: %s", problem)
        elif result.status == "orphaned":
            logger.warning("%s was kept, though its source is gone", result.output)
        warn_of_replaced(result)
        if self._has_report:
            self._add_to_report(result, problem)

    def show(self) -> None:
        if (more := self.statuses["skipped"] - _MOST_LISTED) > 0:
            logger.warning("left alone: %s, which --report lists", counted(more, "more file"))
        self._tally.show()

    def figures(self) -> list[str]:
        figures = [f"{count} {status}" for status, count in self.statuses.items()]
        if self._is_one_file:
            figures = list(self.statuses.keys() - {"created"})
        elif not figures:
            figures = ["no files"]
        return figures + [f"{counted(self._replaced, 'correction')} replaced"] * bool(
            self._replaced
        )

    def _add_to_report(self, result: FileResult, problem: str | None) -> None:
        names = {"source_file": result.source, "output_file": result.output}
        where = {} if self._is_one_file else names
        self.report["flagged"] += [where | asdict(passage) for passage in result.flagged]
        for corrections, is_new in ((result.replaced, True), (result.replaced_earlier, False)):
            for each in corrections:
                row = names | asdict(each) | {"is_new": is_new}
                self.report.setdefault("replaced", []).append(row)
        if not self._is_one_file:
            told = {"target_lang": result.target_lang, "status": result.status, "problem": problem}
            self.report.setdefault("files", []).append(names | told)
        with suppress(OSError):
            if os.path.isfile(result.source) and result.status != "skipped":
                status = os.stat(result.source)
                self.modes[status.st_mode, status.st_gid] = status


def _report_paths(report: str, shard: Shard) -> list[str]:
    """Under torchrun, each process reports on its own files, as in report.1.json."""
    if shard.world_size == 1 or report == "-":
        return [report] * shard.world_size
    stem, extension = os.path.splitext(report)
    return [f"{stem}.{rank}{extension}" for rank in range(shard.world_size)]


def _report_path(flags: Namespace, shard: Shard) -> str | None:
    """Raises if the report could not be written, or could replace a file of the project."""
    if flags.report is None:
        return None
    if LANG in flags.report:
        raise SpecDecError(f"one report covers all the languages, so --report takes no {LANG}")
    report = _report_paths(flags.report, shard)[shard.rank]
    if is_regular_output(report) and os.path.exists(report) and os.path.getsize(report):
        languages = languages_in(flags.target_lang)
        given = filter(None, [flags.file, flags.output, flags.glossary])
        places = [os.path.realpath(for_language(path, own)) for path in given for own in languages]
        if any(map(Path(os.path.realpath(report)).is_relative_to, places)):
            with failing_as(f"cannot read {report}", OSError), open(report, "rb") as file:
                if not REPORT_START.match(file.read(100)):
                    raise would_lose_input(report)
    return report
