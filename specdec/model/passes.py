"""A decoder pass in PyTorch: where its tokens go in the cache, and what each of them sees."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from specdec.model.blocks import Block, Ragged, ancestors_of, bias_past, hide_unless, to_device
from specdec.model.cache import Extent, KVCache
from specdec.model.layers import Context


class Pass:
    """No shape depends on a tensor's values, so a pass can be recorded as a CUDA graph."""

    def __init__(
        self,
        extent: Extent,
        starts: Tensor,
        source_lengths: Tensor,
        ancestors: Tensor,
        cells: tuple[Tensor, Tensor] | None = None,
    ) -> None:
        """starts, source_lengths: [rows]. A row's new cells are counted from its start.

        ancestors: [rows, tokens, cells], whether a cell is on a token's path. Its own cell is.
        cells: each token's cell, [all tokens], and each cell's depth, [rows, cells]. By default, a
            token's cell is its index.
        """
        self._extent, self._source_lengths = extent, source_lengths
        self.layout = Ragged(extent.sizes, starts.device)
        keys = torch.arange(extent.keys, device=starts.device)
        if ancestors.shape[2] == 1:  # each row has one token, which sees all before it
            self._cells = starts if self.layout.is_full else starts[self.layout.rows]
            # [rows, tokens], [rows, keys] and [rows, tokens, keys]
            self.positions, self._key_positions = starts[:, None], keys[None]
            self._visible = keys <= self.positions[..., None]
            return
        depths = ancestors.sum(dim=2) - 1
        own_cells, cell_depths = cells or (self.layout.columns, depths)
        self._cells = starts[self.layout.rows] + own_cells
        # In a tree, a token's position differs from its cell.
        self.positions = starts[:, None] + depths
        offsets = keys - starts[:, None]
        within = offsets.clamp(0, ancestors.shape[2] - 1)
        is_new = offsets == within
        on_path = ancestors.gather(2, within[:, None].expand(-1, ancestors.shape[1], -1))
        self._visible = (offsets < 0)[:, None] | (on_path & is_new[:, None])
        self._key_positions = (starts[:, None] + cell_depths.gather(1, within)).where(is_new, keys)

    @classmethod
    def of(cls, blocks: Sequence[Block], cache: KVCache) -> "Pass":
        """The blocks are in rising order of slot."""
        reach = max(block.cells - len(block.tokens) for block in blocks)
        extent = cache.extent({block.slot: len(block.tokens) for block in blocks}, max(reach, 0))
        rows, device = extent.rows({block.slot: block for block in blocks}), cache.target.device
        ancestors = ancestors_of(rows, max(extent.sizes))
        depths = np.zeros((len(rows), ancestors.shape[2]), np.int64)
        for row, block in zip(depths, rows, strict=True):
            for path in block.paths:
                row[path] = range(len(path))
        lengths = [(cache.lengths[block.slot], cache.source_lengths[block.slot]) for block in rows]
        starts, source_lengths = to_device(lengths, device).unbind(1)
        cells = to_device([path[-1] for block in blocks for path in block.paths], device)
        on_device = to_device(ancestors, device, bool), (cells, to_device(depths, device))
        return cls(extent, starts, source_lengths, *on_device)

    @classmethod
    def chains(cls, extent: Extent, starts: Tensor, source_lengths: Tensor) -> "Pass":
        """In each row, a token follows the one before it."""
        steps = torch.arange(max(extent.sizes), device=starts.device)
        ancestors = (steps <= steps[:, None]).expand(len(starts), -1, -1)
        return cls(extent, starts, source_lengths, ancestors)

    def context(self, cache: KVCache, relative_bias: Tensor | None, dtype: torch.dtype) -> Context:
        first, sizes, keys, source, pads_sources = self._extent
        slots = slice(first, first + len(sizes))
        source_bias = bias_past(self._source_lengths, source, dtype) if pads_sources else None
        context = Context(
            self.layout,
            hide_unless(self._visible, dtype)[:, None].contiguous(),
            past=cache.target[:, slots, :, :, :keys],
            cells=self._cells,
            source=cache.source[:, slots, :, :, :source],
            source_bias=source_bias,
        )
        return context.with_relative_bias(relative_bias, self.positions, self._key_positions)
