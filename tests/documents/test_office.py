"""Word, PowerPoint and Excel files: what is translated, what stays, and what is refused."""

import io
import re
import subprocess
import zipfile
from functools import partial

import docx
import openpyxl
import pptx
import pytest
import xlsxwriter
from document_tools import T5, translated_file
from office_tools import (
    MATH,
    NOTE,
    converted,
    field,
    link,
    mark,
    paragraph,
    read_sheet,
    read_word,
    run,
    text_box,
    unzipped,
    word,
    zipped,
)
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE
from tiny import DATA

import specdec
from specdec.documents.formats import Context, NoFormat, parse
from specdec.documents.formats.files import DocumentFile
from specdec.documents.formats.office import package
from specdec.documents.segments import assemble, segments_of, written

BOLD, RAISED = "<w:b/>", '<w:vertAlign w:val="superscript"/>'
LOWERED = '<w:vertAlign w:val="subscript"/>'


def prompts(data, format="docx"):
    seen = []
    translated_file(data, lambda prompt: seen.append(prompt) or prompt.upper(), format)
    return seen


def shouted(*blocks):
    return list(read_word(translated_file(word(*blocks), str.upper, "docx").data).values())


def parsed(data, **context):
    return parse(DocumentFile.of("a.docx", data).text, "docx", Context(**context))


def pandoc(data, source, target):
    command = ["pandoc", "--from", source, "--to", target, "--wrap=none", "-o", "-"]
    return subprocess.run(command, input=data, capture_output=True, check=True).stdout


def control(properties, content):
    return f"<w:sdt><w:sdtPr>{properties}</w:sdtPr><w:sdtContent>{content}</w:sdtContent></w:sdt>"


@pytest.fixture(scope="module")
def t5():
    return specdec.load(T5)


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        (
            [run("The ho"), "<w:proofErr/>", run("use is", "<w:noProof/>"), run(" old.")],
            ["The house is old."],
        ),
        ([run("T", BOLD), run("he house is old.")], ["The house is old."]),
        ([run("On the 3"), run("rd", RAISED), run(" day.")], ["On the 3rd day."]),
        ([run("Drink H"), run("2", LOWERED), run("O daily.")], ["Drink X1 daily."]),
        ([run("It is old"), run("4", RAISED), run(" and small.")], ["It is old and small."]),
        ([run("See page "), field(" PAGEREF a ", run("12")), run(".")], ["See page 12."]),
        ([run("Let "), MATH, run(" hold.")], ["Let X1 hold."]),
        ([run("Run "), run("make all", '<w:rFonts w:ascii="Consolas"/>')], ["Run X1"]),
        ([run("The name"), "<w:r><w:tab/></w:r>", run("not given")], ["The name", "not given"]),
        ([run("The end"), field("PAGEREF a", "<w:r><w:tab/></w:r>" + run("2"))], ["The end"]),
        (
            [run("Pay"), f"<w:ins>{run(' ')}</w:ins>", run("all "), f"<w:ins>{run('42')}</w:ins>"],
            ["Pay all 42"],
        ),
        ([run("Let "), f"<w:ins>{MATH}</w:ins>", run(" hold.")], ["Let X1 hold."]),
        (['<w:pPr><w:pStyle w:val="SourceCode"/></w:pPr>', run("print the house")], []),
        ([run("As in "), field(" CITATION a ", run("the old book"))], ["As in X1"]),
        (
            [run("It is "), f"<w:del>{run('quite ', name='delText')}</w:del>", run("old.")],
            ["It is old.", "quite"],
        ),
    ],
)
def test_the_model_reads_whole_sentences(contents, expected):
    assert prompts(word(paragraph(*contents))) == expected


