"""Find the build of the C code that suits this CPU, and call it."""

import ctypes
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch

Int, Pointer = ctypes.c_int64, ctypes.c_void_p

_BUILDS = {"AVX512": ("avx512_vnni", "avx512", "avx2"), "AVX2": ("avx2",)}
_SIGNATURES = {
    "runs_here": [],
    "panel_width": [],
    "tile_rows": [],
    "group_size": [],
    "linear": [Pointer, Pointer, Int, Pointer, Int],
    "run_stack": [Pointer, Pointer, Pointer, Int],
    "store_sources": [Pointer, Pointer, Int, Pointer, Int, Int, Int, Int],
    "update_coverage": [Pointer, Pointer, Int, Pointer],
    "expand_frontier": [Pointer, Int, Pointer, Int, Int, Pointer, Pointer, Int],
}


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    """Build a ctypes `_fields_` list from pairs of a type and space-separated names."""
    return [(name, kind) for kind, names in groups for name in names.split()]


def call(function: Any, *arguments: object) -> None:
    """Call an entry point with PyTorch's thread count, as the two share one OpenMP runtime."""
    if not function(*arguments, torch.get_num_threads()):
        raise MemoryError


@cache
def find_library() -> ctypes.CDLL | None:
    """The best build that this CPU runs, or None if there is none."""
    for name in _BUILDS.get(torch.backends.cpu.get_cpu_capability(), ()):
        found = find_spec(f"{__package__}._{name}")
        if found and found.origin and (build := open_build(found.origin)) and build.runs_here():
            return build
    return None


def open_build(path: str) -> ctypes.CDLL | None:
    try:
        build = ctypes.CDLL(path)
        for name, types in _SIGNATURES.items():
            function = getattr(build, name)
            function.argtypes, function.restype = types, Int
    except (OSError, AttributeError):
        return None
    return build
