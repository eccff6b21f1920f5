"""A hint saves passes, and changes no token."""

import json
import re
import subprocess
import sys

import pytest
import requests
from document_tools import T5
from fairseq_tools import VERIFIER
from tiny import SENTENCES

import specdec

COMMAND = [sys.executable, "-m", "specdec"]
WALKING, LONG_HINT = "A man is walking.", "Ein Hund läuft. " * 1000


@pytest.mark.parametrize(
    "options", [{}, {"block_size": 5}, {"beam": 3}, {"sample": True, "seed": 1}]
)
def test_no_hint_changes_a_token(tiny, options, either_kernels):
    generator, texts = specdec.load(tiny("bart"), device="cpu"), SENTENCES[:6]
    options = options | {"max_new_tokens": 20}
    plain = generator.generate(texts, **options)
    hints = [plain[0].text, None, "", plain[3].text[5:], "nothing like it " * 2000, "</s>👍"]
    hinted = generator.generate(texts, hint=hints, **options)
    assert [result.token_ids for result in hinted] == [result.token_ids for result in plain]


def test_the_output_before_an_edit_saves_passes():
    generator = specdec.load(T5, dtype="int8", device="cpu")
    text = "The committee met on {} to discuss the budget of the library for the coming year."
    options = {"target_lang": "fr", "block_size": 11}
    [before] = generator.generate([text.format("Monday")], **options)
    [plain] = generator.generate([text.format("Friday")], **options)
    generator = generator.with_drafter(generator.drafter)
    [hinted] = generator.generate([text.format("Friday")], hint=before.text, **options)
    assert hinted == plain
    assert 3 * hinted.passes < plain.passes
    assert (
        "".join(generator.stream(text.format("Friday"), hint=before.text, **options)) == plain.text
    )


def test_a_hint_far_longer_than_its_source_in_a_fresh_process():
    """In this process, buffers that earlier tests left behind could hide an overflow."""
    done = subprocess.run(
        [*COMMAND, "generate", VERIFIER, "--input-format", "jsonl", "--device", "cpu"],
        input=json.dumps({"text": WALKING, "hint": LONG_HINT}),
        capture_output=True,
        text=True,
    )
    [plain] = specdec.load(VERIFIER, drafter="none", device="cpu").generate([WALKING])
    assert (done.returncode, done.stdout) == (0, f"{plain.text}\n"), done.stderr


def test_a_prediction_far_longer_than_its_source_leaves_the_server_up():
    [plain] = specdec.load(VERIFIER, drafter="none", device="cpu").generate([WALKING])
    serve = [*COMMAND, "serve", VERIFIER, "--port", "0", "--device", "cpu"]
    asked = {"model": str(VERIFIER), "prompt": WALKING, "temperature": 0, "max_tokens": 50}
    asked["prediction"] = {"type": "content", "content": LONG_HINT}
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            found = (re.search(r"http://[\d.:]+", line) for line in server.stderr)
            url = next(filter(None, found))[0]
            for _ in range(2):
                answer = requests.post(f"{url}/v1/completions", json=asked)
                assert answer.ok, answer.text
                assert answer.json()["choices"][0]["text"] == plain.text
        finally:
            server.terminate()


def test_a_row_of_jsonl_can_have_a_hint(command, tmp_path):
    row = {"text": "The house is wonderful.", "hint": "La maison est merveilleuse."}
    (path := tmp_path / "in").write_text(json.dumps(row))
    _, out, err = command(
        "generate", T5, "-i", path, "--input-format", "jsonl", "--target-lang", "fr"
    )
    assert out == "La maison est merveilleuse.\n"
    assert "drafted by hint" in err


@pytest.mark.parametrize(
    ("drafter", "options", "message"),
    [
        ("copy", {"hint": "a"}, "needs drafter auto"),
        ("auto", {"hint": "a", "beta": 2}, "could change the text"),
        ("auto", {"hint": ["a"]}, "1 hints, but there are more texts"),
        ("auto", {"hint": ["a"] * 3}, "more hints than there are texts"),
        ("auto", {"hint": 5}, "must be a string"),
    ],
)
def test_a_hint_that_cannot_be_honoured_is_refused(tiny, drafter, options, message):
    with pytest.raises(specdec.SpecDecError, match=message):
        specdec.load(tiny("bart"), drafter=drafter).generate(["a", "b"], **options)
