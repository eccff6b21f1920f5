"""The engine and its scheduler: shared passes, fair turns, failures and the memory budget."""

import gc
import math
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted import SHORT, Scripted, before_each_pass, drain, request_for
from tiny import SENTENCES

import specdec

# These four can share a pass. The others need a batch each.
SHARING = [
    {},
    {"sample": True, "seed": 1, "top_k": 3},
    {"sample": True, "seed": 2, "temperature": 2.0, "block_size": 2},
    {"beta": 50, "tau": 4, "no_repeat_ngram_size": 2},
]
APART = [{"beam": 2}, {"beam": 3, "block_size": 2}, {"batch_size": 1}]


def solo(generator, text=SENTENCES[0], **options):
    return generator.generate([text], **SHORT | options)[0].token_ids


def watch_passes(monkeypatch, before=lambda blocks: None):
    """A list that gets the number of requests in each pass of the verifier."""
    sizes = []
    before_each_pass(monkeypatch, lambda _, blocks: sizes.append(len(blocks)) or before(blocks))
    return sizes


@pytest.fixture(scope="module")
def drafted(tiny):
    return specdec.load(tiny("bart"), drafter=tiny("bart", seed=1), device="cpu")


def test_requests_with_different_options_share_a_pass(drafted):
    requests = [request_for(drafted, **options) for options in SHARING]
    for request in requests:
        drafted._engine.add(request)
    assert drain(drafted._engine)[0] == requests
    assert [r.outputs[0].tokens for r in requests] == [solo(drafted, **each) for each in SHARING]


def test_batches_that_cannot_share_take_turns(scripted):
    generator = scripted(lambda *_: [])
    requests = [request_for(generator, **options) for options in [{}, *APART]]
    for request in requests:
        generator._engine.add(request)
    assert drain(generator._engine)[:8] == [[request] for request in requests] * 2


@settings(max_examples=25)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(SENTENCES[:4]),
            st.sampled_from(SHARING + APART),
            st.integers(0, 3),
            st.booleans(),
        ),
        max_size=12,
    )
)
def test_no_output_depends_on_what_joins_or_leaves(drafted, arrivals):
    engine, kept = drafted._engine, []
    for text, options, steps, aborts in arrivals:
        engine.add(request := request_for(drafted, text, **options))
        for _ in range(steps):
            engine.step()
        if aborts:
            engine.abort(request)
        else:
            kept.append((request, text, options))
    drain(engine)
    for request, text, options in kept:
        assert request.outputs[0].tokens == solo(drafted, text, **options)
    assert not engine._scheduler._tickets
    assert not engine._scheduler._batches


def test_calls_from_several_threads_share_passes(tiny, monkeypatch):
    generator = specdec.load(tiny("bart"), drafter="none", device="cpu")
    expected, engine = generator.generate(SENTENCES[:8], **SHORT), generator._engine
    all_added, added, add = threading.Event(), [], engine.add

    def counted(request):
        add(request)
        added.append(request)
        if len(added) == 8:
            all_added.set()

    monkeypatch.setattr(engine, "add", counted)
    sizes = watch_passes(monkeypatch, lambda _: all_added.wait(60))
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda text: generator.generate([text], **SHORT)[0], SENTENCES[:8]))
    assert [each.token_ids for each in results] == [each.token_ids for each in expected]
    assert max(sizes) == 8
    assert len(sizes) <= 11  # apart, they would take 80


def test_a_short_call_does_not_wait_for_a_long_one(scripted, monkeypatch):
    generator = scripted(lambda *_: [])
    long_call = generator.generate_iter(SENTENCES * 8, **SHORT)
    next(long_call)
    sizes = watch_passes(monkeypatch)
    generator.generate(["a"], **SHORT)
    assert len(sizes) <= 20  # a batch of the other call at most, then its own
    assert len(list(long_call)) == len(SENTENCES) * 8 - 1


def test_an_abandoned_stream_leaves_nothing_behind(scripted, monkeypatch):
    generator = scripted(lambda *_: [], "t5")
    stream = generator.stream(SENTENCES[0], min_new_tokens=200, max_new_tokens=200)
    next(stream)
    assert generator._engine._scheduler._batches
    del stream
    assert not generator._engine._scheduler._batches
    sizes = watch_passes(monkeypatch)
    generator.generate(["a"], **SHORT)
    assert set(sizes) == {1}


