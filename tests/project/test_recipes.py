"""The shell recipes, in their smoke mode."""

import gzip
import os
import re
import shutil
import subprocess
import sys
from importlib import import_module
from pathlib import Path
from xml.etree import ElementTree

import pytest
from fairseq_bart import write_bpe
from fairseq_tools import BIDIRECTIONAL, DRAFTER, ROOT, VERIFIER
from safetensors.torch import load_file
from tiny import DATA

from specdec import SpecDecError
from specdec.evaluation.fairseq_log import LoggedOutput
from specdec.evaluation.harness import Measurement
from specdec.loaders.fairseq.data_bin import TokenFile
from specdec.loaders.fairseq.stored import StoredModel, read_checkpoint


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


def table_rows(report, index=0):
    """One of its tables: each system's cells by their headings."""
    table = [part for part in report.split("\n\n") if part.startswith("|")][index].splitlines()
    headings, _, *rows = ([cell.strip() for cell in row.split("|")[1:-1]] for row in table)
    return [dict(zip(headings, row, strict=True)) for row in rows]


# The last stage, `score`, is the same for every recipe, so only one test runs it.
SMOKE = ["--smoke", "--until", "decode"]
STAGES = ["prepare", "verifier", "distill", "drafter", "tune", "decode"]


def assert_strict_equals_greedy(work, *metrics):
    rows = table_rows((work / "results.md").read_text("utf-8"))
    beam, greedy, our_beam, plain, blockwise, strict, adaptive, relaxed = rows
    assert {row["= greedy"] for row in (plain, blockwise, strict, adaptive)} == {"12"}
    assert beam["Over fairseq's beam 5"] == our_beam["Over our beam 5"] == "1.00x"
    assert plain["Over our greedy"] == "1.00x"
    assert [our_beam[metric] for metric in metrics] == [beam[metric] for metric in metrics]
    assert [strict[metric] for metric in metrics] == [greedy[metric] for metric in metrics]
    assert "lossy" in relaxed["System"]
    assert float(strict["Tokens per pass"]) >= 1


def assert_targets_follow(work):
    """gpu_targets.py reads the table and the logs that the recipe left."""

    def targets():
        done = recipe("../gpu_targets.py", work)
        return done.returncode, [(row["Found"], row["Met"]) for row in table_rows(done.stdout)]

    report = work / "results.md"
    report.write_text(text := re.sub(r"[\d.]+x ", "2.99x ", report.read_text("utf-8")), "utf-8")
    speeds, equal = 2 * [("2.99x", "yes")] + 2 * [("2.99x", "NO")], ("12", "yes")
    assert targets() == (0, [*speeds, equal, equal, ("0", "yes")])
    report.write_text(f"{text}\n## Warnings\n\n- going on without CUDA graphs", "utf-8")
    assert targets() == (1, [*speeds, equal, equal, ("1", "NO")])
    report.write_text(text, "utf-8")
    [log] = (work / "logs" / "test").glob("strict-adaptive*/*.log")
    log.write_text(re.sub(r"(?m)^D-3\t.*", r"\g<0> more", log.read_text("utf-8")), "utf-8")
    assert targets() == (1, [*speeds, equal, ("11", "NO"), ("0", "yes")])


def test_a_profile_lists_a_decodes_work_by_its_time():
    done = recipe("../gpu_profile.py", VERIFIER, "--drafter", DRAFTER, "--device", "cpu")
    plain, drafted = re.findall(r"(\d+) tokens in (\d+) passes", done.stdout)
    assert int(plain[0]) == int(plain[1]) == int(drafted[0]) > 2 * int(drafted[1])
    times = [float(row["µs in all"]) for row in table_rows(done.stdout, 1)]
    assert times == sorted(times, reverse=True)
    assert times[0] > 0


