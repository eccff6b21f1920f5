"""What users stored with release 767601a still opens, through the public surface alone."""

import json
import os
import re
import shutil
from pathlib import Path

import fairseq_tools
import pytest
from release_tools import (
    ATTACHED,
    ATTACHED_CHECKPOINT,
    DISTILL,
    DRAFTERS,
    RELEASES,
    REPORTS,
    SMALL_INDEPENDENT,
    STOPPED_RUNS,
    USER_DIR,
    VERIFIER,
    assert_keeps,
    assert_same_results,
    assert_stopped_run_goes_on,
    assert_went_on,
    drafted,
    fairseq_train,
    guesses,
    read_json,
    resuming,
    rows,
)

RELEASED = RELEASES / "767601a"


def released(name):
    return read_json(RELEASED / name)


def assert_drafts_as_well(passes, drafter):
    """The text would be right with any weights: only the passes show that they were read."""
    assert sum(passes) <= released("passes.json")[drafter] + 2  # for near-ties


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_drafter_drafts_as_well_as_it_did(drafter, command, stored):
    code, out, err = command(*drafted(drafter).split())
    assert (code, "warning" in err) == (0, False), err
    assert [row["text"] for row in rows(out)] == Path("greedy.out").read_text("utf-8").splitlines()
    assert_drafts_as_well([row["passes"] for row in rows(out)], drafter)


@pytest.mark.parametrize("drafter", DRAFTERS)
def test_a_drafter_guesses_what_it_guessed(drafter, monkeypatch):
    """A lost tensor can leave the passes on learnt text as they were, but it shows here."""
    if drafter in ("attached", ATTACHED_CHECKPOINT):
        # The C kernels round these to int8, which turns more near-ties than the release's float32.
        monkeypatch.setenv("SPECDEC_NATIVE", "0")
    pairs = zip(guesses(RELEASED / drafter), released("guesses.json")[drafter], strict=True)
    assert sum(new != old for new, old in pairs) <= 2  # for near-ties


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("drafter", ["attached", "independent.pt"])
def test_a_drafter_in_fairseq_generate(drafter):
    flags = ["--user-dir", USER_DIR, "--task", "specdec", "--drafter", drafter, "--block-size", 4]
    flags += ["--print-step", "--remove-bpe=sentencepiece"]
    results = fairseq_tools.generate("model", VERIFIER, *flags)
    assert [each.text for each in results] == Path("greedy.out").read_text("utf-8").splitlines()
    assert_drafts_as_well([each.passes for each in results], drafter)


def test_average_reads_a_checkpoint(run):
    run("average independent.pt -o again.pt")
    assert_drafts_as_well(
        [row["passes"] for row in rows(run(drafted("again.pt")))], "independent.pt"
    )


@pytest.mark.usefixtures("stored")
def test_fairseq_train_goes_on_with_an_independent_drafter():
    flags = "--arch spec_drafter_6_6 --restore-file independent.pt --max-update 2002"
    fairseq_train(f"distilled {SMALL_INDEPENDENT} {flags}", "resumed")
    assert_went_on("resumed/checkpoint_last.pt", "independent.pt")


def test_specdec_train_goes_on(run):
    assert_stopped_run_goes_on(run, RELEASED)


@pytest.mark.usefixtures("stored")
def test_fairseq_train_goes_on_with_an_attached_drafter():
    line = f"stopped/work/distilled {ATTACHED} --restore-file {ATTACHED_CHECKPOINT}"
    fairseq_train(line, "resumed")
    assert_went_on("resumed/checkpoint_last.pt", ATTACHED_CHECKPOINT)


def contents(folder, pattern):
    return {path.name: path.read_bytes() for path in Path(folder).glob(pattern)}


def test_finished_distilled_data_is_left_alone_and_is_read(run):
    # A new decoding would write this file again.
    Path("distilled/states/valid.0.bin").write_bytes(b"stored")
    run(f"{DISTILL} distilled")
    assert Path("distilled/states/valid.0.bin").read_bytes() == b"stored"

    run(f"ngram {VERIFIER} --distilled distilled --order 3 -o again.ngrams")
    passes = [row["passes"] for row in rows(run(drafted("again.ngrams")))]
    assert_drafts_as_well(passes, "captions.ngrams")


