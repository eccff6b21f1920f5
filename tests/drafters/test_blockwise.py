"""Blockwise Decoding: trained by the real fairseq-train, and as a drafter."""

import json
from functools import partial

import pytest
import torch
from fairseq_tools import (
    CAPTIONS,
    PLUGIN,
    SHIPPED,
    VERIFIER,
    assert_same,
    generate,
    tokens_per_pass,
    train,
)
from hypothesis import given
from hypothesis import strategies as st
from tiny import SENTENCES

import specdec
from specdec import SpecDecError
from specdec.cli.main import main
from specdec.drafters.attached.teacher import Teacher
from specdec.drafters.blockwise import tokens_ahead
from specdec.loaders.opening import open_hugging_face
from specdec.model.backend import Backend

BLOCKWISE = [*PLUGIN, "--verifier", VERIFIER, "--arch", "blockwise", "--criterion", "blockwise"]


@pytest.fixture(scope="module")
def distilled(captions_bin, tmp_path_factory):
    folder = tmp_path_factory.mktemp("distilled") / "data"
    flags = ["--data-bin", captions_bin, "-o", folder, "--device", "cpu"]
    assert not main(["distill", *map(str, [VERIFIER, *flags])])
    return folder


@pytest.fixture(scope="module")
def trained(distilled, tmp_path_factory):
    """Heads that have half learnt the captions by heart, and their last validation."""
    folder = tmp_path_factory.mktemp("blockwise")
    flags = ["--block-size", 4, "--lr", 0.003, "--max-epoch", 40]
    flags += ["--validate-interval", 40, "--save-interval", 40]
    return folder / "checkpoint_last.pt", train(distilled, folder, *BLOCKWISE, *flags)[-1]


def test_validation_counts_the_passes_of_decoding(trained):
    heads, validation = trained
    ours = generate(
        SHIPPED, VERIFIER, *PLUGIN, "--drafter", heads, "--block-size=4", "--print-step"
    )
    assert_same(ours, generate(SHIPPED, VERIFIER))
    assert 1.5 < tokens_per_pass(ours) < 4.5
    assert float(validation["valid_tokens_per_pass"]) == round(tokens_per_pass(ours), 3)


@pytest.mark.parametrize("dtype", ["float32", "int8", "bfloat16"])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"block_size": 3},
        {"block_size": 4, "beam": 3},
        {"sample": True, "seed": 1, "block_size": 2},
    ],
)
def test_it_changes_no_token(trained, dtype, options):
    search = {name: value for name, value in options.items() if name != "block_size"}
    load = partial(specdec.load, VERIFIER, dtype=dtype, device="cpu")
    plain = load(drafter="none").generate(CAPTIONS, **search)
    drafted = load(drafter=trained[0]).generate(CAPTIONS, **options)
    assert [each.token_ids for each in drafted] == [each.token_ids for each in plain]
    if "block_size" in options:
        assert sum(each.passes for each in drafted) < sum(each.passes for each in plain)


def test_its_graph_drafts_the_same(trained, monkeypatch):
    monkeypatch.setenv("SPECDEC_NATIVE", "0")
    outputs = []
    for in_graphs in "01":
        monkeypatch.setenv("SPECDEC_STATIC", in_graphs)
        generator = specdec.load(VERIFIER, drafter=trained[0], device="cpu")
        results = generator.generate(CAPTIONS, block_size=3, batch_size=3)
        outputs.append([(each.token_ids, each.passes) for each in results])
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize("family", ["t5", "bart", "marian"])
def test_training_reads_states_with_the_verifiers_output_layer(family, tiny):
    checkpoint = open_hugging_face(str(tiny(family)))
    states = torch.randn(3, checkpoint.config.width)
    expected = checkpoint.load_model(Backend.choose("cpu")).logits(states)
    torch.testing.assert_close(
        Teacher(checkpoint, 0).logits(states), expected, atol=1e-4, rtol=1e-4
    )


@given(st.lists(st.lists(st.integers(0, 9), min_size=1, max_size=6), min_size=1), st.integers(1, 7))
def test_tokens_ahead_equals_a_loop(targets, size):
    expected = [(own[i + 1 :] + [-1] * size)[:size] for own in targets for i in range(len(own))]
    assert tokens_ahead([torch.tensor(own) for own in targets], size).tolist() == expected


def test_mistakes_in_decoding(trained, tiny, tmp_path):
    heads = trained[0]
    with pytest.raises(SpecDecError, match="more than the 4 tokens"):
        specdec.load(VERIFIER, drafter=heads).generate(CAPTIONS, block_size=5)
    with pytest.raises(SpecDecError, match="another vocabulary"):
        specdec.load(tiny("t5"), drafter=heads).generate(SENTENCES)
    with pytest.raises(SpecDecError, match="cannot verify"):
        specdec.load(heads)

    content = torch.load(heads, weights_only=False)
    spare = content["model"] | {"drafter.gate.weight": torch.ones(4)}
    torch.save(content | {"model": spare}, tmp_path / "spare.pt")
    with pytest.raises(SpecDecError, match="do not fit its settings"):
        specdec.load(VERIFIER, drafter=tmp_path / "spare.pt").generate(CAPTIONS, block_size=2)

    settings = content["cfg"]["model"]
    record = json.loads(settings.blockwise_drafter)
    for change, message in [
        ({"format_version": 2}, "upgrade specdec"),
        ({"config": {}}, "are damaged"),
        ({"config": record["config"] | {"block_size": 5}}, "do not fit its settings"),
    ]:
        settings.blockwise_drafter = json.dumps(record | change)
        torch.save(content, tmp_path / "changed.pt")
        with pytest.raises(SpecDecError, match=message):
            specdec.load(VERIFIER, drafter=tmp_path / "changed.pt").generate(CAPTIONS, block_size=2)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--criterion", "glancing"], "--arch blockwise and --criterion blockwise need each other"),
        (["--decoder-ffn-embed-dim", 0], "describe no drafter"),
        (["--verifier", ""], "--verifier MODEL"),
    ],
)
def test_mistakes_in_training(flags, message, distilled, tmp_path):
    with pytest.raises(SpecDecError, match=message):
        train(distilled, tmp_path, *BLOCKWISE, "--max-update", 1, *flags)


def test_a_long_run_returns_its_freed_memory(distilled, tmp_path, monkeypatch):
    releases = []
    monkeypatch.setattr("fairseq_plugins.task.release_freed_memory", lambda: releases.append(1))
    flags = ["--max-update", 50, "--max-tokens", 64, "--lr", 0.003]
    train(distilled, tmp_path, *BLOCKWISE, *flags, "--no-save", "--disable-validation")
    assert len(releases) == 2


def test_a_run_cannot_go_on_with_other_heads(trained, distilled, tmp_path):
    with pytest.raises(SpecDecError, match=r"does not fit these flags.*--block-size"):
        train(distilled, tmp_path, *BLOCKWISE, "--restore-file", trained[0])
