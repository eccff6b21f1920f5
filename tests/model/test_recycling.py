"""The memory that caches hand on."""

import sys

import pytest
import torch
from tiny import SENTENCES

import specdec
from specdec.model import cache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux recycles")
SIZE = 8 << 20


@pytest.fixture(autouse=True)
def no_spares():
    cache._spares.clear()


def test_memory_comes_back_only_once_no_view_holds_it():
    view = cache.recycled_bytes(SIZE).fill_(7)[:100]
    other = cache.recycled_bytes(SIZE)
    address = view.data_ptr()
    assert other.data_ptr() != address
    assert view.eq(7).all()
    del view
    assert len(cache._spares) == 1
    again = cache.recycled_bytes(SIZE - 1000)
    assert (again.data_ptr(), len(again)) == (address, SIZE - 1000)


def test_only_a_few_spares_are_kept():
    buffers = [cache.recycled_bytes(SIZE) for _ in range(10)]
    buffers.clear()
    assert len(cache._spares) == 3


def test_spares_that_are_too_small_are_given_up():
    cache.recycled_bytes(SIZE)
    assert cache._spares
    larger = cache.recycled_bytes(2 * SIZE)
    assert (len(larger), len(cache._spares)) == (2 * SIZE, 0)


def test_too_much_is_a_memory_error():
    with pytest.raises(MemoryError):
        cache.recycled_bytes(1 << 60)


@pytest.mark.parametrize(
    "options", [{}, {"beam": 3}, {"sample": True, "num_samples": 2, "seed": 1}]
)
def test_what_recycled_memory_held_changes_nothing(options, tiny, monkeypatch):
    generator = specdec.load(tiny("bart"), drafter=tiny("bart"), device="cpu")
    results = []
    for byte in (0, 255):  # zeros, and NaNs
        monkeypatch.setattr(
            cache, "recycled_bytes", lambda n, byte=byte: torch.full([n], byte, dtype=torch.uint8)
        )
        limits = {"min_new_tokens": 60, "max_new_tokens": 70, "block_size": 3}
        results.append(generator.generate(SENTENCES, batch_size=3, **limits, **options))
    assert results[0] == results[1]
