"""Memory that one cache leaves to the next, as fresh pages can take a fifth of a batch's time.

While it waits it is marked as free, so the kernel takes it back if anything else needs it.
"""

import mmap
import sys
import weakref
from collections import deque
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

_WORTH_KEEPING = 4 << 20
# Enough for a source, a target and its enlargement.
_spares: deque[mmap.mmap] = deque(maxlen=3)


def recycled_bytes(size: int) -> Tensor:
    """They may hold anything."""
    if size < _WORTH_KEEPING or sys.platform != "linux":
        return torch.empty(size, dtype=torch.uint8)
    pages = _take_spare(size) or _fresh_pages(size)
    array = np.frombuffer(pages, np.uint8, size)
    weakref.finalize(array, _leave, pages).atexit = False
    return torch.from_numpy(array)


def _take_spare(size: int) -> mmap.mmap | None:
    for pages in sorted(_spares.copy(), key=len):
        if len(pages) >= size:
            with suppress(ValueError, IndexError):  # another thread came between
                _spares.remove(pages)
                return pages
    return None


def _fresh_pages(size: int) -> mmap.mmap:
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    except OSError as error:
        _spares.clear()
        raise MemoryError from error
    with suppress(OSError):  # huge pages take an eighth of the time to fill
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages


def _leave(pages: mmap.mmap) -> None:
    with suppress(OSError):
        pages.madvise(mmap.MADV_FREE)
        _spares.append(pages)
