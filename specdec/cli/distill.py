"""Decode a corpus with the verifier, into data that fairseq-train reads."""

import sys
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from specdec.cli.console import progress_bar
from specdec.cli.flags import (
    TEXT_FLAGS,
    add_beam_flags,
    add_decoding_flags,
    add_input_flags,
    checked_options,
    refuse_flags,
)
from specdec.cli.loading import open_checkpoint, open_generator
from specdec.errors import SpecDecError
from specdec.io.reading import LineReader
from specdec.options import Options, check_whole_number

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
    options = checked_options(flags, batch_size=_BATCH_SIZE)
    check_whole_number("part_size", flags.part_size, 1)
    if flags.keep_states and options.outputs_each > 1:
        raise SpecDecError("--keep-states stores one output for each line, so it takes no --nbest")
    if flags.data_bin:
        refuse_flags(flags, ["prefix", *TEXT_FLAGS], "is for text, and --data-bin holds token ids")
    with ExitStack() as files:
        names = [] if flags.data_bin else [flags.input, *filter(None, [flags.valid])]
        _distill(
            flags, options, [files.enter_context(LineReader(n, flags.encoding)) for n in names]
        )


def _distill(flags: Namespace, options: Options, readers: list[LineReader]) -> None:
    from specdec.resuming.parts import Shard, claimed
    from specdec.training.distillation.corpora import open_data_bin, text_corpus
    from specdec.training.distillation.run import Distillation

    if flags.data_bin:
        languages = flags.source_lang, flags.target_lang
        checkpoint, corpus = open_data_bin(flags.data_bin, flags.model, *languages, flags.revision)
        options = replace(options, source_lang=None, target_lang=None)  # used for the direction
    else:
        checkpoint = open_checkpoint(flags)
        corpus = text_corpus(checkpoint, *readers)
    shard = Shard.from_environment()
    generator = open_generator(flags, checkpoint, gpu=shard.local_rank)
    # Check the options first: a folder that has been opened accepts no other options.
    distillation = Distillation(generator, corpus, options)
    settings = {name: vars(flags)[name] or None for name in ("dtype", "tokenizer", "keep_states")}
    with claimed(flags.output, shard, flags.output):
        folder = distillation.open_folder(flags.output, flags.part_size, flags.drafter, **settings)
        parts = folder.share(shard)
        lines = sum(len(part.examples) for part in parts)
        if parts:
            generator.load_weights(options)
            with progress_bar(lines, "line", hidden=shard.local_rank > 0) as bar:
                distillation.decode(folder, parts, bar.update)
        state = "is ready for fairseq-train" if folder.finish() else "waits for the other processes"
    total = sum(map(len, corpus.splits.values()))
    used = f", {drafters}" if parts and (drafters := generator.drafters_used()) else ""
    lossy = f"{used}, with relaxed acceptance (lossy)" if options.beta > 1 else ""
    print(
        f"specdec: {lines} of {total} lines decoded{lossy}; {flags.output} {state}", file=sys.stderr
    )
