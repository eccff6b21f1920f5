"""Files that change, are damaged or would be overwritten give an error, and stay as they were."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from fairseq_tools import VERIFIER
from safetensors.torch import load_file
from tiny import SENTENCES, edit_json

import specdec
from specdec.engine.engine import Engine


@pytest.mark.parametrize("later", ["", "One.\n", "Two.\nOne.\n", "One.\nTwo.\nThree.\n"])
def test_an_input_that_changes_during_the_run(later, tiny, command, tmp_path, monkeypatch):
    source, output, load = tmp_path / "in", tmp_path / "out", Engine.load

    def load_and_change(*arguments):
        source.write_text(later)
        return load(*arguments)

    source.write_text("One.\nTwo.\n")
    monkeypatch.setattr(Engine, "load", load_and_change)
    code, _, err = command("generate", tiny("bart"), "-i", source, "-o", output)
    assert code == 2
    assert "was changed during the run" in err
    assert list(tmp_path.iterdir()) == [source]


@pytest.fixture
def files(own_bart, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(own_bart, "drafter")
    shutil.copytree(VERIFIER.parent, "pair")
    for name in ("in.txt", "ref"):
        (tmp_path / name).write_text(SENTENCES[0])
    (tmp_path / "link").symlink_to("model/merges.txt")
    return tmp_path


@pytest.mark.parametrize(
    "arguments",
    [
        "generate model -i in.txt -o model/model.safetensors",
        "generate model -i in.txt -o link",
        "generate model -i in.txt --drafter drafter -o drafter/config.json",
        "generate pair/verifier.pt -i in.txt -o pair/verifier.pt",
        "generate pair/verifier.pt -i in.txt -o pair/dict.en.txt",
        "generate pair/verifier.pt -i in.txt --drafter pair/drafter.pt -o pair/drafter.pt",
        "translate pair/verifier.pt in.txt -o pair/sentencepiece.bpe.model",
        "summarize model in.txt --report model/vocab.json",
        "ngram model -i in.txt -o model/config.json",
        "bench model -i in.txt --peers --json model/config.json",
        "bench model -i in.txt --peers -r ref --json ref",
    ],
)
def test_no_output_replaces_what_the_command_reads(arguments, files, command):
    def contents():
        return {path: path.read_bytes() for path in files.rglob("*") if path.is_file()}

    before = contents()
    code, _, err = command(*arguments.split())
    assert code == 2
    assert "which would be lost" in err
    assert contents() == before


def test_an_output_may_be_kept_beside_the_model(files, command):
    for _ in range(2):
        assert command("generate", "model", "-i", "in.txt", "-o", "model/out.txt")[0] == 0


@pytest.mark.parametrize("name", ["pair/verifier.pt", "model"])
def test_zeros_in_the_middle_of_the_weights(name, files):
    path = files / name
    if path.is_dir():
        torch.save(load_file(path / "model.safetensors"), path / "pytorch_model.bin")
        (path / "model.safetensors").unlink()
        path /= "pytorch_model.bin"
    specdec.load(name, device="cpu")
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(1000))
    with pytest.raises(specdec.SpecDecError, match="does not match its checksums"):
        specdec.load(name, device="cpu")


def test_a_cut_sentencepiece_model_and_impossible_buckets(tiny, tmp_path):
    folder = shutil.copytree(tiny("t5"), tmp_path / "model")
    (folder / "spiece.model").write_bytes((folder / "spiece.model").read_bytes()[:1000])
    with pytest.raises(specdec.SpecDecError, match=r"spiece\.model is damaged"):
        specdec.load(folder)
    edit_json(folder / "config.json", relative_attention_max_distance=0)
    with pytest.raises(specdec.SpecDecError, match=r"config\.json .* max_distance of 0"):
        specdec.load(folder)


def test_a_record_without_its_run(files, command):
    (folder := files / "out.partial").mkdir()
    (folder / "generate.json").write_text(json.dumps({"format_version": 2}))
    (folder / "lines.1.unfinished").write_text("kept\n")
    code, _, err = command("generate", "model", "-i", "in.txt", "-o", "out", "--resume")
    assert code == 2
    assert "generate.json is damaged" in err
    assert (folder / "lines.1.unfinished").read_text() == "kept\n"


@pytest.mark.parametrize("alias", [os.symlink, os.link])
def test_the_input_is_refused_as_the_output_under_any_name(alias, files, command):
    alias("in.txt", "alias")
    code, _, err = command("generate", "model", "-i", "in.txt", "-o", "alias")
    assert (code, (files / "in.txt").read_text()) == (2, SENTENCES[0])
    assert "it is an input" in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("translate model in.txt --glossary - -o ref < ref", "ref: it is an input"),
        ("translate model in.txt -o ref --report - >> ref", "the same place"),
        ("generate model -o ref < ref", "ref: it is an input"),
        ("score -i in.txt -r ref >> ref", "standard output: it is an input"),
    ],
)
def test_a_file_behind_a_standard_stream_is_guarded(arguments, message, files):
    line = f"{shlex.quote(sys.executable)} -m specdec {arguments}"
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert (done.returncode, (files / "ref").read_text()) == (2, SENTENCES[0])
    assert message in done.stderr


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_report_that_cannot_be_written_costs_no_translation(files, command):
    expected = command("translate", VERIFIER, "in.txt")[1]
    code, _, err = command("translate", VERIFIER, "in.txt", "-o", "out", "--report", "/dev/full")
    assert (code, (files / "out").read_text()) == (2, expected)
    assert "cannot write /dev/full" in err
    assert "unfinished" not in err


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_file_is_renamed_while_it_is_open_which_windows_refuses(files, command, monkeypatch):
    rename, was_open = Path.replace, {}

    def watched(path, target):
        held = map(os.path.realpath, Path("/proc/self/fd").iterdir())
        was_open[Path(target).name] = os.path.realpath(path) in held
        return rename(path, target)

    monkeypatch.setattr(Path, "replace", watched)
    assert command("generate", "model", "-i", "in.txt", "-o", "out")[0] == 0
    assert was_open == {"generate.json": False, "lines.1": False, "out": False}


@pytest.mark.parametrize(
    "arguments",
    ["translate model - --glossary -", "rescore model -t -", "distill model --valid - -o out"],
)
def test_two_inputs_cannot_share_standard_input(arguments, files, command):
    code, _, err = command(*arguments.split())
    assert code == 2
    assert "standard input can be read only once: name a file for the other inputs" in err
