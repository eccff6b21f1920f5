"""Give the command that trains a drafter, where one would pay and `auto` has none."""

import shlex
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

from specdec.api import Generator
from specdec.cli.flags import text_files
from specdec.errors import unlogged
from specdec.io.reading import Input
from specdec.options import Options, flag

# A larger batch on a CPU is bound by arithmetic, so that no drafter pays.
_LARGEST_PAYING_BATCH = 8
_MOST_LISTED = 4
_ANY_TEXT = [Input("", "Text.")]


def for_text(
    flags: Namespace, auto: Generator, options: Options, inputs: Sequence[Input]
) -> str | None:
    """For `tune`, whose options give the batch size."""
    is_batched = (options.batch_size or 1) > _LARGEST_PAYING_BATCH and not auto.backend.is_gpu
    if auto.is_tiny or is_batched or _has_one(auto, options, inputs):
        return None
    return _advice("this task", flags, _task_flags(auto, options))


def for_server(flags: Namespace, auto: Generator, options: Options) -> str | None:
    """If the flags name no task, clients may ask for any of the model's languages."""
    targets = auto.checkpoint.tasks.targets
    if auto.is_tiny or auto.drafter.name != "auto":
        return None
    if options.prefix or options.target_lang or len(targets) <= 1:
        if _has_one(auto, options, _ANY_TEXT):
            return None
        return _advice("this task", flags, _task_flags(auto, options))
    if len(targets) > _MOST_LISTED:
        if any(member.fits for member in auto.drafter.members):
            return None
        source = ["--source-lang", "CODE"] if auto.checkpoint.tasks.sources else []
        return _advice("any language", flags, [*source, "--target-lang", "CODE"])
    pairs = auto.checkpoint.tasks.prefixes or [(options.source_lang, each) for each in targets]
    tasks = [replace(options, source_lang=source, target_lang=target) for source, target in pairs]
    if lacking := [each for each in tasks if not _has_one(auto, each, _ANY_TEXT)]:
        languages = " or ".join(dict.fromkeys(str(each.target_lang) for each in lacking))
        return _advice(languages, flags, _task_flags(auto, lacking[0]))
    return None


def _has_one(auto: Generator, options: Options, inputs: Sequence[Input]) -> bool:
    with unlogged():
        return any(auto.drafters_for(inputs, options).values())


def _task_flags(auto: Generator, options: Options) -> list[str]:
    with unlogged():
        return auto.task(options).flags


def _advice(what: str, flags: Namespace, task: list[str]) -> str:
    named = text_files(flags).named() | ({"revision": flags.revision} if flags.revision else {})
    files = [word for name, value in named.items() for word in (flag(name), str(value))]
    command = ["specdec", "train", flags.model, "-i", "YOUR_TEXT", *task, *files, "--minutes", "10"]
    return (
        f"There is no trained drafter for {what}, and one is likely to be faster. This makes one "
        f"from text like yours, and `auto` then finds it: {shlex.join(command)}"
    )
