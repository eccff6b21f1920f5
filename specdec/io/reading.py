"""Read text from a file or a pipe, in any compression and encoding, and parse lines as inputs."""

import codecs
import gzip
import io
import json
import os
import re
import stat
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, fields
from functools import partial
from itertools import chain, islice
from typing import Any

from specdec.errors import SpecDecError, failing_as
from specdec.options import Options, check_text, flag

MAX_LINE_BYTES = 2**20
MAX_DOCUMENT_CHARACTERS = 10_000_000
# No character takes more than four bytes.
MAX_DOCUMENT_BYTES = 4 * MAX_DOCUMENT_CHARACTERS
# The options that each input may set. The others are for a whole call.
ROW_OPTIONS = ("source_lang", "target_lang", "hint", "target_prefix")
_CALL_OPTIONS = [each.name for each in fields(Options) if each.name not in ROW_OPTIONS]
_CHUNK_BYTES = 2**20
_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32 comes first, as its little-endian BOM starts with UTF-16's.
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
    codecs.BOM_UTF8: "utf-8",
}
PDF_ADVICE = "Use the file that it was made from, or its text: `pdftotext FILE.pdf` writes FILE.txt"
# File types that are not text, though an encoding such as Latin-1 can decode any bytes.
_SIGNATURES = {
    b"%PDF-": f"a PDF file, and there is no format for that. {PDF_ADVICE}",
    b"{\\rtf": "an RTF file: save it as .docx",
    b"PK\x03\x04": "a ZIP archive. If it is a .docx, .pptx or .xlsx file, name it so",
    b"\xd0\xcf\x11\xe0": "an old Office file: save it as .docx, .pptx or .xlsx",
}
# Re-saving is advised first, as a model's files have no flag for their encoding.
_ADVICE = "save the file as UTF-8, or name an input's encoding with --encoding"

# Bad bytes decode to this lone surrogate, so that an error can name their line.
_BAD_BYTES = "\ud800"
codecs.register_error("specdec.mark", lambda error: (_BAD_BYTES, error.end))


class BadLine(str):
    """Stands in for a line that cannot be read, and says what is wrong with it."""


class _Peeked(io.RawIOBase):
    """A stream whose first bytes are in `head`. A read never waits for a buffer to fill."""

    def __init__(self, read: Callable[[int], bytes]) -> None:
        self.head, more = b"", b"?"
        while more and any(mark.startswith(self.head) for mark in (_GZIP_MAGIC, *_BOMS)):
            self.head += (more := read(_CHUNK_BYTES))
        # A terminal reports its end only once.
        self._unread, self._read = io.BytesIO(self.head), read if more else io.BytesIO().read

    def read(self, size: int = -1) -> bytes:
        return self._unread.read(size) or self._read(size)

    def chunks(self) -> Iterator[bytes]:
        return iter(partial(self.read, _CHUNK_BYTES), b"")


