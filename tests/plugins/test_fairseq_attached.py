"""The attached drafter in the real fairseq-train."""

import json
from argparse import Namespace

import pytest
import torch
from fairseq_tools import PLUGIN, VERIFIER, assert_same, generate, tokens_per_pass, train

import specdec
from fairseq_plugins.optimization import FairseqMuon, MuonConfig, TimedConfig, TimedSchedule
from specdec import SpecDecError
from specdec.loaders.opening import open_verifier
from specdec.training.checkpoints import repair_checkpoints

ATTACHED = [*PLUGIN, "--arch", "attached_drafter", "--criterion", "anchored"]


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
        (["--verifier", VERIFIER, "--place-decay", 2], "--place-decay must be"),
    ],
)
def test_mistakes_in_fairseq_train(flags, message, captions_bin, tmp_path):
    with pytest.raises(SpecDecError, match=message):
        train(captions_bin, tmp_path, *ATTACHED, *flags)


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


def test_the_recipes_repair_a_checkpoint_that_a_kill_cut_short(tmp_path):
    torch.save({"update": 20}, tmp_path / "checkpoint_1_20.pt")
    torch.save({}, tmp_path / "crash.pt")
    (tmp_path / "checkpoint_last.pt").write_bytes(b"PK cut short")
    repair_checkpoints(tmp_path)
    assert torch.load(tmp_path / "checkpoint_last.pt") == {"update": 20}
