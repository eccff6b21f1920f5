"""OpenMP's threads: keep them to the CPUs that this process may use, and let them survive fork."""

import ctypes
import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache

import torch

from specdec.hardware import usable_cpus

_SET_COUNT, _SOFT_PAUSE = "omp_set_num_threads", 1


def thread_limit() -> int | None:
    """The number of usable CPUs, or None if OMP_NUM_THREADS sets the thread count.

    PyTorch's own default ignores a container's CPU quota.
    """
    return None if os.environ.get("OMP_NUM_THREADS") else usable_cpus()


def threads_under(limit: int | None) -> int:
    return min(torch.get_num_threads(), limit or torch.get_num_threads())


def at_most_threads(limit: int | None) -> AbstractContextManager[None]:
    """Limit the OpenMP threads that the calling thread starts. Other threads are unaffected."""
    if limit is None or torch.get_num_threads() <= limit or not (setter := _openmp(_SET_COUNT)):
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
def _openmp(name: str) -> Callable[[int], object] | None:
    """A function of the OpenMP runtime that PyTorch has loaded, if it has that one."""
    return getattr(ctypes.CDLL(torch._C.__file__), name, None)


def _end_idle_threads() -> None:
    """A forked child would wait forever for OpenMP's threads. Both processes start new ones."""
    if pause := _openmp("omp_pause_resource_all"):
        pause(_SOFT_PAUSE)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_end_idle_threads)
