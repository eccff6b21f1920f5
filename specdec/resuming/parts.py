"""A folder that collects the parts of a long run. The last process to finish joins them."""

import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from filelock import FileLock, Timeout

from specdec.errors import SpecDecError, failing_as
from specdec.io.privacy import allowed_mode
from specdec.io.records import check_same_run, read_json, write_json

# The names of all lock files start with this.
LOCK = ".lock"
# Wait this long for a lock, as this run's other processes may be testing it too.
_PROBE_SECONDS = 0.5


@dataclass(frozen=True)
class Part:
    """Examples that are saved together. Parts do not depend on the number of processes."""

    split: str
    examples: range


@dataclass(frozen=True)
class Shard:
    """This process's rank under torchrun. The processes communicate only through files."""

    rank: int
    world_size: int
    local_rank: int

    @classmethod
    def from_environment(cls) -> "Shard":
        defaults = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
        values = [os.environ.get(name) or default for name, default in defaults.items()]
        if not all(map(str.isdecimal, values)) or int(values[0]) >= int(values[1]):
            stated = ", ".join(map("=".join, zip(defaults, values, strict=True)))
            raise SpecDecError(f"the environment is not one that torchrun sets: {stated}")
        return cls(*map(int, values))

    @classmethod
    def from_torchrun(cls) -> "Shard":
        """Shard only under torchrun: other launchers set those variables for separate jobs."""
        return cls.from_environment() if "TORCHELASTIC_RUN_ID" in os.environ else cls(0, 1, 0)

    def share(self, parts: Sequence[Part]) -> Sequence[Part]:
        return parts[self.rank :: self.world_size]


@contextmanager
def claimed(folder: Path, shard: Shard, output: Path) -> Iterator[None]:
    """Lock `output` against a second run. The system releases the lock of a killed process."""
    peers, is_new = f"of{shard.world_size}", not folder.exists()
    own = FileLock(folder / f"{LOCK}{shard.rank}{peers}", timeout=0)
    with failing_as(f"cannot write to {folder}", OSError):
        folder.mkdir(allowed_mode(folder), parents=True, exist_ok=True)
        try:
            own.acquire()
            # A run with another number of processes shares the parts out differently.
            for other in folder.glob(f"{LOCK}*of*"):
                if not other.name.endswith(peers):
                    with FileLock(other, timeout=_PROBE_SECONDS):
                        pass
        except Timeout:
            own.release()
            raise SpecDecError(f"another run is writing to {output}") from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(own.lock_file).unlink()  # Windows refuses, and there `release` does it
        own.release()
        if shard.world_size == 1 and (is_new or folder != output):
            with suppress(OSError):
                folder.rmdir()  # only if it is empty


class PartsFolder(ABC):
    RECORD: ClassVar[str]
    FORMAT: ClassVar[dict[str, Any]]
    ADVICE: ClassVar[str] = "give a new folder"

    def __init__(
        self,
        path: Path,
        sizes: Mapping[str, int],
        run: Mapping[str, Any],
        part_size: int,
        details: Mapping[str, Any],
    ) -> None:
        """Start or resume a run here.

        `sizes` gives each split's size, and `run` holds everything that decides the outputs.
        `part_size` and `details` apply to a new run only: a resumed run keeps its own.
        """
        self.path, self._record_file = path, path / self.RECORD
        with failing_as(f"cannot write to {path}", OSError):
            path.mkdir(allowed_mode(path), parents=True, exist_ok=True)
            self._check_is_ours()
            # Hold the lock, because a process that finishes the run deletes the parts.
            with FileLock(path / LOCK):
                if not self._record_file.exists():
                    new = {"finished": False, "part_size": part_size, "run": run, **details}
                    write_json(self._record_file, self.FORMAT | new)
                self.record = self._checked_record(run)
                size = self.record["part_size"]
                self.parts = [
                    Part(split, range(start, min(start + size, count)))
                    for split, count in sizes.items()
                    for start in range(0, count, size)
                ]
                self.missing = set() if self.record["finished"] else self._missing()

    def share(self, shard: Shard) -> list[Part]:
        """The parts that this process still has to do."""
        return [part for part in shard.share(self.parts) if part in self.missing]

    def finish(self) -> bool:
        """Join the parts, or return False if other processes have not finished theirs."""
        with failing_as(f"cannot write to {self.path}", OSError), FileLock(self.path / LOCK):
            if self._record_file.exists():
                record = read_json(self._record_file)
                if not record["finished"]:
                    if self._missing():
                        return False
                    self._join()
                    write_json(self._record_file, record | {"finished": True})
            self._clean_up()
        return True

    @abstractmethod
    def _is_whole(self, part: Part) -> bool:
        """A damaged part counts as missing, and is done again."""

    @abstractmethod
    def _join(self) -> None: ...

    @abstractmethod
    def _clean_up(self) -> None: ...

    def _missing(self) -> set[Part]:
        return {part for part in self.parts if not self._is_whole(part)}

    def _check_is_ours(self) -> None:
        names = {path.name for path in self.path.iterdir()}
        # Another process of this run may be writing the record just now.
        if self.RECORD not in names and any(not n.startswith((LOCK, self.RECORD)) for n in names):
            raise SpecDecError(f"{self.path} holds other files: {self.ADVICE}")

    def _checked_record(self, run: Mapping[str, Any]) -> dict[str, Any]:
        record = read_json(self._record_file)
        if record.get("format_version") not in range(1, self.FORMAT["format_version"] + 1):
            raise SpecDecError(f"{self.path} was written by a newer specdec, or is damaged")
        size = record.get("part_size")
        if not (isinstance(size, int) and size > 0 and "finished" in record):
            raise SpecDecError(f"{self._record_file} is damaged: {self.ADVICE}")
        check_same_run(self.path, record.get("run"), run, self.ADVICE)
        return record
