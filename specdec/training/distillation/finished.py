"""What training and `specdec ngram` read: a finished folder of `specdec distill`.

That means its outputs, its stored states, and the verifier that fits it. `outputs_in_text` gives
outputs of the same form from a text file.
"""

import logging
from collections.abc import Iterator
from pathlib import Path

from specdec.drafters.attached.teacher import Teacher
from specdec.errors import SpecDecError, failing_as
from specdec.io.reading import LineReader
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.fairseq.data_bin import TokenFile
from specdec.loaders.fairseq.dictionary import Dictionary, digest
from specdec.loaders.fairseq.stored import StoredModel
from specdec.loaders.identity import VerifierIdentity
from specdec.loaders.opening import AnyCheckpoint, fairseq_file, open_hugging_face
from specdec.training.distillation.corpora import DISTILLED_VALID
from specdec.training.distillation.folder import RECORD, read_record
from specdec.training.distillation.states import STATES_FOLDER, StoredStates

logger = logging.getLogger(__name__)


class FinishedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        record = read_record(path)
        if not record.get("finished"):
            raise SpecDecError(f"{path} is not a finished folder of `specdec distill`")
        with failing_as(f"{path / RECORD} is damaged", KeyError, TypeError, ValueError):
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


def distilled_outputs(checkpoint: AnyCheckpoint, folder: FinishedFolder) -> Iterator[list[int]]:
    """The verifier's outputs in the training splits, without the blank ones."""
    size = checkpoint.config.decoder.vocab_size
    for _, outputs in folder.train:
        for index in range(len(outputs)):
            tokens = outputs[index]
            if not all(0 <= token < size for token in tokens):
                raise SpecDecError(f"output {index + 1} in {folder.path} is damaged")
            if len(tokens) > 1:  # a blank line is stored as a bare EOS
                yield tokens


def outputs_in_text(checkpoint: AnyCheckpoint, reader: LineReader) -> Iterator[list[int]]:
    """Tokenize each line that is not blank as if it were the model's output."""
    rules, size = checkpoint.rules, checkpoint.config.decoder.vocab_size
    opening = [] if rules.forced_first_token is None else [rules.forced_first_token]
    for lines in reader.arrivals():
        texts = [line for _, line in lines if line.strip()]
        for tokens in checkpoint.tokenizer.encode_outputs(texts) if texts else []:
            # A tokenizer can know tokens that its model lacks.
            yield [*opening, *(token for token in tokens if token < size), rules.eos_tokens[0]]


def open_for_data(
    name: str, folder: Path, dictionaries: tuple[Dictionary, Dictionary]
) -> AnyCheckpoint:
    """Open a verifier for the data in `folder`, which has these dictionaries."""
    if path := fairseq_file(name):
        return FairseqCheckpoint(StoredModel.read(path), dictionaries)
    checkpoint = open_hugging_face(name)
    if digest(checkpoint.dictionaries()) != digest(dictionaries):
        raise SpecDecError(f"{folder} has another vocabulary than {name}: distill it with that")
    return checkpoint


def open_teacher(name: str, folder: Path, dictionaries: tuple[Dictionary, Dictionary]) -> Teacher:
    checkpoint = open_for_data(name, folder, dictionaries)
    return Teacher(checkpoint, read_record(folder).get("start_token", checkpoint.rules.start_token))


def warn_of_another_teacher(folder: Path, verifier: AnyCheckpoint) -> None:
    if (origin := _distilled_by(folder)) and not origin.is_same(VerifierIdentity.of(verifier)):
        logger.warning(
            "%s holds the outputs of another model (%s): a drafter learns best from its verifier's",
            folder,
            origin.name,
        )


def stored_states(folder: Path, split: str, examples: int, teacher: Teacher) -> StoredStates | None:
    """The stored states, or None unless this verifier made them for exactly these examples."""
    record = read_record(folder)
    with failing_as(f"{folder / RECORD} is damaged", KeyError, TypeError, ValueError):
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
    with failing_as(f"{folder / RECORD} is damaged", KeyError, TypeError, ValueError):
        stored = read_record(folder).get("verifier")
        return VerifierIdentity.from_json(stored) if stored else None
