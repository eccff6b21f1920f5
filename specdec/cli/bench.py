"""Time specdec beside transformers and CTranslate2, on your own text and machine."""

import json
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from itertools import islice

from specdec.cli.console import progress_bar
from specdec.cli.flags import (
    add_decoding_flags,
    add_input_flags,
    add_sampling_flags,
    checked_options,
    text_files,
)
from specdec.evaluation.systems import ASSISTED, PEERS
from specdec.options import check_whole_number
from specdec.text.inputs import parse_line
from specdec.text.reading import LineReader
from specdec.text.writing import LineWriter


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--drafter", action="append", metavar="NAME", help="can be repeated (default: copy)")
    add(
        "--peers",
        nargs="*",
        choices=[*PEERS, ASSISTED],
        help=f"default: those installed, without transformers' {ASSISTED} generation",
    )
    add("--limit", type=int, metavar="N", help="use only the first N lines")
    add("--repeats", type=int, default=1, metavar="N", help="times to go through the lines")
    add("--json", metavar="FILE", help="write the report as JSON too; - prints it for the table")
    add_input_flags(parser)
    add_sampling_flags(parser)
    add_decoding_flags(parser, batch_default="1")


def run(flags: Namespace) -> None:
    options = checked_options(flags)
    check_whole_number("limit", flags.limit, 1)
    check_whole_number("repeats", flags.repeats, 1)
    with ExitStack() as stack:
        reader = stack.enter_context(LineReader(flags.input, flags.encoding))
        inputs = [parse_line(number, line, "text") for number, line in islice(reader, flags.limit)]
        writers = {
            path: stack.enter_context(LineWriter(path, reader.stat))
            for path in ("-", flags.json)
            if path is not None
        }

        from specdec.evaluation.benchmark import measure, plan_benchmark
        from specdec.evaluation.report import make_report
        from specdec.evaluation.table import format_table

        plan = plan_benchmark(
            flags.model,
            inputs,
            options,
            drafters=flags.drafter or ["copy"],
            peers=flags.peers,
            device=flags.device,
            dtype=flags.dtype,
            threads=flags.threads,
            text_files=text_files(flags),
        )
        with progress_bar(len(plan.batches) * flags.repeats, "batch") as bar:
            measurements = measure(plan, flags.repeats, on_batch=bar.update)
        report = make_report(plan, measurements, reader.name)
        if flags.json != "-":
            writers["-"].write(format_table(report))
        if flags.json is not None:
            writers[flags.json].write(json.dumps(report, indent=2))
