"""Updates of the formats whose files other programs rewrite: catalogs, and Office files."""

import io
import json

import docx
import openpyxl
import pptx
import pytest
from catalog_tools import xliff
from lxml import etree
from office_tools import converted, link, paragraph, run, word
from project_tools import Files, Model, rot13

ONE, TWO, THREE = "The house is small.", "We walk to the river.", "The boats are old."


@pytest.mark.parametrize(
    "style",
    [{"indent": 2}, {"indent": 4, "sort_keys": True}, {"separators": ",:"}],
    ids=["as it was", "sorted", "minified"],
)
def test_json_keys_are_added_moved_renamed_and_removed(tmp_path, style):
    source = {"z": ONE, "menu": {"open": TWO, "gone": "It rains."}, "old": THREE, "a": "It snows."}
    files = Files(tmp_path, json.dumps(source, indent=2), "json")
    edited = json.loads(files.text) | {"z": "Mein Haus.", "old": "Meine Boote.", "a": "Schnee."}
    edited["menu"] = {"open": "Mein Fluss.", "gone": "Regen."}
    files.output.write_text(json.dumps(edited, **style))
    source = {
        "a": "It hails.",
        "new": THREE,
        "menu": {"shut": "We go home.", "open": TWO},
        "z": ONE,
    }
    files.source.write_text(json.dumps(source, indent=2))
    replaced = [each.correction for each in files.run().replaced if not each.copy]
    assert json.loads(files.text) == {
        "a": rot13("It hails."),
        "new": "Meine Boote.",
        "menu": {"shut": rot13("We go home."), "open": "Mein Fluss."},
        "z": "Mein Haus.",
    }
    assert sorted(each.strip('"') for each in replaced) == ["Regen.", "Schnee."]
    assert sorted(files.asked) == ["It hails.", "We go home."]


def test_keys_that_both_sides_added_at_the_end_of_a_json_file_stay(tmp_path):
    files = Files(tmp_path, json.dumps({"a": ONE}, indent=2), "json")
    files.output.write_text(json.dumps({"a": "Mein Haus.", "own": "Meins."}, indent=2))
    files.source.write_text(json.dumps({"a": ONE, "b": TWO}, indent=2))
    assert files.run().replaced == ()
    assert json.loads(files.text) == {"a": "Mein Haus.", "own": "Meins.", "b": rot13(TWO)}


def units(*texts):
    return xliff(*(f"><source>{text}</source>" for text in texts))


def targets(path):
    return [(each.text, each.get("state")) for each in etree.parse(path).iter("{*}target")]


@pytest.mark.parametrize("is_indented", [False, True])
def test_a_reviewed_xliff_target_stays_until_its_source_changes(tmp_path, is_indented):
    files = Files(tmp_path, units(ONE, TWO), "xlf")
    tree = etree.parse(files.output)
    [(_, unreviewed), _] = targets(files.output)
    for target, text in zip(tree.iter("{*}target"), ["Mein Haus.", "Mein Fluss."], strict=True):
        target.text, target.attrib["state"] = text, "final"
    if is_indented:
        etree.indent(tree)
    tree.write(files.output)
    files.source.write_text(units(ONE, "We run away.", THREE))
    assert any("Mein Fluss." in each.correction for each in files.run().replaced)
    new = [(rot13(text), unreviewed) for text in ("We run away.", THREE)]
    assert targets(files.output) == [("Mein Haus.", "final"), *new]
    sources = [each.text for each in etree.parse(files.output).iter("{*}source")]
    assert sources == [ONE, "We run away.", THREE]


def test_xliff_is_filled_in_place(tmp_path):
    done = f'><source>{ONE}</source><target state="final">Mein Haus.</target>'
    (path := tmp_path / "de.xlf").write_text(xliff(done, f"><source>{TWO}</source>"))
    assert [Model().run(path, path)[0].status for _ in "ab"] == ["updated", "unchanged"]
    assert [text for text, _ in targets(path)] == ["Mein Haus.", rot13(TWO)]


