"""A Hugging Face tokenizer, with each multilingual family's way of naming languages."""

import re
import sys
from copy import copy
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from specdec.errors import SpecDecError, failing_as
from specdec.hardware import fork_safe_lock
from specdec.loaders.direct import DirectTokenizer

# Where the target language's token goes: it is the start token, the forced first token, or a
# tag before the source text.
LanguagePlace = Literal["start", "first", "source"]
_LANGUAGE_PLACES: dict[str, LanguagePlace] = {
    "MBartTokenizer": "start",
    "MBart50Tokenizer": "first",
    "M2M100Tokenizer": "first",
    "NllbTokenizer": "first",
    "MarianTokenizer": "source",
}
# An inner tokenizer stores the source language and the truncation, so calls need a lock.
_LOCK = fork_safe_lock()


class Tokenizer:
    def __init__(self, inner: Any, source_vocab_size: int) -> None:
        """`inner` is transformers' tokenizer, or a `DirectTokenizer`."""
        self._inner, self._source_vocab_size = inner, source_vocab_size
        self._reversed = _reversed_fsmt(inner) if hasattr(inner, "tgt_vocab_size") else None
        own = self._reversed.encoder if self._reversed is not None else None
        self._target_vocabulary = own or getattr(inner, "target_encoder", None)

        # The ids of the unknown token in a source and in an output.
        unknown = self._inner.unk_token_id
        in_outputs = (self._target_vocabulary or {}).get("<unk>", unknown)
        self.unknown_tokens = unknown, in_outputs

        place = _LANGUAGE_PLACES.get(type(self._inner).__name__)
        languages = _language_tokens(self._inner) if place else {}
        self._languages = {code: t for code, t in languages.items() if t < source_vocab_size}
        self.language_place = place if self._languages else None
        self.default_source_lang: str | None = None
        if self.language_place in ("start", "first"):
            self.default_source_lang = self._inner.src_lang

    def count_tokens(self, text: str) -> int:
        """Count the text's tokens, including the special ones that every source gets."""
        return self.encode(text, sys.maxsize)[1]

    @property
    def has_target_vocabulary(self) -> bool:
        return bool(self._target_vocabulary)

    def vocabularies(self) -> tuple[dict[str, int], dict[str, int] | None]:
        """The source vocabulary, and the target vocabulary if it is a separate one."""
        return self._source_vocabulary, self._target_vocabulary

    @cached_property
    def _source_vocabulary(self) -> dict[str, int]:
        return self._inner.get_vocab()

    def languages(self) -> tuple[list[str], list[str]]:
        """The language codes for sources, and those for targets."""
        if self.language_place in ("start", "first"):
            return sorted(self._languages), sorted(self._languages)
        if self._reversed is not None:
            return [self._inner.src_lang], [self._inner.tgt_lang]
        # Marian's tokenizer names its languages, as in "de+nl", though it needs none.
        stated = (getattr(self._inner, f"{side}_lang", None) for side in ("source", "target"))
        sources, targets = (each.split("+") if isinstance(each, str) else [] for each in stated)
        return sources, sorted(self._languages) or targets

    def language_token(self, language: str) -> int:
        return self._languages[language]

    def is_language_token(self, token: int | None) -> bool:
        return token in self._languages.values()

    def encode(self, text: str, limit: int, language: str | None = None) -> tuple[list[int], int]:
        """At most `limit` token ids, special ones included, and the count before truncation."""
        with _LOCK:
            language = language or self.default_source_lang
            if language and language != self._inner.src_lang:
                self._inner.src_lang = language
            tokens = self._inner(text, verbose=False)["input_ids"]
            full_length = len(tokens)
            if full_length > limit:
                tokens = self._inner(text, truncation=True, max_length=limit)["input_ids"]
        # A tokenizer can know tokens that its model lacks: `<mask>` in bart-large-cnn.
        unknown = self._inner.unk_token_id
        return [t if t < self._source_vocab_size else unknown for t in tokens], full_length

    def encode_outputs(self, texts: list[str]) -> list[list[int]]:
        """Tokenize texts as the model's outputs, with no special tokens."""
        # Only Marian has a separate target tokenizer. Elsewhere `text_target` needs a language.
        inner = self._inner if self._reversed is None else self._reversed
        side = "text_target" if hasattr(self._inner, "spm_target") else "text"
        with _LOCK:
            encoded = inner(**{side: texts}, add_special_tokens=False, verbose=False)
        return encoded["input_ids"]

    def decode(self, tokens: list[int]) -> str:
        if tokens and self.is_language_token(tokens[0]):  # not every tokenizer skips them
            tokens = tokens[1:]
        with _LOCK:
            return self._inner.decode(tokens, skip_special_tokens=True)

    def decode_lines(self, tokens: list[int]) -> list[str]:
        """Like `decode`, but split at `<n>`, which is how Pegasus writes a line break."""
        text = self.decode(tokens)
        if type(self._inner).__name__ != "PegasusTokenizer":
            return [text]
        return [line for line in text.split("<n>") if line.strip()]

    def pieces(self, tokens: list[int]) -> list[str]:
        """An output's tokens as the vocabulary spells them."""
        return [self._pieces.get(token, "<unk>") for token in tokens]

    @cached_property
    def _pieces(self) -> dict[int, str]:
        with _LOCK:
            source, target = self.vocabularies()
        return {token: piece for piece, token in (target or source | self._languages).items()}

    def decode_faithfully(self, tokens: list[int]) -> str:
        """Like `decode`, but keep every space, and write U+FFFD for the unknown token."""
        hidden = self._special_tokens
        with _LOCK:
            text = self._inner.decode(
                [token for token in tokens if token not in hidden],
                skip_special_tokens=False,
                clean_up_tokenization_spaces=False,
            )
        return text.replace("<unk>", "\ufffd")

    @cached_property
    def _special_tokens(self) -> set[int]:
        return {*self._inner.all_special_ids, *self._languages.values()} - {self.unknown_tokens[1]}


