"""Record functions of tensors as CUDA graphs, and replay them.

A pass is hundreds of kernels, each quicker than its launch. To be replayed, no shape may depend on
a value, so whatever is recorded is padded to a few sizes.
"""

import gc
import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakSet

import torch
from torch import Tensor

from specdec.errors import first_line, is_out_of_memory
from specdec.model.blocks import Ragged, bucket
from specdec.model.cache import KVCache, PaddedCache
from specdec.model.config import StackConfig

logger = logging.getLogger(__name__)

Tensors = Sequence[Tensor]
# Runs the recorded work on what its inputs hold now, and returns its outputs.
Replay = Callable[[], Tensors]

_MOST_GRAPHS = 256
_POOLED_STREAMS = 32
_one_capture_at_a_time = threading.Lock()


class CudaRecorder:
    """Records on a stream that no other recorder has."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        with _one_capture_at_a_time:
            self.stream = _unused_stream(device)
            _recorders.add(self)

    def record(self, function: Callable[..., Tensors], inputs: Tensors) -> Replay:
        with _one_capture_at_a_time, torch.cuda.device(self._device):
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                function(*inputs)  # libraries set up their workspaces for each stream
            torch.cuda.current_stream().wait_stream(self.stream)
            graph = torch.cuda.CUDAGraph()
            capture = torch.cuda.graph(graph, self._pool, self.stream, "thread_local")
            # A capture that fails does not put the caller's stream back.
            with torch.cuda.stream(self.stream), capture:
                outputs = function(*inputs)

        def replay() -> Tensors:
            with torch.cuda.device(self._device):
                graph.replay()
            # The graphs share their memory, so the next one may write over these.
            return [output.clone() for output in outputs]

        return replay

    def start_afresh(self) -> None:
        """Call it once all its graphs are gone: their memory pool cannot be used again."""
        self._pool = torch.cuda.graph_pool_handle()


_recorders: WeakSet[CudaRecorder] = WeakSet()


def _unused_stream(device: torch.device) -> torch.cuda.Stream:
    """PyTorch hands out the same few streams in turn."""
    for _ in range(2):
        taken = [recorder.stream for recorder in _recorders]
        for _ in range(_POOLED_STREAMS):
            if (stream := torch.cuda.Stream(device)) not in taken:
                return stream
        gc.collect()  # engines that are no longer used may still hold theirs
    raise RuntimeError(f"other models have all {_POOLED_STREAMS} streams of {device}")


def recorder_for(device: torch.device) -> CudaRecorder | None:
    return CudaRecorder(device) if device.type == "cuda" else None


@dataclass(frozen=True)
class _Graph:
    inputs: Tensors
    replay: Replay


class Graphs:
    """All the graphs of one engine. Unless it `records`, it pads nothing, and only calls.

    Destroying a graph frees its stream's cuBLAS workspace, which the stream's other graphs still
    point to (pytorch/pytorch#193402). So they are only ever dropped together.
    """

    def __init__(self, device: torch.device, records: bool = True) -> None:
        self.device, self.records, self._has_failed = device, records, False
        self._recorder: CudaRecorder | None = None
        # How many it has made. A timing during which this grows is not that of decoding.
        self.recordings = 0
        self._graphs: dict[Hashable, _Graph] = {}
        # The graphs' inputs, which they share where the shapes allow.
        self._buffers: dict[Hashable, Tensor] = {}

    def size(self, needed: int, least: int = 1) -> int:
        return bucket(needed, least) if self.records else needed

    def most(self, counts: Tensor, bound: int) -> int:
        """The largest count. A graph cannot read that, so it takes the bound."""
        return bound if self.records else int(counts.max())

    def layout(self, counts: Tensor, bound: int) -> Ragged:
        """The same for each of the [rows] counts."""
        return Ragged([bound] * len(counts) if self.records else counts.tolist(), self.device)

    def new_cache(self, stack: StackConfig, dtype: torch.dtype) -> KVCache:
        return (PaddedCache if self.records else KVCache)(stack, dtype, self.device)

    def run(
        self,
        function: Callable[..., Tensors],
        settings: tuple[Hashable, ...],
        inputs: Tensors,
        stores: Tensors = (),
    ) -> Tensors:
        """`function(*settings, *inputs)`, which must give the same result if it is run again.

        `stores` are the other tensors that it touches, if they can be moved or replaced. With its
        name, they say which function it is: a reference would keep an old cache alive.
        """
        if not self.records:
            return function(*settings, *inputs)
        addresses = tuple((store.data_ptr(), store.shape, store.stride()) for store in stores)
        shapes = tuple((each.shape, each.dtype) for each in inputs)
        key = function.__qualname__, addresses, settings, shapes
        if graph := self._graphs.get(key):
            for fixed, given in zip(graph.inputs, inputs, strict=True):
                fixed.copy_(given)
            return graph.replay()
        outputs = function(*settings, *inputs)
        if not self._has_failed:
            self._record(key, partial(function, *settings), inputs, outputs)
        return outputs

    def _record(
        self, key: Hashable, function: Callable[..., Tensors], inputs: Tensors, eager: Tensors
    ) -> None:
        if len(self._graphs) >= _MOST_GRAPHS:
            self.forget()
        try:
            self._recorder = self._recorder or recorder_for(self.device)
            if not self._recorder:
                return
            self.recordings += 1
            fixed = [
                self._buffers.setdefault((index, each.shape, each.dtype), each.clone()).copy_(each)
                for index, each in enumerate(inputs)
            ]
            graph = self._graphs[key] = _Graph(fixed, self._recorder.record(function, fixed))
            if not all(map(_agree, graph.replay(), eager)):
                raise RuntimeError("a replay gave another result")
        except BaseException as error:
            self.forget()  # the unfinished graph is about to be destroyed
            if not isinstance(error, RuntimeError) or is_out_of_memory(error):
                raise
            logger.warning("going on without CUDA graphs, which is slower: %s", first_line(error))
            self._has_failed = True
            function(*inputs)  # overwrites whatever the replay wrote to the stores

    def forget(self) -> None:
        self._graphs, self._buffers = {}, {}
        if self._recorder:
            self._recorder.start_afresh()


class DeviceClock:
    """The time between marks in a device's queue of work. It never waits for the device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[Any] = []
        self.mark()

    def mark(self) -> None:
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record(torch.cuda.current_stream(self._device))
            self._marks.append(event)
        else:
            self._marks.append(time.perf_counter())

    def seconds(self) -> float:
        """From its start to its last mark, which the device must have reached."""
        first, last = self._marks[0], self._marks[-1]
        return first.elapsed_time(last) / 1000 if self._device.type == "cuda" else last - first


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    return torch.allclose(replayed.double(), eager.double(), rtol=0, atol=0.02, equal_nan=True)
