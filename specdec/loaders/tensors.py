"""Read a checkpoint's tensors one at a time, from safetensors or PyTorch files."""

import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specdec.errors import SpecDecError, failing_as
from specdec.io.records import is_whole_zip


def load_tensors(path: Path) -> Any:
    """`torch.load` that runs no code from the file. It verifies the checksums; torch does not."""
    is_zip, status = zipfile.is_zipfile(path), path.stat()
    if is_zip and not _is_whole(path.resolve(), status.st_size, status.st_mtime_ns):
        raise SpecDecError(f"{path} is damaged: it does not match its checksums")
    return torch.load(path, "cpu", weights_only=True, mmap=is_zip)


@cache
def _is_whole(path: Path, *stamp: int) -> bool:
    """`stamp` tells versions of the file apart, so that each is read through only once."""
    return is_whole_zip(path)


def refuse_unread(name: str, keys: Iterable[str]) -> None:
    """A tensor that was not read may be part of the model, whose output would then be wrong."""
    if unread := sorted(keys):
        more = f" and {len(unread) - 1} more" * (len(unread) > 1)
        raise SpecDecError(
            f"{name} has the tensor {unread[0]}{more}, which specdec does not support"
        )


class WeightFiles:
    """A checkpoint's tensors, whole or sharded, in safetensors or PyTorch files."""

    def __init__(self, paths: list[Path], copies: bool = True) -> None:
        """Without `copies`, a tensor may map its file, and must not be kept: files change."""
        self._copies = copies
        self._loaded: dict[str, Tensor] = {}
        self._file_by_key: dict[str, tuple[Path, safe_open]] = {}
        self._read: set[str] = set()
        for path in paths:
            with _reading(path):
                if path.suffix == ".safetensors":
                    # One lasting map would keep every page that was read in memory, and a map for
                    # each tensor would take the whole file's address space each time.
                    file = safe_open(path, "pt", backend="pread")
                    self._file_by_key |= dict.fromkeys(file.keys(), (path, file))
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
        self._read.add(key)
        if key in self._loaded:
            return self._loaded[key].to("cpu", copy=self._copies)
        path, file = self._file_by_key[key]
        with _reading(path, SafetensorError):
            return file.get_tensor(key)

    def unread(self) -> set[str]:
        return set(self) - self._read


def _reading(path: Path, kind: type[Exception] = Exception) -> AbstractContextManager[None]:
    return failing_as(f"the weights in {path} are damaged", kind)
