"""Count an n-gram drafter from text like the model's output, or from distilled data."""

import sys
from argparse import ArgumentParser, Namespace
from contextlib import ExitStack
from pathlib import Path

from specdec.cli.flags import TEXT_FLAGS, add_fairseq_flags, add_file_flags, refuse_flags
from specdec.cli.loading import open_checkpoint
from specdec.errors import SpecDecError
from specdec.io.reading import LineReader
from specdec.io.writing import replacing
from specdec.options import check_whole_number

_HIGHEST_ORDER = 8


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="give it to --drafter")
    add("--order", type=int, default=2, metavar="N", help="default: 2, a bigram")
    add("--distilled", type=Path, metavar="DIR", help="count this output of `specdec distill`")
    add_file_flags(parser)
    add_fairseq_flags(parser)


def run(flags: Namespace) -> None:
    check_whole_number("order", flags.order, 1, _HIGHEST_ORDER)
    if flags.distilled:
        refuse_flags(flags, TEXT_FLAGS, "is for text, and --distilled holds token ids")
    with ExitStack() as files:
        reader = None if flags.distilled else LineReader(flags.input, flags.encoding)
        if reader:
            files.enter_context(reader)
        file = files.enter_context(replacing(flags.output))

        from specdec.model_files import check_outputs
        from specdec.training.distillation.folder import FinishedFolder, open_for_data
        from specdec.training.ngrams import distilled_outputs, outputs_in_text, write_ngrams

        if reader:
            checkpoint = open_checkpoint(flags)
            outputs = outputs_in_text(checkpoint, reader)
        else:
            data = FinishedFolder(flags.distilled)
            checkpoint = open_for_data(flags.model, data.path, data.dictionaries, flags.revision)
            outputs = distilled_outputs(checkpoint, data)
        check_outputs([flags.output], checkpoint, [])
        ngrams = write_ngrams(file, checkpoint, outputs, flags.order)
        if not ngrams.lines:
            raise SpecDecError(f"{reader.name if reader else flags.distilled} has no text")
    counted = f"{len(ngrams.keys[-1])} distinct {flags.order}-grams from {ngrams.lines} lines"
    print(f"specdec: {counted}; use it as --drafter {flags.output}", file=sys.stderr)
