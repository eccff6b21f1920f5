"""Tell a Hugging Face checkpoint from a fairseq one, and open it."""

from __future__ import annotations

import os
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

from specdec.errors import SpecDecError
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.options import TextFiles, flag

if TYPE_CHECKING:
    from specdec.loaders.checkpoint import Checkpoint

AnyCheckpoint: TypeAlias = "Checkpoint | FairseqCheckpoint"


def fairseq_file(name: str) -> Path | None:
    """The path, if the name is that of a fairseq checkpoint and not of a folder or a hub model."""
    path = Path(os.path.expanduser(name))
    if path.suffix == ".pt" and not os.path.exists(path):
        raise SpecDecError(f"no model at {name!r}: there is no such file")
    return path if os.path.isfile(path) else None


def open_checkpoint(name: str, text_files: TextFiles) -> AnyCheckpoint:
    if path := fairseq_file(name):
        return FairseqCheckpoint.open(path, text_files)
    if named := list(text_files.named()):
        raise SpecDecError(f"{flag(named[0])} is for fairseq checkpoints, and {name} is not one")
    return open_hugging_face(name)


def open_hugging_face(name: str) -> Checkpoint:
    from specdec.loaders.checkpoint import Checkpoint  # transformers takes seconds to import

    return Checkpoint(name)
