"""Translate or summarize text, one example a line."""

import sys
from argparse import ArgumentParser, Namespace

from specdec.cli.flags import add_file_flags, add_generation_flags, checked_options
from specdec.errors import SpecDecError
from specdec.io.reading import LineReader
from specdec.io.writing import is_regular_output


def add_flags(parser: ArgumentParser) -> None:
    add, formats = parser.add_argument, ("text", "jsonl")
    add("-o", "--output", default="-", metavar="FILE", help="default: stdout")
    add("--format", choices=formats, default="text", help="jsonl has tokens and scores too")
    add("--input-format", choices=formats, default="text", help="jsonl: a row may have options")
    add("--target-prefix", metavar="TEXT", help="each output starts with this")
    add("--num-samples", type=int, metavar="N", help="with --sample: N outputs for each line")
    add("--trace", action="store_true", help="show what each pass drafted, accepted and rejected")
    add("--resume", action="store_true", help="continue an interrupted run with the same -o")
    add(
        "--on-error",
        choices=("stop", "empty"),
        default="stop",
        help="empty: report a bad line, give it an empty output and continue",
    )
    add_file_flags(parser)
    add_generation_flags(parser, nbest=True)


def run(flags: Namespace) -> None:
    # With --trace, lines go one at a time, so that the traces come in order.
    options = checked_options(flags, batch_size=1 if flags.trace else None)
    if flags.trace and options.has_beams:
        raise SpecDecError("--trace follows one draft at a time, so it cannot go with --beam")
    with LineReader(flags.input, flags.encoding, lenient=flags.on_error == "empty") as reader:
        writes_a_file = is_regular_output(flags.output)
        if flags.resume and not (writes_a_file and reader.is_regular):
            raise SpecDecError("--resume needs a regular file for both -i and -o")

        from specdec.cli.generation import Generation

        generation = Generation(flags, options, reader)
        summary = generation.run(writes_a_file)
    generation.show_warnings()
    print(f"specdec: {summary}", file=sys.stderr)
