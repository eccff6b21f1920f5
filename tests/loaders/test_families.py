"""Every model family against transformers, on tiny random checkpoints."""

import logging
import shutil

import pytest
import torch
from reference import assert_greedy
from safetensors.torch import load_file, save_file
from tiny import RECIPES, SENTENCES, edit_json, save_tiny

import specdec
from specdec.loaders.tasks import Tasks

# Family -> two (source, target) pairs, and how its target language is spelled as a token.
LANGUAGES = {
    "mbart": ([("en_XX", "ro_RO"), ("de_DE", "fr_XX")], "{}"),
    "mbart50": ([("en_XX", "pl_PL"), ("de_DE", "fr_XX")], "{}"),
    "m2m100": ([("en", "de"), ("fr", "ro")], "__{}__"),
    "nllb": ([("eng_Latn", "deu_Latn"), ("fra_Latn", "ron_Latn")], "{}"),
}


@pytest.mark.parametrize("name", RECIPES)
def test_every_drafter_and_batch_size_gives_the_greedy_output(name, tiny, reference):
    texts = [*SENTENCES[:9], "a <pad> b </s> c <unk>"]
    expected = [reference(name).greedy(text, max_new_tokens=24) for text in texts]
    assert len({tuple(each.tokens) for each in expected}) > 3, "the model ignores its source"
    for drafter in ("none", "copy", tiny(name), tiny(name, seed=1)):
        generator = specdec.load(tiny(name), drafter=drafter, device="cpu")
        for batch_size in (1, 8):
            results = generator.generate(texts, max_new_tokens=24, batch_size=batch_size)
            for result, each in zip(results, expected, strict=True):
                assert_greedy(result, each)
                assert name in LANGUAGES or result.text == each.text


@pytest.mark.parametrize("name", LANGUAGES)
def test_languages_for_all_inputs_and_for_each(name, tiny, reference, monkeypatch):
    pairs, spelling = LANGUAGES[name]
    theirs = reference(name)
    default_language = theirs.tokenizer.src_lang
    expected = []
    for source, target in pairs:
        monkeypatch.setattr(theirs.tokenizer, "src_lang", source)
        setting = "decoder_start_token_id" if name == "mbart" else "forced_bos_token_id"
        token = theirs.tokenizer.convert_tokens_to_ids(spelling.format(target))
        assert token != theirs.tokenizer.unk_token_id
        expected.append(theirs.greedy(SENTENCES[1], max_new_tokens=12, **{setting: token}))
    monkeypatch.setattr(theirs.tokenizer, "src_lang", default_language)
    assert expected[0].log_probs != expected[1].log_probs

    generator = specdec.load(tiny(name), device="cpu")
    sources, targets = zip(*pairs, strict=True)
    together = generator.generate(
        [SENTENCES[1]] * 2, source_lang=sources, target_lang=targets, max_new_tokens=12
    )
    for (source, target), result, each in zip(pairs, together, expected, strict=True):
        [alone] = generator.generate(
            [SENTENCES[1]], source_lang=source, target_lang=target, max_new_tokens=12
        )
        assert_greedy(alone, each)
        assert_greedy(result, each)
        assert not result.text.startswith(spelling.format(target))

    # A call's language does not stay behind in the tokenizer.
    [plain] = generator.generate([SENTENCES[1]], max_new_tokens=12)
    assert_greedy(plain, theirs.greedy(SENTENCES[1], max_new_tokens=12))


def test_multilingual_marian_takes_its_target_language_as_a_tag(tiny, reference):
    generator = specdec.load(tiny("marian-multi"), device="cpu")
    [result] = generator.generate([SENTENCES[0]], target_lang="fra", max_new_tokens=12)
    tagged = reference("marian-multi").greedy(f">>fra<< {SENTENCES[0]}", max_new_tokens=12)
    assert_greedy(result, tagged)


def test_the_target_language_replaces_the_one_that_an_mbart_forces(tmp_path, reference):
    romanian, german = reference("mbart").tokenizer.convert_tokens_to_ids(["ro_RO", "de_DE"])
    folder = save_tiny("mbart", tmp_path)
    edit_json(folder / "generation_config.json", forced_bos_token_id=romanian)
    [result] = specdec.load(folder).generate(["a"], target_lang="de_DE", max_new_tokens=3)
    assert result.token_ids[0] == german


@pytest.mark.parametrize(("text", "warnings"), [("a", 1), (">>fra<< a", 0)])
def test_multilingual_marian_warns_of_a_missing_tag(text, warnings, tiny, caplog):
    specdec.load(tiny("marian-multi")).generate([text], max_new_tokens=1)
    assert caplog.text.count("no --target-lang") == warnings


@pytest.mark.parametrize(
    ("name", "iso", "own"),
    [
        ("nllb", "de", "deu_Latn"),
        ("nllb", "zh-TW", "zho_Hant"),
        ("mbart", "deu", "de_DE"),
        ("m2m100", "ger", "de"),
        ("marian-multi", "fr", "fra"),
    ],
)
def test_an_iso_code_is_the_models_own(name, iso, own, tiny):
    generator = specdec.load(tiny(name), device="cpu")
    results = generator.generate(
        ["a b", "a b"], target_lang=[iso, own], max_new_tokens=4, batch_size=1
    )
    assert results[0] == results[1]


@pytest.mark.parametrize(
    ("codes", "language", "own"),
    [
        ("pob por spa", "pt-BR", "pob"),
        ("pob por spa", "pt", "por"),
        ("pob por spa", "pt-PT", "por"),
        ("por spa", "pt-BR", "por"),
        ("pt pt_br pt_BR pt_PT", "pt-BR", "pt_BR"),
        ("pt pt_BR pt_PT", "por", "pt"),
        ("es es_ES es_MX", "es-AR", "es"),
        ("es_ES es_MX", "es", "es_ES"),
        ("zhs zht", "zh-TW", "zht"),
        ("cmn cmn_Hans cmn_Hant", "zh", "cmn_Hans"),
    ],
)
def test_a_region_picks_among_a_models_codes(codes, language, own):
    assert Tasks("model", targets=codes.split()).direction(None, language).target == own


