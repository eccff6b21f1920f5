"""HTML is read as a browser reads it. html5lib and Chromium are the judges."""

import random
import re
import shutil
import threading
from collections import Counter
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import html5lib
import jinja2
import pytest
from document_tools import T5, hostile, translated
from playwright.sync_api import sync_playwright

import specdec
from specdec.documents.formats import Context, parse
from specdec.documents.formats.html import FORMAT
from specdec.documents.segments import assemble, plain_text, segments_of

KEPT = {"code", "pre", "script", "style", "textarea", "svg", "math", "iframe", "xmp"}
READ = {"alt", "title", "placeholder", "aria-label"}


def shouted(page, format="html"):
    return translated(page, str.upper, format).text


def prompts(page):
    seen = []
    translated(page, lambda prompt: seen.append(prompt) or prompt.upper(), "html")
    return list(dict.fromkeys(seen))


def tree(page):
    return html5lib.parse(page, namespaceHTMLElements=False)


def texts(element, translates=True, is_code=False):
    """Each text of html5lib's tree, and whether it is prose."""
    translates = {"no": False, "yes": True}.get(element.get("translate"), translates)
    is_code = is_code or callable(element.tag) or element.tag.rpartition("}")[2] in KEPT
    yield element.text or "", translates and not is_code
    for child in element:
        yield from texts(child, translates, is_code)
        yield child.tail or "", translates and not is_code


def skeleton(page):
    """Each element with its parent and its attributes, and the text that is no prose."""
    root = tree(page)
    elements = Counter(
        (parent.tag, child.tag, *((k, k in READ or v) for k, v in child.items()))
        for parent in root.iter()
        for child in parent
    )
    return elements, Counter(text for text, is_prose in texts(root) if text and not is_prose)


@pytest.mark.parametrize(
    "expected",
    [
        '<p translate="no">keep <label>this</label> house.</p>NOT THAT',
        "<p translate=no>keep <x-y>this</x-y><div>NOT THAT</div>",
        "<p data-a='b > c' title='SEE'>GO<img src=a>ON",
        "<p data-note=' translate=no class=notranslate'>GO",
        "<ul><li translate=no>keep<ul><li>keep</ul>keep<li><p translate=no>keep<li>GO</ul>",
        "<table><tr translate=no><td><b>keep<tr><td>GO<td class=notranslate>keep<td>GO</table>",
        "<div translate=no><table><td></div>keep</table>keep</div>GO",
        "GO <span translate=no/>NOW</span> <span translate='no'/>keep</span>",
        "<span translate=no>keep <b translate=yes>GO</b> keep</span>",
        "READ <a href=/docs/>THE MANUAL</a> NOW.",
        "<!-->GO<p><!--->ON<p><!-- a --!>SO<p><!keep>ON<p><![if a]>SO<p></ a>ON<![keep[ a ]]>",
        "<title>ONE &lt; TWO</title><textarea><p>keep</textarea><iframe><p>keep</iframe>GO",
        "<script><!-- write('<script>a</script> keep') --></script >GO<style>a{}</STYLE>ON",
        "<script>'</scripts> keep'</script>GO",
        "<svg><title/><style/><text>keep</text><![CDATA[ > </svg> keep]]></svg>GO<svg><p>ON",
        "CLICK <button>SAVE</button> NOW<noscript>TURN IT ON</noscript>",
        "GO <a href='/do",
        "GO <!-- keep",
        "GO<script>keep",
        "ONE<two",
        "<button><i class='material-icons'>delete</i> REMOVE THE ITEM</button>",
        "<span class='a material-symbols-outlined'>arrow back</span><mat-icon>home</mat-icon>GO",
        "<i class=icon>home</i> GO <i aria-hidden=true>menu</i> <b class=icon>OUR HOME</b>",
        "---\r\nlayout: default\r\n---\r\n<p>GO\r\n\tON",
        "\ufeff<p\rclass=a>GO\rON\r",
    ],
)
def test_only_what_a_browser_shows_as_prose_changes(expected):
    """The prose is what is in capitals here."""
    page = re.sub(r"\b(?!STYLE|CDATA)[A-Z]{2,}\b", lambda word: word[0].lower(), expected)
    result = translated(page, str.upper, "html")
    assert (result.text, result.warnings) == (expected, ())
    assert skeleton(result.text) == skeleton(page)


@pytest.mark.parametrize(
    ("page", "expected"),
    [
        ("<p>if\na<b then we stop here.", "<p>IF\nA<b then we stop here."),
        ("<p>run\n<code>a</p><p>then stop", "<p>RUN\n<code>a</p><p>then stop"),
        ("\n<html translate=no lang=en><p>stop", "\n<html translate=no lang=en><p>stop"),
        ("\n<input type=submit name=do value=Save>", "\n<input type=submit name=do value=Save>"),
    ],
)
def test_prose_that_cannot_be_translated_is_kept_and_flagged(page, expected):
    result = translated(page, str.upper, "html")
    assert result.text == expected
    assert [(each.line, each.warnings) for each in result.flagged] == [(2, ("untranslated",))]


