"""Decoding on CUDA. These need no download and no fairseq, and skip where there is no GPU."""

import gc
import warnings

import pytest
import torch
from attached_tools import Untrained
from reference import assert_greedy, assert_same_beams
from tiny import DATA, SENTENCES

import specdec
from specdec.decoding.torch_step import TorchStep

PAIR = DATA.parent / "checkpoints" / "multi30k.en-de"

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.mark.parametrize("name", ["bart", "t5-gated", "m2m100"])
def test_float32_is_greedy(name, tiny, reference, tmp_path):
    expected = [reference(name).greedy(text, max_new_tokens=24) for text in SENTENCES]
    for drafter in ("none", "copy", tiny(name, seed=1), Untrained(tiny(name)).save(tmp_path)):
        generator = specdec.load(tiny(name), drafter=drafter, device="cuda")
        results = generator.generate(SENTENCES, max_new_tokens=24, batch_size=5)
        for result, each in zip(results, expected, strict=True):
            assert_greedy(result, each)


def test_a_seed_gives_the_samples_that_it_gives_on_a_cpu(tiny):
    options = {"sample": True, "seed": 1, "top_p": 0.9, "lenience": 0.8, "max_new_tokens": 12}
    for drafter in ("copy", tiny("bart", seed=1)):
        on_cpu, on_gpu = (
            specdec.load(tiny("bart"), drafter=drafter, device=device).generate(
                SENTENCES, **options
            )
            for device in ("cpu", "cuda")
        )
        assert [each.token_ids for each in on_gpu] == [each.token_ids for each in on_cpu]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_is_close(dtype, tiny, reference):
    generator = specdec.load(tiny("bart"), dtype=dtype, device="cuda")
    for text, result in zip(
        SENTENCES, generator.generate(SENTENCES, max_new_tokens=2), strict=True
    ):
        expected = reference("bart").greedy(text, max_new_tokens=2)
        assert result.log_probs[0] == pytest.approx(expected.log_probs[0], abs=0.5)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("kind", ["none", "copy", "model", "attached", "independent"])
def test_graphs_are_used_and_a_pass_waits_once(kind, dtype, tmp_path, caplog, monkeypatch):
    drafter = {"model": PAIR / "verifier.pt", "independent": PAIR / "drafter.pt"}.get(kind, kind)
    if kind == "attached":
        drafter = Untrained(PAIR / "verifier.pt").save(tmp_path)
    generator = specdec.load(PAIR / "verifier.pt", drafter=drafter, dtype=dtype, device="cuda")
    options = {"batch_size": 4} | ({} if kind == "none" else {"block_size": 3})
    for _ in range(2):  # until the cache has stopped growing, and all is recorded
        first = generator.generate(SENTENCES, **options)
    assert "without CUDA graphs" not in caplog.text

    waits, advance = [], TorchStep.run

    def watched(*arguments):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                report = advance(*arguments)
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits.append(sum("called a synchronizing" in str(each.message) for each in caught))
        return report

    monkeypatch.setattr(TorchStep, "run", watched)
    assert generator.generate(SENTENCES, **options) == first
    assert set(waits) == {1}


def test_graphs_outlive_those_of_many_other_engines():
    """More engines than PyTorch has streams."""
    first = specdec.load(PAIR / "verifier.pt", drafter=PAIR / "drafter.pt", device="cuda")
    expected = first.generate(SENTENCES, block_size=3)
    for _ in range(40):
        first.with_drafter(first.drafter).generate(SENTENCES[:1], block_size=3)
    gc.collect()
    torch.cuda.empty_cache()
    again = first.generate(SENTENCES, block_size=3)
    assert [each.token_ids for each in again] == [each.token_ids for each in expected]


def test_beam_search(tiny, reference):
    generator = specdec.load(tiny("bart"), device="cuda")
    for text in SENTENCES[:4]:
        results = generator.generate([text], beam=3, nbest=3, max_new_tokens=16)
        assert_same_beams(results, reference("bart").beams(text, 3, max_new_tokens=16))
