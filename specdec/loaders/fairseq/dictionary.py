"""fairseq's dictionaries: a symbol and its count on each line, after four special tokens."""

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from specdec.errors import SpecDecError, failing_as
from specdec.io.writing import LineWriter

SPECIAL_SYMBOLS = ("<s>", "<pad>", "</s>", "<unk>")
BOS, PAD, EOS, UNK = range(len(SPECIAL_SYMBOLS))
_OVERWRITE = " #fairseq:overwrite"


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
