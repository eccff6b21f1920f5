"""`specdec generate`, in this process where that is enough and as a real process where not."""

import gzip
import json
import os
import pty
import re
import resource
import select
import signal
import subprocess
import sys
import termios
from contextlib import contextmanager, suppress
from dataclasses import asdict
from subprocess import PIPE

import pytest
from tiny import ARTICLE, DATA, SENTENCES

import specdec

SAMPLE = DATA / "sentences.en"
PATIENCE_SECONDS = 120


@pytest.fixture
def generate(command):
    return lambda *arguments: command("generate", *arguments)


@pytest.fixture
def process(tiny):
    @contextmanager
    def start(*arguments, **settings):
        command = [sys.executable, "-m", "specdec", "generate", tiny("t5"), "--max-new-tokens", "6"]
        streams = {"stdin": PIPE, "stdout": PIPE, "stderr": PIPE, "bufsize": 0}
        with subprocess.Popen([*command, *arguments], **streams | settings) as running:
            try:
                yield running
            finally:
                running.kill()

    return start


def next_line(stream):
    assert select.select([stream], [], [], PATIENCE_SECONDS)[0], "no answer"
    return stream.readline().decode()


def test_file_stdin_and_api_agree(tiny, generate, process, tmp_path):
    texts = [*SENTENCES[:3], "", " ", "Grüße\tund\u2028so\rweiter"]
    (path := tmp_path / "in").write_bytes("\r\n".join(texts).encode("utf-8-sig"))
    results = specdec.load(tiny("t5")).generate(texts, max_new_tokens=6)
    expected = "".join(f"{result.text}\n" for result in results)
    assert generate(tiny("t5"), "-i", path, "--max-new-tokens", 6)[:2] == (0, expected)
    ascii_locale = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    with process(env=ascii_locale) as running:
        assert running.communicate(gzip.compress(path.read_bytes()))[0].decode() == expected


def as_rows(results):
    return [
        asdict(result) | {"warnings": list(result.warnings), "line": line, "rank": 1}
        for line, result in enumerate(results, start=1)
    ]


def test_jsonl_rows_are_the_results(tiny, bart, generate):
    flags = "--beta 90 --tau 4 --block-size 3 --forced-eos-token-id none --max-new-tokens 9"
    flags += " --bad-words-ids 5,6 7 --suppress-tokens --format jsonl"
    _, out, err = generate(tiny("bart"), "-i", SAMPLE, "--device", "cpu", *flags.split())
    options = {"beta": 90, "tau": 4, "block_size": 3, "max_new_tokens": 9}
    options |= {"forced_eos_token_id": "none", "bad_words_ids": [[5, 6], [7]]}
    results = bart.generate(SENTENCES, **options)
    assert [json.loads(line) for line in out.splitlines()] == as_rows(results)
    assert "lossy" in err


def test_jsonl_input_has_languages_for_each_line(tiny, generate, tmp_path):
    rows = [{"text": "Hello\nthere", "target_lang": "fr", "id": 7}, {"text": "Hello"}]
    (path := tmp_path / "in").write_text("\n\n".join(map(json.dumps, rows)))
    flags = "--input-format jsonl --format jsonl --target-lang de --max-new-tokens 4"
    _, out, _ = generate(tiny("m2m100"), "-i", path, *flags.split())
    expected = specdec.load(tiny("m2m100")).generate(
        ["Hello\nthere", "", "Hello"], target_lang=["fr", None, "de"], max_new_tokens=4
    )
    assert [json.loads(line) for line in out.splitlines()] == as_rows(expected)


def test_a_newline_in_the_output_stays_on_its_line(tiny, reference, generate):
    [newline] = reference("bart").tokenizer("\n", add_special_tokens=False)["input_ids"]
    _, out, _ = generate(tiny("bart"), "-i", SAMPLE, "--forced-bos-token-id", newline)
    assert len(out.splitlines()) == len(SENTENCES)


