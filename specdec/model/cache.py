"""The keys and values that a decoder keeps between passes. native_cache.py has the C code's."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from specdec.kernels.fusion import fused
from specdec.kernels.pages import recycled_bytes
from specdec.model.blocks import Ragged, bucket
from specdec.model.config import StackConfig

Item = TypeVar("Item")

FIRST_CAPACITY = 64


class Extent(NamedTuple):
    """The part of a cache that a pass in PyTorch reads. Its rows are consecutive slots."""

    first: int
    # How many tokens each row has.
    sizes: tuple[int, ...]
    keys: int
    source: int
    # Whether a row's source may be shorter than `source`.
    pads_sources: bool = True

    @property
    def slots(self) -> slice:
        return slice(self.first, self.first + len(self.sizes))

    def rows(self, by_slot: Mapping[int, Item], idle: Item | None = None) -> list[Item]:
        """An item for every row. By default, an idle slot repeats a busy slot's item."""
        idle = next(iter(by_slot.values())) if idle is None else idle
        return [by_slot.get(self.first + row, idle) for row in range(len(self.sizes))]


class KVCache(ABC):
    """Preallocated keys and values, with one length for each slot of the batch.

    A pass writes its tokens just past a slot's length and then commits some of them, so rejecting
    is free.
    """

    # Whether it is worth keeping for the next batch once its own batch is empty.
    is_reusable: ClassVar[bool] = False

    def __init__(self) -> None:
        self.lengths: dict[int, int] = {}
        self.source_lengths: dict[int, int] = {}
        # By slot: the source that it holds, and what was made of it, such as the encoder's states.
        self.encoded: dict[int, tuple[tuple[int, ...], Tensor]] = {}
        self._closed: set[int] = set()

    def open(self, slots: Sequence[int], source_lengths: Sequence[int]) -> None:
        """Empty these slots, for sources of these lengths."""
        self.source_lengths.update(zip(slots, source_lengths, strict=True))
        self.lengths.update(dict.fromkeys(slots, 0))
        self._closed -= set(slots)

    def load(
        self,
        sources: Mapping[int, tuple[int, ...]],
        encode: Callable[[dict[int, tuple[int, ...]]], Mapping[int, Tensor]],
    ) -> None:
        """Open these slots. A source that the cache holds, or that comes twice, is shared.

        `encode` stores the other sources, and returns what `encoded` is to hold for each slot.
        """
        self.open(list(sources), list(map(len, sources.values())))
        held = {source: slot for slot, (source, _) in self.encoded.items()}
        self.share_sources({slot: held[s] for slot, s in sources.items() if s in held})
        new = {source: slot for slot, source in sources.items() if source not in held}
        made = encode({slot: source for source, slot in new.items()})
        self.encoded |= {slot: (source, made[slot]) for source, slot in new.items()}
        self.share_sources(
            {slot: new[s] for slot, s in sources.items() if new.get(s, slot) != slot}
        )

    def close(self, slot: int) -> None:
        """The slot's request has finished. Its source stays, for a later request to share."""
        self._closed.add(slot)

    def forget_sources(self) -> None:
        """Free the encoder's states of a cache that is kept while no request uses it."""
        self.encoded = {}

    def expect(self, cells: Mapping[int, int]) -> None:  # noqa: B027
        """By slot: how many cells its output is likely to fill."""

    def keep(self, slot: int, path: Sequence[int]) -> None:
        """Commit the tokens at these rising indices of the slot's latest block."""
        start = self.lengths[slot]
        if path[-1] != len(path) - 1:  # a tree's path has gaps to close
            block = self.target_of(slot)[:, :, :, start:]
            block[:, :, :, : len(path)] = block[:, :, :, list(path)]
        self.lengths[slot] = start + len(path)

    def room_for(self, length: int) -> int:
        """The capacity that a source of this length takes."""
        return length

    @abstractmethod
    def target_of(self, slot: int) -> Tensor:
        """[layers, 2, heads, capacity, head_width]"""

    @abstractmethod
    def share_sources(self, origins: Mapping[int, int]) -> None:
        """`origins` maps each slot to the one whose source it is to have."""


