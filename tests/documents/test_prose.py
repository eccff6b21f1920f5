"""Only prose reaches the model, in the form that it knows, and its known mistakes are mended."""

import html
import random
import re
import tracemalloc
from types import SimpleNamespace

import pytest
from document_tools import T5, stand_in_checkpoint, translated

import specdec
from specdec.checks import new_numbers
from specdec.documents.cancel import cancellable
from specdec.documents.formats import Document, Format, parse
from specdec.documents.glossary import Glossary
from specdec.documents.segments import Markup, Missed, Segment, written
from specdec.documents.spans import with_protected_words
from specdec.documents.summary import Summarizer
from specdec.documents.translation import Translator
from specdec.options import Options


@pytest.fixture(scope="module")
def t5():
    return specdec.load(T5, device="cpu")


def protected(text, unescape=str):
    return [p.source for p in with_protected_words(text, unescape) if isinstance(p, Markup)]


def answering(model):
    def decode(_, inputs):
        return [SimpleNamespace(token_ids=[*map(ord, model(i.text))], warnings=()) for i in inputs]

    return decode


@pytest.mark.parametrize(
    "code",
    [
        *["settings/colors.json", "report.PDF", "a/b/c", "C:\\Users\\me", "~/.bashrc", "docs/"],
        *[":date", ":bread:", "~old~", "*|FNAME|*", "[!NOTE]", "@bob", "#12", "-v", "!="],
        *["snake_case", "getElement", "f(x[0])", 'key="v"', "foo={bar}", "%s.txt", "%PATH%"],
        *["1.2.3", "v2", "C++", "{{< ref a >}}", "{ $name }", "`a b`", "me@a.example", "👍🏽"],
    ],
)
def test_what_is_no_word_is_protected_whole(code):
    for frame in ("Use {} now.", "Use {}.", 'Use it ("{}"), now'):
        assert protected(frame.format(code)) == [code]


def test_words_and_ordinary_punctuation_are_prose():
    text = """U.S.-led, e.g. a Ph.D.; $5bn, US$5, £40 (5%) at 20°C and/or -5, R&D's file(s)—wait
    ...what? In the 1990s [sic], 10:30 a.m. on 3/4/2020, 60 km/h: pre- and post-war McDonald & Łódź.
    «Bonjour» ¿Qué? “So,” 这是房子。 Это дом. यह घर है। هل هذا بيت؟"""
    assert protected(text) == []


def test_protected_text_keeps_the_files_own_spelling():
    assert protected("See a.example/?b=1&amp;c &lt;x&#62; R&amp;D", html.unescape) == [
        "a.example/?b=1&amp;c",
        "&lt;x&#62;",
    ]


