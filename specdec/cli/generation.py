"""A run of `specdec generate`: line by line for a stream, and in parts from file to file."""

import hashlib
import json
import logging
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from itertools import islice, tee
from pathlib import Path
from typing import Any

from tqdm import tqdm

from specdec.api import decode_inputs
from specdec.cli.console import WarningTally, progress_bar, show_trace
from specdec.cli.flags import text_files
from specdec.cli.loading import check_outputs
from specdec.decoding.request import Request
from specdec.drafters.choice import choose_drafter
from specdec.engine.engine import Engine
from specdec.errors import SpecDecError, unlogged
from specdec.io.output import (
    OutputFolder,
    folder_for,
    has_lines,
    record_to_resume,
    start_afresh,
)
from specdec.io.parts import Shard, claimed
from specdec.io.reading import Input, LineReader, parse_line
from specdec.io.records import check_same_run, file_digest, sampled_digest
from specdec.io.writing import LineWriter, on_one_line
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.fairseq.data_bin import digest
from specdec.loaders.identity import describe_decoding
from specdec.loaders.opening import open_verifier, warn_of_unapplied_settings
from specdec.model.backend import Backend, choose_device
from specdec.options import Options, flag
from specdec.postprocess import Result, spelled_trace
from specdec.preprocess import Preprocessor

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
    # Under `--drafter auto`, what that has used.
    drafters: str | None = None

    def add(self, result: Result) -> None:
        self.lines += 1
        self.tokens += len(result.token_ids)
        self.passes += result.passes
        self.at_limit += result.finish_reason == "length"
        self.truncated += result.source_truncated

    def __str__(self) -> str:
        unit = "sample" if (self.options.num_samples or 1) > 1 else "line"
        parts = [f"{self.lines} {unit}{'' if self.lines == 1 else 's'}", f"{self.tokens} tokens"]
        if self.passes:
            parts.append(f"{self.tokens / self.passes:.2f} tokens per pass")
            parts.append(f"{self.tokens / self.seconds:.1f} tokens per second")
            parts += [self.drafters] if self.drafters else []
        counts = {
            "hit the length limit (see --max-new-tokens)": self.at_limit,
            "had a truncated source": self.truncated,
            "failed and got empty output": self.failed,
            "done by an earlier run": self.resumed,
        }
        parts += [f"{count} {what}" for what, count in counts.items() if count]
        if self.options.is_random:
            parts.append(f"sampled with --seed {self.options.seed}")
        if self.options.lossy_rule:
            parts.append(f"{self.options.lossy_rule} (lossy)")
        if self.waits:
            parts.append("the output waits for torchrun's other processes")
        return ", ".join(parts)