def test_a_paused_stream_goes_on_after_another_call(bart):
    options = {"min_new_tokens": 30, "max_new_tokens": 30}
    stream = bart.stream(SENTENCES[0], **options)
    first = next(stream)
    [result, _] = bart.generate(SENTENCES[:2], **options)
    assert first + "".join(stream) == result.text


def test_a_request_that_raises_harms_no_other(scripted, caplog):
    generator = scripted(lambda *_: [10])
    good = [request_for(generator, text) for text in SENTENCES[:3]]
    bad = request_for(generator, SENTENCES[3])
    expected = [solo(generator, text) for text in SENTENCES[:3]]

    def guess(source, output, limit):
        if source == bad.source and len(output) > 3:
            raise ValueError("a bug in the drafter")
        return [10]

    list(scripted(guess)._engine.run([bad, *good]))
    assert isinstance(bad.error, ValueError)
    assert [request.outputs[0].tokens for request in good] == expected
    assert "a bug in the drafter" in caplog.text


@pytest.mark.parametrize("options", [{}, {"beam": 2}])
def test_a_request_that_overflows_costs_no_other_a_pass(options, tiny, monkeypatch):
    generator = specdec.load(tiny("bart"), drafter="none", device="cpu")
    expected, model = solo(generator, **options), generator._engine.model
    good, bad = request_for(generator, **options), request_for(generator, "a", **options)
    start = model.start

    def overflows(cache, *rest):
        states = start(cache, *rest)
        source = cache.sources[bad.slot] if model.native else cache.source[:, bad.slot]
        source.fill_(math.nan)
        return states

    monkeypatch.setattr(model, "start", overflows)
    sizes = watch_passes(monkeypatch)
    list(generator._engine.run([good, bad]))
    assert "not numbers" in str(bad.error)
    assert (good.outputs[0].tokens, len(sizes)) == (expected, good.passes)


@pytest.mark.parametrize(
    ("graphs", "options"), [("0", {}), ("0", {"beam": 2}), ("1", {}), ("1", {"beam": 2})]
)
def test_an_overflow_leaves_no_nan_for_later_requests(graphs, options, tiny, monkeypatch):
    monkeypatch.setenv("SPECDEC_NATIVE", "0")  # the C code never reads a hidden cell
    monkeypatch.setenv("SPECDEC_STATIC", graphs)
    generator = specdec.load(tiny("bart"), drafter="none", device="cpu")
    options, texts = options | {"batch_size": 2}, ["abcd", "abc", "ab", "a"]
    expected, model = [solo(generator, text, **options) for text in texts], generator._engine.model
    bad, *good = [request_for(generator, text, **options) for text in [SENTENCES[0], *texts]]
    encode = model._encode

    def overflows(tokens, layout):
        states = encode(tokens, layout)
        if tokens[: len(bad.source)].tolist() == bad.source:
            states[: len(bad.source)] = math.nan
        return states

    monkeypatch.setattr(model, "_encode", overflows)
    list(generator._engine.run([bad, *good]))
    assert "not numbers" in str(bad.error)
    assert [request.outputs[0].tokens for request in good] == expected
    list(generator._engine.run([replace(bad)]))
    assert solo(generator, "a", **options) == expected[-1]


def test_one_calls_lack_of_memory_does_not_shrink_anothers_batches(scripted, monkeypatch):
    def guess(source, output, limit):
        if len(source) > 20:
            raise MemoryError
        return []

    generator = scripted(guess)
    other = generator.generate_iter(list("abcdefghij") * 5, batch_size=8, **SHORT)
    next(other)
    with pytest.raises(specdec.SpecDecError, match="out of memory"):
        solo(generator, "a b " * 10, batch_size=8)
    sizes = watch_passes(monkeypatch)
    assert len(list(other)) == 49
    assert max(sizes) == 8


def test_a_callers_autocast_reaches_no_request(tiny, monkeypatch):
    monkeypatch.setenv("SPECDEC_NATIVE", "0")
    generator = specdec.load(tiny("bart"), drafter="none", device="cpu")
    expected = generator.generate(["a"], **SHORT)
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert generator.generate(["a"], **SHORT) == expected


