"""The subword models that fairseq checkpoints come with: text to symbols and back."""

import io
from pathlib import Path
from typing import Protocol

from specdec.errors import SpecDecError, failing_as
from specdec.io.reading import LineReader


class Subwords(Protocol):
    # The files that it was read from.
    files: list[Path]

    def split(self, text: str) -> list[str]: ...

    def join(self, symbols: list[str]) -> str: ...


class Spaces:
    """Splits at whitespace, for word-level models and for text that is already split."""

    def __init__(self) -> None:
        self.files: list[Path] = []

    def split(self, text: str) -> list[str]:
        return text.split()

    def join(self, symbols: list[str]) -> str:
        return " ".join(symbols)


class SentencePiece:
    def __init__(self, path: Path) -> None:
        from sentencepiece import SentencePieceProcessor

        self.files = [path]
        self._model = SentencePieceProcessor(model_proto=path.read_bytes())

    def split(self, text: str) -> list[str]:
        return self._model.encode(text, out_type=str)

    def join(self, symbols: list[str]) -> str:
        return "".join(symbols).replace("\u2581", " ").strip()


class SubwordNmt:
    def __init__(self, path: Path) -> None:
        from subword_nmt.apply_bpe import BPE

        self.files = [path]
        with LineReader(str(path)) as reader:
            lines = [line for _, line in reader if line.strip()]
        merges = [line.strip(" ").split(" ") for line in lines if not line.startswith("#version")]
        if not merges or any(len(merge) not in (2, 3) for merge in merges):
            raise ValueError("its lines are not pairs of symbols")
        # fastBPE's codes have a count after each pair, and no header.
        header = ["#version: 0.2"] if len(merges[0]) == 3 else lines[: len(lines) - len(merges)]
        self._model = BPE(io.StringIO("\n".join(header + [" ".join(m[:2]) for m in merges])))

    def split(self, text: str) -> list[str]:
        return self._model.segment_tokens(text.split())

    def join(self, symbols: list[str]) -> str:
        return " ".join([*symbols, ""]).replace("@@ ", "").strip()


class Gpt2:
    """GPT-2's byte-level BPE. In fairseq, its symbols are GPT-2's token ids as decimal strings."""

    def __init__(self, merges: Path, vocabulary: Path) -> None:
        from tokenizers import ByteLevelBPETokenizer

        self.files = [merges, vocabulary]
        self._model = ByteLevelBPETokenizer(str(vocabulary), str(merges))

    def split(self, text: str) -> list[str]:
        return [str(token) for token in self._model.encode(text).ids]

    def join(self, symbols: list[str]) -> str:
        return self._model.decode([int(symbol) for symbol in symbols if symbol.isdecimal()])


def read_subwords(path: Path) -> Subwords:
    """Detect the kind of model from the file. GPT-2 needs `vocab.bpe` and `encoder.json`."""
    with failing_as(f"cannot read the subword model {path}", Exception):
        with path.open("rb") as file:
            head = file.read(4096)
        if path.suffix == ".json":
            return Gpt2(_beside(path, "vocab.bpe"), path)
        if path.name == "vocab.bpe" or "\n\u0120 ".encode() in head:
            return Gpt2(path, _beside(path, "encoder.json"))
        is_binary = head.startswith(b"\n") and b"\x15" in head
        return SentencePiece(path) if is_binary else SubwordNmt(path)


def _beside(path: Path, name: str) -> Path:
    if not path.with_name(name).is_file():
        raise SpecDecError(f"GPT-2's BPE needs {name} beside {path}")
    return path.with_name(name)
