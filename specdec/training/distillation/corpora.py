"""The inputs of distillation: lines of text, or the sources of a data-bin."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from pathlib import Path
from typing import Protocol

from specdec.errors import SpecDecError
from specdec.io.reading import Input, LineReader
from specdec.io.records import file_digest
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.loaders.fairseq.data_bin import Dictionary, TokenFile, language_pairs
from specdec.loaders.fairseq.stored import StoredModel
from specdec.loaders.opening import AnyCheckpoint, fairseq_file, open_hugging_face
from specdec.preprocess import Source

# This split has the dev sources with the verifier's outputs, if `valid` has real references.
DISTILLED_VALID = "distilled_valid"
_MAX_HELD_OUT = 1000


class Split(Protocol):
    @property
    def digest(self) -> str:
        """A hash of the sources, to check that a resumed run has the same input."""

    def __len__(self) -> int: ...

    def inputs(self, wanted: Iterable[range]) -> Iterator[Sequence[Input | Source]]:
        """Yield the inputs for each of these ranges, which are in increasing order."""


@dataclass(frozen=True)
class Corpus:
    languages: tuple[str, str]
    dictionaries: tuple[Dictionary, Dictionary]
    # The keys are the names of the splits in the output.
    splits: dict[str, Split]
    # Files that are copied to the output unchanged. The keys are their names there.
    copied_files: dict[str, Path] = field(default_factory=dict)


@dataclass(frozen=True)
class Lines:
    reader: LineReader
    lines: range
    digest: str

    @classmethod
    def of(cls, reader: LineReader) -> "Lines":
        if not reader.is_regular:
            raise SpecDecError(f"{reader.name} can be read only once: save it to a file first")
        digest, total = hashlib.sha256(), 0
        for _, line in reader:
            digest.update(line.encode() + b"\n")
            total += 1
        if not total:
            raise SpecDecError(f"{reader.name} is empty")
        return cls(reader, range(total), digest.hexdigest())

    def __len__(self) -> int:
        return len(self.lines)

    def inputs(self, wanted: Iterable[range]) -> Iterator[list[Input]]:
        for numbered in self.reader.in_ranges(self.lines[r.start : r.stop] for r in wanted):
            yield [Input(f"line {n} of {self.reader.name}", text) for n, text in numbered]


def held_out_count(name: str, lines: int, most: int) -> int:
    """Without a dev file, one line in 20 is held out."""
    if lines == 1:
        raise SpecDecError(f"{name} has one line, and none to hold out: give --valid")
    return min(max(lines // 20, 1), most)


def text_corpus(
    checkpoint: AnyCheckpoint, train: LineReader, valid: LineReader | None = None
) -> Corpus:
    lines = Lines.of(train)
    if valid:
        splits: dict[str, Split] = {"train": lines, "valid": Lines.of(valid)}
    else:
        kept = len(lines) - held_out_count(train.name, len(lines), _MAX_HELD_OUT)
        parts = {"train": lines.lines[:kept], "valid": lines.lines[kept:]}
        splits = {name: Lines(train, part, lines.digest) for name, part in parts.items()}
    return Corpus(checkpoint.languages or ("source", "target"), checkpoint.dictionaries(), splits)


class _Sources:
    def __init__(self, stem: Path, vocab_size: int) -> None:
        self._examples, self._name, self._vocab_size = TokenFile(stem), stem.name, vocab_size
        self.digest = file_digest(self._examples.files)

    def __len__(self) -> int:
        return len(self._examples)

    def inputs(self, wanted: Iterable[range]) -> Iterator[list[Source]]:
        return (list(map(self._source, part)) for part in wanted)

    def _source(self, index: int) -> Source:
        tokens, label = self._examples[index], f"example {index + 1} of {self._name}"
        if not tokens or not 0 <= min(tokens) <= max(tokens) < self._vocab_size:
            raise SpecDecError(f"{label} is damaged, or was made with another dictionary")
        return Source(tokens, label=label)


class _DataBin:
    """A folder that fairseq-preprocess wrote, read in one direction."""

    def __init__(self, folder: Path, source: str | None, target: str | None) -> None:
        pairs = language_pairs(folder)
        if not pairs:
            raise SpecDecError(f"{folder} is not a data-bin: it has no .idx files")
        # As in fairseq-train, the reverse direction is allowed if a flag asks for it.
        directions = pairs + [pair[::-1] for pair in pairs] if source or target else pairs
        fitting = {(s, t) for s, t in directions if source in (s, None) and target in (t, None)}
        if len(fitting) != 1:
            held = ", ".join(map("-".join, pairs))
            raise SpecDecError(
                f"{folder} holds {held}: pick a direction with --source-lang and --target-lang"
            )
        self.folder = folder
        [self.languages] = fitting
        self._pair = "-".join(self.languages if self.languages in pairs else self.languages[::-1])
        self.dictionary_files = [folder / f"dict.{language}.txt" for language in self.languages]
        source_dictionary, target_dictionary = map(Dictionary.read, self.dictionary_files)
        self.dictionaries = (source_dictionary, target_dictionary)

    def corpus(self, checkpoint: AnyCheckpoint) -> Corpus:
        sizes = (checkpoint.config.encoder.vocab_size, checkpoint.config.decoder.vocab_size)
        if tuple(map(len, self.dictionaries)) != sizes:
            raise SpecDecError(
                f"{checkpoint.name} was trained with other dictionaries than {self.folder}"
            )
        if not self._has("train"):
            raise SpecDecError(f"{self.folder} has no train split for {self._pair}")
        # fairseq-train joins train, train1, train2 and so on.
        shards = takewhile(self._has, (f"train{number or ''}" for number in count()))
        names = {name: name for name in shards}
        if self._has("valid"):
            names[DISTILLED_VALID] = "valid"
        splits: dict[str, Split] = {
            name: _Sources(self._stem(split), sizes[0]) for name, split in names.items()
        }
        real = [p for s in ("valid", "test") for p in self.folder.glob(f"{s}*.{self._pair}.*")]
        # Name every file for one direction: fairseq-train infers it from the first file it sees.
        direction = "-".join(self.languages)
        kept = {p.name.replace(self._pair, direction): p for p in self.dictionary_files + real}
        return Corpus(self.languages, self.dictionaries, splits, kept)

    def _stem(self, split: str) -> Path:
        return self.folder / f"{split}.{self._pair}.{self.languages[0]}"

    def _has(self, split: str) -> bool:
        return Path(f"{self._stem(split)}.idx").exists()


def open_data_bin(
    folder: Path, model: str, source: str | None, target: str | None, revision: str | None
) -> tuple[AnyCheckpoint, Corpus]:
    """A fairseq model uses the data's dictionaries. Its direction is the default for the flags."""
    if (path := fairseq_file(model, revision)) is None:
        checkpoint: AnyCheckpoint = open_hugging_face(model, revision)
        return checkpoint, _DataBin(folder, source, target).corpus(checkpoint)
    stored = StoredModel.read(path)
    trained = (stored.settings.get("source_lang"), stored.settings.get("target_lang"))
    if not (source or target) and {trained, trained[::-1]} & set(language_pairs(folder)):
        source, target = trained
    data = _DataBin(folder, source, target)
    checkpoint = FairseqCheckpoint(stored, data.dictionaries)
    return checkpoint, data.corpus(checkpoint)
