"""Distilled examples with the verifier's states, and the queries that are trained on them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.model.ragged import Ragged


@dataclass
class Example:
    """One example, or several end to end."""

    # [source tokens], by their ids in the output's dictionary, and [source tokens, verifier width].
    source: Tensor
    encoder_states: Tensor
    # The same for the output. Each state is the one that chose its token.
    target: Tensor
    decoder_states: Tensor


@dataclass
class Batch(Example):
    source_lengths: list[int]
    target_lengths: list[int]

    @classmethod
    def of(cls, examples: Sequence[Example]) -> "Batch":
        fields = zip(*(vars(example).values() for example in examples), strict=True)
        source, encoder_states, target, decoder_states = map(torch.cat, fields)
        return cls(
            source,
            encoder_states.float(),
            target,
            decoder_states.float(),
            [len(example.source) for example in examples],
            [len(example.target) for example in examples],
        )


class Queries:
    """A block of queries at every position of the targets, all laid out for one pass.

    The query at place 0 of a block is its anchor. It stands for the position in later blocks, as
    it does in the cache when decoding.
    """

    def __init__(self, targets: Ragged, block_size: int, decay: float = 1.0) -> None:
        """Below 1, each place is trained `decay` times as often as the one before it.

        That weighs the loss to the early places, and spends no time on what weighs little.
        """
        device = targets.rows.device
        sizes = (targets.rows.bincount()[targets.rows] - targets.columns).clamp(max=block_size)
        if decay < 1:
            drawn = (1 - torch.rand(len(sizes), device=device)).log() / math.log(decay)
            sizes = sizes.minimum(1 + drawn.long())
        # [queries] each. `anchors` and `predicted` index the targets' tokens, end to end.
        self.anchors = torch.repeat_interleave(sizes)
        firsts = sizes.cumsum(0) - sizes
        self.places = torch.arange(len(self.anchors), device=device) - firsts[self.anchors]
        self.predicted = self.anchors + self.places
        self.positions = targets.columns[self.predicted]
        self.layout = Ragged(targets.rows[self.anchors].bincount().tolist(), device)

    def visible(self) -> Tensor:
        """[rows, longest, longest]: a query sees earlier anchors, and its block up to itself."""
        anchors, places = self.layout.pad(self.anchors), self.layout.pad(self.places)
        in_sight = (places[:, None] == 0) | (anchors[:, None] == anchors[:, :, None])
        return in_sight.tril()
