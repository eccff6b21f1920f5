"""What a drafter that runs on the device is, and the state of a batch that it reads there."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec.decoding.drafting import Row
from specdec.decoding.tensor_blocks import PaddedDraft
from specdec.decoding.tensor_rules import FREE, TensorRules, forced_ahead, tensor_rules
from specdec.model.blocks import bucket, on_host
from specdec.model.cache import FIRST_CAPACITY, resized
from specdec.model.recording import Graphs
from specdec.model.transformer import EncoderDecoder


class Histories:
    """A batch's outputs so far, on the device. The PyTorch step's commit extends them there.

    tokens: [slots, capacity], each with its start token.
    states: [slots, capacity, width], the verifier's state that chose each token.
    """

    def __init__(self, model: EncoderDecoder, graphs: Graphs) -> None:
        self._graphs = graphs
        self.tokens = torch.zeros(0, 0, dtype=torch.long, device=model.device)
        self.states = torch.zeros(0, 0, model.config.width, dtype=model.dtype, device=model.device)
        # By slot: how many tokens it holds.
        self.lengths: dict[int, int] = {}

    @property
    def stores(self) -> tuple[Tensor, Tensor]:
        return self.tokens, self.states

    def reserve(self, slots: int, length: int) -> None:
        old_slots, capacity = self.tokens.shape
        if slots > old_slots or length > capacity:
            sizes = (
                max(self._graphs.size(slots), old_slots),
                bucket(length, capacity or FIRST_CAPACITY),
            )
            self.tokens, self.states = (resized(store, *sizes) for store in self.stores)

    def update(self, rows: Sequence[Row], with_states: bool) -> None:
        """Send what the host has added: a start token, or a beam's tokens."""
        if not (rows := [row for row in rows if self.lengths.get(row.slot, 0) < len(row.tokens)]):
            return
        self.reserve(rows[-1].slot + 1, max(len(row.tokens) for row in rows))
        new, states = [], []
        for row in rows:
            held, length = self.lengths.get(row.slot, 0), len(row.tokens)
            new += [(row.slot, position, row.tokens[position]) for position in range(held, length)]
            if with_states and length > 1:
                states.append(row.last_states(length - max(held, 1)))
            self.lengths[row.slot] = length
        # No state chose a start token, so those go last.
        new.sort(key=lambda each: each[1] == 0)
        slots, positions, tokens = self._graphs.send(on_host(new)).unbind(1)
        self.tokens[slots, positions] = tokens
        if states:
            joined = torch.cat(states)
            self.states[slots[: len(joined)], positions[: len(joined)]] = joined


class RowTensors(NamedTuple):
    """The rows that a drafter is asked about, by slot. A slot between them has a limit of 0."""

    first_slot: int
    # The most tokens that a draft holds, and its greatest depth.
    most_tokens: int
    depth: int
    rules: TensorRules
    # [rows] each. A length counts the start token.
    lengths: Tensor
    limits: Tensor
    # In float64, as on the host.
    thresholds: Tensor
    # [rows, depth]: what `forced_ahead` gives. Outside graphs, None if no rule needs it.
    forced: Tensor | None

    @classmethod
    def of(cls, rows: Sequence[Row], graphs: Graphs, deepest: int) -> "RowTensors":
        """On the host."""
        slots = slots_of(rows, graphs)
        count = graphs.size(1 + max(row.limit for row in rows)) - 1
        depth = min(deepest, count)
        integers, thresholds = [[1, 0] for _ in slots], [0.0] * len(slots)
        forced = [[FREE] * depth] * len(slots)
        for row in rows:
            index, length, request = row.slot - slots.start, len(row.tokens), row.request
            integers[index], thresholds[index] = (
                [length, row.limit],
                row.threshold,
            )
            forced[index] = forced_ahead(request.rules, length, depth)
        rules = tensor_rules(rows[0].request.rules, graphs.device)
        lengths, limits = map(on_host, zip(*integers, strict=True))
        needed = on_host(forced) if graphs.records or rules.needs_forced(forced) else None
        return cls(
            slots.start,
            count,
            depth,
            rules,
            lengths,
            limits,
            on_host(thresholds, np.float64),
            needed,
        )

    @property
    def slots(self) -> slice:
        return slice(self.first_slot, self.first_slot + len(self.limits))


def slots_of(rows: Sequence[Row], graphs: Graphs) -> range:
    """Those that a draft for these rows covers. They are the slots of a cache's `extent`."""
    return range(0 if graphs.records else rows[0].slot, graphs.size(rows[-1].slot + 1))


class TensorProposer(ABC):
    """A drafter at work on one batch, which drafts on the device. The draft can stay there.

    Rows are in rising order of slot.
    """

    @property
    @abstractmethod
    def stores(self) -> tuple:
        """For `Graphs.run`: its weights, and the tensors that `draft` touches."""

    def start(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """These rows are about to get their first draft, so their slots begin afresh."""

    def most_tokens(self, row: Row) -> int:
        """The most tokens that the drafter can draft for this row now."""
        return row.limit

    @abstractmethod
    def prepare(
        self, rows: Sequence[Row], histories: Histories
    ) -> tuple[RowTensors, *tuple[Any, ...]]:
        """The host's part: make room, and return the arguments of `draft`, to be sent."""

    @abstractmethod
    def draft(self, histories: Histories, rows: RowTensors, *arguments: Any) -> PaddedDraft:
        """The device's part, which a graph can record."""
