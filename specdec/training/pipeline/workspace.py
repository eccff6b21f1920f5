"""The `work` folder inside the output, from which an interrupted run resumes."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock

from specdec.drafters.attached.checkpoint import CARD, CONFIG, WEIGHTS, WORK
from specdec.errors import SpecDecError, failing_as
from specdec.io.records import check_same_run, read_json, write_json
from specdec.resuming.parts import LOCK, Shard, claimed

RECORD = "train.json"
# In version 1, fairseq-train wrote the checkpoints.
_FORMAT_VERSION = 2


class Workspace:
    def __init__(self, output: Path, advice: str = "give a new folder") -> None:
        """`advice` is for a user whose run cannot resume here."""
        self._advice = advice
        self.output, self.path = output, output / WORK
        self.distilled, self.checkpoints = self.path / "distilled", self.path / "checkpoints"
        self.train_text, self.valid_text = self.path / "train.txt", self.path / "valid.txt"
        self._record = self.path / RECORD
        self._record_lock = FileLock(self.path / "record.lock")
        with failing_as(f"cannot write to {output}", OSError):
            names = {path.name for path in output.iterdir()} if output.exists() else set()
        if CONFIG in names:
            spare = f"; {self.path} can be deleted" if self._record.exists() else ""
            raise SpecDecError(
                f"{output} holds a finished model: give a new or empty folder{spare}"
            )
        own_files = (LOCK, "process", "record.lock", self._record.name)
        is_ours = self._record.exists() or all(
            p.name.startswith(own_files) for p in self.path.glob("*")
        )
        leftovers = (WORK, WEIGHTS, CARD, CONFIG) if self._record.exists() else (WORK,)
        if not is_ours or any(not name.startswith(leftovers) for name in names):
            raise SpecDecError(f"{output} holds other files: give a new or empty folder")

    @contextmanager
    def claimed(self, shard: Shard, run: Mapping[str, Any]) -> Iterator[None]:
        """Start or resume a run here. `run` holds everything that a resumed run must match."""
        with claimed(self.path, shard, self.output):
            self._begin_or_check(run)
            yield

    def _begin_or_check(self, run: Mapping[str, Any]) -> None:
        with self._record_lock:
            stored = read_json(self._record, missing_ok=True)
            if stored and stored.get("format_version") not in (1, _FORMAT_VERSION):
                raise SpecDecError(f"{self.path} was written by a newer specdec, or is damaged")
            # If the earlier run saved nothing, allow new flags, so the user can act on its error.
            if stored and self._has_work:
                check_same_run(self.output, stored.get("run"), run, self._advice)
            elif stored.get("run") != json.loads(json.dumps(run)):
                stored = {"run": run}
            write_json(self._record, stored | {"format_version": _FORMAT_VERSION})

    def earlier_flag(self, name: str) -> Any:
        """The flag's value in the run that left work here, or None."""
        run = read_json(self._record, missing_ok=True).get("run") if self._has_work else None
        return run.get(name) if isinstance(run, dict) else None

    @property
    def _has_work(self) -> bool:
        return self.distilled.exists() or any(self.checkpoints.glob("*.pt"))

    def decide_once(self, name: str, decide: Callable[[], Any]) -> Any:
        """Call `decide` once and store its JSON value. Other processes and later runs reuse it."""
        with self._record_lock:
            record = read_json(self._record, missing_ok=True)
            if name not in record:
                record[name] = json.loads(json.dumps(decide()))
                write_json(self._record, record)
        return record[name]

    def note(self, name: str, value: Any) -> None:
        """Store a JSON value for `decide_once` to find, in place of any earlier one."""
        with self._record_lock:
            write_json(self._record, read_json(self._record) | {name: value})

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
