import json
import logging
import pickle
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from itertools import count, islice

import pytest
import torch
from tiny import POSITIONS, SENTENCES

import specdec
from specdec.options import Options


def tokens_of(results):
    return [result.token_ids for result in results]


def test_results_keep_input_order_across_windows(bart):
    texts = [f"{SENTENCES[n % 16][: 5 + n % 40]} {n}" if n % 9 else "" for n in range(150)]
    alone, batched = (bart.generate(texts, batch_size=size, max_new_tokens=4) for size in (1, 2))
    assert tokens_of(batched) == tokens_of(alone)
    for one, other in zip(alone, batched, strict=True):
        assert one.log_probs == pytest.approx(other.log_probs, abs=1e-3)


def test_generate_iter_reads_only_a_window_ahead(bart):
    numbers = count()
    results = bart.generate_iter((f"line {n}" for n in numbers), batch_size=2, max_new_tokens=2)
    assert len(list(islice(results, 70))) == 70
    assert next(numbers) <= 128
    assert torch.is_grad_enabled()
    assert not torch.is_inference_mode_enabled()


@pytest.mark.parametrize("blank", ["", "  \t", "\n", "\u2028\u00a0", "\u200b"])
def test_blank_text_gives_nothing(blank, bart):
    [result] = bart.generate([blank], prefix="summarize: ", min_new_tokens=3)
    assert (result.text, result.token_ids, result.log_probs, result.passes) == ("", [], [], 0)


def test_text_that_the_tokenizer_drops_is_blank_and_punctuation_is_not(tiny):
    results = specdec.load(tiny("t5")).generate(["\ufffd", "\x9f", "?"], max_new_tokens=1)
    assert [result.passes for result in results] == [0, 0, 1]


def test_a_line_end_and_a_bom_are_dropped_as_in_a_file(bart):
    clean, *others = bart.generate(["Hi.", "Hi.\r\n", "\ufeffHi.\n"], batch_size=1)
    assert others == [clean, clean]


def test_running_out_of_memory_is_a_clear_error(scripted):
    with pytest.raises(specdec.SpecDecError, match="out of memory: lower max_source_tokens"):
        scripted(lambda *_: torch.empty(2**60, dtype=torch.uint8)).generate(["a"])


def test_no_texts_give_no_results(bart):
    assert bart.generate([]) == []


def test_the_prefix_is_prepended_verbatim(bart):
    assert bart.generate(["house"], prefix="The  ") == bart.generate(["The  house"])


@pytest.mark.parametrize(
    ("name", "limit"),
    [("bart", POSITIONS), ("t5", 600)],
)
def test_sources_around_the_limit(name, limit, tiny, reference, caplog):
    specials = len(reference(name).tokenizer("")["input_ids"])
    texts = [" the" * (limit + extra - specials) for extra in (-1, 0, 1)]
    assert len(reference(name).tokenizer(texts[1])["input_ids"]) == limit
    generator = specdec.load(tiny(name), device="cpu")
    with caplog.at_level(logging.WARNING):
        results = generator.generate(texts, max_new_tokens=3, batch_size=1, max_source_tokens=limit)
    assert [result.source_truncated for result in results] == [False, False, True]
    assert results[2].log_probs == results[1].log_probs != results[0].log_probs
    assert caplog.messages == [f"input 3 has {limit + 1} tokens and is truncated to {limit}"]


def test_threads_can_ask_for_different_languages(tiny):
    generator = specdec.load(tiny("nllb"), drafter=tiny("nllb", seed=1), device="cpu")

    def call(language):
        return generator.generate(SENTENCES[:4], source_lang=language, max_new_tokens=8)

    languages = ["eng_Latn", "deu_Latn", "fra_Latn", "ron_Latn"]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(call, languages)) == list(map(call, languages))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("name", ["bart", "t5"])
def test_half_precision_is_close_but_not_the_same(name, dtype, tiny):
    full, half = (
        specdec.load(tiny(name), dtype=each, device="cpu").generate(SENTENCES, max_new_tokens=2)
        for each in ("float32", dtype)
    )
    gaps = [abs(a.log_probs[0] - b.log_probs[0]) for a, b in zip(full, half, strict=True)]
    assert 1e-4 < sum(gaps) / len(gaps) < 0.15


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        ("one text", "list of strings"),
        (None, "list of strings"),
        ({"a", "b"}, "list of strings"),
        (["a", None], "input 2 must be a string"),
        ([b"a"], "input 1 must be a string"),
        (["\ud800"], "input 1 is not valid Unicode"),
        (["a" * (2**20 + 1)], "over 1 MB"),
    ],
)
def test_bad_texts_are_refused(texts, message, bart):
    with pytest.raises(specdec.SpecDecError, match=message):
        bart.generate(texts)


