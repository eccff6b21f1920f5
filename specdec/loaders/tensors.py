"""Read a checkpoint's tensors one at a time, from safetensors or PyTorch files."""

import zipfile
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from specdec.errors import SpecDecError, failing_as
from specdec.io.records import is_whole_zip


def load_tensors(path: Path) -> Any:
    """`torch.load`, which runs no code from the file, and does not notice damage by itself."""
    is_zip, status = zipfile.is_zipfile(path), path.stat()
    if is_zip and not _is_whole(path.resolve(), status.st_size, status.st_mtime_ns):
        raise SpecDecError(f"{path} is damaged: it does not match its checksums")
    return torch.load(path, "cpu", weights_only=True, mmap=is_zip)


@cache
def _is_whole(path: Path, *stamp: int) -> bool:
    """`stamp` tells versions of the file apart, so that each is read through only once."""
    return is_whole_zip(path)


class WeightFiles:
    """A checkpoint's tensors, whole or sharded, in safetensors or PyTorch files."""

    def __init__(self, paths: list[Path], copies: bool = True) -> None:
        """Without `copies`, a tensor maps its file, and must not be kept: the file may change."""
        self._copies = copies
        self._loaded: dict[str, Tensor] = {}
        self._file_by_key: dict[str, Path] = {}
        for path in paths:
            with failing_as(f"the weights in {path} are damaged", Exception):
                if path.suffix == ".safetensors":
                    with safe_open(path, "pt") as file:
                        self._file_by_key |= dict.fromkeys(file.keys(), path)
                else:
                    self._loaded |= load_tensors(path)

    @classmethod
    def in_memory(cls, tensors: Mapping[str, Tensor], copies: bool) -> "WeightFiles":
        files = cls([], copies)
        files._loaded = dict(tensors)
        return files

    def __iter__(self) -> Iterator[str]:
        return iter([*self._file_by_key, *self._loaded])

    def __contains__(self, key: str) -> bool:
        return key in self._file_by_key or key in self._loaded

    def read(self, key: str) -> Tensor:
        if (tensor := self._loaded.get(key)) is None:
            # Reopen the file for each tensor: mapped pages stay in memory until it is closed.
            with safe_open(self._file_by_key[key], "pt") as file:
                tensor = file.get_tensor(key)
        return tensor.to("cpu", copy=self._copies)
