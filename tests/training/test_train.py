"""`specdec train`, and the attached drafter in the real fairseq-train."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from fairseq_tools import PLUGIN, ROOT, VERIFIER, assert_same, generate, tokens_per_pass, train
from filelock import FileLock
from reference import Reference
from safetensors.torch import load_file, save_file
from tiny import ARTICLE, DATA, SENTENCES
from torchrun import in_two_processes

import specdec
from fairseq_plugins.optimization import FairseqMuon, MuonConfig, TimedConfig, TimedSchedule
from specdec import SpecDecError
from specdec.drafters.attached.checkpoint import starting_points_for
from specdec.drafters.attached.teacher import update_vocabulary
from specdec.io.reading import LineReader
from specdec.loaders.opening import open_verifier
from specdec.options import Options
from specdec.training.distillation.folder import open_teacher, stored_states
from specdec.training.pipeline.plan import Text, make_plan, write_sample
from specdec.training.pipeline.trainer import Distilled
from specdec.training.pipeline.trial import Trial, advice

ATTACHED = [*PLUGIN, "--arch", "attached_drafter", "--criterion", "anchored"]
LINES = [*SENTENCES, *(sentence[:60] for sentence in ARTICLE.split(". "))]
BRIEF = ["--max-new-tokens", 12, "--minutes", 10, "--device", "cpu"]


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.en").write_text("\n".join([*LINES[:3], "", *LINES[3:]]), "utf-8")
    return tmp_path / "text.en"


def assert_it_has_learnt(model, drafter, **options):
    """A random model's outputs can only be learnt by heart, so these are the training lines."""
    options |= {"max_new_tokens": 12}
    greedy, drafted = (
        specdec.load(model, drafter=name).generate(LINES[1:13], batch_size=1, **options)
        for name in ("none", drafter)
    )
    assert [r.token_ids for r in drafted] == [r.token_ids for r in greedy]
    assert sum(len(r.token_ids) for r in drafted) > 2 * sum(r.passes for r in drafted)


def test_marian_goes_on_after_a_kill(command, tiny, text, tmp_path):
    model, output = tiny("marian-separate"), tmp_path / "a drafter"
    more = "--max-update 60 --max-sentences 11 --save-interval-updates 10 --lr 0.02"
    flags = [model, "-i", text, "-o", output, *BRIEF, "--fairseq-args", more]
    checkpoints = output / "work" / "checkpoints"
    with subprocess.Popen([sys.executable, "-m", "specdec", "train", *map(str, flags)]) as first:
        while not list(checkpoints.glob("checkpoint_*_20.pt")):
            assert first.poll() is None
            time.sleep(0.01)
        first.send_signal(signal.SIGKILL)
    assert "is unfinished" in command("generate", model, "--drafter", output, "-i", text)[2]
    assert "another --prefix" in command("train", *flags, "--prefix", "x")[2]
    with FileLock(output / "work" / ".lock0of1"):
        assert "another run is writing" in command("train", *flags)[2]
    (checkpoints / "checkpoint_last.pt").write_bytes(b"PK cut short")
    torch.save({}, checkpoints / "crash.pt")

    code, out, err = command("train", *flags)
    assert code == 0, err
    assert "distilling" not in err
    assert 20 < int(re.search(r"update (\d+)", err)[1]) <= 60  # its child died with it
    assert re.search(r"\d\.\d\d tokens per pass and \d+\.\d\dx the speed", out)
    assert sorted(os.listdir(output)) == ["README.md", "config.json", "model.safetensors"]
    card = (output / "README.md").read_text("utf-8")
    assert all(part in card for part in (out.split(": ")[1].strip(), "--input text.en", more))
    assert str(tmp_path) not in card + (output / "config.json").read_text()
    assert_it_has_learnt(model, output)
    assert "holds a finished model" in command("train", *flags)[2]


def test_nllb_under_torchrun(tiny, text, tmp_path):
    languages = {"source_lang": "eng_Latn", "target_lang": "deu_Latn"}
    launch = ["-m", "specdec", "train", tiny("nllb"), "-i", text, *BRIEF]
    launch += ["-o", tmp_path / "out", "--source-lang", "eng_Latn", "--target-lang", "deu_Latn"]
    launch += ["--batch-size", 8, "--keep-work", "--no-keep-states", "--fairseq-args"]
    launch += ["--max-update 30 --max-tokens 500 --lr 0.02 --warmup-updates 2"]
    done = in_two_processes(*launch)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("tokens per pass") == 1
    assert "training on 2 devices" in (tmp_path / "out" / "work" / "train0.log").read_text()
    assert not (tmp_path / "out" / "work" / "distilled" / "states").exists()
    assert_it_has_learnt(tiny("nllb"), tmp_path / "out", **languages)