def test_formatting_and_links_go_around_the_translated_words():
    runs = run("The "), run("old", BOLD), run(" house has a "), link(run("garden")), run("."), NOTE
    replies = {"old": "alte", "garden": "Garten"}
    model = lambda text: replies.get(text, "Einen Garten hat das alte Haus.")  # noqa: E731
    [output] = read_word(translated_file(word(paragraph(*runs)), model, "docx").data).values()
    assert output == "Einen ⟦1⟧Garten⟦/⟧ hat das *alte* Haus.⟦footnoteReference⟧"


def test_a_table_of_contents_is_translated_and_a_bibliography_is_not():
    page = "<w:r><w:tab/></w:r>" + field("PAGEREF a", run("2"))
    blocks = [
        paragraph(field("TOC", link(run("The house") + page), end=False)),
        paragraph(run("The river"), mark("end")),
        paragraph(field("ADDIN ZOTERO_BIBL", run("The first book"), end=False)),
        paragraph(run("The second book"), mark("end"), run(" and more")),
    ]
    texts = [re.sub("⟦.*?⟧", "", each) for each in shouted(*blocks)]
    assert texts == ["THE HOUSE2", "THE RIVER", "The first book", "The second book AND MORE"]


@pytest.mark.parametrize("around", [str, link, partial(field, "SHAPE")], ids=["", "link", "field"])
def test_a_text_box_is_translated_with_its_fallback(around):
    for anchor in ([], [run("the house")]):
        assert shouted(paragraph(around(text_box("the river")), *anchor))[1:] == ["THE RIVER"] * 2


def test_what_word_would_fill_in_again_is_kept():
    bound = control('<w:dataBinding w:xpath="/a/abstract"/>', paragraph(run("the old house")))
    choice = paragraph(run("it is "), control("<w:dropDownList/>", run("very small")))
    result = translated_file(
        word(bound, choice, control("", paragraph(run("go")))), str.upper, "docx"
    )
    texts = [re.sub("⟦.*?⟧", "", each) for each in read_word(result.data).values()]
    assert texts == ["the old house", "IT IS very small", "GO"]
    assert [(p.source, p.warnings) for p in result.flagged] == [
        ("the old house", ("untranslated",))
    ]


def test_a_report_shows_no_xml():
    runs = run("The "), run("old", BOLD), run(" house is near "), link(run("the river")), run(".")
    [passage] = translated_file(word(paragraph(), paragraph(*runs)), str, "docx").flagged
    assert (passage.line, passage.source) == (2, "The <b>old</b> house is near <a>the river</a>.")


def test_every_part_with_text_is_translated_and_the_rest_keeps_its_bytes():
    document = docx.Document()
    document.core_properties.title = "the title"
    document.sections[0].header.paragraphs[0].text = "the header"
    document.add_comment(document.add_paragraph("the body").runs, "the comment")
    pixel = b"GIF89a\1\0\1\0\0\0\0,\0\0\0\0\1\0\1\0\0\2\2D\1\0;"
    document.add_picture(io.BytesIO(pixel))._inline.docPr.set("descr", 'the "picture"')
    document.save(source := io.BytesIO())
    data = translated_file(source.getvalue(), str.upper, "docx").data
    output = docx.Document(io.BytesIO(data))
    texts = [output.core_properties.title, output.sections[0].header.paragraphs[0].text]
    texts += [output.paragraphs[0].text, next(iter(output.comments)).text]
    assert texts == ["THE TITLE", "THE HEADER", "THE BODY", "THE COMMENT"]
    assert output.inline_shapes[0]._inline.docPr.get("descr") == 'THE "PICTURE"'
    before, after = unzipped(source.getvalue()), unzipped(data)
    assert list(before) == list(after)
    changed = {
        re.search(r"([a-z]+)\d?\.xml", name)[1] for name in before if before[name] != after[name]
    }
    assert changed == {"core", "document", "header", "comments", "styles"}
    assert b'<w:lang w:val="de-DE"' in after["word/styles.xml"]


