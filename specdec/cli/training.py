"""A run of `specdec train`: open the model and the text, find the folder, and run the stages."""

import os
import sys
from argparse import Namespace
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from tqdm import tqdm

from specdec.api import Generator
from specdec.cli.console import progress_bar
from specdec.cli.files import checked_inputs
from specdec.cli.loading import open_checkpoint, open_generator
from specdec.io.privacy import made_from
from specdec.io.records import file_digest
from specdec.loaders.identity import portable_name
from specdec.options import BATCHING, Options, flag
from specdec.resuming.parts import Shard
from specdec.training.distillation.folder import open_for_data, warn_of_another_teacher
from specdec.training.library import folder_for, make_users_folder
from specdec.training.pipeline.card import Provenance
from specdec.training.pipeline.distilled import Distilled
from specdec.training.pipeline.plan import fastest_dtype
from specdec.training.pipeline.run import Training, Wanted
from specdec.training.pipeline.text import TextReader, files_in, task_of
from specdec.training.pipeline.trial import advice
from specdec.training.pipeline.workspace import Workspace


def train(
    flags: Namespace,
    options: Options,
    sizes: dict[str, Any],
    settings: dict[str, Any],
    command: list[str],
    began: float,
) -> None:
    shard = Shard.from_environment()
    work = flags.output and Workspace(flags.output)
    if data := flags.distilled and Distilled(flags.distilled):
        checkpoint = open_for_data(flags.model, data.path, data.dictionaries, flags.revision)
        warn_of_another_teacher(data.path, checkpoint)
    else:
        checkpoint = open_checkpoint(flags)

    def opened(dtype: str | None) -> Generator:
        own = Namespace(**vars(flags) | {"dtype": dtype or "float32"})
        return open_generator(own, checkpoint, "none", shard.local_rank)

    def tell(message: str) -> None:
        if shard.rank == 0:
            tqdm.write(f"specdec: {message}", file=sys.stderr)

    generator = opened(flags.dtype)
    generator.check(options, cuts=True)
    with ExitStack() as stack:
        paths = [] if data else [flags.input, *filter(None, [flags.valid])]
        how = flags.format, flags.column or (), flags.encoding
        texts = list(map(TextReader(checkpoint, options, stack, *how).open, paths))
        task = generator.task(data.options) if data else task_of(texts[0], generator, options)
        in_folders = (
            file for path in paths if os.path.isdir(path) for file in files_in(Path(path))
        )
        stack.enter_context(made_from([*checked_inputs(flags), *map(os.stat, in_folders)]))

        if not work:
            folder = folder_for(checkpoint, task)
            work = Workspace(folder, f"delete it by `specdec drafters remove {folder.name}`")
        dtype = flags.dtype or work.earlier_flag("--dtype") or fastest_dtype(generator)
        training = Training(
            generator := opened(dtype),
            Wanted(task, flags.start_from, sizes, settings),
            work,
            shard,
            60 * flags.minutes,
            began,
            tell,
            partial(progress_bar, hidden=shard.local_rank > 0),
        )
        generator.load_weights()
        deciding = ["minutes", "tokenizer", "start_from", *vars(options).keys() - set(BATCHING)]
        this_run = {flag(name): vars(flags).get(name) for name in deciding} | {"--dtype": dtype}
        this_run["model"] = model_digest = file_digest(checkpoint.files())
        this_run["input"] = data.run if data else [text.digest for text in texts]
        if not flags.output:
            make_users_folder()

        with work.claimed(shard, this_run):
            if not data:
                stored = {"dtype": dtype, "keep_states": flags.keep_states is not False or None}
                dev = texts[1] if flags.valid else None
                data = training.distill(texts[0], dev, options, stored, model_digest)
            drafter, updates = training.train(data)
            if shard.rank > 0:
                return
            origin = Provenance(
                portable_name(str(flags.distilled or flags.input)), command, updates
            )
            trial = training.finish(data, drafter, origin)
            sentences = advice(trial, data.lines, training.spare_lines)
    if not flags.keep_work:
        work.remove()
    print(f"{flags.output or drafter.name}: {trial}")
    if sentences:
        tell(" ".join(sentences))
    if not flags.output:
        tell(f"`auto` now finds it, for {task}. It is in {work.output}")
