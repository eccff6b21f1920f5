"""Running it again: what a person did to a translation, and what happened to its source."""

import gzip
import json
import shutil
import subprocess

import polib
import pytest
from project_tools import Files, Killed, Model, edit, files_under, rot13

from specdec import Correction, SpecDecError

ONE, TWO, THREE = "The house is small.", "We walk to the river.", "The boats are old."
PAGE = f"# The town\n\n{ONE} {TWO}\n\n{THREE}\n\n```sh\nmake town\n```\n"


@pytest.fixture
def page(tmp_path):
    return Files(tmp_path, PAGE)


def test_a_run_with_nothing_new_touches_nothing(page, tmp_path):
    edit(page.output, rot13(ONE), "Mein Satz.")
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    assert (page.first.status, page.run().status, page.asked) == ("created", "unchanged", [])
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_only_new_sentences_are_decoded_and_a_changed_one_gets_its_hint(page):
    edit(page.source, TWO, "We walk to the old river.", THREE, f"{THREE}\n\nNothing is like it.")
    assert page.run().status == "updated"
    hints = {given.text: given.hint for given in page.model.asked}
    assert hints == {"We walk to the old river.": rot13(TWO), "Nothing is like it.": None}


def test_a_correction_stays_when_the_sentence_beside_it_changes(page):
    edit(page.output, rot13(ONE), "Mein Satz.", "make town", "make stadt")
    edit(page.source, TWO, "We run away.")
    result = page.run()
    assert f"Mein Satz. {rot13('We run away.')}\n" in page.text
    assert ("make stadt" in page.text, result.replaced, result.flagged) == (True, (), ())


def test_a_correction_whose_source_changed_is_reported_until_a_person_drops_it(page):
    edit(page.output, rot13(THREE), "Mein Satz.")
    edit(page.source, THREE, new := "The boats are new.")
    old = Correction(correction="Mein Satz.", before=rot13(THREE), output=rot13(new), line=5)
    assert page.run().replaced == (old,)
    assert page.text.splitlines()[4] == rot13(new)
    assert (page.run().replaced, page.run().replaced_earlier) == ((), (old,))
    page.record.with_suffix(".replaced").unlink()
    assert page.run().replaced_earlier == ()


def test_a_change_that_the_model_misses_flags_the_correction(tmp_path):
    page = Files(tmp_path, PAGE)
    page.model.translate = lambda text: rot13(text.replace(" not", ""))
    edit(page.output, rot13(THREE), "Mein Satz.")
    edit(page.source, "are old", "are not old")
    [passage] = page.run().flagged
    assert (passage.line, passage.warnings) == (5, ("source_changed",))
    assert "Mein Satz." in page.text


def test_a_flag_stays_until_its_sentence_is_corrected(tmp_path):
    french = "Nous avons changé la date de la réunion parce que la salle est fermée."
    page = Files(tmp_path, f"{ONE}\n\n{french}\n")
    assert page.run().flagged == page.first.flagged != ()
    edit(page.output, french, "Der Saal ist zu.")
    assert page.run().flagged == ()


def test_a_paragraph_that_was_translated_by_hand_is_not_doubled(page):
    edit(page.source, THREE, f"{THREE}\n\nThe garden is very quiet.")
    edit(page.output, rot13(THREE), f"{rot13(THREE)}\n\n{rot13('The garden is very')} still.")
    expected = page.text
    assert [passage.warnings for passage in page.run().flagged] == [("source_changed",)]
    assert page.text == expected


def test_a_note_below_a_list_stays_below_the_lists_new_item(tmp_path):
    page = Files(tmp_path, f"- {ONE}\n- {TWO}\n\n{THREE}\n")
    edit(page.output, rot13(TWO), f"{rot13(TWO)}\n\nEine Anmerkung.")
    edit(page.source, TWO, f"{TWO}\n- It rains.")
    page.run()
    items = rot13(f"- {ONE}\n- {TWO}\n- It rains.")
    assert page.text == f"{items}\n\nEine Anmerkung.\n\n{rot13(THREE)}\n"


def test_a_correction_follows_a_paragraph_that_is_split(page):
    edit(page.output, rot13("river"), "Fluss")
    edit(page.source, f"{ONE} ", f"{ONE}\n\n")
    assert page.run().replaced == ()
    assert f"{rot13(ONE)}\n\n{rot13('We walk to the')} Fluss.\n" in page.text


def test_an_editors_line_ends_wrapping_and_bom_stay_and_are_no_corrections(page):
    edit(page.output, rot13("is small"), rot13("is\nsmall"), rot13("to the"), rot13("to\nthe"))
    page.output.write_bytes(page.text.replace("\n", "\r\n").encode("utf-8-sig"))
    edit(page.source, TWO, "We run away.", THREE, f"{THREE}\n\nIt rains.")
    assert page.run().replaced == ()
    body = rot13(f"The town\n\nThe house is\nsmall. We run away.\n\n{THREE}\n\nIt rains.\n\n")
    assert page.text == f"\ufeff# {body}```sh\nmake town\n```\n".replace("\n", "\r\n")


