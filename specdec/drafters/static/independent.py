"""The independent Spec-Drafter over padded rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.drafting import Draft, OutputRow, SourceRow
from specdec.drafters.independent import IndependentDrafter, Sources
from specdec.model.graphs import Graphs, bucket, to_device
from specdec.model.spec_drafter import SpecDrafter

_SHORTEST = 32


@dataclass
class _State:
    sources: Sources
    graphs: Graphs


class StaticIndependentDrafter:
    def __init__(self, model: SpecDrafter) -> None:
        self._model, self._general = model, IndependentDrafter(model)

    def start(self, state: _State | None, rows: Sequence[SourceRow]) -> _State:
        sources = self._general.start(state.sources if state else None, rows)
        return _State(sources, state.graphs if state else Graphs(self._model.device))

    def draft(self, state: _State, rows: Sequence[OutputRow]) -> Draft:
        masks = [self._general.mask_count(row) for row in rows]
        counts = [min(row.limit, count) for row, count in zip(rows, masks, strict=True)]
        if not any(counts):
            return Draft.from_lists([[] for _ in rows])
        model, filled = self._model, [*range(len(rows)), *[0] * (bucket(len(rows)) - len(rows))]
        # A row with no room for a mask gets one, whose guess does not count.
        inputs = [rows[i].tokens[1:] + [-1] * masks[i] if masks[i] else [-1] for i in filled]
        width = min(bucket(max(map(len, inputs)), _SHORTEST), model.max_positions)
        sources = state.sources.of([rows[index].slot for index in filled])
        described = [
            [source_length, len(tokens), tokens.index(-1), *tokens, *[0] * (width - len(tokens))]
            for source_length, tokens in zip(sources.lengths, inputs, strict=True)
        ]
        longest = max(sources.lengths)
        padding = (0, 0, 0, bucket(longest, _SHORTEST) - longest)
        tensors = [F.pad(sources.attended, padding), F.pad(sources.copied, padding)]
        tensors.append(to_device(described, model.device))
        confidence, tokens = (
            part[: len(rows)] for part in state.graphs.run(self._blocks, (), tensors)
        )
        return Draft(tokens, torch.tensor(counts), confidence=confidence)

    def _blocks(self, attended: Tensor, copied: Tensor, described: Tensor) -> tuple[Tensor, Tensor]:
        """Confidence and tokens, [rows, block size] each."""
        model, tokens = self._model, described[:, 3:]
        source_lengths, lengths, first_masks = described[:, :3].unbind(1)
        states = model.decode_padded(attended, copied, source_lengths, tokens, lengths)
        steps = torch.arange(model.config.block_size, device=tokens.device)
        places = (first_masks[:, None] + steps).clamp(max=tokens.shape[1] - 1)
        logits = model.output(states.take_along_dim(places[..., None], dim=1))
        confidence, guesses = logits.float().softmax(dim=2).max(dim=2)
        return confidence, guesses