class LineReader:
    """The lines of a path, or of standard input for "-"."""

    def __init__(
        self,
        path: str,
        encoding: str | None = None,
        lenient: bool = False,
        prefers_unicode: bool = False,
    ) -> None:
        """If `lenient`, a line that cannot be read becomes a `BadLine` instead of an error.

        With `prefers_unicode`, `encoding` applies only to a file that has no BOM and is not UTF-8.
        """
        self.name = "standard input" if path == "-" else path
        self.encoding, self._is_lenient, self._prefers_unicode = encoding, lenient, prefers_unicode
        try:
            "".encode("utf-8" if encoding is None else encoding)
        except (LookupError, ValueError):
            raise SpecDecError(f"--encoding {encoding!r} is not a text encoding") from None
        with failing_as(f"cannot read {self.name}", OSError):
            self._file = open(0 if path == "-" else path, "rb", 0, closefd=path != "-")  # noqa: SIM115
        # Only a regular file can be read twice.
        self.is_regular = stat.S_ISREG(os.fstat(self._file.fileno()).st_mode)
        self._start = self._file.tell() if self.is_regular else 0
        # By offset and size asked for: the checksum of what a read gave the first time.
        self._checksums: dict[tuple[int, int], int] = {}

    def __enter__(self) -> "LineReader":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[tuple[int, str]]:
        return chain.from_iterable(self.arrivals())

    def in_ranges(self, wanted: Iterable[range]) -> Iterator[Iterator[tuple[int, str]]]:
        """The numbered lines of each range. Ranges must ascend, and each must be read fully."""
        lines, read = iter(self), 0
        for indices in wanted:
            yield islice(lines, indices.start - read, indices.stop - read)
            read = indices.stop

    def arrivals(self) -> Iterator[list[tuple[int, str]]]:
        """Numbered lines without their ends, in groups: as many as a pipe has delivered so far.

        `io.TextIOWrapper` cannot say whether its next line would block, so lines are split here.
        """
        count, unfinished, line_end = 0, "", None
        with failing_as(f"cannot read {self.name}", OSError, EOFError, UnicodeError, zlib.error):
            file = self._unzipped()
            chunks: Iterable[bytes] = file.chunks()
            if self._prefers_unicode and is_unicode(b"".join(chunks := list(chunks))):
                self.encoding = None
            encoding = _known_encoding(self.name, file.head, self.encoding) or "utf-8"
            for text in codecs.iterdecode(chunks, encoding, "specdec.mark"):
                if line_end is None:
                    line_end = (
                        "\r" if self.is_regular and "\r" in text and "\n" not in text else "\n"
                    )
                *lines, unfinished = (unfinished + text).split(line_end)
                if lines:
                    yield [
                        self._checked(n, line, encoding) for n, line in enumerate(lines, count + 1)
                    ]
                count += len(lines)
                if not self._is_lenient:  # a pipe may never end this line
                    self._checked(count + 1, unfinished, encoding)
                unfinished = unfinished[: MAX_LINE_BYTES + 2]  # enough to tell that it is too long
        if unfinished.strip("\ufeff"):
            yield [self._checked(count + 1, unfinished, encoding)]

    def whole(self, most_bytes: int = MAX_DOCUMENT_BYTES) -> bytes:
        """All of the bytes, or just over `most_bytes` of them."""
        data = io.BytesIO()
        with failing_as(f"cannot read {self.name}", OSError, EOFError, zlib.error):
            for chunk in self._unzipped().chunks():
                data.write(chunk)
                if data.tell() > most_bytes:
                    break
        return data.getvalue()

    def _unzipped(self) -> _Peeked:
        if self.is_regular:
            self._file.seek(self._start)
        file = _Peeked(self._read)
        if not file.head.startswith(_GZIP_MAGIC):
            return file
        unzipped = gzip.GzipFile(fileobj=file, mode="rb")
        return _Peeked(unzipped.read if self.is_regular else unzipped.read1)

    def _read(self, size: int) -> bytes:
        """A file that is read again must give the same bytes, or outputs would not match inputs."""
        if not self.is_regular:
            return os.read(self._file.fileno(), size)
        place = self._file.tell(), size
        checksum = zlib.crc32(data := os.read(self._file.fileno(), size))
        if self._checksums.setdefault(place, checksum) != checksum:
            raise SpecDecError(f"{self.name} was changed during the run: work from a copy of it")
        return data

    def _checked(self, number: int, line: str, encoding: str) -> tuple[int, str]:
        line, label = bare_line(line), f"line {number} of {self.name}"
        try:
            if _BAD_BYTES in line:
                raise SpecDecError(f"{label} is not valid {encoding}: {_ADVICE}")
            check_size(label, line)
            if "\0" in line:
                raise SpecDecError(
                    f"{label} holds a NUL, so it is not text or is UTF-16 with no BOM: {_ADVICE}"
                )
        except SpecDecError as error:
            if not self._is_lenient:
                raise
            return number, BadLine(error)
        return number, line


def decoded(
    name: str, data: bytes, given: str | None, declared: Callable[[bytes], str | None]
) -> tuple[str, str]:
    """A document's text, with its BOM and line ends, and the encoding that gives its bytes.

    `declared` gives the encoding that the bytes name. A BOM or the `given` encoding outranks it.
    """
    if len(data) > MAX_DOCUMENT_BYTES:
        raise _too_long(name)
    for signature, kind in _SIGNATURES.items():
        if data.startswith(signature):
            raise SpecDecError(f"{name} is {kind}")
    encoding = _known_encoding(name, data, given) or declared(data) or "utf-8"
    with failing_as(f"cannot read {name}", LookupError, UnicodeError):
        # The BOM is a part of the text, so the codec must neither drop nor add one.
        encoding = codecs.lookup(encoding).name.removesuffix("-sig")
        text = data.decode(encoding, "specdec.mark")
    if (bad := text.find(_BAD_BYTES)) >= 0 and "\0" not in text:
        line = len(re.findall(r"\r\n?|\n", text[:bad])) + 1
        raise SpecDecError(f"line {line} of {name} is not valid {encoding}: {_ADVICE}")
    check_document(name, text)
    return text, encoding


