"""Decoder passes in fixed shapes, and their replay as CUDA graphs.

A pass is hundreds of kernels, each quicker than its launch. To be replayed, no shape may depend on
a value: every slot up to a power of two has a row, and every row has the same number of tokens.
"""

import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from specdec.errors import first_line, is_out_of_memory
from specdec.model.blocks import Ragged, bias_past, hide_unless
from specdec.model.cache import KVCache
from specdec.model.layers import Context
from specdec.model.transformer import EncoderDecoder

logger = logging.getLogger(__name__)

Tensors = Sequence[Tensor]
# Runs the recorded work on what its inputs hold now, and returns its outputs.
Replay = Callable[[], Tensors]

_MOST_GRAPHS = 256
_one_capture_at_a_time = threading.Lock()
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


class CudaRecorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream, self._pool = torch.cuda.Stream(device), torch.cuda.graph_pool_handle()

    def record(self, function: Callable[..., Tensors], inputs: Tensors) -> Replay:
        with _one_capture_at_a_time, torch.cuda.device(self._device):
            self._stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self._stream):
                function(*inputs)  # libraries set up their workspaces for each stream
            torch.cuda.current_stream().wait_stream(self._stream)
            graph = torch.cuda.CUDAGraph()
            capture = torch.cuda.graph(graph, self._pool, self._stream, "thread_local")
            # A capture that fails does not put the caller's stream back.
            with torch.cuda.stream(self._stream), capture:
                outputs = function(*inputs)

        def replay() -> Tensors:
            with torch.cuda.device(self._device):
                graph.replay()
            # The graphs share their memory, so the next one may write over these.
            return [output.clone() for output in outputs]

        return replay


def recorder_for(device: torch.device) -> CudaRecorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


@dataclass(frozen=True)
class _Graph:
    inputs: Tensors
    replay: Replay


class Graphs:
    """The recorded graphs of one function. Without a GPU, the function is simply called."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._has_failed = False
        self._forget([])

    def run(
        self,
        function: Callable[..., Tensors],
        settings: tuple[Hashable, ...],
        inputs: Tensors,
        stores: Tensors = (),
    ) -> Tensors:
        """`function(*settings, *inputs)`, which must give the same result if it is run again.

        `stores` are the other tensors that it touches, if they can be moved or replaced.
        """
        addresses = [(store.data_ptr(), store.shape, store.stride()) for store in stores]
        if addresses != self._addresses or len(self._graphs) >= _MOST_GRAPHS:
            self._forget(addresses)
        key = settings, tuple((each.shape, each.dtype) for each in inputs)
        if graph := self._graphs.get(key):
            for fixed, given in zip(graph.inputs, inputs, strict=True):
                fixed.copy_(given)
            return graph.replay()
        outputs = function(*settings, *inputs)
        if self._recorder:
            self._record(key, partial(function, *settings), inputs, outputs)
        return outputs

    def _record(
        self, key: Hashable, function: Callable[..., Tensors], inputs: Tensors, eager: Tensors
    ) -> None:
        assert self._recorder
        fixed = [
            self._buffers.setdefault((index, each.shape, each.dtype), each.clone()).copy_(each)
            for index, each in enumerate(inputs)
        ]
        try:
            replay = self._recorder.record(function, fixed)
            if all(map(_agree, replay(), eager)):
                self._graphs[key] = _Graph(fixed, replay)
                return
            problem = "a replay gave another result"
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            problem = first_line(error)
        logger.warning("going on without CUDA graphs, which is slower: %s", problem)
        self._has_failed = True
        self._forget(self._addresses)
        function(*inputs)  # overwrites whatever the replay wrote to the stores

    def _forget(self, addresses: list[Any]) -> None:
        self._addresses = addresses
        self._graphs: dict[Hashable, _Graph] = {}
        # The graphs' inputs, which they share where the shapes allow.
        self._buffers: dict[Hashable, Tensor] = {}
        self._recorder = None if self._has_failed else recorder_for(self._device)


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    return torch.allclose(replayed.double(), eager.double(), rtol=0, atol=0.02, equal_nan=True)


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
        if model.decoder.relative_bias is not None:
            bias = bias + model.decoder.relative_bias(positions, self.key_positions)
        if limit := model.config.decoder.max_positions:  # only padding goes past it
            positions = positions.clamp(max=limit - 1)
        context = self.context(cache, bias.contiguous())
        return model.decoder(tokens.flatten(), positions.flatten(), context).view(*tokens.shape, -1)
