"""The shell recipes, in their smoke mode."""

import gzip
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from fairseq_bart import write_bpe
from fairseq_tools import ROOT, VERIFIER
from tiny import DATA


def recipe(name, *arguments):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return subprocess.run(
        [ROOT / "scripts" / "recipes" / name, *arguments],
        capture_output=True,
        text=True,
        env=os.environ | {"PATH": path},
    )


def stages(done):
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-2000:]
    return [line[3:] for line in done.stderr.splitlines() if line.startswith("== ")]


def corpus(folder, source, target):
    for split in ("train", "valid", "test"):
        shutil.copy(DATA / "captions.en", folder / f"{split}.{source}")
        text = gzip.compress((DATA / "captions.de").read_bytes())
        (folder / f"{split}.{target}.gz").write_bytes(text)
    return folder


def table_rows(report):
    """The first table: each system's cells by their headings."""
    table = report.split("\n\n")[1].splitlines()
    headings, _, *rows = ([cell.strip() for cell in row.split("|")[1:-1]] for row in table)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def assert_strict_equals_greedy(work, *metrics):
    rows = table_rows((work / "results.md").read_text("utf-8"))
    beam, greedy, our_beam, plain, blockwise, strict, relaxed = rows
    assert plain["= greedy"] == blockwise["= greedy"] == strict["= greedy"] == "12"
    assert [our_beam[metric] for metric in metrics] == [beam[metric] for metric in metrics]
    assert [strict[metric] for metric in metrics] == [greedy[metric] for metric in metrics]
    assert "lossy" in relaxed["system"]
    assert float(strict["tokens per pass"]) >= 1


def test_multi30k_goes_on_after_a_kill(tmp_path):
    work = tmp_path / "a work folder"
    flags = ["--corpus", corpus(tmp_path, "en", "de"), "--work", work]
    first = recipe("multi30k.sh", *flags, "--smoke", "--until", "verifier")
    assert stages(first) == ["prepare", "verifier"]

    # As if it had been killed while it copied the last checkpoint.
    (work / "done" / "verifier").unlink()
    os.truncate(work / "verifier" / "checkpoint_last.pt", 1000)
    second = recipe("multi30k.sh", *flags, "--smoke")
    assert stages(second) == ["verifier", "distill", "drafter", "tune", "decode", "score"]
    assert "Loaded checkpoint" in second.stdout
    assert_strict_equals_greedy(work, "bleu")
    assert "holds another run" in recipe("multi30k.sh", *flags).stderr


def test_wmt(tmp_path):
    flags = ["--corpus", corpus(tmp_path, "ro", "en"), "--work", tmp_path / "work", "--smoke"]
    assert len(stages(recipe("wmt.sh", "ro-en", *flags))) == 7
    assert_strict_equals_greedy(tmp_path / "work", "bleu", "compound_bleu")
    assert list((tmp_path / "work" / "verifier").glob("checkpoint.best_bleu_*"))


def test_wmt_from_ones_own_verifier_and_data(captions_bin, tmp_path):
    flags = ["--data-bin", captions_bin, "--verifier", VERIFIER, "--work", tmp_path, "--smoke"]
    assert len(stages(recipe("wmt.sh", "en-de", *flags))) == 7
    assert_strict_equals_greedy(tmp_path, "bleu")
    assert float(table_rows((tmp_path / "results.md").read_text("utf-8"))[1]["bleu"]) > 10
    assert not (tmp_path / "verifier").exists()


def test_cnndm(tiny, tmp_path):
    write_bpe(tiny("bart"), tmp_path, size=400)
    flags = ["--corpus", corpus(tmp_path, "source", "target"), "--work", tmp_path / "work"]
    assert "lacks model.pt" in recipe("cnndm.sh", tmp_path, *flags).stderr
    assert len(stages(recipe("cnndm.sh", tmp_path, *flags, "--smoke"))) == 7
    assert_strict_equals_greedy(tmp_path / "work", "rouge1", "rougeLsum")


def test_compare(tiny):
    systems = ["--system", "none", "--system", "copy", "--system", "copy beta=50 tau=99"]
    files = [DATA / "captions.en", DATA / "captions.de", "--every", "6"]
    script = ROOT / "scripts" / "recipes" / "compare.py"
    done = subprocess.run(
        [sys.executable, script, tiny("marian"), *files, *systems], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    plain, strict, relaxed = table_rows(done.stdout)
    assert (plain["= first"], plain["speed-up"], strict["= first"]) == ("2", "1.00", "2")
    assert relaxed["system"] == "copy beta=50 tau=99 (lossy)"
    assert int(relaxed["= first"]) < 2


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("multi30k.sh", [], "one of --corpus and --data-bin"),
        ("multi30k.sh", ["--corpus", "/gone"], "/gone does not exist"),
        ("multi30k.sh", ["--corpus", DATA, "--verifier", VERIFIER], "needs the --data-bin"),
        ("multi30k.sh", ["--corpus", DATA, "--until", "end"], "--until takes one of"),
        ("multi30k.sh", ["--corpus", DATA, "--fast"], "unknown argument --fast"),
        ("multi30k.sh", ["--corpus", DATA], "train.en"),
        ("news.sh", [], "usage: news.sh t5-small.en-de"),
        ("wmt.sh", ["en-fr"], "en-de | de-en"),
    ],
)
def test_mistakes(name, flags, message, tmp_path):
    done = recipe(name, *flags, "--work", tmp_path)
    assert done.returncode
    assert message in done.stderr.splitlines()[-1]
