"""The output folder of `specdec distill`: written in parts, and read once it is a data-bin."""

import logging
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch import Tensor

from specdec.drafters.attached.teacher import Teacher
from specdec.errors import SpecDecError, failing_as
from specdec.io.records import is_whole_zip, read_json
from specdec.io.writing import replacing
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.fairseq.data_bin import Dictionary, TokenFile, digest, write_token_file
from specdec.loaders.fairseq.stored import StoredModel
from specdec.loaders.identity import VerifierIdentity
from specdec.loaders.opening import AnyCheckpoint, fairseq_file, open_hugging_face
from specdec.resuming.parts import Part, PartsFolder
from specdec.training.distillation.corpora import DISTILLED_VALID, Corpus
from specdec.training.distillation.states import (
    STATES_FOLDER,
    StoredStates,
    state_file,
    writing_states,
)

RECORD = "distill.json"
KEEPS_STATES = "--keep-states"
_SIDES = ("sources", "targets")
logger = logging.getLogger(__name__)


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
            with original.open("rb") as source, replacing(self.path / name) as copy:
                shutil.copyfileobj(source, copy)

    def _examples(self, split: str, side: str) -> Iterator[np.ndarray]:
        for file in [self._file(part) for part in self.parts if part.split == split]:
            with np.load(file) as arrays:
                examples = np.split(arrays[side], arrays[f"{side}_ends"][:-1])
            yield from examples

    def _file(self, part: Part) -> Path:
        return self._parts_folder / f"{part.split}.{part.examples.start}.npz"


@contextmanager
def _reading_record(folder: Path) -> Iterator[dict[str, Any]]:
    """Yield `distill.json`, or {} if there is none. A bad field becomes a SpecDecError."""
    with failing_as(f"{folder / RECORD} is damaged", KeyError, TypeError, ValueError):
        yield read_json(folder / RECORD, missing_ok=True)


class FinishedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        with _reading_record(path) as record:
            if not record.get("finished"):
                raise SpecDecError(f"{path} is not a finished folder of `specdec distill`")
            self.run = record["run"]
            source, target = self.languages = self.run["direction"]
            splits = self.run["input"]
        self.dictionaries = (
            Dictionary.read(path / f"dict.{source}.txt"),
            Dictionary.read(path / f"dict.{target}.txt"),
        )
        self.dev_splits = splits.keys() & {DISTILLED_VALID, "valid"}
        self.train = [self.sides(name) for name in splits.keys() - self.dev_splits]

    def sides(self, split: str) -> tuple[TokenFile, TokenFile]:
        """The split's sources, and the verifier's outputs for them."""
        stem = f"{split}.{'-'.join(self.languages)}"
        sources, targets = (TokenFile(self.path / f"{stem}.{side}") for side in self.languages)
        return sources, targets


def open_for_data(
    name: str,
    folder: Path,
    dictionaries: tuple[Dictionary, Dictionary],
    revision: str | None = None,
) -> AnyCheckpoint:
    """Open a verifier for the data in `folder`, which has these dictionaries."""
    if path := fairseq_file(name, revision):
        return FairseqCheckpoint(StoredModel.read(path), dictionaries)
    checkpoint = open_hugging_face(name, revision)
    if digest(checkpoint.dictionaries()) != digest(dictionaries):
        raise SpecDecError(f"{folder} has another vocabulary than {name}: distill it with that")
    return checkpoint


def teacher_for(checkpoint: AnyCheckpoint, folder: Path) -> Teacher:
    """The verifier as the teacher of the data in `folder`."""
    record = read_json(folder / RECORD, missing_ok=True)
    return Teacher(checkpoint, record.get("start_token", checkpoint.rules.start_token))


def warn_of_another_teacher(folder: Path, verifier: AnyCheckpoint) -> None:
    if (origin := _distilled_by(folder)) and not origin.is_same(VerifierIdentity.of(verifier)):
        logger.warning(
            "%s holds the outputs of another model (%s): a drafter learns best from its verifier's",
            folder,
            origin.name,
        )


def stored_states(folder: Path, split: str, examples: int, teacher: Teacher) -> StoredStates | None:
    """The stored states, or None unless this verifier made them for exactly these examples."""
    with _reading_record(folder) as record:
        if (
            (folder / STATES_FOLDER).is_dir()
            and record["run"]["input"].get(split, [None])[0] == examples
            and (origin := _distilled_by(folder))
            and origin.is_same(teacher.identity)
        ):
            return StoredStates(folder, split, record["part_size"], teacher.embedding.shape[1])
    logger.info("the verifier's states for %s are not stored, so each batch computes them", split)
    return None


def _distilled_by(folder: Path) -> VerifierIdentity | None:
    with _reading_record(folder) as record:
        stored = record.get("verifier")
        return VerifierIdentity.from_json(stored) if stored else None
