"""CSV and TSV: which cells are translated, and how they are written."""

import csv
import io

import pytest
from document_tools import translated

from specdec import SpecDecError
from specdec.documents.formats import Context, parse
from specdec.documents.segments import segments_of


def rows(text):
    return list(csv.reader(io.StringIO(text)))


@pytest.mark.parametrize(
    ("cell", "output", "expected"),
    [
        ("- soft cotton", "weiche Wolle", "- weiche Wolle"),
        ("-10 degrees at night", "-10 Grad in der Nacht", "-10 Grad in der Nacht"),
        ("+ free delivery", "freie Lieferung", "+ freie Lieferung"),
        ("soft cotton", "-weiche Wolle", "'-weiche Wolle"),
        ("-10 degrees at night", "=10 Grad in der Nacht", "'=10 Grad in der Nacht"),
    ],
)
def test_only_a_formula_that_the_model_made_is_defused(cell, output, expected):
    result = translated(f"id,text\n1,{cell}\n", lambda _: output, "csv", "text")
    assert rows(result.text) == [["id", "text"], ["1", expected]]


def test_each_named_column_is_translated_once():
    document = parse("a;id;b\nyes;one;no\nmaybe\n", "csv", Context(columns=["b", "a", "B"]))
    found = [(segment.source, segment.line) for segment in segments_of(document.pieces)]
    assert found == [("yes", 2), ("no", 2), ("maybe", 3)]


def test_the_column_that_is_missing_is_named():
    with pytest.raises(SpecDecError, match="no column 'c'"):
        parse("a,b\n1,2\n", "csv", Context(columns=["a", "c"]))


def test_a_cell_that_does_not_change_keeps_its_spelling():
    table = 'id,text\n1,a 5" disk\n2, "so, so" \n'
    assert translated(table, str, "csv", "text").text == table


def test_a_translation_cannot_close_a_quotation_mark_of_another_row():
    table = 'text\tnote\nyes\t"open\nthe door\tshut\n'
    document = parse(table, "csv", Context(columns=["text"]))
    structure = document.format.structure
    assert structure(table.replace("the door", "die Tür")) == structure(table)
    assert structure(table.replace("the door", 'die Tür"')) != structure(table)
