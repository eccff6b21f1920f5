"""Random documents in each format, what other parsers read in them, and stand-in models."""

import csv
import io
import re
import textwrap
from collections import Counter
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import lxml.html
import polib
import pysubs2
from markdown_it import MarkdownIt
from mdit_py_plugins.front_matter import front_matter_plugin

from specdec.checks import text_warnings
from specdec.documents.formats.files import DocumentFile
from specdec.documents.glossary import Glossary
from specdec.documents.translation import Translator
from specdec.loaders.opening import open_verifier
from specdec.options import Options, TextFiles

T5 = "google-t5/t5-small"
WORDS = re.findall(r"\w+", "the a house is small and we walk to green river with seven old boats")
PROTECTED = ["{name}", "%(n)d", "%s", "https://a.example/b?c=1", "me@a.example", "Łódź", "👍"]
HOSTILE = [
    *["<script>", "</p>", "<b>", "<!--", "&amp;", "&", "<", ">", '"', "'", "\\", "\\N", "{\\an1}"],
    *["*", "**", "_", "`", "```", "#", "-", "1.", "|", "[a](b)", "![", "]", "~~", "===", "!", "$"],
    *[
        "\n",
        "\n\n",
        "\r",
        "\t",
        "\0",
        ",",
        ";",
        "=1+1",
        "@",
        "%",
        "{",
        "}",
        "-->",
        "msgid",
        "\ufffc",
    ],
]


@cache
def stand_in_checkpoint():
    """T5's vocabulary decides what can be read. Outputs are code points, so any text will do."""
    checkpoint = open_verifier(T5, TextFiles())
    checkpoint.tokenizer.decode_faithfully = lambda tokens: "".join(map(chr, tokens))
    return checkpoint


def translated(
    text, model, format="text", column=None, glossary=None, target_lang="de", encoding=None
):
    """`model` is a function from text to text."""

    def decode(_, inputs):
        for given in inputs:
            output = model(given.text)
            warnings = text_warnings(given.text, output, is_translation=True)
            yield SimpleNamespace(token_ids=[*map(ord, output)], warnings=warnings)

    translator = Translator(
        stand_in_checkpoint(), Options(target_lang=target_lang), Glossary.of(glossary)
    )
    return translator.translate(
        translator.parse(text, format, [column] if column else [], encoding), decode
    )


def translated_file(data, model, format, **options):
    """The result has the translated file as its `data`."""
    file = DocumentFile.of("the file", data, format)
    result = translated(file.text, model, format, encoding=file.encoding, **options)
    return replace(result, data=file.encoded(result.text))


def hostile(rng):
    """A model that drops, repeats and moves words, and writes markup among them."""

    def model(text):
        words = [word for word in text.split() for _ in range(rng.choice([0, 1, 1, 1, 1, 1, 1, 2]))]
        if rng.random() < 0.3:
            rng.shuffle(words)
        for _ in range(rng.randrange(4)):
            words.insert(rng.randint(0, len(words)), rng.choice(HOSTILE))
        return "".join(word + rng.choice("    \b") for word in words).replace("\b", "")

    return model


def sentences(rng, pairs=(), words=(), gaps=()):
    def phrase(pairs):
        out = [rng.choice(WORDS)]
        for _ in range(rng.randint(1, 6)):
            if pairs and rng.random() < 0.15:
                opening, closing = pair = rng.choice(pairs)
                others = [other for other in pairs if other[0][:2] != pair[0][:2]]
                out += [opening + phrase(others) + closing, rng.choice(WORDS)]
            elif rng.random() < 0.15:
                out += [rng.choice([*PROTECTED, *words]), rng.choice(WORDS)]
            else:
                out[-1] += rng.choice([" ", " ", " ", ", ", *gaps]) + rng.choice(WORDS)
        return " ".join(out)

    return " ".join(f"The {phrase(pairs)}{rng.choice('.?!')}" for _ in range(rng.randint(1, 3)))


def some(rng, *makers):
    return [rng.choice(makers)() for _ in range(rng.randint(1, 5))]


def text(rng):
    line = lambda: sentences(rng, [("<b>", "</b>")])  # noqa: E731
    blocks = some(
        rng,
        line,
        lambda: textwrap.fill(f"{line()} {line()}", rng.randint(40, 80)),
        lambda: f"  - {line()}\n  - {line()}\t{line()}  ",
        lambda: "=====",
    )
    return "\n\n".join(blocks) + rng.choice(["", "\n"])


def markdown(rng):
    pairs = [("**", "**"), ("_", "_"), ("[", '](u "t")'), ("<u>", "</u>"), ("~~", "~~")]
    words = ["`a*b`", "![alt](i.png)", "<http://b.example>", "[the ref]", "\\*", "&lt;", "<br>"]
    line = lambda *gaps: sentences(rng, pairs, words, gaps)  # noqa: E731
    blocks = some(
        rng,
        lambda: line("\n", "  \n"),
        lambda: f"## {line()} ##",
        lambda: f"{line()}\n---",
        lambda: "> 1. " + line("\n>    ", "\n") + f"\n> 2. [x] {line()}",
        lambda: f"| {line()} | `a\\|b` |\n|---|--:|\n| 49.50 | {line()} |",
        lambda: "```sh\nthe small house\n```",
        lambda: f"<div>\n{sentences(rng)}\n</div>",
    )
    return "\n\n".join(["---\nslug: the house\n---", *blocks, "[the ref]: /ref\n"])


