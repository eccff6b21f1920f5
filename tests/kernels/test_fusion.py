"""Whole decodes with the Triton kernels, and what happens if a kernel cannot be trusted.

They run on a GPU if there is one, and otherwise on a CPU that simulates one.
"""

import os
import subprocess
import sys

import pytest
import torch
from attached_tools import Untrained
from gpu_tools import (
    BIDIRECTIONAL,
    CAPTIONS,
    DEVICE,
    DRAFTER,
    VERIFIER,
    downloads,
    soft_copying_drafter,
)
from tiny import SENTENCES

import specdec
from specdec.decoding.ranking import top_k
from specdec.kernels import fusion
from specdec.model import recording

pytest.importorskip("triton")

RULES = {
    "min_new_tokens": 5,
    "no_repeat_ngram_size": 2,
    "repetition_penalty": 1.2,
    "bad_words_ids": [[5, 6], [7]],
    "begin_suppress_tokens": [9],
}
# The interpreter takes milliseconds for each head of each layer.
SMALL_T5 = {"num_layers": 1, "num_decoder_layers": 1, "num_heads": 2}
SMALL_BART = {"encoder_layers": 1, "decoder_layers": 1}


@pytest.fixture
def on_gpu(monkeypatch):
    def load(model, **settings):
        with monkeypatch.context() as loading:
            if DEVICE.type == "cpu":
                loading.setenv("SPECDEC_SIMULATE_GPU", "1")
            return specdec.load(model, device=DEVICE, **settings)

    return load


@pytest.fixture
def checked(monkeypatch):
    """Every call of a kernel is checked. It gives the names of the operations that passed."""
    passed, is_close = set(), fusion._is_close

    def watched(operation, *rest):
        passed.add(operation.plain.__name__)
        return is_close(operation, *rest)

    monkeypatch.setattr(recording, "_TRIAL_RUNS", 10**6)
    monkeypatch.setattr(fusion, "_is_close", watched)
    monkeypatch.setattr(fusion, "_USUAL_TOLERANCE", 2e-4)
    return passed


def assert_as_in_c(on_gpu, model, drafter, texts, caplog, **options):
    """Returns the results. Near ties aside, a draft changes no output, so the passes tell more."""
    found = on_gpu(model, drafter=drafter).generate(texts, **options)
    expected = specdec.load(model, drafter=drafter, device="cpu").generate(texts, **options)
    assert not caplog.messages
    for ours, each in zip(found, expected, strict=True):
        assert ours.token_ids == each.token_ids
        assert ours.log_probs == pytest.approx(each.log_probs, abs=1e-3)
    return found, expected


@pytest.mark.parametrize(
    "options",
    [
        {"block_size": 3, "target_prefix": ["the a of", None, None], "batch_size": 2},
        {"block_size": 2, "beam": 2},
        {"block_size": 3, "sample": True, "seed": 1, "top_p": 0.9, "lenience": 0.5},
    ],
    ids=["greedy", "beams", "sampling"],
)
def test_each_way_of_decoding_is_as_in_c(options, on_gpu, checked, tiny, caplog):
    model, texts = tiny("t5-gated", **SMALL_T5), SENTENCES[: 3 if "batch_size" in options else 1]
    assert_as_in_c(on_gpu, model, "copy", texts, caplog, max_new_tokens=6, **RULES, **options)
    assert {"attend", "add_norm", "activate", "scores"} < checked


def test_a_smaller_model_drafts_as_in_c(on_gpu, checked, tiny, caplog):
    model, options = tiny("bart", **SMALL_BART), {"block_size": 2, "max_new_tokens": 8}
    found, expected = assert_as_in_c(
        on_gpu, model, model, SENTENCES[:1], caplog, **RULES, **options
    )
    assert found[0].passes == expected[0].passes == 3
    assert {"top_k", "fill", "accept", "close_gaps"} < checked


def test_the_attached_drafters_kernels(on_gpu, checked, tiny, tmp_path, caplog):
    """Relaxed acceptance takes several of an untrained drafter's tokens. A source has two tiles."""
    model, texts = tiny("t5", **SMALL_T5), [SENTENCES[0] * 3, "A dog."]
    drafter = Untrained(model).save(tmp_path)
    options = {"block_size": 3, "max_new_tokens": 8, "beta": 150, "tau": 30, **RULES}
    found = on_gpu(model, drafter=drafter).generate(texts, **options)
    assert not caplog.messages
    assert all(each.passes < len(each.token_ids) - 1 for each in found)
    assert {"anchor_inputs", "cover", "point", "guess", "grown", "fill"} < checked


@downloads
def test_t5_smalls_drafter_drafts_as_in_c(on_gpu, checked, caplog):
    text, options = "The house is wonderful.", {"target_lang": "de", "block_size": 7}
    found, expected = assert_as_in_c(
        on_gpu, "google-t5/t5-small", "t5-small.en-de", [text], caplog, **options
    )
    assert found[0].passes == expected[0].passes <= 2


