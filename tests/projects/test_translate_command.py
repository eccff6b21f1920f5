"""Folders and updates with real models: the command, its report, a kill, torchrun and the API."""

import json
import os
import signal
import subprocess
import sys
import time

import pytest
from document_tools import T5
from fairseq_tools import VERIFIER
from office_tools import paragraph, run, word
from project_tools import edit, files_under
from torchrun import in_two_processes

import specdec
from specdec.engine.engine import Engine

FRENCH = "Nous avons changé la date de la réunion parce que la salle est fermée."


@pytest.fixture
def docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "docs").mkdir()
    (folder / "a.md").write_text("The house is small.\n\nThe door is green.\n")
    (folder / "b.txt").write_text(f"Good morning.\n\n{FRENCH}\n")
    return folder


def test_a_folder_in_two_languages_and_its_update(docs, command, tmp_path, monkeypatch):
    (docs / "logo.png").write_bytes(b"\x89PNG")
    (docs / "bad.srt").write_text("no cue")
    arguments = ["translate", T5, "docs", "-o", "{lang}", "--target-lang", "de,fr"]
    arguments += ["--report", "docs/report.json"]
    code, out, err = command(*arguments)
    assert (code, out) == (2, "")
    assert "left alone: docs/logo.png: there is no format for .png" in err
    assert "docs/b.txt:3: a sentence is not in the source language" in err
    assert err.endswith("error: 2 translations failed\n")
    assert (tmp_path / "de/a.md").read_text() == "Das Haus ist klein.\n\nDie Tür ist grün.\n"
    assert (tmp_path / "fr/a.md").read_text() == "La maison est petite.\n\nLa porte est verte.\n"

    (docs / "bad.srt").unlink()
    edit(tmp_path / "de/a.md", "Haus", "Häuschen", "Tür", "Haustür")
    edit(docs / "a.md", "green", "red")
    code, _, err = command(*arguments)
    assert (tmp_path / "de/a.md").read_text() == "Das Häuschen ist klein.\n\nDie Tür ist rot.\n"
    assert "de/a.md: 1 correction could not stay; see de/.specdec/a.md.replaced" in err
    assert (code, "2 updated, 2 unchanged, 1 correction replaced" in err) == (0, True)
    report = json.loads((docs / "report.json").read_text())
    names = {"source_file": "docs/a.md", "output_file": "de/a.md"}
    texts = {
        "correction": "Die Haustür ist grün.",
        "before": "Die Tür ist grün.",
        "output": "Die Tür ist rot.",
    }
    assert report["replaced"] == [names | texts | {"line": 3, "copy": None, "is_new": True}]
    assert names | {"target_lang": "de", "status": "updated", "problem": None} in report["files"]
    assert [(row["output_file"], row["line"]) for row in report["flagged"]] == [
        ("de/b.txt", 3),
        ("fr/b.txt", 3),
    ]

    monkeypatch.delattr(Engine, "load")
    assert command(*arguments)[0] == 0
    [again] = json.loads((docs / "report.json").read_text())["replaced"]
    assert again == report["replaced"][0] | {"is_new": False}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("docs", "name a folder for its translation with -o"),
        ("docs/a.md --target-lang de,fr", "-o must hold {lang}"),
        ("docs/a.md -o out.md --target-lang de,fr", "--output must hold {lang}"),
        ("docs/a.md --adopt", "--adopt needs"),
        ("docs/a.md -o docs/b.txt", "Give --adopt to keep it"),
        ("docs/a.md -o docs/a.md --overwrite", "it is an input"),
        ("docs/a.md -o none/a.md", "cannot write none/a.md"),
        ("docs -o out --report docs/a.md", "it is an input"),
        ("docs -o out --report {lang}.json", "one report covers all"),
    ],
)
def test_a_refusal_is_one_line_and_changes_nothing(docs, command, tmp_path, arguments, message):
    before = files_under(tmp_path)
    code, _, err = command("translate", VERIFIER, *arguments.split())
    assert (code, len(err.splitlines()), files_under(tmp_path)) == (2, 1, before)
    assert message in err


