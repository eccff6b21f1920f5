"""Find a Hugging Face checkpoint's files, and read its tensors one at a time."""

import re
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import (
    get_hf_file_metadata,
    hf_hub_download,
    hf_hub_url,
    snapshot_download,
    try_to_load_from_cache,
)
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, RemoteEntryNotFoundError
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, tqdm
from safetensors import safe_open
from torch import Tensor

from specdec.errors import SpecDecError, failing_as, first_line
from specdec.io.records import read_json

# The "format" in a drafter folder's config.json.
DRAFTER_FORMAT = "specdec-drafter"
ADAPTER_CONFIG = "adapter_config.json"
SMALL_FILES = ["*.json", "*.model", "*.spm", "*.txt"]
# The usual name of the weights file, and a pattern that also matches its shards.
_WEIGHT_FORMATS = {
    "model.safetensors": "model*.safetensors",
    "pytorch_model.bin": "pytorch_model*.bin",
}
# A model that is in the cache is used as it is, if the hub takes longer than this to answer.
_HUB_SECONDS = 3
_REQUEST_ID = re.compile(r"\((Request ID|Amz CF ID).*?\)")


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
        cached = cached_folder(name)
        commit = cached and _newest_commit(name)
        if cached and not commit and any(any(cached.glob(pattern)) for pattern in patterns):
            return cached
        folder = snapshot_download(
            name,
            revision=commit if cached and commit == cached.name else _download_config(name),
            allow_patterns=patterns,
            ignore_patterns=["*/*"],
            tqdm_class=_DownloadBar,
        )
    except HFValidationError:
        raise SpecDecError(f"no model at {name!r}: there is no such folder") from None
    except Exception as error:  # the hub's HTTP client has no stable exception types
        is_explained = isinstance(error, HfHubHTTPError)
        cause = _REQUEST_ID.sub("", str(error)) if is_explained else first_line(error)
        raise SpecDecError(
            f"no model at {name!r}: it is not a folder, and the Hugging Face hub did not "
            f"supply it ({' '.join(cause.split())})"
        ) from error
    return Path(folder)


def cached_folder(name: str) -> Path | None:
    """Where the hub's cache has this model, if it does."""
    with suppress(HFValidationError):
        for file in ("config.json", ADAPTER_CONFIG):
            if isinstance(path := try_to_load_from_cache(name, file), str):
                return Path(path).parent
    return None


def _newest_commit(name: str) -> str | None:
    """None if the hub does not say so soon."""
    try:
        url = hf_hub_url(name, "config.json")
        return get_hf_file_metadata(url, timeout=_HUB_SECONDS).commit_hash
    except HfHubHTTPError as error:  # it names the commit even if that lacks the file
        return error.response.headers.get("x-repo-commit")
    except Exception:
        return None


def _download_config(name: str) -> str:
    """Returns the commit. transformers finds it in this way too, so the two share one snapshot."""
    try:
        config = hf_hub_download(name, "config.json", tqdm_class=_DownloadBar)
    except RemoteEntryNotFoundError as error:
        try:
            config = hf_hub_download(name, ADAPTER_CONFIG, tqdm_class=_DownloadBar)
        except RemoteEntryNotFoundError:
            raise error from None
    return Path(config).parent.name


def load_tensors(path: Path) -> Any:
    """`torch.load`, which runs no code from the file, and does not notice damage by itself."""
    if is_zip := zipfile.is_zipfile(path):
        status = path.stat()
        _check_sums(path.resolve(), status.st_size, status.st_mtime_ns)
    return torch.load(path, "cpu", weights_only=True, mmap=is_zip)


@cache
def _check_sums(path: Path, *stamp: int) -> None:
    """`stamp` tells versions of the file apart, so that each is read through only once."""
    with zipfile.ZipFile(path) as archive:
        # PyTorch can be told to save no checksums, and then it stores 0.
        for entry in (each for each in archive.infolist() if each.CRC):
            try:
                with archive.open(entry) as file:
                    while file.read(2**20):
                        pass
            except zipfile.BadZipFile:
                raise SpecDecError(f"{path} is damaged: it does not match its checksums") from None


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
                    self._pickled |= load_tensors(path)

    def __iter__(self) -> Iterator[str]:
        return iter([*self._file_by_key, *self._pickled])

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
    # A format that is at hand goes first, so that a cached model loads without the hub.
    at_hand = [file for file, own in _WEIGHT_FORMATS.items() if folder and any(folder.glob(own))]
    for filename in dict.fromkeys([*at_hand, *_WEIGHT_FORMATS]):
        pattern = _WEIGHT_FORMATS[filename]
        folder = fetch(name, [pattern, f"{filename}.index.json"])
        if (folder / filename).exists():
            return [folder / filename]
        if (index := folder / f"{filename}.index.json").exists():
            with failing_as(f"{index} is damaged", AttributeError, KeyError, TypeError):
                shards = set(read_json(index)["weight_map"].values())
                return [folder / shard for shard in sorted(shards)]
    raise SpecDecError(f"{name} has no weights: it lacks {' and '.join(_WEIGHT_FORMATS)}")