def test_the_parts_of_any_text_spell_it_and_nest():
    rng = random.Random(0)
    atoms = [*"*_[](){}`%:/.\"' ", " ", "**", "](u)", "word", "Go", "%s", "http://a.b", "[1]", "👍"]
    for _ in range(3000):
        text = "".join(rng.choices(atoms, k=rng.randint(1, 14)))
        parts = with_protected_words(text)
        assert written(parts) == text
        tags = [p.kind for p in parts if isinstance(p, Markup) and p.kind in ("open", "close")]
        assert tags == ["open", "close"] * (len(tags) // 2), text


@pytest.mark.parametrize(
    ("language", "source", "expected"),
    [
        ("de", "Open the window. Changes are saved.", r"Öffnen Sie das Fenster\. Änderungen "),
        ("fr", "This work of art is a gift for Christmas.", "œuvre .* Noël"),
        ("fr", "At that time, he was naive.", "^À .* naïf"),
        ("ro", "The country is big. Science matters.", "Țara .* Știin"),
        ("de", "The ticket costs £40.", "40 Pfund|£"),
        ("de", "The wall is 8 feet high.", "8 Fuß hoch"),
        ("de", "KEEP THE DOOR CLOSED WHILE THE TRAIN IS MOVING.", "^[^a-z]*TÜR GESCHLOSSEN.* ZUG"),
        ("de", "%d files deleted", "^%d Dateien gelöscht$"),
        ("fr", "%d files deleted", "^%d fichiers supprimés$"),
        ("de", "{n} users online", r"^\{n\} Benutzer online$"),
        ("de", "Copy the file settings/colors.json there.", "Datei settings/colors.json"),
        ("de", "Your order will arrive on :date.", "Bestellung .*:date"),
        ("de", "We baked bread today :bread:", "Brot.* :bread:$"),
        ("de", "Track your parcel", "Verfolgen|Paket"),
        ("de", "This needs Python 3.11 now.", r"Python 3\.11"),
    ],
)
def test_t5s_known_mistakes_are_mended(t5, language, source, expected):
    result = t5.translate(source, target_lang=language)
    assert re.search(expected, result.text)
    assert (result.warnings, "\ufffd" in result.text) == ((), False)


def test_soft_hyphens_change_nothing(t5):
    page = "<p>The gov&shy;ern\u00adment pub&shy;lished the in&#173;for&shy;ma\u200btion.</p>"
    plain = "<p>The government published the information.</p>"
    outputs = [t5.translate(each, format="html", target_lang="de") for each in (page, plain)]
    assert outputs[0] == outputs[1]
    assert "Regierung" in outputs[0].text


def test_an_acronym_is_no_glossary_term_and_an_unused_glossary_says_so(t5, caplog):
    result = t5.translate("The US told us", target_lang="de", glossary={"us": "uns"})
    assert (result.text.count("uns"), "US" in result.text, caplog.text) == (1, True, "")
    t5.translate("The US told me", target_lang="de", glossary={"us": "uns"})
    assert "no term of the glossary" in caplog.text


@pytest.mark.parametrize(
    "foreign",
    [
        "Nous avons changé la date de la réunion parce que la salle est fermée.",
        "Das Hotel ist sehr sauber.",
        "Это очень хороший дом.",
        "这是一个很好的房子。",
    ],
)
def test_a_sentence_in_another_language_is_kept_and_flagged(foreign):
    result = translated(f"The meeting starts at nine. {foreign}", str.upper)
    assert result.text == f"THE MEETING STARTS AT NINE. {foreign}"
    assert [(each.source, each.warnings) for each in result.flagged] == [
        (foreign, ("other_language",))
    ]


@pytest.mark.parametrize(
    "text",
    ["Refactor the async tokenizer middleware", "Gérard Depardieu met Xi Jinping in São Paulo."],
)
def test_rare_words_and_names_are_no_other_language(text):
    assert translated(text, str.upper).warnings == ()


@pytest.mark.parametrize(
    ("source", "output", "expected"),
    [
        ("It costs £40 (€47).", "Es kostet 40 Euro (47 Euro).", "Es kostet 40 Pfund (47 Euro)."),
        ("It costs $5 million.", "Es kostet 5 Millionen €.", "Es kostet 5 Millionen $."),
        ("It is eight miles away.", "Es sind acht Kilometer.", "Es sind acht Meilen."),
        ("It weighs 5 pounds.", "Es wiegt 5 kg.", "Es wiegt 5 Pfund."),
        ("A 60-foot wall", "Eine 60-Meter-Wand", "Eine 60-Fuß-Wand"),
        ("We drove 5 km on foot.", "Wir gingen 5 Kilometer.", "Wir gingen 5 Kilometer."),
        ("Fine tuning the setup", "1.2.1.2 Feinabstimmung", "Feinabstimmung"),
        ("We have twenty members.", "Wir sind 20.", "Wir sind 20."),
        ("The oil trees grow.", "Die \ufffdlbäume wachsen.", "Die Ölbäume wachsen."),
    ],
)
def test_units_and_numbers_are_the_sources(source, output, expected):
    assert translated(source, lambda _: output) == specdec.DocumentResult(text=expected)


@pytest.mark.parametrize(
    ("source", "output", "warnings"),
    [
        ("He married her there.", "1939 heiratete er sie.", ("changed_numbers", "untranslated")),
        ("Track your parcel", "Track your parcel", ("untranslated",)),
        ("Please track your parcel here", "Bitte track your parcel here", ("untranslated",)),
    ],
)
def test_an_output_that_stays_wrong_gives_way_to_the_source(source, output, warnings):
    result = translated(source, lambda _: output)
    assert (result.text, result.warnings) == (source, warnings)


def test_a_copied_label_is_tried_again_as_a_sentence():
    result = translated("Track your parcel", lambda s: "Paket verfolgen." if "." in s else s)
    assert result == specdec.DocumentResult(text="Paket verfolgen")
    assert translated("Barack Obama", str).warnings == ()


def test_another_english_sentence_is_no_translation():
    source = "The food is good and the staff is friendly."
    result = translated(source, lambda _: "The staff were very friendly and helpful.")
    assert (result.text, result.warnings) == (source, ("untranslated",))


def test_a_copied_sentence_is_tried_again_as_a_fragment():
    result = translated("Drag it here...", lambda s: "ziehen Sie es." if s == "drag it here" else s)
    assert (result.text, result.warnings) == ("Ziehen Sie es...", ())


def test_a_comparison_stays_and_no_space_follows_a_protected_word():
    assert protected("Stop if a != b, or x < 10. It's = a lot.") == ["a != b", "x < 10", "="]
    result = translated("Read https://example.org/t today.", lambda _: "Lesen Sie heute X1 .")
    assert result.text == "Lesen Sie heute https://example.org/t."


def test_a_name_keeps_its_capitals_on_every_try():
    assert translated("Miss Eileen Dover", str).text == "Miss Eileen Dover"


def test_tags_stay_in_their_cues_when_the_words_between_them_grow():
    cues = "1\n00:00:01,000 --> 00:00:02,000\n{}\n\n2\n00:00:02,000 --> 00:00:03,000\n{}\n"
    source = cues.format("they <b>order</b> goods", "<b>read</b> it")
    result = translated(source, lambda text: text.upper().replace("IT", "IT " * 12), "srt")
    assert re.findall("<b>|-->", result.text) == ["-->", "<b>", "-->", "<b>"]


def test_a_lost_currency_sign_is_protected_on_the_second_try():
    result = translated("We paid £40 there.", lambda text: text.upper().replace("£", ""))
    assert result == specdec.DocumentResult(text="WE PAID £40 THERE.")


def test_capitals_among_other_words_are_restored_in_their_place():
    seen = []
    result = translated(
        "Note that YOU MUST NOT OPEN it, says NASA.",
        lambda s: seen.append(s) or s.replace("o", "ö"),
    )
    assert seen[0] == "Note that you must not open it, says NASA."
    assert result.text == "Nöte that YÖU MUST NÖT ÖPEN it, says NASA."


def test_a_summary_has_no_new_number():
    source = "We must fix the date for version 4. The tests of the payments still fail. " * 30
    summarizer = Summarizer(stand_in_checkpoint(), Options())
    summarizer._usual.tokenizer.decode = summarizer._usual.tokenizer.decode_faithfully
    try:
        model = answering(lambda _: "We must fix a date for version 4.4 now. Tests fail.")
        result = summarizer.summarize(summarizer.parse(source, "text"), model)
    finally:
        del summarizer._usual.tokenizer.decode
    assert result.text == "We must fix the date for version 4. Tests fail."
    assert new_numbers("1,500 of 2.5 or 4", "1 500 2,5 4.4 04 7") == ["4.4", "7"]


def _translator():
    return Translator(stand_in_checkpoint(), Options(target_lang="de"), Glossary({}))


def test_only_the_segments_that_change_the_structure_are_tried_again_or_kept():
    def model(text):
        return {"Go home.": "Geh # heim.", "Stay here.": "Bleib, hier."}.get(text, text.upper())

    lines = ["Sit down.", "Go home.", "Eat well.", "Stay here.", "Sleep now."]
    pieces = [p for n, line in enumerate(lines, 1) for p in (Segment(line, [line], n), "\n")]
    format = Format(lambda *_: pieces, structure=lambda text: re.findall("[#,]", text))
    document = Document(format, "", "\n".join(lines), [*pieces, Missed("left out", 6)])
    result = _translator().translate(document, answering(model))
    assert result.text == "SIT DOWN.\nGeh  heim.\nEAT WELL.\nStay here.\nSLEEP NOW.\nleft out"
    assert [(each.line, each.warnings) for each in result.flagged] == [
        (4, ("untranslated",)),
        (6, ("untranslated",)),
    ]


def test_a_huge_document_is_worked_on_in_rounds_and_can_be_stopped():
    class Stop(Exception):
        pass

    def stop(*_):
        raise Stop

    translator, document = _translator(), parse("house\n" * 60_000, "text")
    tracemalloc.start()
    try:
        with pytest.raises(Stop):
            translator.translate(document, stop)
        assert tracemalloc.get_traced_memory()[1] < 60_000 * 1000
    finally:
        tracemalloc.stop()
    with cancellable(stop), pytest.raises(Stop):
        translator.translate(document, None)
