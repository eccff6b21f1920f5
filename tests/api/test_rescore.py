"""`rescore` against transformers' loss and against our own decoding."""

import json

import pytest
import torch
from fairseq_tools import VERIFIER
from tiny import RECIPES, SENTENCES

import specdec

SOURCES, TARGETS = [*SENTENCES[:3], "", "a"], [*SENTENCES[3:6], "A cat.", ""]
LANGUAGES = {
    "mbart50": ("en_XX", "pl_PL"),
    "m2m100": ("en", "de"),
    "nllb": ("eng_Latn", "deu_Latn"),
}


@pytest.mark.parametrize("name", sorted(RECIPES.keys() - {"mbart"}))
def test_the_log_probs_are_transformers(name, tiny, reference, either_kernels, monkeypatch):
    theirs, languages = reference(name), LANGUAGES.get(name, ())
    for attribute, code in zip(("src_lang", "tgt_lang"), languages, strict=False):
        monkeypatch.setattr(theirs.tokenizer, attribute, code, raising=False)
    options = dict(zip(("source_lang", "target_lang"), languages, strict=False))
    found = specdec.load(tiny(name), device="cpu").rescore(SOURCES, TARGETS, **options)
    for source, target, scored in zip(SOURCES, TARGETS, found, strict=True):
        batch = theirs.tokenizer(source, text_target=target, return_tensors="pt")
        labels = batch.pop("labels")
        if name == "fsmt":  # transformers spells targets in the source's vocabulary
            ids = {piece: token for token, piece in theirs.tokenizer.decoder.items()}
            labels = torch.tensor([[ids[p] for p in [*theirs.tokenizer.tokenize(target), "</s>"]]])
        assert scored.token_ids == labels[0].tolist()
        prompt = theirs.as_prompt(scored.token_ids[:-1])
        logits = theirs.model(**batch, decoder_input_ids=prompt, use_cache=False).logits[0]
        expected = logits.log_softmax(-1).gather(1, labels.T).flatten().tolist()
        torch.testing.assert_close(scored.log_probs, expected, atol=2e-3, rtol=0)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_an_output_gets_the_scores_that_it_was_decoded_with(dtype):
    generator = specdec.load(VERIFIER, device="cpu", dtype=dtype)
    sources = ["A dog runs.", "Two men are sitting on a bench in the park."] * 40
    results = generator.generate(sources)
    found = generator.rescore(sources, [result.text for result in results])
    for scored, result in zip(found, results, strict=True):
        assert scored.token_ids == result.token_ids
        assert scored.log_probs == pytest.approx(
            result.log_probs, abs=0.1 * (dtype == "int8") + 1e-3
        )


@pytest.mark.parametrize(
    ("sources", "targets", "options", "message"),
    [
        (["a", "b"], ["c"], {}, "2 sources and 1 targets"),
        ("a", "b", {}, "lists of strings"),
        (["a"], [None], {}, "target 1 must be a string"),
        (["a"], ["b"], {"beam": 2}, "rescore takes no beam"),
        (["a", "b"], ["c", "word " * 100], {}, "the target of input 2 has .* the limit is 64"),
    ],
)
def test_refusals(sources, targets, options, message, bart):
    with pytest.raises(specdec.SpecDecError, match=message):
        bart.rescore(sources, targets, **options)


def test_the_command(bart, tiny, command, tmp_path):
    (tmp_path / "src").write_text("\n".join(SOURCES) + "\n\n\n")
    (tmp_path / "tgt").write_text("\r\n".join(TARGETS) + "\r\n", "utf-16")
    arguments = "rescore", tiny("bart"), "-i", tmp_path / "src", "-t", tmp_path / "tgt"
    expected = bart.rescore(SOURCES, TARGETS)
    lines = [f"{sum(each.log_probs):.4f}\t{len(each.token_ids)}\n" for each in expected]
    assert command(*arguments) == (0, "".join(lines), "")
    rows = command(*arguments, "--format", "jsonl")[1].splitlines()
    assert [specdec.Scored(**json.loads(row)) for row in rows] == expected

    assert "would be lost" in command(*arguments, "-o", tmp_path / "tgt")[2]
    (tmp_path / "tgt").write_text("one\n")
    code, out, err = command(*arguments)
    assert (code, out) == (2, "")
    assert "src has a line 2, and" in err
