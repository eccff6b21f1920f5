"""`specdec generate` from file to file: killed, resumed, shared out, and given bad lines."""

import gzip
import hashlib
import json
import os
import random
import subprocess
import sys
import time
from contextlib import contextmanager

import pytest
from fairseq_tools import CAPTIONS, DRAFTER, VERIFIER
from tiny import DATA
from torchrun import in_two_processes

from specdec import job
from specdec.decoding.request import Request
from specdec.errors import SpecDecError
from specdec.io.records import sampled_digest
from specdec.loaders.fairseq.stored import StoredModel
from specdec.resuming import output
from specdec.resuming.parts import Shard, claimed

TEXT = DATA / "captions.en"
SAMPLED = ["--sample", "--num-samples", 2]


@pytest.fixture
def generate(command, tmp_path):
    """The exit code, what `out` holds, and stderr."""

    def run(*flags, out="out", model=VERIFIER):
        code, _, err = command("generate", model, "-i", TEXT, "-o", tmp_path / out, *flags)
        return code, (tmp_path / out).read_bytes() if (tmp_path / out).exists() else None, err

    return run


@pytest.fixture
def interrupt(generate, monkeypatch):
    """Runs until Ctrl-C is pressed, after this many results."""
    monkeypatch.setattr(output, "_LARGEST_PART", 4)

    def run(results, *flags):
        allowed, result = iter(range(results)), job.Finished.results

        def counted(*arguments):
            if next(allowed, None) is None:
                raise KeyboardInterrupt
            return result(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(job.Finished, "results", counted)
            code, _, err = generate("--batch-size", 1, *flags)
        assert (code, "go on with --resume" in err) == (130, True)

    return run


def lines_in(folder):
    try:
        return sum(path.read_bytes().count(b"\n") for path in folder.glob("lines.*"))
    except FileNotFoundError:  # a part has just been finished
        return 0


@contextmanager
def killed_at_the_end(*arguments):
    with subprocess.Popen([sys.executable, "-m", "specdec", *map(str, arguments)]) as running:
        try:
            yield running
        finally:
            running.kill()


def test_runs_killed_at_random_points_lose_and_double_nothing(generate, tmp_path):
    (text := tmp_path / "text").write_text("\n".join([*CAPTIONS, ""] * 6))
    flags, draws = ["-i", text, *SAMPLED, "--seed", 5, "--batch-size", 1], random.Random(0)
    folder = tmp_path / "out.partial"
    for _ in range(3):
        wanted = lines_in(folder) + draws.randint(1, 25)
        with killed_at_the_end(
            "generate", VERIFIER, "-o", tmp_path / "out", *flags, "--resume"
        ) as running:
            while lines_in(folder) < wanted:
                assert running.poll() is None
                time.sleep(draws.random() / 100)
    assert not (tmp_path / "out").exists()
    _, resumed, err = generate(*flags, "--resume", "--batch-size", 4)
    assert resumed == generate(*flags, out="whole")[1]
    assert "done by an earlier run" in err
    assert {path.name for path in tmp_path.iterdir()} == {"text", "out", "whole"}


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("lines.5.unfinished", lambda text: text + b"half a li"),
        ("lines.5.unfinished", lambda text: text[:-9] + b"\0" * 8 + b"\n"),
        ("lines.1", lambda text: text[:50]),
    ],
)
def test_what_is_damaged_is_done_again(name, damage, generate, interrupt, tmp_path):
    interrupt(6)
    (path := tmp_path / "out.partial" / name).write_bytes(damage(path.read_bytes()))
    assert generate("--resume")[1] == generate(out="whole")[1]


def test_a_resumed_run_keeps_the_seed_that_was_drawn(generate, interrupt, tmp_path):
    interrupt(5, *SAMPLED)
    seed = json.loads((tmp_path / "out.partial/generate.json").read_text())["seed"]
    _, resumed, err = generate(*SAMPLED, "--resume")
    assert f"--seed {seed}" in err
    assert resumed == generate(*SAMPLED, "--seed", seed, out="whole")[1]


def test_resuming_a_finished_run_does_nothing(generate, tmp_path):
    _, first, _ = generate(*SAMPLED)
    if not getattr(os, "listxattr", lambda _: [])(tmp_path / "out"):
        pytest.skip("needs extended attributes")
    assert generate(*SAMPLED, "--resume")[:2] == (0, first)
    assert "another --num-samples" in generate("--resume")[2]
    (tmp_path / "out").write_text("edited")
    assert generate("--resume")[1].count(b"\n") == len(CAPTIONS)


def test_runs_of_different_sizes_keep_each_other_out(tmp_path):
    alone, second_of_two = Shard(0, 1, 0), Shard(1, 2, 0)
    for first, second in ((alone, second_of_two), (second_of_two, alone)):
        with claimed(tmp_path, first, tmp_path), pytest.raises(SpecDecError, match="another run"):
            claimed(tmp_path, second, tmp_path).__enter__()


