"""The memory budget: caches, and the whole process, stay within it."""

import subprocess
import sys
from itertools import groupby

import pytest
from scripted import before_each_pass, drain, request_for

import specdec
from specdec.engine import memory
from specdec.model.native_cache import NativeCache


@pytest.fixture
def within(tiny, monkeypatch):
    """A generator whose budget is about this many bytes, given `batch_tokens=1000`."""

    def loaded(budget):
        generator = specdec.load(tiny("t5"), drafter="none", device="cpu")
        allowance = budget - 1000 * generator._engine.model.token_bytes
        monkeypatch.setattr(generator._engine.budget, "_allowance", allowance)
        return generator

    return loaded


def held_by(cache):
    """In bytes, with the dead parts of buffers that are still in use."""
    is_native = isinstance(cache, NativeCache)
    tensors = [*cache.sources.values(), *cache.targets.values()] if is_native else cache.stores
    return sum(
        {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors}.values()
    )


@pytest.mark.parametrize("options", [{}, {"beam": 4}])
def test_the_caches_stay_within_the_budget_as_outputs_grow(options, within, tiny, monkeypatch):
    options = {"min_new_tokens": 150, "max_new_tokens": 150, "batch_tokens": 1000, **options}
    texts, generator, held = list("abcdefghijkl"), within(1 << 20), []
    step = generator._engine._run_pass

    def watched(batch):
        requests, cache = step(batch), batch.step.cache
        held.append((len(requests), held_by(cache)))
        return requests

    monkeypatch.setattr(generator._engine, "_run_pass", watched)
    results = generator.generate(texts, batch_size=100, **options)
    assert max(count for count, _ in held) > 1
    assert max(size for _, size in held) <= 1 << 20
    expected = specdec.load(tiny("t5"), drafter="none").generate(texts, **options)
    assert [each.token_ids for each in results] == [each.token_ids for each in expected]


def test_short_sources_count_with_their_padding(within, monkeypatch):
    generator, held = within(1 << 20), []
    before_each_pass(monkeypatch, lambda c, _: held.append(held_by(c)))
    generator.generate(["a"] * 200, batch_size=200, batch_tokens=1000, max_new_tokens=2)
    assert 1 << 16 < max(held) <= 1 << 20


def test_a_request_over_the_budget_runs_alone_and_is_not_starved(within):
    generator = within(1 << 19)
    small = [request_for(generator, "a", batch_tokens=1000) for _ in range(6)]
    large = request_for(generator, "a", batch_tokens=1000, beam=100)
    steps = []
    for request in (small[0], large, *small[1:]):  # the small ones overlap in time
        generator._engine.add(request)
        steps.append(generator._engine.step())
    steps += drain(generator._engine)
    order = [request for request, _ in groupby(r for step in steps for r in step)]
    assert order[:3] == [small[0], large, small[1]]
    assert all(request.outputs for request in (large, *small))


PEAK = """
import re, sys, specdec

def resident(field):
    return 1024 * int(re.findall(field + r":\\s*(\\d+)", open("/proc/self/status").read())[0])

generator = specdec.load(sys.argv[1], drafter="none", device="cpu")
generator.generate(["a"], max_new_tokens=2)
open("/proc/self/clear_refs", "w").write("5")  # resets the peak
before = resident("VmRSS")
generator.generate(["a"] * int(sys.argv[2]), max_new_tokens=2, **eval(sys.argv[3]))
print(resident("VmHWM") - before, 16384 * generator._engine.model.token_bytes)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("lines", "options"), [(4000, {"batch_size": 100_000}), (16, {"beam": 200, "batch_size": 16})]
)
def test_resident_memory_stays_within_the_stated_budget(lines, options, tiny):
    """With this vocabulary, one copy of all the logits takes over 500 MB in both cases."""
    command = [sys.executable, "-c", PEAK, tiny("t5", vocab_size=40_000), str(lines), repr(options)]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    grown, cache = map(int, done.stdout.split())
    assert grown <= cache + memory._CPU_ALLOWANCE