@pytest.mark.parametrize(
    ("group", "source"), [("mul", "fr"), ("ROMANCE", "fr"), ("zls", "hr"), ("sh", "hrv")]
)
def test_a_marian_model_of_a_group_reads_its_members(group, source, tiny, tmp_path):
    folder = shutil.copytree(tiny("marian"), tmp_path / "model")
    edit_json(folder / "tokenizer_config.json", source_lang=group, target_lang="en")
    generator, options = specdec.load(folder), {"target_lang": "en", "max_new_tokens": 6}
    plain = generator.translate(SENTENCES[0], **options)
    for language in (source, group):
        assert generator.translate(SENTENCES[0], source_lang=language, **options) == plain
    with pytest.raises(specdec.SpecDecError, match=f"'xx' .* it translates {group} to en"):
        generator.generate(["a"], source_lang="xx")


def test_a_marian_model_of_one_language_refuses_another():
    tasks = Tasks.from_config("model", {"model_type": "marian"}, ["deu"], ["eng"])
    with pytest.raises(specdec.SpecDecError, match="no language 'fr'"):
        tasks.direction("fr", None)


def test_pegasus_breaks_the_lines_of_a_summary(tiny, reference):
    theirs = reference("pegasus")
    first, line_break, last = theirs.tokenizer.convert_tokens_to_ids(["▁the", "<n>", "▁a"])
    generator = specdec.load(tiny("pegasus"), device="cpu")
    # These rules leave only one output.
    options = {
        "forced_bos_token_id": first,
        "forced_eos_token_id": last,
        "max_new_tokens": 3,
        "suppress_tokens": sorted(
            set(range(theirs.model.config.vocab_size)) - {first, line_break, last}
        ),
        "bad_words_ids": [[first, first], [first, last]],
    }
    assert generator.generate(SENTENCES[:1], **options)[0].text == "the<n> a"
    assert generator.summarize(SENTENCES[0], **options).text == "the\na"


def test_missing_languages_are_named_once(tiny, caplog):
    generator = specdec.load(tiny("nllb"), device="cpu")
    with caplog.at_level(logging.WARNING):
        generator.generate(SENTENCES[:3], max_new_tokens=2)
    assert caplog.text.count("taken to be eng_Latn") == 1
    assert caplog.text.count("no --target-lang") == 1


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("nllb", {"target_lang": "dex"}, "no language 'dex'.*deu_Latn"),
        ("nllb", {"source_lang": ""}, "no language ''"),
        ("nllb", {"target_lang": ["deu_Latn", "xx"]}, "input 2: .* no language 'xx'"),
        ("nllb", {"target_lang": ["deu_Latn"]}, "1 languages, but there are more texts"),
        ("nllb", {"source_lang": ["deu_Latn"] * 3}, "more languages than there are texts"),
        ("nllb", {"target_lang": "deu_Latn", "forced_bos_token_id": 5}, "both set"),
        ("t5", {"target_lang": "de"}, "no language codes"),
        ("marian", {"target_lang": "deu"}, "no language codes"),
        ("marian-multi", {"source_lang": "deu"}, "target_lang only"),
    ],
)
def test_bad_languages_are_refused(name, options, message, tiny):
    with pytest.raises(specdec.SpecDecError, match=message):
        specdec.load(tiny(name), device="cpu").generate(["a", "b"], **options)


def test_fsmt_has_its_own_languages_and_target_vocabulary(tiny, reference):
    generator, ids = specdec.load(tiny("fsmt"), device="cpu"), reference("fsmt").tokenizer.decoder
    [result] = generator.generate(
        SENTENCES[:1], source_lang="en", target_lang="deu", target_prefix="the", max_new_tokens=4
    )
    assert result.text.startswith("the")
    assert result.tokens == [ids[token] for token in result.token_ids]
    with pytest.raises(specdec.SpecDecError, match="it translates en to de"):
        generator.generate(["a"], target_lang="fr")


def test_only_fsmt_may_store_more_positions_than_its_config_has(tmp_path):
    def with_a_long_table(name):
        (tmp_path / name).mkdir()
        folder = save_tiny(name, tmp_path / name)
        weights = load_file(folder / "model.safetensors")
        table = torch.zeros(2000, weights["model.encoder.layers.0.fc1.weight"].shape[1])
        weights["model.encoder.embed_positions.weight"] = table
        save_file(weights, folder / "model.safetensors")
        return specdec.load(folder, device="cpu")

    assert with_a_long_table("fsmt").generate(SENTENCES[:1], max_new_tokens=2)[0].token_ids
    with pytest.raises(specdec.SpecDecError, match="positions"):
        with_a_long_table("marian")


def test_fsmt_may_store_its_decoder_table_once(tmp_path):
    folder = save_tiny("fsmt", tmp_path)
    weights, keys = load_file(folder / "model.safetensors"), ("embed_tokens", "output_projection")
    table = weights.pop("model.decoder.embed_tokens.weight")
    del weights["model.decoder.output_projection.weight"]
    found = []
    for stored in (keys, keys[:1], keys[1:]):
        tables = {f"model.decoder.{key}.weight": table.clone() for key in stored}
        save_file(weights | tables, folder / "model.safetensors")
        found.append(specdec.load(folder, device="cpu").generate(SENTENCES[:2], max_new_tokens=6))
    assert found[0] == found[1] == found[2]
