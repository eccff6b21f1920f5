"""The options of a `generate` call, checked as far as they can be without the model."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any, Literal

from specdec.errors import SpecDecError

Name = str | os.PathLike[str]

DTYPES = ("float32", "bfloat16", "float16")
TOKENIZERS = ("moses", "none")

_LEAST = {
    "batch_size": 1,
    "beta": 1,
    "block_size": 1,
    "max_new_tokens": 1,
    "max_source_tokens": 1,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
}


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is a keyword of `generate` and a flag. None leaves it to the checkpoint or us."""

    prefix: str = ""
    source_lang: str | None = None
    target_lang: str | None = None
    max_source_tokens: int | None = None

    batch_size: int | None = None
    block_size: int | None = None
    beta: int = 1
    tau: float | None = None

    max_new_tokens: int | None = None
    min_new_tokens: int | None = None
    no_repeat_ngram_size: int | None = None
    repetition_penalty: float | None = None
    forced_bos_token_id: int | Literal["none"] | None = None
    forced_eos_token_id: int | Literal["none"] | None = None
    bad_words_ids: Sequence[Sequence[int]] | None = None
    suppress_tokens: Sequence[int] | None = None
    begin_suppress_tokens: Sequence[int] | None = None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "Options":
        known = [field.name for field in fields(cls)]
        if unknown := sorted(keywords.keys() - known):
            options = ", ".join(known)
            raise SpecDecError(f"there is no option {unknown[0]!r}; the options are {options}")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def __post_init__(self) -> None:
        for name, least in _LEAST.items():
            check_whole_number(name, getattr(self, name), least)
        check_text("--prefix", self.prefix)
        if self.tau is not None and not (_is_number(self.tau) and self.tau >= 0):
            raise SpecDecError(f"--tau must be a number of nats, 0 or more, not {self.tau!r}")
        if self.tau is not None and self.beta == 1:
            raise SpecDecError("--tau needs --beta 2 or more: --beta 1 keeps the top token only")
        penalty = self.repetition_penalty
        if penalty is not None and not (_is_number(penalty) and penalty > 0):
            raise SpecDecError(f"--repetition-penalty must be a number above 0, not {penalty!r}")
        if (self.min_new_tokens or 0) > (self.max_new_tokens or math.inf):
            raise SpecDecError(
                f"--min-new-tokens {self.min_new_tokens} is more than "
                f"--max-new-tokens {self.max_new_tokens}"
            )


@dataclass(frozen=True, kw_only=True)
class TextFiles:
    """How a fairseq checkpoint reads text. None leaves it to what is found beside the file."""

    source_dict: Name | None = None
    target_dict: Name | None = None
    # A path, or "none".
    bpe_model: Name | None = None
    tokenizer: str | None = None

    def __post_init__(self) -> None:
        for name, value in self.named().items():
            if not isinstance(value, str | os.PathLike):
                raise SpecDecError(f"{flag(name)} must be a string or a path, not {value!r}")
        if self.target_dict and not self.source_dict:
            raise SpecDecError("--target-dict needs --source-dict")
        if self.tokenizer not in (None, *TOKENIZERS):
            raise SpecDecError(f"--tokenizer must be moses or none, not {self.tokenizer!r}")

    def named(self) -> dict[str, Name]:
        return {name: value for name, value in vars(self).items() if value is not None}


def flag(name: str) -> str:
    """How messages spell an option."""
    return "--" + name.replace("_", "-")


def is_whole_number(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_whole_number(name: str, value: Any, least: int, most: int = 2**40) -> None:
    if value is None:
        return
    if not (is_whole_number(value) and value >= least):
        raise SpecDecError(f"{flag(name)} must be a whole number, {least} or more, not {value!r}")
    if value > most:
        raise SpecDecError(f"{flag(name)} must be at most {most}, not {value}")


def check_threads(threads: int | None) -> None:
    check_whole_number("threads", threads, least=1, most=1024)


def check_text(what: str, value: object) -> None:
    if not isinstance(value, str):
        raise SpecDecError(f"{what} must be a string, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise SpecDecError(f"{what} is not valid Unicode: it holds a lone surrogate") from None


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
