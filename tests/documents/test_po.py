"""gettext catalogs, judged by msgfmt, and Sphinx's messages by docutils."""

import gettext
import io
import random
import re
import subprocess

import polib
import pytest
from document_tools import T5, hostile, translated
from docutils import nodes
from docutils.core import publish_doctree
from docutils.parsers.rst import roles
from icu4py.messageformat import MessageFormat

import specdec
from specdec.documents.formats import Context, format_named, parse
from specdec.documents.formats.messages.directives import format_string
from specdec.documents.segments import assemble, segments_of

FORMAT = format_named("po")
UTF8 = "Content-Type: text/plain; charset=UTF-8\n"
RUSSIAN = (
    "Plural-Forms: nplurals=3; plural=n%10==1 && n%100!=11 ? 0 : "
    "n%10>=2 && n%10<=4 && (n%100<10 || n%100>=20) ? 1 : 2;\n"
)
TEMPLATE = (
    "Language: \nContent-Type: text/plain; charset=CHARSET\n"
    "Plural-Forms: nplurals=INTEGER; plural=EXPRESSION;\n"
)
# For each format, a message with its harder directives and its escapes.
FORMAT_STRINGS = {
    "c": "We moved %-5.*ld of %<PRIu64> files to /home/%s today, 5%% of all",
    "objc": "We gave %2$@ to the %1$lu boats",
    "python": "We gave %(a b)s to the %(n)05.1f boats, 5%% of all",
    "python-brace": "We gave {a.b} to the {n:>5} boats in {{braces}} today",
    "java": "We don''t give {0} to the {1,number,integer} boats in '{'braces'}' today",
    "java-printf": "We gave %,d boats on %tY and %<tm to them%nThe end",
    "csharp": "We gave {0,-5:N2} to the {1} boats in {{braces}} today",
    "javascript": "We gave %j to the %5d boats",
    "scheme": "We gave ~s to the ~5,'0d boats~%The end ~~ now",
    "lisp": "We gave ~A to ~D boat~:P and ~:[none~;some~] of the rest",
    "elisp": "We gave %S to the %-3d boats",
    "librep": "We gave %S to the %d boats",
    "ruby": "We gave %<a>5.1f to the %<n>d boats of %{name} today",
    "sh": "We gave $a to the ${count}th boat",
    "awk": "We gave %c to the %5i boats",
    "lua": "We gave %q to the %5d boats",
    "object-pascal": "We gave %1:s to the %0:-5d boats",
    "smalltalk": "We gave %1 to the %2 boats, 5%% of all",
    "qt": "We gave %1 to the %L2 boats, 5% of all",
    "qt-plural": "We gave it to the %Ln boats",
    "kde": "We gave %1 to the %2 boats",
    "kde-kuit": "We gave <filename>%1</filename> to the &lt;old&gt; boats",
    "boost": "We gave %1% to the %|2$+5| boats",
    "tcl": "We gave %2$s to the %1$hd boats",
    "perl": "We gave %vd to the %*vd old %Vd boats",
    "perl-brace": "We gave {a} to the {count} boats",
    "php": "We gave %'*10s to the %05d boats",
    "gcc-internal": "We gave %q+D to %<the %s boats%> and don%'t want %wd more",
    "gfc-internal": "We gave %s to the boats at %L and %C today",
    "ycp": "We gave %1 to the %2 boats",
}


def catalog(*entries, header=UTF8):
    """An entry is a msgid, or the keywords of one."""
    own = [{"msgid": entry} if isinstance(entry, str) else entry for entry in entries]
    body = "\n".join(str(polib.POEntry(**entry)) for entry in own)
    return f'msgid ""\nmsgstr "{polib.escape(header)}"\n\n{body}'


def plural(singular, plural, flag="c-format"):
    forms = {0: "", 1: ""}
    return {"msgid": singular, "msgid_plural": plural, "msgstr_plural": forms, "flags": [flag]}


