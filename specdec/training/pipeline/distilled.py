"""A finished folder of distilled data, as the examples that a drafter trains on."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import fields
from itertools import accumulate
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from specdec.drafters.attached.teacher import Teacher
from specdec.errors import SpecDecError
from specdec.options import Options, flag
from specdec.training.attached.examples import Examples
from specdec.training.distillation.folder import FinishedFolder, stored_states


class Distilled(FinishedFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if not self.dev_splits:
            raise SpecDecError(f"{path} has no dev split to measure the drafter on")
        self.held_out_sources, _ = self.sides(min(self.dev_splits))

    @property
    def options(self) -> Options:
        """The options that the data was distilled with, reduced to plain greedy decoding."""
        stored = {field.name: self.run.get(flag(field.name)) for field in fields(Options)}
        return Options.from_keywords(stored).without_drafts().without_beams()

    @property
    def lines(self) -> int:
        return sum(len(sources) for sources, _ in self.train)

    @property
    def output_tokens(self) -> int:
        return sum(outputs.tokens for _, outputs in self.train)

    def training_examples(self, teacher: Teacher) -> Examples:
        return self._examples(sorted(self.run["input"].keys() - self.dev_splits), teacher)

    def held_out_examples(self, teacher: Teacher) -> Examples:
        return self._examples([min(self.dev_splits)], teacher)

    def _examples(self, splits: Sequence[str], teacher: Teacher) -> Examples:
        sources, targets = zip(*map(self.sides, splits), strict=True)
        firsts = list(accumulate(map(len, sources), initial=0))
        found = (
            stored_states(self.path, split, len(own), teacher)
            for split, own in zip(splits, sources, strict=True)
        )
        states = [each for each in found if each]

        def locate(index: int) -> tuple[int, int]:
            split = bisect_right(firsts, index) - 1
            return split, index - firsts[split]

        def read_pair(index: int) -> tuple[Tensor, Tensor]:
            split, example = locate(index)
            return torch.tensor(sources[split][example]), torch.tensor(targets[split][example])

        def read_states(index: int, tokens: int) -> Tensor:
            split, example = locate(index)
            return states[split].read(example, tokens)

        return Examples(
            np.concatenate([file.lengths for file in sources]),
            np.concatenate([file.lengths for file in targets]),
            read_pair,
            read_states if len(states) == len(splits) else None,
        )
