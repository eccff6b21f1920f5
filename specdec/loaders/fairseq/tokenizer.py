"""Text to a fairseq model's token ids and back: Moses, then subwords, then a dictionary."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Protocol

from specdec.errors import SpecDecError, failing_as
from specdec.io.reading import LineReader
from specdec.loaders.fairseq.data_bin import BOS, EOS, PAD, UNK, Dictionary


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


class Moses:
    """Moses tokenization, as fairseq's `--tokenizer moses` does it."""

    def __init__(
        self,
        languages: tuple[str, str] | None,
        dictionaries: tuple[Dictionary, Dictionary],
        settings: Mapping[str, Any],
    ) -> None:
        from sacremoses import MosesDetokenizer, MosesTokenizer

        source, target = languages or ("en", "en")
        self._tokenizers = MosesTokenizer(source), MosesTokenizer(target)
        self._detokenizer = MosesDetokenizer(target)
        # Checkpoints seldom say how their text was tokenized, but split dashes leave this symbol.
        self._splits_dashes = [
            not settings.get("moses_no_dash_splits") and any("@-@" in s for s in side.symbols)
            for side in dictionaries
        ]
        self._escapes = not settings.get("moses_no_escape")

    def tokenize(self, text: str, is_output: bool = False) -> str:
        splits_dashes = self._splits_dashes[is_output]
        return self._tokenizers[is_output].tokenize(
            text, aggressive_dash_splits=splits_dashes, escape=self._escapes, return_str=True
        )

    def detokenize(self, text: str) -> str:
        return self._detokenizer.detokenize(text.split())


class FairseqTokenizer:
    language_place = None
    default_source_lang = None
    unknown_tokens = UNK, UNK

    def __init__(
        self,
        dictionaries: tuple[Dictionary, Dictionary],
        subwords: Subwords,
        moses: Moses | None = None,
        adds_bos: bool = False,
    ) -> None:
        self._source, self._target = dictionaries
        self._subwords, self._moses = subwords, moses
        self._opening = [BOS] if adds_bos else []

    def count_tokens(self, text: str) -> int:
        return self.encode(text, limit=2)[1]

    def encode(self, text: str, limit: int, language: str | None = None) -> tuple[list[int], int]:
        """At most `limit` token ids, special ones included, and the count before truncation."""
        symbols = self._subwords.split(self._moses.tokenize(text) if self._moses else text)
        tokens = self._opening + [self._source.ids.get(symbol, UNK) for symbol in symbols]
        # fairseq hides a literal `<pad>` from the model.
        tokens = [token for token in tokens if token != PAD]
        return [*tokens[: limit - 1], EOS], len(tokens) + 1

    def encode_outputs(self, texts: list[str]) -> list[list[int]]:
        """Tokenize texts as the model's outputs, with no special tokens."""
        if self._moses:
            texts = [self._moses.tokenize(text, is_output=True) for text in texts]
        return [[self._target.ids.get(s, UNK) for s in self._subwords.split(t)] for t in texts]

    def decode(self, tokens: list[int]) -> str:
        symbols = [self._target.symbols[token] for token in tokens if token not in (BOS, EOS)]
        text = self._subwords.join(symbols)
        return self._moses.detokenize(text) if self._moses else text

    def decode_lines(self, tokens: list[int]) -> list[str]:
        return [self.decode(tokens)]

    def pieces(self, tokens: list[int]) -> list[str]:
        return [self._target.symbols[token] for token in tokens]

    def decode_faithfully(self, tokens: list[int]) -> str:
        """Like `decode`, with U+FFFD for the unknown token."""
        return self.decode(tokens).replace("<unk>", "\ufffd")

    def is_language_token(self, token: int | None) -> bool:
        return False
