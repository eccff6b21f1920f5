"""A drafter folder: where it loads from, which verifiers it takes, and what damage it reports."""

import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
from attached_tools import Untrained
from safetensors.torch import load_file, save_file
from tiny import SENTENCES, edit_json

import specdec
from specdec import SpecDecError


@pytest.fixture(scope="module")
def drafter(tiny, tmp_path_factory):
    return Untrained(tiny("bart")).save(tmp_path_factory.mktemp("drafter"))


@pytest.fixture
def own_drafter(drafter, tmp_path):
    return shutil.copytree(drafter, tmp_path / "drafter")


def change_weights(folder, change):
    path = folder / "model.safetensors"
    save_file({k: change(k, t) for k, t in load_file(path).items()}, path, {"format": "pt"})


def test_it_loads_by_a_hub_name_without_fairseq(drafter, tiny, tmp_path):
    repository, commit = tmp_path / "models--someone--drafter", "0" * 40
    shutil.copytree(drafter, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    program = f"""
import sys, specdec
sys.modules["fairseq"] = None
generator = specdec.load({str(tiny("bart"))!r}, drafter="someone/drafter")
print(generator.generate([{SENTENCES[0]!r}], max_new_tokens=14, block_size=30)[0].passes)"""
    offline = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, env=offline)
    generator = specdec.load(tiny("bart"), drafter=drafter)
    [expected] = generator.generate(SENTENCES[:1], max_new_tokens=14, block_size=30)
    assert done.stdout == b"%d\n" % expected.passes, done.stderr
    assert expected.passes < len(expected.token_ids)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("t5", {}, "another vocabulary"),
        ("bart", {"decoder_layers": 2}, "another size"),
        ("bart", {"seed": 1}, "unrelated weights"),
    ],
)
def test_another_verifier_is_refused(name, settings, message, drafter, tiny):
    with pytest.raises(SpecDecError, match=f"was trained for .* has {message}"):
        specdec.load(tiny(name, **settings), drafter=drafter)


def test_a_fine_tuned_copy_gets_a_warning(drafter, own_bart, caplog):
    torch.manual_seed(0)
    # The values alone, as with LoRA.
    change_weights(own_bart, lambda key, t: t + 0.01 * torch.randn_like(t) * ("v_proj" in key))
    generator = specdec.load(own_bart, drafter=drafter)
    assert "seems to be a fine-tuned copy" in caplog.text
    assert generator.generate(SENTENCES[:1], max_new_tokens=4)[0].token_ids


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_it_serves_every_dtype(dtype, drafter, own_bart, caplog):
    change_weights(own_bart, lambda _, tensor: tensor.to(getattr(torch, dtype)))
    generator = specdec.load(own_bart, drafter=drafter, dtype=dtype)
    results = generator.generate(SENTENCES[:5], max_new_tokens=14, block_size=30)
    assert sum(r.passes for r in results) < sum(len(r.token_ids) for r in results)
    assert not caplog.text


def test_it_cannot_verify(drafter):
    with pytest.raises(SpecDecError, match="pass it as drafter"):
        specdec.load(drafter)


def changing(name, value):
    return lambda folder: change_weights(folder, lambda key, t: value(t) if key == name else t)


def resized(folder):
    sizes = json.loads((folder / "config.json").read_text())["model"]
    edit_json(folder / "config.json", model=sizes | {"layers": 3})


def with_a_spare_tensor(folder):
    path = folder / "model.safetensors"
    save_file(load_file(path) | {"gate.weight": torch.ones(4)}, path)


def unfinished(folder):
    (folder / "config.json").unlink()
    (folder / "work").mkdir()


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_json(folder / "config.json", format_version=4), "upgrade specdec"),
        (lambda folder: edit_json(folder / "config.json", model={}), "settings of .* damaged"),
        (lambda folder: edit_json(folder / "config.json", verifier=[]), "settings of .* damaged"),
        (lambda folder: os.truncate(folder / "model.safetensors", 5000), "weights of .* damaged"),
        (lambda folder: (folder / "model.safetensors").unlink(), "weights of .* missing"),
        (resized, "weights of .* damaged"),
        (with_a_spare_tensor, "weights of .* damaged"),
        (changing("vocabulary", lambda tensor: tensor + 10**6), "not the verifier's"),
        (changing("lens", lambda tensor: tensor / 0), "not numbers"),
        (unfinished, "is unfinished"),
    ],
)
def test_damage_is_named(damage, message, own_drafter, tiny):
    damage(own_drafter)
    with pytest.raises(SpecDecError, match=message):
        specdec.load(tiny("bart"), drafter=own_drafter)
