"""`specdec distill`, with its output read back by fairseq's own reader."""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from fairseq.data import Dictionary, data_utils
from fairseq_tools import CAPTIONS, DRAFTER, SHIPPED, VERIFIER, binarize_captions, in_pieces
from hypothesis import given
from hypothesis import strategies as st
from tiny import DATA, SENTENCES
from torchrun import in_two_processes

import specdec
from specdec.loaders.fairseq.data_bin import TokenFile, write_token_file

TEXT = DATA / "captions.en"


def examples(stem):
    return [example.tolist() for example in data_utils.load_indexed_dataset(str(stem))]


def data_files(folder):
    return {
        p.name: p.read_bytes() for p in folder.iterdir() if p.suffix in (".bin", ".idx", ".txt")
    }


@pytest.fixture(scope="module")
def greedy():
    return [result.token_ids for result in specdec.load(VERIFIER).generate(CAPTIONS)]


@pytest.fixture
def distill(command, tmp_path):
    def run(*flags, model=VERIFIER, name="out"):
        code, _, error = command("distill", model, "-o", tmp_path / name, *flags)
        assert code == 0, error
        return tmp_path / name

    return run


def test_raw_and_split_text_give_the_verifiers_ids(distill, greedy, captions_bin, tmp_path):
    raw = distill("-i", TEXT, "--part-size", 5)
    sources = examples(captions_bin / "train.en-de.en")
    for language, expected in (("en", sources), ("de", greedy)):
        assert examples(raw / f"train.en-de.{language}") == expected[:-1]
        assert examples(raw / f"valid.en-de.{language}") == expected[-1:]
    assert Dictionary.load(str(raw / "dict.de.txt")) == Dictionary.load(
        str(SHIPPED / "dict.de.txt")
    )
    assert not (raw / "parts").exists()

    (tmp_path / "split").write_text("\n".join(in_pieces(CAPTIONS)), "utf-8")
    split = distill("-i", tmp_path / "split", "--bpe-model", "none", "--drafter", DRAFTER, name="b")
    assert data_files(split) == data_files(raw)


@pytest.mark.parametrize("kind", ["mmap", "lazy"])
def test_a_data_bin_keeps_its_dictionaries_and_references(kind, distill, greedy, tmp_path):
    data = binarize_captions(tmp_path, "--dataset-impl", kind)
    for file in data.glob("train.*"):
        shutil.copy(file, data / file.name.replace("train", "train1"))
    out = distill("--data-bin", data)
    kept = {name: content for name, content in data_files(data).items() if "train" not in name}
    assert kept.items() <= data_files(out).items()
    assert len(kept) == 10
    for split in ("train", "train1", "distilled_valid"):
        assert examples(out / f"{split}.en-de.de") == greedy
    assert [len(row) for row in examples(out / "train.en-de.en")] == [
        len(line.split()) + 1 for line in in_pieces(CAPTIONS)
    ]


def test_the_other_direction_of_a_data_bin(distill, captions_bin):
    out = distill("--data-bin", captions_bin, "--source-lang", "de", "--max-new-tokens", 3)
    assert examples(out / "train.de-en.de") == examples(captions_bin / "train.en-de.de")
    assert examples(out / "valid.de-en.en") == examples(captions_bin / "valid.en-de.en")
    assert not list(out.glob("*.en-de.*"))


@pytest.mark.parametrize("name", ["t5", "bart", "marian"])
def test_a_hugging_face_verifier_and_blank_lines(name, distill, tiny, tmp_path):
    (tmp_path / "text").write_text("\n".join([SENTENCES[0], " ", SENTENCES[1]]))
    flags = ["-i", tmp_path / "text", "--valid", TEXT, "--prefix", "a: ", "--max-new-tokens", 6]
    out = distill(*flags, model=tiny(name))
    generator = specdec.load(tiny(name))
    first, last = generator.generate(SENTENCES[:2], prefix="a: ", max_new_tokens=6)
    checkpoint = generator.checkpoint
    blank = list(checkpoint.rules.eos_tokens)
    assert examples(out / "train.source-target.target") == [first.token_ids, blank, last.token_ids]
    assert len(examples(out / "valid.source-target.source")) == len(CAPTIONS)
    size = checkpoint.config.decoder.vocab_size
    assert len(Dictionary.load(str(out / "dict.target.txt"))) == size


