"""The user's drafters: `auto` gives each request those of its task, and `specdec drafters`."""

import os
import re
import shutil
from argparse import Namespace

import pytest
from attached_tools import Untrained
from tiny import DATA, SENTENCES, edit_json

import specdec
from specdec.cli.suggestion import for_server
from specdec.decoding.members import BatchDrafter
from specdec.drafters.library import users_folder
from specdec.io.reading import Input
from specdec.loaders.opening import open_verifier
from specdec.options import Options, TextFiles

T5 = "google-t5/t5-small"


@pytest.fixture(scope="module")
def marian(tiny, tmp_path_factory):
    """A model for German and French, and a folder with a drafter for each."""
    model, folder = tiny("marian-multi"), tmp_path_factory.mktemp("drafters")
    for language in ("de", "fr"):
        Untrained(model, target_lang=language).save(folder / language)
    return model, folder


@pytest.fixture
def model(marian, home):
    shutil.copytree(marian[1], home)
    return marian[0]


def trained_for(generator, text="A text.", **options):
    names = generator.drafters_for([Input("", text)], options)
    return [name for name, is_trained in names.items() if is_trained]


@pytest.mark.usefixtures("either_kernels")
@pytest.mark.parametrize("options", [{}, {"block_size": 3}, {"beta": 2}, {"beam": 2}], ids=str)
def test_in_one_batch_each_request_gets_the_drafter_of_its_task(options, model, monkeypatch):
    asked, draft = set(), BatchDrafter.draft

    def watched(self, rows, *rest):
        names = [each.name for each in self.members.descriptions]
        asked.update((row.request.number, names[row.drafter]) for row in rows if row.limit)
        return draft(self, rows, *rest)

    monkeypatch.setattr(BatchDrafter, "draft", watched)
    generator, languages = specdec.load(model, device="cpu"), ["de", "fr", None, "fr"]
    settings = {"max_new_tokens": 30, "target_lang": languages}
    results = generator.generate(SENTENCES[:4], **settings, **options)
    assert {pair for pair in asked if pair[1] in ("de", "fr")} == {(0, "de"), (1, "fr"), (3, "fr")}
    if "beta" not in options:
        plain = generator.with_drafter("none")
        expected = plain.generate(SENTENCES[:4], **settings, beam=options.get("beam"))
        assert [each.token_ids for each in results] == [each.token_ids for each in expected]


@pytest.mark.parametrize("name", ["mbart", "mbart50", "m2m100", "nllb"])
def test_both_languages_are_part_of_the_task(name, tiny, home):
    Untrained(tiny(name), source_lang="en", target_lang="de").save(home / "mine")
    generator = specdec.Generator.open(open_verifier(tiny(name)))
    assert trained_for(generator, source_lang="en", target_lang="de") == ["mine"]
    assert not trained_for(generator, source_lang="en", target_lang="fr")
    assert not trained_for(generator, source_lang="fr", target_lang="de")


def test_the_shipped_german_drafter_is_for_german_however_that_is_asked():
    generator, shipped = specdec.Generator.open(open_verifier(T5)), ["t5-small.en-de"]
    assert trained_for(generator, target_lang="de") == shipped
    assert trained_for(generator, prefix="Translate English to German:") == shipped
    assert trained_for(generator, "translate English to German: a text") == shipped
    assert not trained_for(generator, target_lang="fr")
    assert not trained_for(generator, prefix="summarize: ")


def test_the_newest_comes_first_and_another_verifiers_is_left_out(model, home, tiny):
    os.utime(shutil.copytree(home / "de", home / "a") / "config.json", (1, 1))
    assert trained_for(specdec.load(model), target_lang="de") == ["de", "a"]
    assert not trained_for(specdec.load(tiny("marian-multi", seed=1)), target_lang="de")


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: os.truncate(folder / "model.safetensors", 500),
        lambda folder: (folder / "config.json").write_text("{"),
        lambda folder: edit_json(folder / "config.json", format_version=99),
        lambda folder: edit_json(folder / "config.json", task={"openings": 3}),
    ],
)
def test_a_damaged_drafter_stops_nothing(damage, model, home, command):
    damage(home / "de")
    flags = ["-i", DATA / "captions.en", "--target-lang", "de", "--max-new-tokens", 3]
    flags += ["--max-source-tokens", 50]
    code, _, err = command("generate", model, *flags)
    assert (code, "the drafter de is left out" in err) == (0, True)
    assert re.search(r"^de +damaged", command("drafters")[1], re.MULTILINE)
    assert command("drafters", "remove", "de")[0] == 0


def test_a_drafter_that_is_removed_goes_on_serving(model, command):
    generator = specdec.load(model)
    assert command("drafters", "remove", "de")[0] == 0
    generator.generate(SENTENCES[:1], target_lang="de", block_size=2, max_new_tokens=5)
    assert "drafted by de" in generator.drafters_used()