def test_it_goes_on_from_a_trained_drafter(command, tmp_path):
    shipped, output = ROOT / "checkpoints" / "t5-small.en-de", tmp_path / "out"
    flags = ["google-t5/t5-small", "-i", DATA / "captions.en", "-o", output, *BRIEF]
    flags += ["--prefix", "translate English to German: ", "--start-from", shipped]
    code, _, err = command("train", *flags, "--fairseq-args=--decoder-layers 1")
    assert (code, "--start-from keeps its drafter's sizes" in err) == (2, True)
    assert "another --start-from" in command("train", *flags[:-2])[2]

    code, _, err = command("train", *flags)
    assert code == 0, err
    # Eleven lines could not teach a new drafter this.
    assert float(re.findall(r"update \d+: ([\d.]+)", err)[-1]) > 1.5
    old, new = (load_file(each / "model.safetensors") for each in (shipped, output))
    change = (new["places.weight"] - old["places.weight"]).norm() / old["places.weight"].norm()
    assert 0 < change < 0.05
    assert "--start-from t5-small.en-de" in (output / "README.md").read_text("utf-8")


def save_wider_t5_small(folder, extra=64):
    """It translates as t5-small does, but its residual stream starts with features that stay 0."""
    theirs = Reference("google-t5/t5-small")
    config, weights = theirs.model.config, {}
    for key, weight in theirs.model.state_dict().items():
        if "layer_norm" in key:
            weights[key] = F.pad(weight * (512 / (512 + extra)) ** 0.5, (extra, 0))
        elif key.endswith((".o.weight", ".wo.weight")):
            weights[key] = F.pad(weight, (0, 0, extra, 0))
        elif "relative_attention_bias" in key:
            weights[key] = weight
        elif "embed_tokens" not in key and "lm_head" not in key:
            weights[key] = F.pad(weight, (extra, 0))
    config.d_model += extra
    for part in (config, theirs.tokenizer):
        part.save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")


def test_a_drafter_carries_over_to_a_verifier_of_another_width(command, tmp_path):
    model, output = tmp_path / "wide", tmp_path / "out"
    save_wider_t5_small(model)
    flags = [model, "-i", DATA / "captions.en", "-o", output, *BRIEF]
    flags += ["--prefix", "translate English to German: ", "--start-from", "t5-small.en-de"]
    code, _, err = command("train", *flags, "--fairseq-args=--max-update 1 --lr 1e-9")
    assert code == 0, err
    config = json.loads((output / "config.json").read_text())
    assert (config["model"]["verifier_width"], config["verifier"]["name"]) == (576, "wide")

    lines = (DATA / "captions.en").read_text("utf-8").splitlines()
    options = {"prefix": "translate English to German: ", "max_new_tokens": 12, "block_size": 7}
    before, after = (
        sum(r.passes for r in specdec.load(name, drafter=drafter).generate(lines, **options))
        for name, drafter in (("google-t5/t5-small", "t5-small.en-de"), (model, output))
    )
    assert after < 1.2 * before < 7 * len(lines)

    # The new drafter names its verifier by the folder's name, which is not to be found from here.
    flags = ["google-t5/t5-small", "-i", DATA / "captions.en", "-o", tmp_path / "back", *BRIEF]
    code, _, err = command("train", *flags, "--start-from", output)
    assert (code, "its verifier wide must open" in err) == (2, True)


def test_frequent_new_tokens_replace_the_rarest_unused_ones():
    model = Namespace(
        vocabulary=torch.tensor([1, 2, 3, 4]), vocabulary_bias=torch.tensor([-2.0, 3.0, -1.0, 0.5])
    )
    update_vocabulary(model, counts=torch.tensor([1, 1, 0, 0, 0, 0, 7]))
    assert model.vocabulary.tolist() == [1, 2, 4, 6]
    assert model.vocabulary_bias[:3].tolist() == [-2.0, 3.0, 0.5]
    assert model.vocabulary_bias.isfinite().all()