def open_tokenizer(name: str, folder: Path) -> Any:
    with failing_as(f"the tokenizer of {name} is missing or damaged", Exception):
        inner = _open(folder)
    _check_files(name, folder, inner)
    return inner


def _reversed_fsmt(tokenizer: Any) -> Any:
    """FSMT's tokenizer encodes only sources. This copy encodes targets instead."""
    turned = copy(tokenizer)
    turned.src_lang = tokenizer.tgt_lang
    turned.encoder = {piece: token for token, piece in tokenizer.decoder.items()}
    return turned


def _open(folder: Path) -> Any:
    if direct := DirectTokenizer.find(folder):
        return direct
    from sentencepiece import SentencePieceProcessor
    from transformers import AutoTokenizer  # it takes seconds to import

    # transformers takes a damaged sentencepiece model for tiktoken's, and says to install that.
    for path in () if (folder / "tokenizer.json").exists() else folder.glob("s*piece*.model"):
        if path.stat().st_size:
            with failing_as(f"the tokenizer's {path} is damaged", OSError, RuntimeError):
                SentencePieceProcessor(model_file=str(path))
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def _check_files(name: str, folder: Path, tokenizer: Any) -> None:
    """Check the files, as transformers silently builds a useless tokenizer without them."""
    wanted = set(tokenizer.vocab_files_names.values()) - {"tokenizer_config.json"}
    if not wanted or (folder / "tokenizer.json").exists():  # ByT5 needs no file
        return
    found = [folder / file for file in sorted(wanted) if (folder / file).exists()]
    if not found:
        raise SpecDecError(f"{name} has no tokenizer files: save the tokenizer beside it")
    for path in found:
        if not path.stat().st_size:
            raise SpecDecError(f"the tokenizer of {name} is damaged: {path.name} is empty")


def _language_tokens(tokenizer: Any) -> dict[str, int]:
    """Map each language code to its token id."""
    if hasattr(tokenizer, "supported_language_codes"):
        tags = [tag for tag in tokenizer.get_vocab() if re.fullmatch(">>.+<<", tag)]
        return {tag[2:-2]: tokenizer.convert_tokens_to_ids(tag) for tag in tags}
    # Fine-tuning adds languages as tokens, and NLLB lists them nowhere else.
    added = tokenizer.get_added_vocab()
    codes = {code: added[code] for code in added if re.fullmatch("[a-z]{2,3}_[A-Za-z]+", code)}
    return codes | getattr(tokenizer, "lang_code_to_id", {})
