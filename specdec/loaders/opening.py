"""Tell a Hugging Face checkpoint from a fairseq one, and open it."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import TypeAlias

from specdec.errors import SpecDecError, option
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.fairseq.data_bin import UNK
from specdec.loaders.huggingface import Checkpoint
from specdec.loaders.origins import InFiles
from specdec.options import Name, Options, TextFiles

logger = logging.getLogger(__name__)

AnyCheckpoint: TypeAlias = Checkpoint | FairseqCheckpoint


def fairseq_file(name: str, revision: str | None = None) -> Path | None:
    """The path, if the name is a fairseq checkpoint. None for a folder or a hub model."""
    path = Path(os.path.expanduser(name))
    if path.suffix == ".pt" and not os.path.exists(path):
        raise SpecDecError(f"no model at {name!r}: there is no such file")
    if revision is not None and os.path.isfile(path):
        raise SpecDecError(f"{option('revision')} is for hub names, and {name} is a file")
    return path if os.path.isfile(path) else None


def open_verifier(
    name: Name, text_files: TextFiles | None = None, revision: str | None = None
) -> AnyCheckpoint:
    if not isinstance(name, str | os.PathLike):
        raise SpecDecError(
            "the model must be a hub name, a path or a transformers model, "
            f"not {type(name).__name__}"
        )
    name, text_files = os.fspath(name), text_files or TextFiles()
    if path := fairseq_file(name, revision):
        return FairseqCheckpoint.open(path, text_files)
    if named := list(text_files.named()):
        raise SpecDecError(f"{option(named[0])} is for fairseq checkpoints, and {name} is not one")
    return open_hugging_face(name, revision)


def open_hugging_face(name: str, revision: str | None = None) -> Checkpoint:
    if revision is not None and not (isinstance(revision, str) and revision):
        raise SpecDecError(
            f"{option('revision')} must be a branch, a tag or a commit, not {revision!r}"
        )
    return Checkpoint(InFiles(name, revision))


def commit_of(checkpoint: AnyCheckpoint) -> str | None:
    """The revision with which another process opens the same files, if they are from the hub."""
    return checkpoint.origin.commit if isinstance(checkpoint, Checkpoint) else None


def target_ids(verifier: AnyCheckpoint) -> list[int] | None:
    """Map each source token id to the target id of the same symbol, or None if they are equal."""
    if not (isinstance(verifier, FairseqCheckpoint) or verifier.tokenizer.has_target_vocabulary):
        return None
    source, target = verifier.dictionaries()
    if source.symbols == target.symbols:
        return None
    return [target.ids.get(symbol, UNK) for symbol in source.symbols]


def warn_of_unapplied_settings(checkpoint: AnyCheckpoint, options: Options | None = None) -> None:
    settings = checkpoint.unapplied_settings
    if options and options.beam:
        settings = [each for each in settings if not each.startswith("num_beams=")]
    if settings:
        only_beams = all(each.startswith("num_beams=") for each in settings)
        advice = "unless --beam is given, " if only_beams else ""
        logger.warning("%sdecoding goes without the checkpoint's %s", advice, ", ".join(settings))