def test_warnings_and_the_summary(tiny, generate, tmp_path):
    (path := tmp_path / "in").write_text(f"short\n\n{ARTICLE}\n")
    lengths = ["--min-new-tokens", 5, "--max-new-tokens", 5, "--max-source-tokens", 64]
    _, _, err = generate(tiny("bart"), "-i", path, "--drafter", "none", *lengths)
    warning, at_limit, summary = err.splitlines()
    assert "lines 1, 3: the output hit the length limit" in at_limit
    assert re.fullmatch(r"specdec: warning: line 3 has \d+ tokens and is truncated to 64", warning)
    assert re.match(
        r"specdec: 3 lines, 10 tokens, 1.00 tokens per pass, [\d.]+ tokens per", summary
    )
    assert "2 hit the length limit" in summary


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{bart} --beta many", "--beta"),
        ("{bart} --tau 1", "--tau"),
        ("{bart} --threads 0", "--threads"),
        ("{bart} --dtype int4", "--dtype"),
        ("{bart} --bad-words-ids 1,x", "--bad-words-ids"),
        ("{bart} --no-such-flag", "--no-such-flag"),
        ("{bart} --target-lang de", "no language codes"),
        ("{bart} --drafter {t5}", "another vocabulary"),
        ("{bart} -i {tmp}/missing", "cannot read .*missing: No such file"),
        ("{bart} -i {tmp}", "Is a directory"),
        ("{bart} -i {tmp}/latin", "line 2001 .*--encoding"),
        ("{bart} --input-format jsonl", "line 1 is not JSON"),
        ("{bart} -i {tmp}/rows --input-format jsonl --batch-size 1", "line 2: .*no language"),
        ("{tmp}/no/model", "no model at"),
        ("{tmp}/latin", "is a file"),
        ("{tmp}/no/model -o {tmp}/no/out", "cannot write"),  # before the model is looked for
        ("{bart} -i {tmp}/out -o {tmp}/out", "it is an input"),
    ],
)
def test_a_mistake_gives_one_line_and_touches_nothing(arguments, message, tiny, generate, tmp_path):
    (tmp_path / "out").write_text("mine\n")
    (tmp_path / "latin").write_bytes(b"fine\n" * 2000 + b"\xfc\n")
    (tmp_path / "rows").write_text('{"text": "a"}\n{"text": "b", "target_lang": "de"}\n')
    words = arguments.format(bart=tiny("bart"), t5=tiny("t5"), tmp=tmp_path).split()
    for output in ("-", tmp_path / "out"):
        code, out, err = generate("-i", SAMPLE, "-o", output, *words)
        assert (code, out) == (2, "")
        assert re.fullmatch(f"specdec: error: .*{message}.*\n", err)
    assert (tmp_path / "out").read_text() == "mine\n"
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize("arguments", [["--help"], ["generate", "--help"], ["bench", "--help"]])
def test_help_does_not_import_torch(arguments):
    command = [sys.executable, "-X", "importtime", "-m", "specdec", *arguments]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "usage: specdec" in done.stdout
    assert " specdec.cli.main\n" in done.stderr
    assert not re.search(r" (torch|transformers)\n", done.stderr)


def test_an_open_pipe_is_answered_line_by_line_and_a_closed_one_ends_quietly(process):
    with process() as running:
        for text in SENTENCES[:2]:
            running.stdin.write(f"{text}\n".encode())
            assert next_line(running.stdout).endswith("\n")
        running.stdout.close()
        running.stdin.write(b"one more\n")
        assert running.wait(PATIENCE_SECONDS) == 128 + signal.SIGPIPE
        assert running.stderr.read() == b""


def test_an_endless_line_is_refused_without_waiting_for_its_end(process):
    with process() as running:
        with suppress(BrokenPipeError):
            for _ in range(20):
                running.stdin.write(b"a" * 2**16)
        assert running.wait(PATIENCE_SECONDS) == 2
        assert "over 1 MB" in next_line(running.stderr)


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_run_leaves_the_old_output(stop, process, tmp_path):
    (path := tmp_path / "out").write_text("old\n")

    def allow_interrupts():  # a background shell job starts with them ignored
        signal.signal(signal.SIGINT, signal.default_int_handler)

    flags = ["--batch-size", "1", "--max-source-tokens", "64"]
    with process("-o", path, *flags, preexec_fn=allow_interrupts) as running:
        running.stdin.write(f"short\n{ARTICLE}\n".encode())
        assert "line 2" in next_line(running.stderr)  # so line 1 is done
        running.send_signal(stop)
        assert running.wait(PATIENCE_SECONDS) == 128 + stop
        assert "unfinished output is in" in next_line(running.stderr)
    assert path.read_text() == "old\n"


def test_a_full_disk_leaves_the_old_output(process, tmp_path):
    (path := tmp_path / "out").write_text("old\n")

    def shrink_the_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (600, 600))

    arguments = ["-i", SAMPLE, "-o", path, "--format", "jsonl"]
    no_caches = os.environ | {"PYTHONDONTWRITEBYTECODE": "1"}
    with process(*arguments, preexec_fn=shrink_the_disk, env=no_caches) as running:
        err = running.communicate()[1].decode()
    assert running.returncode == 2
    assert "cannot write" in err.splitlines()[-1]
    assert path.read_text() == "old\n"


def test_a_terminal_gets_a_progress_bar(process):
    screen, terminal = pty.openpty()
    termios.tcsetwinsize(terminal, (24, 80))
    with process("-i", SAMPLE, stderr=terminal) as running:
        out = running.communicate()[0]
    shown = os.read(screen, 2**16).decode()
    os.close(screen)
    os.close(terminal)
    assert f"/{len(SENTENCES)} [" in shown
    assert out.count(b"\n") == len(SENTENCES)
