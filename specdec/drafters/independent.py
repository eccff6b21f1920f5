"""Draft with the independent Spec-Drafter, which has its own encoder (Xia et al. 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

from specdec.decoding.drafting import Draft, OutputRow, SourceRow
from specdec.model.ragged import Ragged
from specdec.model.spec_drafter import EncodedSources, SpecDrafter


@dataclass
class Sources:
    # Each slot's source, and each of those as the encoder left it.
    by_slot: dict[int, tuple[int, ...]] = field(default_factory=dict)
    encoded: dict[tuple[int, ...], EncodedSources] = field(default_factory=dict)
    # The slots of the last pass and their sources, which the next one is likely to need again.
    last: tuple[list[int], EncodedSources] | None = None

    def of(self, slots: list[int]) -> EncodedSources:
        if self.last is None or self.last[0] != slots:
            encoded = [self.encoded[self.by_slot[slot]] for slot in slots]
            self.last = slots, EncodedSources.join(encoded)
        return self.last[1]


class IndependentDrafter:
    def __init__(self, model: SpecDrafter) -> None:
        self.model = model

    def start(self, state: Sources | None, rows: Sequence[SourceRow]) -> Sources:
        state, positions = state or Sources(), self.model.config.model.encoder.max_positions
        by_slot = state.by_slot | {row.slot: tuple(row.tokens[:positions]) for row in rows}
        known = {
            source: state.encoded[source] for source in state.encoded.keys() & by_slot.values()
        }
        if new := [source for source in dict.fromkeys(by_slot.values()) if source not in known]:
            encoded = self.model.encode(self._joined(new), [len(source) for source in new])
            known |= {source: encoded.select([index]) for index, source in enumerate(new)}
        return Sources(by_slot, known)

    def draft(self, state: Sources, rows: Sequence[OutputRow]) -> Draft:
        counts = [min(row.limit, self.mask_count(row)) for row in rows]
        asked = [(row, count) for row, count in zip(rows, counts, strict=True) if count > 0]
        if not asked:
            return Draft.from_lists([[] for _ in rows], device=self.model.device)

        # However few tokens are wanted, it is shown all the masks that it was trained with.
        inputs = [row.tokens[1:] + [-1] * self.mask_count(row) for row, _ in asked]
        lengths = [len(row_inputs) for row_inputs in inputs]
        wanted = [
            start + len(row.tokens) - 1 + step
            for (row, count), start in zip(asked, accumulate(lengths, initial=0), strict=False)
            for step in range(count)
        ]
        tokens = self._joined(inputs)
        sources = state.of([row.slot for row, _ in asked])
        states = self.model.decode(sources, tokens, tokens < 0, lengths)
        confidence, guesses = self.model.output(states[wanted]).float().softmax(dim=-1).max(dim=-1)
        layout = Ragged(counts, self.model.device)
        return Draft(layout.pad(guesses), self._joined([counts]), confidence=layout.pad(confidence))

    def mask_count(self, row: OutputRow) -> int:
        room = self.model.max_positions - len(row.tokens[1:])
        return max(min(self.model.config.block_size, room), 0)

    def _joined(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor([value for row in rows for value in row], device=self.model.device)