def test_a_right_to_left_translation_turns_its_paragraphs_runs_and_tables():
    own = paragraph('<w:pPr><w:keepNext/><w:jc w:val="left"/></w:pPr>', run("the house", BOLD))
    source = word(
        f"<w:tbl><w:tblPr/><w:tblGrid/><w:tr><w:tc>{own}</w:tc></w:tr></w:tbl>", paragraph(run("1"))
    )
    document = parsed(source, target_lang="he")
    first, _ = segments_of(document.pieces)
    text = assemble(document.pieces, {first: first.write(["בית New York גדול"])})
    finished = document.format.finish(document.text, text)
    assert document.format.finish(document.text, finished) == finished
    assert "<w:keepNext/><w:bidi/><w:jc" in finished
    assert finished.count("<w:bidi/>") == finished.count("<w:bidiVisual/>") == 1
    [table] = docx.Document(io.BytesIO(package.pack(source, finished))).tables
    runs = [(r.text, r.font.rtl, r.font.cs_bold) for r in table.cell(0, 0).paragraphs[0].runs]
    assert runs == [("בית ", True, True), ("New York", None, True), (" גדול", True, True)]
    # And back again.
    english = re.sub("[א-ת]", "a", finished)
    back = parsed(source, target_lang="en").format.finish(finished.replace("New York", ""), english)
    assert not re.search("<w:(bidi|rtl|bidiVisual)/>", back)


def test_a_correction_is_carried_over_with_the_new_files_links():
    new = parsed(word(paragraph(link(run("eins")), run(" und "), link(run("zwei"), "r2"), NOTE)))
    # The corrector swapped the links with tracking on, and Word numbered them anew.
    runs = [link(run("Zwei")), f"<w:ins>{run(' oder ')}</w:ins>", link(run("eins", BOLD), "r2")]
    runs += [f"<w:del>{run(' und ', name='delText')}</w:del>", NOTE]
    links = "https://a.example/2", "https://a.example/1"
    [segment] = segments_of(new.pieces)
    [earlier], [lacking] = (
        segments_of(parsed(word(paragraph(*own), links=links)).pieces) for own in (runs, runs[:-1])
    )
    text = assemble(new.pieces, {segment: new.format.carried(segment, earlier)})
    [output] = read_word(package.pack(word(), text)).values()
    assert output == "⟦2⟧Zwei⟦/⟧ oder ⟦1⟧*eins*⟦/⟧⟦footnoteReference⟧"
    assert new.format.carried(segment, lacking) is None


def test_slides_have_their_notes_and_charts_translated():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text, slide.notes_slide.notes_text_frame.text = "the title", "the note"
    (table := CategoryChartData()).categories = ["the north"]
    table.add_series("the sales", [1])
    slide.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 0, 99, 99, table)
    deck.save(source := io.BytesIO())
    seen = ["the north", "the note", "the sales", "the title"]
    assert sorted(prompts(source.getvalue(), "pptx")) == ["generated using python-pptx", *seen]
    data = translated_file(source.getvalue(), str.upper, "pptx").data
    [output] = pptx.Presentation(io.BytesIO(data)).slides
    assert output.notes_slide.notes_text_frame.text == "THE NOTE"
    assert list(output.shapes[1].chart.plots[0].categories) == ["THE NORTH"]


def test_a_workbook_computes_as_before():
    with xlsxwriter.Workbook(source := io.BytesIO()) as book:
        sheet = book.add_worksheet("the sheet")
        sheet.add_table("A1:A2", {"columns": [{"header": "The price"}]})
        sheet.write_column("B1", ["paid", "late", "the house", '=IF(B1="Paid",1,0)'])
        sheet.write_string("B5", "=no formula")
        sheet.data_validation("B2", {"validate": "list", "source": ["late", "early"]})
    result = translated_file(source.getvalue(), str.upper, "xlsx")
    assert read_sheet(result.data) == read_sheet(source.getvalue()) | {"B3": "THE HOUSE"}
    assert sorted(passage.source for passage in result.flagged) == ["The price", "late", "paid"]
    assert openpyxl.load_workbook(io.BytesIO(result.data)).sheetnames == ["the sheet"]
    output = translated_file(source.getvalue(), lambda _: "=Haus", "xlsx").data
    assert read_sheet(output)["B3"] == "Haus"