def test_the_synthetic_table_has_each_way_to_run(monkeypatch):
    monkeypatch.setenv("SPECDEC_SIMULATE_GPU", "1")
    flags = ["--device", "cpu", "--dtype", "float32", "--models", "tiny", "--batch-sizes", "1"]
    done = recipe("../synthetic.py", *flags, "--tokens", "3", "--accuracies", "1")
    assert "going on without" not in done.stderr
    rows = {row["System"]: row for row in table_rows(done.stdout)}
    assert [(row["= first"], row["Tokens per pass"]) for row in rows.values()] == [
        *3 * [("3/3", "1.00")],
        ("3/3", "3.00"),
    ]
    assert "greedy, SPECDEC_TRITON=0" in rows


def test_multi30k_goes_on_after_a_kill(tmp_path):
    work = tmp_path / "a work folder"
    flags = ["--corpus", corpus(tmp_path, "en", "de"), "--work", work]
    first = recipe("multi30k.sh", *flags, "--smoke", "--until", "verifier")
    assert stages(first) == ["prepare", "verifier"]

    # As if it had been killed while it copied the last checkpoint.
    (work / "done" / "verifier").unlink()
    (work / "verifier.pt").unlink()
    os.truncate(work / "verifier" / "checkpoint_last.pt", 1000)
    second = recipe("multi30k.sh", *flags, *SMOKE)
    assert stages(second) == STAGES[1:]
    assert "Loaded checkpoint" in (work / "verifier.log").read_text()
    assert len(TokenFile(work / "distilled" / "train1.en-de.de")) == 5 * 12
    report = (work / "results.md").read_text("utf-8")
    assert report.startswith("**This is a smoke run")
    assert re.search(r"specdec [\d.]+, fairseq 0.12.2, .* BLEU: `nrefs:1\|.*tok:13a", report)
    assert_strict_equals_greedy(work, "BLEU")
    assert "holds another run" in recipe("multi30k.sh", *flags).stderr
    assert_targets_follow(work)


def test_wmt(tmp_path):
    flags = ["--corpus", corpus(tmp_path, "ro", "en"), "--work", tmp_path / "work", *SMOKE]
    assert stages(recipe("wmt.sh", "ro-en", *flags)) == STAGES
    assert_strict_equals_greedy(tmp_path / "work", "BLEU", "compound-split BLEU")
    assert list((tmp_path / "work" / "verifier").glob("checkpoint.best_bleu_*"))


def test_multi30k_at_base_size_shares_out_its_minutes(tmp_path):
    flags = ["--corpus", corpus(tmp_path, "en", "de"), "--work", tmp_path / "work", "--smoke"]
    flags += ["--size", "base", "--until", "drafter"]
    assert len(stages(recipe("multi30k.sh", *flags, "--minutes", "120"))) == 4
    models = {
        name: read_checkpoint(tmp_path / "work" / f"{name}.pt")
        for name in ("verifier", "drafter", "blockwise")
    }
    hours = [each["cfg"]["optimization"]["stop_time_hours"] for each in models.values()]
    assert hours == [1.2, 0.6, 0.2]
    name = "drafter.decoder.embedding.weight"
    tuned, shipped = models["drafter"]["model"][name], read_checkpoint(BIDIRECTIONAL)["model"][name]
    assert 0 < (tuned - shipped).norm() < 0.1 * shipped.float().norm()
    assert "holds another run" in recipe("multi30k.sh", *flags, "--minutes", "60").stderr


