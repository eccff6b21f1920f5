"""Decode a corpus with the verifier, into data that fairseq-train reads."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from specdec.cli.console import progress_bar
from specdec.cli.flags import (
    add_beam_flags,
    add_decoding_flags,
    add_input_flags,
    checked_options,
    refuse_text_flags,
    text_files,
)
from specdec.errors import SpecDecError
from specdec.io.reading import LineReader
from specdec.options import Options, check_whole_number

if TYPE_CHECKING:
    from specdec.loaders.opening import AnyCheckpoint
    from specdec.training.distillation.corpora import Corpus

_BATCH_SIZE = 64


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="run again to resume")
    add("--data-bin", type=Path, metavar="DIR", help="distill its sources instead of -i")
    add("--valid", metavar="FILE", help="dev text for -i (default: hold out its last lines)")
    add(
        "--drafter",
        default="none",
        metavar="NAME",
        help="none (default), auto, copy, self or a model",
    )
    add("--part-size", type=int, default=2048, metavar="N", help="lines saved at a time")
    add("--keep-states", action=BooleanOptionalAction, help="store states for an attached drafter")
    add_input_flags(parser)
    add_beam_flags(parser)
    add_decoding_flags(parser, batch_default=str(_BATCH_SIZE))


def run(flags: Namespace) -> None:
    options = checked_options(flags)
    options = replace(options, batch_size=options.batch_size or _BATCH_SIZE)
    check_whole_number("part_size", flags.part_size, 1)
    if flags.keep_states and options.outputs_each > 1:
        raise SpecDecError("--keep-states stores one output for each line, so it takes no --nbest")
    with ExitStack() as files:
        if flags.data_bin:
            checkpoint, corpus = _open_data_bin(flags)
            options = replace(
                options, source_lang=None, target_lang=None
            )  # they chose the direction
        else:
            checkpoint, corpus = _open_text(flags, files)
        _distill(flags, options, checkpoint, corpus)


def _open_text(flags: Namespace, files: ExitStack) -> tuple[AnyCheckpoint, Corpus]:
    train = files.enter_context(LineReader(flags.input, flags.encoding))
    valid = files.enter_context(LineReader(flags.valid, flags.encoding)) if flags.valid else None

    from specdec.loaders.opening import open_verifier
    from specdec.training.distillation.corpora import text_corpus

    checkpoint = open_verifier(flags.model, text_files(flags), flags.revision)
    return checkpoint, text_corpus(checkpoint, train, valid)


def _open_data_bin(flags: Namespace) -> tuple[AnyCheckpoint, Corpus]:
    refuse_text_flags(flags, "--data-bin", ["valid", "encoding", "prefix"])

    from specdec.training.distillation.corpora import open_data_bin

    return open_data_bin(
        flags.data_bin, flags.model, flags.source_lang, flags.target_lang, flags.revision
    )


def _distill(flags: Namespace, options: Options, checkpoint: AnyCheckpoint, corpus: Corpus) -> None:
    from specdec.drafters.choice import choose_drafter
    from specdec.engine.engine import Engine
    from specdec.io.parts import Shard, claimed
    from specdec.loaders.opening import warn_of_unapplied_settings
    from specdec.model.backend import Backend, choose_device
    from specdec.preprocess import Preprocessor
    from specdec.training.distillation.run import describe_run, distill_parts, open_folder

    shard = Shard.from_environment()
    backend = Backend.choose(
        choose_device(flags.device, flags.dtype, shard.local_rank), flags.dtype
    )
    # Check the options first: once the folder is open, it accepts no others.
    preprocessor = Preprocessor(checkpoint, options, cuts=True)
    drafter = choose_drafter(flags.drafter, checkpoint)
    drafter.check(options)
    settings = {name: vars(flags)[name] or None for name in ("dtype", "tokenizer", "keep_states")}
    described = describe_run(checkpoint, corpus, options, flags.drafter, **settings)
    with claimed(flags.output, shard, flags.output):
        folder = open_folder(flags.output, checkpoint, corpus, options, described, flags.part_size)
        parts = folder.share(shard)
        lines = sum(len(part.examples) for part in parts)
        if parts:
            engine = Engine.load(checkpoint, drafter, backend, flags.threads)
            warn_of_unapplied_settings(checkpoint, options)
            with progress_bar(lines, "line", hidden=shard.local_rank > 0) as bar:
                distill_parts(parts, corpus, folder, preprocessor, engine, bar.update)
        state = "is ready for fairseq-train" if folder.finish() else "waits for the other processes"
    total = sum(map(len, corpus.splits.values()))
    lossy = ", with relaxed acceptance (lossy)" if options.beta > 1 else ""
    print(
        f"specdec: {lines} of {total} lines decoded{lossy}; {flags.output} {state}", file=sys.stderr
    )
