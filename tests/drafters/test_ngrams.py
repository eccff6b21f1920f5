"""The n-gram drafter, and `specdec ngram`."""

import gzip
from collections import Counter

import numpy as np
import pytest
import safetensors.numpy
import transformers
from fairseq_tools import CAPTIONS, VERIFIER
from hypothesis import given
from hypothesis import strategies as st
from tiny import DATA, RECIPES, SENTENCES

import specdec
from specdec.drafters.ngram import Ngrams, StoredNgrams
from specdec.loaders.opening import open_verifier

TOKENS = st.lists(st.integers(0, 3), max_size=7)
# Written by `specdec ngram` in format 1, from captions.de with --order 3.
RELEASED = DATA.parent / "tests" / "data" / "captions.ngrams"


def tokens_per_pass(results):
    return sum(len(r.token_ids) for r in results) / sum(r.passes for r in results)


@given(st.lists(TOKENS.filter(bool), min_size=1, max_size=5), st.integers(1, 5), TOKENS)
def test_followers_are_counted_for_each_ending_that_was_seen(lines, order, output):
    history, expected = ["start", *output], []
    for length in reversed(range(min(order, len(history) + 1))):
        ending = history[len(history) - length :]
        expected.append(
            Counter(
                line[end]
                for line in (["start", *line] for line in lines)
                for end in range(max(length, 1), len(line))
                if line[end - length : end] == ending
            )
        )
    found = Ngrams.count(lines, order, vocab_size=4).followers(output)
    counted = [dict(zip(tokens.tolist(), counts.tolist(), strict=True)) for tokens, counts in found]
    assert [each for each in counted if each] == [each for each in expected if each]


@pytest.fixture(scope="module")
def greedy():
    return specdec.load(VERIFIER, drafter="none").generate(CAPTIONS)


def test_from_text_and_from_distilled_data(greedy, command, tmp_path):
    text = "".join(f"{result.text}\r\n\r\n" for result in greedy)
    (tmp_path / "text.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    captions = DATA / "captions.en"
    assert (
        command("distill", VERIFIER, "-i", captions, "--valid", captions, "-o", tmp_path / "d")[0]
        == 0
    )
    yields = []
    for source in (["-i", tmp_path / "text.gz"], ["--distilled", tmp_path / "d"]):
        for order in ([], ["--order", 5]):
            code, _, err = command("ngram", VERIFIER, *source, *order, "-o", tmp_path / "grams")
            assert code == 0
            assert f"from {len(CAPTIONS)} lines" in err
            generator = specdec.load(VERIFIER, drafter=tmp_path / "grams")
            results = generator.generate(CAPTIONS, block_size=5)
            assert [r.token_ids for r in results] == [r.token_ids for r in greedy]
            yields.append(tokens_per_pass(results))
    assert 2 < yields[0] < yields[1]
    assert yields[:2] == pytest.approx(yields[2:], abs=0.1)


def test_a_released_file_still_drafts(greedy):
    results = specdec.load(VERIFIER, drafter=RELEASED).generate(CAPTIONS)
    assert [r.token_ids for r in results] == [r.token_ids for r in greedy]
    assert tokens_per_pass(results) > 1.5


def test_it_backs_off_where_the_rules_ban_every_follower(greedy):
    generator = specdec.load(VERIFIER, drafter=RELEASED)
    size = open_verifier(VERIFIER).config.decoder.vocab_size
    [(openers, _), *_] = StoredNgrams.find(RELEASED).load(size).followers([])
    options = {"begin_suppress_tokens": openers.tolist(), "max_new_tokens": 2, "block_size": 1}
    results = generator.generate(CAPTIONS[:1], sample=True, lenience=1e-30, seed=0, **options)
    assert results[0].passes == 1


@pytest.mark.parametrize("name", RECIPES)
def test_outputs_are_split_as_each_family_splits_them(name, tiny):
    tokenizer, theirs = open_verifier(tiny(name)).tokenizer, transformers.AutoTokenizer
    [tokens] = tokenizer.encode_outputs(SENTENCES[:1])
    assert tokenizer.decode(tokens) == SENTENCES[0]
    if name.startswith("marian"):
        assert tokens == theirs.from_pretrained(tiny(name))(text_target=SENTENCES[0]).input_ids[:-1]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-i", "/dev/null"], "has no text"),
        (["-i", DATA / "captions.de", "--order", 0], "--order"),
        (["-i", DATA / "captions.de", "--distilled", DATA], "--input is for text"),
        (["--distilled", DATA], "not a finished folder"),
        (["-i", DATA / "captions.de", "-o", DATA / "absent" / "file"], "cannot write"),
    ],
)
def test_mistakes(flags, message, command, tmp_path):
    code, _, err = command("ngram", VERIFIER, "-o", tmp_path / "grams", *flags)
    assert (code, list(tmp_path.iterdir())) == (2, [])
    assert message in err


def test_the_input_is_not_overwritten(command, tmp_path):
    (text := tmp_path / "text").write_text("Ein Hund.\n")
    assert "would be lost" in command("ngram", VERIFIER, "-i", text, "-o", text)[2]
    assert text.read_text() == "Ein Hund.\n"


def test_a_file_that_does_not_fit_is_refused(tiny, tmp_path):
    with pytest.raises(specdec.SpecDecError, match="another vocabulary"):
        specdec.load(tiny("bart"), drafter=RELEASED)
    content = RELEASED.read_bytes()
    with safetensors.safe_open(RELEASED, "np") as file:
        header, arrays = file.metadata(), safetensors.numpy.load(content)
    shuffled = arrays | {"keys.1": np.roll(arrays["keys.1"], 1)}
    for changed, message in [
        (content[:-9], "damaged"),
        (safetensors.numpy.save(shuffled, header), "out of order"),
        (safetensors.numpy.save(arrays | {"backoff": np.ones(2)}, header), "the tensor backoff"),
        (safetensors.numpy.save(arrays, header | {"format_version": "2"}), "upgrade specdec"),
    ]:
        (tmp_path / "grams").write_bytes(changed)
        with pytest.raises(specdec.SpecDecError, match=message):
            specdec.load(VERIFIER, drafter=tmp_path / "grams")