@pytest.mark.parametrize("kind", ["trees", "soft copy", "bidirectional"])
def test_the_independent_drafter_drafts_as_in_c(kind, on_gpu, checked, tmp_path, caplog):
    drafter, options = DRAFTER, {"max_new_tokens": 6}
    if kind != "trees":
        drafter, options["block_size"] = BIDIRECTIONAL, 3
    if kind == "soft copy":
        drafter = soft_copying_drafter(tmp_path / "drafter.pt")
    found, expected = assert_as_in_c(on_gpu, VERIFIER, drafter, CAPTIONS[:1], caplog, **options)
    assert found[0].passes <= expected[0].passes
    assert {"decoder_inputs", "grown" if kind == "trees" else "fill"} < checked


def test_t5_in_float16_passes_its_checks(on_gpu, tiny, caplog):
    model = tiny("t5", **SMALL_T5)
    found = on_gpu(model, dtype="float16").generate(SENTENCES[:1], max_new_tokens=3)
    expected = specdec.load(model, device="cpu").generate(SENTENCES[:1], max_new_tokens=3)
    assert found[0].log_probs[0] == pytest.approx(expected[0].log_probs[0], abs=0.05)
    assert not caplog.messages


@pytest.mark.parametrize("fault", ["does not build", "returns", "writes", "is wrong later"])
def test_a_faulty_kernel_is_given_up_with_one_warning(fault, on_gpu, tiny, monkeypatch, caplog):
    from specdec.model import attention_triton

    def faulty(queries, new, stored, mask, *rest, kernel=attention_triton.attend):
        if fault == "does not build":
            raise RuntimeError("PTX assembly aborted")
        result = kernel(queries, new, stored, mask, *rest)
        is_cached = new is not None and stored is not None
        if fault == "writes" and is_cached:
            stored[:, 1] += 1
        is_wrong = fault == "returns" or (is_cached and mask.lengths.any() and "later" in fault)
        return result.flip(1) if is_wrong else result

    monkeypatch.setattr(fusion.Operation, "kernel", property(lambda operation: kernels(operation)))

    def kernels(operation):
        return faulty if operation.plain.__name__ == "attend" else lambda *_: NotImplemented

    model = tiny("t5", **SMALL_T5)
    [found] = on_gpu(model, drafter="none").generate(SENTENCES[:1], max_new_tokens=5)
    [expected] = specdec.load(model, device="cpu").generate(SENTENCES[:1], max_new_tokens=5)
    assert found.log_probs == pytest.approx(expected.log_probs, abs=1e-3)
    [warning] = caplog.messages
    assert "without the Triton kernel attend" in warning


@pytest.mark.parametrize(
    ("column", "error"), [(-1, 0.1), (1, 1)], ids=["log-probability", "length"]
)
def test_large_token_ids_hide_no_error_of_acceptance(column, error, on_gpu, monkeypatch, caplog):
    from specdec.decoding import verification_triton

    def faulty(*arguments, kernel=verification_triton.accept):
        paths, summary = kernel(*arguments)
        summary[:, column] += error
        return paths, summary

    def kernels(operation):
        return faulty if operation.plain.__name__ == "accept" else lambda *_: NotImplemented

    monkeypatch.setattr(fusion.Operation, "kernel", property(kernels))
    [result] = on_gpu(VERIFIER, drafter="none").generate(["A dog."], target_prefix="Skateboard")
    assert result.token_ids[0] > 200
    assert "without the Triton kernel accept" in caplog.text


@pytest.mark.parametrize("has_triton", [True, False])
def test_the_variable_alone_simulates_a_gpu(has_triton, tiny):
    """In a fresh process, where nothing has chosen Triton's interpreter yet."""
    model = tiny("t5", **SMALL_T5)
    program = f"""
import sys
if not {has_triton}:
    sys.modules["triton"] = None
import specdec
generator = specdec.load({str(model)!r}, device="cpu")
print(generator.generate(["A dog."], max_new_tokens=3)[0].token_ids, generator.graphs_recorded > 0)
"""
    settings = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    settings["SPECDEC_SIMULATE_GPU"] = "1"
    done = subprocess.run(
        [sys.executable, "-c", program], env=settings, capture_output=True, text=True
    )
    [expected] = specdec.load(model, device="cpu").generate(["A dog."], max_new_tokens=3)
    assert done.stdout == f"{expected.token_ids} True\n", done.stderr
    assert done.stderr.count("going on without") == done.stderr.count("without Triton")
    assert done.stderr.count("without Triton") == (not has_triton)


def test_a_simulated_gpu_refuses_int8(monkeypatch, tiny):
    monkeypatch.setenv("SPECDEC_SIMULATE_GPU", "1")
    with pytest.raises(specdec.SpecDecError, match="int8 is for CPUs"):
        specdec.load(tiny("t5"), dtype="int8")


@pytest.mark.parametrize(("second", "is_kept"), [(1.0, False), (2.0, True)])
def test_the_last_index_of_a_ranking_may_differ_only_in_a_tie(second, is_kept, monkeypatch):
    def takes_the_second(scores, *_):
        return scores[:, :1], torch.ones(1, 1, dtype=torch.int64)

    monkeypatch.setattr(fusion.Operation, "kernel", property(lambda _: takes_the_second))
    own = fusion.Fusion()
    with own.active(checks=True):
        _, tokens = top_k(torch.tensor([[2.0, second, 0.0]]), 1, False)
    assert (tokens.item(), bool(own.failed)) == (int(is_kept), not is_kept)
