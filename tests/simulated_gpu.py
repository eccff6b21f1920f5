"""A GPU that computes on the CPU, and objects to what CUDA would object to.

Its tensors are ordinary ones whose storage is marked, and they say that their device is `cuda:0`.
So the code under test takes the branches that it takes on a real GPU, and records its graphs.
"""

import os
import traceback
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import specdec

GPU, HOST = torch.device("cuda", 0), torch.device("cpu")
PACKAGE = str(Path(specdec.__file__).parent)

_PROPERTIES = {"device": GPU, "is_cuda": True, "is_cpu": False}
# These take tensors of both devices.
_MAY_MIX = {"copy_", "__set__", "_has_compatible_shallow_copy_type", "expand_as", "view_as"}
_FROM_HOST_DATA = {"tensor", "as_tensor", "new_tensor"}
# Their outputs depend on values, though PyTorch does not tag them so.
_UNTAGGED_WAITS = {"item", "is_nonzero", "one_hot", "isin"}
_WAIT_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


def tensors_in(*values):
    found = []
    for value in values:
        if isinstance(value, list | tuple):
            found += tensors_in(*value)
        elif isinstance(value, Tensor) and not value.is_meta:
            found.append(value)
    return found


def is_on_gpu(tensor):
    return hasattr(tensor.untyped_storage(), "is_on_gpu")


def put_on_gpu(value):
    for tensor in tensors_in(value):
        tensor.untyped_storage().is_on_gpu = True
    return value


def names_gpu(place):
    if isinstance(place, Tensor):
        return is_on_gpu(place)
    return isinstance(place, int) or str(place).startswith("cuda")


class SimulatedGpu(TorchFunctionMode):
    """Faults are collected and not raised, as the code under test recovers from many errors."""

    def __init__(self):
        self.faults, self.replays, self.is_recording = set(), 0, False

    def note(self, fault):
        stack = traceback.extract_stack()
        frame = next((each for each in stack[::-1] if each.filename.startswith(PACKAGE)), None)
        self.faults.add(f"{fault} at {frame.filename}:{frame.lineno}" if frame else fault)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = getattr(function, "__name__", ""), kwargs or {}
        tensors = tensors_in(*args, *kwargs.values())
        on_gpu = any(map(is_on_gpu, tensors))
        if name == "__get__" and on_gpu and function.__self__.__name__ in _PROPERTIES:
            return _PROPERTIES[function.__self__.__name__]
        if name in ("to", "cpu", "cuda") and tensors:
            return self._moved(name, *args, **kwargs)
        if name == "pin_memory":
            return args[0].clone()
        if name == "_parse_to":  # `Module.to` reads its arguments with this
            return function(*args, **kwargs)
        if on_gpu:
            self._check(name, args, tensors)
        if (device := kwargs.get("device")) is not None:
            if names_gpu(device):
                kwargs = kwargs | {"device": HOST}
            if name == "as_tensor" and on_gpu != names_gpu(device):
                return self._moved("to", function(*args, **kwargs), device)
            on_gpu = names_gpu(device)
        if on_gpu and self.is_recording and name in _FROM_HOST_DATA:
            self.note("a transfer in a graph")
        result = function(*args, **kwargs)
        return put_on_gpu(result) if on_gpu and name not in _MAY_MIX else result

    def _moved(self, name, tensor, *args, **kwargs):
        place, rest = kwargs.pop("device", None) or (tensor if name == "to" else name), args
        if args and isinstance(args[0], Tensor):
            place, rest = args[0], (args[0].dtype, *args[1:])
        elif args and type(args[0]) in (int, str, torch.device):
            place, rest = args[0], args[1:]
        moves = names_gpu(place) != is_on_gpu(tensor)
        if moves and self.is_recording:
            self.note("a transfer in a graph")
        result = tensor.to(HOST, *rest, **kwargs)
        result = result.clone() if moves else result
        return put_on_gpu(result) if names_gpu(place) else result

    def _check(self, name, args, tensors):
        """At least one of these tensors is on the GPU."""
        # A host's tensor with no dimensions goes with a kernel's arguments, as a number does.
        on_host = [t for t in tensors if not is_on_gpu(t) and (t.dim() or name == "stack")]
        is_transfer = name == "copy_" and not all(map(is_on_gpu, tensors))
        if name in ("__getitem__", "__setitem__") and is_on_gpu(args[0]):
            index, written = args[1] if isinstance(args[1], tuple) else (args[1],), args[2:]
            gathers = any(isinstance(each, Tensor | list | range) for each in index)
            # The host's indices are sent over, and so is a number that is written at indices.
            is_transfer = (
                bool(on_host)
                or any(isinstance(each, list | range) for each in index)
                or (gathers and any(not isinstance(each, Tensor) for each in written))
            )
            # A slice can take the host's values, as `copy_` can. Indices cannot.
            on_host = [t for t in tensors_in(written) if gathers and t.dim() and not is_on_gpu(t)]
        if on_host and name not in _MAY_MIX:
            self.note(f"mixed devices in {name}")
        if name in ("numpy", "__array__"):
            self.note("a GPU's tensor in NumPy")
        if self.is_recording and is_transfer:
            self.note("a transfer in a graph")
        if self.is_recording and name == "tolist":
            self.note("a wait in a graph")

    def synchronize(self, device=None):
        if self.is_recording:
            self.note("a wait in a graph")


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it replays operators on the same memory, and none of the Python."""

    def __init__(self, gpu):
        super().__init__()
        self._gpu, self._calls = gpu, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if _waits(operator, args):
            self._gpu.note("a wait in a graph")
        with self:  # so that a composite operator's parts are checked
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        result = operator(*args, **kwargs)
        if not operator.is_view:
            self._calls.append((operator, args, kwargs, tensors_in(result)))
        return result

    def replay(self):
        self._gpu.replays += 1
        with torch._C.DisableTorchFunction():
            for operator, args, kwargs, outputs in self._calls:
                for output, new in zip(outputs, tensors_in(operator(*args, **kwargs)), strict=True):
                    if output.data_ptr() != new.data_ptr():
                        output.copy_(new)


def _waits(operator, args):
    name = operator.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):  # only a mask's size is unknown
        return any(index.dtype == torch.bool for index in tensors_in(args[1]))
    return name in _UNTAGGED_WAITS or not _WAIT_TAGS.isdisjoint(operator.tags)


@contextmanager
def simulated_gpu():
    """Within it, PyTorch has one GPU. Leaving it fails if CUDA would have refused anything."""
    gpu = SimulatedGpu()

    @contextmanager
    def recording(graph, *_):
        with patch.object(gpu, "is_recording", True), graph:
            yield

    def stream(device=None):
        return Mock(synchronize=gpu.synchronize)

    cuda = {
        "is_available": lambda: True,
        "device_count": lambda: 1,
        "get_device_name": lambda device: "a simulated GPU",
        "get_device_properties": lambda device: SimpleNamespace(total_memory=16 << 30),
        "device": nullcontext,
        "synchronize": gpu.synchronize,
        "stream": nullcontext,
        "Stream": stream,
        "current_stream": stream,
        "Event": lambda enable_timing: Mock(elapsed_time=lambda end: 0.0),
        "graph_pool_handle": object,
        "CUDAGraph": lambda: Graph(gpu),
        "graph": recording,
    }
    # Triton's interpreter is tested apart, as it takes only tensors that admit to be on the CPU.
    without_triton = patch.dict(os.environ, SPECDEC_TRITON="0")
    with patch.multiple(torch.cuda, **cuda), without_triton, gpu:
        yield gpu
    assert not gpu.faults, "\n".join(sorted(gpu.faults))
