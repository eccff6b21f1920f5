"""What the tags in `lang` attributes say."""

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


def direction_of(tag: str) -> str:
    usual = get_global("likely_subtags").get(language_of(tag) or "", "")
    stated = found[2] if (found := _TAG.fullmatch(tag)) else None
    return "rtl" if _RIGHT_TO_LEFT & {*(stated or usual).title().split("_")} else "ltr"
