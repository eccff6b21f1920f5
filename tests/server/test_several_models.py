"""Several models in one server: routes, language codes, glossaries, health and metrics."""

import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import requests
from document_tools import T5
from huggingface_hub import hf_hub_download
from libretranslatepy import LibreTranslateAPI
from serving import metric, serving, wait_for
from tiny import ARTICLE, edit_json

import specdec
from specdec.api import Generator
from specdec.engine.engine import Engine
from specdec.loaders.opening import open_verifier
from specdec.server.codes import client_codes, matches
from specdec.server.models import Model, Models

HOUSE, HAUS = "The house is wonderful.", "Das Haus ist wunderbar."
FLAN = "google/flan-t5-small"
NORWEGIAN = "Jeg liker å gå på tur i fjellet om sommeren."
SIMPLIFIED, TRADITIONAL = "这是一个很好的房子。我们喜欢它。", "這是一個很好的房子。我們喜歡它。"


@pytest.fixture(scope="module")
def to_english(tmp_path_factory):
    """Flan-T5 can translate German to English, though its config does not say so."""
    folder = tmp_path_factory.mktemp("de-en")
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(Path(hf_hub_download(FLAN, name)).resolve())
    shutil.copyfile(hf_hub_download(FLAN, "config.json"), folder / "config.json")
    tasks = {"translation_de_to_en": {"prefix": "translate German to English: "}}
    edit_json(folder / "config.json", task_specific_params=tasks)
    return specdec.load(folder, dtype="int8", device="cpu", drafter="none")


@pytest.fixture(scope="module")
def summarizer(tiny):
    tasks = {"summarization": {"min_length": 1}}
    folder = shutil.copytree(tiny("bart"), tiny("bart").with_name("summarizer"))
    edit_json(folder / "config.json", task_specific_params=tasks)
    return specdec.load(folder, device="cpu")


