"""A finished folder of `specdec distill`, as `specdec train` reads it."""

from dataclasses import fields
from pathlib import Path

from specdec.errors import SpecDecError
from specdec.options import Options, flag
from specdec.training.distillation.finished import FinishedFolder
from specdec.training.distillation.states import STATES_FOLDER

_NOT_GREEDY = ("beta", "tau", "block_size", "beam", "nbest", "length_penalty", "early_stopping")


class Distilled(FinishedFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if not self.dev_splits:
            raise SpecDecError(f"{path} has no dev split to measure the drafter on")
        self.has_states = (path / STATES_FOLDER).is_dir()
        self.held_out_sources, outputs = self.sides(min(self.dev_splits))
        self.longest_held_out = max(self.held_out_sources.longest, outputs.longest)

    @property
    def options(self) -> Options:
        """Those that it was distilled with, but for plain greedy decoding."""
        names = (field.name for field in fields(Options) if field.name not in _NOT_GREEDY)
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
