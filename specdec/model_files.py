"""Keep a command's outputs from replacing the files of its model or its drafters."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from specdec.drafters.library import named_drafters
from specdec.errors import would_lose_input
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.hub import cached_folder
from specdec.loaders.opening import AnyCheckpoint

# The files that a model's or a drafter's folder needs. Users may keep outputs in such a folder.
_OWN_FILES = (
    *("*config.json", "*.index.json", "*.safetensors", "*_model*.bin", "*.model", "*.spm"),
    *("tokenizer.json", "*vocab.json", "merges.txt", "added_tokens.json", "*tokens_map.json"),
)


def check_outputs(
    outputs: Iterable[str | Path | None], checkpoint: AnyCheckpoint, drafters: Iterable[str | None]
) -> None:
    """Refuse an output that is one of the files of the model or of a drafter."""
    for output in (each for each in outputs if each and each != "-" and os.path.isfile(each)):
        for name, file in _files(checkpoint, drafters):
            if file.exists() and file.samefile(output):
                raise would_lose_input(output, name)


def _files(checkpoint: AnyCheckpoint, drafters: Iterable[str | None]) -> Iterator[tuple[str, Path]]:
    places: list[tuple[str, Path | None]] = list(named_drafters().items())
    if isinstance(checkpoint, FairseqCheckpoint):
        dictionaries = (each.path for each in checkpoint.dictionaries() if each.path)
        yield from ((checkpoint.name, Path(file)) for file in [*checkpoint.files(), *dictionaries])
    else:
        places += [(checkpoint.name, folder) for folder in checkpoint.origin.folders]
    for name in filter(None, drafters):
        path = Path(name).expanduser()
        places.append((name, path if path.exists() else cached_folder(name)))
    for name, place in places:
        if place:
            yield name, place
            yield from ((name, file) for pattern in _OWN_FILES for file in place.glob(pattern))
