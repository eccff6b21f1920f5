"""The output folder of `specdec distill`. It holds parts, which are joined into a data-bin."""

import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from specdec.io.parts import Part, PartsFolder
from specdec.io.records import is_whole_zip, read_json
from specdec.io.writing import replacing
from specdec.loaders.fairseq.data_bin import write_token_file
from specdec.training.distillation.corpora import Corpus
from specdec.training.distillation.states import STATES_FOLDER, state_file, writing_states

RECORD = "distill.json"
KEEPS_STATES = "--keep-states"
_SIDES = ("sources", "targets")


class DistillationFolder(PartsFolder):
    RECORD = RECORD
    FORMAT: ClassVar = {"format": "specdec-distill", "format_version": 1}

    def __init__(
        self,
        path: Path,
        corpus: Corpus,
        run: Mapping[str, Any],
        part_size: int,
        for_training: Mapping[str, Any],
    ) -> None:
        self._corpus, self._parts_folder = corpus, path / "parts"
        self.keeps_states = KEEPS_STATES in run
        sizes = {name: len(split) for name, split in corpus.splits.items()}
        super().__init__(path, sizes, run, part_size, for_training)

    def save(self, part: Part, pairs: Sequence[tuple[list[int], list[int]]]) -> None:
        """`pairs` holds each example's source and output."""
        arrays: dict[str, Any] = {}
        for side, rows in zip(_SIDES, zip(*pairs, strict=True), strict=True):
            arrays[side] = np.fromiter(chain.from_iterable(rows), np.int32)
            arrays[f"{side}_ends"] = np.cumsum([len(row) for row in rows])
        self._parts_folder.mkdir(exist_ok=True)
        with replacing(self._file(part)) as file:
            np.savez(file, **arrays)

    def states_writer(
        self, part: Part
    ) -> AbstractContextManager[Callable[[int, Tensor], None] | None]:
        if not self.keeps_states:
            return nullcontext()
        path = state_file(self.path, part.split, part.examples.start)
        path.parent.mkdir(exist_ok=True)
        return writing_states(path, len(part.examples))

    def _is_whole(self, part: Part) -> bool:
        return is_whole_zip(self._file(part))

    def _clean_up(self) -> None:
        shutil.rmtree(self._parts_folder, ignore_errors=True)
        for left_by_a_kill in self.path.glob(f"{STATES_FOLDER}/*.partial"):
            left_by_a_kill.unlink()

    def _join(self) -> None:
        corpus = self._corpus
        sides = zip(_SIDES, corpus.languages, corpus.dictionaries, strict=True)
        for side, language, dictionary in sides:
            dictionary.write(self.path / f"dict.{language}.txt")
            for split in corpus.splits:
                stem = self.path / f"{split}.{'-'.join(corpus.languages)}.{language}"
                write_token_file(stem, self._examples(split, side), len(dictionary))
        for name, original in corpus.copied_files.items():
            shutil.copyfile(original, self.path / name)

    def _examples(self, split: str, side: str) -> Iterator[np.ndarray]:
        for file in [self._file(part) for part in self.parts if part.split == split]:
            with np.load(file) as arrays:
                examples = np.split(arrays[side], arrays[f"{side}_ends"][:-1])
            yield from examples

    def _file(self, part: Part) -> Path:
        return self._parts_folder / f"{part.split}.{part.examples.start}.npz"


def read_record(folder: Path) -> dict[str, Any]:
    """Read `distill.json`. The record is empty if `specdec distill` did not make the folder."""
    return read_json(folder / RECORD) if (folder / RECORD).exists() else {}
