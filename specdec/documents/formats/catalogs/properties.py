"""Java's resource bundles. `javaproperties` reads the entries and escapes their translations."""

import re
from collections.abc import Iterator
from functools import partial

import javaproperties

from specdec.documents.cancel import check_cancelled
from specdec.documents.formats import Context, Format
from specdec.documents.formats.catalogs import signs
from specdec.documents.formats.catalogs.entries import APP, Entries, Message, shape_of
from specdec.documents.segments import Piece
from specdec.errors import SpecDecError, failing_as

_LINE = re.compile(r"[ \t\f]*+[#!][^\r\n]*|(?:\\\r\n|\\.|[^\\\r\n])++", re.DOTALL)
_CONTINUATION = re.compile(r"(\\\\)|\\(?:\r\n?|\n)[ \t\f]*")
_SPACE = r"(?:[ \t\f]|\\(?:\r\n?|\n))*+"
_KEY = re.compile(rf"{_SPACE}(?:\\(?:\r\n?|\n)[ \t\f]*|\\.|[^\\\s=:])*+{_SPACE}(?:[=:]{_SPACE})?")
# MessageFormat would drop a lone apostrophe, so a message that has one does not go through it.
_FOR_MESSAGE_FORMAT = re.compile(r"(?s)(?!.*\w'\w).*(?:\{\d|\w''\w)")


def _messages(text: str, is_ascii: bool = True) -> Iterator[Message]:
    quote = partial(_quoted, is_ascii)
    for line in _LINE.finditer(text):
        check_cancelled()
        # The library would take quadratic time to join the lines.
        with failing_as("it is not a valid properties file", javaproperties.InvalidUEscapeError):
            entries = javaproperties.loads(_CONTINUATION.sub(r"\1", line[0]))
        for key, value in entries.items():
            if value:
                start = _KEY.match(text, line.start()).end()  # type: ignore[union-attr]
                flags = APP | {"java-format"} if _FOR_MESSAGE_FORMAT.match(value) else APP
                yield Message(key, start, line.end(), value, quote, flags)


def _quoted(is_ascii: bool, text: str) -> str:
    """Within a value, punctuation needs no escapes."""
    escaped = javaproperties.join_key_value("", text, "", is_ascii)
    return re.sub(r"(\A\\.|\\\\)|\\(?=[!#:=])", r"\1", escaped)


def _parse(text: str, context: Context) -> list[Piece]:
    entries = Entries(text, context)
    # Every Java reads escapes. Only a source with other letters shows that its reader takes UTF-8.
    is_ascii = text.isascii() or context.encoding not in (None, "utf-8")
    for message in _messages(text, is_ascii):
        entries.add(message)
    return entries.finish()


def _structure(text: str) -> object:
    return [(message.key, shape_of(message.text)) for message in _messages(text)]


def _declared_encoding(data: bytes) -> str | None:
    """As Java chooses."""
    return None if data.decode(errors="ignore").encode() == data else "latin-1"


def _mismatch(name: str, text: str) -> str | None:
    try:
        return signs.mismatch(name, "properties", [message.text for message in _messages(text)])
    except SpecDecError:  # under a catalog's name, `parse` will say what is wrong
        return None if signs.has_catalogs_name(name) else signs.refusal("properties")


FORMAT = Format(_parse, _structure, declared_encoding=_declared_encoding, mismatch=_mismatch)
