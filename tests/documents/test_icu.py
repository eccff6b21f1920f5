"""ICU messages, judged by ICU itself."""

import random

import pytest
from document_tools import hostile, translated
from icu4py.messageformat import MessageFormat

CATS = "You have {n, plural, =0 {no cats} one {# cat} other {# cats}} at home."
MESSAGES = [
    CATS,
    "{g, select, she {She has {n, plural, one {a cat} other {# cats}}} other {They don't}} here.",
    "There {n, plural, one {is} other {are}} {n} {n, plural, one {boat} other {boats}} for {g}.",
    "{n, plural, one {# cat} other {# cats}} and {m, plural, one {# dog} other {# dogs}} left.",
    "{n, plural, other {# a cat}}, {m, plural, other {# a dog}}, {g, select, other {no boat}}.",
    "{n, plural, offset:1 =0 {Nobody} =1 {You} one {You and # cat} other {You and # cats}} came.",
    "{n, plural, offset:1 other {We and # more saw {g, select, she {her} other {them}} today}}",
    "Room #7 has '{'5'}', it''s said, and {n, plural, other {# more, '#'1 too}}.",
    "It is the {n, selectordinal, one {#st} two {#nd} few {#rd} other {#th}} house.",
    "<b>{n, plural, one {# boat} other {# boats}}</b> cost {m, number, integer} coins.",
    "{n, plural,\n  one {# small boat}\n\n  other {# small boats}\n}",
]
VALUES = [{"n": n, "m": m, "g": g} for n in (0, 1, 2, 3, 21) for m, g in ((1, "she"), (5, "x"))]


def shown(message, language, values):
    return MessageFormat(message, language).format(values)


@pytest.mark.parametrize("message", MESSAGES)
def test_each_branch_is_translated_and_shows_the_same_values(message):
    result = translated(message, str.upper)
    assert "untranslated" not in result.warnings
    for values in VALUES:
        expected = shown(message, "en", values).upper()
        if "selectordinal" in message:  # German has one kind of ordinal
            expected = f"IT IS THE {values['n']}TH HOUSE."
        output = shown(result.text, "de", values)
        assert output.upper() == expected
        assert not any(map(str.islower, output.replace("b>", "").replace(values["g"], "")))


@pytest.mark.parametrize("message", MESSAGES)
def test_a_hostile_model_leaves_a_valid_message_with_its_values(message):
    for seed in range(25):
        output = translated(message, hostile(random.Random(seed)), target_lang="ro").text
        values = {"n": 7654, "m": 987, "g": "x"}
        source, text = shown(message, "en", values), shown(output, "en", values)
        for value in ("7,65", "987"):
            assert text.count(value) == source.count(value), (seed, output)


def test_a_model_that_copies_gives_back_the_message():
    assert translated("\n".join(MESSAGES), str).text == "\n".join(MESSAGES)


def test_branches_are_whole_sentences_in_the_categories_of_the_target():
    assert translated(f"Hello\n  {CATS}\nGoodbye", str.upper, target_lang="ro").text == (
        "HELLO\n  {n, plural, =0 {YOU HAVE NO CATS AT HOME.} one {YOU HAVE # CAT AT HOME.}"
        " few {YOU HAVE # CATS AT HOME.} other {YOU HAVE # CATS AT HOME.}}\nGOODBYE"
    )


def test_a_branch_without_its_number_serves_only_for_one():
    message = "{n, plural, one {One file} other {# files}}"
    output = translated(message, str.upper, target_lang="fr").text
    texts = [shown(output, "fr", {"n": n}) for n in (0, 1, 2)]
    assert texts == ["0 FILES", "ONE FILE", "2 FILES"]


def test_an_apostrophe_before_an_argument_quotes_nothing():
    def model(text):
        return text.replace("Open the ", "Ouvrez l'").replace("today", "aujourd'hui")

    output = translated("{g, select, other {Open the {thing} today}}", model).text
    assert output == "{g, select, other {Ouvrez l''{thing} aujourd'hui}}"


@pytest.mark.parametrize(
    "message",
    [
        "You have {n, plural, one {# cat}} here.",
        "You have {n, plural, one {# cat} other {# cats}",
        "{n, plural, other {" * 2000 + "a cat" + "}}" * 2000,
        "".join(f"{{n{i}, plural, other {{a " for i in range(9)) + "cat" + "}}" * 9,
    ],
    ids=["no other", "no end", "deep", "explosive"],
)
def test_what_cannot_be_translated_is_kept_and_flagged(message):
    result = translated(f"A cat\n{message}\nA dog", str.upper, target_lang="ro")
    assert result.text == f"A CAT\n{message}\nA DOG"
    assert [(each.line, each.warnings) for each in result.flagged] == [(2, ("untranslated",))]


def test_a_cell_and_an_entry_hold_messages_too():
    message = "{n, plural, one {# cat} other {# cats}}"
    expected = "{n, plural, one {# CAT} few {# CATS} other {# CATS}}"
    table = translated(f'id,text\n1,"{message}"\n', str.upper, "csv", "text", target_lang="ro")
    assert table.text == f'id,text\n1,"{expected}"\n'
    catalog = translated(f'msgid "{message}"\nmsgstr ""\n', str.upper, "po", target_lang="ro")
    assert catalog.text.endswith(f'msgstr "{expected}"\n')
