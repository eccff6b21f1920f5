"""Count an n-gram drafter from text like the model's output, or from distilled data."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from specdec.cli.flags import add_fairseq_flags, add_file_flags, refuse_text_flags, text_files
from specdec.errors import SpecDecError
from specdec.io.reading import LineReader
from specdec.io.writing import replacing
from specdec.options import check_whole_number

if TYPE_CHECKING:
    from specdec.loaders.opening import AnyCheckpoint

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
        refuse_text_flags(flags, "--distilled", ["encoding"])
    with ExitStack() as files:
        reader = None if flags.distilled else LineReader(flags.input, flags.encoding)
        if reader:
            files.enter_context(reader)
        file = files.enter_context(replacing(flags.output))

        from specdec.cli.loading import check_outputs
        from specdec.drafters.ngram import Ngrams, serialized
        from specdec.loaders.fairseq.data_bin import digest

        checkpoint, outputs = _open(flags, reader)
        check_outputs([flags.output], checkpoint, [])
        target = checkpoint.dictionaries()[1]
        ngrams = Ngrams.count(outputs, flags.order, len(target))
        if not ngrams.lines:
            raise SpecDecError(f"{reader.name if reader else flags.distilled} has no text")
        file.write(serialized(ngrams, digest([target])))
    counted = f"{len(ngrams.keys[-1])} distinct {flags.order}-grams from {ngrams.lines} lines"
    print(f"specdec: {counted}; use it as --drafter {flags.output}", file=sys.stderr)


def _open(flags: Namespace, reader: LineReader | None) -> tuple[AnyCheckpoint, Iterator[list[int]]]:
    from specdec.loaders.opening import open_verifier
    from specdec.training.distillation.folder import (
        FinishedFolder,
        distilled_outputs,
        open_for_data,
        outputs_in_text,
    )

    if reader:
        checkpoint = open_verifier(flags.model, text_files(flags), flags.revision)
        return checkpoint, outputs_in_text(checkpoint, reader)
    folder = FinishedFolder(flags.distilled)
    checkpoint = open_for_data(flags.model, folder.path, folder.dictionaries, flags.revision)
    return checkpoint, distilled_outputs(checkpoint, folder)
