"""Each format finds the text, and puts back whatever a model writes with the structure intact."""

import random
import re
import textwrap

import polib
import pytest
from document_tools import MAKERS, PROTECTED, hostile, po, structure, translated

from specdec import SpecDecError
from specdec.documents.formats import Context, parse

SEEDS = range(40)


def random_document(format, seed):
    rng = random.Random(seed)
    document = MAKERS[format](rng).replace("\n", rng.choice(["\n", "\r\n"]))
    return rng, document, {"format": format, "column": "text" if format == "csv" else None}


def shouted(text, format, **options):
    return translated(text, str.upper, format, **options).text


def prompts(text, format, **options):
    seen = []
    translated(text, lambda prompt: seen.append(prompt) or prompt.upper(), format, **options)
    return seen


@pytest.mark.parametrize("format", MAKERS)
def test_a_model_that_copies_gives_back_the_file(format):
    for seed in SEEDS:
        rng, document, options = random_document(format, seed)
        document = "\ufeff" * (seed % 2) + (po(rng, "Fertig") if format == "po" else document)
        assert translated(document, str, **options).text == document


@pytest.mark.parametrize("format", MAKERS)
def test_a_hostile_model_changes_no_structure_and_loses_no_protected_span(format):
    changed = 0
    for seed in SEEDS:
        rng, document, options = random_document(format, seed)
        result = translated(document, hostile(rng), **options)
        output = result.text
        changed += output != document
        assert structure(output, format) == structure(document, format), seed
        assert "\r\n" not in document or not re.search("(?<!\r)\n|\r(?!\n)", output), seed
        pairs = [(document, output)]
        if format == "po":
            filled = polib.pofile(output.replace("\r\n", "\n")).fuzzy_entries()
            pairs = [(entry.msgid, entry.msgstr or entry.msgstr_plural[0]) for entry in filled]
            is_whole = len(filled) == len(re.findall(r'msgstr(?:\[0\])? ""', document))
            assert is_whole or "untranslated" in result.warnings, seed
        for source, target in pairs:
            # Nothing ends a URL but white space, and `%` before an s is the model's own.
            counts = [(source.count(span), target.count(span)) for span in PROTECTED]
            assert all(
                after == before or (span == "%s" and after > before)
                for span, (before, after) in zip(PROTECTED, counts, strict=True)
            ), seed
    assert changed > len(SEEDS) / 2


@pytest.mark.parametrize("format", MAKERS)
def test_no_prose_is_left_out(format):
    for seed in SEEDS:
        _, document, options = random_document(format, seed)
        result = translated(document, str.upper, **options)
        assert "untranslated" not in result.warnings, seed
        output = result.text
        if format == "po":
            output = str([(e.msgstr, e.msgstr_plural) for e in polib.pofile(output)])
        assert not re.search(r"(?<![-\"])\b(walk|green|river|seven)\b", output), seed


PARAGRAPH = (
    "The committee met on Tuesday to discuss a well-known plan for the coming year. Mr. Smith "
    "voted against it - as he had said he would - in the end. The vote was close."
)


@pytest.mark.parametrize("width", range(34, 100, 3))
def test_hard_wrapped_text_has_the_same_sentences_and_is_wrapped_again(width):
    wrapped = textwrap.fill(PARAGRAPH, width, initial_indent="> ", subsequent_indent="> ")
    assert prompts(wrapped, "text") == prompts(PARAGRAPH, "text")
    assert shouted(wrapped, "text").replace("\n> ", " ") == f"> {PARAGRAPH.upper()}"
    assert max(map(len, shouted(wrapped, "text").splitlines())) <= width


@pytest.mark.parametrize(
    "lines",
    [
        ["Save your changes before closing", "Open the file in a new window", "Quit"],
        ["A man is walking his dog in the park.", "Two girls are playing by the river."],
        ["milk", "eggs", "a loaf of bread"],
    ],
)
def test_lines_that_are_not_wrapped_stay_apart(lines):
    assert prompts("\n".join(lines), "text") == lines


