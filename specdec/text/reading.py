"""Read lines from a file or a pipe, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import os
import stat
import zlib
from collections.abc import Iterator
from itertools import chain
from typing import Any

from specdec.errors import SpecDecError, failing_as

MAX_LINE_BYTES = 2**20
_CHUNK_BYTES = 2**20
_GZIP_MAGIC = b"\x1f\x8b"
# UTF-32 comes first, as its little-endian BOM starts with UTF-16's.
_BOMS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8",
}

NumberedLines = list[tuple[int, str]]

# No decoder gives a lone surrogate of its own.
_BAD_BYTES = "\ud800"
codecs.register_error("specdec.mark", lambda error: (_BAD_BYTES, error.end))


class BadLine(str):
    """What is wrong with a line, in its place."""


class LineReader:
    """The lines of a path, or of standard input for "-"."""

    def __init__(self, path: str, encoding: str | None = None, lenient: bool = False) -> None:
        """If `lenient`, a line that cannot be read is no error, but a `BadLine`."""
        self._is_lenient = lenient
        self.name = "standard input" if path == "-" else path
        self._encoding = encoding
        if encoding is not None:
            try:
                "".encode(encoding)
            except (LookupError, ValueError):
                raise SpecDecError(f"--encoding {encoding!r} is not a text encoding") from None
        with failing_as(f"cannot read {self.name}", OSError):
            # Unbuffered, so that a read from a pipe returns what has arrived.
            self._file = io.FileIO(0, closefd=False) if path == "-" else io.FileIO(path)
        self.stat = os.fstat(self._file.fileno())
        # Only a regular file can be read twice.
        self.is_regular = stat.S_ISREG(self.stat.st_mode)
        self._start = self._file.tell() if self.is_regular else 0

    def __enter__(self) -> "LineReader":
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def __iter__(self) -> Iterator[tuple[int, str]]:
        return chain.from_iterable(self.arrivals())

    def arrivals(self) -> Iterator[NumberedLines]:
        """Numbered lines without their ends, in groups that took no waiting to fill."""
        count, unfinished, line_end = 0, "", None
        try:
            for text in self._texts():
                if line_end is None:
                    old_mac = self.is_regular and "\r" in text and "\n" not in text
                    line_end = "\r" if old_mac else "\n"
                *lines, unfinished = (unfinished + text).split(line_end)
                numbered = [self._clean(n, line) for n, line in enumerate(lines, count + 1)]
                count += len(lines)
                if self._is_lenient:  # just enough is kept to tell that it is too long
                    unfinished = unfinished[: MAX_LINE_BYTES + 2]
                else:
                    check_size(f"line {count + 1} of {self.name}", unfinished.removesuffix("\r"))
                if numbered:
                    yield numbered
        except _Undecodable as error:
            number = count + 1 + error.good_text.count(line_end or error.likely_line_end)
            raise SpecDecError(
                f"line {number} of {self.name} is not valid {error.encoding}: "
                "name the file's encoding with --encoding"
            ) from None
        if unfinished.strip("\ufeff"):
            yield [self._clean(count + 1, unfinished)]

    def _clean(self, number: int, line: str) -> tuple[int, str]:
        line = bare_line(line)
        try:
            _check_line(f"line {number} of {self.name}", line)
        except SpecDecError as error:
            if not self._is_lenient:
                raise
            return number, BadLine(error)
        return number, line

    def _texts(self) -> Iterator[str]:
        with failing_as(f"cannot read {self.name}", OSError, EOFError, zlib.error):
            head, chunks = _peek(self._chunks(), list(_BOMS))
            marked = next((name for bom, name in _BOMS.items() if head.startswith(bom)), None)
            encoding = self._encoding or marked or "utf-8"
            if marked and not codecs.lookup(encoding).name.startswith(marked):
                raise SpecDecError(
                    f"{self.name} has a {marked} BOM, so --encoding {encoding} is wrong"
                )
            decoder = codecs.getincrementaldecoder(encoding)(
                "specdec.mark" if self._is_lenient else "strict"
            )
            for chunk in chain(chunks, [b""]):
                state = decoder.getstate()
                try:
                    yield decoder.decode(chunk, final=not chunk)
                except UnicodeError:
                    decoder.setstate(state)
                    raise _Undecodable(encoding, _decodable_start(decoder, chunk)) from None

    def _chunks(self) -> Iterator[bytes]:
        if self.is_regular:
            self._file.seek(self._start)
        head, chunks = _peek(iter(lambda: self._file.read(_CHUNK_BYTES), b""), [_GZIP_MAGIC])
        if not head.startswith(_GZIP_MAGIC):
            return chunks
        unzipped = gzip.GzipFile(fileobj=_ChunkFile(chunks))
        read = unzipped.read if self.is_regular else unzipped.read1
        return iter(lambda: read(_CHUNK_BYTES), b"")


def bare_line(line: str) -> str:
    """Without its end or a BOM, which files joined with `cat` have past the first line too."""
    return line.rstrip("\r\n").lstrip("\ufeff")


def check_size(label: str, text: str) -> None:
    if len(text) > MAX_LINE_BYTES // 4 and len(text.encode(errors="replace")) > MAX_LINE_BYTES:
        raise SpecDecError(f"{label} is over 1 MB long; give one example a line")


def _check_line(label: str, line: str) -> None:
    check_size(label, line)
    advice = "name the file's encoding with --encoding"
    if "\0" in line:
        raise SpecDecError(
            f"{label} holds a NUL, so it is not text, or it is UTF-16 with no BOM: {advice}"
        )
    if _BAD_BYTES in line:
        raise SpecDecError(f"{label} has bytes that cannot be decoded: {advice}")


def _peek(chunks: Iterator[bytes], magics: list[bytes]) -> tuple[bytes, Iterator[bytes]]:
    """Enough of the start to tell which magic it has, waiting for no more; and all the chunks."""
    head = b""
    for chunk in chunks:
        head += chunk
        if not any(magic.startswith(head) and magic != head for magic in magics):
            break
    return head, chain([head] if head else [], chunks)


class _ChunkFile:
    """Chunks as the file object that gzip wants."""

    def __init__(self, chunks: Iterator[bytes]) -> None:
        self._chunks = chunks
        self._current = io.BytesIO()

    def read(self, size: int, /) -> bytes:
        if not (data := self._current.read(size)):
            self._current = io.BytesIO(next(self._chunks, b""))
            data = self._current.read(size)
        return data

    def seek(self, offset: int, /) -> Any:
        raise io.UnsupportedOperation


class _Undecodable(Exception):
    def __init__(self, encoding: str, good_text: str) -> None:
        self.encoding = encoding
        self.good_text = good_text
        self.likely_line_end = "\n" if "\n" in good_text else "\r"


def _decodable_start(decoder: codecs.IncrementalDecoder, chunk: bytes) -> str:
    """The text before the first bad byte. Error offsets mean different things to each codec."""
    pieces = []
    try:
        for index in range(len(chunk)):
            pieces.append(decoder.decode(chunk[index : index + 1]))
    except UnicodeError:
        pass
    return "".join(pieces)
