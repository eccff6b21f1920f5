"""The options of a `generate` call, checked as far as they can be without the model."""

import math
import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from numbers import Integral, Real
from typing import Any, Literal

from specdec.errors import SpecDecError, option

Name = str | os.PathLike[str]

FLOATS = ("float32", "bfloat16", "float16")
DTYPES = (*FLOATS, "int8")
TOKENIZERS = ("moses", "none")

_MINIMUMS = {
    "batch_size": 1,
    "batch_tokens": 1,
    "beta": 1,
    "block_size": 1,
    "max_new_tokens": 1,
    "max_source_tokens": 1,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "top_k": 1,
}
# These options affect speed and memory, but never the output.
BATCHING = ("batch_size", "batch_tokens")
_FOR_SAMPLING = ("temperature", "top_k", "top_p", "lenience", "seed")
# The number is capped because an input's samples stay in memory until all are done.
_MAX_SAMPLES = 2**20
_FOR_BEAMS = ("nbest", "length_penalty", "early_stopping")
_MAX_BEAMS = 1024
# With a larger penalty, a long output's length raised to that power overflows.
_MAX_LENGTH_PENALTY = 20
# Beyond this, a logit times the repetition penalty may overflow float32.
_MAX_PENALTY = 1e30

EarlyStopping = bool | Literal["never"]


@dataclass(frozen=True)
class BeamSettings:
    """Beam search's settings, with the same meanings as in transformers."""

    size: int = 1
    outputs: int = 1
    length_penalty: float = 1.0
    early_stopping: EarlyStopping = False


@dataclass(frozen=True, kw_only=True)
class Options:
    """Each field is a keyword of `generate` and a flag. None means the default."""

    prefix: str = ""
    source_lang: str | None = None
    target_lang: str | None = None
    max_source_tokens: int | None = None
    target_prefix: str | None = None

    batch_size: int | None = None
    batch_tokens: int | None = None
    block_size: int | None = None
    beta: int = 1
    tau: float | None = None
    # A function of `specdec.Guesses`. A translation memory's keys hold the other fields' `repr`.
    acceptance: Callable[[Any], Any] | None = field(default=None, repr=False)

    sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    lenience: float | None = None
    seed: int | None = None
    num_samples: int | None = None

    beam: int | None = None
    nbest: int | None = None
    length_penalty: float | None = None
    early_stopping: EarlyStopping | None = None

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
        known = [each.name for each in fields(cls)]
        if unknown := sorted(keywords.keys() - known):
            options = ", ".join(known)
            raise SpecDecError(f"there is no option {unknown[0]!r}; the options are {options}")
        return cls(**{name: value for name, value in keywords.items() if value is not None})

    def __post_init__(self) -> None:
        for name, least in _MINIMUMS.items():
            check_whole_number(name, getattr(self, name), least)
        check_text(option("prefix"), self.prefix)
        if self.target_prefix is not None:
            check_text(option("target_prefix"), self.target_prefix)
        self._check_sampling()
        self._check_beams()
        self._check_acceptance()
        self._check_number("tau", lambda tau: tau >= 0, "a number of nats, 0 or more")
        if self.tau is not None and self.beta == 1:
            raise SpecDecError(
                f"{option('tau')} needs {option('beta')} 2 or more: {option('beta')} 1 keeps the "
                "top token only"
            )
        self._check_number("repetition_penalty", lambda penalty: penalty > 0, "a number above 0")
        low, high = 1 / _MAX_PENALTY, _MAX_PENALTY
        self._check_number(
            "repetition_penalty", lambda p: low <= p <= high, f"from {low} to {high}"
        )
        if (self.min_new_tokens or 0) > (self.max_new_tokens or math.inf):
            raise SpecDecError(
                f"{option('min_new_tokens')} {self.min_new_tokens} is more than "
                f"{option('max_new_tokens')} {self.max_new_tokens}"
            )

    @property
    def is_random(self) -> bool:
        return bool(self.sample) and self.temperature != 0

    @property
    def has_beams(self) -> bool:
        return (self.beam or 1) > 1

    @property
    def outputs_each(self) -> int:
        return max(self.num_samples or 1, self.nbest or 1)

    @property
    def lossy_rule(self) -> str | None:
        """The name of the rule that lets drafts change the output or its distribution, if any."""
        if self.beta > 1:
            return "relaxed acceptance"
        if self.acceptance is not None:
            return "a custom acceptance rule"
        return None if self.lenience in (None, 1) else "lenience"

    def check_gives_one_output(self, call: str) -> None:
        """Refuse the options that make no sense for the sentences of a document."""
        for name in ("nbest", "num_samples", "target_prefix", "acceptance"):
            if getattr(self, name) not in (None, 1):
                raise SpecDecError(f"{call} takes no {name}: that is for generate")

    def seeded(self) -> "Options":
        """Add a random seed, if the options sample and have none."""
        needs_one = self.is_random and self.seed is None
        return replace(self, seed=secrets.randbits(32)) if needs_one else self

    def without_drafts(self) -> "Options":
        return replace(self, block_size=None, beta=1, tau=None, lenience=None, acceptance=None)

    def without_beams(self) -> "Options":
        return replace(self, beam=None, nbest=None, length_penalty=None, early_stopping=None)

    def _check_number(self, name: str, is_allowed: Callable[[float], bool], allowed: str) -> None:
        value = getattr(self, name)
        if value is not None and not (_is_number(value) and is_allowed(value)):
            raise _must_be(name, allowed, value)

    def _check_acceptance(self) -> None:
        if self.acceptance is None:
            return
        if not callable(self.acceptance) or isinstance(self.acceptance, type):
            raise _must_be("acceptance", "a function of specdec.Guesses", self.acceptance)
        others = {"beta": self.beta > 1, "beam": self.has_beams, "sample": self.sample}
        if name := next(filter(others.get, others), None):
            raise SpecDecError(
                f"{option('acceptance')} is a rule for greedy decoding, and cannot go with "
                f"{option(name)}"
            )

    def _check_beams(self) -> None:
        check_whole_number("beam", self.beam, 1, _MAX_BEAMS)
        check_whole_number("nbest", self.nbest, 1)
        most = _MAX_LENGTH_PENALTY
        self._check_number("length_penalty", lambda p: abs(p) <= most, f"from -{most} to {most}")
        if not isinstance(stop := self.early_stopping, bool | None) and stop != "never":
            raise _must_be("early_stopping", "true, false or never", stop)

        named = [name for name in _FOR_BEAMS if getattr(self, name) is not None]
        if named and not self.has_beams and (named, self.nbest) != (["nbest"], 1):
            raise SpecDecError(f"{option(named[-1])} needs {option('beam')} 2 or more")
        if (self.nbest or 1) > (self.beam or 1):
            raise SpecDecError(
                f"{option('nbest')} {self.nbest} is more than {option('beam')} {self.beam}"
            )
        if self.has_beams and (self.sample or self.beta > 1):
            raise SpecDecError(
                f"{option('beam')} cannot go with {option('sample' if self.sample else 'beta')}"
            )

    def _check_sampling(self) -> None:
        if not isinstance(self.sample, bool | None):
            raise _must_be("sample", "True or False", self.sample)
        check_whole_number("seed", self.seed, 0, most=2**64 - 1)
        check_whole_number("num_samples", self.num_samples, 1, _MAX_SAMPLES)
        self._check_number("temperature", lambda heat: heat >= 0, "a number, 0 or more")
        for name in ("top_p", "lenience"):
            self._check_number(name, lambda share: 0 < share <= 1, "above 0 and at most 1")

        named = [name for name in _FOR_SAMPLING if getattr(self, name) is not None]
        named += ["num_samples"] if (self.num_samples or 1) > 1 else []
        if named and not self.sample:
            raise SpecDecError(f"{option(named[0])} needs {option('sample')}")
        if self.sample and (self.beta > 1 or self.tau is not None):
            raise SpecDecError(
                f"{option('beta')} and {option('tau')} relax greedy decoding, so they cannot go "
                f"with {option('sample')}; sampling has {option('lenience')}"
            )
        if self.lenience not in (None, 1) and self.temperature == 0:
            raise SpecDecError(
                f"{option('lenience')} changes nothing at {option('temperature')} 0: use "
                f"{option('beta')} and {option('tau')}, without {option('sample')}"
            )