@pytest.mark.parametrize(
    ("trial", "spare_lines", "said", "unsaid"),
    [
        (Trial(2, 1.01, 0.9), 0, ["rough", "does not pay", "more text", "from mine"], "--minutes"),
        (Trial(50, 1.4, 1.0), 9000, ["more --minutes", "9,000 lines"], "rough"),
        (Trial(50, 1.4, 1.0), None, ["Distill more"], "rough"),
        (Trial(50, 3.4, 0.8), 0, ["does not pay", "guesses well"], "more text"),
        (Trial(5, 3.4, 1.5), 0, ["rough"], "pay"),
    ],
)
def test_advice(trial, spare_lines, said, unsaid):
    text = " ".join(advice(trial, 38, spare_lines, ["mine"]))
    assert all(part in text for part in said)
    assert unsaid not in text


def test_advice_names_a_verifiers_own_drafter_or_those_with_its_vocabulary():
    def named(model):
        return starting_points_for(open_verifier(model))

    assert named("google-t5/t5-small") == ["t5-small.en-de"]
    assert named("google/flan-t5-small") == ["t5-base.en-de", "t5-small.en-de"]
    assert named(VERIFIER) == []


def test_a_fairseq_verifier_with_no_stored_states(command, captions_bin, tmp_path):
    data, folder = tmp_path / "data", tmp_path / "run"
    assert command("distill", VERIFIER, "--data-bin", captions_bin, "-o", data)[0] == 0
    record = json.loads((data / "distill.json").read_text())
    del record["verifier"], record["start_token"]  # they are optional
    (data / "distill.json").write_text(json.dumps(record))
    flags = [*ATTACHED, "--verifier", VERIFIER, "--cpu-bf16", "--optimizer", "muon", "--lr", 0.01]
    flags += ["--decoder-embed-dim", 32, "--max-update", 20, "--lr-scheduler", "timed"]
    [log] = train(data, folder, *flags, "--save-interval", 99, "--validate-interval", 99)
    assert float(log["valid_tokens_per_pass"]) > 2

    stored = torch.load(folder / "checkpoint_last.pt")
    vocabulary = len(open_verifier(VERIFIER).dictionaries()[1])
    moments = stored["last_optimizer_state"]["state"].values()
    tensors = [*stored["model"].values(), *(state["mean"] for state in moments)]
    assert not any(vocabulary in tensor.shape for tensor in tensors)
    assert sum(tensor.numel() for tensor in stored["model"].values()) < 150_000

    drafter = ["--drafter", folder / "checkpoint_last.pt", "--block-size", 8, "--print-step"]
    drafted = generate(captions_bin, VERIFIER, *PLUGIN, *drafter)
    assert_same(drafted, generate(captions_bin, VERIFIER))
    assert tokens_per_pass(drafted) > 2
    with pytest.raises(SpecDecError, match="cannot verify"):
        specdec.load(folder / "checkpoint_last.pt")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "trained with --verifier MODEL"),
        (["--verifier", VERIFIER, "--criterion", "glancing"], "need each other"),
        (["--verifier", VERIFIER, "--decoder-embed-dim", 30], "describe no drafter"),
    ],
)
def test_mistakes_in_fairseq_train(flags, message, captions_bin, tmp_path):
    with pytest.raises(SpecDecError, match=message):
        train(captions_bin, tmp_path, *ATTACHED, *flags)


def test_stored_states_are_the_verifiers(command, tiny, text, tmp_path):
    """mBART starts from its target language, which the recomputed states must do too."""
    model, folder = tiny("mbart"), tmp_path / "data"
    flags = ["--source-lang", "en_XX", "--target-lang", "de_DE", "--max-new-tokens", 12]
    flags += ["--keep-states", "--part-size", 4, "--drafter", "copy", "--batch-size", 3]
    assert command("distill", model, "-i", text, "-o", folder, *flags)[0] == 0
    data = Distilled(folder)
    teacher = open_teacher(str(model), folder, data.dictionaries)
    states = stored_states(folder, "train", data.lines, teacher)
    [(sources, targets)] = data.train
    for index in (0, 2, 4, data.lines - 1):
        source, target = [torch.tensor(sources[index])], [torch.tensor(targets[index])]
        stored = teacher.batch(
            source, target, [states.read(index, len(source[0]) + len(target[0]))]
        )
        computed = teacher.batch(source, target, None)
        torch.testing.assert_close(vars(stored), vars(computed), rtol=0.01, atol=1e-3)
    assert not states.read(3, 2).any()  # the blank line

    other = open_teacher(str(tiny("mbart", seed=1)), folder, data.dictionaries)
    assert stored_states(folder, "train", data.lines, other) is None
    os.truncate(folder / "states" / "train.0.bin", 100)
    with pytest.raises(SpecDecError, match=r"train\.0\.bin is damaged"):
        states.read(0, 10)


