"""Write files atomically, so that none is lost and none looks complete before it is."""

import gzip
import io
import logging
import os
import re
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from specdec.errors import SpecDecError, failing_as
from specdec.io.privacy import allowed_mode, private_opener

logger = logging.getLogger(__name__)

# Everything that `str.splitlines` or another reader may treat as the end of a line.
_LINE_BREAK = re.compile("\r\n|[\n\r\v\f\x1c-\x1e\x85\u2028\u2029]")
# These name a stream that is already open, even where the shell has tied it to a regular file.
_OPEN_STREAM = re.compile(r"/dev/(stdout|stderr|fd/\d+)|/proc/\w+/fd/\d+")


def on_one_line(text: str) -> str:
    return _LINE_BREAK.sub(" ", text)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Yield a binary file that replaces `path` once it is complete and synced to the disk."""
    target = Path(os.path.realpath(path))
    partial = partial_name(target)
    with failing_as(f"cannot write {path}", OSError):
        if target.exists() and not target.is_file():
            raise SpecDecError(f"cannot write {path}: it is not a regular file")
        try:
            with open(partial, "xb", opener=private_opener) as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)


def partial_name(target: Path) -> Path:
    return target.with_name(f"{target.name[:60]}.{secrets.token_hex(3)}.partial")


def is_regular_output(path: str) -> bool:
    """Whether `path` would be a regular file. Raises as `LineWriter` would, but writes nothing."""
    with suppress(OSError):
        if stat.S_ISFIFO(os.stat(path).st_mode):  # opening and closing it would end its reader
            return False
    writer = LineWriter(path)
    is_regular = writer._partial is not None
    writer._discard()
    return is_regular


class LineWriter:
    """Writes UTF-8 lines to a path, or to standard output for "-". Use it in a `with` block.

    A regular file is written under a temporary name, and renamed only if the block raises nothing.
    Streams and devices get each line at once.
    """

    def __init__(self, path: str) -> None:
        self._problem = f"cannot write {'standard output' if path == '-' else path}"
        self._target = Path(os.path.realpath(path))
        self._partial: Path | None = None
        self._line_count = 0
        with failing_as(self._problem, OSError):
            self._file = self._open(path)
        self.is_terminal = self._file.isatty()
        self._is_gzipped = path.endswith(".gz")

    @cached_property
    def _sink(self) -> io.BufferedIOBase:
        if self._is_gzipped:
            return gzip.GzipFile(self._target.name, "wb", fileobj=self._file, mtime=0)
        return self._file

    def write(self, line: str) -> None:
        self.write_bytes(line.encode() + b"\n")

    def write_bytes(self, lines: bytes) -> None:
        with failing_as(self._problem, OSError):
            self._sink.write(lines)
            if self._sink is self._file or self._partial is None:
                self._sink.flush()
        self._line_count += 1

    def __enter__(self) -> "LineWriter":
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        try:
            if failure is None:
                with failing_as(self._problem, OSError):
                    self._commit()
        finally:
            for file in (self._sink, self._file):
                with suppress(OSError):  # the first error is the one to report
                    file.close()
            if self._partial and self._line_count:
                logger.warning("the unfinished output is in %s", self._partial)
            elif self._partial:
                self._partial.unlink(missing_ok=True)

    def _discard(self) -> None:
        self._file.close()
        if self._partial:
            self._partial.unlink()

    def _open(self, path: str) -> io.BufferedWriter:
        if path == "-":
            return open(1, "wb", closefd=False)
        try:
            existing = os.stat(path)
        except FileNotFoundError:
            existing = None
        is_special = existing is not None and not stat.S_ISREG(existing.st_mode)
        if is_special or _OPEN_STREAM.fullmatch(path):
            return open(path, "ab")
        if not os.path.basename(path):
            raise SpecDecError(f"{self._problem}: give a file name")
        if existing and not os.access(path, os.W_OK):
            raise SpecDecError(f"{self._problem}: Permission denied")
        partial = partial_name(self._target)
        file = open(partial, "xb", opener=private_opener)  # noqa: SIM115
        self._partial = partial
        if existing:
            with suppress(OSError):  # some file systems have no modes
                partial.chmod(stat.S_IMODE(existing.st_mode) & allowed_mode(partial))
        return file

    def _commit(self) -> None:
        if self._sink is not self._file:
            self._sink.close()
        self._file.flush()
        if self._partial:
            os.fsync(self._file.fileno())
            self._file.close()
            self._partial.replace(self._target)
            self._partial = None
