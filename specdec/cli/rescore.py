"""Give the model's log-probability of each target for its source, for filtering or reranking."""

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import asdict
from itertools import tee, zip_longest

from specdec.cli.console import progress_bar
from specdec.cli.flags import add_hardware_flags, add_input_flags, checked_options
from specdec.cli.loading import open_generator
from specdec.errors import SpecDecError, unlogged
from specdec.io.reading import Input, LineReader, parse_line
from specdec.io.writing import LineWriter, is_regular_output


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-t", "--targets", required=True, metavar="FILE", help="one for each line of the input")
    add("--target-encoding", metavar="NAME", help="of the targets (default: --encoding)")
    add("-o", "--output", default="-", metavar="FILE", help="default: stdout")
    add("--format", choices=("text", "jsonl"), default="text", help="jsonl has each token's too")
    add_input_flags(parser)
    add_hardware_flags(parser)


def run(flags: Namespace) -> None:
    options = checked_options(flags)
    with (
        LineReader(flags.input, flags.encoding) as sources,
        LineReader(flags.targets, flags.target_encoding or flags.encoding) as targets,
    ):
        is_regular_output(flags.output)
        # Reading the files through first finds a missing line now, and not after hours of work.
        are_files = sources.is_regular and targets.is_regular
        count = sum(1 for _ in _pairs(sources, targets)) if are_files else None
        generator = open_generator(flags, drafter="none")
        with unlogged():
            generator.check(options, (s for s, _ in _pairs(sources, targets)) if are_files else ())
        pairs, again = tee(_pairs(sources, targets))
        job = generator.submit((source for source, _ in pairs), options)
        with (
            LineWriter(flags.output) as writer,
            progress_bar(count, "line", hidden=writer.is_terminal) as bar,
        ):
            for scored in job.scores(target.text for _, target in again):
                if flags.format == "jsonl":
                    writer.write(json.dumps(asdict(scored)))
                else:
                    writer.write(f"{sum(scored.log_probs):.4f}\t{len(scored.log_probs)}")
                bar.update()


def _pairs(sources: LineReader, targets: LineReader) -> Iterator[tuple[Input, Input]]:
    for source, target in zip_longest(sources, targets):
        if source and target:
            yield parse_line(source[0], source[1], "text"), parse_line(target[0], target[1], "text")
        elif (extra := source or target) and extra[1].strip():  # blank lines may end a file
            longer, shorter = (sources, targets) if source else (targets, sources)
            raise SpecDecError(f"{longer.name} has a line {extra[0]}, and {shorter.name} does not")