def html(rng):
    pairs = [("<b>", "</B>"), ("<a href='u?a=1&amp;b' title=\"the > house\">", "</a>")]
    words = [
        "<code>a <i>b</i></code>",
        "<img src=i>",
        "<br>",
        "<!-- the house -->",
        "&lt;",
        "&nbsp;",
    ]
    line = lambda: sentences(rng, pairs, [*words, '<q translate="no">old boats</q>'], ["\n  "])  # noqa: E731
    blocks = some(
        rng,
        lambda: f"<p>{line()}</p>",
        lambda: f"<ul><li>{line()}<li translate=no>the house<li>{line()}</ul>",
        lambda: f"<table><tr><td>{line()}<td>49.50</table>",
        lambda: "<script>if (a < b) the('house')</script><pre>the house</pre>",
    )
    return "<!DOCTYPE html>\n<body>\n" + "\n".join(blocks) + "\n</body>"


def _cues(rng, point):
    said = " ".join(sentences(rng, words=["<b>old boats</b>"], gaps=["\n", "\f"]) for _ in "ab")
    for number, cue in enumerate(said.split("\f"), start=1):
        timing = f"00:00:{2 * number:02}{point}000 --> 00:00:{2 * number + 1:02}{point}900"
        yield f"{number}\n{timing}\n" + rng.choice(["{}", "{}", "<i>{}</i>", "- {}"]).format(cue)


def srt(rng):
    return "\n\n".join(_cues(rng, ",")) + "\n"


def vtt(rng):
    return "\n\n".join(["WEBVTT", "NOTE the house", *_cues(rng, ".")]) + "\n"


def po(rng, msgstr=""):
    entries = some(
        rng,
        lambda: f'#: a.c:1\nmsgid "{sentences(rng)}\\n"\nmsgstr "{msgstr}"',
        lambda: (
            f'#, python-format\nmsgctxt "a"\nmsgid ""\n"\\"{sentences(rng)}\\""\nmsgstr "{msgstr}"'
        ),
        lambda: (
            f'msgid "{sentences(rng)}"\nmsgid_plural "a boat"\nmsgstr[0] "{msgstr}"\nmsgstr[1] ""'
        ),
        lambda: f'# the house\nmsgid "{sentences(rng)}"\nmsgstr "Fertig"',
    )
    return "\n\n".join(['msgid ""\nmsgstr "Language: de\\n"', *entries]) + "\n"


def table(rng):
    file = io.StringIO()
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    writer = csv.writer(file, delimiter=rng.choice(",;\t"), quoting=quoting, lineterminator="\n")
    cells = some(rng, lambda: sentences(rng, words=['"old"'], gaps=["\n"]), lambda: "")
    writer.writerows([["id", "text", "note"], *(["49.50", cell, "the, house"] for cell in cells)])
    return file.getvalue()


def _page_structure(page):
    """The blocks in order, each with its inline elements in any order, and all that is no prose."""
    inline = {"a", "b", "br", "code", "em", "i", "img", "q", "s", "strong", "u"}
    blocks = []
    for element in lxml.html.document_fromstring(page).iter():
        is_kept = element.tag in ("code", "script", "pre") or element.get("translate")
        is_comment = not isinstance(element.tag, str)
        kept = element.text if is_comment else is_kept and element.text_content()
        attributes = {k: k in ("alt", "title") or v for k, v in element.items()}
        described = str((element.tag, attributes, kept))
        if element.tag in inline or is_comment:
            blocks[-1][described] += 1
        else:
            blocks.append(Counter([described]))
    return blocks


def _subtitle_structure(document, format):
    cues = pysubs2.SSAFile.from_string(document, format, keep_html_tags=True)
    markup = r"<[^<>]*>" + r"|\{\\[^}]*\}" * (format == "srt")
    tags = Counter(tag for cue in cues for tag in re.findall(markup, cue.text))
    return [(cue.start, cue.end, bool(cue.text.strip())) for cue in cues], tags


def _table_structure(document):
    delimiter = re.search("[,;\t]", document)[0]
    rows = list(csv.reader(io.StringIO(document, newline=""), delimiter=delimiter))
    return [(a, cell.strip().startswith(tuple("=+-@")), b) for a, cell, b in rows]


def structure(document, format):
    """As a parser that is not ours reads it."""
    if format == "markdown":
        parser = MarkdownIt("gfm-like", {"linkify": False}).use(front_matter_plugin)
        page = re.sub(r'<span id="[^"]*"></span>', "", parser.render(document))
        return parser.parse(document)[0].content, _page_structure(page)
    if format == "html":
        return _page_structure(document)
    if format in ("srt", "vtt"):
        return _subtitle_structure(document, format)
    if format == "po":
        catalog = polib.pofile(document.replace("\r\n", "\n"))
        return [(e.msgctxt, e.msgid, e.msgid_plural, e.tcomment, e.occurrences) for e in catalog]
    if format == "csv":
        return _table_structure(document)
    return len(re.findall(r"(?:\r?\n){2}", document)), document.count("\t")


MAKERS = {"text": text, "markdown": markdown, "html": html, "srt": srt, "vtt": vtt, "po": po}
MAKERS["csv"] = table