def test_wmt_from_ones_own_verifier_data_and_teacher(captions_bin, tmp_path):
    teacher, work = shutil.copy(VERIFIER, tmp_path / "teacher.pt"), tmp_path / "work"
    flags = ["--data-bin", captions_bin, "--verifier", VERIFIER, "--teacher", teacher]
    flags += ["--arch", "spec_drafter_12_2", "--arch", "spec_drafter_small"]
    assert len(stages(recipe("wmt.sh", "en-de", *flags, "--work", work, "--smoke"))) == 7
    assert_strict_equals_greedy(work, "BLEU")
    report = (work / "results.md").read_text("utf-8")
    assert float(table_rows(report)[1]["BLEU"]) > 10
    assert not (work / "verifier").exists()
    assert "teacher.pt" in (work / "distilled" / "distill.json").read_text()
    names = ["drafter.pt", "drafter-spec_drafter_small.pt"]
    trained = [StoredModel.read(work / name).arch for name in names]
    assert trained == ["spec_drafter_12_2", "spec_drafter_small"]

    plain, *drafted = table_rows(report, 1)
    *drafted, adaptive = drafted
    assert [row["System"] for row in drafted][1:] == ["strict, k = 2", f"strict, k = 2, {names[1]}"]
    assert adaptive["System"] == "strict, adaptive draft"
    for row in drafted:
        assert min(float(row[part]) for part in ("Encode", "Draft", "Verify", "Other")) > 0
        assert float(row["Draft"]) > float(plain["Draft"])
        assert len(row["Accepted by position, %"].split()) <= 2
    assert plain["Accepted by position, %"] == ""
    assert all(int(row["Peak memory, MiB"]) > 100 for row in table_rows(report, 4))
    plots = re.findall(r"!\[.*\]\((.*)\)", report)
    assert [ElementTree.parse(work / plot).getroot().tag[-3:] for plot in plots] == ["svg"] * 3


def test_the_recipes_know_every_architecture():
    steps = ROOT / "scripts" / "recipes" / "steps.sh"
    script = 'source "$0" && echo "${known_architectures[@]}"'
    known = subprocess.check_output(["bash", "-c", script, steps], text=True).split()
    source = (ROOT / "fairseq_plugins" / "architectures.py").read_text()
    assert known == re.findall(r'^    "(\w+)": _(?:RELEASED|AUTHORS)\b', source, re.MULTILINE)


@pytest.mark.parametrize("works", [True, False])
def test_comet_is_a_column_where_it_works(works, monkeypatch, caplog):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "recipes")
    quality = import_module("quality")

    def comet(systems, sources, references, model):
        assert (sources, references) == (["a dog"], ["ein Hund"])
        if not works:
            raise SpecDecError("its model is missing")
        return [[len(text) for text in texts] for texts in systems], ""

    monkeypatch.setattr(quality, "is_installed", lambda: True)
    monkeypatch.setattr(quality, "score_examples", comet)
    systems = {
        text: Measurement([LoggedOutput(text, "ein Hund", source="a dog")])
        for text in ("ein Hund", "Hund")
    }
    rows = quality.Judge(["bleu"], None, None).table("test", systems, greedy="Hund")
    assert [row.get("COMET") for row in rows.values()] == ([8, 4] if works else [None, None])
    assert ("no COMET column" in caplog.text) != works


def test_cnndm(tiny, tmp_path):
    write_bpe(tiny("bart"), tmp_path, size=400)
    flags = ["--corpus", corpus(tmp_path, "source", "target"), "--work", tmp_path / "work"]
    assert "lacks model.pt" in recipe("cnndm.sh", tmp_path, *flags).stderr
    assert stages(recipe("cnndm.sh", tmp_path, *flags, *SMOKE)) == STAGES
    assert_strict_equals_greedy(tmp_path / "work", "ROUGE-1", "ROUGE-Lsum")


def assert_drafts_for_hugging_face(work, metric):
    beam, plain, *strict, relaxed = table_rows((work / "results.md").read_text("utf-8"))
    assert (beam["Over our beam 5"], "lossy" in relaxed["System"]) == ("1.00x", True)
    assert [(row["= greedy"], row[metric]) for row in strict] == 3 * [("12", plain[metric])]


def test_cnndm_with_a_hugging_face_bart(tiny, tmp_path):
    flags = ["--corpus", corpus(tmp_path, "source", "target"), "--work", tmp_path / "work"]
    assert stages(recipe("cnndm.sh", tiny("bart"), *flags, *SMOKE)) == STAGES
    assert_drafts_for_hugging_face(tmp_path / "work", "ROUGE-1")


