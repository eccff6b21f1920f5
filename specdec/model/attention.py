"""Attention in PyTorch, and the masks that say which keys each query sees."""

import math
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.kernels.fusion import fused
from specdec.model.blocks import Ragged


class Ancestry(NamedTuple):
    """Where a pass's tokens stand in their trees. Cells are counted from each row's start."""

    # [rows, tokens, cells]: whether a cell is on a token's path. The token's own cell is.
    ancestors: Tensor
    # [rows, tokens] each.
    depths: Tensor
    cells: Tensor
    # [rows, cells]: the depth of the token in each cell.
    cell_depths: Tensor


class Mask:
    """Each query sees the first keys of its row. The kernel reads the lengths, and PyTorch a bias.

    lengths: [rows], or None if all keys are seen.
    relative: [tables, heads, 2 * reach + 1], added by a key's position minus the query's. There
        is one table for all layers, or one for each.
    """

    def __init__(
        self, layout: Ragged, lengths: Tensor | None = None, relative: Tensor | None = None
    ) -> None:
        self.layout, self.lengths, self.relative = layout, lengths, relative
        self._shared: tuple[Tensor | None] | None = None

    def bias(self, layer: int, keys: int, dtype: torch.dtype) -> Tensor | None:
        """It broadcasts to [rows, heads, longest, keys], and -inf hides a key."""
        if self._shared:
            return self._shared[0]
        visible, tables = self._visible(keys), self.relative
        if tables is None:
            bias = None if visible is None else hide_unless(visible, dtype)[:, None]
        else:
            reach, table = tables.shape[2] // 2, tables[layer % len(tables)]
            bias = table[:, self._offsets(keys).clamp(-reach, reach) + reach].movedim(0, 1)
            bias = (
                bias if visible is None else bias.where(visible[:, None], -math.inf)
            ).contiguous()
        if tables is None or len(tables) == 1:  # a bias for each layer would take too much memory
            self._shared = (bias,)
        return bias

    def _visible(self, keys: int) -> Tensor | None:
        """It broadcasts to [rows, longest, keys]."""
        return None if self.lengths is None else self._steps(keys) < self.lengths[:, None, None]

    def _offsets(self, keys: int) -> Tensor:
        """Each key's position minus each query's. It broadcasts to [rows, longest, keys]."""
        return self._steps(keys) - self._steps(self.layout.shape[1])[None, :, None]

    def _steps(self, count: int) -> Tensor:
        return torch.arange(count, device=self.layout.device)


class GivenMask(Mask):
    """Any bias, for training. The kernel cannot read it."""

    def __init__(self, layout: Ragged, bias: Tensor) -> None:
        super().__init__(layout)
        self._shared = (bias,)


class TreeMask(Mask):
    """Each token sees its row's `starts` cached keys, and the cells on its path.

    Without an `ancestry`, a row's tokens form a chain.
    """

    def __init__(
        self, layout: Ragged, starts: Tensor, ancestry: Ancestry | None, relative: Tensor | None
    ) -> None:
        super().__init__(layout, starts, relative)
        self.starts, self.ancestry = starts[:, None], ancestry

    @cached_property
    def positions(self) -> Tensor:
        """[rows, longest]. In a tree, a token's position differs from its cell."""
        if self.ancestry:
            return self.starts + self.ancestry.depths
        longest = self.layout.shape[1]
        return self.starts if longest == 1 else self.starts + self._steps(longest)

    @cached_property
    def cells(self) -> Tensor:
        """[tokens]: where each token's key and value are written."""
        cells = self.starts + self.ancestry.cells if self.ancestry else self.positions
        return self.layout.unpad(cells)

    def _visible(self, keys: int) -> Tensor:
        if not self.ancestry:
            return self._steps(keys) <= self.positions[..., None]
        ancestors = self.ancestry.ancestors
        cached = (self._steps(keys) < self.starts)[:, None].repeat(1, ancestors.shape[1], 1)
        return cached.scatter_(2, self._new_cells[:, None].expand_as(ancestors), ancestors)

    def _offsets(self, keys: int) -> Tensor:
        positions = self._steps(keys).expand(len(self.starts), -1)
        if self.ancestry:
            positions = positions.scatter(
                1, self._new_cells, self.starts + self.ancestry.cell_depths
            )
        return positions[:, None] - self.positions[..., None]

    @cached_property
    def _new_cells(self) -> Tensor:
        assert self.ancestry
        return self.starts + self._steps(self.ancestry.cell_depths.shape[1])


def hide_unless(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.where(visible, 0.0, -math.inf).to(dtype)


@fused(writes=lambda queries, new, stored, *_: () if new is None or stored is None else [stored])
def attend(
    queries: Tensor,
    new: Tensor | None,
    stored: Tensor | None,
    mask: Mask,
    layer: int,
    scale: float,
    dropout: float | None,
) -> Tensor:
    """[tokens, heads, head_width] queries -> [tokens, heads * head_width].

    new: [tokens, 2, heads, head_width], the tokens' own keys and values.
    stored: [rows, 2, heads, keys, head_width]. Given both, `new` is first written into `stored`.
    dropout: None, except in training.
    """
    layout = mask.layout
    if stored is None:
        assert new is not None
        stored = layout.pad(new).movedim(1, 3)
    elif new is not None:
        assert isinstance(mask, TreeMask)
        stored[layout.rows, :, :, mask.cells] = new
    keys, values = stored.unbind(1)
    bias = mask.bias(layer, stored.shape[3], queries.dtype)
    queries = layout.pad(queries).transpose(1, 2)
    if dropout is not None and torch.is_autocast_enabled("cpu"):
        # On a CPU, the fused kernel's backward pass can be ten times slower in bfloat16.
        scores = queries * scale @ keys.mT
        scores = scores if bias is None else scores + bias.to(scores.dtype)
        mixed = F.dropout(scores.softmax(dim=-1), dropout) @ values
    else:
        mixed = F.scaled_dot_product_attention(
            queries, keys, values, bias, dropout or 0.0, scale=scale
        )
    return layout.unpad(mixed.transpose(1, 2)).flatten(1)
