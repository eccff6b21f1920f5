"""Updates of the formats that are more than running text: plurals, and Word files."""

import json

from office_tools import link, paragraph, read_word, run, unzipped, word, zipped
from project_tools import Model, edit


def test_each_plural_form_keeps_its_own_translation_and_its_correction(tmp_path):
    source, output = tmp_path / "en.json", tmp_path / "ro.json"
    catalog = {"n_one": "{{count}} book", "n_other": "{{count}} books", "a": "The door"}
    source.write_text(json.dumps(catalog))
    model = Model(lambda text: text.replace("20 ", "20 de ").replace("book", "vol").upper())
    model.run(source, output, "ro")
    edit(output, '"{{count}} VOLS"', '"{{count}} volume"')
    edit(source, "The door", "The gate")
    model.run(source, output, "ro")
    forms = ["{{count}} VOL", "{{count}} volume", "{{count}} DE VOLS"]
    assert list(json.loads(output.read_text()).values()) == [*forms, "THE GATE"]


def test_a_correction_in_word_stays_when_the_links_are_numbered_anew(tmp_path):
    source, output = tmp_path / "en.docx", tmp_path / "de.docx"
    source.write_bytes(word(paragraph(run("Read "), link(run("the manual")), run(" now."))))
    model = Model(str.upper)
    model.run(source, output)
    parts = unzipped(output.read_bytes())
    correction = b"NOW</w:t><w:br/><w:t>PLEASE"
    parts["word/document.xml"] = parts["word/document.xml"].replace(b"NOW", correction)
    output.write_bytes(zipped(parts))
    added = paragraph(link(run("The map")))
    moved = paragraph(run("Read "), link(run("the manual"), "r2"), run(" now."))
    source.write_bytes(word(added, moved, links=("https://a.example/2", "https://a.example/1")))
    model.run(source, output)
    expected = ["⟦2⟧THE MAP⟦/⟧", "READ ⟦1⟧THE MANUAL⟦/⟧ NOW⟦br⟧PLEASE."]
    assert list(read_word(output.read_bytes()).values()) == expected