def test_t5_starts_from_a_smaller_model(tiny, tmp_path):
    for folder in ("news", "wmt"):
        (tmp_path / folder).mkdir()
    for language in ("en", "de"):
        text = (DATA / f"captions.{language}").read_bytes()
        (tmp_path / f"wmt/newstest2013.{language}").write_bytes(3 * text)
        (tmp_path / f"wmt/newstest2014.{language}").write_bytes(text)
    english = (DATA / "captions.en").read_bytes()
    for name in ("parallel", "mono"):
        (tmp_path / f"news/wmt-{name}.en.gz").write_bytes(gzip.compress(english))
    flags = ["--corpus", tmp_path, "--work", tmp_path / "work", "--smoke", "--until", "drafter"]
    flags += ["--verifier", tiny("t5"), "--start", tiny("t5", seed=1)]
    assert stages(recipe("t5.sh", *flags)) == STAGES[:4]
    drafter = StoredModel.read(tmp_path / "work" / "drafter.pt")
    table = drafter.weights["drafter.encoder.embedding.weight"]
    assert table.equal(load_file(tiny("t5", seed=1) / "model.safetensors")["shared.weight"])


def test_ablations_give_every_drafter_the_same_budget(captions_bin, tmp_path):
    flags = ["--data-bin", captions_bin, "--work", tmp_path, "--smoke", "--until", "drafter"]
    done = recipe("ablations.sh", *flags, "--fine-tune", "3", "--updates", "2")
    assert stages(done) == ["prepare", "verifier", "fine-tune", "distill", "drafter"]
    runs = [read_checkpoint(path)["cfg"] for path in tmp_path.glob("[bd]*.pt")]
    assert [run["optimization"]["max_update"] for run in runs] == 6 * [2]
    assert all(run["optimization"] == runs[0]["optimization"] for run in runs)
    assert "fine-tuned.pt" in (tmp_path / "distilled" / "distill.json").read_text()
    name = "decoder.layers.3.fc1.weight"
    tuned, first = (
        StoredModel.read(f).weights[name] for f in (tmp_path / "fine-tuned.pt", VERIFIER)
    )
    assert 0 < (tuned - first).norm() < 0.1 * first.float().norm()


