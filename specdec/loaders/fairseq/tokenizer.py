"""Text to a fairseq model's token ids and back: Moses, then subwords, then a dictionary."""

from collections.abc import Mapping
from typing import Any, NoReturn

from specdec.errors import SpecDecError
from specdec.loaders.fairseq.dictionary import BOS, EOS, PAD, UNK, Dictionary
from specdec.loaders.fairseq.subwords import Subwords


class Moses:
    """Moses tokenization, with the defaults of fairseq's `--tokenizer moses`."""

    def __init__(self, languages: tuple[str, str] | None, settings: Mapping[str, Any]) -> None:
        from sacremoses import MosesDetokenizer, MosesTokenizer

        source, target = languages or ("en", "en")
        self._tokenizers = MosesTokenizer(source), MosesTokenizer(target)
        self._detokenizer = MosesDetokenizer(target)
        self._splits_dashes = not settings.get("moses_no_dash_splits")
        self._escapes = not settings.get("moses_no_escape")

    def tokenize(self, text: str, is_output: bool = False) -> str:
        return self._tokenizers[is_output].tokenize(
            text, aggressive_dash_splits=self._splits_dashes, escape=self._escapes, return_str=True
        )

    def detokenize(self, text: str) -> str:
        return self._detokenizer.detokenize(text.split())


class FairseqTokenizer:
    language_place = None
    default_source_lang = None

    def __init__(
        self,
        name: str,
        dictionaries: tuple[Dictionary, Dictionary],
        subwords: Subwords,
        moses: Moses | None = None,
        adds_bos: bool = False,
    ) -> None:
        self._name = name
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

    def is_language_token(self, token: int | None) -> bool:
        return False

    def language_token(self, language: str) -> NoReturn:
        raise SpecDecError(
            f"{self._name} knows one language pair, so it takes no --source-lang or --target-lang"
        )

    check_source_lang = language_token
