"""`specdec train`, from text to a drafter that `auto` finds."""

import json
import os
import re
import shutil
import signal
import stat
import subprocess
import sys
import time
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from filelock import FileLock
from reference import Reference
from safetensors.torch import load_file, save_file
from tiny import ARTICLE, DATA, SENTENCES
from torchrun import in_two_processes

import specdec
from specdec import SpecDecError
from specdec.drafters.attached.teacher import update_vocabulary
from specdec.io.reading import LineReader
from specdec.loaders.opening import open_verifier
from specdec.options import Options
from specdec.resuming.parts import Shard
from specdec.training.attached import trainer
from specdec.training.attached.building import new_drafter
from specdec.training.attached.examples import Examples
from specdec.training.attached.saving import Saved
from specdec.training.attached.settings import Settings, Sizes
from specdec.training.distillation.folder import stored_states, teacher_for
from specdec.training.pipeline.distilled import Distilled
from specdec.training.pipeline.plan import distilling_share, make_plan, write_sample
from specdec.training.pipeline.starting import related_start
from specdec.training.pipeline.text import LinesText
from specdec.training.pipeline.trial import Trial, advice

T5, SHIPPED = "google-t5/t5-small", DATA.parent / "checkpoints" / "t5-small.en-de"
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


def test_marian_goes_on_after_a_kill_and_auto_finds_it(command, tiny, text, home):
    model = tiny("marian-separate")
    more = "--max-sentences 11 --max-update 60 --save-interval-updates 10"
    flags = [model, "-i", text, "--valid", text, *BRIEF, "--lr", 0.02, *more.split()]
    output = home / model.name
    checkpoints = output / "work" / "checkpoints"
    program = "import sys; sys.modules['fairseq'] = None; import specdec.cli.main as m; m.main()"
    with subprocess.Popen([sys.executable, "-c", program, "train", *map(str, flags)]) as first:
        while not all((checkpoints / name).exists() for name in ("earlier.pt", "newest.pt")):
            assert first.poll() is None
            time.sleep(0.01)
        first.send_signal(signal.SIGKILL)
    assert re.search(f"{model.name} +unfinished", command("drafters")[1])
    assert "is unfinished" in command("generate", model, "--drafter", output, "-i", text)[2]
    assert f"drafters remove {model.name}" in command("train", *flags, "--max-new-tokens", 9)[2]
    assert "another --glosses" in command("train", *flags, "--glosses", 3)[2]
    with FileLock(output / "work" / ".lock0of1"):
        assert "another run is writing" in command("train", *flags)[2]
        assert "another run is writing" in command("drafters", "remove", model.name)[2]
    (checkpoints / "newest.pt").write_bytes(b"PK cut short")

    code, out, err = command("train", *flags)
    assert code == 0, err
    assert "distilling" not in err
    assert 10 <= int(re.search(r"from update (\d+)", err)[1]) < 60
    assert re.search(r"\d\.\d\d tokens per pass and \d+\.\d\dx the speed.* 20 held-out", out)
    assert sorted(os.listdir(output)) == ["README.md", "config.json", "model.safetensors"]
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    card = (output / "README.md").read_text("utf-8")
    assert all(part in card for part in (out.split(": ")[1].strip(), "--input text.en", more))
    assert str(text.parent) not in card + (output / "config.json").read_text()
    assert_it_has_learnt(model, model.name)
    summary = command("generate", model, "-i", text, *BRIEF[:2], "--block-size", 11)[2]
    assert f"drafted by {model.name} in" in summary
    assert float(re.search(r"([\d.]+) tokens per pass", summary)[1]) > 3.3

    assert "holds a finished model" in command("train", *flags, "-o", output)[2]
    assert command("train", *flags, "--max-update", 1)[1].startswith(f"{model.name}.2: ")


