"""The keys and values that a decoder keeps between passes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.model.blocks import PassInputs
from specdec.model.config import StackConfig
from specdec.model.layers import Context
from specdec.model.ragged import padding_bias

_FIRST_CAPACITY = 64


class KVCache:
    """Preallocated keys and values, with one length for each row slot.

    `target` and `source` are [layers, slots, 2, heads, capacity, head_width]. A pass writes its
    tokens just past a slot's length and `keep` then claims some of them, so rejecting is free.
    """

    def __init__(
        self, stack: StackConfig, dtype: torch.dtype, device: torch.device, panel: int | None = None
    ) -> None:
        """For the C code, a head's source keys lie as [capacity / panel, head_width, panel]."""
        self._panel = panel
        shape = (stack.layers, 0, 2, stack.heads, 0, stack.head_width)
        self.target = torch.zeros(shape, dtype=dtype, device=device)
        self.source = torch.zeros(shape, dtype=dtype, device=device)
        self.lengths: dict[int, int] = {}
        self.source_lengths: dict[int, int] = {}
        # By slot: the source that it holds, and the encoder's states for it.
        self.encoded: dict[int, tuple[tuple[int, ...], Tensor]] = {}

    def open(self, slots: Sequence[int], source_lengths: Sequence[int]) -> None:
        """Empty these slots, and make room for their sources."""
        room = self._room_for(max([*source_lengths, *self.source_lengths.values()]))
        if max(slots) >= self.source.shape[1]:  # more slots need no room for sources that are gone
            self.source = self.source[:, :, :, :, :room]
        self.source = _enlarged(self.source, max(slots) + 1, room)
        self.target = _enlarged(self.target, max(slots) + 1, _FIRST_CAPACITY)
        self.source_lengths.update(zip(slots, source_lengths, strict=True))
        self.lengths.update(dict.fromkeys(slots, 0))

    def add_slots(self, count: int) -> None:
        self.source, self.target = (
            _enlarged(each, count, 0) for each in (self.source, self.target)
        )

    def reserve(self, length: int) -> None:
        """Make room for `length` target tokens. Doubling keeps a generous limit from costing."""
        if length > self.target.shape[4]:
            self.target = _enlarged(self.target, 0, max(length, 2 * self.target.shape[4]))

    def store_source(self, layer: int, slot: int, memory: Tensor) -> None:
        """`memory` holds cross-attention's keys and values, [tokens, 2, heads, head_width]."""
        if self._panel is None:
            self.source[layer, slot, :, :, : len(memory)] = memory.movedim(0, 2)
            return
        keys, values = self.source[layer, slot]
        values[:, : len(memory)] = memory[:, 1].movedim(0, 1)
        padded = F.pad(memory[:, 0], (0, 0, 0, 0, 0, -len(memory) % self._panel))
        panels = padded.unflatten(0, (-1, self._panel)).permute(2, 0, 3, 1)
        keys[:, : len(padded)].view(panels.shape).copy_(panels)

    def share_sources(self, origins: Mapping[int, int]) -> None:
        """Give each of these slots the source that its origin holds."""
        encoded = {slot: self.encoded[origin] for slot, origin in origins.items()}
        copies = {}
        for slot, origin in origins.items():
            if self.encoded.get(slot, [None])[0] != (source := encoded[slot][0]):
                stored = self.source[:, origin, :, :, : self._room_for(len(source))]
                overwritten = origins.get(origin, origin) != origin
                copies[slot] = stored.clone() if overwritten else stored
        for slot, stored in copies.items():
            self.source[:, slot, :, :, : stored.shape[3]] = stored
        self.encoded |= encoded

    def context(self, inputs: PassInputs, bias: Tensor) -> Context:
        """What a pass attends to, with room for its tokens. `bias` is that of self-attention."""
        self.reserve(inputs.key_count)
        source_lengths = [  # idle slots between the blocks stay at 1
            self.source_lengths[slot] if size else 1
            for slot, size in enumerate(inputs.sizes, start=inputs.slots.start)
        ]
        return Context(
            inputs.layout,
            bias,
            past=self.target[:, inputs.slots, :, :, : inputs.key_count],
            cells=inputs.cells,
            source=self.source[:, inputs.slots, :, :, : max(source_lengths)],
            source_bias=padding_bias(source_lengths, like=self.source),
        )

    def keep(self, slot: int, path: Sequence[int]) -> None:
        """Claim the tokens at these rising indices of the slot's latest block."""
        start = self.lengths[slot]
        if path[-1] != len(path) - 1:  # a tree's path has gaps to close
            block = self.target[:, slot, :, :, start:]
            block[:, :, :, : len(path)] = block[:, :, :, list(path)]
        self.lengths[slot] = start + len(path)

    def _room_for(self, length: int) -> int:
        """The C code reads whole panels, and up to one more past the last value."""
        return length + -length % self._panel + self._panel if self._panel else length


def _enlarged(store: Tensor, slots: int, capacity: int) -> Tensor:
    layers, old_slots, _, heads, old_capacity, head_width = store.shape
    if slots <= old_slots and capacity <= old_capacity:
        return store
    shape = (layers, max(slots, old_slots), 2, heads, max(capacity, old_capacity), head_width)
    # Zeros, because attention multiplies even the hidden values by their weight of 0.
    if store.is_cpu:  # NumPy asks for huge pages, which take an eighth of the time to fill
        memory = np.zeros(math.prod(shape) * store.element_size(), np.uint8)
        larger = torch.from_numpy(memory).view(store.dtype).view(shape)
    else:
        larger = store.new_zeros(shape)
    larger[:, :old_slots, :, :, :old_capacity] = store
    return larger
