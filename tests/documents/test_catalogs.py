"""Apps' catalogs: what is translated, plural forms, escapes, and which files are catalogs."""

import json
import re

import pytest
from catalog_tools import READERS, G, android, xliff, xliff2
from document_tools import T5, translated, translated_file
from icu4py.messageformat import MessageFormat

from specdec import SpecDecError
from specdec.documents.formats import Context, NoFormat, parse
from specdec.documents.formats.files import DocumentFile

DOOR = android('<string name="a">The door</string>')
REVIEW = '<target state="needs-review-translation">'


def shouted(text, format, **options):
    return translated(text, str.upper, format, **options).text


def shouted_json(catalog, format="json", **options):
    return json.loads(shouted(json.dumps(catalog), format, **options))


@pytest.mark.parametrize(
    ("format", "expected"),
    [
        ("json", '{ "b" :"OPEN IT",\r\n\t"a": [ "SAVE", 1.50, null ], "$schema": "the rules" }'),
        (
            "json",
            '{"@metadata": {"note": "by hand"}, "dir": "ltr", "day": "MMM d, yyyy", "a": "GO"}',
        ),
        ("json", '{"a": {"message": "SEE $WHO$", "description": "on top", "placeholders": {}}}'),
        ("json", '{"a": {"message": "NO $LINK_START$TRACKERS$LINK_END$ HERE"}}'),
        ("json", '[{"id": "app.save", "defaultMessage": "SAVE", "description": "a button"}]'),
        ("json", '{"error": {"message": "NO ROOM", "description": "TRY LATER"}, "ok": "FINE"}'),
        ("json", '{"a": "SEE $t(the.key, {\\"n\\": 1}) OR {{- the, name}} OR @:app.name TODAY"}'),
        ("json", '{"a": "NO APPLES | ONE APPLE | {count} APPLES", "b": "50% OFF %s"}'),
        ("arb", '{"a": "HELLO {who}", "@a": {"placeholders": {"who": {"example": "the boy"}}}}'),
        ("properties", "# the note\r\n! more\r\n a\\ key : OPEN IT\r\nempty\r\nb\\=c DONE: YES!"),
        ("properties", "a=YOU DON''T HAVE {0,number,integer} OR '{'x'}'\nb=DON'T CLOSE {0}"),
        ("android", android('<string name="a" translatable="false">the name</string>')),
        ("android", android('<color name="a">red</color>', '<string name="b">@string/a</string>')),
        ("android", android(f'<string name="a">HELLO {G.format("the boy")}, <b>GO</b></string>')),
        ("android", android('<string name="a"><![CDATA[READ <a href=\\"u\\">THIS</a>]]></string>')),
        ("android", android(r'<string name="a">DON\'T &amp; \"GO\"\n\nOR %1$s%%</string>')),
        (
            "android",
            '<!DOCTYPE resources [<!ENTITY app "the app">]>\n'
            + android('<string name="a">OPEN &app; NOW<!-- a note --></string>'),
        ),
    ],
)
def test_only_messages_change(format, expected):
    """The messages are what is in capitals here."""
    kept = r"MMM|DOCTYPE|ENTITY|CDATA|\$\w+\$"
    source = re.sub(
        f"({kept})|(?<![a-z])[A-Z]+(?![a-z])", lambda own: own[1] or own[0].lower(), expected
    )
    assert shouted(source, format) == expected


def test_i18nexts_plurals_get_the_targets_keys():
    catalog = {"n_zero": "none", "n_one": "{{count}} file", "a": "go", "n_other": "{{count}} files"}
    catalog |= {"step_one": "first", "step_two": "next", "sex_other": "other"}
    rest = [("a", "GO"), ("step_one", "FIRST"), ("step_two", "NEXT"), ("sex_other", "OTHER")]
    forms = [("n_one", "{{count}} FILE"), ("n_few", "{{count}} FILES")]
    expected = [("n_zero", "NONE"), *forms, ("n_other", "{{count}} FILES"), *rest]
    assert list(shouted_json(catalog, target_lang="ro").items()) == expected


@pytest.mark.parametrize(
    ("language", "forms"),
    [("ja", "other"), ("de", "one other"), ("ru", "one few many other"), (None, "one other")],
)
def test_plural_forms_are_the_target_languages(language, forms):
    def keys(text, format):
        return [p.key for p in parse(text, format, Context(language)).pieces if hasattr(p, "key")]

    catalog = json.dumps({"n": {"one": "a file", "other": "%{count} files"}})
    assert keys(catalog, "json") == [f"n/{form}" for form in forms.split()]
    items = '<item quantity="one">a file</item><item quantity="other">%d files</item>'
    catalog = android(f'<plurals name="n">{items}</plurals>')
    assert keys(catalog, "android") == [f"plurals/n/{form}" for form in forms.split()]