@pytest.fixture(scope="module")
def url(t5, to_english, summarizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("glossaries")
    (folder / "fr.tsv").write_text("garden\tparc\nKatze\tminette\n", "utf-8")
    (folder / "german").write_text("garden\tPark\ndog\tWauwau\n", "utf-8")
    glossaries = [f"{folder}/{{lang}}.tsv", f"de={folder}/german"]
    with serving(t5, to_english, summarizer, glossaries=glossaries, max_new_tokens=30) as url:
        yield url


def translated(url, text, source, target, **more):
    body = {"q": text, "source": source, "target": target, **more}
    return requests.post(f"{url}/translate", json=body).json()


def test_a_request_goes_to_a_model_with_its_pair_or_through_english(url, t5, to_english):
    libre = LibreTranslateAPI(url)
    assert {each["code"]: each["targets"] for each in libre.languages()} == {
        "en": ["de", "fr", "ro"],
        "de": ["en", "fr", "ro"],
        "fr": [],
        "ro": [],
    }
    assert libre.translate(HOUSE, "en", "de") == HAUS
    english = to_english.translate(HAUS).text
    assert libre.translate(HAUS, "auto", "en") == english
    french = t5.translate(english, target_lang="fr").text
    assert "maison" in french
    assert libre.translate(HAUS, "de", "fr") == libre.translate(HAUS, "auto", "fr") == french
    assert libre.translate("Good morning", "auto", "en") == "Good morning"
    assert "no model translates 'fr'" in translated(url, french, "fr", "de")["error"]
    assert len(translated(url, HAUS, "de", "fr", alternatives=2)["alternatives"]) == 2
    lines = requests.post(f"{url}/page/work", json={"q": HAUS, "source": "de", "target": "fr"})
    shown = json.loads(lines.text.splitlines()[-1])
    assert "".join(text for text, *_ in shown["runs"]) == french
    assert list(map(len, shown["memory"])) == [1, 1]


def test_through_english_a_catalog_gets_only_the_target_language(url):
    spanish = "Visitamos la ciudad vieja con nuestros amigos el domingo."
    catalog = f'msgid "{HAUS}"\nmsgstr ""\n\nmsgid "{spanish}"\nmsgstr ""\n'
    answer = translated(url, catalog, "de", "fr", format="po")
    assert 'msgstr "La maison' in answer["translatedText"]
    assert answer["translatedText"].endswith(f'"{spanish}"\nmsgstr ""\n')
    assert answer["warnings"] == ["other_language"]


def test_glossaries_by_target_language_and_for_a_request(url):
    def words(*arguments, **more):
        return set(translated(url, *arguments, **more)["translatedText"].rstrip(".").split())

    text = "The dog is in the garden."
    assert {"Wauwau", "Park"} < words(text, "en", "de")
    assert {"Wauwau", "Hof"} < words(text, "en", "de", glossary={"garden": "Hof"})
    assert {"chien", "parc"} < words(text, "en", "fr")
    assert not {"Park", "parc"} & words(text, "en", "ro")
    # Terms in the source language and in English both hold on the way through English.
    assert {"minette", "parc"} < words("Die Katze ist im Garten.", "de", "fr")
    form = {"q": text, "source": "en", "target": "de", "glossary": '{"dog": "Dackel"}'}
    assert "Dackel" in requests.post(f"{url}/translate", form).json()["translatedText"]


def test_a_summary_goes_to_the_summarizer(url, summarizer, client):
    name, text = summarizer.checkpoint.name, ARTICLE[:100]
    assert len(client.models.list().data) == 3
    expected = summarizer.summarize(text, max_new_tokens=30).text
    messages = [
        {"role": "system", "content": "Reply in English."},
        {"role": "user", "content": text},
    ]
    answer = client.chat.completions.create(model=name, messages=messages)
    assert answer.choices[0].message.content == expected
    lines = requests.post(f"{url}/page/work", json={"q": text, "summarize": True}).text.splitlines()
    assert "".join(run[0] for run in json.loads(lines[-1])["runs"]) == expected


def test_the_commands_languages_hold_only_for_models_that_have_them(t5, to_english):
    def reply(model, text):
        body = {"model": model.checkpoint.name, "messages": [{"role": "user", "content": text}]}
        answer = requests.post(f"{url}/v1/chat/completions", json=body).json()
        return answer["choices"][0]["message"]["content"]

    with serving(t5, to_english, source_lang="en", target_lang="de") as url:
        assert reply(t5, HOUSE) == HAUS
        assert reply(to_english, HAUS) == to_english.translate(HAUS).text


def test_metrics_are_by_model_pair_and_warning_and_hold_no_text(url, to_english):
    task = {"model": T5, "source": "en", "target": "ro"}
    before = metric(url, "texts_total", **task)
    translated(url, [HOUSE, "Nous avons visité la vieille ville avec nos amis."], "secret", "ro")
    translated(url, HAUS, "de", "ro")
    translated(url, HOUSE, "secret", "secret")
    requests.get(f"{url}/download_file/secret")
    requests.post(f"{url}/v1/completions", json={"model": "secret", "prompt": "secret"})
    requests.post(f"{url}/v1/completions", json={"model": T5, "prompt": "a", "target_lang": "ron"})
    assert metric(url, "texts_total", **task) - before == 1
    translated(url, [HOUSE, "Nous avons visité la vieille ville avec nos amis."], "en-GB", "ro")
    assert metric(url, "texts_total", **task) - before == 3
    assert metric(url, "warnings_total", warning="other_language", **task) == 1
    first = to_english.checkpoint.name
    assert metric(url, "texts_total", model=f"{first}+{T5}", source="de", target="ro") == 1
    assert metric(url, "output_tokens_total", model=first)
    assert "secret" not in requests.get(f"{url}/metrics").text.lower()


def test_health_fails_while_an_engine_is_not_stepping(url, to_english, monkeypatch):
    gate, run_pass = threading.Event(), Engine._run_pass

    def hanging(engine, batch):
        if engine.model is to_english._engine.model:
            assert gate.wait(60)
        return run_pass(engine, batch)

    monkeypatch.setattr(Engine, "_run_pass", hanging)
    monkeypatch.setattr("specdec.server.app.STALLED_SECONDS", 0.5)
    wait_for(lambda: requests.get(f"{url}/health").ok)
    with ThreadPoolExecutor() as pool:
        stuck = pool.submit(translated, url, HAUS, "de", "en")
        wait_for(lambda: requests.get(f"{url}/health").status_code == 503)
        assert translated(url, HOUSE, "en", "de")["translatedText"] == HAUS
        gate.set()
        assert "house" in stuck.result()["translatedText"]
    wait_for(lambda: requests.get(f"{url}/health").ok)


@pytest.mark.parametrize(
    ("own", "asked", "listed"),
    [
        (["cmn", "cmn_Hans", "cmn_Hant", "yue"], "zh", ("zh-Hans", "cmn_Hans")),
        (["cmn_Hans", "cmn_Hant"], "zt", ("zh-Hant", "cmn_Hant")),
        (["zho_Hans", "zho_Hant"], "zho_Hant", ("zh-Hant", "zho_Hant")),
        (["zh_CN", "en_XX"], "zh-hans", ("zh-Hans", "zh_CN")),
        (["por", "pob"], "pb", ("pt-BR", "pob")),
        (["por_Latn"], "pb", ("pt", "por_Latn")),
        (["tgl_Latn"], "fil", ("tl", "tgl_Latn")),
        (["no"], "nb", ("nb", "no")),
        (["es_AR", "es"], "es_AR", ("es-AR", "es_AR")),
        (["es_AR", "es"], "es-MX", ("es", "es")),
        (["prs_Arab", "pes_Arab"], "fa", ("fa", "pes_Arab")),
    ],
)
def test_codes_are_libretranslates(own, asked, listed):
    codes = client_codes(own)
    assert (code := matches(asked, codes)[0], codes[code]) == listed


def test_another_script_is_no_match():
    assert not matches("zt", client_codes(["zh"]))


def test_a_multilingual_models_languages_and_their_detection(tiny):
    nllb = specdec.load(tiny("nllb"))
    with serving(nllb, max_new_tokens=5) as url:
        codes = {each["code"] for each in LibreTranslateAPI(url).languages()}
        assert {"zh-Hans", "zh-Hant", "tl", "nb", "he", "ar"} < codes
        assert len(codes) == len(nllb.checkpoint.tasks.targets)
        assert not [code for code in codes if "_" in code]
        texts = [NORWEGIAN, "Maganda ang bahay namin sa tabi ng ilog.", TRADITIONAL, SIMPLIFIED]
        answer = translated(url, texts, "auto", "zho_Hans")
    found = [each["language"] for each in answer["detectedLanguage"]]
    assert found == ["nb", "tl", "zh-Hant", "zh-Hans"]
    assert (answer["translatedText"][3], answer["warnings"][3]) == (SIMPLIFIED, [])


def test_a_model_that_reads_a_group_comes_after_those_that_list_the_source(tiny, tmp_path):
    def marian(source, target):
        folder = shutil.copytree(tiny("marian"), tmp_path / f"{source}-{target}")
        edit_json(folder / "tokenizer_config.json", source_lang=source, target_lang=target)
        return Model(Generator.open(open_verifier(folder)), {})

    group, french, german = marian("ROMANCE", "en"), marian("fr", "en"), marian("en", "de")
    models = Models([group, french, german])
    assert [leg.model for leg in models.route("fr", "de")] == [french, german]
    assert [leg.model for leg in models.route("es", "de")] == [group, german]
    assert {"code": "auto", "name": "Any language", "targets": ["de", "en"]} in models.listed
    with pytest.raises(specdec.SpecDecError):
        models.route("xx", "en")
    [leg] = Models([marian("en", "pob")]).route("en", "pb")
    assert leg.model.generator.translator(leg.options()).target_lang == "pt-BR"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([FLAN, "--prefix", "a"], "--prefix suits only one model"),
        ([FLAN, "--target-lang", "ja"], "no model writes --target-lang 'ja'"),
        ([FLAN, "--source-lang", "ja"], "no model reads --source-lang"),
        ([T5], "named twice"),
        (["--glossary", "terms.tsv"], "name its target language, as in de=terms.tsv"),
        (["--glossary", "ja=terms.tsv"], "no model lists ja"),
        (["--glossary", "none/{lang}.tsv"], "no such file for any"),
        (["--glossary", "none.tsv", "--target-lang", "de"], "cannot read none.tsv"),
        (["--cors-origin", "example.org"], "is no origin"),
    ],
)
def test_a_mistake_in_the_command_is_found_before_the_weights_load(
    command, monkeypatch, flags, message
):
    monkeypatch.delattr(Engine, "load")
    code, _, err = command("serve", T5, *flags, "--port", 0)
    assert (code, len(err.splitlines())) == (2, 1)
    assert message in err
