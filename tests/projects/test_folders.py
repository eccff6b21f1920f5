"""A folder in several languages: which files are translated, and where they go."""

import os
import tracemalloc

import pytest
from project_tools import Killed, Model, edit, files_under, rot13

from specdec import SpecDecError
from specdec.options import Options
from specdec.projects import project
from specdec.resuming.parts import Shard

ONE, TWO, THREE = "The house is small.", "We walk to the river.", "The boats are old."


@pytest.fixture
def docs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (folder := tmp_path / "docs").mkdir()
    put(folder, {"a.md": f"{ONE}\n\n{TWO}\n\nIt rains.\n", "deep/b.html": f"<p>{THREE}</p>"})
    return folder


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def told(results):
    return {result.output or result.source: result.status for result in results}


def shown(folder):
    return [name for name in files_under(folder) if ".specdec" not in name]


def test_the_output_mirrors_the_tree_and_all_sentences_share_one_job(docs, tmp_path):
    put(
        docs, {"logo.png": "x", "Makefile": "all:", "t.csv": "a\nb", ".git/c.md": ONE, ".d.md": ONE}
    )
    put(docs, {"bad.srt": "no cue", "app.pot": f'msgid "{ONE}"\nmsgstr ""\n'})
    (docs / "again").symlink_to(".")
    (docs / "dead.md").symlink_to("nothing")
    (docs / "link.md").symlink_to("a.md")
    os.mkfifo(docs / "pipe.txt")
    results = (model := Model()).run("docs", "out/{lang}", "de,fr")
    made = [
        f"{own}/{name}"
        for own in ("de", "fr")
        for name in ("a.md", "app.po", "deep/b.html", "link.md")
    ]
    left = ["logo.png", "Makefile", "t.csv", "again", "dead.md", "pipe.txt"]
    assert told(results) == {
        **{f"out/{name}": "created" for name in made},
        **{f"docs/{name}": "skipped" for name in left},
        **{f"out/{own}/bad.srt": "failed" for own in ("de", "fr")},
    }
    assert (len(results), shown(tmp_path / "out")) == (16, made)
    assert (tmp_path / "out/fr/deep/b.html").read_text() == f"<p>{rot13(THREE)}</p>"
    [job] = model.jobs
    wanted = [(text, own) for text in (ONE, TWO, THREE, "It rains.") for own in ("de", "fr")]
    assert sorted((given.text, given.target_lang) for given in job) == sorted(wanted)


def test_a_format_selects_files_and_a_column_is_for_the_tables(docs):
    put(docs, {"README": ONE, "t.csv": f"a\n{ONE}"})
    results = Model().run("docs", "out", format="text")
    assert [each.output for each in results if each.output] == ["out/README"]
    assert told(Model().run("docs", "out", columns=["a"]))["out/t.csv"] == "created"


def test_outputs_inside_the_input_are_never_sources(docs):
    Model().run("docs", "docs/{lang}", "de,fr")
    Model().run("docs/a.md", "docs/a.ro.md", "ro")
    put(docs, {"de/own.md": "Meine Seite."})
    assert told(Model().run("docs", "docs/de")) == dict.fromkeys(
        ["docs/de/a.md", "docs/de/deep/b.html"], "unchanged"
    )
    # A translation can still be the source of another.
    assert set(told(Model().run("docs/fr", "ro", "ro")).values()) == {"created"}


def test_no_output_replaces_a_source(docs, tmp_path):
    put(docs, {"docs/a.md": THREE})
    (tmp_path / "deep").symlink_to("docs/deep")
    before = files_under(docs)
    results = told(Model().run("docs", ".", overwrite=True))
    assert results == {"./a.md": "created", "./deep/b.html": "failed", "./docs/a.md": "failed"}
    assert files_under(docs) == before


def test_a_folder_of_catalogs_is_filled_in_place(tmp_path):
    entry = f'msgid "{ONE}"\nmsgstr ""\n'
    put(tmp_path, {"de/a.po": entry, "fr/a.po": entry, "de/a.pot": entry, "de/b.md": ONE})
    results = Model().run(tmp_path / "{lang}", tmp_path / "{lang}", "de,fr")
    assert sorted(each.status for each in results) == ["skipped"] * 2 + ["updated"] * 2
    files = files_under(tmp_path)
    assert [name for name in files if rot13(ONE).encode() in files[name]] == ["de/a.po", "fr/a.po"]
    assert (len(files), b"Language: fr" in files["fr/a.po"]) == (4, True)


def test_a_strangers_file_stops_only_itself(docs, tmp_path):
    put(tmp_path, {"out/a.md": "Von Hand."})
    assert told(Model().run("docs", "out")) == {"out/a.md": "failed", "out/deep/b.html": "created"}
    assert (tmp_path / "out/a.md").read_text() == "Von Hand."


def test_the_translation_of_a_deleted_source_is_kept_and_listed(docs, tmp_path):
    Model().run("docs", "out")
    (docs / "deep/b.html").unlink()
    assert told(Model().run("docs", "out"))["out/deep/b.html"] == "orphaned"
    (tmp_path / "out/deep/b.html").unlink()
    assert told(Model().run("docs", "out")) == {"out/a.md": "unchanged"}