def test_the_schedule_ends_with_the_time_across_a_restart(monkeypatch):
    def started():
        optimizer = FairseqMuon(MuonConfig(lr=[1.0]), [torch.zeros(1)])
        settings = {"lr": [1.0], "max_update": 1000, "stop_time_hours": 1.0}
        return TimedSchedule(TimedConfig(warmup_updates=3, decay_share=0.5, **settings), optimizer)

    now = 0
    monkeypatch.setattr("fairseq_plugins.optimization.time", Namespace(monotonic=lambda: now))
    schedule = started()
    assert [schedule.step_update(n) for n in (0, 1, 3, 500, 750)] == [0.25, 0.5, 1, 1, 0.5]
    now = 1800
    saved = schedule.state_dict()
    now = 50_000
    schedule = started()
    schedule.load_state_dict(saved)
    now += 900
    assert schedule.step_update(10) == 0.5
    now += 1000
    assert schedule.step_update(11) == 0


def test_the_plan_fits_the_time_and_samples_the_whole_file(tiny, tmp_path):
    (tmp_path / "long").write_text("".join(f"line {n}\n\n" for n in range(20_000)))
    generator = specdec.load(tiny("t5"), drafter="none", device="cpu")
    with LineReader(str(tmp_path / "long")) as reader:
        text = Text(reader, generator.checkpoint)
        plan = make_plan(text, generator, Options(max_new_tokens=8), seconds=1, processes=1)
        assert plan.lines == max(int(0.6 / plan.seconds_a_line), 4) < text.count == 20_000
        write_sample(text, None, 100, tmp_path / "train", tmp_path / "valid")
    train, valid = ((tmp_path / name).read_text().splitlines() for name in ("train", "valid"))
    assert len(valid) == 5
    assert sorted(train + valid) == sorted(f"line {n}" for n in range(199, 20_000, 200))


def test_a_full_disk_is_noticed_first(command, tiny, text, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Namespace(free=1000))
    code, _, err = command("train", tiny("t5"), "-i", text, "-o", tmp_path / "out", *BRIEF)
    assert (code, "--no-keep-states" in err) == (2, True)
    assert not (tmp_path / "out" / "work" / "distilled").exists()

    # Nothing was made, so other flags may use the folder.
    flags = ["-i", text, "-o", tmp_path / "out", *BRIEF, "--max-source-tokens", 500]
    assert "--no-keep-states" in command("train", tiny("t5"), *flags)[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--minutes", 0], "--minutes must be"),
        (["--minutes", "nan"], "--minutes must be"),
        (["--fairseq-args", "'"], "cannot read --fairseq-args"),
        (["--distilled", "."], "--input is for text"),
        (["--start-from", "copy"], "takes an attached drafter"),
        (["--start-from", "t5-small.en-de"], "t5-small.en-de has another vocabulary"),
        (["--beta", 2], "unrecognized arguments"),
        (["-i", "blank"], "has only blank lines"),
        (["-i", "one"], "none to hold out"),
        (["-i", os.devnull], "can be read only once"),
        (["-o", "12:30"], "would split the path"),
        (["-o", "."], "holds other files"),
        (["-o", "one"], "cannot write to one"),
    ],
)
def test_mistakes(flags, message, command, tiny, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("blank").write_text(" \n\n")
    Path("one").write_text("One line.\n")
    code, _, err = command("train", tiny("t5"), "-i", text, "-o", "out", *BRIEF, *flags)
    assert (code, err.count("\n")) == (2, 1)
    assert message in err


def test_a_failure_of_fairseqs_is_one_line_and_loses_nothing(command, tiny, text, tmp_path):
    data, output = tmp_path / "data", tmp_path / "out"
    assert command("distill", tiny("t5"), "-i", text, "-o", data, "--max-new-tokens", 5)[0] == 0
    flags = ["--distilled", data, "-o", output]
    assert "another vocabulary" in command("train", tiny("bart"), *flags)[2]
    code, _, err = command("train", tiny("t5", seed=1), *flags, "--fairseq-args=--place-decay=2")
    assert code == 2
    assert "holds the outputs of another model" in err
    assert "fairseq-train failed: --place-decay must be" in err.splitlines()[-1]
    assert json.loads((data / "distill.json").read_text())["finished"]