def compiled(data, *options):
    """What a program gets from the catalog, which msgfmt must accept with its fuzzy entries."""
    command = ["msgfmt", "--check", "--use-fuzzy", *options, "-o", "-", "-"]
    data = data.encode() if isinstance(data, str) else data
    done = subprocess.run(command, input=data, capture_output=True)
    assert done.returncode == 0, (done.stderr.decode(), data)
    return gettext.GNUTranslations(io.BytesIO(done.stdout))


def msgstr(entry, model=str.upper, **options):
    return polib.pofile(translated(catalog(entry), model, "po", **options).text)[0].msgstr


def forms(entry, header=UTF8, language="ru"):
    """The text of each form as the model is to read it, and the catalog with no word changed."""
    pieces = parse(catalog(entry, header=header), "po", Context(language)).pieces
    segments = list(segments_of(pieces))

    def read(part):
        return (
            part if isinstance(part, str) else part.source if part.number is None else part.number
        )

    texts = ["".join(str(read(part)) for part in segment.parts) for segment in segments]
    return texts, assemble(pieces, {segment: segment.source for segment in segments})


@pytest.mark.parametrize("flag", FORMAT_STRINGS)
def test_a_format_string_keeps_its_directives_whatever_the_model_writes(flag):
    entry = {"msgid": FORMAT_STRINGS[flag], "flags": [f"{flag}-format"]}
    # msgfmt ignores an entry whose msgid is no valid format string, so this shows that it is one.
    wrong = {**entry, "msgstr": "Wir"}
    with pytest.raises(AssertionError):
        compiled(catalog(wrong))

    rng = random.Random(flag)
    marks = ["'", "%", "$", "~", "{", "}", "&", "<", "%1", "$a", "{0}", "%s", "&a;"]
    models = [str.upper, hostile(rng), lambda text: " ".join(text.upper().split()[::-1])]
    models += [lambda text, mark=mark: text.upper().replace(" ", f" {mark}", 2) for mark in marks]
    outputs = [msgstr(entry, model) for model in models]
    assert outputs[0].startswith("WE ")
    assert "boat" not in outputs[0] or flag == "gcc-internal"
    entries = [{**entry, "msgctxt": str(n), "msgstr": text} for n, text in enumerate(outputs)]
    compiled(catalog(*entries))


def test_java_reads_and_writes_apostrophes():
    def model(text):
        assert text.startswith("Don't open the ")
        return text.replace("Don't open the ", "N'ouvrez pas l'")

    entry = {"msgid": "Don''t open the {0}", "flags": ["java-format"]}
    assert msgstr(entry, model) == "N''ouvrez pas l''{0}"
    assert msgstr("Don't open the {name}", model) == "N'ouvrez pas l\u2019{name}"


def test_escapes_and_comments_stay_and_the_entry_is_marked_fuzzy():
    entry = '#, c-format\n#| msgid "old"\nmsgid "caf\\303\\251 " "\\033[1m%d days\\n"\nmsgstr ""\n'
    header = catalog(header=f"Language: de\n{UTF8}")
    expected = entry.replace("#,", "#, fuzzy,").replace('""', '"CAFÉ \\033[1m%d DAYS\\n"')
    assert translated(header + entry, str.upper, "po").text == header + expected


