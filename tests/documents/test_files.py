"""A document as a file: the format that its name gives, and the encodings that it is in."""

import codecs
import csv
import gzip
import io
import re

import pytest
from document_tools import T5

from specdec import SpecDecError
from specdec.documents.formats import format_named
from specdec.documents.formats.names import format_of
from specdec.documents.glossary import Glossary
from specdec.io.reading import LineReader, decoded

NAMES = {
    "text": [
        *["-", "/dev/fd/63", "README", "v1.0/NOTES", "a.TXT", "notes.text", "a.json.txt"],
        *["train.en", "train.en-de.en", "train.tok.de.gz", "a.pt-BR", "a.zh_Hans", "a.es-419"],
        *["test.eng", "dev.eng_Latn", "dev.ceb_Latn", "a.no", "a.tl", "a.cs-CZ"],
        *["europarl-v7.cs-en.cs", "news-commentary-en-pl.pl"],
        *["report v1.2", "minutes 2024.01.05", "notes-1.2b", "Letter to Mr. Smith", "The end."],
    ],
    "markdown": ["A.MD", "README.md.en", "README.pl.md"],
    "html": ["index.html.de"],
    "srt": ["film.2019.en.srt"],
    "csv": ["a.tsv.gz"],
    "docx": ["Report.DOCX", "form.docm"],
    "json": ["en.json", "menu.json.en"],
}


@pytest.mark.parametrize(("format", "name"), [(f, name) for f in NAMES for name in NAMES[f]])
def test_the_name_gives_the_format(format, name):
    assert format_of(name) == format


@pytest.mark.parametrize(
    "extension",
    [
        *[".yaml", ".strings", ".ini", ".ssa", ".adoc", ".eml", ".pdf", ".epub", ".py"],
        *[".js", ".rs", ".lua", ".asm", ".css", ".log", ".1", ".c++", ".unheard-of"],
    ],
)
def test_another_format_is_refused_by_name_with_no_way_to_damage_it(extension):
    with pytest.raises(SpecDecError, match=f"no format for {re.escape(extension)} files") as error:
        format_of(f"app_en{extension}")
    assert "--" not in str(error.value)


@pytest.mark.parametrize(
    ("name", "extension"),
    [("menu.yaml.en", ".yaml"), (".env", ".env")],
)
def test_an_extension_is_found_where_it_hides(name, extension):
    with pytest.raises(SpecDecError, match=f"no format for {extension} files"):
        format_of(name)


@pytest.mark.parametrize("name", ["train.sh", "app.ts", "Program.cs", "make-pl.pl"])
def test_a_language_that_is_also_source_code_must_be_named(name):
    with pytest.raises(SpecDecError, match="source code"):
        format_of(name, "en")
    assert format_of(name, source_lang=name[-2:]) == "text"


PDF = b"%PDF-1.4\n%\xe2\xe3\xcf\xd3\n1 0 obj\n<< /Type /Catalog >>\nendobj\n"


@pytest.mark.parametrize("flags", [[], ["--encoding", "latin-1"]])
@pytest.mark.parametrize("name", ["a.pdf", "scan"])
@pytest.mark.parametrize("task", ["translate", "summarize"])
def test_a_pdf_is_refused_before_it_is_decoded(command, tmp_path, task, name, flags):
    (path := tmp_path / name).write_bytes(PDF)
    code, out, err = command(task, T5, path, *flags)
    assert (code, out) == (2, "")
    assert re.search(r"no format for \.pdf|is a PDF file", err)
    assert "--" not in err
    assert "`pdftotext FILE.pdf`" in err


@pytest.mark.parametrize(
    ("data", "given", "expected"),
    [
        (b"caf\xe9", None, ("café", "cp1252")),
        (gzip.compress(b"caf\xe9", mtime=0), None, ("café", "cp1252")),
        (b"caf\x8e", "mac-roman", ("café", "mac-roman")),
        ("café".encode("utf-8-sig"), None, ("\ufeffcafé", "utf-8")),
        ("café".encode(), "UTF-8-sig", ("café", "utf-8")),
    ],
)
def test_a_bom_outranks_the_user_who_outranks_a_declaration(tmp_path, data, given, expected):
    (path := tmp_path / "a").write_bytes(data)
    with LineReader(str(path), given) as reader:
        assert decoded("a", reader.whole(), given, lambda _: "windows-1252") == expected