def test_a_killed_run_resumes_with_no_line_lost_or_doubled(distill, command, tmp_path):
    (tmp_path / "text").write_text("\n".join(CAPTIONS * 4))
    flags = ["-i", tmp_path / "text", "--part-size", 1]
    out = tmp_path / "killed"
    arguments = [sys.executable, "-m", "specdec", "distill", VERIFIER, "-o", out, *flags]
    with subprocess.Popen(list(map(str, arguments))) as running:
        while len(list(out.glob("parts/*.npz"))) < 5 and running.poll() is None:
            time.sleep(0.005)
        running.kill()
    saved = len(list(out.glob("parts/*.npz")))
    assert 5 <= saved < 48
    assert not list(out.glob("*.idx"))
    newest = max(out.glob("parts/*.npz"), key=lambda path: path.stat().st_mtime_ns)
    newest.write_bytes(newest.read_bytes()[:200] + b"damage" + newest.read_bytes()[206:])

    _, _, summary = command("distill", VERIFIER, "-o", out, *flags, "--batch-size", 3)
    assert f"{48 - saved + 1} of 48 lines decoded" in summary
    assert data_files(out) == data_files(distill("-i", tmp_path / "text"))
    assert "0 of 48 lines decoded" in command("distill", VERIFIER, "-o", out, *flags)[2]


def test_a_run_resumes_only_as_itself(command, tmp_path, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")  # so that half of the work is left
    model = Path(shutil.copytree(SHIPPED, tmp_path / "model")) / "verifier.pt"
    flags = ["distill", model, "-i", TEXT, "-o", tmp_path / "out", "--part-size", 4]
    assert "waits for the other processes" in command(*flags)[2]
    for change, what in [
        (["-i", DATA / "sentences.en"], "input"),
        (["--max-new-tokens", 5], "--max-new-tokens"),
        (["--dtype", "bfloat16"], "--dtype"),
        (["--drafter", DRAFTER, "--beta", 2], "--beta"),
        (["--bpe-model", "none"], "model"),
    ]:
        assert f"holds a run with another {what}" in command(*flags, *change)[2]
    original = model.read_bytes()
    command("average", VERIFIER, "-o", model)
    assert "holds a run with another model" in command(*flags)[2]

    model.write_bytes(original)
    monkeypatch.setenv("WORLD_SIZE", "1")
    assert "5 of 12 lines decoded" in command(*flags)[2]
    record = json.loads((tmp_path / "out" / "distill.json").read_text())
    assert (record["format_version"], record["finished"]) == (1, True)


def test_torchrun_shards_the_work(distill, captions_bin, tmp_path):
    flags = ["--data-bin", captions_bin, "--part-size", 6, "--device", "cpu"]
    done = in_two_processes("-m", "specdec", "distill", VERIFIER, *flags, "-o", tmp_path / "shared")
    assert done.stderr.count("12 of 24 lines decoded") == 2, done.stderr
    assert data_files(tmp_path / "shared") == data_files(distill(*flags))


def test_mistakes(command, captions_bin, tiny, tmp_path):
    (tmp_path / "empty").touch()
    (tmp_path / "one").write_text("A dog.")
    for model, flags, message in [
        (VERIFIER, ["-i", TEXT, "-o", tmp_path], "holds other files"),
        (VERIFIER, ["-i", TEXT, "-o", tmp_path / "one"], "cannot write"),
        (VERIFIER, ["-i", tmp_path / "empty"], "is empty"),
        (VERIFIER, ["-i", tmp_path / "one"], "give --valid"),
        (VERIFIER, ["-i", os.devnull], "save it to a file"),
        (VERIFIER, ["-i", TEXT, "--block-size", 3], "--drafter none"),
        (VERIFIER, ["--data-bin", captions_bin, "-i", TEXT], "--input is for text"),
        (VERIFIER, ["--data-bin", captions_bin, "--prefix", "a"], "--prefix is for text"),
        (VERIFIER, ["--data-bin", captions_bin, "--source-lang", "fr"], "holds en-de"),
        (VERIFIER, ["--data-bin", DATA], "is not a data-bin"),
        (VERIFIER, ["--data-bin", SHIPPED], "no train split"),
        (tiny("t5"), ["--data-bin", captions_bin], "other dictionaries"),
    ]:
        code, _, error = command("distill", model, "-o", tmp_path / "out", *flags)
        assert (code, message in error) == (2, True), error
    assert not (tmp_path / "out").exists()


@given(st.sampled_from([300, 2**16, 2**16 + 1, 256_000]), st.data())
def test_token_files_hold_any_ids(tmp_path_factory, size, data):
    ids = st.sampled_from([0, 1, size // 2, size - 1])
    rows = data.draw(st.lists(st.lists(ids, min_size=1, max_size=4), min_size=1, max_size=4))
    stem = tmp_path_factory.mktemp("ids") / "train.a-b.a"
    write_token_file(stem, map(np.array, rows), size)
    stored = TokenFile(stem)
    assert [stored[index] for index in range(len(stored))] == examples(stem) == rows
