"""The output folder: parts while the work goes on, and in the end a data-bin."""

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from torch import Tensor

from specdec.errors import SpecDecError, failing_as
from specdec.loaders.fairseq.data_bin import write_token_file
from specdec.loaders.files import read_json
from specdec.text.writing import replacing
from specdec.training.distillation.corpora import Corpus
from specdec.training.distillation.states import STATES_FOLDER, state_file, writing_states

FORMAT_VERSION = 1
RECORD = "distill.json"
_NEW_RECORD = {"format": "specdec-distill", "format_version": FORMAT_VERSION, "finished": False}
KEEPS_STATES = "--keep-states"
_LOCK = ".lock"
_SIDES = ("sources", "targets")


@dataclass(frozen=True)
class Part:
    """The examples that are saved together. They do not depend on how many processes there are."""

    split: str
    examples: range


def _parts(corpus: Corpus, size: int) -> list[Part]:
    return [
        Part(name, range(start, min(start + size, len(split))))
        for name, split in corpus.splits.items()
        for start in range(0, len(split), size)
    ]


class DistillationFolder:
    def __init__(
        self,
        path: Path,
        corpus: Corpus,
        run: Mapping[str, Any],
        part_size: int,
        for_training: Mapping[str, Any],
    ) -> None:
        """Start a run here, or go on with it. `run` is all that decides the outputs."""
        self.path, self._corpus = path, corpus
        self._parts_folder = path / "parts"
        self._keeps_states = KEEPS_STATES in run
        with failing_as(f"cannot write to {path}", OSError):
            path.mkdir(parents=True, exist_ok=True)
            if not (path / RECORD).exists():
                self._check_is_empty()
            with FileLock(path / _LOCK):
                if not (path / RECORD).exists():
                    details = {"part_size": part_size, "run": run, **for_training}
                    write_json(self.path / RECORD, _NEW_RECORD | details)
                record = self._checked_record(run)
                self.parts = _parts(corpus, record["part_size"])
                # Under the lock, as a process that finishes the run deletes the parts.
                self.missing = set() if record["finished"] else self._missing()
                if self.missing:
                    self._parts_folder.mkdir(exist_ok=True)

    def save(self, part: Part, pairs: Sequence[tuple[list[int], list[int]]]) -> None:
        """`pairs` holds each example's source and output."""
        arrays: dict[str, Any] = {}
        for side, rows in zip(_SIDES, zip(*pairs, strict=True), strict=True):
            arrays[side] = np.fromiter(chain.from_iterable(rows), np.int32)
            arrays[f"{side}_ends"] = np.cumsum([len(row) for row in rows])
        with replacing(self._file(part)) as file:
            np.savez(file, **arrays)

    def states_writer(
        self, part: Part
    ) -> AbstractContextManager[Callable[[int, Tensor], None] | None]:
        if not self._keeps_states:
            return nullcontext()
        path = state_file(self.path, part.split, part.examples.start)
        path.parent.mkdir(exist_ok=True)
        return writing_states(path, len(part.examples))

    def finish(self) -> bool:
        """Write the data-bin if every part is there. Whichever process ends last does it."""
        with failing_as(f"cannot write to {self.path}", OSError), FileLock(self.path / _LOCK):
            record = read_json(self.path / RECORD)
            if not record["finished"]:
                if self._missing():
                    return False
                self._write_data_bin()
                write_json(self.path / RECORD, record | {"finished": True})
            shutil.rmtree(self._parts_folder, ignore_errors=True)
            for left_by_a_kill in self.path.glob(f"{STATES_FOLDER}/*.partial"):
                left_by_a_kill.unlink()
        return True

    def _write_data_bin(self) -> None:
        corpus = self._corpus
        sides = zip(_SIDES, corpus.languages, corpus.dictionaries, strict=True)
        for side, language, dictionary in sides:
            dictionary.write(self.path / f"dict.{language}.txt")
            for split in corpus.splits:
                stem = self.path / f"{split}.{'-'.join(corpus.languages)}.{language}"
                write_token_file(stem, self._examples(split, side), len(dictionary))
        for name, kept in corpus.kept_files.items():
            shutil.copyfile(kept, self.path / name)

    def _examples(self, split: str, side: str) -> Iterator[np.ndarray]:
        for file in [self._file(part) for part in self.parts if part.split == split]:
            with (
                failing_as(f"{file} is damaged; delete it and run again", Exception),
                np.load(file) as arrays,
            ):
                examples = np.split(arrays[side], arrays[f"{side}_ends"][:-1])
            yield from examples

    def _missing(self) -> set[Part]:
        return {part for part in self.parts if not self._file(part).exists()}

    def _file(self, part: Part) -> Path:
        return self._parts_folder / f"{part.split}.{part.examples.start}.npz"

    def _check_is_empty(self) -> None:
        names = {path.name for path in self.path.iterdir()}
        # Another process of this run may be writing the record just now.
        if RECORD not in names and any(not name.startswith((_LOCK, RECORD)) for name in names):
            raise SpecDecError(f"{self.path} holds other files: give a new or empty folder")

    def _checked_record(self, run: Mapping[str, Any]) -> dict[str, Any]:
        record = read_json(self.path / RECORD)
        if record.get("format_version") != FORMAT_VERSION:
            raise SpecDecError(f"{self.path} was written by a newer specdec, or is damaged")
        check_same_run(self.path, record["run"], run)
        return record


def read_record(folder: Path) -> dict[str, Any]:
    """Empty for a data-bin that `specdec distill` did not make."""
    return read_json(folder / RECORD) if (folder / RECORD).exists() else {}


def write_json(path: Path, record: Mapping[str, Any]) -> None:
    with replacing(path) as file:
        file.write(json.dumps(record, indent=2).encode() + b"\n")


def check_same_run(folder: Path, stored: dict[str, Any], run: Mapping[str, Any]) -> None:
    wanted = json.loads(json.dumps(run))
    if changed := sorted(k for k in stored | wanted if stored.get(k) != wanted.get(k)):
        raise SpecDecError(
            f"{folder} holds a run with another {changed[0]}: go on with the same one, or give a "
            "new folder"
        )