def test_a_form_that_serves_other_numbers_than_one_shows_its_count():
    count = '<xliff:g id="n">%1$d</xliff:g>'
    items = f'\n <!-- a -->\n <item quantity="one">One file</item>\n <item quantity="other">{count} files</item>'  # noqa: E501
    source = android(f'<plurals name="n">{items}</plurals>')
    assert ">ONE FILE<" in shouted(source, "android")
    # French puts 0 with 1, and has a form for millions.
    output = shouted(source, "android", target_lang="fr")
    forms = {"one": "%1$d FILE", "many": "%1$d FILES", "other": "%1$d FILES"}
    assert READERS["android"](output.encode()) == {f"n/a{k}": v for k, v in forms.items()}


def test_arb_gets_its_locale_and_icu_the_targets_branches():
    catalog = {"@@locale": "en", "a": "You have {n, plural, one {{n} cat} other {{n} cats}}."}
    output = shouted_json(catalog, "arb", target_lang="ro")
    assert output["@@locale"] == "ro"
    assert re.findall(r"(\w+) \{YOU", output["a"]) == ["one", "few", "other"]
    assert MessageFormat(output["a"], "ro").format({"n": 3}) == "YOU HAVE 3 CATS."


@pytest.mark.parametrize(
    ("source", "reply", "expected"),
    [
        ("The way", 'l\'eau "là" & co', r"l\'eau \"là\" &amp; co"),
        ("The way", "@home", r"\@home"),
        ('"  the  way "', "der Weg", r"\u0020\u0020der Weg\u0020"),
        ("The\n        way\\u2026", "der Weg…", "der Weg…"),
        ("%s is half", "X1 ist 50%", "%s ist 50%%"),
    ],
)
def test_androids_escapes(source, reply, expected):
    wrap = '<string name="a">{}</string>'.format
    result = translated(android(wrap(source)), lambda _: reply, "android")
    assert result.text == android(wrap(expected))


@pytest.mark.parametrize(
    ("format", "source", "expected"),
    [
        ("properties", b"a=The door", b"a=T\\u00fcr"),
        ("properties", b"#caf\xe9\na=The door", b"#caf\xe9\na=T\\u00fcr"),
        ("properties", "#café\na=The door".encode(), "#café\na=Tür".encode()),
        ("json", b'{"a": "The door"}', '{"a": "Tür"}'.encode()),
        ("json", b'{"\\u00e9": "The door"}', b'{"\\u00e9": "T\\u00fcr"}'),
        ("json", '{"a": "The door"}'.encode("utf-16"), '{"a": "Tür"}'.encode("utf-16")),
        (
            "android",
            b'<?xml version="1.0" encoding="ascii"?>' + DOOR.encode(),
            b'<?xml version="1.0" encoding="UTF-8"?>' + DOOR.replace("The door", "Tür").encode(),
        ),
    ],
)
def test_the_output_is_encoded_for_the_catalogs_readers(format, source, expected):
    assert translated_file(source, lambda _: "Tür", format).data == expected


@pytest.mark.parametrize(
    "source", ["a=There {0,choice,0#are no files|1#is one file}.", "a=A half \\ud83d", "a=A\\u0000"]
)
def test_a_message_that_cannot_be_read_is_kept_and_flagged(source):
    result = translated(source, str.upper, "properties")
    assert (result.text, result.warnings) == (source, ("untranslated",))


def test_xliff_keeps_what_people_wrote():
    source = "><source>open it</source>"
    kept = [
        f"{source}<target>Öffnen</target>",
        f'{source}<target state="new">Öffnen</target>',
        f"{source}<target>open it</target>",
        f' translate="no"{source}',
    ]
    wanted = [source, f"{source}<target/>", f'{source}<target state="new">open it</target>']
    wanted = [f"{each}<alt-trans><target>auf</target></alt-trans>" for each in wanted]
    filled = f"{source}{REVIEW}OPEN IT</target><alt-trans><target>auf</target></alt-trans>"
    languages = 'source-language="en" target-language="de"'
    assert shouted(xliff(*kept, *wanted), "xliff") == xliff(
        *kept, *[filled] * 3, languages=languages
    )


