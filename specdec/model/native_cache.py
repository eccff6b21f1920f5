"""The C code's cache. Each slot has keys and values of its own size, so little is padding."""

import math
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from specdec.kernels.bindings import Buffer, Fields, Library, Pointer, array_of, stored, struct
from specdec.kernels.pages import recycled_bytes
from specdec.model.blocks import bucket
from specdec.model.cache import FIRST_CAPACITY, KVCache
from specdec.model.config import StackConfig

# A target's capacity is a multiple of this, so that each head starts on a cache line.
_CELLS = 16


class NativeCache(KVCache):
    """A slot's `target` and `source` are [layers, 2, heads, capacity, head_width].

    A head's source keys lie as [capacity / panel, head_width, panel]. Slots with equal sources
    share one tensor. A later request reuses its slot's tensors where they are large enough.
    """

    def __init__(self, stack: StackConfig, dtype: torch.dtype, library: Library) -> None:
        super().__init__()
        self._stack, self._library = stack, library
        self.target_dtype = self._source_dtype = dtype
        self.targets: dict[int, Tensor] = {}
        self.sources: dict[int, Tensor] = {}
        # The targets' capacities again, as they are read before every pass.
        self._capacities: dict[int, int] = {}
        self._native: Pointer | None = None

    def room_for(self, length: int) -> int:
        """The C code reads keys and values in whole panels."""
        return self._library.source_capacity(length, self._stack.head_width)

    def target_of(self, slot: int) -> Tensor:
        return self.targets[slot]

    def make_room(self, slots: Iterable[int]) -> None:
        """For new sources in these open slots, which the C code is about to write."""
        holders = [id(source) for source in self.sources.values()]
        needed = {}
        for slot in slots:
            room, old = self.room_for(self.source_lengths[slot]), self.sources.get(slot)
            if old is None or old.shape[3] < room or holders.count(id(old)) > 1:
                needed[slot] = room
        self._replace(self.sources, needed, self._source_dtype)

    def share_sources(self, origins: Mapping[int, int]) -> None:
        if origins:
            self.sources |= {slot: self.sources[origin] for slot, origin in origins.items()}
            self.encoded |= {slot: self.encoded[origin] for slot, origin in origins.items()}
            self._native = None

    def expect(self, cells: Mapping[int, int]) -> None:
        self._grow({slot: n for slot, n in cells.items() if n > self._capacities.get(slot, 0)})

    def reserve(self, cells: Mapping[int, int]) -> None:
        """By slot: make room for this many target tokens. Growing by half keeps copies few."""
        short = {slot: n for slot, n in cells.items() if n > self._capacities.get(slot, 0)}
        # The memory budget counts up to the next power of two.
        self._grow(
            {
                s: min(max(n * 3 // 2, FIRST_CAPACITY), bucket(n, FIRST_CAPACITY))
                for s, n in short.items()
            }
        )

    def native(self) -> Pointer:
        """The `Cache` for the C code. It is valid until the cache next changes."""
        if self._native is None:
            slots = range(max(self.sources, default=-1) + 1)
            target, source = (
                store_list(map(own.get, slots)) for own in (self.targets, self.sources)
            )
            self._native = struct("Cache", target=target, source=source)
        return self._native

    def _grow(self, cells: Mapping[int, int]) -> None:
        if not cells:
            return
        capacities = {slot: count + -count % _CELLS for slot, count in cells.items()}
        old = {slot: self.targets[slot] for slot in cells if slot in self.targets}
        self._replace(self.targets, capacities, self.target_dtype)
        self._capacities |= capacities
        for slot, target in old.items():
            self.targets[slot][:, :, :, : target.shape[3]] = target

    def _replace(
        self, tensors: dict[int, Tensor], capacities: Mapping[int, int], dtype: torch.dtype
    ) -> None:
        """The new tensors share one buffer, so that those of a whole batch get huge pages."""
        if not capacities:
            return
        self._native, stack = None, self._stack
        shapes = [(stack.layers, 2, stack.heads, n, stack.head_width) for n in capacities.values()]
        sizes = list(map(math.prod, shapes))
        parts = recycled_bytes(sum(sizes) * dtype.itemsize).view(dtype).split(sizes)
        tensors.update(zip(capacities, map(Tensor.view, parts, shapes), strict=True))


def store_list(tensors: Iterable[Tensor | None]) -> Buffer:
    """`Store`s for the C code, from [layers, 2, heads, capacity, head_width] tensors."""
    return array_of("Store", [_store_fields(tensor) for tensor in tensors])


def _store_fields(tensor: Tensor | None) -> Fields:
    return {} if tensor is None else {"keys_values": stored(tensor), "capacity": tensor.shape[3]}
