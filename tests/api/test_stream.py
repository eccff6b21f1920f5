"""`Generator.stream`, and target prefixes."""

import pytest
from fairseq_tools import CAPTIONS, VERIFIER
from hypothesis import given
from hypothesis import strategies as st
from tiny import SENTENCES

import specdec
from specdec.loaders.fairseq.data_bin import Dictionary
from specdec.loaders.fairseq.tokenizer import Moses
from specdec.postprocess import settled_text


@pytest.mark.parametrize("name", ["bart", "t5", "marian"])  # a random BART cuts characters up
@pytest.mark.parametrize("options", [{}, {"sample": True, "seed": 3}, {"beam": 3}], ids=str)
def test_the_pieces_join_to_the_text(name, options, tiny):
    generator = specdec.load(tiny(name), device="cpu")
    options = {"min_new_tokens": 30, "max_new_tokens": 30, **options}
    for text in SENTENCES[:3]:
        pieces = list(generator.stream(text, **options))
        assert "".join(pieces) == generator.generate([text], **options)[0].text
        assert all(pieces)
        assert len(pieces) > 1 or "beam" in options


@pytest.fixture(scope="module")
def detokenizers():
    from transformers import PreTrainedTokenizerBase

    moses = [
        Moses(("en", language), (Dictionary([]),) * 2, {}).detokenize for language in ("en", "fr")
    ]
    return [*moses, lambda text: PreTrainedTokenizerBase.clean_up_tokenization(None, text)]


WORDS = [
    "do ",
    "n ",
    "' ",
    "t ",
    "'s ",
    ". ",
    "l",
    "&apos",
    "; ",
    "&qu",
    "ot; ",
    "@-@ ",
    "( ",
    "漢字",
]


@given(st.lists(st.sampled_from(WORDS), max_size=8))
def test_what_is_settled_stays(detokenizers, words):
    for detokenize in detokenizers:
        whole = detokenize("".join(words).strip())
        for end in range(len(words)):
            assert whole.startswith(settled_text(detokenize("".join(words[:end]).strip())))


def test_text_without_spaces_is_not_held_back_for_long():
    assert settled_text("漢" * 20 + "\ufffd") == "漢" * 8


def test_closing_stops_the_work(scripted):
    passes = []
    generator = scripted(lambda *_: passes.append(1) or [], "t5")
    stream = generator.stream(SENTENCES[0], min_new_tokens=200, max_new_tokens=200)
    assert not passes
    next(stream)
    stream.close()
    assert list(stream) == []
    assert 0 < len(passes) < 30


def test_a_blank_text_gives_no_piece(bart):
    assert list(bart.stream(" ")) == []


@pytest.mark.parametrize("first", [{}, {"forced_bos_token_id": 0}])
def test_a_target_prefix_is_continued_in_one_pass(first, tiny, reference):
    theirs, prefix = reference("bart"), "The house is"
    tokens = [*first.values(), *theirs.tokenizer(prefix, add_special_tokens=False)["input_ids"]]
    generator = specdec.load(tiny("bart"), drafter="none", device="cpu")
    options = {"target_prefix": f"{prefix} ", "max_new_tokens": len(tokens) + 5, **first}
    [result] = generator.generate(SENTENCES[:1], **options)
    expected = theirs.greedy(
        SENTENCES[0], decoder_input_ids=theirs.as_prompt(tokens), max_new_tokens=5
    )
    assert result.token_ids == expected.tokens
    assert result.passes == len(result.token_ids) - len(tokens)
    assert "".join(generator.stream(SENTENCES[0], **options)) == result.text


@pytest.mark.parametrize(
    "options", [{}, {"beam": 3}, {"sample": True, "seed": 1, "top_k": 2}], ids=str
)
def test_a_target_prefix_steers_a_real_model(options):
    [result] = specdec.load(VERIFIER).generate(CAPTIONS[:1], target_prefix="Dort sieht", **options)
    assert result.text.startswith("Dort sieht ")


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (["a"], {}, "must be a string"),
        ("a", {"beam": 2, "nbest": 2}, "one output"),
        ("a", {"target_prefix": 3}, "target_prefix"),
        ("a", {"target_prefix": "a</s>"}, "special token"),
        ("a", {"target_prefix": "a b c d", "max_new_tokens": 4}, "no room"),
    ],
)
def test_a_mistake_is_raised_by_the_call(text, options, message, bart):
    with pytest.raises(specdec.SpecDecError, match=message):
        bart.stream(text, **options)
