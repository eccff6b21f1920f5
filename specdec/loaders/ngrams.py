"""The file of an n-gram drafter: safetensors, with its settings in the header."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from specdec.errors import SpecDecError, failing_as
from specdec.model.ngrams import Ngrams

FORMAT, FORMAT_VERSION = "specdec-ngrams", 1
# The header is JSON, and comes first.
_HEADER_BYTES = 4096


def serialized(ngrams: Ngrams, vocabulary: str) -> bytes:
    """`vocabulary` is the digest of the target's dictionary."""
    arrays = {f"keys.{level}": keys for level, keys in enumerate(ngrams.keys)}
    arrays |= {f"counts.{level}": counts for level, counts in enumerate(ngrams.counts)}
    header = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "vocabulary": vocabulary}
    return safetensors.numpy.save(arrays, header)


@dataclass(frozen=True)
class StoredNgrams:
    name: str
    vocabulary: str

    @classmethod
    def find(cls, path: Path) -> "StoredNgrams | None":
        """None for any other kind of file."""
        with failing_as(f"cannot read {path}", OSError), path.open("rb") as file:
            if f'"format":"{FORMAT}"'.encode() not in file.read(_HEADER_BYTES):
                return None
        with failing_as(f"{path} is damaged", SafetensorError), safe_open(path, "np") as opened:
            header = opened.metadata()
        if (version := header.get("format_version")) != str(FORMAT_VERSION):
            raise SpecDecError(
                f"{path} has n-gram format {version}, and this specdec reads format "
                f"{FORMAT_VERSION}: upgrade specdec"
            )
        return cls(str(path), header.get("vocabulary", ""))

    def load(self, vocab_size: int) -> Ngrams:
        with failing_as(f"{self.name} is damaged", SafetensorError, OSError, KeyError, ValueError):
            arrays = safetensors.numpy.load(Path(self.name).read_bytes())
            levels = range(max(len(arrays) // 2, 1))
            keys, counts = ([arrays[f"{kind}.{n}"] for n in levels] for kind in ("keys", "counts"))
            if not all(map(_is_sound, keys, counts)):
                raise ValueError("its n-grams are out of order, or lack counts")
        return Ngrams(vocab_size, keys, counts)


def _is_sound(keys: np.ndarray, counts: np.ndarray) -> bool:
    alike = keys.ndim == 1 and keys.shape == counts.shape and keys.dtype == np.int64
    return alike and bool((np.diff(keys, prepend=-1) > 0).all() and (counts > 0).all())
