"""The settings that must match for a run to resume."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from specdec.io.records import file_digest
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
    return {"model": digest_files(checkpoint.files()), **flags}