def test_a_run_resumes_only_as_itself(generate, interrupt, tiny, tmp_path):
    interrupt(6)
    symbols = (VERIFIER.parent / "dict.en.txt").read_text("utf-8").splitlines(keepends=True)
    (tmp_path / "dict").write_text("".join(reversed(symbols)), "utf-8")
    assert generate("--drafter", tmp_path / "typo.pt")[0] == 2  # and the lines stay where they are
    for flags, what in [
        (["--source-dict", tmp_path / "dict"], "dictionary"),
        (["-i", DATA / "sentences.en"], "input"),
        (["--beam", 2], "--beam"),
        (["--format", "jsonl"], "--format"),
        (["--dtype", "int8"], "--dtype"),
    ]:
        code, _, err = generate("--resume", *flags)
        assert (code, f"with another {what}" in err) == (2, True)
    assert "another model" in generate("--resume", model=tiny("t5"))[2]
    assert "6 done by an earlier run" in generate("--resume", "--drafter", "none")[2]


def test_starting_again_keeps_the_earlier_lines(generate, interrupt, tmp_path):
    interrupt(6)
    code, _, err = generate("--beam", 2)
    [aside] = tmp_path.glob("out.*.partial")
    assert (code, lines_in(aside), str(aside) in err) == (0, 6, True)
    aside.rename(tmp_path / "out.partial")
    assert generate("--resume")[1] == generate(out="whole")[1]


def test_a_second_run_on_the_same_output_is_refused(generate, command, tmp_path):
    (text := tmp_path / "text").write_text("\n".join(CAPTIONS * 200))
    for name, second in (("generate", ["--resume"]), ("distill", [])):
        flags = [name, VERIFIER, "-i", text, "-o", tmp_path / name, "--batch-size", 1]
        with killed_at_the_end(*flags) as running:
            while not list(tmp_path.glob(f"{name}*/{name}.json")):
                assert running.poll() is None
                time.sleep(0.01)
            for more in ([], second):
                code, _, err = command(*flags, *more)
                assert (code, "another run is writing" in err) == (2, True)


def test_torchrun_gives_the_lines_in_order(generate, tmp_path):
    flags = ["-i", TEXT, *SAMPLED, "--seed", 1, "--device", "cpu"]
    done = in_two_processes(
        "-m", "specdec", "generate", VERIFIER, *flags, "-o", tmp_path / "out.gz"
    )
    assert done.stderr.count("specdec: 12 samples") == 2, done.stderr
    assert gzip.decompress((tmp_path / "out.gz").read_bytes()) == generate(*flags)[1]
    assert {path.name for path in tmp_path.iterdir()} == {"out", "out.gz"}


def test_streams_cannot_be_resumed_or_shared(command, monkeypatch):
    assert "needs a regular file" in command("generate", VERIFIER, "-i", TEXT, "--resume")[2]
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert command("generate", VERIFIER, "-i", TEXT)[1].count("\n") == len(CAPTIONS)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "none")
    assert "under torchrun" in command("generate", VERIFIER, "-i", TEXT)[2]


def test_an_empty_input_gives_an_empty_output(generate, tmp_path):
    (tmp_path / "empty").touch()
    assert generate("-i", tmp_path / "empty")[:2] == (0, b"")


def test_bad_lines_are_named_and_keep_their_places(generate, tmp_path):
    good = json.dumps({"text": CAPTIONS[0]}).encode()
    bad = [b"{", b'{"text": "\xfc"}', b"\0", b"a" * 2**22, b'{"text": "a", "target_lang": "x"}']
    (path := tmp_path / "rows").write_bytes(b"\n".join(row for each in bad for row in (good, each)))
    flags = ["-i", path, "--input-format", "jsonl", "--beam", 2, "--nbest", 2]
    assert generate(*flags)[:2] == (2, None)
    code, out, err = generate(*flags, "--on-error", "empty")
    lines = out.decode().split("\n")[:-1]
    assert (code, all(lines[:2]), lines) == (0, True, [*lines[:2], "", ""] * 5)
    *warnings, summary = err.splitlines()
    assert [warning.split()[3].rstrip(":") for warning in warnings] == ["2", "4", "6", "8", "10"]
    assert "5 failed" in summary


def test_a_line_that_fails_in_the_model_spoils_no_other(generate, monkeypatch):
    whole, extend = generate(out="whole")[1].split(b"\n"), Request.extend

    def fails_on_line_4(request, *arguments):
        if request.number == 3:
            raise SpecDecError("the model's scores are not numbers")
        extend(request, *arguments)

    monkeypatch.setattr(Request, "extend", fails_on_line_4)
    _, out, err = generate("--on-error", "empty")
    assert out.split(b"\n") == [*whole[:3], b"", *whole[4:]]
    assert "line 4: the model's scores" in err


def test_a_file_run_opens_its_drafter_once_and_hashes_no_whole_file(generate, monkeypatch):
    opened, read = [], StoredModel.read.__func__
    monkeypatch.setattr(
        StoredModel, "read", classmethod(lambda cls, path: opened.append(path) or read(cls, path))
    )
    monkeypatch.setattr(hashlib, "file_digest", None)
    assert generate("--drafter", DRAFTER, "--beta", 2)[0] == 0
    assert opened == [VERIFIER, DRAFTER]


def test_a_sampled_digest_tells_large_files_apart(tmp_path):
    weights, digests = bytearray(40 << 20), set()
    for start in (None, 0, 20_000_000, len(weights) - 30_000):
        if start is not None:  # about as much as one small matrix
            weights[start : start + 30_000] = b"\1" * 30_000
        (tmp_path / "weights").write_bytes(weights)
        digests.add(sampled_digest([tmp_path / "weights"]))
    assert len(digests) == 4
