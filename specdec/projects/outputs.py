"""A translated file on the disk, and what is kept about it in the `.specdec` folder beside it.

    NAME.jsonl      its record
    NAME.replaced   the corrections that updates took out. Nothing but a person removes any
    NAME.new        the next version of the file, while it is being written
    NAME.pending    that version's record

Renaming NAME.new replaces the file. So a pending record is the right one exactly if NAME.new is
gone, and no kill can part a file from its record.
"""

import gzip
import json
import logging
import os
import stat
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from specdec.errors import SpecDecError, failing_as
from specdec.io.privacy import allowed_mode, private_opener
from specdec.io.reading import LineReader
from specdec.projects.journal import digest
from specdec.projects.record import Record, json_line
from specdec.projects.result import Correction, FileResult

logger = logging.getLogger(__name__)

FOLDER, RECORD = ".specdec", ".jsonl"


def warn_of_replaced(result: FileResult) -> None:
    if not (result.replaced and result.output):
        return
    output = Output(result.output)
    if count := sum(not each.copy for each in result.replaced):
        what, place = (
            f"{count} correction{'s' * (count > 1)}",
            os.path.relpath(output.replaced_path),
        )
        logger.warning("%s: %s could not stay; see %s", output.name, what, place)
    for copy in filter(None, (each.copy for each in result.replaced)):
        place = os.path.relpath(output.path.parent / copy)
        logger.warning(
            "%s was made anew from its source; the edited file is %s", output.name, place
        )


class Output:
    def __init__(self, name: str) -> None:
        self.name, self.path = name, Path(os.path.realpath(name))
        self.folder = self.path.parent / FOLDER
        self.record_path, self.replaced_path = self.beside(RECORD), self.beside(".replaced")
        self._staged, self._pending = self.beside(".new"), self.beside(".pending")

    def beside(self, suffix: str) -> Path:
        return self.folder / f"{self.path.name}{suffix}"

    def read(self, most_bytes: int) -> bytes:
        """Empty if there is no such file."""
        if not self.path.exists():
            return b""
        if not self.path.is_file():
            raise SpecDecError(f"cannot write {self.name}: it is not a regular file")
        with LineReader(self.name) as reader:
            return reader.whole(most_bytes)

    def record(self, output_lines: Callable[[], Iterable[str]] = list) -> Record | None:
        path = self._pending if self._is_pending() else self.record_path
        with failing_as(f"cannot read {path}", OSError), suppress(FileNotFoundError):
            return Record.of(str(path), path.read_bytes(), output_lines)
        return None

    def replaced(self) -> list[Correction]:
        found = []
        with failing_as(f"cannot read {self.replaced_path}", OSError), suppress(FileNotFoundError):
            for line in self.replaced_path.read_bytes().splitlines():
                with suppress(ValueError, TypeError):  # a mark of git's, or a person's note
                    found.append(Correction(**json.loads(line)))
        return found

    def add_replaced(self, corrections: Sequence[Correction]) -> None:
        """Call this before `write`, so that a correction is on the disk at every moment."""
        if not corrections:
            return
        known = set(map(repr, self.replaced()))
        rows = b"".join(json_line(asdict(each)) for each in corrections if repr(each) not in known)
        with failing_as(f"cannot write {self.replaced_path}", OSError):
            old = self.replaced_path.read_bytes() if self.replaced_path.exists() else b""
            self._save(self.replaced_path, b"\n" * (old[-1:] not in b"\n") + rows, "ab")

    def keep_copy(self, data: bytes) -> str:
        """Gives the copy's name, relative to the file's folder."""
        name = Path(self.path.name.removesuffix(".gz"))
        path = self.folder / f"{name.stem}.{digest(data)[:8]}{name.suffix}"
        with failing_as(f"cannot write {path}", OSError):
            self._save(path, data)
        return f"{FOLDER}/{path.name}"

    def write(self, data: bytes, record: Record, is_unchanged: Callable[[], bool]) -> None:
        """`is_unchanged` says whether the file is still the one that `data` was merged with."""
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise SpecDecError(f"cannot write {self.name}: Permission denied")
        with failing_as(f"cannot write {self.name}", OSError):
            self._stage(gzip.compress(data, mtime=0) if self.name.endswith(".gz") else data, record)
            with suppress(OSError):  # there may be no file yet, and some file systems have no modes
                self._staged.chmod(stat.S_IMODE(self.path.stat().st_mode) & allowed_mode(self.path))
            if not is_unchanged():
                self.settle()
                raise SpecDecError(f"{self.name} was changed during the run: run it again")
            self._staged.replace(self.path)
            self.settle()

    def write_record(self, record: Record) -> None:
        with failing_as(f"cannot write {self.record_path}", OSError):
            self._stage(b"", record)
            self._staged.unlink()
            self.settle()

    def settle(self) -> None:
        """Finish a write that got as far as the file, and undo any other."""
        with failing_as(f"cannot write {self.record_path}", OSError):
            if self._is_pending():
                self._pending.replace(self.record_path)
            for path in (self._pending, self._staged):
                if path.exists():
                    path.unlink()

    def forget(self) -> None:
        """For a file that is gone, once another file has taken over its record."""
        with failing_as(f"cannot remove {self.record_path}", OSError):
            self.record_path.unlink(missing_ok=True)

    @property
    def is_unsettled(self) -> bool:
        return self._pending.exists() or self._staged.exists()

    def _is_pending(self) -> bool:
        return self._pending.exists() and not self._staged.exists()

    def _stage(self, data: bytes, record: Record) -> None:
        self.settle()
        self._save(self._staged, data)
        self._save(self._pending, record.encoded())

    def _save(self, path: Path, data: bytes, mode: str = "wb") -> None:
        self.folder.mkdir(exist_ok=True)
        with open(path, mode, opener=private_opener) as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
