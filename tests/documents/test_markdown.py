"""Markdown's dialects come back whole, as Python-Markdown and pandoc read them."""

import random
import re
import subprocess
import tomllib
from collections import Counter

import lxml.html
import markdown
import pytest
import yaml
from document_tools import T5, hostile, translated

import specdec
from specdec.documents.formats import Context, format_named, parse
from specdec.documents.segments import plain_text, segments_of

EXTENSIONS = [
    *["admonition", "attr_list", "def_list", "footnotes", "md_in_html", "tables", "toc"],
    *[f"pymdownx.{name}" for name in ("details", "mark", "superfences", "tabbed", "tilde")],
]
INLINE = {"a", "br", "code", "del", "em", "img", "mark", "span", "strong", "sub", "sup"}


def mkdocs(text):
    return markdown.markdown(text, extensions=EXTENSIONS)


def pandoc(text, dialect="markdown"):
    command = ["pandoc", "--from", dialect, "--wrap=none", "--mathjax"]
    return subprocess.run(command, input=text, capture_output=True, text=True, check=True).stdout


def github(text):
    return pandoc(text, "gfm")


def outline(page):
    """The blocks in order, each with its inline elements in any order, and the code."""
    blocks = []
    page = re.sub(r'<span id="[^"]*"></span>', "", page).replace("<s>", "<del>")
    page = re.sub(r"(?s)<colgroup>.*?</colgroup>", "", page)
    for element in lxml.html.document_fromstring(f"<body>{page}").iter("*"):
        texts = ("alt", "title", "style", "placeholder")
        texts += ("id",) * bool(re.fullmatch(r"h\d|section", element.tag))
        own = sorted((name, value) for name, value in element.items() if not name.endswith(texts))
        described = str((element.tag, own, element.tag == "code" and element.text_content()))
        if element.tag in INLINE:
            blocks[-1][described] += 1
        else:
            blocks.append(Counter([described]))
    return blocks


def shouted(text):
    result = translated(text, str.upper, "markdown")
    assert "untranslated" not in result.warnings
    return result.text


def source_and_expected(marked):
    """The prose is between « and »."""
    return re.sub("[«»]", "", marked), re.sub("«(.*?)»", lambda m: m[1].upper(), marked, flags=re.S)


