"""The `Drafter` protocol: what a drafter is shown, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol, TypeVar, runtime_checkable

import numpy as np
import torch
from torch import Tensor

from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.sampler import Sampler
from specdec.model.ragged import Ragged

State = TypeVar("State")


@dataclass(frozen=True, kw_only=True)
class SourceRow:
    """An input that has just taken a slot of the batch."""

    slot: int
    tokens: list[int]
    # [source length, width]: the verifier's encoder output.
    states: Tensor


@dataclass(frozen=True, kw_only=True)
class OutputRow:
    """An unfinished output."""

    slot: int
    # The start token, then the output so far.
    tokens: list[int]
    # [n, width]: the verifier's decoder output for the n tokens before the newest, which has
    # none yet. Each state is shown once after a slot starts.
    states: Tensor
    # The most draft tokens that will be verified. It can be 0.
    limit: int
    # A token is dropped unverified if the product of the confidences up to it is below this.
    min_confidence: float
    rules: LogitRules
    # Under sampling: `sampler.sample(scores, tokens)` draws a draft token.
    sampler: Sampler | None = None


@dataclass(frozen=True)
class Draft:
    """Guesses for the rows that `Drafter.draft` was given, in their order."""

    # [rows, k], padded with anything.
    tokens: Tensor
    # [rows]: how many of each row's tokens count.
    lengths: Tensor
    # [rows, k]: for a tree, the index of an earlier token, or -1 to follow the output so far.
    parents: Tensor | None = None
    # [rows, k, vocabulary]: for a chain, the distributions that `OutputRow.sampler` drew its
    # tokens from. A token that was drawn must be in the draft, however unlikely it is.
    probabilities: Tensor | None = None
    # [rows, k]: the chance that each token is kept if those before it are.
    confidence: Tensor | None = None

    @classmethod
    def from_lists(
        cls,
        tokens: Sequence[Sequence[int]],
        confidence: Sequence[Sequence[float]] | None = None,
        *,
        probabilities: Sequence[Sequence[Tensor]] | None = None,
        device: torch.device | str = "cpu",
    ) -> "Draft":
        """A draft from one list of tokens a row; the lists may differ in length."""
        longest = max(map(len, tokens))

        def tensor(values: list, dtype: type) -> Tensor:
            return torch.from_numpy(np.array(values, dtype)).to(device)

        def padded(rows: Sequence[Sequence[float]], dtype: type) -> Tensor:
            return tensor([[*row, *[0] * (longest - len(row))] for row in rows], dtype)

        return cls(
            padded(tokens, np.int64),
            tensor([len(row) for row in tokens], np.int64),
            probabilities=_stacked(probabilities or [], device),
            confidence=None if confidence is None else padded(confidence, np.float32),
        )


def _stacked(rows: Sequence[Sequence[Tensor]], device: torch.device | str) -> Tensor | None:
    """Lists of [vocabulary] tensors as [rows, longest, vocabulary], or None if all are empty."""
    if not (flat := [each for row in rows for each in row]):
        return None
    return Ragged([len(row) for row in rows], torch.device(device)).pad(
        torch.stack(flat).to(device)
    )


@runtime_checkable
class Drafter(Protocol[State]):
    """Guesses how outputs go on. A wrong guess costs time, and under strict acceptance no more.

    One drafter serves many calls, so what it learns about a call's rows goes in the state.
    """

    def start(self, state: State | None, rows: Sequence[SourceRow]) -> State:
        """Start or refill slots. `state` is None at first, then what this method last returned."""

    def draft(self, state: State, rows: Sequence[OutputRow]) -> Draft:
        """Guess what follows in each row. Called before every pass, with every unfinished row."""