def test_add_list_and_remove(marian, home, command, tmp_path):
    model, folder = marian
    assert command("drafters", "add", folder / "fr")[0] == 0
    assert "called fr already" in command("drafters", "add", folder / "fr")[2]
    old = shutil.copytree(folder / "de", tmp_path / "old")
    edit_json(old / "config.json", format_version=2, task=None)
    assert "name it by --model" in command("drafters", "add", old)[2]
    assert "give the --target-lang" in command("drafters", "add", old, "--model", model)[2]
    assert command("drafters", "add", old, "--model", model, "--target-lang", "de")[0] == 0
    assert trained_for(specdec.load(model), target_lang="de") == ["old"]

    rows = [line.split() for line in command("drafters")[1].splitlines()]
    assert ["old", "yours", model.name, "--target-lang", "deu"] in rows
    assert ["t5-small.en-de", "shipped", T5] in [row[:3] for row in rows]
    assert command("drafters", "remove", "old")[0] == 0
    assert (os.listdir(home), (old / "config.json").exists()) == (["fr"], True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["remove", "t5-small.en-de"], "ships with specdec"),
        (["remove", "nothing"], "has no drafter called"),
        (["remove", ".."], "has no drafter called"),
        (["remove", "."], "has no drafter called"),
        (["remove", ""], "has no drafter called"),
        (["add", "copy"], "takes an attached drafter"),
        (["add", "de", "--name", "../x"], "--name takes"),
        (["add", "de", "--name", "auto"], "called auto already"),
    ],
)
def test_mistakes(arguments, message, model, home, command):
    code, _, err = command("drafters", *arguments)
    assert (code, message in err) == (2, True)
    assert sorted(os.listdir(home)) == ["de", "fr"]


def test_the_default_home_is_the_platforms(monkeypatch, tmp_path):
    monkeypatch.delenv("SPECDEC_HOME")
    for name in ("HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(tmp_path))
    assert users_folder().parts[-2:] == ("specdec", "drafters")
    assert users_folder().is_relative_to(tmp_path)


@pytest.mark.parametrize("drafter", ["auto", "de"])
def test_a_lossy_run_resumes_only_with_the_same_drafters(drafter, model, home, command, tmp_path):
    flags = [model, "-i", DATA / "captions.en", "--target-lang", "de", "--max-new-tokens", 5]
    flags += ["--drafter", drafter]
    lossy, strict = ([*flags, "-o", tmp_path / name] for name in ("lossy", "strict"))
    code, _, err = command("distill", *lossy, "--beta", 2)
    assert (code, "drafted by de" in err) == (0, drafter == "auto")
    assert command("distill", *strict)[0] == command("distill", *lossy, "--beta", 2)[0] == 0
    shutil.copy(home / "fr" / "model.safetensors", home / "de")
    assert "another choice of trained drafters" in command("distill", *lossy, "--beta", 2)[2]
    assert command("distill", *strict)[0] == 0


@pytest.mark.parametrize(("language", "is_suggested"), [("fr", True), ("de", False)])
def test_tune_gives_the_command_that_trains_a_missing_drafter(language, is_suggested, command):
    flags = ["-i", DATA / "captions.en", "--target-lang", language, "--max-new-tokens", 4]
    flags += ["--timed-lines", 1, "--block-size", 1, "--drafter", "copy", "--dtype", "int8"]
    code, out, err = command("tune", T5, *flags)
    assert code == 0, err
    wanted = f"specdec train {T5} -i YOUR_TEXT --source-lang en --target-lang fr --minutes 10"
    assert (wanted in out, "specdec train" in out) == (is_suggested, is_suggested)
    assert out.splitlines()[-1].startswith("--drafter")
    assert not users_folder().exists()


@pytest.mark.parametrize(
    ("name", "options", "ending"),
    [
        ("marian-multi", {"target_lang": "de"}, None),
        ("marian-multi", {}, "YOUR_TEXT --target-lang fra --revision v2 --minutes 10"),
        ("marian", {}, "YOUR_TEXT --revision v2 --minutes 10"),
        ("nllb", {}, "YOUR_TEXT --source-lang CODE --target-lang CODE --revision v2 --minutes 10"),
    ],
)
def test_a_server_suggests_a_task_that_has_no_drafter(
    name, options, ending, model, home, tiny, monkeypatch
):
    shutil.rmtree(home / "fr")
    flags = Namespace(model="my/model", revision="v2", **vars(TextFiles()))
    generator = specdec.Generator.open(open_verifier(tiny(name)))
    assert for_server(flags, generator, Options(**options)) is None  # no drafter would pay
    monkeypatch.setattr(specdec.Generator, "is_tiny", False)
    suggestion = for_server(flags, generator, Options(**options))
    assert (suggestion and suggestion.partition("specdec train my/model -i ")[2]) == ending
    assert for_server(flags, generator.with_drafter("copy"), Options(**options)) is None
