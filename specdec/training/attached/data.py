"""A distilled folder, as far as it bears on the attached drafter: who made it, and its states."""

import logging
from pathlib import Path

from specdec.errors import SpecDecError, failing_as
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.fairseq.dictionary import Dictionary, digest
from specdec.loaders.fairseq.stored import StoredModel
from specdec.loaders.identity import VerifierIdentity
from specdec.loaders.opening import AnyCheckpoint, fairseq_file, open_hugging_face
from specdec.training.attached.teacher import Teacher
from specdec.training.distillation.folder import RECORD, read_record
from specdec.training.distillation.states import STATES_FOLDER, StoredStates

logger = logging.getLogger(__name__)


def open_for_data(
    name: str, folder: Path, dictionaries: tuple[Dictionary, Dictionary]
) -> AnyCheckpoint:
    """A verifier for the data in `folder`, which has these dictionaries."""
    if path := fairseq_file(name):
        return FairseqCheckpoint(StoredModel.read(path), dictionaries)
    checkpoint = open_hugging_face(name)
    if digest(checkpoint.dictionaries()) != digest(dictionaries):
        raise SpecDecError(f"{folder} has another vocabulary than {name}: distill it with that")
    return checkpoint


def open_teacher(name: str, folder: Path, dictionaries: tuple[Dictionary, Dictionary]) -> Teacher:
    checkpoint = open_for_data(name, folder, dictionaries)
    return Teacher(checkpoint, read_record(folder).get("start_token", checkpoint.rules.start_token))


def warn_of_another_maker(folder: Path, verifier: AnyCheckpoint) -> None:
    if (maker := _maker(folder)) and not maker.is_same(VerifierIdentity.of(verifier)):
        logger.warning(
            "%s holds the outputs of another model (%s): a drafter learns best from its verifier's",
            folder,
            maker.name,
        )


def stored_states(folder: Path, split: str, examples: int, teacher: Teacher) -> StoredStates | None:
    """None unless the teacher's own states are there, for just these examples."""
    record = read_record(folder)
    with failing_as(f"{folder / RECORD} is damaged", KeyError, TypeError, ValueError):
        if (
            (folder / STATES_FOLDER).is_dir()
            and record["run"]["input"].get(split, [None])[0] == examples
            and (maker := _maker(folder))
            and maker.is_same(teacher.identity)
        ):
            return StoredStates(folder, split, record["part_size"], teacher.embedding.shape[1])
    logger.info("the verifier's states for %s are not stored, so each batch computes them", split)
    return None


def _maker(folder: Path) -> VerifierIdentity | None:
    with failing_as(f"{folder / RECORD} is damaged", KeyError, TypeError, ValueError):
        stored = read_record(folder).get("verifier")
        return VerifierIdentity.from_json(stored) if stored else None
