"""The encoding that a page declares, and bytes that a browser reads right."""

import codecs
import re

import webencodings

from specdec.documents.formats.html.elements import Elements
from specdec.documents.formats.html.tokens import tokens

_CHARSET = re.compile(r"""charset\s*=\s*["']?([^\s"';]*)""", re.IGNORECASE)
_XML_DECLARATION = re.compile(r"""<\?xml[^>]*encoding\s*=\s*["']([^"'>]*)""")
# Where a browser decodes by another encoding than the label's. A page whose declaration could be
# read as ASCII is not in UTF-16.
_READ_AS = {"utf-16le": "utf-8", "utf-16be": "utf-8", "x-user-defined": "cp1252", "gbk": "gb18030"}
# Past this many bytes, a browser looks for a declaration only until the body starts.
_PRESCAN = 1024
_HEAD = {"html", "head", "base", "link", "meta", "noscript", "script", "style", "template", "title"}


def declared_encoding(data: bytes) -> str | None:
    return declared_in(data.decode("latin-1"))


def declared_in(text: str) -> str | None:
    """The declared encoding's Python name. In HTML, Latin-1 and ASCII mean Windows-1252."""
    is_in_head = True
    for token in tokens(text, Elements()):
        if not is_in_head and token.start >= _PRESCAN:
            break
        if not (tag := token.tag):
            continue
        is_in_head = is_in_head and tag.name in _HEAD
        label = tag.get("charset")
        if label is None and tag.get("http-equiv") == "content-type":
            label = found[1] if (found := _CHARSET.search(tag.get("content") or "")) else None
        if tag.name == "meta" and label and (codec := _codec(label)):
            return codec
    return _codec(found[1]) if (found := _XML_DECLARATION.match(text)) else None


def encode(source: str, output: str, encoding: str) -> bytes:
    """New characters are only in text and attributes, where a reference can stand for any."""
    codec = codecs.lookup(encoding).name
    is_evident = output.startswith("\ufeff") or codec.startswith(("utf-16", "utf-32", "utf-8-sig"))
    if source.isascii() and not is_evident and declared_in(source) != codec:
        codec = "ascii"  # the page was right in any encoding, and so it stays
    return output.encode(codec, "xmlcharrefreplace")


def _codec(label: str) -> str | None:
    found = webencodings.lookup(label)
    if not found or found.name == "replacement":
        return None
    return codecs.lookup(_READ_AS.get(found.name, found.codec_info.name)).name