def test_a_word_file_that_libreoffice_saved_keeps_its_corrections_and_links(tmp_path):
    linked = paragraph(run("We walk to "), link(run("the river"), "r2"), run(" today."))
    bold = paragraph(run("The "), run("boats", "<w:b/>"), run(" are old."))
    files = Files(
        tmp_path, word(paragraph(run(ONE)), linked, bold, paragraph(run("It rains."))), "docx"
    )
    document = docx.Document(files.output)
    document.paragraphs[0].runs[0].text = "Mein Haus."
    document.paragraphs[1].runs[0].text = "Wir gehen an "
    document.paragraphs[3].runs[0].text = "Regen."
    document.add_paragraph("Eine Anmerkung.")
    document.save(files.output)
    files.output.write_bytes(saved := converted(files.output, "docx").read_bytes())
    assert (files.run().status, files.output.read_bytes()) == ("unchanged", saved)

    first, last = paragraph(run("The garden is quiet.")), paragraph(run("It snows."))
    files.source.write_bytes(word(first, paragraph(run(ONE)), linked, bold, last))
    *replaced, whole = files.run().replaced
    assert sorted(files.asked) == ["It snows.", "The garden is quiet."]
    assert [each.correction for each in replaced] == ["Regen.", "Eine Anmerkung."]
    assert (tmp_path / whole.copy).read_bytes() == saved
    paragraphs = docx.Document(files.output).paragraphs
    assert [each.text for each in paragraphs] == [
        rot13("The garden is quiet."),
        "Mein Haus.",
        f"Wir gehen an {rot13('the river today.')}",
        rot13(THREE),
        rot13("It snows."),
    ]
    assert [each.url for each in paragraphs[2].hyperlinks] == ["https://a.example/2"]
    assert [each.text for each in paragraphs[3].runs if each.bold] == [rot13("boats")]

    # Nobody has touched the file since, so it needs no copy.
    files.source.write_bytes(word(paragraph(run(ONE)), linked))
    assert files.run().replaced == ()
    assert docx.Document(files.output).paragraphs[0].text == "Mein Haus."


def test_a_word_file_that_followed_its_renamed_source_still_gets_its_copy(tmp_path):
    (source := tmp_path / "en").mkdir()
    (source / "a.docx").write_bytes(word(paragraph(run(ONE))))
    Model().run(source, output := tmp_path / "de")
    (output / "a.docx").write_bytes(own := word(paragraph(run(rot13(ONE), '<w:sz w:val="40"/>'))))
    (source / "a.docx").rename(source / "b.docx")
    Model().run(source, output)
    (source / "b.docx").write_bytes(word(paragraph(run(ONE)), paragraph(run(TWO))))
    [kept] = Model().run(source, output)[0].replaced
    assert (output / kept.copy).read_bytes() == own


def saved(document):
    document.save(data := io.BytesIO())
    return data.getvalue()


def test_a_workbook(tmp_path):
    def book(*rows):
        own = openpyxl.Workbook()
        for row in rows:
            own.active.append(row)
        return saved(own)

    files = Files(tmp_path, book([ONE, 1], [TWO, 2]), "xlsx")
    edited = openpyxl.load_workbook(files.output)
    edited.active["A2"] = "Mein Fluss."
    edited.save(files.output)
    files.source.write_bytes(book([THREE, 5], [ONE, 1], [TWO, 7]))
    assert [each for each in files.run().replaced if not each.copy] == []
    rows = list(openpyxl.load_workbook(files.output).active.values)
    assert rows == [(rot13(THREE), 5), (rot13(ONE), 1), ("Mein Fluss.", 7)]


def test_slides(tmp_path):
    def deck(*titles):
        own = pptx.Presentation()
        for title in titles:
            own.slides.add_slide(own.slide_layouts[5]).shapes.title.text = title
        return saved(own)

    files = Files(tmp_path, deck(ONE, TWO), "pptx")
    edited = pptx.Presentation(files.output)
    edited.slides[1].shapes.title.text = "Mein Fluss."
    edited.save(files.output)
    files.source.write_bytes(deck(TWO, THREE, ONE))
    assert [each for each in files.run().replaced if not each.copy] == []
    titles = [slide.shapes.title.text for slide in pptx.Presentation(files.output).slides]
    assert titles == ["Mein Fluss.", rot13(THREE), rot13(ONE)]