@pytest.mark.parametrize(
    ("entry", "language", "expected"),
    [
        (plural("One file", "%d files"), "ru", ["1 file", "4 files", "5 files"]),
        (
            plural("Open a file", "Open %d files"),
            "ru",
            ["Open 1 file", "Open 4 files", "Open 5 files"],
        ),
        (plural("This file", "%d files"), "ru", ["21 files", "4 files", "5 files"]),
        (plural("One file", "%d files"), "de", ["One file", "4 files"]),
        (plural("One file", "%d files"), "ja", ["4 files"]),
        (plural("One file", "%d files", "python-format"), "de", ["1 file", "4 files"]),
        (plural("A file in %s", "%d files in %s"), "de", ["1 file in %s", "4 files in %s"]),
        (plural("%s has %s cat", "%s has %s cats"), "de", ["%s has 1 cat", "%s has 4 cats"]),
        (plural("%d of %d cat", "%d of %d cats"), "de", ["%d of 1 cat", "%d of 4 cats"]),
        (plural("File in %s", "Files in %s"), "de", ["File in %s", "Files in %s"]),
        (plural("One of %2", "%1 of %2", "kde-format"), "de", ["One of %2", "4 of %2"]),
        (
            plural("Drop %(name)s", "Drop %(n)s rows", "python-format"),
            "de",
            ["Drop 1 rows", "Drop 4 rows"],
        ),
    ],
)
def test_each_plural_form_is_read_with_a_number_of_its_own(entry, language, expected):
    texts, output = forms(entry, TEMPLATE, language)
    assert texts == expected
    assert compiled(output).info()["language"] == language


@pytest.mark.parametrize("flag", FORMAT_STRINGS)
def test_a_singular_without_its_count_becomes_a_valid_form(flag):
    flag, message = f"{flag}-format", FORMAT_STRINGS[flag]
    first, *others = format_string(frozenset({flag})).directives(message)
    pairs = [("One cat", f"{first} cats")]
    for other in others[:1]:
        pairs += [(f"{each} has one cat", f"{first} has {other} cats") for each in (first, other)]
    for language in ("de", "fr", "ru"):
        for pair in pairs:
            compiled(forms(plural(*pair, flag), TEMPLATE, language)[1])


def test_the_rule_of_the_header_is_followed():
    rule = "Plural-Forms: nplurals=3; plural=n==0?0:n==1?1:2;\n"
    entry = plural("%d file", "%d files")
    assert forms(entry, UTF8 + rule)[0] == ["0 files", "1 file", "4 files"]
    _, output = forms(plural("One file", "%d files"), f"Language: ru\n{UTF8}{RUSSIAN}")
    assert compiled(output).ngettext("One file", "%d files", 21) == "%d file"


