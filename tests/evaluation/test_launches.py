"""Counts of a GPU's launches. They are counts and no timings, so they can be held to limits."""

from statistics import median

import pytest
from gpu_tools import BIDIRECTIONAL, CAPTIONS, VERIFIER
from tiny import SENTENCES

import specdec
from specdec.evaluation.harness.launches import OUTSIDE, count_launches
from specdec.evaluation.harness.ours import Ours
from specdec.kernels import fusion
from specdec.options import Options

pytest.importorskip("triton")


@pytest.fixture(autouse=True)
def simulated(monkeypatch):
    monkeypatch.setenv("SPECDEC_SIMULATE_GPU", "1")


def counted(model, drafter, turns, dtype="float32", **options):
    generator = specdec.load(model, drafter=drafter, device="cpu", dtype=dtype)
    return count_launches(Ours(generator, Options(**options)), turns)


def test_t5_small_needs_half_the_launches_with_its_drafter():
    """On sentences as long as those of news. Reading a source costs two passes' launches."""
    turns = [[text] for text in sorted(SENTENCES, key=len)[-4:]]
    plain, drafted = (
        counted("google-t5/t5-small", each, turns, target_lang="de") for each in ("none", "auto")
    )
    assert drafted.measurement.outputs == plain.measurement.outputs
    assert plain.per_token > 2 * drafted.per_token
    assert 60 < max(drafted.runs["draft"]) <= 90
    # The message, the start of two graphs, and the result.
    assert median(drafted.runs[OUTSIDE]) == 4
    assert len(drafted.runs["encode"]) == len(turns)


@pytest.mark.parametrize(
    ("name", "dtype"), [("t5", "float32"), ("t5", "float16"), ("t5-gated", "float16")]
)
def test_a_layer_takes_twelve_launches(name, dtype, tiny):
    def verifying(layers):
        model, turns = tiny(name, num_decoder_layers=layers), [SENTENCES[:1]]
        return max(
            counted(model, "copy", turns, dtype, block_size=7, max_new_tokens=9).runs["verify"]
        )

    assert verifying(12) - verifying(2) == 10 * 12
    assert verifying(12) <= 170


@pytest.mark.parametrize("batch_size", [1, 32])
def test_the_hosts_launches_do_not_grow_with_the_batch(batch_size):
    texts = [f"{first} {second}" for first in CAPTIONS[:2] for second in CAPTIONS] * 2
    turns = [[f"{text} {n}" for n, text in enumerate(texts[: 3 * batch_size])]]
    launches = counted(VERIFIER, BIDIRECTIONAL, turns, batch_size=batch_size, block_size=7)
    assert max(launches.runs["draft"]) <= 45
    assert median(launches.runs[OUTSIDE]) == 4
    assert sum(launches.runs[OUTSIDE]) <= 12 * len(launches.runs[OUTSIDE])


@pytest.mark.parametrize(
    "options", [{"beam": 3}, {"sample": True, "top_p": 0.9}], ids=["beams", "sampling"]
)
def test_beams_and_sampling_run_in_graphs(options):
    launches = counted(VERIFIER, "none", [CAPTIONS[:4]], **options)
    assert median(launches.runs[OUTSIDE]) == 3


def test_the_count_is_that_of_the_interpreter(tiny, monkeypatch):
    model = tiny("t5", num_layers=1, num_decoder_layers=1, num_heads=2)
    given = model, "copy", [SENTENCES[:1]]
    dry = counted(*given, block_size=3, max_new_tokens=5)
    monkeypatch.setattr(fusion.Fusion, "dry_run", property(lambda _: None, lambda *_: None), False)
    assert counted(*given, block_size=3, max_new_tokens=5).runs == dry.runs


def test_it_needs_a_simulated_gpu(monkeypatch):
    monkeypatch.delenv("SPECDEC_SIMULATE_GPU")
    with pytest.raises(specdec.SpecDecError, match="SPECDEC_SIMULATE_GPU"):
        counted(VERIFIER, "none", [CAPTIONS[:1]])
