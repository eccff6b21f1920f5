"""A run of `specdec generate`: line by line for a stream, and in parts from file to file."""

import hashlib
import json
import logging
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from itertools import islice
from pathlib import Path
from typing import Any

from tqdm import tqdm

from specdec.cli.console import progress_bar
from specdec.cli.flags import text_files
from specdec.cli.summary import Summary
from specdec.cli.trace import show_trace
from specdec.engine.drafters import choose_drafter
from specdec.engine.job import Job, Result
from specdec.engine.long_jobs.output import (
    OutputFolder,
    folder_for,
    has_lines,
    is_finished,
    start_afresh,
)
from specdec.engine.long_jobs.parts import claimed
from specdec.engine.long_jobs.records import describe_decoding, file_digest
from specdec.engine.long_jobs.shard import Shard
from specdec.engine.models import load_models, open_verifier, warn_of_unapplied_settings
from specdec.engine.prepare import Preparer
from specdec.errors import SpecDecError, unlogged
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.fairseq.dictionary import digest
from specdec.options import Options
from specdec.text.inputs import Input, parse_line
from specdec.text.reading import LineReader
from specdec.text.writing import LineWriter, on_one_line

logger = logging.getLogger(__name__)

Lines = Iterable[tuple[int, str]]


class Generation:
    """Making one checks all that can be checked without the weights."""

    def __init__(self, flags: Namespace, options: Options, reader: LineReader) -> None:
        self._flags, self._reader, self._summary = flags, reader, Summary(options)
        self._is_lenient, self._shard = flags.on_error == "empty", Shard.from_torchrun()
        self._checkpoint = open_verifier(flags.model, text_files(flags))
        shares = self._shard.world_size > 1
        self._device = self._shard.device(flags.device, flags.dtype) if shares else flags.device
        with unlogged():
            preparer = Preparer(self._checkpoint, options)
        # Reading a file through first finds a bad last line now, and not after hours of work.
        self._count, self._digest = 0, hashlib.sha256()
        for given in self._parsed(reader) if reader.is_regular else ():
            if not self._is_lenient:
                preparer.check(given)
            self._count += 1
            self._digest.update(ascii([given.text, given.source_lang, given.target_lang]).encode())

    def run(self, writes_a_file: bool) -> Summary:
        flags, shard = self._flags, self._shard
        file_to_file = writes_a_file and self._reader.is_regular
        if shard.world_size > 1 and (not file_to_file or flags.input == "-"):
            raise SpecDecError(
                "under torchrun, the processes share one job, which needs a regular file for both "
                "-i and -o; to give each its own, unset TORCHELASTIC_RUN_ID"
            )
        if shard.rank >= max(self._count, 1):  # the others may be done and gone already
            return self._summary
        if not writes_a_file:
            self._run_as_stream()
            return self._summary
        with claimed(folder_for(flags.output), shard, Path(flags.output)):
            self._run_in_parts() if file_to_file else self._run_as_stream()
        return self._summary

    def _run_as_stream(self) -> None:
        reader, each = self._reader, self._summary.options.outputs_each
        job = self._load_job()
        # A pipe's lines are answered as they come; a file's fill whole windows.
        groups = [reader] if reader.is_regular else reader.arrivals()
        total = self._count * each if reader.is_regular else None
        with (
            LineWriter(self._flags.output, reader.stat) as writer,
            progress_bar(total, "line", hidden=writer.is_terminal) as bar,
        ):
            for lines in groups:
                self._decode(job, lines, writer.write, bar)

    def _run_in_parts(self) -> None:
        flags, path, run = self._flags, folder_for(self._flags.output), self._described()
        if flags.resume and not (path / OutputFolder.RECORD).exists():
            if is_finished(flags.output, run):
                self._summary.resumed = self._count
                return
            logger.warning("there is no %s to resume, so this starts from the first line", path)
        # Processes cannot tell an earlier run's lines from each other's, so they always go on.
        if self._shard.world_size == 1 and not (flags.resume and has_lines(path)):
            start_afresh(flags.output)
        options, processes = self._summary.options, self._shard.world_size
        folder = OutputFolder(
            flags.output, self._count, options.outputs_each, run, processes, options.seed
        )
        self._summary.options = replace(options, seed=folder.record["seed"])
        try:
            self._decode_parts(folder)
            self._summary.waits = not folder.finish()
        except BaseException:
            if has_lines(path):
                logger.warning("the unfinished output is in %s: go on with --resume", path)
            elif self._shard.world_size == 1:
                folder.discard()
            raise

    def _described(self) -> dict[str, Any]:
        """All that decides the output. A seed that was not given is the first run's."""
        flags, checkpoint, options = self._flags, self._checkpoint, self._summary.options
        choose_drafter(flags.drafter, checkpoint).check(options)
        settings = {name: vars(flags)[name] for name in ("dtype", "tokenizer", "format", "seed")}
        run = describe_decoding(checkpoint, options, flags.drafter, **settings)
        if isinstance(checkpoint, FairseqCheckpoint):
            run["dictionary"] = digest(checkpoint.dictionaries())
        if "--drafter" in run and (weights := sorted(Path(flags.drafter).glob("*.safetensors"))):
            run["--drafter"] = file_digest(weights)
        return run | {"input": self._digest.hexdigest()}

    def _decode_parts(self, folder: OutputFolder) -> None:
        left = {part: folder.left_of(part) for part in folder.share(self._shard)}
        count = sum(map(len, left.values()))
        self._summary.resumed = (
            sum(len(p.examples) for p in self._shard.share(folder.parts)) - count
        )
        if not left:
            return
        job, lines, read = self._load_job(), iter(self._reader), 0
        total = count * self._summary.options.outputs_each
        with progress_bar(total, "line", hidden=self._shard.local_rank > 0) as bar:
            for part, wanted in left.items():
                with folder.appending(part) as write:
                    self._decode(
                        job, islice(lines, wanted.start - read, wanted.stop - read), write, bar
                    )
                read = wanted.stop

    def _load_job(self) -> Job:
        flags, checkpoint, options = self._flags, self._checkpoint, self._summary.options
        models = load_models(
            checkpoint, flags.drafter, self._device, flags.dtype, flags.threads, options
        )
        warn_of_unapplied_settings(checkpoint, options)
        on_error = self._note_failure if self._is_lenient else None
        return Job(
            models, Preparer(checkpoint, options), on_error, show_trace if flags.trace else None
        )

    def _decode(self, job: Job, lines: Lines, write: Callable[[str], None], bar: tqdm) -> None:
        began = time.perf_counter()
        for result in job.run(self._parsed(lines), on_finish=bar.update):
            write(_format(result, self._flags.format))
            self._summary.add(result)
        self._summary.seconds += time.perf_counter() - began

    def _parsed(self, lines: Lines) -> Iterator[Input]:
        input_format = self._flags.input_format
        return (parse_line(n, line, input_format, self._is_lenient) for n, line in lines)

    def _note_failure(self, problem: str) -> None:
        self._summary.failed += 1
        logger.warning("%s; its output is empty", problem)


def _format(result: Result, output_format: str) -> str:
    if output_format == "text":
        return on_one_line(result.text)
    row = json.dumps(asdict(result), ensure_ascii=False)
    # JSON allows these bare, but some readers end a line at them.
    return row.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})