def test_a_source_that_is_wrapped_anew_or_gets_other_line_ends_needs_no_model(page):
    edit(page.output, rot13("river"), "Fluss")
    page.source.write_bytes(PAGE.replace("to the", "to\nthe").replace("\n", "\r\n").encode())
    assert (page.run().replaced, page.asked) == ((), [])
    assert ("Fluss" in page.text, "\r" in page.text) == (True, False)


def test_a_corrected_heading_keeps_one_anchor(tmp_path):
    page = Files(tmp_path, f"## The town\n\n{ONE} See [it](#the-town).\n")
    edit(page.output, rot13("The town"), "Die Stadt")
    edit(page.source, ONE, TWO)
    page.run()
    assert page.text.startswith(f'## Die Stadt<span id="the-town"></span>\n\n{rot13(TWO)}')


def test_new_timings_keep_the_corrections_of_subtitles(tmp_path):
    cues = ["We walk to the", "green river.", THREE]
    times = "00:00:0{0},000 --> 00:00:0{0},900"
    srt = lambda cues, first: "\n".join(  # noqa: E731
        f"{n}\n{times.format(n + first)}\n{cue}\n" for n, cue in enumerate(cues, 1)
    )
    film = Files(tmp_path, srt(cues, 0), "srt")
    edit(film.output, rot13("river"), "Fluss", rot13("boats"), "Boote")
    film.source.write_text(srt([ONE, *cues], 2))
    assert (film.run().replaced, film.asked) == ((), [ONE])
    expected = srt(list(map(rot13, [ONE, *cues])), 2)
    assert film.text == expected.replace(rot13("river"), "Fluss").replace(rot13("boats"), "Boote")


def test_a_cell_keeps_its_correction_when_the_price_beside_it_changes(tmp_path):
    table = Files(tmp_path, f"id,text,price\n1,{ONE},5\n2,{TWO},6\n", "csv", columns=["text"])
    edit(table.output, rot13(ONE), '"Klein, aber fein."')
    edit(table.source, ",5", ",7")
    assert table.run().replaced == ()
    assert table.text == f'id,text,price\n1,"Klein, aber fein.",7\n2,{rot13(TWO)},6\n'


def test_a_page_on_one_line_is_merged_by_sentence(tmp_path):
    page = Files(tmp_path, f"<p>{ONE}</p><p>{TWO}</p><p>{THREE}</p>", "html")
    edit(page.output, rot13("house"), "Häuschen", rot13("river"), "Fluss")
    edit(page.source, "river", "sea")
    assert [each.correction for each in page.run().replaced] == [
        rot13("We walk to the") + " Fluss."
    ]
    expected = rot13(page.source.read_text().replace("river", "sea"))
    assert page.text == expected.replace(rot13("house"), "Häuschen")


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le"])
def test_a_file_in_another_encoding(tmp_path, encoding):
    page = Files(tmp_path, f"{ONE}\n\n{TWO}\n".encode(encoding), "txt", encoding=encoding)
    page.output.write_bytes(f"Schön.\n\n{rot13(TWO)}\n".encode(encoding))
    page.source.write_bytes(f"{ONE}\n\n{THREE}\n".encode(encoding))
    page.run()
    assert page.output.read_bytes() == f"Schön.\n\n{rot13(THREE)}\n".encode(encoding)


def test_a_gzipped_output(tmp_path):
    page = Files(tmp_path, f"{ONE}\n\n{TWO}\n", "txt.gz")
    page.output.write_bytes(gzip.compress(f"Schön.\n\n{rot13(TWO)}\n".encode()))
    edit(page.source, TWO, THREE)
    page.run()
    assert gzip.decompress(page.output.read_bytes()).decode() == f"Schön.\n\n{rot13(THREE)}\n"


def test_another_model_translates_all_again_but_the_corrections(page, tmp_path):
    edit(page.output, rot13(ONE), "Mein Satz.", rot13(THREE), "Noch einer.")
    edit(page.source, THREE, "The boats are new.")
    (weights := tmp_path / "weights").write_text("other")
    page.model = Model(lambda text: rot13(text).replace("r", "ë"), [weights])
    assert [each.correction for each in page.run().replaced] == ["Noch einer."]
    assert page.text.startswith(f"# Guë gbja\n\nMein Satz. {rot13(TWO)}\n\nGuë obngf neë aëj.\n")
    assert {given.text: given.hint for given in page.model.asked}[TWO] == rot13(TWO)
    assert (page.run().status, page.asked) == ("unchanged", [])


