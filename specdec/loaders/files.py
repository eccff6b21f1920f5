"""Find a Hugging Face checkpoint's files, and read its tensors one at a time."""

import zipfile
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, tqdm
from safetensors import safe_open
from torch import Tensor

from specdec.errors import SpecDecError, failing_as, first_line
from specdec.io.records import read_json

# The "format" in a drafter folder's config.json.
DRAFTER_FORMAT = "specdec-drafter"
SMALL_FILES = ["*.json", "*.model", "*.spm", "*.txt"]
# The usual name of the weights file, and a pattern that also matches its shards.
_WEIGHT_FORMATS = {
    "model.safetensors": "model*.safetensors",
    "pytorch_model.bin": "pytorch_model*.bin",
}


class _DownloadBar(tqdm):
    """A progress bar that appears only on a terminal, and only if the download is slow."""

    def __init__(self, *args: Any, **settings: Any) -> None:
        hidden = True if are_progress_bars_disabled() else None
        super().__init__(*args, **{**settings, "disable": hidden, "delay": 1, "leave": False})


def fetch(name: str, patterns: list[str]) -> Path:
    """The checkpoint's folder. For a hub name, the files that match are downloaded into it."""
    path = Path(name).expanduser()
    if name and path.is_dir():
        return path
    try:
        # transformers finds the commit in this way too, so the two share one snapshot.
        config = Path(hf_hub_download(name, "config.json", tqdm_class=_DownloadBar))
        folder = snapshot_download(
            name,
            revision=config.parent.name,
            allow_patterns=patterns,
            ignore_patterns=["*/*"],
            tqdm_class=_DownloadBar,
        )
    except HFValidationError:
        raise SpecDecError(f"no model at {name!r}: there is no such folder") from None
    except Exception as error:  # the hub's HTTP client has no stable exception types
        raise SpecDecError(
            f"no model at {name!r}: it is not a folder, and the Hugging Face hub did not "
            f"supply it ({first_line(error)})"
        ) from error
    return Path(folder)


class WeightFiles:
    """A checkpoint's tensors, whole or sharded, in safetensors or PyTorch files."""

    def __init__(self, paths: list[Path], copies: bool = True) -> None:
        """Without `copies`, a tensor maps its file, and must not be kept: the file may change."""
        self._copies = copies
        self._pickled: dict[str, Tensor] = {}
        self._file_by_key: dict[str, Path] = {}
        for path in paths:
            with failing_as(f"the weights in {path} are damaged", Exception):
                if path.suffix == ".safetensors":
                    with safe_open(path, "pt") as file:
                        self._file_by_key |= dict.fromkeys(file.keys(), path)
                else:
                    can_map = zipfile.is_zipfile(path)
                    self._pickled |= torch.load(path, "cpu", weights_only=True, mmap=can_map)

    def __contains__(self, key: str) -> bool:
        return key in self._file_by_key or key in self._pickled

    def read(self, key: str) -> Tensor:
        if (tensor := self._pickled.get(key)) is None:
            # Reopen the file for each tensor: mapped pages stay in memory until it is closed.
            with safe_open(self._file_by_key[key], "pt") as file:
                tensor = file.get_tensor(key)
        return tensor.clone() if self._copies else tensor


def weight_paths(name: str, folder: Path | None = None) -> list[Path]:
    """`folder` is where its other files are. If the weights are too, the hub is not asked."""
    if folder and (usual := folder / next(iter(_WEIGHT_FORMATS))).exists():
        return [usual]
    for filename, pattern in _WEIGHT_FORMATS.items():
        folder = fetch(name, [pattern, f"{filename}.index.json"])
        if (folder / filename).exists():
            return [folder / filename]
        if (index := folder / f"{filename}.index.json").exists():
            with failing_as(f"{index} is damaged", AttributeError, KeyError, TypeError):
                shards = set(read_json(index)["weight_map"].values())
                return [folder / shard for shard in sorted(shards)]
    raise SpecDecError(f"{name} has no weights: it lacks {' and '.join(_WEIGHT_FORMATS)}")