def soup(rng):
    names = "p div li ul dd h1 h2 label button span x-y pre textarea script title"
    bits = [f"<{name}>" for name in names.split()] + [f"</{name}>" for name in names.split()]
    bits += [f"<{name} translate=no>" for name in ("p", "li", "span", "div", "h1", "dd")]
    bits += ["<!--", "-->", "<a href=/a/></a>", "<br/>", "<!", ">", "<i id='", "'></i>", "</"]
    return "".join(f"{rng.choice(bits)} {rng.choice('bcdfg')}x{'a' * n} " for n in range(1, 14))


def test_tag_soup_has_the_prose_that_html5lib_finds():
    for seed in range(500):
        page = "<!doctype html><body>" + soup(random.Random(seed))
        found = [plain_text(each.parts) for each in segments_of(parse(page, "html").pieces)]
        wanted = [text for text, is_prose in texts(tree(page)) if is_prose]
        words = [sorted(re.findall(r"\wxa+", " ".join(each))) for each in (found, wanted)]
        assert words[0] == words[1], page


@pytest.mark.parametrize(
    "expected",
    [
        "<img src=house.png alt='AN OLD HOUSE' title=\"THE HOUSE\" data-title='keep'>",
        "SEE <a href=a title='THE MAP'><img alt='A MAP'></a> AND <abbr title='SO ON'>ETC</abbr>",
        "<input placeholder='YOUR NAME' value='keep'><textarea placeholder='SAY'>keep</textarea>",
        "<input type=submit value='SEND'><input type=hidden value='keep'><button value='keep'>",
        "<meta name=description content='OUR SHOP'><meta name=viewport content='keep'>",
        "<meta property=og:title content='OUR SHOP'><link rel=stylesheet title='keep'>",
        "<nav aria-label='MAIN MENU'><svg aria-label='CLOSE'><text>keep</text></svg></nav>",
        "<optgroup label='FRUIT'><th abbr='PRICE'>RUN <code title='A COMMAND'>keep</code>",
        "<div translate=no title='keep'><img alt='keep'></div><b lang=fr title='le chat'>oui</b>",
    ],
)
def test_attributes_that_people_read_are_translated(expected):
    assert shouted(expected.lower()) == expected


def test_an_attribute_holds_whatever_the_model_writes():
    said = "Er sagt \"ja\" & 'nein' > so"
    output = translated(
        "<img alt=Yes title='Yes' aria-label=\"Yes\" src=a>", lambda _: said, "html"
    )
    assert tree(output.text).find(".//img").attrib == {
        **dict.fromkeys(["alt", "title", "aria-label"], said),
        "src": "a",
    }


def test_a_summary_reads_no_attributes():
    pieces = parse("<p title='Keep'>Go <img alt='Keep'>", "html", Context(summarizes=True)).pieces
    assert [plain_text(each.parts) for each in segments_of(pieces)] == ["Go "]


@pytest.mark.parametrize(
    ("page", "target", "expected"),
    [
        ("<html lang=en-US xml:lang='en'>", "pt-BR", "<html lang=pt-BR xml:lang='pt-BR'>"),
        ('<html lang="en"><p lang=fr>', "ar", '<html lang="ar" dir="rtl"><p lang=fr>'),
        ("<html dir=ltr lang=en><pre dir=ltr>", "he", "<html dir=rtl lang=he><pre dir=ltr>"),
        ("<html lang=fa dir='rtl'><p lang=en>", "de", "<html lang=de dir='ltr'><p lang=en>"),
        ("<html>", "ur", '<html dir="rtl">'),
        ("<html lang='{{ lang }}'>", "de", "<html lang='{{ lang }}'>"),
        ("<html lang=en>", None, "<html lang=en>"),
    ],
)
def test_the_page_names_the_target_language_and_its_direction(page, target, expected):
    assert assemble(parse(page, "html", Context(target)).pieces, {}) == expected


def test_an_element_in_another_language_stays():
    page = "<html lang=en><p>say <i lang=fr>bonjour</i> or <i lang=en-GB>hello</i><p lang=de>ja"
    expected = "<html lang=de><p>SAY <i lang=fr>bonjour</i> OR <i lang=de>HELLO</i><p lang=de>ja"
    assert shouted(page) == expected


@pytest.mark.parametrize(
    "expected",
    [
        '{% if a > b and\n   c == "<p>" %}YES{% else %}NO{% endif %} {# a\n<b>note</b> #}',
        '<a href="{% url "home" %}" {% if a > b %}title="GO HOME"{% endif %}>HOME</a>',
        "<li{% if a > b %} class='on'{% endif %} {{ more }}>HELLO {{ user\n | default('you') }}",
        '<img alt="A PHOTO OF {{ name | default: "the house" }}{% if a %} AT NIGHT{% endif %}">',
        "<title>{% block title %}HOME{% endblock %}</title>{% block bodyclass %}wide{% endblock %}",
        "{% highlight ruby %}\nputs 'day'\n{% endhighlight %}GO{% comment %}no{% endcomment %}",
        "{{- range $a := .pages -}}\nSEE {{ .title }}{{ end }}{{/* a {{ b }} <p>note */}}",
        '{{ partial "a" (dict "b" "<b>}}</b>"\n "c" 1) }} GO {{< figure\n title="a house" >}}',
        "<{{ tag }} class='a b'>GO</{{ tag }}><h{{ level }} id=a>ON",
        "<a href='<?php echo $a->b('c'); ?>'>GO</a><?php // the end",
        "<p>{{</p><p>NO TAG</p><p>}}</p>",
        "<?xml version='1.0'?><script src='a'/><p>GO</p>",
    ],
)
def test_the_syntax_of_templates_and_xhtml_stays(expected):
    assert shouted(expected.lower()) == expected