def test_only_options_that_change_words_make_a_translation_outdated(page):
    page.run(options={"batch_size": 3, "block_size": 2})
    assert page.asked == []
    for expected in (4, 0):  # the seed that is drawn for each run does not count
        page.run(options={"sample": True})
        assert len(page.asked) == expected


def test_a_new_term_changes_its_sentences_but_no_correction(tmp_path):
    page = Files(tmp_path, f"{ONE}\n\n{TWO}\n\nThe river is long.\n")
    edit(page.output, rot13("is long"), "ist lang")
    assert page.run(glossary={"river": "Strom"}).replaced == ()
    assert page.asked == ["We walk to the X1.", "The X1 is long."]
    assert page.text == f"{rot13(ONE)}\n\nJr jnyx gb gur Strom.\n\nGur evire ist lang.\n"


@pytest.mark.parametrize(
    ("damage", "reason"),
    [
        (lambda record: shutil.rmtree(record.parent), "no record of writing it"),
        (lambda record: record.write_text("{"), "is damaged"),
        (lambda record: edit(record, '"translation": [', '"translation": [{}, '), "is damaged"),
        (lambda record: edit(record, '"format_version": 1', '"format_version": 2'), "upgrade"),
        (lambda record: edit(record, '"de"', '"fr"'), "a translation into fr"),
    ],
    ids=["deleted", "cut", "garbled", "newer", "another language"],
)
def test_an_output_with_no_usable_record_is_refused_until_it_is_adopted(page, damage, reason):
    edit(page.output, rot13(ONE), "Mein Satz.")
    before = page.text
    damage(page.record)
    with pytest.raises(SpecDecError, match=f"{reason}.* adopt .* overwrite"):
        page.run()
    assert (page.text, page.asked) == (before, [])
    assert (page.run(adopt=True).status, page.text) == ("unchanged", before)
    edit(page.source, THREE, "It rains.")
    page.run()
    assert page.text == before.replace(rot13(THREE), rot13("It rains."))


def test_overwrite_replaces_a_strangers_file_and_no_correction(page, tmp_path):
    machines = page.text
    edit(page.output, rot13(ONE), "Mein Satz.")
    assert (page.run(overwrite=True).status, "Mein Satz." in page.text) == ("unchanged", True)
    page.record.write_text("damaged")
    [kept] = page.run(overwrite=True).replaced
    assert (page.text, "Mein Satz." in (tmp_path / kept.copy).read_text()) == (machines, True)
    page.record.unlink()
    page.output.write_text("Something else.")
    assert (page.run(overwrite=True).replaced, page.text) == ((), machines)


@pytest.mark.parametrize("remove", [lambda path: path.unlink(), lambda path: path.write_text("\n")])
def test_an_output_that_is_gone_or_empty_is_written_from_the_record(page, remove):
    machines = page.text
    remove(page.output)
    page.run()
    assert (page.text, page.asked) == (machines, [])


def test_an_output_that_a_person_broke_is_left_to_be_mended(tmp_path):
    film = Files(tmp_path, f"1\n00:00:01,000 --> 00:00:02,000\n{ONE}\n", "srt")
    edit(film.output, "-->", "to", rot13("house"), "Haus")
    edit(film.source, "small", "big")
    with pytest.raises(SpecDecError, match=r"line \d is not in a cue.*Mend the file"):
        film.run()
    assert "Haus" in film.text
    [kept] = film.run(overwrite=True).replaced
    assert "Haus" in (tmp_path / kept.copy).read_text()


def test_an_output_that_was_saved_in_a_code_page_is_left_to_be_mended(page):
    page.output.write_bytes(saved := "Schön.".encode("cp1252"))
    with pytest.raises(SpecDecError, match=r"not valid utf-8.*Mend the file"):
        page.run(adopt=True)
    assert page.output.read_bytes() == saved


def test_a_correction_that_is_saved_during_the_run_stays(page):
    def translate(text):
        edit(page.output, rot13(ONE), "Mein Satz.")
        return rot13(text)

    edit(page.source, THREE, "It rains.")
    page.model.translate = translate
    page.run()
    assert f"Mein Satz. {rot13(TWO)}\n\n{rot13('It rains.')}" in page.text


def test_an_interrupted_file_goes_on_where_it_was(tmp_path):
    sentences = [f"The house has {number} doors." for number in range(20)]
    (source := tmp_path / "a.txt").write_text("\n".join(sentences))
    model = Model()
    model.kill_after(12)
    with pytest.raises(Killed):
        model.run(source, output := tmp_path / "b.txt")
    [journal] = tmp_path.glob(".specdec/b.txt.run/*.jsonl")
    journal.write_bytes(journal.read_bytes()[:-5])
    assert not output.exists()
    model.run(source, output)
    assert (len(model.asked), output.read_text()) == (9, rot13(source.read_text()))
    assert list(files_under(tmp_path)) == [".specdec/b.txt.jsonl", "a.txt", "b.txt"]


