"""Languages as LibreTranslate's clients name them: "de", "tl", "pt-BR" and "zh-Hans"."""

import re
from collections.abc import Collection, Iterable
from functools import lru_cache
from typing import NamedTuple

from babel import Locale
from babel.core import get_global

from specdec.loaders.tasks import iso_code

# Codes that LibreTranslate and OPUS-MT made up.
_MADE_UP = {"zt": "zh_Hant", "pb": "pt_BR", "pob": "pt_BR", "zhs": "zh_Hans", "zht": "zh_Hant"}
# Where LibreTranslate's code is not the one that CLDR prefers.
_RENAMED = {"fil": "tl", "no": "nb"}
_CODE = re.compile(r"[A-Za-z]{2,3}(?:[-_]\w{2,8}){0,2}", re.ASCII)
_LONGEST_CODE = 21
_ENGLISH = Locale("en")


class Tag(NamedTuple):
    language: str
    # The stated script, or else the usual one.
    script: str
    region: str

    @classmethod
    def of(cls, code: str) -> "Tag":
        return _tag(code) if len(code) <= _LONGEST_CODE else cls(code, "", "")

    @property
    def full(self) -> str:
        is_plain = self.language != "zh" and self.script == _usual_script(self.language)
        return "-".join(filter(None, [self.language, "" if is_plain else self.script, self.region]))

    @property
    def short(self) -> str:
        """Brazil's is the only region that LibreTranslate tells apart."""
        return self.full if self.full == "pt-BR" else self._replace(region="").full


@lru_cache(maxsize=2048)
def _tag(code: str) -> Tag:
    if not _CODE.fullmatch(code):
        return Tag(code, "", "")
    code = _MADE_UP.get(code.lower(), code)
    language, *implied = iso_code(code).split("_")
    details = [*re.split("[-_]", code)[1:], *implied]
    region = next((d.upper() for d in details if len(d) < 4 and d != "XX"), "")
    script = next((d.title() for d in details if len(d) == 4), _usual_script(language, region))
    return Tag(_RENAMED.get(language, language), script, region)


def _usual_script(language: str, region: str = "") -> str:
    likely = get_global("likely_subtags")
    return (likely.get(f"{language}_{region}") or likely.get(language, "_Latn")).split("_")[1]


def client_codes(own_codes: Iterable[str]) -> dict[str, str]:
    """A model's codes, by the codes that clients use. A variety keeps its region: "es-AR"."""

    def rank(own: str) -> tuple[bool, ...]:
        return bool(Tag.of(own).region), "_" not in own, not own.startswith(Tag.of(own).language)

    codes: dict[str, str] = {}
    for own in sorted(own_codes, key=rank):
        choices = Tag.of(own).short, Tag.of(own).full, own.partition("_")[0]
        codes[next((code for code in choices if code not in codes), own)] = own
    return codes


def matches(code: str, served: Collection[str]) -> list[str]:
    """The served codes for this language in this script, the closest first."""
    tag = Tag.of(code)
    # CLDR merges a few languages that models tell apart, such as Twi and Akan.
    closest = [code, code[:3], tag.full, tag.short, *served]
    return [
        each for each in dict.fromkeys(closest) if each in served and Tag.of(each)[:2] == tag[:2]
    ]


def standard(own: str) -> str:
    """A model's code, in a spelling that the model takes and that suits a file's `lang`."""
    return Tag.of(own).short if own in _MADE_UP else own


def is_language(code: str) -> bool:
    return Tag.of(code).language in _ENGLISH.languages


def name_of(code: str) -> str:
    tag = Tag.of(code)
    details = [_ENGLISH.scripts.get(tag.script, tag.script)] * (tag.script in code)
    details += [_ENGLISH.territories.get(tag.region, tag.region)] * bool(tag.region)
    name = _ENGLISH.languages.get(tag.language, code)
    return f"{name} ({', '.join(details)})" if any(details) else name


@lru_cache(maxsize=1)
def codes_by_name() -> dict[str, str]:
    """By English name, in lower case."""
    named = _ENGLISH.languages.items()
    codes = {name.lower(): code.replace("_", "-") for code, name in named if code != "und"}
    return codes | {"chinese (traditional)": "zh-Hant", "portuguese (brazil)": "pt-BR"}
