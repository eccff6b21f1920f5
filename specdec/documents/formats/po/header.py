"""A catalog's header: its language, its plural forms and its charset."""

import gettext
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress

from babel import Locale, UnknownLocaleError
from babel.messages.plurals import get_plural

from specdec.documents.formats import Context
from specdec.documents.formats.placeholders import SAMPLE_NUMBERS
from specdec.documents.formats.po.entries import Entry, without_byte_escapes
from specdec.errors import SpecDecError
from specdec.loaders.tasks import iso_code

_PLURAL_FORMS = re.compile(r"nplurals\s*=\s*([1-9])\s*;\s*plural\s*=([^;]+)")
# What gettext assumes of a catalog that has no rule.
_ENGLISH_FORMS = "nplurals=2; plural=(n != 1);"
_CHARSET = re.compile(
    r'(?<![^\r\n\ufeff])msgid\s*+""\s*+msgstr\s*+(?:"(?:[^"\\\r\n]|\\.)*+"\s*+){0,99}?'
    r'"[^"\r\n]{0,999}?\bcharset=([\w.:-]+)'
)


def fields_of(header: str) -> dict[str, str]:
    """The header's values, by their names in lower case."""
    fields = (line.partition(":") for line in header.split("\n"))
    return {name.strip().lower(): value.strip() for name, _, value in fields}


def completed(header: str, entries: Sequence[Entry], context: Context) -> str:
    """The header of the translation. Raises SpecDecError if the catalog is another language's."""
    fields, changes = fields_of(header), {}
    translated = [entry for entry in entries if entry.is_translated]
    language, target = fields.get("language", ""), context.target_lang
    # A template names no language, or the one that it is written in.
    is_template = language in ("", "LANGUAGE", "LL") or (_is(language, "en") and not translated)
    if target and is_template:
        changes["Language"] = language = target.replace("-", "_")
    elif target and not _is(language, target):
        raise SpecDecError(
            f"the catalog's header says `Language: {language}`, and the translation is to {target}"
        )

    written = {len(e.translations) for e in translated if "msgid_plural" in e.values}
    has_rule = _PLURAL_FORMS.search(fields.get("plural-forms", ""))
    needs_rule = "plural-forms" in fields or any("msgid_plural" in e.values for e in entries)
    # Extractors put English's rule in a template.
    is_default = has_rule and has_rule[1] == "2" and "Language" in changes and not written
    if is_default or (needs_rule and not has_rule):
        changes["Plural-Forms"] = _usual_forms(language, written)

    # A template has no charset yet, and ASCII is too small.
    charset = _codec(fields.get("content-type", "").partition("charset=")[2])
    if not (charset and (context.encoding or charset.lower() == "utf-8")):
        changes["Content-Type"] = "text/plain; charset=UTF-8"
    return _changed(header, changes)


def plural_forms(header: str) -> list[list[int]]:
    """For each form, the sample numbers that select it."""
    found = _PLURAL_FORMS.search(f"{fields_of(header).get('plural-forms', '')};{_ENGLISH_FORMS}")
    assert found
    forms: list[list[int]] = [[] for _ in range(int(found[1]))]
    try:
        rule = gettext.c2py(found[2])
        for number in SAMPLE_NUMBERS:
            forms[rule(number)].append(number)
    except (ValueError, ZeroDivisionError, IndexError) as error:
        raise SpecDecError(f"the header's Plural-Forms is not valid: {error}") from None
    return forms


def declared_encoding(data: bytes) -> str | None:
    found = _CHARSET.search(data.decode("latin-1"))
    return _codec(found[1]) if found else None


def encode(source: str, output: str, encoding: str) -> bytes:
    """Encode in the header's charset, or change to UTF-8 if that charset lacks a letter."""
    if output == source or not (found := _CHARSET.search(output)):
        return output.encode(encoding if output == source else "utf-8")
    with suppress(UnicodeEncodeError):
        return output.encode(found[1])
    output = f"{output[: found.start(1)]}UTF-8{output[found.end(1) :]}"
    return without_byte_escapes(output, found[1]).encode()


def _codec(charset: str) -> str | None:
    """The charset if it extends ASCII, as a catalog's must. None for any other, and for ASCII."""
    with suppress(LookupError, UnicodeError):
        if 'msgid "\\'.encode(charset) == b'msgid "\\' and "ascii" not in charset.lower():
            return charset
    return None


def _is(language: str, tag: str) -> bool:
    """Whether a catalog's language, such as `pt_BR`, `sr@latin` or `French`, is the tag's."""
    code, wanted = iso_code(re.sub("[@. ].*", "", language)), iso_code(tag)
    name = Locale("en").languages.get(wanted, wanted)
    return code in (wanted, name.lower()) or {code, wanted} == {"no", "nb"}


def _usual_forms(language: str, counts: Iterable[int]) -> str:
    """The language's rule, if the plurals that people wrote have its number of forms."""
    with suppress(ValueError, UnknownLocaleError):
        usual = get_plural(language or "en")
        if set(counts) != {2} or usual.num_plurals == 2:
            return usual.plural_forms
    return _ENGLISH_FORMS


def _changed(header: str, changes: dict[str, str]) -> str:
    for name, value in changes.items():
        header, count = re.subn(f"(?im)^{name}:.*", f"{name}: {value}", header)
        if not count:
            header = f"{header.rstrip()}\n{name}: {value}\n".lstrip()
    return header