def test_a_training_that_is_killed_says_so():
    program = "import os, train; train.train = lambda _: os.kill(os.getpid(), 9); train.main()"
    done = subprocess.run(
        [sys.executable, "-c", program, "drafter.pt"],
        cwd=ROOT / "scripts" / "recipes",
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    assert "error: training was killed" in done.stderr


def test_a_spliced_source_joins_two_at_a_shared_pair(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts" / "recipes")
    sources = [[4, 5, 6, 7, 2], [8, 5, 6, 9, 2], [10, 11, 2]]
    made = set(map(tuple, import_module("splice").spliced(sources, rounds=20)))
    assert made == {*map(tuple, sources), (4, 5, 6, 9, 2), (8, 5, 6, 7, 2)}


@pytest.mark.parametrize("name", ["t5-small.en-de", "t5-base.en-de", "bart-large-cnn.summary"])
def test_the_news_recipe_ends_by_training_the_named_drafter(name, tmp_path, monkeypatch):
    """A shell function stands in for `specdec`, which would train for hours."""
    monkeypatch.chdir(tmp_path)
    for text in ("news/wmt-parallel.en", "news/wmt-mono.en", "cnndm/train.source"):
        Path(text).parent.mkdir(exist_ok=True)
        gzip.open(f"{text}.gz", "wb").close()
    Path("wmt").mkdir()
    Path("wmt/newstest2013.en").touch()
    monkeypatch.setenv("BASH_FUNC_specdec%%", '() { echo "$@"; }')
    done = recipe("news.sh", name, ".", "work")
    assert done.returncode == 0, done.stderr
    first, *_, last = done.stdout.splitlines()
    assert first.startswith("distill ")
    assert re.match(f"train .* -o work/{name} ", last)


def test_compare(tiny):
    systems = ["--system", "none", "--system", "copy", "--system", "copy beta=50 tau=99"]
    files = [DATA / "captions.en", DATA / "captions.de", "--every", "6", "--beam", "2"]
    script = ROOT / "scripts" / "recipes" / "compare.py"
    done = subprocess.run(
        [sys.executable, script, tiny("marian"), *files, *systems], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    plain, strict, relaxed, beams = table_rows(done.stdout)
    assert beams["System"] == "transformers, beam 2"
    assert (plain["= first"], plain["Speed-up"], strict["= first"]) == ("2/2", "1.00x", "2/2")
    assert relaxed["System"] == "copy beta=50 tau=99 (lossy)"
    assert relaxed["= first"] in ("0/2", "1/2")
    for more, message in ((["float7", "--beam", "0"], "float7"), (["int8"], "takes no --dtype")):
        refused = subprocess.run([*done.args, "--dtype", *more], capture_output=True, text=True)
        assert (refused.returncode, message in refused.stderr) == (2, True)


@pytest.mark.parametrize(
    ("name", "flags", "message"),
    [
        ("multi30k.sh", [], "one of --corpus and --data-bin"),
        ("multi30k.sh", ["--corpus", "/gone"], "/gone does not exist"),
        ("wmt.sh", ["en-ro", "--corpus", DATA, "--verifier", VERIFIER], "needs the --data-bin"),
        ("multi30k.sh", ["--corpus", DATA, "--verifier", "gone.pt"], "gone.pt does not exist"),
        ("multi30k.sh", ["--corpus", DATA, "--fine-tune", "0"], "--fine-tune takes a whole"),
        ("multi30k.sh", ["--corpus", DATA, "--updates", "1e3"], "--updates takes a whole"),
        ("t5.sh", ["--corpus", DATA, "--fine-tune", "9"], "needs a fairseq verifier"),
        ("t5.sh", ["--corpus", DATA, "--minutes", "5"], "takes no --minutes"),
        ("cnndm.sh", ["facebook/bart-base", "--data-bin", DATA], "reads raw text"),
        ("multi30k.sh", ["--corpus", DATA, "--until", "end"], "--until takes one of"),
        ("multi30k.sh", ["--corpus", DATA, "--fast"], "unknown argument --fast"),
        ("multi30k.sh", ["--corpus", DATA], "train.en"),
        ("multi30k.sh", ["--corpus", DATA, "--size", "big"], "--size takes one of: small base"),
        ("multi30k.sh", ["--corpus", DATA, "--minutes", "5"], "--minutes needs --size base"),
        ("multi30k.sh", ["--corpus", DATA, "--size", "base", "--minutes", "0"], "a whole number"),
        ("multi30k.sh", ["--corpus", DATA, "--arch", "transformer"], "--arch takes one of"),
        ("multi30k.sh", ["--corpus", DATA, "--teacher", VERIFIER], "needs the --data-bin"),
        ("wmt.sh", ["en-de", "--corpus", DATA, "--minutes", "5"], "takes no --minutes"),
        ("../gpu.sh", ["--stage", "base"], "needs --from or --corpus"),
        ("../gpu.sh", ["--stage", "all"], "--stage takes tests"),
        ("../gpu.sh", ["--from", DATA], "is not a pack"),
        ("../gpu.sh", ["--corpus", DATA], "lacks train.en"),
        ("../gpu.sh", ["--pack", DATA], "--pack takes only --corpus"),
        ("news.sh", [], "usage: news.sh t5-small.en-de"),
        ("wmt.sh", ["en-fr"], "en-de | de-en"),
    ],
)
def test_mistakes(name, flags, message, tmp_path):
    done = recipe(name, *flags, "--work", tmp_path)
    assert done.returncode
    assert message in done.stderr.splitlines()[-1]


def test_every_place_for_a_table_in_the_manual_gets_one(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    command, tables = import_module("benchmarks"), import_module("benchmark_tables").Tables
    names = {name for name in vars(tables) if not name.startswith("_")} - {"plot"}
    manual = "".join((ROOT / page).read_text("utf-8") for page in command.PAGES)
    once = command.filled(manual, {name: f"the table of {name}" for name in names})
    assert sorted(re.findall(r"^the table of (\w+)$", once, re.MULTILINE)) == sorted(names)
    assert command.filled(once, dict.fromkeys(names, "")) == command.filled(
        manual, dict.fromkeys(names, "")
    )