class Generation:
    """A run of the command. All that needs no weights is checked before they load."""

    def __init__(self, flags: Namespace, options: Options, reader: LineReader) -> None:
        self._flags, self._reader, self._summary = flags, reader, Summary(options)
        self._is_lenient, self._shard = flags.on_error == "empty", Shard.from_torchrun()
        self._checkpoint = open_verifier(flags.model, text_files(flags), flags.revision)
        check_outputs([flags.output], self._checkpoint, [flags.drafter])
        own_gpu = self._shard.local_rank if self._shard.world_size > 1 else None
        self._backend = Backend.choose(
            choose_device(flags.device, flags.dtype, own_gpu), flags.dtype
        )
        self._drafter_name = "auto" if flags.drafter is None else flags.drafter
        self._drafter = choose_drafter(self._drafter_name, self._checkpoint)
        self._drafter.check(options)
        self._tally, self._unreadable = WarningTally(), dict[str, None]()
        # A run must end as it began, and these began when long sources were cut by default.
        self._cuts = self._earlier_run().get("format_version") in (1, 2)
        with unlogged():
            self._read_through(Preprocessor(self._checkpoint, options, cuts=self._cuts))

    def _earlier_run(self) -> dict[str, Any]:
        """The record of the run that this one goes on from, or {}."""
        flags, path = self._flags, folder_for(self._flags.output)
        is_wanted = self._resumes() if (path / OutputFolder.RECORD).exists() else flags.resume
        return record_to_resume(flags.output) if is_wanted else {}

    def _resumes(self) -> bool:
        # Processes cannot tell an earlier run's lines from each other's, so they always resume.
        flags = self._flags
        return self._shard.world_size > 1 or (flags.resume and has_lines(folder_for(flags.output)))

    def _read_through(self, preprocessor: Preprocessor) -> None:
        """Find a file's bad last line now, and not after hours of work."""
        reader = self._reader
        self._count, self._digest = 0, hashlib.sha256()
        for given in self._parsed(reader) if reader.is_regular else ():
            if not self._is_lenient:
                preprocessor.check_length(given)
            self._count += 1
            own = [given.text, given.source_lang, given.target_lang]
            # Left out if there is none, so that runs from before rows had one still resume.
            own += [] if given.target_prefix is None else [given.target_prefix]
            self._digest.update(ascii(own).encode())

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

    def show_warnings(self) -> None:
        prefixes = ", ".join(map(repr, self._checkpoint.tasks.known_prefixes))
        characters = " ".join(list(self._unreadable)[:_MOST_CHARACTERS])
        self._tally.show(
            unknown_task=f"; its prefixes are {prefixes}",
            unknown_in_source=f" ({characters})" if characters else "",
            too_short="; for several sentences a line, use `specdec translate`",
        )

    def _run_as_stream(self) -> None:
        reader, each = self._reader, self._summary.options.outputs_each
        decode = self._load()
        # A pipe's lines are answered as they come; a file's fill whole windows.
        groups = [reader] if reader.is_regular else reader.arrivals()
        total = self._count * each if reader.is_regular else None
        with (
            LineWriter(self._flags.output) as writer,
            progress_bar(total, "line", hidden=writer.is_terminal) as bar,
        ):
            for lines in groups:
                decode(lines, writer.write, bar)

    def _run_in_parts(self) -> None:
        flags, path = self._flags, folder_for(self._flags.output)
        resumes, earlier = self._resumes(), self._earlier_run()
        may_be_finished = flags.resume and not (path / OutputFolder.RECORD).exists()
        if flags.drafter is None and earlier and earlier["run"].get("--drafter") == "copy":
            # That was once the default, and a run must end with the drafter that it began with.
            self._drafter_name, self._drafter = "copy", choose_drafter("copy", self._checkpoint)
        run = self._described(file_digest if earlier.get("format_version") == 1 else sampled_digest)
        if may_be_finished:
            if earlier:
                check_same_run(Path(flags.output), earlier["run"], run, "leave out --resume")
                self._summary.resumed = self._count
                return
            logger.warning("there is no %s to resume, so this starts from the first line", path)
        if not resumes:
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

    def _described(self, digest_files: Callable[[Iterable[Path]], str]) -> dict[str, Any]:
        """All that decides the output. A seed that was not given is the first run's."""
        flags, checkpoint, options = self._flags, self._checkpoint, self._summary.options
        drafter = self._drafter_name
        settings = {name: vars(flags)[name] for name in ("dtype", "tokenizer", "format", "seed")}
        run = describe_decoding(checkpoint, options, drafter, digest_files, **settings)
        if isinstance(checkpoint, FairseqCheckpoint):
            run["dictionary"] = digest(checkpoint.dictionaries())
        if "--drafter" in run and (weights := sorted(Path(drafter).glob("*.safetensors"))):
            run["--drafter"] = digest_files(weights)
        return run | {"input": self._digest.hexdigest()}

    def _decode_parts(self, folder: OutputFolder) -> None:
        left = {part: folder.left_of(part) for part in folder.share(self._shard)}
        count = sum(map(len, left.values()))
        self._summary.resumed = (
            sum(len(p.examples) for p in self._shard.share(folder.parts)) - count
        )
        if not left:
            return
        decode, lines, read = self._load(), iter(self._reader), 0
        total = count * self._summary.options.outputs_each
        with progress_bar(total, "line", hidden=self._shard.local_rank > 0) as bar:
            for part, wanted in left.items():
                with folder.appending(part) as write:
                    decode(islice(lines, wanted.start - read, wanted.stop - read), write, bar)
                read = wanted.stop

    def _load(self) -> Callable[[Lines, Callable[[str], None], tqdm], None]:
        """Load the weights. Returns a function that decodes lines, and writes and counts them."""
        flags, checkpoint, options = self._flags, self._checkpoint, self._summary.options
        engine = Engine.load(checkpoint, self._drafter, self._backend, flags.threads)
        warn_of_unapplied_settings(checkpoint, options)
        preprocessor = Preprocessor(checkpoint, options, cuts=self._cuts, traces=flags.trace)
        return partial(self._decode, engine, preprocessor)

    def _decode(
        self,
        engine: Engine,
        preprocessor: Preprocessor,
        lines: Lines,
        write: Callable[[str], None],
        bar: tqdm,
    ) -> None:
        can_read = cache(preprocessor.can_read)

        def on_finish(request: Request, given: Input, results: list[Result]) -> None:
            warnings = {code for result in results for code in result.warnings}
            self._tally.add(given.number + 1, warnings - {"source_truncated"})  # named already
            if "unknown_in_source" in warnings:
                self._unreadable |= {c: None for c in given.text if not can_read(c)}
            bar.update(len(request.outputs))
            if request.trace:
                show_trace(request.label, spelled_trace(request, preprocessor.tokenizer.decode))

        began, on_error = time.perf_counter(), self._note_failure if self._is_lenient else None
        inputs, again = tee(self._parsed(lines))
        ranks = range(1, preprocessor.options.outputs_each + 1)
        places = ({"line": given.number + 1, "rank": rank} for given in again for rank in ranks)
        for result in decode_inputs(engine, preprocessor, inputs, on_finish, on_error):
            write(_format(result, next(places), self._flags.format))
            self._summary.add(result)
        self._summary.seconds += time.perf_counter() - began
        self._summary.drafters = engine.drafters_used()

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
