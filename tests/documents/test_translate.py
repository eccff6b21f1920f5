"""`translate` and `summarize`: with t5-small, with models that misbehave, and as commands."""

import codecs
import json
import re

import pytest
from document_tools import T5, translated
from tiny import ARTICLE, DATA, SENTENCES

import specdec
from specdec import SpecDecError


@pytest.fixture(scope="module")
def t5():
    return specdec.load(T5, device="cpu")


def german(t5, text, **options):
    return t5.translate(text, target_lang="de", **options)


def test_a_paragraph_is_its_sentences(t5):
    sentences = ["Thank you for your order.", "It will ship on Monday.", "Have a nice day."]
    each = [result.text for result in t5.generate(sentences, target_lang="de")]
    assert german(t5, " ".join(sentences)) == specdec.DocumentResult(text=" ".join(each))


@pytest.mark.parametrize(
    ("source", "kept", "warning"),
    [
        (
            "We drove from Łódź to São Paulo Street.",
            "Wir fuhren von Łódź nach São Paulo",
            "unknown_in_source",
        ),
        ("The price is ¥500 or ₹300.", "Der Preis ist ¥500 oder ₹300.", "unknown_in_source"),
        ("👍", "👍", "unknown_in_source"),
        (
            "Hello {name}, you have {count} new messages.",
            "{name}, du hast {count} neue",
            "unknown_in_source",
        ),
        (
            "Click <b>Save</b> to keep your work.",
            "Sie auf <b>Speichern</b>, um",
            "unknown_in_source",
        ),
        ("The bill came to $1,234,567.89 in total.", "1,234,567.89", "changed_numbers"),
        ("Open the window.", "Öffnen Sie das Fenster.", "unknown_in_output"),
        ("==========", "==========", "repetition"),
        ("ha ha ha ha ha ha", "ha ha", "repetition"),
        (
            "Thank you for your order. It will ship on Monday. "
            "Contact us if you have questions. Have a nice day.",
            "schönen Tag",
            "too_short",
        ),
        (
            "See https://example.org/a?b=1&lang=en for more.",
            "https://example.org/a?b=1&lang=en",
            None,
        ),
        ("Use the .env file or the .NET tool.", "die .env-Datei", None),
    ],
)
def test_translate_keeps_what_generate_loses_and_warns_of(t5, source, kept, warning):
    result = german(t5, source)
    assert kept in result.text
    assert len(result.text) < 2 * len(source)
    assert result.warnings == ()
    [plain] = t5.generate([source], target_lang="de")
    assert warning is None or warning in plain.warnings


@pytest.mark.parametrize("prefix", ["", "translate English to Spanish: "])
def test_a_task_that_t5_lacks_is_a_warning(t5, prefix):
    assert "unknown_task" in t5.generate(["The house is small."], prefix=prefix)[0].warnings


def test_languages_are_iso_codes(t5):
    assert t5.translate("Good morning.", source_lang="eng", target_lang="fr-CA").text == "Bonjour."
    for options in ({"target_lang": "es"}, {"source_lang": "de", "target_lang": "fr"}, {}):
        with pytest.raises(SpecDecError, match="en to de, en to fr, en to ro"):
            t5.translate("Good morning.", **options)


def test_a_fairseq_model_translates_documents_too():
    generator = specdec.load(DATA.parent / "checkpoints/multi30k.en-de/verifier.pt", device="cpu")
    output = generator.translate(
        "<p>A dog runs. <b>A man</b> sings.", format="html", target_lang="de"
    )
    assert re.fullmatch(r"<p>Ein Hund \w+\. <b>Ein Mann</b> singt\.", output.text)


def test_glossary_terms_come_back_as_their_translations(t5, tmp_path):
    (path := tmp_path / "terms.tsv").write_text(
        "town hall\tStadthaus\r\n\r\nR&D\tF&E\r\n", "utf-8-sig"
    )
    page = "<p>The town\nhall is closed. We like R&amp;D in the townhouse."
    output = german(t5, page, format="html", glossary=path).text
    assert (output.count("Stadthaus") >= 1, output.count("F&amp;E")) == (True, 1)
    assert (
        german(t5, page, format="html", glossary={"town hall": "Stadthaus", "R&D": "F&E"}).text
        == output
    )
    for rows in ("town hall\t\tStadthaus\nR&D\tF&E", "town hall\tStadthaus\tnew\nR&D\tF&E\t"):
        path.write_text(rows)
        assert german(t5, page, format="html", glossary=path).text == output
    for rows in ("town hall Stadthaus\n", "town hall\t\tto do\nR&D\tF&E\tagreed"):
        path.write_text(rows)
        with pytest.raises(SpecDecError, match=r"line 1 of .* is not a term, a tab and"):
            german(t5, page, glossary=path)


@pytest.mark.parametrize("option", [{"beam": 2, "nbest": 2}, {"target_prefix": "Das"}])
def test_options_for_single_lines_are_refused(t5, option):
    for call in (t5.summarize, lambda text, **options: german(t5, text, **options)):
        with pytest.raises(SpecDecError, match="that is for generate"):
            call("Hello.", **option)


def test_a_repeated_sentence_is_translated_once():
    seen = []
    translated(
        "Go home. Go home.\n\nGo home. Stay.", lambda text: seen.append(text) or text.upper()
    )
    assert seen == ["Go home.", "Stay."]


def test_a_span_that_the_model_drops_falls_back_to_the_text_around_it():
    result = translated("\nGive {a} to %s now.", lambda text: re.sub(r" X?\d+", "", text).upper())
    assert result.text == "\nGIVE {a} TO %s NOW."
    source = "Give {a} to %s now."
    passage = specdec.Passage(
        line=2, source=source, output=result.text[1:], warnings=("in_pieces",)
    )
    assert result.flagged == (passage,)