def test_nllb_under_torchrun(tiny, text, tmp_path):
    languages = {"source_lang": "eng_Latn", "target_lang": "deu_Latn"}
    launch = ["-m", "specdec", "train", tiny("nllb"), "-i", text, "--valid", text, *BRIEF]
    launch += ["-o", tmp_path / "out", "--source-lang", "eng_Latn", "--target-lang", "deu_Latn"]
    launch += ["--batch-size", 8, "--keep-work", "--no-keep-states", "--max-sentences", 17]
    launch += ["--max-tokens", 5000]
    done = in_two_processes(*launch, "--max-update", 30, "--lr", 0.02, "--warmup-updates", 2)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("tokens per pass") == 1
    # The 34 lines are two batches, and each process takes one of them.
    assert "epoch 30.0" in done.stderr
    assert not (tmp_path / "out" / "work" / "distilled" / "states").exists()
    assert_it_has_learnt(tiny("nllb"), tmp_path / "out", **languages)


def test_it_goes_on_from_a_trained_drafter(command, tmp_path, home):
    output = tmp_path / "out"
    flags = [T5, "-i", DATA / "captions.en", "-o", output, *BRIEF]
    flags += ["--prefix", "translate English to German: ", "--start-from", SHIPPED]
    code, _, err = command("train", *flags, "--decoder-layers", 1)
    assert (code, "--start-from keeps its drafter's sizes" in err) == (2, True)

    code, _, err = command("train", *flags)
    assert code == 0, err
    # Nine lines could not teach a new drafter this.
    assert float(re.findall(r"update \d+: ([\d.]+)", err)[-1]) > 1.5
    old, new = (load_file(each / "model.safetensors") for each in (SHIPPED, output))
    change = (new["places.weight"] - old["places.weight"]).norm() / old["places.weight"].norm()
    assert 0 < change < 0.05
    assert "--start-from t5-small.en-de" in (output / "README.md").read_text("utf-8")
    assert not home.parent.exists()


def test_for_a_new_language_it_takes_a_shipped_drafters_layers_alone(command, home):
    flags = [T5, "-i", DATA / "guide.md", "--target-lang", "fr", *BRIEF]
    code, out, err = command("train", *flags, "--max-update", 1, "--lr", 1e-9)
    assert code == 0, err
    assert out.startswith("t5-small.en-fr: ")
    assert "starting from the shipped drafter t5-small.en-de" in err
    folder = home / "t5-small.en-fr"
    assert "starting from `t5-small.en-de`" in (folder / "README.md").read_text("utf-8")
    old, new = (load_file(each / "model.safetensors") for each in (SHIPPED, folder))
    assert torch.equal(new["places.weight"], old["places.weight"])
    assert len(new["vocabulary"]) < 200
    assert not new["bigrams"].any()


def test_a_start_is_the_verifiers_own_drafter_or_a_smaller_models(tiny, monkeypatch, caplog):
    def start(model):
        return related_start(open_verifier(model), print)

    def offline(name):
        raise SpecDecError("no hub")

    assert start(T5) == start("google/flan-t5-small") == "t5-small.en-de"
    assert start(tiny("t5")) is None
    # Its vocabulary is that of bart-large-cnn, which is three times as large a download.
    assert start("facebook/bart-base") is None
    monkeypatch.setattr("specdec.drafters.choice.open_verifier", offline)
    assert (start(T5), start("google/flan-t5-small")) == ("t5-small.en-de", None)
    assert "starting from random weights" in caplog.text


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
    code, _, err = command("train", *flags, "--max-update", 1, "--lr", 1e-9)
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
    ("figures", "spare_lines", "said", "unsaid"),
    [
        ((2, 1.01, 2, 0.9), 0, ["rough", "does not pay", "more text"], "--minutes"),
        ((50, 1.4, 30, 1.0), 9000, ["more --minutes", "9,000 lines"], "rough"),
        ((50, 1.4, 30, 1.0), None, ["Distill more"], "rough"),
        ((50, 3.4, 30, 0.8), 0, ["does not pay", "guesses well"], "more text"),
        ((50, 2.7, 30, 0.97), 500, ["does not pay", "more --minutes"], "help little"),
        ((50, 3.4, 5, 1.5), 0, ["rough"], "pay"),
    ],
)
def test_advice(figures, spare_lines, said, unsaid):
    text = " ".join(advice(Trial(*figures, "int8"), 38, spare_lines))
    assert all(part in text for part in said)
    assert unsaid not in text


