"""Replay a function as CUDA graphs. A pass is hundreds of kernels, each quicker than its launch."""

import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specdec.errors import first_line, is_out_of_memory

logger = logging.getLogger(__name__)

Tensors = Sequence[Tensor]
# Runs the recorded work on what its inputs hold now, and returns its outputs.
Replay = Callable[[], Tensors]

_MOST_GRAPHS = 256
_one_capture_at_a_time = threading.Lock()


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
    """One function's, for one thread at a time. Without them, the function is simply called."""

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
        places = [(store.data_ptr(), store.shape, store.stride()) for store in stores]
        if places != self._places or len(self._graphs) >= _MOST_GRAPHS:
            self._forget(places)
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
            self._buffers.setdefault((place, each.shape, each.dtype), each.clone()).copy_(each)
            for place, each in enumerate(inputs)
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
        self._forget(self._places)
        function(*inputs)  # puts right whatever the replay wrote to the stores

    def _forget(self, places: list[Any]) -> None:
        self._places = places
        self._graphs: dict[Hashable, _Graph] = {}
        # The graphs' inputs, which they share where the shapes allow.
        self._buffers: dict[Hashable, Tensor] = {}
        self._recorder = None if self._has_failed else recorder_for(self._device)


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    return torch.allclose(replayed.double(), eager.double(), rtol=0, atol=0.02, equal_nan=True)
