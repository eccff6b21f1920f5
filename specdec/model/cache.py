"""The keys and values that a decoder keeps between passes."""

import math
from collections.abc import Mapping, Sequence
from ctypes import CDLL

import numpy as np
import torch
from torch import Tensor

from specdec.kernels.library import call
from specdec.model.blocks import PassInputs
from specdec.model.config import StackConfig
from specdec.model.layers import Context
from specdec.model.ragged import padding_bias
from specdec.model.recycling import recycled_bytes

FIRST_CAPACITY = 64


class KVCache:
    """Preallocated keys and values, with one length for each slot of the batch.

    `target` and `source` are [layers, slots, 2, heads, capacity, head_width]. A pass writes its
    tokens just past a slot's length and `keep` then claims some of them, so rejecting is free.
    """

    def __init__(
        self,
        stack: StackConfig,
        dtype: torch.dtype,
        device: torch.device,
        library: CDLL | None = None,
    ) -> None:
        """For the C code, a head's source keys lie as [capacity / panel, head_width, panel]."""
        self._library = library
        shape = (stack.layers, 0, 2, stack.heads, 0, stack.head_width)
        self.target = torch.zeros(shape, dtype=dtype, device=device)
        self.source = torch.zeros(shape, dtype=dtype, device=device)
        self.lengths: dict[int, int] = {}
        self.source_lengths: dict[int, int] = {}
        # By slot: the source that it holds, and the encoder's states for it.
        self.encoded: dict[int, tuple[tuple[int, ...], Tensor]] = {}
        self._closed: set[int] = set()

    def open(self, slots: Sequence[int], source_lengths: Sequence[int]) -> None:
        """Empty these slots, and make room for their sources."""
        in_use = self.source_lengths.keys() - self._closed - set(slots)
        room = self._room_for(max([*source_lengths, *map(self.source_lengths.__getitem__, in_use)]))
        if max(slots) >= self.source.shape[1]:  # new slots need no room for finished sources
            self.source = self.source[:, :, :, :, :room]
            self.encoded = {
                slot: held
                for slot, held in self.encoded.items()
                if self._room_for(len(held[0])) <= room
            }
        self.source = self._enlarged(self.source, max(slots) + 1, room)
        self.target = self._enlarged(self.target, max(slots) + 1, FIRST_CAPACITY)
        self.source_lengths.update(zip(slots, source_lengths, strict=True))
        self.lengths.update(dict.fromkeys(slots, 0))
        self._closed -= set(slots)

    def close(self, slot: int) -> None:
        """Its output is finished. Its source stays, for others to share."""
        self._closed.add(slot)

    def forget_sources(self) -> None:
        """Free the encoder's states of a cache that is kept while no request uses it."""
        self.encoded = {}

    def add_slots(self, count: int) -> None:
        self.source, self.target = (
            self._enlarged(each, count, 0) for each in (self.source, self.target)
        )

    def reserve(self, length: int) -> None:
        """Make room for `length` target tokens. Doubling keeps a generous limit from costing."""
        if length > self.target.shape[4]:
            self.target = self._enlarged(self.target, 0, max(length, 2 * self.target.shape[4]))

    def store_sources(
        self, layer: int, slots: Sequence[int], lengths: Sequence[int], memory: Tensor
    ) -> None:
        """Cross-attention's keys and values, end to end: [tokens, 2, heads, head_width]."""
        store = self.source[layer]
        if self._library is None:
            for slot, own in zip(slots, memory.split(list(lengths)), strict=True):
                store[slot, :, :, : len(own)] = own.movedim(0, 2)
            return
        memory = memory.float().contiguous()
        rows = np.array([np.cumsum(lengths) - lengths, lengths, slots], np.int64).T.copy()
        given = memory.data_ptr(), rows.ctypes.data, len(rows)
        call(self._library.store_sources, *given, store.data_ptr(), *store.shape[2:])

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
        """The C code reads whole panels of keys, and of a value's floats."""
        if self._library is None:
            return length
        panel = self._library.panel_width()
        overreads = self.source.shape[5] % panel != 0
        return length + -length % panel + panel * overreads

    def _enlarged(self, store: Tensor, slots: int, capacity: int) -> Tensor:
        layers, old_slots, _, heads, old_capacity, head_width = store.shape
        if slots <= old_slots and capacity <= old_capacity:
            return store
        shape = (layers, max(slots, old_slots), 2, heads, max(capacity, old_capacity), head_width)
        if store.is_cpu:
            larger = recycled_bytes(math.prod(shape) * store.itemsize).view(store.dtype).view(shape)
        else:
            larger = store.new_empty(shape)
        if self._library is None:
            larger.zero_()  # PyTorch's attention multiplies even hidden values by their weight of 0
        # The last rows of a batch often outgrow it, and pages that stay untouched cost nothing.
        for slot in set(range(old_slots)) - (self._closed if store is self.target else set()):
            larger[:, slot, :, :, :old_capacity] = store[:, slot]
        return larger