def test_stored_states_are_the_verifiers(command, tiny, text, tmp_path):
    """mBART starts from its target language, which the recomputed states must do too."""
    model, folder = tiny("mbart"), tmp_path / "data"
    flags = ["--source-lang", "en_XX", "--target-lang", "de_DE", "--max-new-tokens", 12]
    flags += ["--keep-states", "--part-size", 4, "--drafter", "copy", "--batch-size", 3]
    assert command("distill", model, "-i", text, "-o", folder, *flags)[0] == 0
    data = Distilled(folder)
    teacher = teacher_for(open_verifier(model), folder)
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

    other = teacher_for(open_verifier(tiny("mbart", seed=1)), folder)
    assert stored_states(folder, "train", data.lines, other) is None
    os.truncate(folder / "states" / "train.0.bin", 100)
    with pytest.raises(SpecDecError, match=r"train\.0\.bin is damaged"):
        states.read(0, 10)


def test_the_loop_saves_every_minute_and_ends_with_its_time(tiny, tmp_path, monkeypatch):
    """Each update takes 25 seconds, and the run is stopped once."""
    pair = torch.tensor([5, 6, 7, 1]), torch.tensor([8, 9, 1])
    data = Examples(np.array([4]), np.array([3]), lambda _: pair, None)
    teacher, cpu = teacher_for(open_verifier(tiny("t5")), tmp_path), torch.device("cpu")
    settings = Settings(lr=0.01, max_tokens=99, warmup_updates=1, decay_share=0.5)
    now, rates, update = [0], [], trainer.Trainer.update

    def slow_update(self, batch, share):
        now[0] += 25
        rates.append(share)
        return update(self, batch, share)

    monkeypatch.setattr(trainer, "time", Namespace(monotonic=lambda: now[0]))
    monkeypatch.setattr(trainer.Trainer, "update", slow_update)
    drafter, run = new_drafter(Sizes(), 0.0, teacher, data), (200, data, tmp_path, Shard(0, 1, 0))
    updates = trainer.Trainer(drafter, False, teacher, data, settings, cpu).run(*run)
    assert [bool(next(updates).tokens_per_pass) for _ in range(4)] == [False, False, True, False]
    now[0] += 50_000
    saved = Saved.find(tmp_path)
    assert (saved.updates, saved.seconds, saved.settings) == (3, 75, settings)
    list(trainer.Trainer.resumed(saved, teacher, data, settings, cpu).run(*run))
    assert rates == [0.5, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25]
    assert Saved.find(tmp_path).optimizer["state"][0]["steps"] == 8

    torch.save({"format": "specdec-training", "format_version": 2}, tmp_path / "newest.pt")
    with pytest.raises(SpecDecError, match="upgrade specdec"):
        Saved.find(tmp_path)


def test_batches_hold_each_example_once_within_their_limits():
    sources, targets = np.random.default_rng(0).integers(1, 40, (2, 300))
    sources[7] = 500
    batches = Examples(sources, targets, None, None).batches(max_tokens=100, max_examples=6)
    assert sorted(index for batch in batches for index in batch) == list(range(300))
    assert [7] in batches
    for batch in (batch for batch in batches if batch != [7]):
        assert len(batch) <= min(6, 100 / max(*sources[batch], *targets[batch]))


