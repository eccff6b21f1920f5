"""gettext catalogs. Only entries without a translation are filled in, and they are marked fuzzy.

Catalog libraries wrap and order a file anew when they write it, so entries are located here.
"""

import gettext
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from babel.messages.pofile import normalize

from specdec.documents.formats import Format
from specdec.documents.formats import text as plain
from specdec.documents.formats.source import Line, Pieces, line_end_of, lines_of
from specdec.documents.segments import Field, Part, Piece, Segment
from specdec.errors import SpecDecError, failing_as

_QUOTED = r'"([^"\\]*(?:\\.[^"\\]*)*)"'
_STRING = re.compile(rf"(?P<key>msgctxt|msgid|msgid_plural|msgstr(?:\[\d+\])?)?(?:\s*{_QUOTED})+")
_DIRECTIVE = re.compile(r"%%|%\(\w+\)\S|% ?\S|\{\{|\{[^{}]*\}")
_PLURAL_FORMS = re.compile(r"nplurals\s*=\s*(\d)\s*;\s*plural\s*=([^;\n]+)")
_OTHER_CHARSET = re.compile(r"(?<=charset=)(?!utf-8)[\w-]+", re.IGNORECASE)


@dataclass
class _Entry:
    comments: list[Line] = field(default_factory=list)
    # By keyword.
    lines: dict[str, list[Line]] = field(default_factory=dict)
    values: dict[str, str] = field(default_factory=dict)

    @property
    def translations(self) -> list[str]:
        return [key for key in self.values if key.startswith("msgstr")]

    @property
    def is_header(self) -> bool:
        return not self.values["msgid"] and "msgctxt" not in self.values

    @property
    def is_empty(self) -> bool:
        return bool(self.values["msgid"]) and not any(map(self.values.get, self.translations))


def parse(text: str) -> list[Piece]:
    pieces, entries, newline = Pieces(text), list(_entries(text)), line_end_of(text)
    header = next((entry for entry in entries if entry.is_header), _Entry())
    plural_forms = _PLURAL_FORMS.search(header.values.get("msgstr", ""))
    fills_any = any(entry.is_empty for entry in entries)
    for entry in entries:
        if entry is header and fills_any:  # a template has no charset yet, and ASCII is too small
            lines = header.lines[header.translations[0]]
            if charset := _OTHER_CHARSET.search(text, lines[0].start, lines[-1].stop):
                pieces.replace(*charset.span(), "UTF-8")
        elif entry.is_empty:
            flags = _mark_fuzzy(pieces, entry, newline)
            filled: list[Piece] = []
            for key, source in _sources(entry, plural_forms).items():
                inner = plain.parse(source, partial(_escaped, flags))
                line = entry.lines["msgid"][0].number
                inner = [_guarded(p, line, flags) if isinstance(p, Segment) else p for p in inner]
                filled += [newline, f"{key} ", Field(inner, partial(_quoted, newline))]
            first, last = entry.lines[entry.translations[0]], entry.lines[entry.translations[-1]]
            pieces.replace(first[0].start, last[-1].stop, *filled[1:])
    return pieces.finish()


def _entries(text: str) -> Iterator[_Entry]:
    entry, key = _Entry(), None
    for line in lines_of(text):
        if not (bare := line.text.strip()):
            continue
        string = _STRING.fullmatch(bare)
        if entry.translations and (not string or string["key"] in ("msgctxt", "msgid")):
            yield entry
            entry, key = _Entry(), None
        if bare.startswith("#") and not key:
            # The comments so far were an obsolete entry's.
            entry.comments = [] if bare.startswith("#~") else [*entry.comments, line]
            continue
        if not string or not (key := string["key"] or key) or string["key"] in entry.values:
            raise SpecDecError(f"line {line.number} is not valid in a PO file")
        if key not in ("msgctxt", "msgid") and "msgid" not in entry.values:
            raise SpecDecError(f"line {line.number} has a {key} with no msgid before it")
        entry.lines.setdefault(key, []).append(line)
        with failing_as(f"line {line.number} has a bad escape", UnicodeError):
            entry.values[key] = entry.values.get(key, "") + _unescaped(bare)
    if entry.translations:
        yield entry
    elif key:
        raise SpecDecError(f"the entry at line {entry.lines[key][0].number} has no msgstr")


def _mark_fuzzy(pieces: Pieces, entry: _Entry, newline: str) -> str:
    """Returns the flags that the entry had."""
    own = [line for line in entry.comments if line.text.lstrip().startswith("#,")]
    flags = "".join(line.text for line in own)
    if not own:  # flags come before the previous msgid, if there is one
        previous = [line for line in entry.comments if line.text.lstrip().startswith("#|")]
        start = [*previous, *next(iter(entry.lines.values()))][0].start
        pieces.replace(start, start, f"#, fuzzy{newline}")
    elif not re.search(r"\bfuzzy\b", flags):
        start = own[0].start + own[0].text.index(",")
        pieces.replace(start, start, ", fuzzy")
    return flags


def _sources(entry: _Entry, plural_forms: re.Match[str] | None) -> dict[str, str]:
    """For each msgstr, the text that it is a translation of."""
    singular, plural = entry.values["msgid"], entry.values.get("msgid_plural")
    if plural is None:
        return {"msgstr": singular}
    count, form_of_one = max(len(entry.translations), 2), 0
    if plural_forms:
        try:
            count, form_of_one = int(plural_forms[1]) or 1, gettext.c2py(plural_forms[2])(1)
        except (ValueError, ZeroDivisionError) as error:
            raise SpecDecError(f"the header's Plural-Forms is not valid: {error}") from None
    return {
        f"msgstr[{form}]": singular if form == form_of_one and count > 1 else plural
        for form in range(count)
    }


def _escaped(flags: str, text: str) -> str:
    """The model's text must add no placeholder to a format string."""
    if re.search(r", *(c|objc|python|php|perl|awk|lua|ruby|javascript|java-printf)-format", flags):
        text = re.sub("%%?", "%%", text)
    if re.search(", *(python-brace|csharp|rust|c\\+\\+)-format", flags):
        text = re.sub(r"([{}])\1?", r"\1\1", text)
    return text


def _guarded(segment: Segment, line: int, flags: str) -> Segment:
    """A format string whose directives have changed would crash its program."""

    def directives(text: str) -> list[str]:
        return sorted(each for each in _DIRECTIVE.findall(text) if _escaped(flags, each) != each)

    def write(parts: Sequence[Part]) -> str | None:
        text = segment.write(parts)
        return text if text and directives(text) == directives(segment.source) else None

    return replace(segment, line=line, write=write)


def _unescaped(line: str) -> str:
    """The escapes are C's, so numeric ones stand for bytes."""
    escaped = "".join(re.findall(_QUOTED, line)).encode()
    return escaped.decode("unicode_escape").encode("latin-1", "replace").decode(errors="replace")


def _quoted(newline: str, text: str) -> str:
    quoted = normalize(text).replace("\n", newline)
    return re.sub(r"[\0-\x08\v\f\x0e-\x1f]", lambda code: f"\\{ord(code[0]):03o}", quoted)


def _encode(source: str, output: str, encoding: str) -> bytes:
    """A catalog that was filled in declares UTF-8."""
    return output.encode(encoding if output == source else "utf-8")


FORMAT = Format(lambda text, _: parse(text), encode=_encode)
