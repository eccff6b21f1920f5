"""The same code path on CUDA. These need no download, and skip where there is no GPU."""

import pytest
import torch
from attached_tools import Untrained
from fairseq_tools import (
    DRAFTER,
    PLUGIN,
    SHIPPED,
    VERIFIER,
    assert_same,
    generate,
    tokens_per_pass,
    train,
)
from reference import assert_greedy
from tiny import DATA, SENTENCES

import specdec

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


@pytest.mark.parametrize("precision", [[], ["--fp16", "--fp16-init-scale", 1]])
def test_fairseq_trains_a_drafter(precision, captions_bin, tmp_path):
    flags = [*PLUGIN, "--arch", "spec_drafter_small", "--criterion", "glancing", "--lr", 1e-3]
    flags += ["--init-encoder-from", VERIFIER, "--max-epoch", 20, "--distributed-world-size", 1]
    log = train(captions_bin, tmp_path, *flags, "--no-epoch-checkpoints", device=precision)
    assert float(log[-1]["valid_loss"]) < float(log[0]["valid_loss"]) - 1


@pytest.mark.parametrize("flags", [[], ["--no-keep-states", "--fairseq-args=--amp"]])
def test_specdec_train(flags, command, tmp_path):
    text = ["-i", DATA / "captions.en", "--valid", DATA / "captions.en"]
    code, out, err = command("train", VERIFIER, *text, "-o", tmp_path, "--device", "cuda", *flags)
    assert code == 0, err
    assert float(out.split(": ")[1].split()[0]) > 1.2


def test_fairseq_generates():
    drafted = [*PLUGIN, "--drafter", DRAFTER, "--print-step"]
    expected = generate(SHIPPED, VERIFIER, device=[])
    assert_same(generate(SHIPPED, VERIFIER, *drafted, device=[]), expected)
    half = generate(SHIPPED, VERIFIER, *drafted, device=["--fp16"])
    assert tokens_per_pass(half) > 2
    for ours, stock in zip(half, expected, strict=True):
        assert ours.positional_scores[0] == pytest.approx(stock.positional_scores[0], abs=0.05)


def test_distillation(command, captions_bin, tmp_path):
    for device in ("cpu", "cuda"):
        flags = ["--data-bin", captions_bin, "--device", device, "-o", tmp_path / device]
        assert command("distill", VERIFIER, *flags)[0] == 0
    on_cpu, on_gpu = (tmp_path / device / "train.en-de.de.bin" for device in ("cpu", "cuda"))
    assert on_gpu.read_bytes() == on_cpu.read_bytes()