def _known_encoding(name: str, head: bytes, given: str | None) -> str | None:
    """The encoding that a BOM names, or else the user's choice."""
    marked = next((own for bom, own in _BOMS.items() if head.startswith(bom)), None)
    if marked and given and not marked.startswith(codecs.lookup(given).name.removesuffix("-sig")):
        raise SpecDecError(f"{name} has a {marked} BOM, so --encoding {given} is wrong")
    return marked or given


def is_unicode(data: bytes) -> bool:
    """Whether the bytes have a BOM or are UTF-8 text. NUL and ESC show UTF-16 and ISO 2022."""
    text = data.decode("utf-8", "specdec.mark")
    return data.startswith(tuple(_BOMS)) or not re.search(f"[\0\x1b{_BAD_BYTES}]", text)


def bare_line(line: str) -> str:
    """Strip the line end and any BOM. Files joined with `cat` have BOMs on later lines too."""
    return line.rstrip("\r\n").lstrip("\ufeff")


def check_size(label: str, text: str) -> None:
    if len(text) > MAX_LINE_BYTES // 4 and len(text.encode(errors="replace")) > MAX_LINE_BYTES:
        raise SpecDecError(f"{label} is over 1 MB long; give one example a line")


def check_document(label: str, text: str) -> None:
    if isinstance(text, str) and "\0" in text:
        raise SpecDecError(f"{label} holds a NUL, so it is binary data or is UTF-16 with no BOM")
    if isinstance(text, str) and len(text) > MAX_DOCUMENT_CHARACTERS:
        raise _too_long(label)
    check_text(label, text)


def _too_long(label: str) -> SpecDecError:
    return SpecDecError(f"{label} has over {MAX_DOCUMENT_CHARACTERS:,} characters: split it")


@dataclass
class Input:
    # The name to use in messages, such as "line 3".
    label: str
    text: str
    source_lang: str | None = None
    target_lang: str | None = None
    # The input's index, from 0. It seeds the input's random draws.
    number: int = 0
    # Why the line could not be read, if errors are to be reported instead of raised.
    problem: str | None = None
    # A guess at the output.
    hint: str | None = None
    # Overrides the call's target prefix.
    target_prefix: str | None = None

    def __post_init__(self) -> None:
        check_text(self.label, self.text)
        # Clean the text as a line of a file would be, so that both give the same output.
        self.text = bare_line(self.text)
        check_size(self.label, self.text)
        for name, text in (("hint", self.hint), ("target_prefix", self.target_prefix)):
            if text is not None:
                check_text(f"the {name} of {self.label}", text)
                check_size(f"the {name} of {self.label}", text)


def parse_line(number: int, line: str, input_format: str, lenient: bool = False) -> Input:
    """`input_format` is "text" or "jsonl". In a JSON row, fields other than options are ignored."""
    label = f"line {number}"
    try:
        given = _parse(label, line, input_format)
    except SpecDecError as error:
        if not lenient:
            raise
        given = Input(label, "", problem=str(error))
    given.number = number - 1
    return given


def _parse(label: str, line: str, input_format: str) -> Input:
    if isinstance(line, BadLine):
        raise SpecDecError(str(line))
    if input_format == "text":
        return Input(label, line)
    row = json_row(label, line)
    if refused := [name for name in _CALL_OPTIONS if row.get(name) is not None]:
        raise SpecDecError(
            f'{label} has "{refused[0]}", which a row cannot set: give {flag(refused[0])} for all'
        )
    return Input(label, row["text"], **{name: row[name] for name in ROW_OPTIONS if name in row})


def json_row(label: str, line: str) -> dict[str, Any]:
    if not line.strip():
        return {"text": ""}
    try:
        row = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise SpecDecError(f"{label} is not JSON: {getattr(error, 'msg', error)}") from None
    if not isinstance(row, dict) or not isinstance(row.get("text"), str):
        raise SpecDecError(f'{label} must be a JSON object with a string in "text"')
    return row
