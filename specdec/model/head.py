"""The attached drafter's head in decoding: the next tokens for the tips of each row's tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.model.attached import AttachedModel
from specdec.model.pointer import Choices, Offers
from specdec.model.ragged import Ragged


@dataclass(frozen=True)
class Tips:
    """Those of one depth, row after row."""

    slots: list[int]
    # How many each row has.
    counts: list[int]
    # [tips][RECENT_TOKENS]: the tokens up to each, newest first.
    recent: list[list[int]]
    # Each one's index among the tips of the depth before, or None for the roots.
    parents: list[int] | None


class Head(Protocol):
    """One call's: it holds each slot's offers and trail."""

    def start(self, slot: int, offers: Offers) -> None: ...

    def follow(self, slot: int, tokens: Sequence[int]) -> None:
        """Take in tokens that the output has gained."""

    def guess(self, tips: Tips, ahead: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Probabilities and ids, [tips, count] each. `ahead` is the layers' [rows, width]."""


class TorchHead:
    def __init__(
        self, model: AttachedModel, embedding: Tensor, vocabulary_logits: Callable[[Tensor], Tensor]
    ) -> None:
        self._model, self._embedding, self._vocabulary_logits = model, embedding, vocabulary_logits
        self._offers: dict[int, Offers] = {}
        # [1, tracks, source length]: each slot's trail, up to its newest token.
        self._trails: dict[int, Tensor] = {}
        # The slots of the last pass and their sources, which the next one is likely to need again.
        self._last: tuple[list[int], Offers, Choices] | None = None
        self._tip_trails = torch.empty(0)

    def start(self, slot: int, offers: Offers) -> None:
        self._offers[slot], self._trails[slot], self._last = offers, offers.empty_trails(), None

    def follow(self, slot: int, tokens: Sequence[int]) -> None:
        offers = self._offers[slot]
        for token in self._tensor(tokens):
            self._trails[slot] = offers.follow(self._trails[slot], token[None], slice(None))

    def guess(self, tips: Tips, ahead: Tensor, count: int) -> tuple[Tensor, Tensor]:
        offers, choices = self._sources(tips.slots)
        layout, recent = Ragged(tips.counts, ahead.device), self._tensor(tips.recent)
        if tips.parents is None:
            trails, longest = [self._trails[slot] for slot in tips.slots], offers.tokens.shape[1]
            padded = [F.pad(trail, (0, longest - trail.shape[2])) for trail in trails]
            self._tip_trails = torch.cat(padded)[layout.rows]
        else:
            before = self._tip_trails[tips.parents]
            self._tip_trails = offers.follow(before, recent[:, 0], layout.rows)
        embedded = self._model.embed(self._embedding, recent.flatten()).reshape(len(recent), -1)
        states, offer_logits = self._model.head(
            ahead[layout.rows], embedded, self._tip_trails, offers, layout
        )
        return choices.likeliest(self._vocabulary_logits(states), offer_logits, layout.rows, count)

    def _sources(self, slots: list[int]) -> tuple[Offers, Choices]:
        if self._last is None or self._last[0] != slots:
            offers = Offers.join([self._offers[slot] for slot in slots])
            self._last = slots, offers, Choices(self._model.vocabulary, offers)
        return self._last[1:]

    def _tensor(self, values: Sequence) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._embedding.device)
