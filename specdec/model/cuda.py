"""CUDA's own facilities: capturing a graph on a stream, and timing without a wait."""

import gc
import threading
import time
from collections.abc import Callable
from typing import Any
from weakref import WeakSet

import torch

_POOLED_STREAMS = 32
_one_capture_at_a_time = threading.Lock()


class CudaRecorder:
    """Records on a stream that no other recorder has."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._pool = device, torch.cuda.graph_pool_handle()
        with _one_capture_at_a_time:
            self.stream = _unused_stream(device)
            _recorders.add(self)

    def record(self, function: Callable[[], Any]) -> Callable[[], Any]:
        """The result replays the function's kernels, and returns the same tensors each time."""
        with _one_capture_at_a_time, torch.cuda.device(self._device):
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                function()  # libraries set up their workspaces for each stream
            torch.cuda.current_stream().wait_stream(self.stream)
            graph = torch.cuda.CUDAGraph()
            capture = torch.cuda.graph(graph, self._pool, self.stream, "thread_local")
            # A capture that fails does not put the caller's stream back.
            with torch.cuda.stream(self.stream), capture:
                outputs = function()

        def replay() -> Any:
            with torch.cuda.device(self._device):
                graph.replay()
            return outputs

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