TEMPLATES = [
    "«See the [price list]»({{ site.baseurl }}/prices/) «for more.»",
    '«See [this]»({{< ref "a page.md" >}}) «and [that]»({% link a_b/c_d.md %}).',
    '{% highlight ruby %}\nputs "good morning"\n\n# say it again\n{% endhighlight %}\n«So it is.»',
    "> {{< highlight go >}}\n> good morning\n> {{< /highlight >}}\n\n«Hello»",
    "{{< settings >}}\nname = the house\nsize = small\n{{< /settings >}}",
    '{% include note.html\n   text="good *morning*\n\nto you" %}\n\n«Hello»',
    '«Look at» {{< icon\n    name="the house" >}} «and go.»',
    "{{% notice tip %}}\n«The house is small.»\n{{% /notice %}}",
    "{% if user %}\n- «Good morning»\n{% else %}\n- «Good night»\n{% endif %}",
    "«It is» {% if old %}«very old»{% endif %} «today.»",
    "{% raw %}```sh\nthe house\n```{% endraw %}\n\n«Hello»",
    "«Write» `{{` «before it and» `}}` «after it.»",
    "| «Name» | «Size» |\n|-|-|\n| {{ name | upcase }} | «very small» |",
    "<div>\n«Hello»\n{% highlight sh %}\nthe house\n{% endhighlight %}\n</div>",
    "«The house is small.»\n{: .note title='«Good news»' }\n\n[a]: {{ site.url }}/the-house",
    "«Open» {{ site.url }}/docs/index.html «now.» {% comment %}not this{% endcomment %}",
]
MKDOCS = [
    '=== "Linux"\n    «Install it.»\n\n=== "«With a mouse»"\n\n    ```\n    go on\n    ```',
    '!!! note "«Read this»"\n\n    «It is small.»\n\n\n    ???+ tip\n        «It is old.»',
    '- «First»\n\n    === "Go"\n\n        «It is small.»\n\n            some code\n\n- «Second»',
    "[«Read more»](more.md){ .md-button }",
    '![«A small house»](a.png "«Our house»"){ width="300" } «is here.»',
    "«See [the other page]»(my page.md) «and [the class]»[pkg.module] «too.»",
    "[«Run it»][a]\n\n<div>\n</div>\n  [a]: javascript:run()\n\n# «End» { data-hidden }",
    "[![«A house»][a house]](big.png) «or» [«this»\n«one»]\n[a house]\n\n[a house]: small.png",
    "«This is ==very important== to us.»",
    '<div class="grid" markdown>\n- «The **small** house»\n- «The river»\n</div>',
    "| «Name» | «Type» |\n|-|-|\n| «The size» | `int | None` |",
    '--8<-- "the house.md"\n\n::: pkg.module\n    options:\n      heading: the house',
]
PANDOC = [
    "«The method is old» [@miller2001; see @green2010, p. 3].",
    "«As» @fig-house «shows, it is small.»",
    "+------+---------+\n| «Name» | «Size»    |\n+=====:+=========+\n| «Boat» | - «small» |\n"
    "|      | - `old` |\n+------+---------+",
    "«The value is stable.^[This was *measured* in winter.] So it is.»",
    "«It is [very small]»{.smallcaps} «today.»",
    "| «Name» |\n|-|\n| «Boat» |\n\n: «The boats» {#tbl-boats}",
    "Table: «The boats»\n\n| «Name» |\n|-|\n| «Boat» |",
    '::: {.callout-note title="«Good news»"}\n«It is small.»\n\n::: inner\n«So.»\n:::\n:::',
    '![«The house»](a.png){#fig-a fig-alt="«A red house»"}',
    "a. «The house»\nb. «The river»\n\n| «The first line»\n|    «The second line»",
    "«Let»\n$$\na + b\n\n- c\n$$ {#eq-a}\n«be small, and» $x_i * y$ «too.»",
    "\\begin{align}\nthe house\n\\end{align}\n\n«Hello»",
    "«It is» \\[«not»\\] «a link &mdash; it is plain text, and» AT&amp;T «knows.»".replace(
        "&mdash;", "»&mdash;«"
    ),
]
OTHERS = [
    "«Take care» :warning: «of the» ~old~ «house, dear» *|FNAME|*.",
    "«See» {ref}`«the guide» <my-guide>`, {class}`the.House` «and» :func:`open` «too.»",
    "(my-label)=\n```{note} «Good news»\n:class: wide\n\n«It is small.»\n```\n\n«Hello»",
    ":::{code-block} python\nthe house\n:::\n\n```{toctree}\nthe house\n```",
    ":::tip «Good news»\n«Save it.»\n:::\n\n> [!TIP] «Good news»\n> «Save it.»",
    "«See» <img alt='«A house»' src=a.png> «and» <abbr title='«The river»'>«this»</abbr>.",
    "«Hello»\n\n[TOC]\n\n% a comment\n% in two lines",
    "<ul>\n  <li>\n    <p>\n\n      «The house is old.»\n\n    </p>\n  </li>\n</ul>",
    "«Use» `\\(` «(or not) here.»",
    "````{note}\n- - ````md\n    go on\n    ````\n````\n\n«Hello»",
    "- <div>\n\t«The house is old.»\n\t</div>",
    "> - <div>\n>\t«The house is old.»\n>\t</div>",
    "$$ «is the price level.»\n\n«The food is good.»\n\n«Price level:» $$",
    "$$ «is the price level.»\n«The food is good, for» $$",
    '[«The house»][a]\n\n[a]: /house "«Our house»"\n[//]: # (a comment)',
    "# 1. «The start»\n\n| - «one» | 2. «two» |\n|-|-|",
    "«A [link]»(\n  the/target.md) «and» `some\n  code` «too.»[^note]\n\n[^note]: «A note.»",
]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("marked", TEMPLATES + MKDOCS + PANDOC + OTHERS)
def test_the_prose_changes_and_nothing_else(marked, newline):
    source, expected = source_and_expected(marked.replace("\n", newline))
    assert shouted(source) == expected


