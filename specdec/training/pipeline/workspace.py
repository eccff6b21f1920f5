"""The `work` folder inside the output: what a killed run goes on from."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from specdec.errors import SpecDecError, failing_as
from specdec.loaders.attached import CARD, CONFIG, WEIGHTS, WORK
from specdec.loaders.files import read_json
from specdec.training.distillation.folder import check_same_run, write_json

_FORMAT_VERSION = 1


class Workspace:
    def __init__(self, output: Path) -> None:
        self.output, self.path = output, output / WORK
        self.distilled, self.checkpoints = self.path / "distilled", self.path / "checkpoints"
        self.train_text, self.valid_text = self.path / "train.txt", self.path / "valid.txt"
        self._record = self.path / "train.json"
        with failing_as(f"cannot write to {output}", OSError):
            names = {path.name for path in output.iterdir()} if output.exists() else set()
        if CONFIG in names:
            raise SpecDecError(f"{output} holds a finished model: give a new or empty folder")
        is_ours = any(self.path.glob("process*.lock")) or not any(self.path.glob("*"))
        leftovers = (WORK, WEIGHTS, CARD, CONFIG) if self._record.exists() else (WORK,)
        if not is_ours or any(not name.startswith(leftovers) for name in names):
            raise SpecDecError(f"{output} holds other files: give a new or empty folder")

    @contextmanager
    def claimed(self, rank: int, run: Mapping[str, Any]) -> Iterator[None]:
        """Start a run here, or go on with it. `run` is all that a resumed run must share."""
        lock = FileLock(self.path / f"process{rank}.lock", timeout=0)
        with failing_as(f"cannot write to {self.output}", OSError):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except Timeout:
                raise SpecDecError(f"another `specdec train` is writing to {self.output}") from None
        try:
            if self.settled("format_version", lambda: _FORMAT_VERSION) != _FORMAT_VERSION:
                raise SpecDecError(f"{self.path} was written by a newer specdec")
            check_same_run(self.output, self.settled("run", lambda: run), run)
            yield
        finally:
            lock.release()

    def settled(self, name: str, decide: Callable[[], Any]) -> Any:
        """A JSON value that is decided once, by the first process and the first run to ask."""
        with FileLock(self.path / "record.lock"):
            record = read_json(self._record) if self._record.exists() else {}
            if name not in record:
                record[name] = json.loads(json.dumps(decide()))
                write_json(self._record, record)
        return record[name]

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