FORK = """
import os, signal, sys, threading, specdec

class Stalls:
    def start(self, state, rows): ...
    def draft(self, state, rows):
        if os.getpid() == parent:
            is_stepping.set()
            threading.Event().wait()
        return specdec.Draft.from_lists([[] for _ in rows])

parent, is_stepping = os.getpid(), threading.Event()
generator = specdec.load(sys.argv[1], drafter=Stalls(), device="cpu", threads=1)
threading.Thread(target=generator.generate, args=[["a"]], daemon=True).start()
is_stepping.wait()
if not os.fork():
    signal.alarm(60)
    [result] = generator.generate(["b"], min_new_tokens=3, max_new_tokens=3)
    print(len(result.token_ids), flush=True)
    os._exit(0)
os.wait()
os._exit(0)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_decodes_though_it_was_forked_in_the_middle_of_a_step(tiny):
    command = [sys.executable, "-c", FORK, tiny("bart")]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "3\n"


FORK_WHILE_TOKENIZING = """
import os, signal, sys, threading, time, specdec
from specdec.loaders import tokenizer

def tokenize_slowly():
    with tokenizer._LOCK:
        is_tokenizing.set()
        time.sleep(0.3)

generator, is_tokenizing = specdec.load(sys.argv[1], device="cpu", threads=1), threading.Event()
threading.Thread(target=tokenize_slowly).start()
is_tokenizing.wait()
if not os.fork():
    signal.alarm(20)
    print(len(generator.generate(["b"], max_new_tokens=1)), flush=True)
    os._exit(0)
os.wait()
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_decodes_though_another_thread_was_tokenizing():
    command = [sys.executable, "-c", FORK_WHILE_TOKENIZING, "google-t5/t5-small"]
    assert subprocess.run(command, capture_output=True, text=True, check=True).stdout == "1\n"


def test_a_request_survives_an_interrupt_of_the_recovery_too(scripted, monkeypatch):
    generator = scripted(lambda *_: [])
    engine = generator._engine
    engine.add(request := request_for(generator))
    monkeypatch.setattr(engine._scheduler, "_new_step", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        engine.step()
    monkeypatch.undo()
    drain(engine)
    assert request.outputs[0].tokens == solo(generator)


def test_a_stream_whose_text_changes_on_a_restart_is_an_error(tiny, monkeypatch):
    monkeypatch.setenv("SPECDEC_NATIVE", "0")  # the C code does not round by the batch
    generator = specdec.load(tiny("t5"), drafter="none", device="cpu")
    stream = generator.stream(SENTENCES[0], min_new_tokens=30, max_new_tokens=30)
    next(stream)
    model, logits = generator._engine.model, generator._engine.model.logits
    monkeypatch.setattr(model, "logits", lambda states: -logits(states), raising=False)
    generator._engine._scheduler.restart_all()
    with pytest.raises(specdec.SpecDecError, match="decoded again"):
        list(stream)


def test_an_interrupt_loses_no_other_callers_request(scripted):
    interrupts = [KeyboardInterrupt]

    def guess(source, output, limit):
        if len(output) > 3 and interrupts:
            raise interrupts.pop()
        return [10]

    generator = scripted(guess)
    generator._engine.add(other := request_for(generator, SENTENCES[1]))
    with pytest.raises(KeyboardInterrupt):
        solo(generator)
    assert {request for step in drain(generator._engine) for request in step} == {other}
    assert other.outputs[0].tokens == solo(generator, SENTENCES[1])


def test_a_users_drafter_meets_each_call_apart(tiny):
    class Watcher(Scripted):
        def draft(self, state, rows):
            seen.append((len(state), len(rows)))
            return super().draft(state, rows)

    seen = []
    generator = specdec.load(tiny("bart"), drafter=Watcher(lambda *_: []), device="cpu")
    for options in SHARING:
        generator._engine.add(request_for(generator, **options))
    assert len(drain(generator._engine)[0]) == len(SHARING)
    assert set(seen) == {(1, 1)}


def test_a_drafter_that_calls_its_own_generator_is_refused(scripted):
    generator = scripted(lambda *_: generator.generate(["a"]))
    with pytest.raises(specdec.SpecDecError, match="cannot decode with the Generator"):
        generator.generate(["a"])


def test_dropping_a_generator_frees_its_weights_without_the_garbage_collector(tiny):
    generator = specdec.load(tiny("bart"), device="cpu")
    generator.generate(["a"], **SHORT)
    model = weakref.ref(generator._engine.model)
    gc.disable()
    try:
        del generator
        assert model() is None
    finally:
        gc.enable()
