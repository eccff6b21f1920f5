"""What a checkpoint can be asked to do: its languages by ISO code, and T5's task prefixes."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from functools import lru_cache
from typing import Any, NamedTuple

from specdec.errors import SpecDecError, option

# A model with more languages than this lists only the likeliest in an error.
_MOST_LISTED = 12
_TRANSLATION_TASK = re.compile(r"translation_(\w+)_to_(\w+)")
_ANY_PREFIX = re.compile(r"[\w -]{1,40}:")
# Codes that OPUS-MT made up.
_OPUS_CODES = {"pob": "pt_BR", "zhs": "zh_Hans", "zht": "zh_Hant"}
# ISO 639-5's families, then "multiple languages" and Serbo-Croatian.
_GROUPS = """
    aav afa alg alv apa aqa aql art ath auf aus awd azc bad bai bat ber bih bnt btk cai cau cba ccn
    ccs cdc cdd cel cmc cpe cpf cpp crp csu cus day dmn dra egx esx euq fiu fox gem gme gmq gmw grk
    hmx hok hyx iir ijo inc ine ira iro itc jpx kar kdo khi kro map mkh mno mun myn nah nai ngf nic
    nub omq omv oto paa phi plf poz pqe pqw pra qwe roa sai sal sdv sem sgn sio sit sla smi son sqj
    ssa syd tai tbq trk tup tut tuw urj wak wen xgn xnd ypk zhx zle zls zlw znd
    mul hbs sh
"""


class Direction(NamedTuple):
    """Two languages in the model's own codes, and the prefix that asks T5 for them."""

    source: str | None = None
    target: str | None = None
    prefix: str = ""


@dataclass(frozen=True)
class Tasks:
    name: str
    # The model's own codes.
    sources: Sequence[str] = ()
    targets: Sequence[str] = ()
    # T5's task prefix for each language pair.
    prefixes: Mapping[tuple[str, str], str] = field(default_factory=dict)
    # The settings of transformers' summarization pipeline, if the checkpoint has any.
    summarization: Mapping[str, Any] = field(default_factory=dict)
    # Whether a source begins with its task, and whether any wording will do, as for Flan-T5.
    reads_prefix: bool = False
    takes_instructions: bool = False
    # In place of `sources`, where a Marian tokenizer names a group such as ROMANCE. It does not
    # list the members, and the model is not told which one it reads, so any language is taken.
    source_group: str = ""

    @classmethod
    def from_config(
        cls, name: str, config: Mapping[str, Any], sources: Sequence[str], targets: Sequence[str]
    ) -> "Tasks":
        """`sources` and `targets` are the tokenizer's languages."""
        listed = config.get("task_specific_params")
        listed = listed if isinstance(listed, dict) else {}
        listed = {task: own for task, own in listed.items() if isinstance(own, dict)}
        is_t5, is_marian = (config.get("model_type") == kind for kind in ("t5", "marian"))
        prefixes = {
            (found[1], found[2]): own["prefix"]
            for task, own in listed.items()
            if is_t5 and (found := _TRANSLATION_TASK.fullmatch(task)) and own.get("prefix")
        }
        if prefixes:
            sources, targets = (sorted(set(side)) for side in zip(*prefixes, strict=True))
        is_gated = "gated" in str(config.get("feed_forward_proj"))
        group = "+".join(sources) if is_marian and any(map(_is_group, sources)) else ""
        summarization = listed.get("summarization", {})
        return cls(
            name, () if group else sources, targets, prefixes, summarization, is_t5, is_gated, group
        )

    def direction(self, source: str | None, target: str | None) -> Direction:
        """Each language is an ISO code, the model's own code, or None."""
        own_source = self._own_source(source)
        own_target = self._own_code("target", target, self.targets)
        if not self.prefixes or not (own_source or own_target):
            return Direction(own_source, own_target)
        pairs = [
            (s, t) for s, t in self.prefixes if own_source in (None, s) and own_target in (None, t)
        ]
        if len(pairs) != 1:
            raise SpecDecError(
                f"{self.describe()}: name one pair by {option('source_lang')} and "
                f"{option('target_lang')}"
            )
        return Direction(*pairs[0], self.prefixes[pairs[0]])

    def pair_for(self, prefix: str | None) -> tuple[str, str] | None:
        """The source and target languages that one of T5's prefixes asks for."""
        return next((pair for pair, own in self.prefixes.items() if own == prefix), None)

    def describe(self) -> str:
        if self.prefixes:
            return f"{self.name} translates {', '.join(map(' to '.join, self.prefixes))}"
        if len(self.targets) > _MOST_LISTED:
            return f"{self.name} translates to {len(self.targets)} languages"
        origin = ", ".join(self.sources) or self.source_group
        return f"{self.name} translates {origin}{' ' * bool(origin)}to {', '.join(self.targets)}"

    def is_translation(self, source: str) -> bool:
        """`source` begins with its prefix."""
        return source[:9].lower() == "translate" if self.reads_prefix else bool(self.targets)

    @property
    def known_prefixes(self) -> list[str]:
        return [*self.prefixes.values(), *filter(None, [self.summarization.get("prefix")])]

    def lacks_task(self, source: str) -> bool:
        """Whether T5 is given no task, or a translation that it was not trained on."""
        known = tuple(prefix.strip().lower() for prefix in self.known_prefixes)
        if not (self.reads_prefix and known) or self.takes_instructions:
            return False
        # T5 knows more tasks than its config lists, such as "cola sentence:".
        is_doubtful = self.is_translation(source) or not _ANY_PREFIX.match(source)
        return is_doubtful and not source[:100].lower().startswith(known)

    def _own_source(self, language: str | None) -> str | None:
        if not self.source_group:
            return self._own_code("source", language, self.sources)
        if isinstance(language, str) and _is_language(language):
            return language
        return self._own_code("source", language, [self.source_group])

    def _own_code(self, side: str, language: str | None, codes: Sequence[str]) -> str | None:
        if language is None or language in codes:
            return language
        if not codes:
            only = (
                f"a {option('target_lang')} only"
                if self.targets
                else f"no {option('source_lang')} or {option('target_lang')}"
            )
            raise SpecDecError(
                f"{self.name} has no language codes for its {side}, so it takes {only}"
                + f" (T5 is told its task by {option('prefix')})" * self.reads_prefix
            )
        fitting = _fitting(language, tuple(codes)) if isinstance(language, str) else ()
        if len(fitting) == 1:
            return fitting[0]
        if fitting:
            raise SpecDecError(f"{self.name} has several of {language!r}: {', '.join(fitting)}")
        problem = f"{self.name} has no language {language!r} as a {side}"
        if len(codes) <= _MOST_LISTED:
            raise SpecDecError(f"{problem}; {self.describe().replace(self.name, 'it', 1)}")
        alike = [code for code in codes if code.startswith(str(language)[:2].lower())]
        hints = get_close_matches(str(language), alike or codes, n=5, cutoff=0)
        raise SpecDecError(f"{problem}; its codes include {', '.join(hints)}")