def test_a_second_run_on_the_same_output_is_refused(page):
    def translate(text):
        with pytest.raises(SpecDecError, match="another run is writing to"):
            Model().run(page.source, page.output)
        return rot13(text)

    edit(page.source, THREE, "It rains.")
    page.model.translate = translate
    assert (page.run().status, page.asked) == ("updated", ["It rains."])


def test_the_record_is_as_private_as_its_source_and_the_output_keeps_its_mode(tmp_path):
    page = Files(tmp_path, PAGE)
    page.output.chmod(0o640)
    edit(page.source, THREE, "It rains.")
    page.run()
    assert page.output.stat().st_mode & 0o777 == 0o640
    page.source.chmod(0o600)
    edit(page.source, "rains", "snows")
    page.run()
    assert [path.stat().st_mode & 0o077 for path in (page.output, page.record)] == [0, 0]


@pytest.mark.parametrize("has_conflict", [False, True])
def test_git_merges_the_record_of_two_branches(tmp_path, has_conflict):
    def git(*arguments):
        who = ["-c", "user.name=a", "-c", "user.email=a@example.org", "-c", "commit.gpgsign=false"]
        return subprocess.run(
            ["git", *who, *arguments], cwd=tmp_path, capture_output=True
        ).returncode

    def commit(*changes, correction=()):
        edit(page.source, *changes)
        page.run()
        edit(page.output, *correction)
        assert git("add", "-A") == git("commit", "-m", "a") == 0

    page = Files(tmp_path, "".join(f"The house has {n} doors.\n\n" for n in range(1, 8)))
    git("init", "-b", "main")
    commit()
    git("checkout", "-b", "other")
    commit("1 doors", "1 window", "3 doors", "3 roofs", correction=[rot13("window"), "Fenster"])
    git("checkout", "main")
    commit("7 doors", "7 walls", *["3 doors", "3 gates"] * has_conflict)
    assert bool(git("merge", "other")) == has_conflict == ("<<<<<<<" in page.record.read_text())
    if has_conflict:  # the person settles the source and the translation, and leaves the record
        for path in (page.source, page.output):
            lines = path.read_text().splitlines(keepends=True)
            unwanted = ("<<<", "===", ">>>", "gates", rot13("gates"))
            path.write_text("".join(line for line in lines if not any(u in line for u in unwanted)))
    before = page.text
    assert (page.run().replaced, page.asked, page.text) == ((), [], before)
    assert rot13(page.source.read_text()).replace(rot13("window"), "Fenster") == before
    assert json.loads(page.record.read_text().splitlines()[0])["format_version"] == 1
    assert "<<<<<<<" not in page.record.read_text()


def catalog(*entries):
    blocks = (f'#: a.c:{line}\nmsgid "{text}"\nmsgstr ""\n' for line, text in enumerate(entries))
    return "\n".join(['msgid ""\nmsgstr "Content-Type: text/plain; charset=UTF-8\\n"\n', *blocks])


def test_a_catalog_that_another_program_saved_is_merged_by_its_entries(tmp_path):
    files = Files(tmp_path, catalog(ONE, TWO, THREE), "po")
    saved = polib.pofile(files.output, wrapwidth=20)
    for entry in saved[:2]:
        entry.msgstr, entry.flags, entry.tcomment = f"Mein Satz {entry.linenum}.", [], "checked"
    saved.metadata["Last-Translator"] = "Somebody"
    saved.save()
    files.source.write_text(catalog("It rains.", THREE, ONE))
    assert any(saved[1].msgstr in each.correction for each in files.run().replaced)
    merged = polib.pofile(files.output)
    assert [(e.msgid, e.msgstr, e.fuzzy, e.tcomment, e.occurrences) for e in merged] == [
        ("It rains.", rot13("It rains."), True, "", [("a.c", "0")]),
        (THREE, rot13(THREE), True, "", [("a.c", "1")]),
        (ONE, saved[0].msgstr, False, "checked", [("a.c", "2")]),
    ]
    assert merged.metadata["Last-Translator"] == "Somebody"


def test_a_catalog_is_filled_in_place_and_nothing_else_is(tmp_path):
    (path := tmp_path / "de.po").write_text(
        catalog(ONE, TWO).replace('msgstr ""', 'msgstr "Ja."', 1)
    )
    assert [Model().run(path, path)[0].status for _ in "ab"] == ["updated", "unchanged"]
    assert [entry.msgstr for entry in polib.pofile(path)] == ["Ja.", rot13(TWO)]
    assert list(tmp_path.iterdir()) == [path]
    (path := tmp_path / "a.md").write_text(ONE)
    with pytest.raises(SpecDecError, match="it is an input"):
        Model().run(path, path, overwrite=True)
    assert path.read_text() == ONE
