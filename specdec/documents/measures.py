"""Put back units and currencies. Models write "8 Meter" for "8 feet", as translators convert them.

The names come from the Unicode CLDR, by way of Babel.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import regex
from babel import Locale, localedata
from babel.numbers import get_currency_name, list_currencies
from babel.units import format_unit

from specdec.documents.sentences import Range

_UNITS = {
    "length": "inch foot yard mile millimeter centimeter meter kilometer",
    "area": "square-foot square-mile acre square-meter square-kilometer hectare",
    "volume": "pint gallon milliliter liter",
    "mass": "ounce pound gram kilogram",
    "speed": "mile-per-hour kilometer-per-hour",
    "temperature": "fahrenheit celsius",
}
_SYMBOLS = {"USD": "$", "EUR": "\u20ac", "GBP": "\u00a3", "INR": "\u20b9", "CHF": "CHF"}
# Between them, these take each plural form of most languages.
_COUNTS = (5, 1, 2, 100)
_NUMBER = r"\d++(?:[.,\u00a0\u202f ]\d++)*+"
# A number with its currency sign.
AMOUNT = regex.compile(rf"\p{{Sc}} ?{_NUMBER}\p{{L}}*|(?<![\d.,]){_NUMBER} ?\p{{Sc}}")
_NUMBER_BEFORE = regex.compile(r"(?r)(?<!\d)(\d[\d.,]*)[ \u00a0-]?\Z")
_NUMBER_AFTER = regex.compile(r" ?(\d[\d.,]*)")


class _Unit(NamedTuple):
    kind: str
    name: str


class _Mention(NamedTuple):
    range: Range
    spelling: str
    # A pound is a mass or a currency.
    units: frozenset[_Unit]
    # The digits of the number beside it, if there is one.
    number: str


def with_source_units(
    source: str, output: str, source_lang: str | None, target_lang: str | None
) -> tuple[str, bool]:
    """The output with the source's units, and whether it still lacks one of its currency signs."""
    if not (
        source_lang and target_lang and all(map(localedata.exists, (source_lang, target_lang)))
    ):
        return output, False
    if not (given := list(_mentions(source, source_lang))):
        return output, False
    written = list(_mentions(output, target_lang))
    missing = [each for each in given if not any(each.units & own.units for own in written)]
    for own in reversed(written):
        alike = [each for each in given if own.number and each.number == own.number]
        if any(each.units & own.units for each in alike or given):
            continue
        kinds = {unit.kind for unit in own.units}
        meant = {unit for each in alike or missing for unit in each.units if unit.kind in kinds}
        if len(meant) == 1:
            [unit] = meant
            missing = [each for each in missing if unit not in each.units]
            output = output[: own.range[0]] + _name(unit, own, target_lang) + output[own.range[1] :]
    return output, any(each.spelling in _SYMBOLS.values() for each in missing)


def _mentions(text: str, language: str) -> Iterator[_Mention]:
    pattern, units = _names(language)
    for found in pattern.finditer(text):
        name, start = found["name"], found.start()
        number = _NUMBER_BEFORE.search(text, max(start - 30, 0), start)
        if is_sign := name.upper() in {*_SYMBOLS, *_SYMBOLS.values()}:
            number = _NUMBER_AFTER.match(text, found.end()) or number
        # Alone, "in" and "m" are other words.
        if number or is_sign or len(name) > 3:
            digits = "".join(filter(str.isdecimal, number[1] if number else ""))
            yield _Mention(found.span(), name, frozenset(units[name.lower()]), digits)


def _name(unit: _Unit, replaced: _Mention, language: str) -> str:
    count = 1 if replaced.number == "1" else _COUNTS[0]
    if unit.kind != "currency":
        return _unit_name(unit, count, "long", language)
    is_sign = not replaced.spelling.isalpha() or replaced.spelling.isupper()
    return _SYMBOLS[unit.name] if is_sign else _currency_nouns(count, language)[unit.name]


@cache
def _names(language: str) -> tuple[regex.Pattern, dict[str, set[_Unit]]]:
    """A pattern for all names, and the units that each name stands for."""
    units: dict[str, set[_Unit]] = defaultdict(set)
    for count in _COUNTS:
        for code, noun in _currency_nouns(count, language).items():
            for name in (code, _SYMBOLS[code], noun):
                units[name.lower()].add(_Unit("currency", code))
        for unit in (_Unit(kind, name) for kind in _UNITS for name in _UNITS[kind].split()):
            for locale in [language, *["en_GB"] * (language == "en")]:
                for length in ("long", "short"):
                    units[_unit_name(unit, count, length, locale).lower()].add(unit)
    words = [name for name in units if name[-1:].isalpha()]
    signs = [name for name in units if name and name not in words]
    # A long name may have a case ending, and a currency its country's code.
    pattern = r"""(?<!\p{L})(?-i:\p{Lu}{2}[- ]?)??
        (?:(?P<name>\L<words>)(?:(?<=\p{L}{4})[ns])?(?!\p{L})|(?P<name>\L<signs>))"""
    flags = regex.IGNORECASE | regex.VERBOSE
    return regex.compile(pattern, flags, words=words, signs=signs), units


def _unit_name(unit: _Unit, count: int, length: Any, locale: str) -> str:
    spelled = format_unit(count, "-".join(unit), length, locale=locale)
    return " ".join(regex.sub(rf"{count}(?:\sde\b)?", "", spelled).split())


@cache
def _currency_nouns(count: int, language: str) -> dict[str, str]:
    """Of each name, the word that most other names have too: "pounds" in "British pounds"."""
    locale = Locale.parse(language)
    words = {
        code: regex.findall(r"[\p{L}\p{M}]+", get_currency_name(code, count, locale))
        for code in list_currencies()
    }
    uses = Counter(word for own in words.values() for word in own)
    return {code: max(words[code], key=uses.__getitem__) for code in _SYMBOLS}
