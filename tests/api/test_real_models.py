"""Published weights against transformers. `--corpora` adds the full-size comparisons."""

import subprocess
import sys

import pytest
import torch
from reference import Reference, assert_greedy, assert_same_beams
from tiny import ARTICLE, SENTENCES

import specdec

T5, FLAN, BART = "google-t5/t5-small", "google/flan-t5-small", "facebook/bart-large-cnn"
TO_GERMAN = "translate English to German: "


def compare(model, drafters, texts, loaded=None):
    """Returns the last drafter's results at batch size 1."""
    reference = Reference(model)
    limit = {} if model == BART else {"max_new_tokens": 200}
    expected = [reference.greedy(text, **limit) for text in texts]
    del reference
    loaded = loaded or specdec.load(model, device="cpu")
    for drafter in drafters:
        generator = loaded.with_drafter(drafter)
        # The default block size goes by the clock, and tokens per pass must not.
        for batch_size, size in ((8, None), (1, None if drafter == "none" else 7)):
            results = generator.generate(texts, batch_size=batch_size, block_size=size, **limit)
            pairs = list(zip(results, expected, strict=True))
            for result, each in pairs:
                assert_greedy(result, each)
                assert result.token_ids != each.tokens or result.text == each.text
            same = sum(result.token_ids == each.tokens for result, each in pairs)
            print(f"{model}, {drafter}, batch {batch_size}: {same}/{len(texts)} identical")
    return results


def tokens_per_pass(results):
    return sum(len(r.token_ids) for r in results) / sum(r.passes for r in results)


def test_a_known_translation():
    [result] = specdec.load(T5).generate(["The house is wonderful."], prefix=TO_GERMAN)
    assert result.text == "Das Haus ist wunderbar."
    assert result.token_ids == [644, 4598, 229, 19250, 5, 1]
    assert result.finish_reason == "eos"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces `ulimit -v`")
def test_it_decodes_under_a_cap_on_address_space():
    """Clusters set such a cap. PyTorch's CUDA libraries alone would take more."""
    if torch.version.cuda:
        pytest.skip("needs the CPU build of PyTorch")
    generate = [sys.executable, "-m", "specdec", "generate", T5, "--target-lang", "de"]
    done = subprocess.run(
        ["bash", "-c", 'ulimit -v 4000000 && exec "$@"', "-", *generate, "--threads", "2"],
        input="The house is wonderful.",
        capture_output=True,
        text=True,
    )
    assert done.stdout == "Das Haus ist wunderbar.\n", done.stderr


@pytest.mark.parametrize(("model", "other"), [(T5, FLAN), (FLAN, T5)])
def test_translation(model, other):
    results = compare(model, ["none", "copy", other], [TO_GERMAN + text for text in SENTENCES[:6]])
    assert tokens_per_pass(results) > 1.3


def test_the_shipped_drafter(caplog):
    texts = [f"{TO_GERMAN}{sentence}." for sentence in ARTICLE.split(". ")[:4]]
    assert tokens_per_pass(compare(T5, ["t5-small.en-de"], texts)) > 2
    assert "fine-tuned" not in caplog.text
    for other, drafter in ((FLAN, "t5-small.en-de"), (T5, "t5-base.en-de")):
        with pytest.raises(specdec.SpecDecError, match="has another size"):
            specdec.load(other, drafter=drafter)


def test_t5_reads_the_end_of_a_long_source():
    context = f"{ARTICLE} {ARTICLE[:1100]}. The new miller is called Rosalind Okafor."
    text = f"question: What is the new miller called? context: {context}"
    assert 700 < specdec.load(T5).checkpoint.tokenizer.count_tokens(text) < 800
    [result] = compare(T5, ["copy", "auto"], [text])
    assert (result.text, result.source_truncated) == ("Rosalind Okafor", False)


def test_summarization():
    generator = specdec.load(BART, drafter="bart-large-cnn.summary", device="cpu")
    results = compare(BART, ["copy"], [ARTICLE, ARTICLE[1200:]], generator)
    assert tokens_per_pass(results) > 2
    [drafted] = generator.generate([ARTICLE], block_size=7)
    assert drafted.token_ids == results[0].token_ids
    assert drafted.passes <= results[0].passes


@pytest.mark.parametrize("model", [T5, BART])
def test_literal_special_tokens_disturb_no_other_row(model):
    generator = specdec.load(model, device="cpu")
    odd = [f"a {token} b" for token in ("<unk>", "<mask>", "<pad>", "</s>")] + ["</s>", "<pad>"]
    [alone] = generator.generate(SENTENCES[:1], max_new_tokens=10)
    *others, together = generator.generate([*odd, SENTENCES[0]], max_new_tokens=10)
    assert together.token_ids == alone.token_ids
    assert together.log_probs == pytest.approx(alone.log_probs, abs=1e-3)
    assert all(result.token_ids for result in others)


def compare_beams(model, drafter, texts, **settings):
    reference = Reference(model)
    expected = [reference.beams(text, 4, **settings) for text in texts]
    del reference
    for name in ("none", drafter):
        generator = specdec.load(model, drafter=name, device="cpu")
        results = generator.generate(texts, beam=4, nbest=4, batch_size=1, **settings)
        for index, each in enumerate(expected):
            assert_same_beams(results[4 * index : 4 * index + 4], each)
        same = sum(a.token_ids == b[0][0] for a, b in zip(results[::4], expected, strict=True))
        print(f"{model}, {name}, beam 4: {same}/{len(texts)} identical")


def test_beam_search():
    texts = [TO_GERMAN + text for text in SENTENCES[:3]]
    compare_beams(T5, "t5-small.en-de", texts, max_new_tokens=200)


def test_full_size_beam_translation(first_lines):
    texts = [TO_GERMAN + line for line in first_lines("wmt/newstest2013.en", 200)]
    compare_beams(T5, "t5-small.en-de", texts, max_new_tokens=200)


def test_full_size_beam_summarization(first_lines):
    compare_beams(BART, "copy", first_lines("cnndm/valid.source", 10))


def test_full_size_translation(first_lines):
    texts = [TO_GERMAN + line for line in first_lines("wmt/newstest2013.en", 200)]
    compare(T5, ["none", "copy", FLAN, "t5-small.en-de"], texts)


def test_full_size_summarization(first_lines):
    compare(BART, ["none", "copy", "facebook/bart-base"], first_lines("cnndm/valid.source", 20))
