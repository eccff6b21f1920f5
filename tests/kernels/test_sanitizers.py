"""The C code under AddressSanitizer and UndefinedBehaviorSanitizer."""

import json
import os
import subprocess
import sys

import pytest
from attached_tools import Untrained
from emulated import BASELINE, ROOT, compiled, need, signatures
from fairseq_tools import BIDIRECTIONAL, DRAFTER, VERIFIER
from sanitized import WAYS

from specdec.kernels.bindings import find_library

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not find_library(), reason="needs Linux and the C code"
)

SANITIZERS = ["-O1", "-g1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-fopenmp"]
BUILD = os.getenv("SANITIZED_BUILD", BASELINE)
SEED, ROUNDS = os.getenv("SANITIZED_SEED", "0"), os.getenv("SANITIZED_ROUNDS", "1")

WRITES_INTO_AN_ARENA = """
#include "team.h"

int main(int count, char **arguments) {
    Arena *arena = open_arena();
    take(arena, 1000);
    close_arena(arena);
    volatile char *reused = take(open_arena(), 10);
    reused[atoi(arguments[1])] = 1;
    _Exit(0);
}
"""


def sanitizing_environment():
    # AddressSanitizer must load first, and must then find the C++ runtime that PyTorch throws with.
    runtimes = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    return os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:quarantine_size_mb=16:malloc_context_size=0",
        # So that the arrays that Python lends to the C code are guarded too.
        "PYTHONMALLOC": "malloc",
        # Idle threads that spin would take the cores of the tests that run beside this one.
        "OMP_WAIT_POLICY": "passive",
    }


def test_a_write_into_the_arenas_spare_room_is_reported(tmp_path):
    need("gcc")
    (source := tmp_path / "main.c").write_text(WRITES_INTO_AN_ARENA)
    flags = [*SANITIZERS, "-w", "-march=native", f"-I{ROOT}/specdec/kernels/csrc"]
    subprocess.run(["gcc", *flags, source, "-o", tmp_path / "main"], check=True)
    inside, past = (
        subprocess.run([tmp_path / "main", index], capture_output=True, text=True)
        for index in ("9", "10")
    )
    assert inside.returncode == 0, inside.stderr
    assert "use-after-poison" in past.stderr


def test_requests_of_random_sizes_stay_within_the_buffers(tiny, tmp_path):
    need("gcc")
    t5, bart, marian = map(tiny, ("t5-gated", "bart", "marian-separate"))
    small_t5 = tiny("t5", num_layers=1, num_heads=1)
    attached = {each: Untrained(each).save(tmp_path / each.name) for each in (t5, small_t5, marian)}
    models = [
        # No last position, and heads that are narrower than a panel.
        (t5, "float32", ["hint", "copy", "self", attached[t5], "auto"], WAYS),
        (small_t5, "float32", ["copy", "self", attached[small_t5]], ["long source"]),
        (small_t5, "int8", ["copy"], ["long source", *WAYS]),
        # Sources and outputs up to the last position, which the smaller model meets sooner.
        (bart, "float16", ["self", tiny("bart", seed=1, max_position_embeddings=20)], WAYS),
        # The output's vocabulary is the smaller.
        (marian, "int8", ["hint", "self", attached[marian]], WAYS),
        (VERIFIER, "int8", [DRAFTER, BIDIRECTIONAL, "self"], WAYS),
        # On some CPUs, PyTorch runs this encoder and lends its states to the C code.
        (small_t5, "bfloat16", ["self", attached[small_t5]], ["greedy", "beams"]),
    ]
    library = compiled(tmp_path, BUILD, "gcc", *SANITIZERS)
    arguments = library, SEED, ROUNDS, json.dumps(models, default=str)
    done = subprocess.run(
        [sys.executable, ROOT / "tests/sanitized.py", *arguments],
        env=sanitizing_environment(),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-8000:]
    unused = signatures().keys() - json.loads(done.stdout).keys()
    assert unused == {"runs_here", "team_size"}