@pytest.mark.parametrize(
    "options",
    [
        {"tau": 1.0},
        {"beta": 0},
        {"beta": 2.5},
        {"beta": 2, "tau": -1},
        {"beta": 2, "tau": float("nan")},
        {"block_size": 0},
        {"batch_size": True},
        {"batch_size": 10**18},
        {"max_new_tokens": 0},
        {"max_new_tokens": "5"},
        {"max_new_tokens": 4, "min_new_tokens": 5},
        {"min_new_tokens": POSITIONS + 1},
        {"max_source_tokens": POSITIONS + 1},
        {"max_source_tokens": 2},
        {"repetition_penalty": 0},
        {"no_repeat_ngram_size": -1},
        {"forced_bos_token_id": 400},
        {"suppress_tokens": [-1]},
        {"suppress_tokens": 5},
        {"bad_words_ids": [5]},
        {"bad_words_ids": [[]]},
        {"prefix": 3},
        {"num_beams": 4},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options, bart):
    with pytest.raises(specdec.SpecDecError, match=list(options)[-1].replace("_", "[-_]")):
        bart.generate_iter([], **options)


@pytest.mark.parametrize(
    "options", [{"block_size": 4}, {"beta": 3}, {"sample": True, "lenience": 0.5}]
)
def test_draft_options_without_a_drafter_are_refused(options, tiny):
    with pytest.raises(specdec.SpecDecError, match="drafter none"):
        specdec.load(tiny("bart"), drafter="none").generate(["a"], **options)


@pytest.mark.parametrize(
    "options", [{"dtype": "int4"}, {"device": "tpu"}, {"device": "cuda:99"}, {"threads": 10**11}]
)
def test_bad_load_options_are_refused_by_name(options, tiny):
    with pytest.raises(specdec.SpecDecError, match=next(iter(options))):
        specdec.load(tiny("bart"), **options)


def test_every_public_name_resolves():
    assert [getattr(specdec, name).__name__ for name in specdec.__all__] == specdec.__all__


def test_the_docstring_names_every_option():
    words = {"source_lang", "target_lang", *re.findall(r"\w+", specdec.Generator.generate.__doc__)}
    assert {field.name for field in fields(Options)} <= words


def test_a_generator_pickles_without_its_weights(tiny):
    generator = specdec.load(tiny("bart"), drafter="copy", device="cpu", dtype="int8")
    pickled = pickle.dumps(generator)
    assert len(pickled) < 1000
    expected = generator.generate(SENTENCES[:2], max_new_tokens=8)
    assert pickle.loads(pickled).generate(SENTENCES[:2], max_new_tokens=8) == expected


def test_a_target_prefix_may_leave_room_for_just_one_token(bart):
    count = len(bart.checkpoint.tokenizer.encode_outputs(["The house is"])[0])
    [result] = bart.generate(["a"], target_prefix="The house is", max_new_tokens=count + 1)
    assert len(result.token_ids) == count + 1
    with pytest.raises(specdec.SpecDecError, match="leaves no room"):
        bart.generate(["a"], target_prefix="The house is", max_new_tokens=count)


def test_a_repetition_penalty_that_would_overflow_is_refused(bart):
    with pytest.raises(specdec.SpecDecError, match="repetition_penalty must be from"):
        bart.generate(["a"], repetition_penalty=1e39)


def test_a_target_prefix_for_each_text(bart, tiny, command, tmp_path):
    texts, prefixes = SENTENCES[:3], ["The house", None, "A"]
    expected = [
        bart.generate([text], target_prefix=prefix, max_new_tokens=12)[0]
        for text, prefix in zip(texts, prefixes, strict=True)
    ]
    results = bart.generate(texts, target_prefix=prefixes, max_new_tokens=12)
    assert [result.token_ids for result in results] == [result.token_ids for result in expected]
    assert results[0].text.startswith("The house")
    with pytest.raises(specdec.SpecDecError, match="target_prefix has 2 prefixes"):
        bart.generate(texts, target_prefix=prefixes[:2])

    def from_rows(*rows):
        (tmp_path / "in").write_text("\n".join(map(json.dumps, rows)))
        flags = "--input-format", "jsonl", "--format", "jsonl", "--max-new-tokens", 12
        return command("generate", tiny("bart"), "-i", tmp_path / "in", *flags)

    _, out, _ = from_rows({"text": texts[0], "target_prefix": prefixes[0], "id": 7})
    assert json.loads(out)["token_ids"] == expected[0].token_ids
    code, _, err = from_rows({"text": "a"}, {"text": "b", "beam": 4})
    assert code == 2
    assert 'line 2 has "beam", which a row cannot set: give --beam' in err
