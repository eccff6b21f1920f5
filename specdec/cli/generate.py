"""Translate or summarize text, one example a line."""

from __future__ import annotations

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

from specdec.cli.console import progress_bar
from specdec.cli.flags import (
    add_decoding_flags,
    add_input_flags,
    add_sampling_flags,
    checked_options,
    text_files,
)
from specdec.options import Options
from specdec.text.inputs import Input, parse_line
from specdec.text.reading import LineReader
from specdec.text.writing import LineWriter, on_one_line

if TYPE_CHECKING:
    from specdec.engine.job import Job, Result


def add_flags(parser: ArgumentParser) -> None:
    add, formats = parser.add_argument, ("text", "jsonl")
    add("-o", "--output", default="-", metavar="FILE", help="default: stdout")
    add("--format", choices=formats, default="text", help="jsonl has tokens and scores too")
    add("--input-format", choices=formats, default="text", help="jsonl: text and its languages")
    add(
        "--drafter",
        default="copy",
        metavar="NAME",
        help="copy (default), none, a drafter or a model",
    )
    add("--num-samples", type=int, metavar="N", help="with --sample: N outputs for each line")
    add_input_flags(parser)
    add_sampling_flags(parser)
    add_decoding_flags(parser, batch_default="8 on a CPU, 32 on a GPU")


def run(flags: Namespace) -> None:
    options = checked_options(flags)
    summary = _Summary(options)

    def parsed(lines: Iterable[tuple[int, str]]) -> Iterator[Input]:
        return (parse_line(number, line, flags.input_format) for number, line in lines)

    with (
        LineReader(flags.input, flags.encoding) as reader,
        LineWriter(flags.output, reader.stat) as writer,
    ):
        # Reading a file through first finds a bad last line now, and not after hours of work.
        total = sum(options.num_samples or 1 for _ in parsed(reader)) if reader.is_regular else None
        names_languages = reader.is_regular and flags.input_format == "jsonl"
        job = _load_job(flags, options, parsed(reader) if names_languages else ())
        # A pipe's lines are answered as they come; a file's fill whole windows.
        groups = [reader] if reader.is_regular else reader.arrivals()
        with progress_bar(total, "line", hidden=writer.is_terminal) as bar:
            for lines in groups:
                began = time.perf_counter()
                for result in job.run(parsed(lines), on_finish=bar.update):
                    writer.write(_format(result, flags.format))
                    summary.add(result)
                summary.seconds += time.perf_counter() - began
    print(f"specdec: {summary}", file=sys.stderr)


def _load_job(flags: Namespace, options: Options, known_inputs: Iterable[Input]) -> Job:
    from specdec.engine.job import Job
    from specdec.engine.models import load_models, open_verifier, warn_of_unapplied_settings
    from specdec.engine.prepare import Preparer

    checkpoint = open_verifier(flags.model, text_files(flags))
    preparer = Preparer(checkpoint, options)
    for given in known_inputs:
        preparer.check(given)
    models = load_models(
        checkpoint, flags.drafter, flags.device, flags.dtype, flags.threads, options
    )
    job = Job(models, preparer)
    warn_of_unapplied_settings(checkpoint)
    return job


def _format(result: Result, output_format: str) -> str:
    if output_format == "text":
        return on_one_line(result.text)
    row = json.dumps(asdict(result), ensure_ascii=False)
    # JSON allows these bare, but some readers end a line at them.
    return row.translate({code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)})


@dataclass
class _Summary:
    options: Options
    lines: int = 0
    tokens: int = 0
    passes: int = 0
    at_limit: int = 0
    truncated: int = 0
    seconds: float = 0.0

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
        if self.at_limit:
            parts.append(f"{self.at_limit} hit the length limit (see --max-new-tokens)")
        if self.truncated:
            parts.append(f"{self.truncated} had a truncated source")
        if self.options.is_random:
            parts.append(f"sampled with --seed {self.options.seed}")
        if self.options.lossy_rule:
            parts.append(f"{self.options.lossy_rule} (lossy)")
        return ", ".join(parts)