def iso_code(code: str) -> str:
    """The shortest ISO 639 code of a language: "de" for "deu_Latn", "de_DE" and "ger"."""
    from babel.core import get_global

    language = re.split("[-_]", code)[0].lower()
    return get_global("language_aliases").get(language, language)


def _is_group(code: str) -> bool:
    """OPUS-MT's own groups, such as ROMANCE and NORTH_EU, are in capitals."""
    return code.isupper() or code in _GROUPS.split()


def _is_language(code: str) -> bool:
    """Whether `code` may name a language. Any three letters pass, as such codes are so many."""
    from babel import Locale

    iso = iso_code(code).partition("_")[0]
    return bool(re.fullmatch("[a-z]{3}", iso)) or iso in Locale("en").languages


@lru_cache(maxsize=1024)
def _fitting(language: str, codes: tuple[str, ...]) -> tuple[str, ...]:
    """The codes that match `language`. A stated or usual script or region picks among several."""
    from babel.core import get_global

    language = _standard(language)
    if language in codes:  # some models have both pt_BR and pt_br
        return (language,)
    # Models take "no" to be Bokmål.
    iso, stated = iso_code(language), _details(language)
    wanted = {"no", "nb"} if iso in ("no", "nb") else {iso}
    fitting = [code for code in codes if iso_code(_standard(code)) in wanted]
    # Text in another script than the one asked for is of no use.
    if scripts := _scripts(stated):
        fitting = [code for code in fitting if _scripts(_details(code)) <= scripts]
    likely = get_global("likely_subtags")
    regional = next((likely[k] for d in stated if (k := f"{iso}_{d.upper()}") in likely), None)
    usual = _details(regional or likely.get(iso, ""))
    for preferred in (stated, _scripts(usual)):
        fitting = [code for code in fitting if _details(code) & preferred] or fitting
    # A plain code goes before the usual region: that of Portuguese is Brazil.
    plain = [code for code in fitting if not _details(code)]
    return tuple(plain or [code for code in fitting if _details(code) & usual] or fitting)


def _standard(code: str) -> str:
    return _OPUS_CODES.get(code, code).replace("-", "_")


def _details(code: str) -> set[str]:
    """The code's script and region."""
    return set(_standard(code).lower().split("_")[1:])


def _scripts(details: set[str]) -> set[str]:
    return {each for each in details if len(each) == 4}
