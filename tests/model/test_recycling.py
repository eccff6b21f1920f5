"""The memory that caches hand on."""

import sys

import pytest
import torch
from gpu_tools import VERIFIER
from tiny import SENTENCES

import specdec
from specdec.kernels import pages
from specdec.model import native_cache

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux recycles")
SIZE = 8 << 20


@pytest.fixture(autouse=True)
def no_spares(monkeypatch):
    monkeypatch.delattr("mmap.MADV_FREE", raising=False)  # as in conda's Python
    pages._spares.clear()


def test_memory_comes_back_only_once_no_view_holds_it():
    view = pages.recycled_bytes(SIZE).fill_(7)[:100]
    other = pages.recycled_bytes(SIZE)
    address = view.data_ptr()
    assert other.data_ptr() != address
    assert view.eq(7).all()
    del view
    assert len(pages._spares) == 1
    again = pages.recycled_bytes(SIZE - 1000)
    assert (again.data_ptr(), len(again)) == (address, SIZE - 1000)


def test_only_a_few_spares_are_kept():
    buffers = [pages.recycled_bytes(SIZE) for _ in range(10)]
    buffers.clear()
    assert len(pages._spares) == 3


def test_spares_that_are_too_small_are_given_up():
    pages.recycled_bytes(SIZE)
    assert pages._spares
    larger = pages.recycled_bytes(2 * SIZE)
    assert (len(larger), len(pages._spares)) == (2 * SIZE, 0)


def test_too_much_is_a_memory_error():
    with pytest.raises(MemoryError):
        pages.recycled_bytes(1 << 60)


@pytest.mark.parametrize(
    "options", [{}, {"beam": 3}, {"sample": True, "num_samples": 2, "seed": 1}]
)
def test_what_recycled_memory_held_changes_nothing(options, tiny, monkeypatch):
    generator = specdec.load(tiny("bart"), drafter=tiny("bart"), device="cpu")
    results = []
    for byte in (0, 255):  # zeros, and NaNs
        monkeypatch.setattr(
            native_cache,
            "recycled_bytes",
            lambda n, byte=byte: torch.full([n], byte, dtype=torch.uint8),
        )
        limits = {"min_new_tokens": 60, "max_new_tokens": 70, "block_size": 3}
        results.append(generator.generate(SENTENCES, batch_size=3, **limits, **options))
    assert results[0] == results[1]


def new_cache():
    model = specdec.load(VERIFIER, drafter="none", device="cpu")._engine.model
    return (model, model.new_cache()) if model.native else pytest.skip("needs the C code")


def test_each_slot_takes_the_room_of_its_own_tokens():
    model, cache = new_cache()
    model.start(cache, [0, 1], [[5] * 200, [6] * 3])
    cache.expect({0: 250, 1: 20})
    assert cache.sources[0].nbytes > 5 * cache.sources[1].nbytes
    assert [target.shape[3] for target in cache.targets.values()] == [256, 32]
    cache.targets[1].fill_(7)
    other = cache.targets[0]
    cache.reserve({0: 256, 1: 70})
    assert cache.targets[0] is other
    assert cache.targets[1][:, :, :, :32].eq(7).all()


def test_equal_sources_share_memory_until_a_slot_takes_another():
    model, cache = new_cache()
    model.start(cache, [0, 1], [[5, 6, 7]] * 2)
    shared = cache.sources[0]
    assert cache.sources[1] is shared
    before = shared.clone()
    model.start(cache, [0], [[8, 9]])
    assert cache.sources[0] is not shared
    assert shared.view(torch.uint8).equal(before.view(torch.uint8))
    model.start(cache, [1], [[9, 8]])
    assert cache.sources[1] is shared


def test_weights_share_huge_pages_which_go_with_the_last_of_them():
    originals = [torch.randn(99_900), torch.randn(70_000).half()]
    pages._weights.used = sys.maxsize  # so that no other model shares the mapping
    moved = [pages.empty_in_huge_pages(len(each), each.dtype).copy_(each) for each in originals]
    assert all(map(torch.equal, moved, originals))
    assert 0 <= moved[1].data_ptr() - moved[0].data_ptr() - moved[0].nbytes < 1 << 16
    mapping = pages._weights.mapping
    del moved[0]
    assert mapping() is not None
    moved.clear()
    assert mapping() is None
