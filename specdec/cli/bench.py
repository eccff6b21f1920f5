"""Time specdec beside transformers and CTranslate2, on your own text and machine."""

import json
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from itertools import islice

from specdec.cli.console import progress_bar
from specdec.cli.flags import (
    add_beam_flags,
    add_decoding_flags,
    add_input_flags,
    add_sampling_flags,
    checked_options,
    refuse_flags,
    text_files,
)
from specdec.cli.loading import open_generator
from specdec.cli.references import add_yardstick_flags, check_reference_flags, read_yardstick
from specdec.errors import SpecDecError
from specdec.evaluation.bench import ASSISTED, PEERS
from specdec.io.reading import LineReader, parse_line
from specdec.io.writing import LineWriter
from specdec.options import Options, check_whole_number

_USUAL_SWEEP = (1, 4, 16)


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--drafter", action="append", metavar="NAME", help="can be repeated (default: auto)")
    add(
        "--peers",
        nargs="*",
        choices=[*PEERS, ASSISTED],
        help=f"default: those installed, without transformers' {ASSISTED} generation",
    )
    add("--limit", type=int, metavar="N", help="use only the first N lines")
    add("--repeats", type=int, default=1, metavar="N", help="times to go through the lines")
    add("--sweep", type=int, nargs="*", metavar="N", help="more batch sizes (--report: 1 4 16)")
    add("--json", metavar="FILE", help="write the report as JSON too; - prints only the JSON")
    add("--report", metavar="FILE", help="write an HTML page too, with plots and traces")
    add_yardstick_flags(parser, "to score each system")
    add_input_flags(parser)
    add_beam_flags(parser)
    add_sampling_flags(parser)
    add_decoding_flags(parser, batch_default="1")


def run(flags: Namespace) -> None:
    options, relaxed = _checked_options(flags)
    _check_own_flags(flags)
    with ExitStack() as stack:
        reader = stack.enter_context(LineReader(flags.input, flags.encoding))
        lines = islice(reader, None if flags.reference else flags.limit)
        inputs = [parse_line(number, line, "text") for number, line in lines]
        yardstick = read_yardstick(flags, reader.name, inputs) if flags.reference else None
        writers = {
            path: stack.enter_context(LineWriter(path))
            for path in dict.fromkeys(["-", flags.json, flags.report])
            if path is not None
        }

        from specdec.evaluation.bench.report import format_table, make_report
        from specdec.evaluation.bench.run import Benchmark
        from specdec.evaluation.harness.ours import setup_like
        from specdec.model_files import check_outputs

        plain, drafters = open_generator(flags, drafter="none"), flags.drafter or ["auto"]
        setup = setup_like(plain, flags.model, options, flags.threads, text_files(flags))
        benchmark = Benchmark(plain, setup, inputs[: flags.limit], drafters, flags.peers, relaxed)
        check_outputs(writers, plain.checkpoint, drafters)
        sweep = _sweep(flags, len(benchmark.sources), benchmark.batch_size)
        by_size = benchmark.measure(flags.repeats, sweep, progress_bar)
        report = make_report(benchmark, by_size, reader.name, yardstick, bool(flags.report))
        if "-" not in (flags.json, flags.report):
            writers["-"].write(format_table(report))
        if flags.json is not None:
            writers[flags.json].write(json.dumps(report, indent=2))
        if flags.report is not None:
            from specdec.evaluation.bench.page import render_page

            writers[flags.report].write(render_page(report))


def _checked_options(flags: Namespace) -> tuple[Options, Options | None]:
    """The options to time. With both --beam and --beta, also return those of relaxed acceptance."""
    if (flags.beam or 1) < 2 or (flags.beta or 1) < 2:
        return checked_options(flags, batch_size=1), None
    beams = checked_options(Namespace(**vars(flags) | {"beta": None, "tau": None}), batch_size=1)
    named = vars(beams.without_beams()) | {"beta": flags.beta, "tau": flags.tau}
    return beams, Options(**named)


def _check_own_flags(flags: Namespace) -> None:
    check_whole_number("limit", flags.limit, 1)
    check_whole_number("repeats", flags.repeats, 1)
    for size in flags.sweep or ():
        check_whole_number("sweep", size, 1)
    if (flags.nbest or 1) > 1:
        raise SpecDecError("the benchmark times the best output alone, so it takes no --nbest")
    check_reference_flags(flags)
    if not flags.reference:
        refuse_flags(flags, ["metric", "tokenize"], "needs references: give them with -r")


def _sweep(flags: Namespace, inputs: int, main_size: int) -> list[int]:
    if flags.sweep and max(flags.sweep) > inputs:
        raise SpecDecError(f"--sweep {max(flags.sweep)} is more than the {inputs} inputs")
    usual = [size for size in _USUAL_SWEEP if flags.report and size <= inputs]
    return sorted(set(usual if flags.sweep is None else flags.sweep) - {main_size})