@pytest.mark.parametrize(("reader", "cases"), [(mkdocs, MKDOCS), (pandoc, PANDOC)])
def test_the_dialects_own_reader_finds_the_same_page_whatever_the_model_writes(reader, cases):
    source = source_and_expected("\n\n<!-- -->\n\n".join(cases))[0]
    wanted = outline(reader(source))
    for seed in range(25):
        output = translated(source, hostile(random.Random(seed)), "markdown").text
        assert output != source
        assert outline(reader(output)) == wanted, seed


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        ("Haus [1] (a * b < c) & mehr!", "Haus [1] (a * b < c) & mehr!"),
        ("1 *kleines* <b>Haus", r"1 \*kleines\* &lt;b>Haus"),
        ("1 [kleines](Haus)", r"1 \[kleines\](Haus)"),
        ("1. Mai im Haus", r"1\. Mai im Haus"),
        ("1 {% Haus ist da", r"1 \{% Haus ist da"),
    ],
)
def test_what_the_model_writes_is_escaped_only_where_it_must_be(written, expected):
    assert translated("House 1 is small", lambda _: written, "markdown").text == expected


HEADINGS = (
    "# The guide\n\n## Common problems\n\n## 2. Café & `a.b` [bar](u)\n\nCommon problems\n---\n"
)


def german(text):
    return text.replace("Common", "Häufige").replace("Café", "Küche").replace("guide", "manual")


@pytest.mark.parametrize("reader", [github, mkdocs, pandoc])
def test_a_heading_keeps_the_anchor_that_each_reader_gave_it(reader):
    def ids(text):
        return lxml.html.fromstring(reader(text)).xpath("//@id")

    source = f"[Top](#the-guide)\n\n{HEADINGS}"
    output = translated(source, german, "markdown").text
    assert output.count("Häufige") == 2
    assert set(ids(source)) < set(ids(output))
    assert len(set(ids(output))) == len(ids(output))
    assert translated(output, german, "markdown").text == output


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("## Our aim", "## OUR AIM"),
        (
            "[Up](a.md)\n# Top\n## Our aim",
            '[UP](a.md)\n# TOP\n## OUR AIM<span id="our-aim"></span>',
        ),
        ("+++\n+++\n## Our aim", "+++\n+++\n## OUR AIM {#our-aim}"),
        ("[Up](#a)\n## Our aim { #a }", "[UP](#a)\n## OUR AIM { #a }"),
        ("[Up](a.md)\n## Aim {-}", '[UP](a.md)\n## AIM<span id="aim"></span> {-}'),
    ],
)
def test_a_page_of_a_site_keeps_its_anchors_for_other_pages(source, expected):
    output = translated(source, lambda text: f"{text.upper()} ZZ", "markdown").text
    assert output.replace(" ZZ", "") == expected


def test_pandoc_finds_a_heading_by_its_translated_name():
    source = (
        "See [Common problems] and [this][Common problems] in [it](a.md).\n\n## Common problems"
    )
    page = lxml.html.fromstring(pandoc(translated(source, german, "markdown").text))
    assert page.xpath("//@href") == ["#häufige-problems", "#häufige-problems", "a.md"]
    assert page.xpath("//@id") == ["häufige-problems"]


@pytest.mark.parametrize(
    "value", ["A house", "'A house'", '"A house"', ">-\n  A\n  house", "A\n  house", "&a A house"]
)
@pytest.mark.parametrize("written", ["Ein Haus", 'Haus: "rot" # \\ \'s', "yes"])
def test_yaml_gets_its_texts_and_the_language(value, written):
    rest = "lang: en # ours\nslug: a house\nmenu:\n  title: a house\n"
    source = f"---\ntitle: {value}\ndescription: A house\n{rest}---\n"
    output = translated(source, lambda _: written, "markdown").text
    assert output.endswith(rest.replace("lang: en", "lang: de") + "---\n")
    read = next(yaml.safe_load_all(output))
    assert (read["title"], read["description"]) == (written, written)


