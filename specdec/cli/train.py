"""Train a drafter for a model, from source text, in the time that you give it."""

from __future__ import annotations

import math
import time
from argparse import ArgumentParser, BooleanOptionalAction, Namespace
from dataclasses import fields
from pathlib import Path
from typing import Any

from specdec.cli.flags import (
    TEXT_FLAGS,
    add_model_flags,
    add_model_name,
    add_source_flags,
    checked_options,
    refuse_flags,
)
from specdec.documents.formats import FORMATS
from specdec.errors import SpecDecError
from specdec.options import Options, flag
from specdec.training.attached.settings import Settings, Sizes

_FOR_TEXT = (*TEXT_FLAGS, "format", "column", "keep_states", *(f.name for f in fields(Options)))
# Decoding has a block size and a seed too, so the training flags are stored under this prefix.
OWN = "training_"


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_model_name(parser)
    add("-i", "--input", default="-", metavar="PATH", help="lines, a document or a folder of them")
    about = "default: SPECDEC_HOME, where `auto` finds it; run again to resume"
    add("-o", "--output", type=Path, metavar="DIR", help=about)
    add("--minutes", type=float, default=60, metavar="N", help="total time (default: 60)")
    add("--valid", metavar="PATH", help="dev text (default: hold out some of -i)")
    add("--format", choices=["lines", *FORMATS], help="default: by each file's extension")
    add(
        "--column", action="append", metavar="NAME", help="of a CSV or TSV file; repeat it for more"
    )
    add("--encoding", metavar="NAME", help="of the input (default: what it declares, or UTF-8)")
    add("--distilled", type=Path, metavar="DIR", help="train on this output of `specdec distill`")
    about = "a trained drafter to go on from, or none (default: a related one that ships)"
    add("--start-from", metavar="DRAFTER", help=about)
    add("--keep-states", action=BooleanOptionalAction, help="store the verifier's states (default)")
    add("--keep-work", action="store_true", help="leave the data and checkpoints in DIR/work")
    add_source_flags(parser)
    add_model_flags(parser, "up to 64, in distillation", "int8 where that is faster")
    parser.set_defaults(dtype=None)
    for title, group in (("sizes of a new drafter", Sizes), ("optimization", Settings)):
        add = parser.add_argument_group(title).add_argument
        for each in fields(group):
            kind, about = each.metadata["kind"], each.metadata["about"]
            how: dict[str, Any] = {"action": BooleanOptionalAction}
            if kind is not bool:
                how = {"type": kind, "metavar": "N" if kind is int else "X"}
                about += f" (default: {each.default:g})" if each.default is not None else ""
            add(flag(each.name), dest=OWN + each.name, help=about, **how)


def given(flags: Namespace, group: type[Sizes | Settings]) -> dict[str, Any]:
    named = ((each.name, vars(flags)[OWN + each.name]) for each in fields(group))
    return {name: value for name, value in named if value is not None}


def run(flags: Namespace) -> None:
    began = time.monotonic()
    options = checked_options(flags)
    if not (math.isfinite(flags.minutes) and flags.minutes > 0):
        raise SpecDecError(f"--minutes must be a number above 0, not {flags.minutes:g}")
    if flags.distilled:
        refuse_flags(flags, _FOR_TEXT, "is for text, and --distilled is distilled already")

    from specdec.cli.training import train

    sizes, settings = given(flags, Sizes), given(flags, Settings)
    train(flags, options, sizes, settings, _command(flags), began)


def _command(flags: Namespace) -> list[str]:
    """The command line for the model card, with each path shortened to its file name."""
    from specdec.loaders.identity import portable_name

    paths = ("input", "valid", "distilled", "output", "source_dict", "target_dict", "bpe_model")
    parser = ArgumentParser()
    add_flags(parser)
    model = portable_name(flags.model)
    words = ["specdec", "train", model]
    for name, default in vars(parser.parse_args(["MODEL"])).items():
        value, name = vars(flags)[name], name.removeprefix(OWN)
        if name == "model" or (value == default and name != "minutes"):
            continue
        if isinstance(value, bool):
            words.append(flag(name if value else f"no_{name}"))
        elif name == "column":
            words += [word for column in value for word in (flag(name), column)]
        elif isinstance(value, list):
            words += [flag(name), *(str(item).strip("[]").replace(" ", "") for item in value)]
        elif name == "start_from":
            words += [flag(name), portable_name(value)]
        elif name in paths:
            words += [flag(name), Path(value).absolute().name]
        else:
            words += [flag(name), f"{value:g}" if isinstance(value, float) else str(value)]
    return words
