"""Find the fastest drafter, block size and acceptance rule for your text and machine."""

import math
from argparse import ArgumentParser, Namespace
from itertools import islice

from specdec.cli.console import progress_bar
from specdec.cli.flags import (
    add_input_flags,
    add_model_flags,
    add_sampling_flags,
    checked_options,
    refuse_flags,
)
from specdec.cli.loading import open_generator
from specdec.cli.references import add_yardstick_flags, check_reference_flags, read_yardstick
from specdec.errors import SpecDecError
from specdec.io.reading import LineReader, parse_line
from specdec.io.writing import LineWriter
from specdec.options import Options, check_whole_number

_TIMED_LINES, _TIMED_BATCHES = 20, 12


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--drafter",
        action="extend",
        nargs="+",
        metavar="NAME",
        help="default: those that auto chooses among",
    )
    add(
        "--block-size",
        action="extend",
        nargs="+",
        type=int,
        dest="block_sizes",
        metavar="K",
        help="the sizes to try (default: 1 2 3 5 8 11, and the adaptive draft length)",
    )
    add("--timed-lines", type=int, metavar="N", help="default: 20, and at least 12 batches")
    add(
        "--max-drop", type=float, metavar="D", help="pick --beta and --tau, losing at most D points"
    )
    add_yardstick_flags(parser, "for --max-drop")
    add_input_flags(parser)
    add_sampling_flags(parser)
    add_model_flags(parser, batch_default="1")


def run(flags: Namespace) -> None:
    options = checked_options(flags, batch_size=1)
    _check_own_flags(flags, options)
    timed_lines = flags.timed_lines or max(_TIMED_LINES, _TIMED_BATCHES * (flags.batch_size or 1))
    with LineReader(flags.input, flags.encoding) as reader:
        lines = (parse_line(number, line, "text") for number, line in reader)
        timed = islice((given for given in lines if given.text.strip()), timed_lines)
        inputs = list(lines if flags.reference else timed)
    yardstick = read_yardstick(flags, reader.name, inputs)

    from specdec.cli.suggestion import for_text
    from specdec.evaluation.tuning.run import Tuning

    plain, names = open_generator(flags, drafter="none"), flags.drafter or ["auto"]
    tuning = Tuning(plain, names, options, flags.block_sizes, inputs, timed_lines, progress_bar)
    suggestion = for_text(flags, tuning.auto, options, tuning.sample)
    with LineWriter("-") as writer:
        for index, paragraph in enumerate(tuning.run(yardstick, flags.max_drop, suggestion)):
            writer.write(f"\n{paragraph}" if index else paragraph)


def _check_own_flags(flags: Namespace, options: Options) -> None:
    check_whole_number("timed_lines", flags.timed_lines, 1)
    check_reference_flags(flags)
    if set(flags.drafter or []) == {"none"}:
        raise SpecDecError("--drafter none is what the others are compared with: name another")
    if flags.max_drop is None:
        refuse_flags(flags, ["reference", "metric", "tokenize"], "needs --max-drop")
        return
    if not (math.isfinite(flags.max_drop) and flags.max_drop >= 0):
        raise SpecDecError(f"--max-drop must be a number, 0 or more, not {flags.max_drop:g}")
    if not flags.reference:
        raise SpecDecError("--max-drop needs references: give them with -r")
    if options.sample:
        raise SpecDecError("--max-drop picks --beta and --tau, which cannot go with --sample")
