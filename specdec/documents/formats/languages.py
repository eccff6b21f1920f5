"""What a language tag, such as that of a `lang` attribute, says."""

import re

from babel.core import get_global

from specdec.loaders.tasks import iso_code

_TAG = re.compile(r"\s*([a-z]{2,3})(?:[-_]([a-z]{4}))?(?:[-_][a-z\d]+)*\s*", re.IGNORECASE)
_RIGHT_TO_LEFT = {"Adlm", "Arab", "Hebr", "Mand", "Nkoo", "Rohg", "Samr", "Syrc", "Thaa"}


def language_of(tag: str | None) -> str | None:
    """The tag without script and region. None for a non-language, such as "python" or "und"."""
    if not (found := _TAG.fullmatch(tag or "")) or (code := found[1].lower()) in ("mul", "und"):
        return None
    language = iso_code(code).partition("_")[0]
    return "no" if language == "nb" else language


def script_of(tag: str) -> str:
    """The script that the tag names, or else the usual one, as in "Latn"."""
    stated = found[2] if (found := _TAG.fullmatch(tag)) else None
    return stated.title() if stated else _likely(tag)[1]


def direction_of(tag: str) -> str:
    return "rtl" if script_of(tag) in _RIGHT_TO_LEFT else "ltr"


def with_region(tag: str) -> str:
    """The tag as Office spells it, in which "de" is "de-DE"."""
    language, *details = tag.split("-")
    stated = (detail for detail in details if len(detail) != 4)
    return "-".join(filter(None, [language, next(stated, _likely(tag)[2])]))


def _likely(tag: str) -> list[str]:
    """The language, and its likeliest script and region. What is unknown is empty."""
    known = get_global("likely_subtags")
    usual = known.get(tag.replace("-", "_")) or known.get(language_of(tag) or "", "")
    return [*usual.split("_"), "", ""]