@pytest.mark.parametrize("renames_both", [False, True])
def test_corrections_follow_a_renamed_source(docs, tmp_path, renames_both):
    (model := Model()).run("docs", "out")
    edit(tmp_path / "out/a.md", rot13(ONE), "Mein Satz.")
    for folder in ["docs", "out"][: 1 + renames_both]:
        os.rename(f"{folder}/a.md", f"{folder}/deep/c.md")
    edit(docs / "deep/c.md", "rains", "snows")
    results = told(model.run("docs", "out"))
    assert (tmp_path / "out/deep/c.md").read_text() == f"Mein Satz.\n\n{rot13(TWO)}\n\nVg fabjf.\n"
    assert [given.text for given in model.asked] == ["It snows."]
    assert results.get("out/a.md") == (None if renames_both else "orphaned")
    assert (tmp_path / "out/.specdec/a.md.jsonl").exists() != renames_both


def test_a_project_can_move_and_one_of_its_files_can_be_updated_alone(docs, tmp_path):
    Model().run("docs", "out")
    (tmp_path / "new").mkdir()
    for name in ("docs", "out"):
        os.rename(name, f"new/{name}")
    before = files_under(tmp_path)
    assert told(Model().run("new/docs/a.md", "new/out/a.md")) == {"new/out/a.md": "unchanged"}
    assert set(told(Model().run("new/docs", "new/out")).values()) == {"unchanged"}
    assert files_under(tmp_path) == before


def test_a_private_folder_stays_private(docs, tmp_path):
    (docs / "deep").chmod(0o700)
    Model().run("docs", "out")
    assert [(tmp_path / name).stat().st_mode & 0o004 for name in ("out", "out/deep")] == [4, 0]


def test_each_language_has_its_glossary(docs, tmp_path):
    put(docs, {"de.txt": "house\tHaus", "fr.txt": "house\tmaison"})
    assert len(Model().run("docs", "{lang}", "de,fr", glossary="docs/{lang}.txt")) == 4
    assert [(tmp_path / own / "a.md").read_text().split()[1] for own in ("de", "fr")] == [
        "Haus",
        "maison",
    ]
    Model().run("docs", "{lang}", "de,fr", glossary={"house": "house"})
    assert (tmp_path / "fr/a.md").read_text().split()[1] == "house"


@pytest.mark.parametrize(
    ("output", "languages", "options", "message"),
    [
        ("out", "de,fr", {}, r"must hold \{lang\}"),
        ("{lang}", None, {}, "so give target_lang"),
        ("{lang}", "de,de", {}, "has de twice"),
        ("{lang}", "de,", {}, "one code or several"),
        ("{lang}", "de,es", {}, "en to de, en to fr"),
        ("docs/a.md", "de", {}, "must be one too"),
        ("{lang}", "de,fr", {"glossary": {"house": "Haus"}}, "is in one language"),
        ("out", "de", {"overwrite": True, "adopt": True}, "cannot go together"),
        ("out", "de", {"columns": ["a"]}, "docs has none"),
        ("out", "de", {"format": "pdf"}, "must be one of"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(
    docs, tmp_path, output, languages, options, message
):
    with pytest.raises(SpecDecError, match=message):
        Model().run("docs", output, languages, **options)
    assert list(tmp_path.iterdir()) == [docs]


def test_processes_share_out_the_files(docs):
    put(docs, {"c.md": ONE, "logo.png": "x"})
    shares = [told(Model().run("docs", "out", shard=Shard(rank, 2, rank))) for rank in (0, 1)]
    assert list(map(list, shares)) == [
        ["out/a.md", "out/deep/b.html"],
        ["docs/logo.png", "out/c.md"],
    ]


def many(folder, count):
    put(folder, {f"{n // 20}/{n}.txt": f"The house has {n} doors. " * 30 for n in range(count)})


def test_an_interrupted_folder_keeps_its_files_and_its_sentences(tmp_path, monkeypatch):
    monkeypatch.setattr(project, "_GROUP_FILES", 4)
    many(tmp_path / "in", 10)
    model = Model()
    model.kill_after(6)
    with pytest.raises(Killed):
        model.run(tmp_path / "in", tmp_path / "out")
    assert len(shown(tmp_path / "out")) == 4
    model.run(tmp_path / "in", tmp_path / "out")
    assert (len(model.asked), len(files_under(tmp_path / "out"))) == (4, 20)


def test_memory_does_not_grow_with_the_number_of_files(tmp_path, monkeypatch):
    monkeypatch.setattr(project, "_GROUP_FILES", 4)

    def peak(count):
        many(source := tmp_path / f"in{count}", count)
        paths = str(source), str(tmp_path / f"out{count}")
        run = project.Project(Model(), *paths, ["de"], Options(), project.FileOptions()).run()
        tracemalloc.start()
        try:
            assert sum(1 for _ in run) == count
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    peak(1)  # it loads the word lists
    assert peak(40) < 1.5 * peak(8)
