"""Call the C code, which csrc/boundary.h declares, and find the build that suits this CPU.

Every buffer and struct that is made here keeps alive all that it points to.
"""

import logging
import os
import platform
import sys
from collections.abc import Callable, Container
from functools import cache
from operator import itemgetter
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
from torch import Tensor

try:
    from specdec.kernels._boundary import ffi
except ModuleNotFoundError:  # setup.py has not run in this checkout
    from specdec.kernels.header import parse_header

    ffi = parse_header()

# One build of the C code. Its attributes are the entry points.
Library: TypeAlias = Any
Pointer: TypeAlias = Any
# A struct's fields by name, to nest in another struct. A field that is left out is zero.
Fields: TypeAlias = dict[str, Any]

# The header's constants.
C = SimpleNamespace(
    **{
        name: value
        for enum in ("Constant", "Activation", "Storage", "Status", "Stopping")
        for name, value in ffi.typeof(enum).relements.items()
    }
)

logger = logging.getLogger(__name__)

# By PyTorch's name for what the CPU can do, or else by the machine's. The fastest come first.
_BUILDS = {
    "AVX512": ("amx", "avx512_vnni", "avx512", "avx2"),
    "AVX2": ("avx_vnni", "avx2"),
    "aarch64": ("neon",),
    "arm64": ("neon",),
}
_POINTER_TYPES = {torch.float32: "float *", torch.float64: "double *", torch.int64: "int64_t *"}
# 4-bit weights lie in a tensor of bytes.
_STORAGES = {
    torch.float32: C.FLOAT32,
    torch.float16: C.FLOAT16,
    torch.int8: C.INT8,
    torch.uint8: C.INT4,
}


class Buffer(tuple):
    """A pointer and a length: any of the header's buffers and lists. cffi checks the type."""

    data, length = property(itemgetter(0)), property(itemgetter(1))
    # What holds the memory that the buffer points to, or that its elements point to.
    owner: object = None


ABSENT = Buffer((ffi.NULL, 0))


def buffer(tensor: Tensor | None) -> Buffer:
    """Lend a tensor's memory to the C code."""
    if tensor is None:
        return ABSENT
    _check_tensor(tensor, _POINTER_TYPES)
    lent = Buffer((ffi.cast(_POINTER_TYPES[tensor.dtype], tensor.data_ptr()), tensor.numel()))
    lent.owner = tensor
    return lent


def stored(tensor: Tensor) -> Fields:
    """Lend a tensor's memory as a `Stored`, which says what its type is."""
    _check_tensor(tensor, _STORAGES)
    data = _keeping(ffi.cast("void *", tensor.data_ptr()), tensor)
    return {"data": data, "bytes": tensor.nbytes, "storage": _STORAGES[tensor.dtype]}


def integers(values: list[int] | tuple[int, ...]) -> Buffer:
    return Buffer((ffi.new("int64_t[]", values), len(values)))


def zeros(element: str, length: int) -> Buffer:
    """Room for results of this C type."""
    return Buffer((ffi.new(f"{element}[]", length), length))


def array_of(element: str, items: list[Any]) -> Buffer:
    """A copy of the items, which are of this C type: numbers, pointers or `Fields`."""
    copied = Buffer((ffi.new(f"{element}[]", items), len(items)))
    copied.owner = items
    return copied


class GrowingList:
    """Memory for a list that the C code adds to. It keeps its contents when it grows."""

    def __init__(self, element: str) -> None:
        self._element, self._items = element, zeros(element, 0).data

    def first(self, length: int) -> tuple[Pointer, int]:
        """As a buffer, which is valid until the next call."""
        if length > len(old := self._items):
            self._items = zeros(self._element, 2 * length).data
            ffi.memmove(self._items, old, ffi.sizeof(old))
        return self._items, length


def struct(name: str, /, **fields: object) -> Pointer:
    return _keeping(ffi.new(f"{name} *", fields), fields)


def call(entry_point: Callable[..., Any], *arguments: object) -> None:
    """Call with PyTorch's thread count, as the two share one OpenMP runtime. It frees the GIL."""
    outcome = entry_point(*arguments, torch.get_num_threads())
    if outcome.status == C.DONE:
        return
    if outcome.status == C.OUT_OF_MEMORY:
        raise MemoryError
    condition = ffi.string(outcome.failed_check).decode()
    raise ValueError(f"the C code refused a call, as it requires {condition}")


def _check_tensor(tensor: Tensor, dtypes: Container[torch.dtype]) -> None:
    if not (tensor.dtype in dtypes and tensor.is_cpu and tensor.is_contiguous()):
        layout = f"on {tensor.device} with strides {tensor.stride()}"
        raise ValueError(f"the C code cannot read a {tensor.dtype} tensor {layout}")


def _keeping(pointer: Pointer, owner: object) -> Pointer:
    """The same pointer, which keeps `owner` alive."""
    return ffi.gc(pointer, lambda _: owner)


@cache
def find_library() -> Library | None:
    """The best build that this CPU runs. If there is none, it says why, once."""
    names = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), _BUILDS.get(platform.machine()))
    cause = "this CPU has neither AVX2 nor Arm's dot-product instructions"
    if sys.platform == "win32":
        names, cause = (), "there are none for Windows, except under WSL"
    for path in map(build_path, names or ()):
        try:
            if (build := open_build(path)).runs_here():
                return build
        except Exception as error:  # cffi's error for a missing symbol has no narrower base
            missing = "they were not compiled: install a C compiler, and then specdec again"
            cause = f"they do not load ({error})" if path.exists() else missing
    logger.warning("decoding takes a slower path without the C kernels, as %s", cause)
    return None


def build_path(name: str) -> Path:
    return Path(__file__).with_name(f"_{name}.abi3.so")


def open_build(path: Path) -> Library:
    # It is never unloaded, as a daemon thread may be in a call when Python exits.
    build = ffi.dlopen(str(path), os.RTLD_LOCAL | os.RTLD_NODELETE)
    for name in dir(build):  # a build from an older header fails here, and not in a call
        getattr(build, name)
    return build
