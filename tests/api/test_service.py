"""A `Generator` inside somebody else's process."""

import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from attached_tools import Untrained
from scripted import Scripted, before_each_pass
from tiny import SENTENCES

import specdec
from specdec import hardware
from specdec.kernels import threads

OPTIONS = [
    {},
    {"beam": 3, "nbest": 2},
    {"beam": 2, "length_penalty": -1},
    {"sample": True, "seed": 1, "num_samples": 2},
    {"sample": True, "seed": 2, "top_k": 3},
    {"beta": 50, "tau": 4, "block_size": 4},
    {"no_repeat_ngram_size": 2, "prefix": "a: ", "batch_size": 1},
    {"target_prefix": "The", "max_source_tokens": 6},
]


@pytest.mark.parametrize("attached", [False, True])
def test_eight_threads_each_get_their_solo_result(attached, tiny, tmp_path):
    drafter = Untrained(tiny("bart")).save(tmp_path) if attached else "copy"
    generator = specdec.load(tiny("bart"), drafter=drafter, device="cpu")
    solo = [generator.generate(SENTENCES[:5], max_new_tokens=12, **each) for each in OPTIONS]
    together = threading.Barrier(len(OPTIONS))

    def call(options):
        together.wait()
        return generator.generate(SENTENCES[:5], max_new_tokens=12, **options)

    with ThreadPoolExecutor(len(OPTIONS)) as pool:
        assert list(pool.map(call, OPTIONS)) == solo
    assert len({repr(results) for results in solo}) == len(OPTIONS)


@pytest.mark.parametrize("kind", [KeyboardInterrupt, ValueError])
@pytest.mark.parametrize("options", [{}, {"beam": 2}])
def test_it_is_usable_after_an_exception(kind, options, scripted):
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "block_size": 2, **options}
    before = scripted(lambda *_: [10]).generate(SENTENCES[:3], **options)

    def fails(source, output, limit):
        if len(output) > 3:
            raise kind
        return [10]

    with pytest.raises(kind):
        scripted(fails).generate(SENTENCES[:3], **options)
    assert torch.is_grad_enabled()
    assert scripted(lambda *_: [10]).generate(SENTENCES[:3], **options) == before


@pytest.mark.parametrize("options", [{}, {"sample": True, "seed": 1, "num_samples": 2}])
def test_running_out_of_memory_halves_the_batch(options, tiny, caplog, monkeypatch):
    generator = specdec.load(tiny("bart"), device="cpu")
    expected = generator.generate(SENTENCES, max_new_tokens=12, **options)
    passes = []

    def within_memory(cache, blocks):
        passes.append(1)
        if len(passes) > 13 and len(blocks) > 2:  # by now, some rows are done
            raise torch.OutOfMemoryError("CUDA out of memory")

    before_each_pass(monkeypatch, within_memory)
    results = generator.generate(SENTENCES, max_new_tokens=12, batch_size=8, **options)
    assert [each.token_ids for each in results] == [each.token_ids for each in expected]
    assert caplog.messages[-1] == "out of memory: going on with --batch-size 2"


WITNESS = """
import json, logging, os, sys, warnings, torch

def settings():
    return repr([
        torch.get_num_threads(), torch.get_num_interop_threads(), torch.is_grad_enabled(),
        torch.get_default_dtype(), torch.get_default_device(), torch.get_rng_state().tolist(),
        torch.get_float32_matmul_precision(), torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.enabled, torch.backends.quantized.engine, logging.root.handlers,
    ])

def watch(event, arguments):
    writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
    if writes or event in ("os.mkdir", "os.rename", "socket.connect", "socket.getaddrinfo"):
        touched.append(f"{event} {arguments[0]}")

before, touched, logged = settings(), [], []
import specdec
from specdec.loaders import huggingface  # its libraries may look for a temporary folder
handler = logging.Handler()
handler.emit = lambda record: logged.append(record.getMessage())
logging.getLogger("specdec").addHandler(handler)
sys.addaudithook(watch)
with warnings.catch_warnings(record=True) as warned:
    generator = specdec.load(sys.argv[1], device="cpu")
    generator.generate(["word " * 99], sample=True, max_new_tokens=3, max_source_tokens=64)
print(json.dumps([settings() == before, touched, logged, [str(w.message) for w in warned]]))
"""


def test_loading_a_folder_changes_no_setting_and_needs_no_network_or_writing(tiny):
    environment = {k: v for k, v in os.environ.items() if k != "OMP_NUM_THREADS"}
    command = [sys.executable, "-B", "-c", WITNESS, tiny("bart")]
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stderr) == (0, "")
    is_unchanged, touched, [logged], warned = json.loads(done.stdout)
    assert (is_unchanged, touched, warned) == (True, [], [])
    assert "truncated" in logged


@pytest.mark.parametrize(
    ("files", "cpus"),
    [
        ({}, 16),
        ({"cgroup": "0::/", "cpu.max": "max 100000"}, 16),
        ({"cgroup": "0::/", "cpu.max": "250000 100000"}, 2),
        ({"cgroup": "0::/a/b", "a/cpu.max": "50000 100000", "a/b/cpu.max": "max 100000"}, 1),
        (
            {
                "cgroup": "3:cpu,cpuacct:/x",
                "cpu/cpu.cfs_quota_us": "400",
                "cpu/cpu.cfs_period_us": "100",
            },
            4,
        ),
        ({"cgroup": "3:cpu:/", "cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 16),
    ],
)
def test_usable_cpus(files, cpus, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)), raising=False)
    for name, content in files.items():
        path = tmp_path / ("proc/self" if name == "cgroup" else "sys/fs/cgroup") / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    assert hardware.usable_cpus(tmp_path) == cpus


def test_passes_keep_to_the_usable_cpus_and_leave_the_count_alone(tiny, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(threads, "usable_cpus", lambda: 1)
    seen, before = [], torch.get_num_threads()
    drafter = Scripted(lambda *_: seen.append(torch.get_num_threads()) or [])
    try:
        torch.set_num_threads(3)
        for asked in (None, 2):
            generator = specdec.load(tiny("bart"), drafter=drafter, device="cpu", threads=asked)
            generator.generate(["a"], max_new_tokens=1)
            seen.append(torch.get_num_threads())
    finally:
        torch.set_num_threads(before)
    assert seen == [1, 3, 2, 2]


FORKED_POOL = """
import multiprocessing, sys, specdec

def tokens(text):
    return generator.generate([text], max_new_tokens=5)[0].token_ids

generator = specdec.load(sys.argv[1], device="cpu", threads=2)
texts = ["A dog runs.", "Two men sit."]
expected = list(map(tokens, texts))
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map_async(tokens, texts).get(60) == expected
assert list(map(tokens, texts)) == expected
"""


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_pool_decodes_after_its_parent_has_used_two_threads(tiny):
    subprocess.run([sys.executable, "-c", FORKED_POOL, tiny("bart")], check=True)
