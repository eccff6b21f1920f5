"""Training and fairseq's commands on CUDA. These skip where there is no GPU."""

import pytest
import torch
from fairseq_tools import (
    CAPTIONS,
    DRAFTER,
    PLUGIN,
    SHIPPED,
    VERIFIER,
    assert_same,
    generate,
    tokens_per_pass,
    train,
)
from tiny import DATA

import specdec

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.usefixtures("nothing_given_up"),
]


@pytest.mark.parametrize("precision", [[], ["--fp16", "--fp16-init-scale", 1]])
def test_fairseq_trains_a_drafter(precision, captions_bin, tmp_path):
    flags = [*PLUGIN, "--arch", "spec_drafter_small", "--criterion", "glancing", "--lr", 1e-3]
    flags += ["--init-encoder-from", VERIFIER, "--max-epoch", 20, "--distributed-world-size", 1]
    log = train(captions_bin, tmp_path, *flags, "--no-epoch-checkpoints", device=precision)
    assert float(log[-1]["valid_loss"]) < float(log[0]["valid_loss"]) - 1


@pytest.mark.parametrize("flags", [[], ["--no-keep-states", "--amp"]])
def test_specdec_train(flags, command, tmp_path):
    text = ["-i", DATA / "captions.en", "--valid", DATA / "captions.en"]
    code, out, err = command("train", VERIFIER, *text, "-o", tmp_path, "--device", "cuda", *flags)
    assert code == 0, err
    assert float(out.split(": ")[1].split()[0]) > 1.2


def test_blockwise_trains_as_in_the_base_recipe_and_drafts_in_a_graph(captions_bin, tmp_path):
    flags = [*PLUGIN, "--verifier", VERIFIER, "--arch", "blockwise", "--criterion", "blockwise"]
    flags += ["--optimizer", "muon", "--lr", 0.01, "--lr-scheduler", "timed", "--max-update", 60]
    flags += ["--validate-interval", 60, "--save-interval", 60, "--distributed-world-size", 1]
    train(captions_bin, tmp_path, *flags, device=["--amp", "--amp-scale-window", 10**9])
    generator = specdec.load(VERIFIER, drafter=tmp_path / "checkpoint_last.pt", device="cuda")
    results = generator.generate(CAPTIONS, block_size=4)
    assert sum(len(each.token_ids) for each in results) > sum(each.passes for each in results)
    assert generator.graphs_recorded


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
