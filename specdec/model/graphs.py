"""Decoder passes in fixed shapes, so that they can be replayed as CUDA graphs.

A pass is hundreds of kernels, each quicker than its launch. To be replayed, no shape may depend on
a value: every slot up to a power of two has a row, and every row has the same number of tokens.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from specdec.model.blocks import Ragged, bias_past, hide_unless
from specdec.model.cache import KVCache
from specdec.model.layers import Context
from specdec.model.transformer import EncoderDecoder

Item = TypeVar("Item")

_FEWEST_KEYS = 64


def bucket(size: int, least: int = 1) -> int:
    """The next power of two, so that a few shapes serve all passes."""
    return max(1 << (size - 1).bit_length(), least)


def to_device(values: Tensor | Sequence, device: torch.device, dtype: type = np.int64) -> Tensor:
    """Without waiting for the device."""
    tensor = values if isinstance(values, Tensor) else torch.from_numpy(np.array(values, dtype))
    if tensor.is_cpu and device.type == "cuda":
        return tensor.contiguous().pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


class Extent(NamedTuple):
    """How much of the cache a pass reads."""

    keys: int
    source: int


def every_slot(by_slot: Mapping[int, Item]) -> list[Item]:
    """An item for every row. An idle slot repeats a busy one's, and its result is never read."""
    busy = next(iter(by_slot.values()))
    return [by_slot.get(slot, busy) for slot in range(bucket(max(by_slot) + 1))]


class StaticCache(KVCache):
    """Its sizes are powers of two, so it seldom moves."""

    def open(self, slots: Sequence[int], source_lengths: Sequence[int]) -> None:
        super().open(slots, source_lengths)
        self.add_slots(bucket(max(slots) + 1))

    def extent(self, slots: Iterable[int], new_tokens: int) -> Extent:
        """Makes room for that many more tokens in each of these slots."""
        lengths = [(self.lengths[slot], self.source_lengths[slot]) for slot in slots]
        longest, longest_source = map(max, zip(*lengths, strict=True))
        keys = bucket(longest + new_tokens, _FEWEST_KEYS)
        self.reserve(keys)
        return Extent(keys, self.room_for(longest_source))

    @property
    def stores(self) -> tuple[Tensor, Tensor]:
        return self.target, self.source

    def room_for(self, length: int) -> int:
        return bucket(length, _FEWEST_KEYS)


class StaticPass:
    """Where a pass's tokens go, and what they see."""

    def __init__(
        self, extent: Extent, starts: Tensor, source_lengths: Tensor, ancestors: Tensor
    ) -> None:
        """`starts` and `source_lengths` are [rows]. `ancestors` is [rows, tokens, tokens]: whether
        the second is on the path to the first, as each token is on its own.
        """
        rows, count, _ = ancestors.shape
        self._extent, self._source_lengths = extent, source_lengths
        self._layout = Ragged([count] * rows, starts.device)
        self._cells = starts[self._layout.rows] + self._layout.columns
        # [rows, tokens]
        self.positions = starts[:, None] + ancestors.sum(dim=2) - 1

        keys = torch.arange(extent.keys, device=starts.device)
        offsets = keys - starts[:, None]
        within = offsets.clamp(0, count - 1)
        is_new = offsets == within
        on_path = ancestors.gather(2, within[:, None].expand(-1, count, -1)) & is_new[:, None]
        # [rows, tokens, keys] and [rows, keys]
        self.visible = (offsets < 0)[:, None] | on_path
        self.key_positions = self.positions.gather(1, within).where(is_new, keys)

    @classmethod
    def chain(
        cls, extent: Extent, starts: Tensor, source_lengths: Tensor, count: int
    ) -> "StaticPass":
        steps = torch.arange(count, device=starts.device)
        ancestors = (steps <= steps[:, None]).expand(len(starts), -1, -1)
        return cls(extent, starts, source_lengths, ancestors)

    def context(self, cache: KVCache, bias: Tensor) -> Context:
        rows, (keys, source) = self._layout.shape[0], self._extent
        return Context(
            self._layout,
            bias,
            past=cache.target[:, :rows, :, :, :keys],
            cells=self._cells,
            source=cache.source[:, :rows, :, :, :source],
            source_bias=bias_past(self._source_lengths, source, cache.source.dtype),
        )

    def decode(self, model: EncoderDecoder, cache: KVCache, tokens: Tensor) -> Tensor:
        """[rows, tokens] -> [rows, tokens, width]."""
        bias, positions = hide_unless(self.visible, model.dtype)[:, None], self.positions
        context = self.context(cache, bias.contiguous()).with_relative_bias(
            model.decoder.bias_by_offset(), positions, self.key_positions
        )
        if limit := model.config.decoder.max_positions:  # only padding goes past it
            positions = positions.clamp(max=limit - 1)
        return model.decoder(tokens.flatten(), positions.flatten(), context).view(*tokens.shape, -1)
