"""Train an attached drafter for a model, from source text, in the time that you give it."""

from __future__ import annotations

import math
import os
import shlex
import sys
import time
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from contextlib import ExitStack
from dataclasses import fields
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tqdm import tqdm

from specdec.cli.console import progress_bar
from specdec.cli.flags import (
    TEXT_FLAGS,
    add_input_flags,
    add_model_flags,
    checked_options,
    refuse_flags,
)
from specdec.cli.loading import open_checkpoint, open_generator
from specdec.errors import SpecDecError, failing_as, missing_fairseq
from specdec.io.reading import LineReader
from specdec.options import BATCHING, Options, flag

_FOR_TEXT = (*TEXT_FLAGS, "keep_states", *(field.name for field in fields(Options)))
_PATHS = ("input", "valid", "distilled", "output", "source_dict", "target_dict", "bpe_model")


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("-o", "--output", type=Path, required=True, metavar="DIR", help="run again to resume")
    add("--minutes", type=float, default=60, metavar="N", help="total time (default: 60)")
    add("--valid", metavar="FILE", help="dev text (default: hold out some lines of -i)")
    add("--distilled", type=Path, metavar="DIR", help="train on this output of `specdec distill`")
    add(
        "--start-from", metavar="DRAFTER", help="go on from a trained drafter, which is far quicker"
    )
    add("--keep-states", action=BooleanOptionalAction, help="store the verifier's states (default)")
    add("--keep-work", action="store_true", help="leave the data, checkpoints and log in DIR/work")
    add(
        "--fairseq-args", default="", metavar="TEXT", help="for fairseq-train: --fairseq-args=--amp"
    )
    add_input_flags(parser)
    add_model_flags(parser, batch_default="up to 64, in distillation")


def run(flags: Namespace) -> None:
    began = time.monotonic()
    options = checked_options(flags)
    if not (math.isfinite(flags.minutes) and flags.minutes > 0):
        raise SpecDecError(f"--minutes must be a number above 0, not {flags.minutes:g}")
    with failing_as("cannot read --fairseq-args", ValueError):
        more_flags = shlex.split(flags.fairseq_args)
    if flags.distilled:
        refuse_flags(flags, _FOR_TEXT, "is for text, and --distilled is distilled already")
    if os.pathsep in (data := str((flags.distilled or flags.output).absolute())):
        raise SpecDecError(f"fairseq would split the path {data} at its {os.pathsep!r}")
    if find_spec("fairseq") is None:
        raise missing_fairseq()
    with ExitStack() as stack:
        names = [] if flags.distilled else [flags.input, *filter(None, [flags.valid])]
        readers = [stack.enter_context(LineReader(name, flags.encoding)) for name in names]
        _train(flags, options, more_flags, readers, began)


def _train(
    flags: Namespace,
    options: Options,
    more_flags: list[str],
    readers: list[LineReader],
    began: float,
) -> None:
    from specdec.io.records import file_digest
    from specdec.loaders.identity import portable_name
    from specdec.resuming.parts import Shard
    from specdec.training.distillation.folder import open_for_data, warn_of_another_teacher
    from specdec.training.pipeline.card import Provenance
    from specdec.training.pipeline.plan import Text
    from specdec.training.pipeline.run import Training
    from specdec.training.pipeline.trainer import Distilled
    from specdec.training.pipeline.trial import advice
    from specdec.training.pipeline.workspace import Workspace

    shard, work = Shard.from_environment(), Workspace(flags.output)
    if data := flags.distilled and Distilled(flags.distilled):
        checkpoint = open_for_data(flags.model, data.path, data.dictionaries, flags.revision)
        warn_of_another_teacher(data.path, checkpoint)
    else:
        checkpoint = open_checkpoint(flags)
    generator = open_generator(flags, checkpoint, "none", shard.local_rank)

    def tell(message: str) -> None:
        if shard.rank == 0:
            tqdm.write(f"specdec: {message}", file=sys.stderr)

    progress, seconds = partial(progress_bar, hidden=shard.local_rank > 0), 60 * flags.minutes
    training = Training(generator, work, shard, seconds, began, tell, progress, flags.start_from)
    generator.check(options, cuts=True)
    texts = [Text(reader, checkpoint) for reader in readers]
    generator.load_weights()
    deciding = ["minutes", "dtype", "tokenizer", "start_from"]
    deciding += vars(options).keys() - set(BATCHING)
    this_run = {flag(name): vars(flags).get(name) for name in deciding}
    this_run["model"] = model_digest = file_digest(checkpoint.files())
    this_run["input"] = data.run if data else [text.digest for text in texts]
    with work.claimed(shard, this_run):
        if not data:
            settings = {"dtype": flags.dtype, "keep_states": flags.keep_states is not False or None}
            dev = texts[1] if flags.valid else None
            data = training.distill(texts[0], dev, options, settings, model_digest)
        used_flags = training.train(data, more_flags)
        if shard.rank > 0:
            return
        origin = portable_name(str(flags.distilled or flags.input))
        command = _command(flags)
        trial = training.finish(data, Provenance(origin, command, used_flags))
        lines, held_out = data.lines, 0 if flags.valid else len(data.held_out_sources)
    if not flags.keep_work:
        work.remove()
    print(f"{flags.output}: {trial}")
    spare_lines = texts[0].count - lines - held_out if texts else None
    if sentences := advice(trial, lines, spare_lines, training.starting_points()):
        tell(" ".join(sentences))


def _command(flags: Namespace) -> list[str]:
    """The command line for the model card, with each path shortened to its file name."""
    from specdec.loaders.identity import portable_name

    parser = ArgumentParser()
    add_flags(parser)
    model = portable_name(flags.model)
    words = ["specdec", "train", model]
    given: dict[str, Any] = vars(flags)
    for name, default in vars(parser.parse_args([model, "-o", ""])).items():
        value = given[name]
        if name == "model" or (value == default and name not in ("minutes", "output")):
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif isinstance(value, list):
            words += [flag(name), *(str(item).strip("[]").replace(" ", "") for item in value)]
        elif name == "fairseq_args":  # without the =, its value would be parsed as our flag
            words.append(f"{flag(name)}={value}")
        elif name == "start_from":
            words += [flag(name), portable_name(value)]
        elif name in _PATHS:
            words += [flag(name), Path(value).absolute().name]
        else:
            words += [flag(name), f"{value:g}" if isinstance(value, float) else str(value)]
    return words