def with_stated_size(size, name):
    """The size that the archive's directory states is the most that is ever unpacked."""
    with zipfile.ZipFile(data := io.BytesIO(word()), "a") as archive:
        archive.writestr("word/media/film.bin", b"")
        archive.getinfo(name).file_size = size
    return data.getvalue()


BAD_FILES = {
    "has a password": b"\xd0\xcf\x11\xe0" + bytes(600),
    "not an Office file": b"The house.",
    "is damaged": word(paragraph())[:-30],
    "no .Content_Types..xml": zipped({"mimetype": "application/epub+zip"}),
    "it unpacks to over 500 MB": with_stated_size(500_000_001, "word/media/film.bin"),
    "markup unpacks to over 50 MB": with_stated_size(50_000_001, "word/document.xml"),
    "word/document.xml: line 1 is not valid XML": word("<w:p>"),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_refused_by_its_cause(message):
    with pytest.raises(specdec.SpecDecError, match=message) as error:
        parsed(BAD_FILES[message])
    assert not isinstance(error.value, NoFormat)


@pytest.mark.parametrize(
    ("name", "message"),
    [("a.doc", "--convert-to docx"), ("a.ods", "--convert-to xlsx"), ("~$a.docx", "the lock")],
)
def test_other_office_files_have_no_format(name, message):
    with pytest.raises(NoFormat, match=message):
        DocumentFile.of(name, b"")


def test_a_summary_reads_the_body_as_it_stands():
    blocks = [
        paragraph('<w:pPr><w:pStyle w:val="TOC1"/></w:pPr>', run("The contents")),
        paragraph(run("See page "), field("PAGE", run("3")), text_box("The box")),
        paragraph(f"<w:del>{run('Gone', name='delText')}</w:del>"),
    ]
    first, box = segments_of(parsed(word(*blocks), summarizes=True).pieces)
    assert written(first.parts).startswith("See page 3")
    assert box.parts == ["The box"]


def test_the_api_summarizes_a_word_file_as_its_text(t5):
    article = (DATA / "article.txt").read_text("utf-8")
    data = word(*(paragraph(run(" ".join(own.split()))) for own in article.split("\n\n")))
    assert t5.summarize(data, format="docx").text == t5.summarize(article).text
    with pytest.raises(specdec.SpecDecError, match="given as its file's bytes"):
        t5.translate("report.docx", format="docx", target_lang="de")


MANUAL = b"""# The house

The house is **old**.[^1] Read the [manual](https://a.example/) and run `make all`.

  Name
  ----------
  The door

[^1]: The garden is small.
"""


def test_the_command_writes_a_word_file_that_pandoc_reads(command, tmp_path):
    (source := tmp_path / "a.docx").write_bytes(pandoc(MANUAL, "markdown", "docx"))
    assert (
        command("translate", T5, source, "--target-lang", "de", "-o", tmp_path / "b.docx")[0] == 0
    )
    output = pandoc((tmp_path / "b.docx").read_bytes(), "docx", "markdown").decode()
    expected = ["# Das Haus", "ist **alt**.[^1]", "[Handbuch](https://a.example/)", "`make all`"]
    assert all(each in output for each in [*expected, "Die Tür", "[^1]: Der Garten"]), output


def test_libreoffice_opens_the_translation_of_a_file_that_it_wrote(t5, tmp_path):
    (source := tmp_path / "a.odt").write_bytes(pandoc(MANUAL, "markdown", "odt"))
    data = converted(source, "docx").read_bytes()
    (output := tmp_path / "b.docx").write_bytes(
        t5.translate(data, format="docx", target_lang="de").data
    )
    text = converted(output, "txt").read_text("utf-8-sig")
    assert all(each in text for each in ("Das Haus ist alt.", "make all", "Die Tür")), text
