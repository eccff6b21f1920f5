"""What users stored with release b272426 still opens, through the public surface alone."""

from pathlib import Path

import pytest
from release_tools import (
    ATTACHED_CHECKPOINT,
    BLOCKWISE,
    CUT_RUNS,
    LATER_DRAFTERS,
    RELEASES,
    TRANSLATE,
    VERIFIER,
    assert_keeps,
    assert_same_results,
    assert_stopped_run_goes_on,
    assert_went_on,
    drafted,
    fairseq_train,
    guesses,
    read_json,
    rows,
)

RELEASED = RELEASES / "b272426"


@pytest.mark.parametrize("drafter", LATER_DRAFTERS)
def test_a_drafter_drafts_as_well_as_it_did(drafter, command, stored):
    code, out, err = command(*drafted(drafter).split())
    assert (code, "warning" in err) == (0, False), err
    greedy = (RELEASES / "767601a" / "greedy.out").read_text("utf-8").splitlines()
    assert [row["text"] for row in rows(out)] == greedy
    # The slack is for near-ties.
    assert sum(row["passes"] for row in rows(out)) <= read_json("passes.json")[drafter] + 2


@pytest.mark.usefixtures("stored")
@pytest.mark.parametrize("drafter", LATER_DRAFTERS)
def test_a_drafter_guesses_what_it_guessed(drafter, monkeypatch):
    monkeypatch.setenv("SPECDEC_NATIVE", "0")  # the guesses were stored in float32
    pairs = zip(guesses(drafter), read_json("guesses.json")[drafter], strict=True)
    assert sum(new != old for new, old in pairs) <= 2  # for near-ties


@pytest.mark.usefixtures("stored")
def test_fairseq_train_goes_on_with_blockwise_heads():
    Path("distilled").symlink_to(RELEASES / "767601a" / "distilled")
    fairseq_train(f"distilled {BLOCKWISE} --restore-file blockwise.pt --max-update 402", "resumed")
    assert_went_on("resumed/checkpoint_last.pt", "blockwise.pt")


@pytest.mark.parametrize("drafter", ["attached", ATTACHED_CHECKPOINT])
def test_once_a_drafter_is_added_auto_finds_it(drafter, run, command, home):
    run(f"drafters add {drafter} --name mine --model {VERIFIER}")
    code, _, err = command(*drafted("auto").split())
    assert (code, "drafted by mine" in err) == (0, True), err


def test_specdec_train_goes_on(run):
    assert_stopped_run_goes_on(run, RELEASED)


@pytest.mark.parametrize("name", CUT_RUNS)
def test_generate_goes_on_and_cuts_a_long_line_as_it_did(name, run):
    """A new run would refuse that line with the fairseq model, and read all of it with T5."""
    output, lines = Path(f"{name}.out"), Path(f"{name}.out.partial/lines.1.unfinished")
    whole = rows(output.read_text("utf-8"))
    output.unlink()
    assert whole[-1]["source_truncated"]
    assert b'"source_truncated": true' not in lines.read_bytes()
    # No model writes this word, so it can only come from the stored lines.
    lines.write_bytes(lines.read_bytes().replace(b'"text": "', b'"text": "STORED ', 1))
    whole[0]["text"] = f"STORED {whole[0]['text']}"
    run(CUT_RUNS[name])
    assert_same_results(rows(output.read_text("utf-8")), whole)
    assert not lines.parent.exists()


def test_translate_keeps_its_report(run):
    run(f"{TRANSLATE} again.json")
    assert_keeps(read_json("again.json"), read_json("report.json"))