@pytest.mark.parametrize(
    ("format", "document", "expected"),
    [
        (
            "markdown",
            "See [the docs].\n\n[the docs]: /d",
            "SEE [THE DOCS][the docs].\n\n[the docs]: /d",
        ),
        ("markdown", "# Our aim {#aim}\n\n    some code", "# OUR AIM {#aim}\n\n    some code"),
        ("markdown", "+++\nslug = 'a b'\n+++\nHello", "+++\nslug = 'a b'\n+++\nHELLO"),
        (
            "markdown",
            "> [!NOTE]\n> Let $x$ be.[^a]\n\n[^a]: Or not.",
            "> [!NOTE]\n> LET $x$ BE.[^a]\n\n[^a]: OR NOT.",
        ),
        (
            "markdown",
            "<div translate=no>\n\nKeep\n\n</div>\n\nGo",
            "<div translate=no>\n\nKeep\n\n</div>\n\nGO",
        ),
        ("markdown", "> <p>Stay\n> here</p>", "> <p>STAY\n> HERE</p>"),
        (
            "markdown",
            "| yes | yes |\n|-|-|\n| a \\| b | ***no*** |",
            "| YES | YES |\n|-|-|\n| A \\| B | ***NO*** |",
        ),
        (
            "html",
            "<div class='a notranslate'>a<p translate=yes>b</div>c",
            "<div class='a notranslate'>a<p translate=yes>B</div>C",
        ),
        (
            "html",
            "<meta charset=latin1><p>caf&eacute; &lt; inn",
            "<meta charset=latin1><p>CAF&#201; &lt; INN",
        ),
        (
            "vtt",
            "WEBVTT\n\nintro\n00:01.000 --> 00:02.000 line:0\n<v Ann>Me &amp; <00:01.500>you",
            "WEBVTT\n\nintro\n00:01.000 --> 00:02.000 line:0\n<v Ann>ME &amp; <00:01.500>YOU",
        ),
        (
            "srt",
            "1\n0:0:1,0 --> 0:0:2,0\nYes.\n2\n0:0:3,0 --> 0:0:4,0\n\n3\n0:0:5,0 --> 0:0:6,0\nNo.",
            "1\n0:0:1,0 --> 0:0:2,0\nYES.\n2\n0:0:3,0 --> 0:0:4,0\n\n3\n0:0:5,0 --> 0:0:6,0\nNO.",
        ),
    ],
)
def test_only_prose_changes(format, document, expected):
    assert shouted(document, format) == expected


@pytest.mark.parametrize(
    ("format", "document"),
    [
        ("html", "<p>BUILT IN 1850<sup>3</sup> WITH H<sub>2</sub>o AND WOOD.<sup>note</sup> YES"),
        ("html", "<?php if ($a->b) echo '<b>x</b>'; ?> HELLO <%= name %>, AND <img src=i> BYE"),
        ("markdown", ":::tip\nSAVE IT.\n:::\n\n!!! warning\n    TAKE CARE.\n\nTERM\n: MEANING"),
        ("markdown", r"SEE [[the start]], \(\pi r^2\), http://a.example/__init__.py OR {_a_}."),
        ("markdown", "RUN IT WITH <file> AS INPUT.\n\n*[HTML]: Hyper Text"),
        ("markdown", "**NAME:** BOB\n**ROLE:** HEAD OF THE SALES TEAM\n**OFFICE:** BERLIN"),
        ("markdown", "<div>\nSEEN\n<script>\nvar a;\n\nrun it;\n</script>\n\nSEEN TOO"),
        ("text", "SEE Https://a.example/?a[]=b&c=d, example.com/help, .env, $file OR %(a.b)s."),
        ("text", "CLICK <0>HERE</0> FOR {a: >5} OR `a' AND THEN `b'"),
        ("text", "<h2>BLUE SHIRT</h2><ul><li>SOFT</li><li class='a'>WARM</li></ul>"),
        ("srt", "1\n0:0:1,0 --> 0:0:2,0\nTHE LAP TOOK 1:23.456 TODAY."),
    ],
)
def test_prose_is_told_from_code(format, document):
    """The prose is what is in capitals here."""
    source = re.sub(r"\b[A-Z]{2,}\b(?<!HTML)", lambda word: word[0].lower(), document)
    source = re.sub(r"(?<=\*\*)[a-z]", lambda letter: letter[0].upper(), source)
    assert shouted(source, format) == document


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ("<h2>Blue shirt</h2><p>Soft</p>", ["Blue shirt", "Soft"]),
        ("<i>Price</i><i>In stock</i>", ["Price", "In stock"]),
        (
            "Dear Jo,\nThanks for the letter about the\nhouse.\nBest,\nMary",
            ["Dear Jo,", "Thanks for the letter about the house.", "Best,", "Mary"],
        ),
        (
            "Bring the blue folder tomorrow\nThe meeting has moved upstairs\nCall me.",
            ["Bring the blue folder tomorrow", "The meeting has moved upstairs", "Call me."],
        ),
    ],
)
def test_what_stands_apart_is_translated_apart(document, expected):
    assert prompts(document, "text") == expected


