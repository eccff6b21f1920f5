"""A run of `specdec generate`: line by line for a stream, and in parts from file to file."""

import json
import logging
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from pathlib import Path

from tqdm import tqdm

from specdec.cli.console import (
    WarningTally,
    acceptance_notes,
    progress_bar,
    show_trace,
    speed_figures,
)
from specdec.cli.loading import open_generator
from specdec.errors import SpecDecError, unlogged
from specdec.io.reading import Input, LineReader, parse_line
from specdec.io.writing import LineWriter, on_one_line
from specdec.job import Finished, Job, Progress
from specdec.loaders.readable import can_read
from specdec.options import Options, flag
from specdec.postprocess import Result
from specdec.resuming.output import OutputFolder, ResumableOutput
from specdec.resuming.parts import Shard, claimed

logger = logging.getLogger(__name__)

Lines = Iterable[tuple[int, str]]
_MOST_CHARACTERS = 20


@dataclass
class Summary:
    """The closing line of the command."""

    options: Options
    lines: int = 0
    tokens: int = 0
    passes: int = 0
    at_limit: int = 0
    truncated: int = 0
    failed: int = 0
    seconds: float = 0.0
    # Inputs whose output an earlier run had written.
    resumed: int = 0
    waits: bool = False
    # The drafters that `--drafter auto` has used.
    drafters: str | None = None

    def add(self, result: Result) -> None:
        self.lines += 1
        self.tokens += len(result.token_ids)
        self.passes += result.passes
        self.at_limit += result.finish_reason == "length"
        self.truncated += result.source_truncated

    def __str__(self) -> str:
        unit = "sample" if (self.options.num_samples or 1) > 1 else "line"
        parts = [f"{self.lines} {unit}{'' if self.lines == 1 else 's'}"]
        parts += speed_figures(self.tokens, self.passes, self.seconds)
        parts += [self.drafters] if self.passes and self.drafters else []
        counts = {
            "hit the length limit (see --max-new-tokens)": self.at_limit,
            "had a truncated source": self.truncated,
            "failed and got empty output": self.failed,
            "done by an earlier run": self.resumed,
        }
        parts += [f"{count} {what}" for what, count in counts.items() if count]
        parts += acceptance_notes(self.options)
        if self.waits:
            parts.append("the output waits for torchrun's other processes")
        return ", ".join(parts)


