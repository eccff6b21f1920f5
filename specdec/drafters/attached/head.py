"""Run the attached drafter's head in PyTorch, to expand the frontier of each draft tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.drafters.attached.model import AttachedModel
from specdec.drafters.attached.pointer_generator import CopyCandidates, ExtendedVocabulary
from specdec.model.blocks import Ragged


@dataclass(frozen=True)
class Frontier:
    """The tree nodes to expand at one depth, grouped by request."""

    slots: list[int]
    # How many nodes each request has.
    counts: list[int]
    # [nodes][RECENT_TOKENS]: each node's token and those before it, newest first.
    recent: list[list[int]]
    # The index of each node's parent in the previous frontier, or None for the roots.
    parents: list[int] | None


class Head:
    """Predicts next tokens. It keeps the copy candidates and the coverage of each cache slot."""

    def __init__(
        self, model: AttachedModel, embedding: Tensor, vocabulary_logits: Callable[[Tensor], Tensor]
    ) -> None:
        self._model, self._embedding, self._vocabulary_logits = model, embedding, vocabulary_logits
        self._candidates: dict[int, CopyCandidates] = {}
        # [1, channels, source length]: each slot's coverage, up to its newest token.
        self._coverage: dict[int, Tensor] = {}
        # The last pass's slots and their joined sources, which the next pass is likely to reuse.
        self._last: tuple[list[int], CopyCandidates, ExtendedVocabulary] | None = None
        self._frontier_coverage = torch.empty(0)

    def start(self, slot: int, candidates: CopyCandidates) -> None:
        self._candidates[slot], self._coverage[slot] = candidates, candidates.empty_coverage()
        self._last = None

    def update_coverage(self, slot: int, tokens: Sequence[int]) -> None:
        """Update the slot's coverage with its newly committed tokens."""
        candidates = self._candidates[slot]
        for token in self._tensor(tokens):
            self._coverage[slot] = candidates.update_coverage(
                self._coverage[slot], token[None], slice(None)
            )

    def expand(self, frontier: Frontier, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The probabilities and ids of each node's likeliest next tokens, [nodes, count] each.

        `hidden` is the backbone's output at this depth, [requests, width].
        """
        candidates, extended = self._sources(frontier.slots)
        layout, recent = Ragged(frontier.counts, hidden.device), self._tensor(frontier.recent)
        if frontier.parents is None:
            longest = candidates.tokens.shape[1]
            roots = [self._coverage[slot] for slot in frontier.slots]
            padded = [F.pad(root, (0, longest - root.shape[2])) for root in roots]
            self._frontier_coverage = torch.cat(padded)[layout.rows]
        else:
            before = self._frontier_coverage[frontier.parents]
            self._frontier_coverage = candidates.update_coverage(before, recent[:, 0], layout.rows)
        read = self._model.read_recent(recent, self._model.embed(self._embedding, recent))
        states, copy_logits = self._model.head(
            hidden[layout.rows], read, self._frontier_coverage, candidates, layout
        )
        return extended.top_k(self._vocabulary_logits(states), copy_logits, layout.rows, count)

    def _sources(self, slots: list[int]) -> tuple[CopyCandidates, ExtendedVocabulary]:
        if self._last is None or self._last[0] != slots:
            candidates = CopyCandidates.join([self._candidates[slot] for slot in slots])
            self._last = slots, candidates, ExtendedVocabulary(self._model.vocabulary, candidates)
        return self._last[1:]

    def _tensor(self, values: Sequence) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._embedding.device)