@dataclass(frozen=True, kw_only=True)
class TextFiles:
    """How a fairseq checkpoint reads text. A field that is None is detected from its files."""

    source_dict: Name | None = None
    target_dict: Name | None = None
    # A path, or "none".
    bpe_model: Name | None = None
    tokenizer: str | None = None

    def __post_init__(self) -> None:
        for name, value in self.named().items():
            if not isinstance(value, str | os.PathLike):
                raise _must_be(name, "a string or a path", value)
        if self.target_dict and not self.source_dict:
            raise SpecDecError(f"{option('target_dict')} needs {option('source_dict')}")
        if self.tokenizer not in (None, *TOKENIZERS):
            raise _must_be("tokenizer", "moses or none", self.tokenizer)

    def named(self) -> dict[str, Name]:
        return {name: value for name, value in vars(self).items() if value is not None}


def flag(name: str) -> str:
    """Spell an option as its flag."""
    return "--" + name.replace("_", "-")


def is_whole_number(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_whole_number(name: str, value: Any, least: int, most: int = 2**40) -> None:
    if value is None:
        return
    if not (is_whole_number(value) and value >= least):
        raise _must_be(name, f"a whole number, {least} or more", value)
    if value > most:
        raise SpecDecError(f"{option(name)} must be at most {most}, not {value}")


def check_threads(threads: int | None) -> None:
    check_whole_number("threads", threads, least=1, most=1024)


def check_text(what: str, value: object) -> None:
    if not isinstance(value, str):
        raise SpecDecError(f"{what} must be a string, not {type(value).__name__}")
    try:
        value.encode()
    except UnicodeEncodeError:
        raise SpecDecError(f"{what} is not valid Unicode: it holds a lone surrogate") from None


def _must_be(name: str, allowed: str, value: object) -> SpecDecError:
    return SpecDecError(f"{option(name)} must be {allowed}, not {value!r}")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)