class Generation:
    """A run of the command. Every check that needs no weights runs before the weights load."""

    def __init__(self, flags: Namespace, options: Options, reader: LineReader) -> None:
        self._flags, self._reader, self._summary = flags, reader, Summary(options)
        self._is_lenient, self._shard = flags.on_error == "empty", Shard.from_torchrun()
        self._output = output = ResumableOutput(flags.output, self._shard, flags.resume)
        self._drafter = output.default_drafter if flags.drafter is None else flags.drafter
        gpu = self._shard.local_rank if self._shard.world_size > 1 else None
        self._generator = generator = open_generator(flags, drafter=self._drafter, gpu=gpu)
        self._can_read = cache(partial(can_read, generator.checkpoint))
        self._tally, self._unreadable = WarningTally(), dict[str, None]()
        with unlogged():
            generator.check(options, self._read_through(), output.cuts)

    def _read_through(self) -> Iterator[Input]:
        """The inputs to check: a file's bad last line is found now, not after hours of work."""
        for given in self._parsed(self._reader) if self._reader.is_regular else ():
            self._output.add_input(given)
            if not self._is_lenient:
                yield given

    def run(self, writes_a_file: bool) -> Summary:
        flags, shard = self._flags, self._shard
        file_to_file = writes_a_file and self._reader.is_regular
        if shard.world_size > 1 and (not file_to_file or flags.input == "-"):
            raise SpecDecError(
                "under torchrun, the processes share one job, which needs a regular file for both "
                "-i and -o; to give each its own, unset TORCHELASTIC_RUN_ID"
            )
        if shard.rank >= max(self._output.inputs, 1):  # this process has no share of the inputs
            return self._summary
        if not writes_a_file:
            self._run_as_stream()
            return self._summary
        with claimed(self._output.folder, shard, Path(flags.output)):
            self._run_in_parts() if file_to_file else self._run_as_stream()
        return self._summary

    def show_warnings(self) -> None:
        prefixes = ", ".join(map(repr, self._generator.checkpoint.tasks.known_prefixes))
        characters = " ".join(list(self._unreadable)[:_MOST_CHARACTERS])
        self._tally.show(
            unknown_task=f"; its prefixes are {prefixes}",
            unknown_in_source=f" ({characters})" if characters else "",
            too_short="; for several sentences a line, use `specdec translate`",
        )

    def _run_as_stream(self) -> None:
        reader = self._reader
        self._generator.load_weights(self._summary.options)
        # Lines from a pipe are answered as they arrive. Lines from a file fill whole batches.
        groups = [reader] if reader.is_regular else reader.arrivals()
        with (
            LineWriter(self._flags.output) as writer,
            self._bar(self._output.inputs, hidden=writer.is_terminal) as bar,
        ):
            job = self._job(bar)
            for lines in groups:
                self._decode(job, lines, writer.write)

    def _run_in_parts(self) -> None:
        summary, checkpoint = self._summary, self._generator.checkpoint
        # Without --seed, a resumed run takes the first run's seed.
        given = {name: vars(self._flags)[name] for name in ("dtype", "tokenizer", "format", "seed")}
        if not (folder := self._output.open(checkpoint, summary.options, self._drafter, **given)):
            summary.resumed = self._output.inputs
            return
        summary.options = replace(summary.options, seed=folder.record["seed"])
        with folder.working():
            self._decode_parts(folder)
            summary.waits = not folder.finish()

    def _decode_parts(self, folder: OutputFolder) -> None:
        shard, summary = self._shard, self._summary
        left = {part: folder.left_of(part) for part in folder.share(shard)}
        count = sum(map(len, left.values()))
        summary.resumed = sum(len(part.examples) for part in shard.share(folder.parts)) - count
        if not left:
            return
        self._generator.load_weights(summary.options)
        with self._bar(count, hidden=shard.local_rank > 0) as bar:
            job = self._job(bar)
            for part, lines in zip(left, self._reader.in_ranges(left.values()), strict=True):
                with folder.appending(part) as write:
                    self._decode(job, lines, write)

    def _bar(self, inputs: int, hidden: bool) -> tqdm:
        return progress_bar(inputs * self._summary.options.outputs_each or None, "line", hidden)

    def _job(self, bar: tqdm) -> Job:
        """An empty job that each group of lines continues, with the same seed and batch size."""
        return self._generator.submit(
            [],
            self._summary.options,
            Progress(lambda finished: bar.update(len(finished.outputs))),
            self._note_failure if self._is_lenient else None,
            cuts=self._output.cuts,
            traces=self._flags.trace,
        )

    def _decode(self, job: Job, lines: Lines, write: Callable[[str], None]) -> None:
        began = time.perf_counter()
        for finished in job.with_inputs(self._parsed(lines)).in_order():
            results, line = finished.results(), finished.source.number + 1
            self._note_warnings(finished, {code for each in results for code in each.warnings})
            if trace := finished.trace():
                show_trace(finished.source.label, trace)
            for rank, result in enumerate(results, start=finished.sample + 1):
                write(_format(result, {"line": line, "rank": rank}, self._flags.format))
                self._summary.add(result)
        self._summary.seconds += time.perf_counter() - began
        self._summary.drafters = self._generator.drafters_used()

    def _note_warnings(self, finished: Finished, warnings: set[str]) -> None:
        # The preprocessor has warned of truncated sources already.
        self._tally.add(finished.source.number + 1, warnings - {"source_truncated"})
        if "unknown_in_source" in warnings and (given := finished.source.given):
            self._unreadable |= {c: None for c in given.text if not self._can_read(c)}

    def _parsed(self, lines: Lines) -> Iterator[Input]:
        input_format = self._flags.input_format
        return (parse_line(n, line, input_format, self._is_lenient) for n, line in lines)

    def _note_failure(self, error: SpecDecError) -> None:
        self._summary.failed += 1
        logger.warning("%s; its output is empty", error.worded(flag))


def _format(result: Result, place: dict[str, int], output_format: str) -> str:
    if output_format == "text":
        return on_one_line(result.text)
    row = json.dumps(asdict(result) | place, ensure_ascii=False)
    # JSON allows these bare, but some readers end a line at them.
    return row.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})
