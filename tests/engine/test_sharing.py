"""Models that are served together share the cores and one memory budget."""

import math
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
import torch
from scripted import drain, request_for
from serving import wait_for

import specdec

BUDGET = 1 << 20
LONG = {"min_new_tokens": 60, "max_new_tokens": 60, "batch_tokens": 1000, "batch_size": 200}


@pytest.fixture
def pair(tiny):
    first = specdec.load(tiny("t5"), drafter="none", device="cpu")
    both = first, first.with_drafter("none")
    for generator in both:
        engine = generator._engine
        engine.budget._allowance = BUDGET - 1000 * engine.model.token_bytes
    return both


def test_a_model_borrows_the_budget_and_gives_half_back(pair, monkeypatch):
    engines = first, second = [generator._engine for generator in pair]
    for engine in engines:  # the test steps them
        monkeypatch.setattr(engine, "serve", lambda stop: None)
    requests = [[request_for(each, "a", **LONG) for _ in range(150)] for each in pair]
    with pair[0].serving(pair[1]):
        for request in requests[0]:
            first.add(request)
        alone = len(first.step())
        assert 0.8 * BUDGET < first.budget.held <= BUDGET
        for request in requests[1]:
            second.add(request)
        sizes, held = [], []
        while not all(request.is_finished for request in requests[0]):
            sizes.append([len(engine.step()) for engine in engines])
            held.append(first.budget.held + second.budget.held)
        drain(second)
        drain(first)
        assert first.budget.held == second.budget.held == 0
    # A model that runs nothing may always start one request.
    assert sizes[0][1] >= 1
    assert max(held) <= BUDGET * (1 + 2 / alone)
    assert any(min(both) > 0.3 * alone for both in sizes)
    assert len({tuple(request.outputs[0].tokens) for own in requests for request in own}) == 1


def test_among_many_callers_a_result_waits_only_a_few_steps(pair):
    engine = pair[0]._engine
    short = request_for(pair[0], "a", min_new_tokens=2, max_new_tokens=2)
    long = request_for(pair[0], "a", min_new_tokens=400, max_new_tokens=400, batch_size=1)
    alarm = SimpleQueue()
    engine._sleepers = {SimpleQueue(): lambda: False for _ in range(40)}
    engine._sleepers[alarm], engine._driver = lambda: short.is_finished, 0
    engine.add(short)
    engine.add(long)
    while not short.is_finished:
        engine.step()
    assert alarm.empty()
    for _ in range(4):
        engine.step()
    assert not alarm.empty()
    assert not long.is_finished


def test_a_long_pass_of_one_model_holds_up_no_other_and_they_split_the_threads(pair, monkeypatch):
    torch.set_num_threads(2)
    (slow, quick), gate, threads = pair, threading.Event(), []
    run_slow, run_quick = slow._engine._run_pass, quick._engine._run_pass
    monkeypatch.setattr(slow._engine, "_run_pass", lambda b: gate.wait(60) and run_slow(b))
    monkeypatch.setattr(
        quick._engine,
        "_run_pass",
        lambda b: threads.append(torch.get_num_threads()) or run_quick(b),
    )
    quick._engine.max_threads = None
    with slow.serving(quick), ThreadPoolExecutor() as pool:
        held = pool.submit(slow.generate, ["a"], max_new_tokens=3)
        wait_for(lambda: slow.seconds_since_a_step > 0.3)
        [result] = quick.generate(["a"], max_new_tokens=3)
        assert set(threads) == {1}
        gate.set()
        assert held.result()[0].token_ids == result.token_ids
        wait_for(lambda: not slow._engine.has_work)
        quick.generate(["a"], max_new_tokens=3)
        assert threads[-1] == 2
    assert slow.seconds_since_a_step == math.inf
