"""Record functions of tensors as CUDA graphs, and replay them.

A pass is a hundred kernels or more, each quicker than its launch. To be replayed, no shape may
depend on a value, so whatever is recorded is padded to a few sizes, and no tensor may move.
"""

import logging
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.profiler import record_function

from specdec.errors import first_line, is_out_of_memory
from specdec.kernels.fusion import Fusion, tensors_in
from specdec.model.blocks import Ragged, bucket
from specdec.model.cache import PaddedCache, TensorCache
from specdec.model.config import StackConfig
from specdec.model.cuda import CudaRecorder, recorder_for
from specdec.model.inbox import Inbox

logger = logging.getLogger(__name__)

Value = TypeVar("Value")

# The name under which a profiler sees a function that is run in place of its graph.
GRAPH = "graph: "
_MOST_GRAPHS = 256
# An engine's first runs are checked and not recorded, so that the checks meet a cache that is not
# empty, and drafts that are accepted.
_TRIAL_RUNS = 12


class Graphs:
    """All the graphs of one engine. Unless it `records`, it pads nothing, and only calls.

    Destroying a graph frees its stream's cuBLAS workspace, which the stream's other graphs still
    point to (pytorch/pytorch#193402). So they are only ever dropped together.
    """

    def __init__(
        self, device: torch.device, records: bool = True, fusion: Fusion | None = None
    ) -> None:
        self.device, self.records, self._fusion = device, records, fusion
        self._recorder: CudaRecorder | None = None
        self._has_failed = False
        # How many runs have checked kernels or recorded a graph. A timing during which this grows
        # is not that of decoding.
        self.recordings = 0
        # A replay for each function that has run, or None where nothing can be recorded.
        self._graphs: dict[Hashable, Callable[[], Any] | None] = {}
        self._inbox = Inbox(device)
        self._buffers: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def size(self, needed: int, least: int = 1) -> int:
        return bucket(needed, least) if self.records else needed

    def most(self, counts: Tensor, bound: int) -> int:
        """The largest count. A graph cannot read that, so it takes the bound."""
        return bound if self.records else int(counts.max())

    def layout(self, counts: Tensor, bound: int) -> Ragged:
        """Rows of [rows] `counts` tokens. In a graph, every row has `bound`."""
        return Ragged([bound] * len(counts) if self.records else counts.tolist(), self.device)

    def new_cache(self, stack: StackConfig, dtype: torch.dtype) -> TensorCache:
        return (PaddedCache if self.records else TensorCache)(stack, dtype, self.device)

    def send(self, message: Value) -> Value:
        """Nested tuples with the host's tensors -> the same on the device, in one transfer.

        The result is valid until the next message.
        """
        if self.device.type == "cpu" and not self.records:
            return message
        return self._inbox.send(message)

    def joined(self, parts: Sequence[Tensor], sizes: Sequence[int]) -> Tensor:
        """Tensors that are on the device, end to end, where a graph can read them.

        Zeros fill each part up to its size, and any further sizes. The result is valid until the
        next call.
        """
        first, pieces, shape = parts[0], [], (sum(sizes), *parts[0].shape[1:])
        key = shape, first.dtype
        whole, zeros = self._buffers.get(key) or (first.new_empty(shape), first.new_zeros(shape))
        if self.records:
            self._buffers[key] = whole, zeros
        for part, size in zip(parts, sizes, strict=False):
            pieces += [part, zeros[: size - len(part)]]
        return torch.cat([*pieces, zeros[: sum(sizes[len(parts) :])]], out=whole)

    def copy_out(self, output: Tensor) -> Tensor:
        """A copy that the next `run` cannot overwrite."""
        return output.clone() if self.records else output

    def run(self, name: str, function: Callable[..., Value], *arguments: Any) -> Value:
        """`function(*arguments)`, which must give the same result if it is run again.

        Every tensor that it touches and that can move must be an argument, or in a tuple or among
        the `stores` of one. Graphs share their memory, so the outputs are valid until the next run.
        """
        if not self.records:
            return function(*arguments)
        key = name, self._inbox.identity((function, *arguments))
        if replay := self._graphs.get(key):
            return replay()
        is_new, fusion = key not in self._graphs, self._fusion
        failures = fusion and len(fusion.failed)
        with record_function(GRAPH + name), self._fusing(checks=is_new):
            outputs = function(*arguments)
        if is_new:
            self.recordings += 1
            # Other graphs may hold a kernel that has just failed, and this run mixed both forms.
            has_failed = failures != (fusion and len(fusion.failed))
            if has_failed or len(self._graphs) >= _MOST_GRAPHS:
                self.forget()
            if not fusion or (self.recordings > _TRIAL_RUNS and not has_failed):
                self._graphs[key] = self._record(partial(function, *arguments), outputs)
        return outputs

    @contextmanager
    def _fusing(self, checks: bool) -> Iterator[None]:
        # Triton launches on the current GPU, wherever its tensors are.
        on_device = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with on_device, self._fusion.active(checks) if self._fusion else nullcontext():
            yield

    def _record(self, function: Callable[[], Any], eager: Any) -> Callable[[], Any] | None:
        if self._has_failed:
            return None
        try:
            self._recorder = self._recorder or recorder_for(self.device)
            if not self._recorder:
                return None
            with self._fusing(checks=False):
                replay = self._recorder.record(function)
            if not all(map(_agree, tensors_in(replay()), tensors_in(eager))):
                raise RuntimeError("a replay gave another result")
            return replay
        except BaseException as error:
            replay = None
            self.forget()  # the unfinished graph is about to be destroyed
            if not isinstance(error, RuntimeError) or is_out_of_memory(error):
                raise
            logger.warning("going on without CUDA graphs, which is slower: %s", first_line(error))
            self._has_failed = True
            with self._fusing(checks=False):
                function()  # overwrites whatever the replay wrote to the stores
            return None

    def forget(self) -> None:
        self._graphs, self._buffers = {}, {}
        if self._recorder:
            self._recorder.start_afresh()


def _agree(replayed: Tensor, eager: Tensor) -> bool:
    return torch.allclose(replayed.double(), eager.double(), rtol=0, atol=0.02, equal_nan=True)
