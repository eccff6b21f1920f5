"""`Generator.submit`: a job's results, progress and cancel, and how errors name options."""

import gc
import pickle
import threading
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor

import pytest
import requests
from scripted import SHORT, before_each_pass
from serving import serving
from tiny import POSITIONS, SENTENCES

import specdec
from specdec.engine.engine import Engine
from specdec.io.reading import Input
from specdec.job import Progress
from specdec.options import Options, flag
from specdec.preprocess import Source

TEXTS = SENTENCES[:5]
LONG = {"min_new_tokens": 50, "max_new_tokens": 50}


@pytest.mark.parametrize(
    "options", [{}, {"beam": 3, "nbest": 2}, {"sample": True, "seed": 1, "num_samples": 2}]
)
def test_a_job_gives_what_generate_does_and_counts_it(options, bart):
    expected, seen = bart.generate(TEXTS, **SHORT | options), []
    job = bart.submit(TEXTS, SHORT | options, Progress(seen.append))
    assert (job.progress.done, job.progress.total) == (0, len(expected))
    assert list(job) == expected
    assert job.progress.done == len(expected)
    assert job.progress.output_tokens == sum(len(each.token_ids) for each in expected)
    assert job.progress.source_tokens == sum(map(bart.checkpoint.tokenizer.count_tokens, TEXTS))
    assert sorted(each.index for each in seen) == list(range(len(seen)))


def test_results_come_in_order_or_as_they_finish(bart):
    [tokens] = [each.tokens for each in bart.tokenize([Input("", TEXTS[0])], {})]
    limits = [{"min_new_tokens": n, "max_new_tokens": n} for n in (40, 2)]
    sources = [Source(tokens, bart.logit_rules(each)) for each in limits]
    assert [each.index for each in bart.submit(sources, {}).as_finished()] == [1, 0]
    assert list(bart.submit(sources, {})) == [bart.generate(TEXTS[:1], **n)[0] for n in limits]


def test_token_ids_past_the_limit_are_refused_or_cut(bart):
    source = Source([0, *[30] * POSITIONS, 2])
    with pytest.raises(specdec.SpecDecError, match=f"the model reads {POSITIONS}"):
        bart.submit([source], SHORT)
    [cut] = bart.submit([source], SHORT, cuts=True).in_order()
    assert cut.source.tokens == [0, *[30] * (POSITIONS - 2), 2]
    assert cut.results()[0].source_truncated


def test_a_job_keeps_no_states_that_it_has_yielded(bart):
    finished = bart.submit(TEXTS, SHORT | {"batch_size": 2}, keeps_states=True).as_finished()
    first = next(finished)
    states = weakref.ref(first.outputs[0].states)
    assert len(states()) == len(first.source.tokens) + 10
    del first
    for _ in range(3):
        next(finished)
    gc.collect()
    assert states() is None
    finished.close()


@pytest.mark.parametrize("read", [list, lambda job: list(job.pieces())], ids=["results", "pieces"])
def test_another_thread_cancels_a_job_before_its_next_pass(read, scripted, monkeypatch):
    generator, passes = scripted(lambda *_: []), []
    is_running, is_cancelled = threading.Event(), threading.Event()

    def held(cache, blocks):
        passes.append(1)
        is_running.set()
        assert is_cancelled.wait(60)

    before_each_pass(monkeypatch, held)
    job = generator.submit(TEXTS[:1], LONG, streams=True)
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(read, job)
        assert is_running.wait(60)
        job.cancel()
        is_cancelled.set()
        assert isinstance(reading.exception(60), CancelledError)
    assert len(passes) == 1
    assert not generator._engine._scheduler.has_work
    assert len(generator.generate(TEXTS[:1], **SHORT)[0].token_ids) == 10


def test_running_out_of_memory_lowers_the_jobs_batch_size_and_no_setting(scripted, monkeypatch):
    def within_memory(cache, blocks):
        if len(blocks) > 2:
            raise MemoryError

    before_each_pass(monkeypatch, within_memory)
    generator, options = scripted(lambda *_: []), Options(batch_size=4, **SHORT)
    assert len(list(job := generator.submit(TEXTS, options))) == len(TEXTS)
    assert job.with_inputs([]).batch_size == 2
    assert generator.submit([], options).batch_size == 4


def test_an_opened_generator_loads_its_weights_once_at_the_first_pass(bart, monkeypatch):
    loads, load = [], Engine.load
    monkeypatch.setattr(Engine, "load", lambda *given: loads.append(1) or load(*given))
    plain = specdec.Generator.open(bart.checkpoint, "none", "cpu")
    drafted = plain.with_drafter("copy")
    with pytest.raises(specdec.SpecDecError, match="drafter none makes none"):
        plain.submit(TEXTS, {"block_size": 2})
    jobs = drafted.submit(TEXTS, SHORT | {"block_size": 2}), plain.submit(TEXTS, SHORT)
    assert not loads
    assert [each.text for each in jobs[0]] == [each.text for each in jobs[1]]
    assert len(loads) == 1
    assert plain.take_times().passes >= 10
    assert plain.take_times().passes == 0


def test_each_front_end_spells_an_errors_options(bart, tiny, command):
    with pytest.raises(specdec.SpecDecError) as raised:
        bart.generate(TEXTS, min_new_tokens=9, max_new_tokens=5)
    error = pickle.loads(pickle.dumps(raised.value))
    assert error.args == (str(error),) == ("min_new_tokens 9 is more than max_new_tokens 5",)
    as_flags = "--min-new-tokens 9 is more than --max-new-tokens 5"
    assert error.worded(flag) == as_flags
    flags = "--min-new-tokens", 9, "--max-new-tokens", 5
    assert command("generate", tiny("bart"), *flags)[2] == f"specdec: error: {as_flags}\n"


def test_the_server_spells_an_errors_options(bart):
    with serving(bart, min_new_tokens=9) as url:
        body = {"model": bart.checkpoint.name, "prompt": "a", "max_tokens": 5}
        answer = requests.post(f"{url}/v1/completions", json=body).json()
    assert answer["error"]["message"] == "--min-new-tokens 9 is more than max_tokens 5"


def test_a_users_text_in_a_message_is_not_respelled(bart):
    with pytest.raises(specdec.SpecDecError) as raised:
        bart.generate(TEXTS, top_k="--top-p \0top_p\0")
    assert raised.value.worded(flag).endswith(r"not '--top-p \x00top_p\x00'")
