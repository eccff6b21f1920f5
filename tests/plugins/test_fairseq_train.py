"""Training a Spec-Drafter with the real fairseq-train, and averaging its checkpoints."""

import random

import pytest
import torch
from fairseq_tools import (
    CAPTIONS,
    DRAFTER,
    PLUGIN,
    TINY,
    VERIFIER,
    assert_same,
    binarize,
    generate,
    random_model,
    run,
    train,
    validations,
)
from tiny import DATA, SENTENCES
from torchrun import PROGRAMS, in_two_processes

import specdec
from specdec import SpecDecError

SMALL = [*PLUGIN, "--arch", "spec_drafter_small", "--criterion", "glancing"]


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    """Each letter becomes its capital."""
    draw = random.Random(0)
    lines = [" ".join(draw.choices("abcdefgh", k=draw.randint(5, 9))) for _ in range(300)]
    texts = {"x": lines, "y": [line.upper() for line in lines]}
    return binarize(tmp_path_factory.mktemp("toy"), texts)


def weights(path):
    return torch.load(path)["model"]


def test_the_drafter_learns_and_the_best_checkpoint_is_kept(toy, tmp_path):
    # The authors' masks, which suit a task in which only the position matters.
    flags = """--arch block --src-embedding-copy --scale-embedding --activation-fn relu
        --encoder-normalize-before --decoder-normalize-before --encoder-attention-heads 4
        --encoder-layers 1 --decoder-layers 1 --encoder-embed-dim 32 --encoder-ffn-embed-dim 64
        --dropout 0 --block-size 4 --lr 0.01 --max-tokens 400
        --max-epoch 24 --validate-interval 3 --save-interval 3"""
    log = train(toy, tmp_path, *SMALL, *flags.split())
    yields = [float(row["valid_tokens_per_pass"]) for row in log]
    assert yields[-1] > yields[0] + 1
    assert torch.load(tmp_path / "checkpoint_best.pt")["extra_state"]["val_loss"] == max(yields)


def test_two_processes_train_and_resume(toy, tmp_path):
    command = ["--no-python", PROGRAMS / "fairseq-train", toy, *SMALL, *TINY]
    command += ["--cpu", "--distributed-world-size", 2, "--distributed-backend", "gloo"]
    command += ["--ddp-backend", "legacy_ddp", "--optimizer", "adam", "--lr", 0.01]
    command += ["--batch-size", 64, "--num-workers", 0, "--log-format", "json"]
    logs = []
    for epochs in (1, 2):
        done = in_two_processes(*command, "--save-dir", tmp_path, "--max-epoch", epochs)
        assert done.returncode == 0, done.stderr
        logs += validations(done.stdout)
    # Five batches of 64 make three updates of two.
    assert [row["valid_num_updates"] for row in logs] == ["3", "6"]
    assert float(logs[1]["valid_loss"]) < float(logs[0]["valid_loss"])


@pytest.mark.parametrize(
    ("arch", "encoder", "decoder"), [("spec_drafter_6_6", 6, 6), ("spec_drafter_12_2", 12, 2)]
)
def test_the_published_sizes_train(arch, encoder, decoder, toy, tmp_path):
    narrow = [flag for flag in TINY if "layers" not in flag]
    flags = ["--arch", arch, "--max-update", 1, "--disable-validation", "--cpu-bf16"]
    train(toy, tmp_path, *SMALL, *narrow, *flags)
    names = weights(tmp_path / "checkpoint_last.pt")
    for stack, layers in (("encoder", encoder), ("decoder", decoder)):
        assert sum(stack in name and name.endswith("up.weight") for name in names) == layers


@pytest.mark.parametrize("way", ["--init-encoder-from", "--restore-file"])
def test_the_encoder_starts_from_the_verifier(way, captions_bin, tmp_path):
    content = torch.load(VERIFIER)
    if way == "--restore-file":  # as the authors do it
        content["model"] = {k: v for k, v in content["model"].items() if k.startswith("encoder")}
    torch.save(content, tmp_path / "start.pt")
    flags = ["--max-update", 1, "--lr", 0, "--reset-optimizer", "--disable-validation"]
    train(captions_bin, tmp_path, *SMALL, *flags, way, tmp_path / "start.pt")

    drafter, verifier = weights(tmp_path / "checkpoint_last.pt"), content["model"]
    for ours, theirs in [
        ("encoder.embedding", ["embed_tokens"]),
        ("output", ["embed_tokens"]),
        ("encoder.layers.2.self_attention.qkv", [f"layers.2.self_attn.{p}_proj" for p in "qkv"]),
        ("encoder.final_norm", ["layer_norm"]),
    ]:
        expected = torch.cat([verifier[f"encoder.{name}.weight"] for name in theirs])
        assert torch.equal(drafter[f"drafter.{ours}.weight"], expected.float())