class TensorCache(KVCache):
    """For PyTorch. `target` and `source` are [layers, slots, 2, heads, capacity, head_width]."""

    def __init__(self, stack: StackConfig, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        shape = (stack.layers, 0, 2, stack.heads, 0, stack.head_width)
        self.target = torch.zeros(shape, dtype=dtype, device=device)
        self.source = torch.zeros(shape, dtype=dtype, device=device)

    def open(self, slots: Sequence[int], source_lengths: Sequence[int]) -> None:
        in_use = self.source_lengths.keys() - self._closed - set(slots)
        room = self.room_for(max([*source_lengths, *map(self.source_lengths.__getitem__, in_use)]))
        if max(slots) >= self.source.shape[1]:  # new slots need no room for finished sources
            self.source = self.source[:, :, :, :, :room]
            self.encoded = {
                slot: held
                for slot, held in self.encoded.items()
                if self.room_for(len(held[0])) <= room
            }
        self.source = self._enlarged(self.source, max(slots) + 1, room)
        self.target = self._enlarged(self.target, max(slots) + 1, FIRST_CAPACITY)
        super().open(slots, source_lengths)

    def target_of(self, slot: int) -> Tensor:
        return self.target[:, slot]

    def reserve(self, length: int) -> None:
        """Make room for `length` target tokens. It doubles, so a high limit costs nothing."""
        if length > self.target.shape[4]:
            self.target = self._enlarged(self.target, 0, max(length, 2 * self.target.shape[4]))

    def store_sources(self, memories: Iterable[Tensor], slots: Tensor, layout: Ragged) -> None:
        """Each layer's keys and values, [tokens, 2, heads, head_width], into the [rows] slots."""
        for store, memory in zip(self.source, memories, strict=True):
            store[slots, :, :, : layout.shape[1]] = layout.pad(memory).movedim(1, 3)

    def share_sources(self, origins: Mapping[int, int]) -> None:
        encoded = {slot: self.encoded[origin] for slot, origin in origins.items()}
        copies = {}
        for slot, origin in origins.items():
            if self.encoded.get(slot, [None])[0] != (source := encoded[slot][0]):
                held = self.source[:, origin, :, :, : self.room_for(len(source))]
                overwritten = origins.get(origin, origin) != origin
                copies[slot] = held.clone() if overwritten else held
        for slot, held in copies.items():
            self.source[:, slot, :, :, : held.shape[3]] = held
        self.encoded |= encoded

    def extent(self, sizes: Mapping[int, int], cells: int = 0) -> Extent:
        """Make room for these numbers of tokens, by slot, and for at least `cells` in each row."""
        slots = range(min(sizes), max(sizes) + 1)
        keys = self._reserve_in(slots, max(cells, *sizes.values()))
        sources = {self.source_lengths[slot] for slot in sizes}
        by_row = tuple(sizes.get(slot, 0) for slot in slots)
        return Extent(slots.start, by_row, keys, max(sources), len(sources) > 1)

    def lengths_in(self, extent: Extent) -> tuple[list[int], list[int]]:
        """Each row's cached length and source length. An unused slot has one source token."""
        slots = range(extent.first, extent.slots.stop)
        sources = [self.source_lengths[slot] if self._is_open(slot) else 1 for slot in slots]
        return self._starts(slots), [min(length, extent.source) for length in sources]

    def room_for_cells(self, count: int) -> int:
        return count

    def _is_open(self, slot: int) -> bool:
        return slot in self.lengths and slot not in self._closed

    def _starts(self, slots: range) -> list[int]:
        return [self.lengths[slot] if self._is_open(slot) else 0 for slot in slots]

    def _reserve_in(self, slots: range, cells: int) -> int:
        """An idle row's padding is written past its length too, where it does no harm."""
        keys = max(self._starts(slots)) + cells
        self.reserve(keys)
        return keys

    @property
    def stores(self) -> tuple[Tensor, Tensor]:
        return self.target, self.source

    def _enlarged(self, store: Tensor, slots: int, capacity: int) -> Tensor:
        layers, old_slots, _, heads, old_capacity, head_width = store.shape
        if slots <= old_slots and capacity <= old_capacity:
            return store
        shape = (layers, max(slots, old_slots), 2, heads, max(capacity, old_capacity), head_width)
        if store.is_cpu:
            larger = recycled_bytes(math.prod(shape) * store.itemsize).view(store.dtype).view(shape)
        else:
            larger = store.new_empty(shape)
        larger.zero_()  # attention multiplies even hidden values by their weight of 0
        for slot in set(range(old_slots)) - (self._closed if store is self.target else set()):
            larger[:, slot, :, :, :old_capacity] = store[:, slot]
        return larger


class PaddedCache(TensorCache):
    """For CUDA graphs. Its sizes are powers of two, so it seldom moves and few graphs serve."""

    # Its graphs take far longer to record than a line to decode.
    is_reusable: ClassVar[bool] = True

    def open(self, slots: Sequence[int], source_lengths: Sequence[int]) -> None:
        super().open(slots, source_lengths)
        count = bucket(max(slots) + 1)
        self.source, self.target = (self._enlarged(s, count, 0) for s in (self.source, self.target))

    def store_sources(self, memories: Iterable[Tensor], slots: Tensor, layout: Ragged) -> None:
        super().store_sources(memories, slots, layout)
        # An idle row may have overflowed here unseen, and attention's mask does not hide NaN.
        self.target.index_fill_(1, slots, 0)

    def share_sources(self, origins: Mapping[int, int]) -> None:
        super().share_sources(origins)
        for slot in origins:
            self.target[:, slot].zero_()

    def extent(self, sizes: Mapping[int, int], cells: int = 0) -> Extent:
        """Every slot up to a power of two has a row, and all rows have the same size.

        The kernels stop at each row's length, so one extent can cover all keys.
        """
        slots, size = range(bucket(max(sizes) + 1)), bucket(max(sizes.values()))
        self._reserve_in(slots, max(cells, size))
        return Extent(0, (size,) * len(slots), self.target.shape[4], self.source.shape[4])

    def reserve(self, length: int) -> None:
        super().reserve(self.room_for(length))

    def room_for(self, length: int) -> int:
        return bucket(length, FIRST_CAPACITY)

    def room_for_cells(self, count: int) -> int:
        return bucket(count, FIRST_CAPACITY // 2)


@fused(writes=lambda store, *_: [store])
def close_gaps(store: Tensor, starts: Tensor, paths: Tensor) -> None:
    """`KVCache.keep` on the device, for [rows] starts and [rows, steps] paths of rising cells.

    `store` has a slot for each row. Past its end, a path holds each step's own index.
    """
    rows = torch.arange(len(paths), device=paths.device)[:, None]
    cells = starts[:, None] + torch.arange(1, paths.shape[1], device=paths.device)
    store[:, rows, :, :, cells] = store[:, rows, :, :, starts[:, None] + paths[:, 1:]]


def resized(tensor: Tensor, *sizes: int) -> Tensor:
    """With these first dimensions. It keeps the values that still fit, and the rest are zeros."""
    if tensor.shape[: len(sizes)] == sizes:
        return tensor
    new = tensor.new_zeros(*sizes, *tensor.shape[len(sizes) :])
    common = tuple(map(slice, map(min, sizes, tensor.shape)))
    new[common] = tensor[common]
    return new