def test_a_catalog_in_place_with_a_drafter_that_takes_no_hints(docs, command, tmp_path):
    (docs / "de.po").write_text('msgid "A dog runs."\nmsgstr ""\n')
    flags = ["--target-lang", "de", "--drafter", "none"]
    assert command("translate", VERIFIER, "docs/de.po", "-o", "docs/de.po", *flags)[0] == 0
    assert 'msgstr "Ein Hund' in (docs / "de.po").read_text()
    for text in ("A dog runs.", "A black dog runs."):
        (docs / "a.md").write_text(text)
        assert command("translate", VERIFIER, "docs/a.md", "-o", "a.md", *flags)[0] == 0
    assert "schwarzer Hund" in (tmp_path / "a.md").read_text()


def test_a_killed_run_from_standard_input_keeps_what_it_decoded(docs, command, tmp_path):
    text = "".join(f"A man with {number} dogs runs in the park.\n" for number in range(300))
    (docs / "c.txt").write_text(text)
    flags = ["-o", "out.txt", "--batch-size", "1", "--device", "cpu"]
    line = [sys.executable, "-m", "specdec", "translate", str(VERIFIER), "-", *flags]
    journal = tmp_path / ".specdec/out.txt.run/0.jsonl"
    with (docs / "c.txt").open() as source, subprocess.Popen(line, stdin=source) as process:
        while not (journal.exists() and journal.read_bytes().count(b"\n") >= 100):
            assert process.poll() is None
            time.sleep(0.005)
        os.kill(process.pid, signal.SIGKILL)
    saved = sum(len(json.loads(row)[1]) for row in journal.read_bytes().split(b"\n")[:-1])

    def tokens(*flags):
        code, out, err = command("translate", VERIFIER, "docs/c.txt", *flags)
        assert code == 0
        return int(err.splitlines()[-1].split()[1]), out

    resumed, (whole, expected) = tokens(*flags)[0], tokens(*flags[2:])
    assert (resumed, (tmp_path / "out.txt").read_text()) == (whole - saved, expected)


def test_torchrun_shares_out_the_files(docs, tmp_path):
    flags = ["-o", "out", "--report", "report.json", "--device", "cpu"]
    done = in_two_processes("-m", "specdec", "translate", VERIFIER, "docs", *flags)
    assert done.returncode == 0, done.stderr
    reports = [json.loads((tmp_path / f"report.{rank}.json").read_text()) for rank in (0, 1)]
    assert [[row["output_file"] for row in each["files"]] for each in reports] == [
        ["out/a.md"],
        ["out/b.txt"],
    ]
    assert list(files_under(tmp_path / "out")) == [
        ".specdec/a.md.jsonl",
        ".specdec/b.txt.jsonl",
        "a.md",
        "b.txt",
    ]


def test_python_does_the_same(docs, tmp_path):
    generator = specdec.load(T5, device="cpu")
    results = generator.translate_files(docs, tmp_path / "{lang}", target_lang=["de", "fr"])
    assert [(each.target_lang, each.status) for each in results] == [
        ("de", "created"),
        ("fr", "created"),
    ] * 2
    for language in ("de", "fr"):
        alone = generator.translate((docs / "b.txt").read_text(), target_lang=language)
        assert (tmp_path / language / "b.txt").read_text() == alone.text
    assert results[-1].flagged == alone.flagged
    with pytest.raises(specdec.SpecDecError, match=r"Give adopt .* or use overwrite"):
        generator.translate_files("docs/a.md", "docs/b.txt", target_lang="de")
    with pytest.raises(specdec.SpecDecError, match="takes two paths"):
        generator.translate_files(b"text", "out")


def test_an_office_file_is_not_sent_to_a_terminal(docs, command, monkeypatch):
    (docs / "c.docx").write_bytes(word(paragraph(run("A dog runs."))))
    monkeypatch.setattr(os, "isatty", lambda _: True)
    code, out, err = command("translate", VERIFIER, "docs/c.docx")
    assert (code, out, "not for a terminal: give -o" in err) == (2, "", True)
