"""Huge pages on a CPU: weights share them, and one cache hands them on to the next."""

import mmap
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_WORTH_KEEPING = 4 << 20
# Linux's value. A Python that was built for an old Linux, as conda's is, lacks `mmap.MADV_FREE`.
_MADV_FREE = 8
# Buffers of finished caches: enough for a source, a target and its enlargement.
_spares: deque[mmap.mmap] = deque(maxlen=3)
# Smaller weights stay in the CPU's cache. Larger ones are taken from mappings of this size.
_WORTH_MOVING, _WEIGHTS_MAPPING = 128 << 10, 64 << 20


class _Weights(threading.local):
    """The mapping that is being filled. Only its tensors keep it alive."""

    mapping: Callable[[], mmap.mmap | None] = staticmethod(lambda: None)
    used = 0


_weights = _Weights()


def empty_in_huge_pages(length: int, dtype: torch.dtype) -> Tensor:
    """Room for weights. Streaming through small pages misses the TLB at every 4 KB."""
    if (size := length * dtype.itemsize) < _WORTH_MOVING or sys.platform != "linux":
        return torch.empty(length, dtype=dtype, device="cpu")
    pages = _weights.mapping()
    if pages is None or _weights.used + size > len(pages):
        pages = _huge_pages(max(size, _WEIGHTS_MAPPING))
        _weights.mapping, _weights.used = weakref.ref(pages), 0
    own = torch.from_numpy(np.frombuffer(pages, np.uint8, size, _weights.used))
    _weights.used += size + -size % mmap.PAGESIZE
    return own.view(dtype)


def recycled_bytes(size: int) -> Tensor:
    """Uninitialised bytes, if possible from an earlier cache: fresh pages are slow to fault in.

    While a buffer waits it is marked as free, so the kernel can take it back if it needs to.
    """
    if size < _WORTH_KEEPING or sys.platform != "linux":
        return torch.empty(size, dtype=torch.uint8)
    pages = _take_spare(size) or _fresh_pages(size)
    array = np.frombuffer(pages, np.uint8, size)
    weakref.finalize(array, _leave, pages).atexit = False
    return torch.from_numpy(array)


def _take_spare(size: int) -> mmap.mmap | None:
    for pages in sorted(_spares.copy(), key=len):
        if len(pages) >= size:
            with suppress(ValueError, IndexError):  # another thread took it first
                _spares.remove(pages)
                return pages
    return None


def _fresh_pages(size: int) -> mmap.mmap:
    _spares.clear()  # they are too small, and would stay resident beside the new pages
    return _huge_pages(size)


def _huge_pages(size: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        raise MemoryError from error
    with suppress(OSError):  # huge pages take an eighth of the time to fill
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _leave(pages: mmap.mmap) -> None:
    with suppress(OSError):
        pages.madvise(_MADV_FREE)
        _spares.append(pages)