@pytest.mark.usefixtures("stored")
def test_stored_states_are_read_and_are_the_verifiers():
    shutil.copytree("distilled", "computed", ignore=shutil.ignore_patterns("states"))
    shutil.copytree("distilled", "zeroed")
    for path in Path("zeroed/states").iterdir():
        path.write_bytes(bytes(path.stat().st_size))
    flags = f"{ATTACHED} --max-update 3"
    read, computed, zeroed = (
        float(fairseq_train(f"{data} {flags}", f"on-{data}")["valid_loss"])
        for data in ("distilled", "computed", "zeroed")
    )
    # Stored states are rounded to 16 bits.
    assert 5 * abs(read - computed) < abs(read - zeroed)


def test_distill_goes_on(run):
    # The first part's states were stored, and would be written again if it were decoded again.
    kept = Path("half-distilled/states/train.0.bin")
    os.utime(kept, (1000, 1000))
    run(f"{DISTILL} half-distilled")
    assert kept.stat().st_mtime == 1000
    assert contents("half-distilled", "*.en*") == contents("distilled", "*.en*")
    sizes = [
        {name: len(states) for name, states in contents(folder, "states/*").items()}
        for folder in ("half-distilled", "distilled")
    ]
    assert sizes[0] == sizes[1]
    assert json.loads(Path("half-distilled/distill.json").read_text())["finished"]


@pytest.mark.parametrize("name", STOPPED_RUNS)
def test_generate_goes_on(name, run):
    output, lines = Path(f"{name}.out"), Path(f"{name}.out.partial/lines.1.unfinished")
    whole = output.read_bytes()
    output.unlink()
    # No model writes this word, so it can only come from the stored lines.
    lines.write_bytes(lines.read_bytes().replace(b" ", b" STORED ", 1))
    run(resuming(name))
    assert b" STORED " in output.read_bytes()
    resumed = output.read_bytes().replace(b" STORED ", b" ", 1)
    if "jsonl" in STOPPED_RUNS[name]:
        assert_same_results(rows(resumed), rows(whole))
    else:
        assert resumed == whole
    assert not lines.parent.exists()


@pytest.mark.parametrize("name", ["greedy", "sampled"])
def test_a_finished_output_is_known_by_its_mark(name, run, command):
    """git keeps neither extended attributes nor times, so they are put back here."""
    output, mark = Path(f"{name}.out"), released("marks.json")[name]
    shutil.rmtree(f"{name}.out.partial")
    os.utime(output, ns=(mark["time"], mark["time"]))
    try:
        for attribute, value in mark["attributes"].items():
            os.setxattr(output, attribute, value.encode())
    except (AttributeError, OSError):
        pytest.skip("the file system keeps no extended attributes")
    run(resuming(name))
    assert output.stat().st_mtime_ns == mark["time"]
    assert command(*resuming(name).split(), "--max-new-tokens", 5)[0] == 2


@pytest.mark.parametrize("name", ["score.json", "comparison.json"])
def test_score_keeps_its_json(name, run):
    # A signature names the version of sacreBLEU or rouge-score.
    new, old = (
        json.loads(re.sub(r"\d+\.\d+\.\d+", "", text))
        for text in (run(REPORTS[name]), Path(name).read_text("utf-8"))
    )
    # The release's ROUGE cut German words at each umlaut, which is corrected.
    assert all("tok:unicode" in new[key]["signature"] for key in new if key.startswith("rouge"))
    assert_keeps(new, old, r"^/rouge\w+/(score|signature)")


def test_bench_keeps_its_json(run):
    report = json.loads(run(REPORTS["bench.json"]))
    varying = "^/(date|hardware|versions)|second|peak_memory|/ratio"
    assert_keeps(report, released("bench.json") | {"format_version": 2}, varying)

    # Times differ from run to run, so their meaning shows in how they relate.
    plain, ours = report["systems"]
    ratio = ours["speed_up_over"][plain["name"]]["ratio"]
    assert ratio == pytest.approx(plain["seconds"] / ours["seconds"])
    assert ours["seconds"] == pytest.approx(sum(ours["batch_seconds"]))
    assert ours["seconds"] == pytest.approx(ours["encoder_seconds"] + ours["decoder_seconds"])
    assert ours["median_seconds"] == pytest.approx(ours["seconds"] / 2)
    assert ours["median_seconds"] <= ours["p95_seconds"] <= max(ours["batch_seconds"])
    speed = ours["by_batch_size"][0]["tokens_per_second"]
    assert speed == pytest.approx(ours["tokens"] / ours["seconds"])
