"""Tell a catalog from the settings and data that have the same syntax."""

import re
from collections.abc import Sequence
from pathlib import PurePath

from specdec.documents.formats.names import is_language
from specdec.errors import option

_NAME = re.compile(r"i18n|l10n|intl|locales?|langs?|languages?|translations?|messages|strings")
_PROSE = re.compile(r"[^\W\d_]{2}[,.:!?]? [^\W\d_]|\A[^\W\d_a-z][^\W\d_A-Z]+[.:!?\u2026]*\Z")
_SETTINGS = re.compile(r"package(?:-lock)?|composer|manifest|bower|[jt]sconfig|gradle|application")
# Of the values: the share that are strings in a catalog, and the share that are plainly prose.
_STRINGS, _PROSE_STRINGS = 0.95, 0.6


def has_catalogs_name(name: str) -> bool:
    """As in en.json, app_en.properties and locales/en/menu.json."""
    path = PurePath(name.lower())
    own = [*re.split(r"[._]", path.stem), path.parent.name]
    is_tag = (is_language(f".{word}") for word in own if len(word.partition("-")[0]) == 2)
    return any(map(_NAME.fullmatch, own)) or any(is_tag)


def mismatch(name: str, format: str, values: Sequence[object]) -> str | None:
    """Why the file is no catalog, or None if it is one."""
    strings = [value for value in values if isinstance(value, str) and value]
    others = sum(not isinstance(value, str | None) for value in values)
    is_prose = sum(bool(_PROSE.search(text)) for text in strings) > _PROSE_STRINGS * len(strings)
    if (
        others <= (1 - _STRINGS) * len(values)
        and (is_prose or has_catalogs_name(name))
        and not _SETTINGS.fullmatch(PurePath(name.lower()).stem)
    ):
        return None
    return refusal(format)


def refusal(format: str) -> str:
    advice = f"If every value is a message, give {option('format')} {format}"
    return f"it looks like settings or data, and not like a catalog of messages. {advice}"