@pytest.mark.parametrize("value", ["'A house'", '"A house"', '"""\nA house"""', "'''A house'''"])
@pytest.mark.parametrize("written", ["Ein Haus", 'Haus: "rot" # \\ \'s'])
def test_toml_gets_its_texts_and_the_language(value, written):
    source = f"+++\ntitle = {value}\nlang = 'en'\n[menu]\ntitle = 'a house'\n+++\n"
    read = tomllib.loads(translated(source, lambda _: written, "markdown").text.strip("+\n"))
    assert read == {"title": written, "lang": "de", "menu": {"title": "a house"}}


def test_an_image_that_is_named_by_its_text_keeps_that_name():
    assert shouted("![A house]\n\n[a house]: a.png") == "![A HOUSE][A house]\n\n[a house]: a.png"


def test_a_grid_table_is_drawn_again_around_longer_text():
    source = "> +-----+--:+\n> | Big | 1 |\n> +-----+---+\n"
    output = translated(source, lambda _: "Grosse 大", "markdown").text
    assert output == "> +-----------+--:+\n> | Grosse 大 | 1 |\n> +-----------+---+\n"


def test_text_between_two_rules_is_no_front_matter():
    assert shouted("---\nThe house is small.\n\n---\n") == "---\nTHE HOUSE IS SMALL.\n\n---\n"


@pytest.mark.parametrize(
    ("source", "line"),
    [
        ("---\ntitle: A: house\n---\n", 1),
        ("| A |\n|-|\n| B | the extra cell |", 3),
        ("Name    Size\n----    ----\nBoat    small", 1),
        ("+---+---+\n| a b c |\n+---+---+", 1),
        ("{% tab %}\n\n    The house is very small.", 3),
    ],
)
def test_words_that_cannot_be_translated_are_kept_and_flagged(source, line):
    result = translated(source, str.upper, "markdown")
    assert result.text == source
    assert [p.line for p in result.flagged if "untranslated" in p.warnings] == [line]


@pytest.mark.parametrize("marker", ["- ", "> "])
def test_nesting_is_translated_to_a_stated_depth(marker):
    assert shouted(f"{marker * 50}a house\n\nthe end") == f"{marker * 50}A HOUSE\n\nTHE END"
    with pytest.raises(specdec.SpecDecError, match="more than 50 deep"):
        parse(f"{marker * 51}a house", "markdown")


@pytest.mark.parametrize(
    "damaged",
    [
        '\\=== "A"\n    B [c](d) {{ e }}',
        '=== "A"\nB [c](d) {{ e }}',
        '=== "A"\n    B [c](x) {{ e }}',
        '=== "A"\n    B [c](d) {{ x }}',
        '=== "A"\n    *B* [c](d) {{ e }}',
    ],
)
def test_the_structure_is_all_but_the_words(damaged):
    structure = format_named("markdown").structure
    wanted = structure('=== "A"\n    B [c](d) {{ e }}')
    assert structure('=== "A"\n    {{ e }} [y z](d) X') == wanted != structure(damaged)


def test_a_summary_gets_only_the_running_text():
    source = '---\ntitle: A\n---\n!!! note "B"\n    See ![c](d) [this](e "f").'
    pieces = parse(source, "markdown", Context(summarizes=True)).pieces
    assert [plain_text(each.parts).split() for each in segments_of(pieces)] == [["See", "this."]]


def test_t5_translates_a_page_that_mkdocs_still_reads():
    source = (
        '[Common problems](#common-problems){ .md-button }\n\n=== "Linux"\n    The house is small.'
        "\n\n## Common problems\n\n![A small house](a.png)\n"
    )
    output = specdec.load(T5).translate(source, format="markdown", target_lang="de").text
    assert outline(mkdocs(output)) == outline(mkdocs(source))
    assert '=== "Linux"\n    Das Haus ist klein.' in output
    assert "![Ein kleines Haus](a.png)" in output
    assert 'Probleme<span id="common-problems"></span>' in output