def test_xliff_2_gets_a_language_and_states():
    source = '<source>see <pc id="1">it</pc> <mrk id="m" translate="no">the app</mrk></source>'
    target = source.replace("source", "target").replace("see", "SEE").replace(">it", ">IT")
    final = f'<segment state="final">{source}<target>so</target></segment>'
    expected = xliff2(f'<segment state="translated">{source}{target}</segment>', final)
    output = shouted(xliff2(f"<segment>{source}</segment>", final), "xliff")
    assert output == expected.replace('"en"', '"en" trgLang="de"')


def test_an_xliff_file_in_its_own_language_is_translated_from_its_targets():
    unit, languages = (
        "><source>app.title</source>{}</target>",
        'source-language="en" target-language=',
    )
    source = xliff(unit.format("<target>the house"), languages=f'{languages}"en"')
    assert shouted(source, "xliff") == xliff(
        unit.format(f"{REVIEW}THE HOUSE"), languages=f'{languages}"de"'
    )


def test_angulars_plurals_and_an_untranslatable_unit():
    x = '<x id="INTERPOLATION" equiv-text="{{ n }}"/>'
    unit = f"><source>{{VAR_PLURAL, plural, =1 {{a cat}} other {{{x} cats}}}}</source>"
    expected = f"{REVIEW}{{VAR_PLURAL, plural, =1 {{A CAT}} few {{{x} CATS}} other {{{x} CATS}}}}<"
    assert expected in shouted(xliff(unit), "xliff", target_lang="ro")
    result = translated(xliff("><source>The house is very old.</source>"), str, "xliff")
    assert ("<target" in result.text, result.warnings) == (False, ("untranslated",))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("package.json", '{"name": "app", "description": "The best app"}'),
        ("tsconfig.json", '{\n// a note\n"strict": true}'),
        ("settings.json", '{"theme": "dark", "home": "/usr", "title": "My own app"}'),
        ("en/prices.json", '{"tea": 3, "name": "Green tea"}'),
        ("people.json", '[{"name": "Ann Lee", "town": "New York"}]'),
        ("pom.xml", "<project><name>The app</name></project>"),
        ("values/colors.xml", '<resources><color name="a">#fff</color></resources>'),
        ("application.properties", "server.port=80\nspring.datasource.url=jdbc:h2:mem"),
    ],
)
def test_settings_and_data_are_no_catalogs(name, content):
    with pytest.raises(NoFormat, match=name):
        DocumentFile.of(name, content.encode())


@pytest.mark.parametrize(
    ("name", "content", "format"),
    [
        ("pt-BR.json", '{"a": "ok"}', None),
        ("locales/en/menu.json", '{"a": "ok"}', None),
        ("texts.json", '{"a": "Save", "b": "Open the file", "c": "ok"}', None),
        ("shop_en.properties", "a=ok", None),
        ("settings.json", '{"a": "ok"}', "json"),
    ],
)
def test_a_catalog_is_known_by_its_name_or_its_prose(name, content, format):
    assert DocumentFile.of(name, content.encode(), format).text == content


@pytest.mark.parametrize(
    ("format", "document", "message"),
    [
        ("json", '{\n"a": "b",}', "line 2 is not valid JSON"),
        ("json", '"a"', "is an object"),
        pytest.param("json", "[" * 200 + "]" * 200, "nest over 100", id="deep-json"),
        pytest.param("android", "<a>" * 200, "nest over 100", id="deep-xml"),
        ("android", "<resources>\n<string>a & b</string></resources>", "line 2 is not valid XML"),
        ("android", "<LinearLayout/>", "not in <LinearLayout>"),
        ("xliff", "<tmx/>", "not XLIFF"),
        ("xliff", xliff(languages='target-language="fr"'), "target language is fr"),
        ("properties", "a=C:\\users", "not a valid properties file"),
    ],
)
def test_a_bad_catalog_is_refused_by_its_cause(format, document, message):
    with pytest.raises(SpecDecError, match=message):
        parse(document, format, Context("de"))


def test_the_command_translates_a_catalog(command, tmp_path):
    catalog = {"title": "The house is wonderful.", "n_one": "{{count}} book"}
    (source := tmp_path / "en.json").write_text(
        json.dumps(catalog | {"n_other": "{{count}} books"})
    )
    code, out, _ = command("translate", T5, source, "--target-lang", "de")
    expected = {"title": "Das Haus ist wunderbar.", "n_one": "{{count}} Buch"}
    assert (code, json.loads(out)) == (0, expected | {"n_other": "{{count}} Bücher"})
