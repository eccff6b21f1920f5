"""The unfinished output of `specdec generate`: a folder beside it, with a file for each part."""

import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, ClassVar

from specdec.errors import SpecDecError, failing_as
from specdec.io.parts import LOCK, Part, PartsFolder
from specdec.io.privacy import allowed_mode, private_opener
from specdec.io.records import read_json
from specdec.io.writing import LineWriter, partial_name

logger = logging.getLogger(__name__)

_LARGEST_PART = 2048
# A finished output records its run in this extended attribute.
_MARK = "user.specdec.v1"


def folder_for(output: str) -> Path:
    target = Path(os.path.realpath(output))
    return target.with_name(os.fsdecode(os.fsencode(target.name)[:240]) + ".partial")


def has_lines(folder: Path) -> bool:
    return any(path.stat().st_size for path in folder.glob("lines.*"))


def start_afresh(output: str) -> None:
    """Empty an earlier run's folder. Its lines may be days of work, so they are moved aside."""
    folder = folder_for(output)
    if not (folder / OutputFolder.RECORD).exists():
        return
    with failing_as(f"cannot write to {folder}", OSError):
        files = [path for path in folder.iterdir() if not path.name.startswith(LOCK)]
        files.sort(key=lambda path: path.name == OutputFolder.RECORD)  # the record goes last
        if not has_lines(folder):
            for path in files:
                path.unlink()
            return
        aside = partial_name(Path(os.path.realpath(output)))
        aside.mkdir(folder.stat().st_mode & allowed_mode(aside))
        for path in files:
            path.rename(aside / path.name)
    logger.warning(
        "starting again, as --resume is not given. The earlier run's lines are in %s: "
        "to go on with those, put that folder in the place of %s",
        aside,
        folder.name,
    )


def record_to_resume(output: str) -> dict[str, Any]:
    """The record of this output's unfinished run, or else of the run that wrote it, or {}.

    A finished output names its run only if its file system keeps extended attributes.
    """
    if (path := folder_for(output) / OutputFolder.RECORD).exists():
        record = read_json(path)
        if not (isinstance(record.get("run"), dict) and "seed" in record):
            raise SpecDecError(f"{path} is damaged: leave out --resume")
        return record
    with suppress(AttributeError, OSError, ValueError, KeyError):
        mark = json.loads(os.getxattr(output, _MARK))
        if mark["stamp"] == _stamp(output):
            return {"run": mark["run"], "format_version": mark.get("format_version", 1)}
    return {}


def _stamp(output: str) -> list[int]:
    status = os.stat(output)
    return [status.st_size, status.st_mtime_ns]


class OutputFolder(PartsFolder):
    RECORD = "generate.json"
    # Up to version 2, a run cuts long sources unasked. Version 1's digests cover whole files.
    FORMAT: ClassVar = {"format": "specdec-generate", "format_version": 3}
    ADVICE = "delete it"

    def __init__(
        self,
        output: str,
        inputs: int,
        lines_each: int,
        run: Mapping[str, Any],
        processes: int,
        seed: int | None,
    ) -> None:
        self._output, self._lines_each = output, lines_each
        part_size = max(min(-(-inputs // processes), _LARGEST_PART), 1)
        super().__init__(folder_for(output), {"lines": inputs}, run, part_size, {"seed": seed})

    def left_of(self, part: Part) -> range:
        """The part's inputs that have no output yet. A half-written output is dropped."""
        path = self._unfinished(part)
        with failing_as(f"cannot write {path}", OSError):
            # After a power cut, a file can end in zeros.
            written = path.read_bytes().partition(b"\0")[0] if path.exists() else b""
            lines = written.split(b"\n")[:-1]
            done = min(len(lines) // self._lines_each, len(part.examples))
            if path.exists():
                os.truncate(path, sum(len(line) + 1 for line in lines[: done * self._lines_each]))
        return part.examples[done:]

    @contextmanager
    def appending(self, part: Part) -> Iterator[Callable[[str], None]]:
        """Yield a function that writes a line. The part is finished if the block raises nothing."""
        path = self._unfinished(part)
        with failing_as(f"cannot write {path}", OSError):
            with open(path, "ab", opener=private_opener) as file:

                def write(line: str) -> None:
                    file.write(line.encode() + b"\n")
                    file.flush()

                yield write
                os.fsync(file.fileno())
            # Windows cannot rename an open file.
            path.replace(self._finished(part))

    def discard(self) -> None:
        self._clean_up()

    def _is_whole(self, part: Part) -> bool:
        path, lines = self._finished(part), len(part.examples) * self._lines_each
        return path.exists() and path.read_bytes().count(b"\n") == lines

    def _join(self) -> None:
        with LineWriter(self._output) as writer:
            for part in self.parts:
                text = self._finished(part).read_bytes().decode(errors="replace")
                writer.write(text.removesuffix("\n"))
        mark = {key: self.record[key] for key in ("run", "format_version")}
        mark["stamp"] = _stamp(self._output)
        with suppress(AttributeError, OSError):
            os.setxattr(self._output, _MARK, json.dumps(mark).encode())

    def _clean_up(self) -> None:
        # Delete the record last: without it, leftover parts would look like the user's files.
        for path in self.path.glob("lines.*"):
            path.unlink()
        shutil.rmtree(self.path, ignore_errors=True)

    def _finished(self, part: Part) -> Path:
        return self.path / f"lines.{part.examples.start + 1}"

    def _unfinished(self, part: Part) -> Path:
        return self.path / f"lines.{part.examples.start + 1}.unfinished"