@pytest.mark.parametrize(
    "header",
    [TEMPLATE, "", f"{UTF8}Language: en\nPlural-Forms: nplurals=2; plural=(n != 1);\n", None],
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_template_becomes_a_catalog_of_the_target(header, newline):
    source = catalog(plural("%d café", "%d cafés"), header=header or "")
    source = source if header is not None else source.partition("\n\n")[2]
    source = source.rstrip().replace("\n", newline)
    output = translated(source, str.upper, "po", target_lang="ro").text
    assert set(re.findall("\r\n|\r|\n", output)) == {newline}
    result = compiled(output.replace(newline, "\n"))
    assert (result.info()["language"], result.charset()) == ("ro", "UTF-8")
    assert [result.plural(n) for n in (1, 2, 20)] == [0, 1, 2]
    assert result.ngettext("%d café", "%d cafés", 20) == "%d CAFÉS"


@pytest.mark.parametrize("language", ["fr", "pt_BR", "sr@latin", "French"])
def test_a_catalog_of_another_language_is_refused(language):
    with pytest.raises(specdec.SpecDecError, match=f"Language: {language}`.* to de"):
        translated(catalog("A cat", header=f"Language: {language}\n"), str.upper, "po")


@pytest.mark.parametrize("language", ["de_AT", "de-CH", "de_DE.UTF-8", "German"])
def test_the_language_may_be_spelled_in_any_usual_way(language):
    source = catalog("A cat", header=f"Language: {language}\n{UTF8}")
    assert compiled(translated(source, str.upper, "po").text).info()["language"] == language


@pytest.mark.parametrize(
    "entry",
    [
        {"msgid": "This is fine.\nThe model fails here."},
        {"msgid": "This is fine. The model fails here."},
        {"msgid": "See :ref:`where it fails <there>` for more."},
        plural("%d is fine", "%d fails"),
        {"msgid": "{n, plural, one {It is fine} other {It fails}}"},
        {"msgid": "{n, plural, one {It has no other}}"},
        {"msgid": "There {0,choice,1#is one|1<are some}", "flags": ["java-format"]},
    ],
)
def test_english_is_never_written_as_a_translation(entry):
    source = catalog(entry, header=f"Language: de\n{UTF8}{RUSSIAN}")
    result = translated(source, lambda text: "" if "fails" in text else text.upper(), "po")
    assert result.text == source
    assert "untranslated" in result.warnings


def test_code_and_credits_are_left_to_people():
    code = {"msgid": "for word in words:\n    print(word)", "occurrences": [("loops.rst", "3")]}
    source = catalog(code, "translator-credits")
    assert translated(source, str.upper, "po").text == source


@pytest.mark.parametrize(("word", "charset"), [("Größe", "ISO-8859-1"), ("œuvre", "UTF-8")])
def test_a_declared_charset_is_followed_while_it_has_the_letters(word, charset):
    header = "Content-Type: text/plain; charset=ISO-8859-1\n"
    source = catalog({"msgid": "Tea", "msgstr": "Thé"}, "caf!", header=header).replace("!", r"\351")
    encoding = FORMAT.declared_encoding(source.encode("latin-1"))
    pieces = parse(source, "po", Context("fr", encoding=encoding)).pieces
    [segment] = segments_of(pieces)
    assert segment.source == "café"
    result = compiled(FORMAT.encode(source, assemble(pieces, {segment: word}), encoding))
    assert (result.charset(), result.gettext("Tea"), result.gettext("café")) == (
        charset,
        "Thé",
        word,
    )


@pytest.mark.parametrize("charset", ["CHARSET", "ASCII", "UTF-16", "hex"])
def test_a_charset_that_no_catalog_can_have_declares_nothing(charset):
    source = catalog("A cat", header=f"Content-Type: text/plain; charset={charset}\n")
    assert FORMAT.declared_encoding(source.encode()) is None


def test_the_structure_tells_a_translation_that_would_break():
    def structure(text):
        return FORMAT.structure(
            catalog({"msgid": "%d of ``%s``\n", "flags": ["c-format"], "msgstr": text})
        )

    assert structure("%d von ``%s``\n") == structure("")
    for text in ("``%s`` von %d\n", "%d von %s\n", "%d von ``%s``", "%d% von ``%s``\n"):
        assert structure(text) != structure("")


@pytest.mark.parametrize(
    ("label", "read", "written", "expected"),
    [
        ("Close the &window", "Close the window", "Fenster schließen", "&Fenster schließen"),
        ("Sea&rch and replace", "Search and replace", "Suchen & ersetzen", "Suchen && e&rsetzen"),
        ("Pre_ferences", "Preferences", "Einstellungen", "_Einstellungen"),
        ("Save _As...", "Save As...", "Sichern als...", "Sichern _als..."),
        ("Show line nu_mbers", "Show line numbers", "Mit Nummern", "_Mit Nummern"),
        ("Find && &Replace", "Find & Replace", "Suchen und ersetzen", "Suchen und e&rsetzen"),
        ("Output t_ray", "Output tray", "Fach", "_Fach"),
        ("E&xit:", "Exit:", "Выход:", "&Выход:"),
        ("&Open...", "Open...", "開く...", "開く(&O)..."),
    ],
)
def test_a_label_is_read_plain_and_gets_one_marker(label, read, written, expected):
    assert msgstr(label, {read: written}.__getitem__) == expected


@pytest.mark.parametrize(
    "message",
    [
        "OUR R&D TEAM",
        "USE snake_case HERE",
        "WRONG file_name OR user_id",
        "WRONG file_name",
        "CATS &amp; DOGS",
        "CATS & DOGS",
        'SEE <a target="_blank">THIS</a>',
        "NO FIELD '_id'",
        "Include_debug",
        "WE CALLED _exit TWICE.",
        "SEE /a?b=1&c",
        "IT WILL ARRIVE ON :date.",
        "WE BAKED TODAY :bread:",
    ],
)
def test_what_only_looks_like_a_marker_stays(message):
    source = re.sub(r"(?<![\w&])[A-Z]{2,}", lambda word: word[0].lower(), message)
    assert msgstr(source[0].upper() + source[1:]) == message


def rendered(text):
    """The inline elements as docutils reads them, apart from their labels, and all their text."""

    def role(name, raw, text, *_):
        label, _, target = text.rpartition(" <")
        return [nodes.inline(raw, label, refuri=f"{name} {target.rstrip('>')}")], []

    for name in ("ref", "doc", "py:func", "term"):
        roles.register_local_role(name, role)
    source = f"{text}\n\n.. _shop: a\n.. _the list: b\n.. |name| replace:: c\n.. [1] d"
    settings = {"halt_level": 2, "warning_stream": False}
    [paragraph] = (
        p for p in publish_doctree(source, settings_overrides=settings) if p.tagname == "paragraph"
    )
    found = [
        (each.tagname, each.get("refuri", ""), each.astext() * (each.tagname == "literal"))
        for each in paragraph.findall(nodes.Element)
        if each.tagname != "target"
    ]
    return sorted(found), paragraph.astext()


SPHINX = [
    ("See :ref:`the installation guide <install>` for more details.", "install"),
    ("The `shop <shop_>`_ is closed today. Read :doc:`orders` for help.", "shop_ orders"),
    (
        "Call :py:func:`~os.open` with ``mode = 'a b'``, *flags* and **great care**.",
        "os open mode a b flags",
    ),
    (
        "Is `this a page? <https://a.example/b>`__ in `the list`_ [1]_ of |name|?",
        "https a example b the list name",
    ),
]


@pytest.mark.parametrize(("message", "kept"), SPHINX)
def test_sphinx_labels_are_translated_and_targets_stay_whole(message, kept):
    output = msgstr(message)
    assert rendered(output)[0] == rendered(message)[0]
    left = set(re.findall(r"[a-z]+_?", output)) - {"ref", "doc", "py", "func"}
    assert left == set(kept.split())
    for seed in range(25):
        output = msgstr(message, hostile(random.Random(seed)))
        assert not output or rendered(output)[0] == rendered(message)[0], (seed, output)


@pytest.mark.parametrize("start", ["- ", "A. ", ".. ", ":Siehe: "])
def test_a_sphinx_paragraph_stays_one_and_gains_no_needless_escape(start):
    output = msgstr("Please see ``a``.", lambda _: f"{start}Lies X1.")
    assert output.endswith(" ``a``.")
    assert rendered(output)[1] == f"{start}Lies a."


def test_sphinx_markup_may_touch_a_word_and_a_literal_block_still_follows():
    output = msgstr("Use the ``a`` here::", lambda text: "Nutze X1s hier:")
    assert output == r"Nutze ``a``\ s hier::"


def test_a_real_model_fills_a_catalog_that_programs_can_use():
    cats = "You have {n, plural, one {# message} other {# messages}}."
    java = {"msgid": "The user {0} is not in the team.", "flags": ["java-format"]}
    tickets = plural("%d ticket is left.", "%d tickets are left.")
    source = catalog("Close the &window", SPHINX[0][0], java, tickets, cats, header=TEMPLATE)
    output = specdec.load(T5).translate(source, format="po", target_lang="fr").text
    result = compiled(output, "--check-accelerators=&")
    assert "fenêtre" in result.gettext("Close the &window").replace("&", "")
    assert "guide d'installation <install>`" in result.gettext(SPHINX[0][0])
    assert "n''est pas" in result.gettext(java["msgid"])
    assert "%d billets" in result.ngettext("%d ticket is left.", "", 5)
    assert MessageFormat(result.gettext(cats), "fr").format({"n": 3}) == "Vous avez 3 messages."