def test_placeholders_without_names_keep_their_order():
    def backwards(text):
        return " ".join(reversed(text.upper().split()))

    assert translated("move {a} to {b}", backwards).text == "{b} TO {a} MOVE"
    assert translated("move %s to %d", backwards).text == "MOVE %s TO %d"


def test_text_that_the_model_cannot_translate_is_kept_and_flagged():
    for model in (lambda _: "", lambda _: "na " * 200, str):
        result = translated("This was all there ever was.", model)
        assert (result.text, result.warnings[-1]) == (
            "This was all there ever was.",
            "untranslated",
        )


def test_a_sentence_past_the_models_limit_loses_no_word():
    text = " ".join(f"word {number}" for number in range(1500))
    assert translated(text, str.upper).text == text.upper()


def test_a_long_document_is_summarized_to_its_end(t5):
    ending = "Astronomers in Chile found a new comet. The comet will pass Jupiter in May. " * 12
    summary = t5.summarize(f"{ARTICLE}\n\n{ARTICLE}\n\n{ending}", max_source_tokens=256).text
    assert "mill" in summary
    assert "comet" in summary


def test_a_short_text_is_not_padded_to_the_least_summary(own_bart):
    (path := own_bart / "generation_config.json").write_text(
        json.dumps(json.loads(path.read_text()) | {"min_length": 30, "max_length": 40})
    )
    generator = specdec.load(own_bart, device="cpu")
    assert generator.summarize("It is\nclosed.").text.split() == ["It", "is", "closed."]
    assert "padded" in generator.generate(["It is closed."])[0].warnings
    assert generator.summarize(" \n").text == ""


def test_the_command_writes_the_document_and_its_report(command, tmp_path):
    french = "Nous avons changé la date de la réunion parce que la salle est fermée."
    (source := tmp_path / "a.md").write_text(f"Open the window.\n\n{french}\n")
    output, report = tmp_path / "b.md", tmp_path / "report.json"
    flags = ["--target-lang", "de", "-o", output, "--report", report]
    code, out, err = command("translate", T5, source, *flags)
    assert (code, out) == (0, "")
    assert output.read_text() == f"Öffnen Sie das Fenster.\n\n{french}\n"
    assert "line 3: a sentence is not in the source language" in err
    flagged = [{"line": 3, "source": french, "output": french, "warnings": ["other_language"]}]
    assert json.loads(report.read_text()) == {"format_version": 1, "flagged": flagged}


@pytest.mark.parametrize(
    ("bom", "encoding", "flags", "written_in"),
    [
        (codecs.BOM_UTF16_BE, "utf-16-be", [], "utf-16-be"),
        (codecs.BOM_UTF8, "utf-8", [], "utf-8"),
        (b"", "cp1252", ["--encoding", "cp1252"], "cp1252"),
        (b"", "ascii", ["--encoding", "ascii"], "utf-8"),
    ],
)
def test_the_output_has_the_inputs_encoding(command, tmp_path, bom, encoding, flags, written_in):
    (source := tmp_path / "a").write_bytes(bom + "The door is green.\r\n".encode(encoding))
    *_, err = command("translate", T5, source, "--target-lang", "de", "-o", tmp_path / "b", *flags)
    assert (tmp_path / "b").read_bytes() == bom + "Die Tür ist grün.\r\n".encode(written_in)
    assert ("the output is in UTF-8" in err) == (encoding != written_in)


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.txt", b"\x89PNG\r\n\x1a\n\0\0", [], "binary data"),
        ("a.txt", b"a\ncaf\xe9", [], "line 2 of a.txt is not valid utf-8"),
        ("a.srt", b"Hello", [], "a.srt: line 1 is not in a cue"),
        ("a.csv", b"a,b\n1,2", ["--column", "c"], "no column 'c'"),
        ("a.txt", b"Hello", ["--report", "a.txt"], "it is an input"),
        ("a.txt", b"Hello", ["--report", "./out"], "the same place"),
        ("a.txt", b"Hello", ["--glossary", "none.tsv"], "cannot read none.tsv"),
        ("a.txt", b"Hello", ["--target-lang", "es"], "en to de"),
    ],
)
def test_bad_input_gets_one_line_and_no_output(
    command, tmp_path, monkeypatch, name, content, flags, message
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).write_bytes(content)
    code, _, err = command("translate", T5, name, "-o", "out", "--target-lang", "de", *flags)
    assert (code, len(err.splitlines())) == (2, 1)
    assert message in err
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [(name, content)]


def test_the_summarize_command_takes_the_file_as_one_document(command, t5, tmp_path):
    page = ARTICLE.replace(". ", ".<p>").replace(" the ", " <b>the</b> ")
    (source := tmp_path / "a.html").write_text(f"<script>var a</script>{page}")
    assert command("summarize", T5, source)[:2] == (0, t5.summarize(ARTICLE).text + "\n")


def test_generate_names_the_lines_briefly(command, tmp_path):
    (source := tmp_path / "a.txt").write_text(f"{SENTENCES[0]}\n" + "I like 👍.\n" * 20)
    flags = ["-i", source, "--target-lang", "de", "--format", "jsonl"]
    _, out, err = command("generate", T5, *flags)
    assert ["unknown_in_source" in json.loads(row)["warnings"] for row in out.splitlines()] == [
        False
    ] + [True] * 20
    assert "lines 2, 3, 4, 5, 6 and more, 20 in all: the source has characters" in err
    assert "(👍)" in err