@pytest.mark.parametrize(
    ("format", "source", "output", "encoding", "expected"),
    [
        ("csv", "door", "Tor", "utf-8", b"Tor"),
        ("csv", "door", "Tür", "utf-8", "Tür".encode("utf-8-sig")),
        ("csv", "café", "Tür", "utf-8", "Tür".encode()),
        ("csv", "\ufeffdoor", "\ufeffTür", "utf-8", "Tür".encode("utf-8-sig")),
        ("csv", "café", "Tür", "cp1252", b"T\xfcr"),
        ("csv", "café", "ușă", "cp1252", "ușă".encode("utf-8-sig")),
        ("csv", "sep=;", "sep=;ü", "utf-8", codecs.BOM_UTF16_LE + "sep=;ü".encode("utf-16-le")),
        ("srt", "door", "Tür", "utf-8", "Tür".encode("utf-8-sig")),
        ("srt", "café", "ușă", "cp1252", "ușă".encode("utf-8-sig")),
        ("vtt", "door", "Tür", "utf-8", "Tür".encode()),
        ("vtt", "café", "Tür", "cp1252", "Tür".encode()),
        ("text", "door", "Tür", "utf-8", "Tür".encode()),
    ],
)
def test_the_output_is_encoded_for_the_files_readers(format, source, output, encoding, expected):
    assert format_named(format).encode(source, output, encoding) == expected


def test_two_columns_of_an_ascii_table_open_in_a_spreadsheet(command, tmp_path):
    table = b"a,id,b\r\nThe door is green.,The door,- The house is old.\r\n"
    (source := tmp_path / "in.csv").write_bytes(table)
    flags = ["--target-lang", "de", "--column", "b", "--column", "a", "-o", tmp_path / "out.csv"]
    assert command("translate", T5, source, *flags)[0] == 0
    data = (tmp_path / "out.csv").read_bytes()
    # This is how Excel chooses.
    text = data.decode("utf-8-sig" if data.startswith(codecs.BOM_UTF8) else "cp1252")
    row = ["Die Tür ist grün.", "The door", "- Das Haus ist alt."]
    assert list(csv.reader(io.StringIO(text))) == [["a", "id", "b"], row]


def test_a_glossary_in_a_code_page_gets_advice_that_works(command, tmp_path):
    (source := tmp_path / "a.txt").write_text("The door.")
    (glossary := tmp_path / "terms.tsv").write_bytes("door\tTür\n".encode("cp1252"))
    code, out, err = command("translate", T5, source, "--glossary", glossary)
    assert (code, out) == (2, "")
    assert f"line 1 of {glossary} is not valid utf-8: save the file as UTF-8" in err
    glossary.write_bytes("door\tHaustürchen\n".encode("cp1252"))
    flags = ["--glossary", glossary, "--encoding", "cp1252", "-o", tmp_path / "out.txt"]
    assert command("translate", T5, source, "--target-lang", "de", *flags)[0] == 0
    assert "Haustürchen" in (tmp_path / "out.txt").read_text("cp1252")


@pytest.mark.parametrize(
    ("translation", "saved_as", "given"),
    [
        *[("Tür", saved_as, "cp1252") for saved_as in ("cp1252", "utf-8", "utf-8-sig", "utf-16")],
        *[("Tor", saved_as, "utf-16-le") for saved_as in ("utf-16-le", "ascii")],
        *[("扉", encoding, encoding) for encoding in ("shift_jis", "iso2022_jp")],
    ],
)
def test_the_encoding_applies_to_a_glossary_unless_it_is_unicode(
    translation, saved_as, given, tmp_path
):
    # The only letter outside ASCII comes after the first megabyte.
    rows = f"gate\tTor\t{'remark ' * 10_000}\n" * 16 + f"door\t{translation}\n"
    (path := tmp_path / "terms.tsv").write_bytes(rows.encode(saved_as))
    assert list(Glossary.of(path, given).find("a door")) == [((2, 6), translation)]