def test_no_word_moves_across_a_statement_and_the_model_writes_no_template():
    page = "<p title='the old {{ a }} house'>We walk {% if a %}to {{ a }} and back{% endif %} now."
    assert prompts(page) == ["the old X1 house", "We walk", "to X1 and back", "now."]
    for seed in range(30):
        model = hostile(random.Random(seed))
        output = translated(page, lambda text: f"{model(text)} {{{{ a }}}} {{%", "html").text  # noqa: B023
        assert jinja2.Template(output).render(a="@@@").count("@@@") == 2


def test_a_word_with_a_break_in_it_is_read_whole():
    page = "The inter<wbr>national <b>rail<WBR/>way</b> is at https://a.example/<wbr>long/<wbr>way."
    assert prompts(page)[0] == "The international railway is at X1."
    link = page[page.index("https") :]
    assert shouted(page) == f"THE INTERNATIONAL <b>RAILWAY</b> IS AT {link}"


def test_a_control_is_part_of_a_sentence_only_within_one():
    page = "<button>Close</button> <x-card>Old maps</x-card> Press <button>Save</button> now."
    assert prompts(page)[:3] == ["Close", "Old maps", "Press Save now."]


def test_the_structure_is_all_but_the_words():
    page = "<p title='a'>a <b>b</b> <code>c</code> {{ d }}</p>"
    assert FORMAT.structure(page) == FORMAT.structure(
        "<p title=x>{{ d }}<code>c</code><b>y</b></p>"
    )
    for old, new in [
        ("a <", "a<i <"),
        (">c", ">x"),
        ("{{ d", "{{ x"),
        ("'a'", "a b"),
        ("</p>", ""),
    ]:
        assert FORMAT.structure(page.replace(old, new)) != FORMAT.structure(page)


@pytest.mark.parametrize(
    ("head", "expected"),
    [
        ("<meta charset=ISO-8859-1>", "cp1252"),
        ("<meta content='text/html; charset=x-sjis' http-equiv=Content-Type>", "cp932"),
        ("<!-- <meta charset=koi8-r> --><meta charset=none><meta charset=latin2>", "iso8859-2"),
        ("<meta charset=utf-16>", "utf-8"),
        ("<?xml version='1.0' encoding='windows-1251'?>", "cp1251"),
        ("<meta name=description content='charset=latin1'><script charset=latin1></script>", None),
    ],
)
def test_a_declaration_is_read_by_the_standards_labels(head, expected):
    assert FORMAT.declared_encoding(head.encode()) == expected


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
def test_chromium_reads_the_output_right(tmp_path):
    said = "Größe œuvre ș € дом"
    sources = [
        b"<p title=Size>Size",
        b"<meta charset=us-ascii><p title=Size>Size",
        b"<meta charset=latin1><p title=Size>Size</p>\x93<code>caf\xe9</code>",
        b"<meta charset=windows-1251><p title=Size>Size",
        b"<meta charset=shift_jis><p title=Size>Size",
        b"<meta charset=utf-8><p title=Size>Size",
        b"<p title=Size>Size</p>" + b"<hr>" * 300 + b"<meta charset=utf-8>",
        "\ufeff<p title=Size>Size".encode(),
    ]
    for index, data in enumerate(sources):
        encoding = FORMAT.declared_encoding(data) or "utf-8"
        output = translated(source := data.decode(encoding), lambda _: said, "html").text
        output = re.sub(r"&#(\d+);", lambda found: chr(int(found[1])), output)
        (tmp_path / f"{index}.html").write_bytes(FORMAT.encode(source, output, encoding))
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server, sync_playwright() as playwright:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        quiet = ["--disable-background-networking", "--disable-component-update"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=quiet)
        page = browser.new_page()
        for index, data in enumerate(sources):
            page.goto(f"http://127.0.0.1:{server.server_port}/{index}.html")
            assert [page.text_content("p"), page.get_attribute("p", "title")] == [said] * 2, data
            assert b"<code>" not in data or page.text_content("code") == "café"
        server.shutdown()


def test_t5_translates_a_page():
    page = (
        '<html lang="en"><button title="The house is small."><i class="material-icons">delete</i>'
        " Remove the item</button><p>Read <a href=/docs/>the manual</a> first."
    )
    generator = specdec.load(T5, device="cpu")
    root = tree(generator.translate(page, format="html", target_lang="de").text)
    assert (root.get("lang"), root.find(".//button").get("title")) == ("de", "Das Haus ist klein.")
    assert root.findtext(".//i") == "delete"
    assert "Handbuch" in root.findtext(".//a")
