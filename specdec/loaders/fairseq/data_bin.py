"""The files of fairseq-preprocess: dictionaries, and binary files of token ids."""

import hashlib
import json
import re
import struct
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from specdec.errors import SpecDecError, failing_as
from specdec.io.writing import LineWriter, replacing

SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
BOS, PAD, EOS, UNK = range(len(SPECIAL_SYMBOLS))
_OVERWRITE = " #fairseq:overwrite"
_MAGIC = b"MMIDIDX\0\0"
# The header holds the magic bytes, the version, the ids' type code and the number of examples.
_HEADER = struct.Struct("<9sQBQ")
# Before fairseq 0.8 it also held the bytes per id and the number of sizes, and ids started at 1.
_OLD_MAGIC = b"TNTIDX\0\0"
_OLD_HEADER = struct.Struct("<8sQQQQQ")
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2", 9: "<u4", 10: "<u8"}
_INDEX_NAME = re.compile(r"[^.]+\.([^.]+?)-([^.]+)\.[^.]+\.idx")


@dataclass(frozen=True)
class Dictionary:
    # Indexed by token id.
    symbols: Sequence[str]
    # The file that it was read from, if any.
    path: Path | None = None

    @classmethod
    def read(cls, path: Path) -> "Dictionary":
        symbols = list(SPECIAL_SYMBOLS)
        # Read plain UTF-8, as fairseq does: a leading BOM is part of the first symbol.
        with (
            failing_as(f"cannot read {path}", OSError, ValueError),
            path.open(encoding="utf-8") as file,
        ):
            for number, line in enumerate(file, start=1):
                symbol, space, count = line.rstrip().removesuffix(_OVERWRITE).rpartition(" ")
                if not (space and count.lstrip("-").isdecimal()):
                    raise SpecDecError(
                        f"{path} is not a fairseq dictionary: line {number} is not a symbol "
                        "and a count"
                    )
                symbols.append(symbol)
        return cls(symbols, path)

    @classmethod
    def with_ids(cls, ids: Mapping[str, int], size: int) -> "Dictionary":
        """Keep another tokenizer's ids for its pieces. The first four ids get fairseq's names."""
        pieces = {token: piece for piece, token in ids.items()}
        symbols = list(SPECIAL_SYMBOLS)
        for token in range(len(symbols), size):
            piece = pieces.get(token, "")
            usable = piece.isprintable() and piece.split() == [piece]
            symbols.append(piece if usable and piece not in SPECIAL_SYMBOLS else f"<id:{token}>")
        return cls(symbols)

    def write(self, path: Path) -> None:
        seen = set(SPECIAL_SYMBOLS)
        with LineWriter(str(path)) as writer:
            for symbol in self.symbols[len(SPECIAL_SYMBOLS) :]:
                writer.write(f"{symbol} 1{_OVERWRITE if symbol in seen else ''}")
                seen.add(symbol)

    def __len__(self) -> int:
        return len(self.symbols)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {symbol: token for token, symbol in enumerate(self.symbols)}


def digest(dictionaries: Iterable[Dictionary]) -> str:
    """A hash of the symbols and their ids. The counts in the dictionary files do not matter."""
    symbols = [list(dictionary.symbols) for dictionary in dictionaries]
    return hashlib.sha256(json.dumps(symbols).encode()).hexdigest()


def language_pairs(folder: Path) -> list[tuple[str, str]]:
    """The language pairs that have data in the folder, from names like `train.en-de.en.idx`."""
    matches = (_INDEX_NAME.fullmatch(path.name) for path in folder.glob("*.idx"))
    return sorted({(match[1], match[2]) for match in matches if match})


class TokenFile:
    """One side of one split, mapped into memory. `stem` is its path without `.idx` or `.bin`."""

    def __init__(self, stem: Path) -> None:
        self.files = index, data = _files(stem)
        problems = (OSError, ValueError, KeyError, struct.error)
        with failing_as(f"cannot read {index} and its .bin file", *problems):
            content = np.memmap(index, mode="r")
            self._lowest_id = int(bytes(content[: len(_OLD_MAGIC)]) == _OLD_MAGIC)
            if self._lowest_id:
                _, _, code, _, count, _ = _OLD_HEADER.unpack_from(content.data)
                skipped = _OLD_HEADER.size + 8 * (count + 1)
                self._starts = np.frombuffer(content, "<i8", count + 1, skipped)
            else:
                magic, _, code, count = _HEADER.unpack_from(content.data)
                if magic != _MAGIC:
                    raise ValueError("it is not an index of fairseq-preprocess")
                sizes = np.frombuffer(content, "<i4", count, _HEADER.size)
                self._starts = np.concatenate([[0], sizes.cumsum(dtype=np.int64)])
            if not count:
                raise SpecDecError(f"{index} has no examples")
            self._ids = np.memmap(data, _TYPES[code], "r", shape=int(self._starts[-1]))

    def __len__(self) -> int:
        return len(self._starts) - 1

    @property
    def tokens(self) -> int:
        return int(self._starts[-1])

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._starts)

    @property
    def longest(self) -> int:
        return int(self.lengths.max())

    def __getitem__(self, index: int) -> list[int]:
        ids = self._ids[self._starts[index] : self._starts[index + 1]]
        return (ids - self._lowest_id).tolist()


def write_token_file(stem: Path, examples: Iterable[np.ndarray], vocab_size: int) -> None:
    index, data = _files(stem)
    code = 8 if vocab_size <= 2**16 else 4
    sizes = array("q")
    with replacing(data) as file:
        for tokens in examples:
            file.write(tokens.astype(_TYPES[code]).tobytes())
            sizes.append(len(tokens))
    offsets = (np.cumsum(sizes) - sizes) * np.dtype(_TYPES[code]).itemsize
    with replacing(index) as file:
        file.write(_HEADER.pack(_MAGIC, 1, code, len(sizes)))
        file.write(np.array(sizes, "<i4").tobytes() + offsets.astype("<i8").tobytes())


def _files(stem: Path) -> tuple[Path, Path]:
    return Path(f"{stem}.idx"), Path(f"{stem}.bin")