def test_the_decoder_starts_from_evenly_spaced_layers(captions_bin, tmp_path):
    flags = ["--max-update", 1, "--lr", 0, "--disable-validation", "--init-decoder"]
    train(captions_bin, tmp_path, *SMALL, *flags, "--init-encoder-from", VERIFIER)
    drafter, verifier = weights(tmp_path / "checkpoint_last.pt"), weights(VERIFIER)
    for ours, theirs in [(0, 1), (1, 3)]:
        expected = verifier[f"decoder.layers.{theirs}.fc1.weight"].float()
        assert torch.equal(
            drafter[f"drafter.decoder.layers.{ours}.feed_forward.up.weight"], expected
        )


def test_a_drafter_for_t5_whose_eos_is_fairseqs_pad(tiny, command, tmp_path):
    """It learns its few examples by heart, so decoding shows that it saw the real ids."""
    texts, data = tmp_path / "texts", tmp_path / "data"
    texts.write_text("\n".join(SENTENCES[:4]))
    rules = {"max_new_tokens": 8, "forced_eos_token_id": 1}
    flags = ["-i", texts, "--valid", texts, "--max-new-tokens", 8, "--forced-eos-token-id", 1]
    assert command("distill", tiny("t5"), *flags, "-o", data)[0] == 0
    flags = ["--max-epoch", 60, "--save-interval", 60, "--validate-interval", 60, "--lr", 0.01]
    [figures] = train(data, tmp_path, *SMALL, *TINY, *flags, "--dropout", 0, "--prefixes", 8)

    drafter = tmp_path / "checkpoint_last.pt"
    results = specdec.load(tiny("t5"), drafter=drafter).generate(
        SENTENCES[:4], block_size=8, **rules
    )
    greedy = specdec.load(tiny("t5"), drafter="none").generate(SENTENCES[:4], **rules)
    assert [result.token_ids for result in results] == [result.token_ids for result in greedy]
    per_pass = sum(len(r.token_ids) for r in results) / sum(r.passes for r in results)
    assert per_pass == pytest.approx(float(figures["valid_tokens_per_pass"]), abs=1e-3)
    assert per_pass > 3


def test_validation_uses_the_verifiers_outputs(captions_bin, command, tmp_path):
    command("distill", VERIFIER, "--data-bin", captions_bin, "-o", tmp_path / "data")
    [figures] = train(tmp_path / "data", tmp_path, *SMALL, *TINY, "--max-epoch", 1, "--lr", 1e-3)
    outputs = specdec.load(VERIFIER).generate(CAPTIONS)
    assert float(figures["valid_wpb"]) * len(CAPTIONS) / float(figures["valid_bsz"]) == sum(
        len(output.token_ids) for output in outputs
    )


def test_fairseq_validate(captions_bin):
    flags = ["--path", DRAFTER, *PLUGIN, "--cpu", "--batch-size", 16, "--log-format", "json"]
    flags += ["--num-workers", 0, "--model-overrides", repr({"data": str(captions_bin)})]
    assert "tokens_per_pass" in run("validate", captions_bin, *flags).splitlines()[-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--arch", "transformer"], "train a verifier with --task translation"),
        (["--criterion", "cross_entropy"], "--criterion glancing"),
        (["--beta", 3], "--beta has no use in training"),
        (["--decoder-embed-dim", 64], "must be equal"),
        (["--encoder-attention-heads", 5], "cannot have 5 heads"),
        (["--share-all-embeddings"], "joined dictionary"),
        (["--init-encoder-from", VERIFIER], "cannot start from"),
        (["--init-decoder"], "needs --init-encoder-from"),
        (["--glancing-ratio", 0.1], "--glancing-drop"),
        (["--task", "translation"], "--task specdec"),
        (["--task", "translation_lev_modified", "--noise", "full_mask"], "--noise full_mask"),
    ],
)
def test_mistakes(flags, message, toy, tmp_path):
    with pytest.raises(SpecDecError, match=message):
        train(toy, tmp_path, *SMALL, "--max-update", 1, *flags)


def test_averaging(toy, command, tmp_path):
    flags = ["--arch", "transformer", "--share-decoder-input-output-embed"]
    first, second = (random_model(toy, tmp_path / s, *flags, "--seed", s) for s in "12")
    mean = tmp_path / "mean.pt"
    assert command("average", first, second, "-o", mean, "--dtype", "float16")[0] == 0
    averaged, key = weights(mean), "decoder.embed_tokens.weight"
    assert torch.equal(averaged[key], ((weights(first)[key] + weights(second)[key]) / 2).half())
    assert averaged[key].data_ptr() == averaged["decoder.output_projection.weight"].data_ptr()
    assert mean.stat().st_size < first.stat().st_size / 2
    short = ["--max-len-b", 3, "--distributed-world-size", 9, "--batch-size", 8]
    assert_same(generate(toy, mean, *short, *PLUGIN), generate(toy, mean, *short))

    before = mean.read_bytes()
    for inputs, message in [
        ([first, VERIFIER], "different models"),
        ([first, mean], "would be lost"),
        ([DATA / "captions.en"], "captions.en"),
    ]:
        code, _, error = command("average", *inputs, "-o", mean)
        assert (code, message in error) == (2, True), error
    assert mean.read_bytes() == before
    assert not list(tmp_path.glob("*.partial"))
