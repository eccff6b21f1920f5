"""A finished folder of `specdec distill`, as `specdec train` reads it."""

from dataclasses import fields
from pathlib import Path

from specdec.errors import SpecDecError, failing_as
from specdec.loaders.fairseq.data_bin import TokenFile
from specdec.loaders.fairseq.dictionary import Dictionary
from specdec.options import Options, flag
from specdec.training.distillation.corpora import DISTILLED_VALID
from specdec.training.distillation.folder import RECORD, read_record
from specdec.training.distillation.states import STATES_FOLDER

_RELAXED = ("beta", "tau", "block_size")


class Distilled:
    def __init__(self, path: Path) -> None:
        self.path = path
        record = read_record(path)
        if not record.get("finished"):
            raise SpecDecError(f"{path} is not a finished folder of `specdec distill`")
        with failing_as(f"{path / RECORD} is damaged", KeyError, TypeError, ValueError):
            self.run = record["run"]
            source, target = self.languages = self.run["direction"]
            splits = self.run["input"]
        if not (held_out := splits.keys() & {DISTILLED_VALID, "valid"}):
            raise SpecDecError(f"{path} has no dev split to measure the drafter on")
        self.dictionaries = (
            Dictionary.read(path / f"dict.{source}.txt"),
            Dictionary.read(path / f"dict.{target}.txt"),
        )
        self.has_states = (path / STATES_FOLDER).is_dir()
        self.train = [self._sides(name) for name in splits.keys() - held_out]
        self.held_out_sources, outputs = self._sides(min(held_out))
        self.longest_held_out = max(self.held_out_sources.longest, outputs.longest)

    @property
    def options(self) -> Options:
        """Those that it was distilled with, but for strict acceptance."""
        names = (field.name for field in fields(Options) if field.name not in _RELAXED)
        return Options.from_keywords({name: self.run.get(flag(name)) for name in names})

    @property
    def lines(self) -> int:
        return sum(len(sources) for sources, _ in self.train)

    @property
    def tokens(self) -> tuple[int, int]:
        """In the sources to train on, and in their outputs."""
        sources, targets = (
            sum(file.tokens for file in side) for side in zip(*self.train, strict=True)
        )
        return sources, targets

    def _sides(self, split: str) -> tuple[TokenFile, TokenFile]:
        stem = f"{split}.{'-'.join(self.languages)}"
        sources, targets = (TokenFile(self.path / f"{stem}.{side}") for side in self.languages)
        return sources, targets
