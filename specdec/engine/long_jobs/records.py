"""What a run was started with, so that it goes on only as itself."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from specdec.errors import SpecDecError
from specdec.loaders.opening import AnyCheckpoint, fairseq_file
from specdec.options import BATCHING, Options, flag
from specdec.text.writing import replacing


def file_digest(paths: Iterable[Path]) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()


def describe_decoding(
    checkpoint: AnyCheckpoint, options: Options, drafter: str, **settings: Any
) -> dict[str, Any]:
    """All but the input that decides the outputs, by the names that an error would give it."""
    named = {name: value for name, value in vars(options).items() if name not in BATCHING}
    if options.beta == 1 and not options.is_random:  # drafts change nothing but the time
        del named["block_size"]
    else:
        file = fairseq_file(drafter)
        named["drafter"] = file_digest([file]) if file else drafter
    flags = {flag(name): value for name, value in (named | settings).items() if value is not None}
    return {"model": file_digest(checkpoint.files()), **flags}


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")


def check_same_run(
    folder: Path, stored: dict[str, Any], run: Mapping[str, Any], way_out: str = "give a new folder"
) -> None:
    wanted = json.loads(json.dumps(run))
    if changed := sorted(k for k in stored | wanted if stored.get(k) != wanted.get(k)):
        # The cause, and not what follows from it.
        changed.sort(key=lambda name: (name != "model", name == "--drafter"))
        raise SpecDecError(
            f"{folder} holds a run with another {changed[0]}: go on with the same one, or {way_out}"
        )