def test_a_sentence_over_cues_and_tags_is_translated_whole():
    cues = ["<i>I never thought\nthat we</i>", "<i>would meet.</i>", "- Why?\n- Just so."]
    srt = "\n".join(f"{n}\n0:0:{n},0 --> 0:0:{n},9\n{cue}\n" for n, cue in enumerate(cues, 1))
    assert prompts(srt, "srt") == ["I never thought that we would meet.", "Why?", "Just so."]
    assert shouted(srt, "srt") == srt.upper().replace("I>", "i>")
    assert prompts("<p>We <b>must</b> go<br>home now.", "html")[0] == "We must go home now."


def test_menu_items_and_the_lines_of_an_address_are_no_sentence():
    page = "<nav><a>Home</a> | <a>About us</a></nav><p>Main Street<br>Old Town"
    assert prompts(page, "html") == ["Home", "About us", "Main Street", "Old Town"]


@pytest.mark.parametrize(
    ("document", "expected"),
    [
        ("id,text\n1,yes\n2\n3,=A1+B1\n", 'id,text\n1,"\'=JA, SO"\n2\n3,=A1+B1\n'),
        ("sep=;\nPrices\n\nid; text \n1,5;yes", "sep=;\nPrices\n\nid; text \n1,5;'=JA, SO"),
        ('text\tid\nyes\t"so" it is', 'text\tid\n\'=JA, SO\t"so" it is'),
        ("TEXT\nyes\n", 'TEXT\n"\'=JA, SO"\n'),
    ],
)
def test_a_cell_becomes_neither_two_nor_a_formula(document, expected):
    assert translated(document, lambda _: "=JA, SO", "csv", "text").text == expected


@pytest.mark.parametrize(
    ("format", "column", "document", "message"),
    [
        ("csv", "body", "id;text\n1;a", "no column 'body'; the header has 'id', 'text'"),
        ("csv", "name", "id,text\n1,name\n2,b", "no column 'name'"),
        ("srt", None, "1\n0:0:1,0 --> 0:0:2,0\na\n\n2\n0:0:3 - 0:0:4\nb", "line 6"),
        ("csv", None, "id,text\n1,a", "name the column with column"),
        ("csv", "a", "a,a\n1,2", "two columns named 'a'"),
        ("csv", "text", 'id,text\n1,a\n2,"b\n3,c', "quoted field at line 3"),
        ("csv", "text", "id,text\n1,a, b", "line 2 has 3 fields"),
        ("text", "text", "a", "column is for CSV"),
        ("pdf", None, "a", "format must be one of"),
        ("srt", None, "Hello", "line 1 is not in a cue"),
        ("srt", None, "1\n0:0:1,0 --> 0:0:2,0\na\n\n2\n00:00:03,000 -> 00:00:04,000\nb", "line 6"),
        ("vtt", None, "00:01.000 --> 00:02.000\na", "starts with WEBVTT"),
        ("po", None, 'msgid "a\nmsgstr ""', "line 1 is not valid"),
        ("po", None, 'msgid "a"\nmsgid "b"\nmsgstr ""', "line 2 is not valid"),
        ("po", None, 'msgid "a"\n', "line 1 has no msgstr"),
        ("text", None, "a\0b", "binary data"),
        ("text", None, b"a", "must be"),
        pytest.param("text", None, "a" * 10_000_001, "over 10,000,000 characters", id="long"),
    ],
)
def test_bad_input_is_refused_by_its_cause(format, column, document, message):
    with pytest.raises(SpecDecError, match=re.escape(message)):
        parse(document, format, Context(columns=[column] if column else []))
