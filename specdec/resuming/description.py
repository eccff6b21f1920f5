"""The settings that must match for a run to resume."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from specdec.drafters.attached.checkpoint import CONFIG, WEIGHTS
from specdec.drafters.library import folder_of, users_drafters, users_drafters_for
from specdec.io.records import file_digest, sampled_digest
from specdec.loaders.opening import AnyCheckpoint, fairseq_file
from specdec.options import BATCHING, Options, flag


def describe_decoding(
    checkpoint: AnyCheckpoint,
    options: Options,
    drafter: str,
    digest_files: Callable[[Iterable[Path]], str] = file_digest,
    **settings: Any,
) -> dict[str, Any]:
    """Everything but the input that decides a run's outputs, keyed by the names used in errors."""
    named = {name: value for name, value in vars(options).items() if name not in BATCHING}
    if options.beta == 1 and not options.is_random:  # drafts cannot change the output
        del named["block_size"]
    else:
        file = fairseq_file(drafter)
        named["drafter"] = digest_files([file]) if file else drafter
    flags = {flag(name): value for name, value in (named | settings).items() if value is not None}
    if options.lossy_rule and (own := _users_drafters(checkpoint, drafter)):
        flags["choice of trained drafters (see `specdec drafters`)"] = own
    return {"model": digest_files(checkpoint.files()), **flags}


def _users_drafters(checkpoint: AnyCheckpoint, drafter: str) -> list[list[str]]:
    """The names and digests of those that `drafter` stands for. A name can be given anew."""
    folders = users_drafters()
    names = (
        [each.name for each in users_drafters_for(checkpoint)] if drafter == "auto" else [drafter]
    )
    return [
        [name, sampled_digest([folders[name] / CONFIG, folders[name] / WEIGHTS])]
        for name in names
        if name in folders and (drafter == "auto" or folder_of(name))
    ]
