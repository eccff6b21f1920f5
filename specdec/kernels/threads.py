"""Keep to the CPUs that this process may use, without changing PyTorch's global thread count."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch

from specdec.hardware import usable_cpus


def thread_limit() -> int | None:
    """The number of usable CPUs, or None if OMP_NUM_THREADS sets the thread count.

    PyTorch's own default ignores a container's CPU quota.
    """
    return None if os.environ.get("OMP_NUM_THREADS") else usable_cpus()


def threads_under(limit: int | None) -> int:
    return min(torch.get_num_threads(), limit or torch.get_num_threads())


def at_most_threads(limit: int | None) -> AbstractContextManager[None]:
    """Limit the OpenMP threads that the calling thread starts. Other threads are unaffected."""
    if limit is None or torch.get_num_threads() <= limit or not (setter := _openmp_setter()):
        return nullcontext()
    return _temporarily_set(setter, limit)


@contextmanager
def _temporarily_set(setter: Callable[[int], object], count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    setter(count)
    try:
        yield
    finally:
        setter(before)


@cache
def _openmp_setter() -> Callable[[int], object] | None:
    """`omp_set_num_threads` from the OpenMP runtime that PyTorch has loaded, if there is one."""
    return getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None)
