"""A catalog's syntax. Libraries rewrap and reorder a file, so this module locates its entries."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field

from babel.messages.pofile import normalize

from specdec.documents.formats.source import Line, lines_of
from specdec.errors import SpecDecError

_QUOTED = r'"([^"\\]*+(?:\\.[^"\\]*+)*+)"'
_STRING = re.compile(rf"(?P<key>msgctxt|msgid|msgid_plural|msgstr(?:\[\d+\])?)?(?:\s*{_QUOTED})+")
# The escapes are C's, so numeric ones stand for bytes in the file's encoding.
_ESCAPE = re.compile(r"(?P<bytes>(?:\\[0-3]?[0-7]{1,2}|\\x[0-9a-fA-F]{2})+)|\\(?P<letter>.)")
_LETTERS = dict(zip("abfnrtv", "\a\b\f\n\r\t\v", strict=True))


@dataclass(slots=True)
class Entry:
    comments: list[Line] = field(default_factory=list)
    # By keyword.
    lines: dict[str, list[Line]] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)

    @property
    def translations(self) -> dict[str, str]:
        return {key: value for key, value in self.values.items() if key.startswith("msgstr")}

    @property
    def is_header(self) -> bool:
        return not self.values["msgid"] and "msgctxt" not in self.values

    @property
    def is_translated(self) -> bool:
        return any(self.translations.values())

    @property
    def start(self) -> int:
        """Where its first keyword is."""
        return next(iter(self.lines.values()))[0].start

    @property
    def translations_range(self) -> tuple[int, int]:
        keys = list(self.translations)
        return self.lines[keys[0]][0].start, self.lines[keys[-1]][-1].stop

    @property
    def flags(self) -> frozenset[str]:
        lines = self.comments_of("#,")
        return frozenset(flag for line in lines for flag in re.findall(r"[^#,\s]+", line.text))

    @property
    def is_from_rst(self) -> bool:
        return any(re.search(r"\.rst\b", line.text) for line in self.comments_of("#:"))

    def comments_of(self, mark: str) -> list[Line]:
        return [line for line in self.comments if line.text.lstrip().startswith(mark)]


def entries_of(text: str, encoding: str = "utf-8") -> Iterator[Entry]:
    entry, key, is_whole = Entry(), None, False
    for line in lines_of(text):
        if not (bare := line.text.strip()):
            continue
        string = _STRING.fullmatch(bare)
        if is_whole and (not string or string["key"] in ("msgctxt", "msgid")):
            yield _finished(entry, encoding)
            entry, key, is_whole = Entry(), None, False
        if bare.startswith("#") and not key:
            entry.comments.append(line)
            if bare.startswith("#~"):  # the comments so far were an obsolete entry's
                entry.comments.clear()
            continue
        if not string or not (key := string["key"] or key) or string["key"] in entry.lines:
            raise SpecDecError(f"line {line.number} is not valid in a PO file")
        if key not in ("msgctxt", "msgid") and "msgid" not in entry.lines:
            raise SpecDecError(f"line {line.number} has a {key} with no msgid before it")
        entry.lines.setdefault(key, []).append(line)
        is_whole |= key.startswith("msgstr")
    if is_whole:
        yield _finished(entry, encoding)
    elif key:
        raise SpecDecError(f"the entry at line {entry.lines[key][0].number} has no msgstr")


def _finished(entry: Entry, encoding: str) -> Entry:
    def unescaped(escape: re.Match[str]) -> str:
        return _decoded(escape, encoding) or _LETTERS.get(escape["letter"], escape["letter"])

    for key, lines in entry.lines.items():
        strings = (string for line in lines for string in re.findall(_QUOTED, line.text))
        entry.values[key] = _ESCAPE.sub(unescaped, "".join(strings))
    return entry


def _decoded(escape: re.Match[str], encoding: str) -> str:
    """What a run of numeric escapes stands for, or "" for another escape."""
    data = (escape["bytes"] or "").encode().decode("unicode_escape").encode("latin-1")
    return data.decode(encoding, "replace")


def without_byte_escapes(text: str, encoding: str) -> str:
    """A catalog in this encoding, spelled so that it may be saved in another."""

    def respelled(escape: re.Match[str]) -> str:
        own = _decoded(escape, encoding)
        return escape[0] if own.isascii() else quoted(own, "")[1:-1]

    return _ESCAPE.sub(respelled, text)


def quoted(text: str, newline: str, width: int = 76) -> str:
    """With a `width` of 0, lines end only where the text's do."""
    string = normalize(text, width=width).replace("\n", newline)
    return re.sub(r"[\0-\x08\v\f\x0e-\x1f]", lambda code: f"\\{ord(code[0]):03o}", string)