def test_the_plan_fits_the_time_and_samples_the_whole_file(tiny, tmp_path):
    (tmp_path / "long").write_text("".join(f"line {n}\n\n" for n in range(20_000)))
    generator = specdec.load(tiny("t5"), drafter="none", device="cpu")
    with LineReader(str(tmp_path / "long")) as reader:
        text = LinesText(reader, generator.checkpoint)
        plan = make_plan(text, generator, Options(max_new_tokens=8), 1, 1, lambda _: 0.001)
        share = distilling_share(plan.seconds_a_line, 0.001)
        assert plan.lines == max(int(share / plan.seconds_a_line), 4) < text.count == 20_000
        write_sample(text, None, 100, tmp_path / "train", tmp_path / "valid")
    train, valid = ((tmp_path / name).read_text().splitlines() for name in ("train", "valid"))
    assert len(valid) == 20
    assert sorted(train + valid) == sorted(f"line {n}" for n in range(199, 20_000, 200))


def test_the_plan_leaves_out_the_time_of_recording_graphs(tiny, text, monkeypatch):
    monkeypatch.setenv("SPECDEC_NATIVE", "0")
    monkeypatch.setenv("SPECDEC_STATIC", "1")
    generator = specdec.load(tiny("t5"), drafter="none", device="cpu")
    for name in ("monotonic", "perf_counter"):
        clock = getattr(time, name)
        monkeypatch.setattr(time, name, lambda c=clock: c() + 1e5 * generator.graphs_recorded)
    with LineReader(str(text)) as reader:
        lines = LinesText(reader, generator.checkpoint)
        plan = make_plan(lines, generator, Options(max_new_tokens=8), 1e4, 1, lambda _: 0.001)
    assert generator.graphs_recorded
    assert plan.lines == lines.count > 4


def test_a_slower_verifier_gets_more_of_the_time():
    shares = [distilling_share(seconds, 1) for seconds in (0.001, 1, 4, 1000)]
    assert shares == pytest.approx([0.25, 1 / 2.6, 4 / 7.2, 0.7])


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
        (["--place-decay", 2], "--place-decay must be above 0, and at most 1"),
        (["--lr", "nan"], "--lr must be above 0"),
        (["--max-update", 0], "--max-update must be from 1"),
        (["--decoder-embed-dim", 30], "describe no drafter"),
        (["--amp"], "--amp is for training on a GPU"),
        (["--column", "text"], "is read as lines"),
        (["-i", "rows.jsonl"], "give --format lines"),
        (["--distilled", "."], "--input is for text"),
        (["--start-from", "copy"], "takes an attached drafter"),
        (["--start-from", "t5-small.en-de"], "t5-small.en-de has another vocabulary"),
        (["--beta", 2], "unrecognized arguments"),
        (["-i", "blank"], "has only blank lines"),
        (["-i", "one"], "none to hold out"),
        (["-i", os.devnull], "can be read only once"),
        (["-o", "."], "holds other files"),
        (["-o", "one"], "cannot write to one"),
    ],
)
def test_mistakes(flags, message, command, tiny, text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("blank").write_text(" \n\n")
    Path("rows.jsonl").write_text('{"text": "One line."}\n')
    Path("one").write_text("One line.\n")
    code, _, err = command("train", tiny("t5"), "-i", text, "-o", "out", *BRIEF, *flags)
    assert (code, err.count("\n")) == (2, 1)
    assert message in err


def test_a_run_that_diverges_says_so_and_loses_nothing(command, tiny, text, tmp_path):
    data, output = tmp_path / "data", tmp_path / "out"
    assert command("distill", tiny("t5"), "-i", text, "-o", data, "--max-new-tokens", 5)[0] == 0
    flags = ["--distilled", data, "-o", output]
    assert "another vocabulary" in command("train", tiny("bart"), *flags)[2]
    code, _, err = command("train", tiny("t5", seed=1), *flags, "--lr", 1e30)
    assert code == 2
    assert "holds the outputs of another model" in err
    assert err.endswith("lower --lr\n")
    assert command("train", tiny("t5", seed=1), *flags, "--max-update", 2)[0] == 0
