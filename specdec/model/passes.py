"""What the host tells the device of a pass: a decoder's over blocks, or an encoder's."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

import numpy as np
from torch import Tensor

from specdec.model.attention import Ancestry, Mask, TreeMask
from specdec.model.blocks import Block, Ragged, ancestors_of, on_host
from specdec.model.cache import Extent, TensorCache
from specdec.model.layers import Context
from specdec.model.recording import Graphs

# An encoder is at full speed with this many tokens. More only add padding and memory.
_ENCODER_TOKENS = {"cpu": 1024, "cuda": 4096}
_SHORTEST_PADDED_SOURCE = 32


class Pass(NamedTuple):
    """No shape depends on a tensor's values, so a pass can be recorded as a CUDA graph."""

    extent: Extent
    # [rows] each. A row's new cells are counted from its start.
    starts: Tensor
    source_lengths: Tensor
    # None if each row's tokens form a chain.
    ancestry: Ancestry | None = None

    @classmethod
    def chains(cls, extent: Extent, cache: TensorCache) -> "Pass":
        """On the host, as is the result of `of`."""
        starts, source_lengths = cache.lengths_in(extent)
        return cls(extent, on_host(starts), on_host(source_lengths))

    @classmethod
    def of(cls, blocks: Sequence[Block], cache: TensorCache) -> tuple["Pass", Tensor]:
        """For blocks whose paths may have any cells. Also returns their tokens, [rows, longest]."""
        # Padding is written to a spare cell, after all others.
        cells = cache.room_for_cells(max(block.cells for block in blocks) + 1)
        extent = cache.extent({block.slot: len(block.tokens) for block in blocks}, cells)
        idle = Block(0, blocks[0].tokens[:1], [], [], [])
        rows, size = extent.rows({block.slot: block for block in blocks}, idle), max(extent.sizes)
        tokens, depths, own_cells = np.zeros((3, len(rows), size), np.int64)
        cell_depths, own_cells[:] = np.zeros((len(rows), cells), np.int64), cells - 1
        for row, block in enumerate(rows):
            count = len(block.paths)
            # Padding repeats a real token, as one that the model never meets might overflow.
            tokens[row] = block.tokens + block.tokens[:1] * (size - len(block.tokens))
            depths[row, :count] = [len(path) - 1 for path in block.paths]
            own_cells[row, :count] = [path[-1] for path in block.paths]
            for path in block.paths:
                cell_depths[row, path] = range(len(path))
        ancestors = ancestors_of(rows, size, cells)
        ancestry = Ancestry(
            on_host(ancestors, bool), *map(on_host, (depths, own_cells, cell_depths))
        )
        return cls.chains(extent, cache)._replace(ancestry=ancestry), on_host(tokens)

    def context(self, cache: TensorCache, relative_bias: Tensor | None) -> Context:
        extent, layout = self.extent, Ragged(self.extent.sizes, self.starts.device)
        return Context(
            TreeMask(layout, self.starts, self.ancestry, relative_bias),
            cache.target[:, extent.slots, :, :, : extent.keys],
            cache.source[:, extent.slots, :, :, : extent.source],
            Mask(layout, self.source_lengths if extent.pads_sources else None),
        )


class Sources(NamedTuple):
    """A group of sources that are read together."""

    # How many tokens each row has, with its padding.
    sizes: tuple[int, ...]
    # [rows] each.
    slots: Tensor
    lengths: Tensor
    # [tokens], end to end.
    tokens: Tensor

    @property
    def layout(self) -> Ragged:
        return Ragged(self.sizes, self.tokens.device, self.lengths)


def source_groups(
    by_slot: Mapping[int, Sequence[int]], graphs: Graphs, limit: int | None = None
) -> Iterator[tuple[list[int], Sources]]:
    """Each group's slots, and its sources on the device. Padding stops at `limit` tokens.

    A padded group repeats its first source, and so has more rows than slots.
    """
    slots = list(by_slot)
    longest = graphs.size(max(map(len, by_slot.values()), default=1), _SHORTEST_PADDED_SOURCE)
    at_once = max(_ENCODER_TOKENS[graphs.device.type] // longest, 1)
    longest = min(longest, limit or longest)
    for first in range(0, len(slots), at_once):
        group = slots[first : first + at_once]
        rows = group + group[:1] * (graphs.size(len(group)) - len(group))
        sources = [by_slot[slot] for slot in rows]
        lengths = list(map(len, sources))
        if graphs.records:
            sources = [[*source, *[source[-1]] * (longest - len(source))] for source in sources]
        tensors = map(on_host, (rows, lengths, list(chain.from_iterable(sources))))
        yield group, graphs.send(Sources(tuple(map(len, sources)), *tensors))
