"""A hint saves passes, and changes no token."""

import json

import pytest
from documents import T5
from tiny import SENTENCES

import specdec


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
    generator = specdec.Generator(
        generator._checkpoint, generator._engine.with_drafter(generator._engine.drafter)
    )
    [hinted] = generator.generate([text.format("Friday")], hint=before.text, **options)
    assert hinted == plain
    assert 3 * hinted.passes < plain.passes
    assert (
        "".join(generator.stream(text.format("Friday"), hint=before.text, **options)) == plain.text
    )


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
        ("copy", {"hint": "a"}, "needs --drafter auto"),
        ("auto", {"hint": "a", "beta": 2}, "could change the text"),
        ("auto", {"hint": ["a"]}, "1 hints, but there are more texts"),
        ("auto", {"hint": ["a"] * 3}, "more hints than there are texts"),
        ("auto", {"hint": 5}, "must be a string"),
    ],
)
def test_a_hint_that_cannot_be_honoured_is_refused(tiny, drafter, options, message):
    with pytest.raises(specdec.SpecDecError, match=message):
        specdec.load(tiny("bart"), drafter=drafter).generate(["a", "b"], **options)
