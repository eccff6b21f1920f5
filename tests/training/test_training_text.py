"""What `specdec train` makes of lines, documents and folders."""

import gzip
import shutil
from contextlib import ExitStack
from functools import cache

import pytest
from tiny import ARTICLE, DATA

import specdec
from specdec import SpecDecError
from specdec.loaders.opening import open_verifier
from specdec.options import Options
from specdec.training.pipeline.text import TextReader, task_of

FRENCH = Options(target_lang="fr")
PARAGRAPH = "The house is small. We like the garden."
SENTENCES = ["The house is small.", "We like the garden."]


@cache
def t5():
    return specdec.Generator.open(open_verifier("google-t5/t5-small"), "none", "cpu")


@pytest.fixture
def opened():
    with ExitStack() as files:
        yield lambda path, options=FRENCH, **how: TextReader(
            t5().checkpoint, options, files, **how
        ).open(str(path))


def test_a_document_gives_what_translate_asks_the_model(opened):
    class Asked(Exception):
        pass

    def decode(_, inputs):
        raise Asked([given.text for given in inputs])

    translator = t5().translator(FRENCH)
    with pytest.raises(Asked) as asked:
        translator.translate(translator.parse((DATA / "guide.md").read_text(), "markdown"), decode)
    lines = opened(DATA / "guide.md").evenly(100)
    assert lines == asked.value.args[0]
    assert not any("`" in line or "https" in line for line in lines)


@pytest.mark.parametrize(
    ("name", "content", "how", "expected"),
    [
        ("news.en", f"{PARAGRAPH}\n\n{PARAGRAPH}\n", {}, [PARAGRAPH]),
        ("train.source", PARAGRAPH, {}, [PARAGRAPH]),
        ("notes.txt", PARAGRAPH, {}, SENTENCES),
        ("notes.txt.gz", PARAGRAPH, {}, SENTENCES),
        ("notes.txt", PARAGRAPH, {"format": "lines"}, [PARAGRAPH]),
        ("news.en", PARAGRAPH, {"format": "text"}, SENTENCES),
        ("a.html", f'<p>{SENTENCES[0]}<img alt="{SENTENCES[1]}"><script>x</script>', {}, SENTENCES),
        ("a.srt", f"1\n00:00:01,000 --> 00:00:02,000\n{PARAGRAPH}\n", {}, SENTENCES),
        ("a.po", f'msgid "{PARAGRAPH}"\nmsgstr ""\n', {}, SENTENCES),
        ("a.csv", f"id,text\nSome key,{PARAGRAPH}\n", {"columns": ["text"]}, SENTENCES),
    ],
)
def test_a_file(name, content, how, expected, opened, tmp_path):
    pack = gzip.compress if name.endswith(".gz") else bytes
    (tmp_path / name).write_bytes(pack(content.encode()))
    assert opened(tmp_path / name, **how).evenly(100) == expected


def test_a_folder_gives_its_documents_and_names_the_other_files(opened, tmp_path, caplog):
    files = {
        "a.md": f"# {SENTENCES[0]}",
        "a.de.md": "Das Haus ist sehr klein, und wir haben auch keinen schönen Garten.",
        "deep/er/b.txt": SENTENCES[1],
        ".git/c.txt": "This one is hidden.",
        "logo.png": "",
        "out/work/train.json": "{}",
        "out/work/train.txt": "This run wrote it.",
    }
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content, "utf-8")
    (tmp_path / "loop").symlink_to(tmp_path)
    text = opened(tmp_path)
    assert text.evenly(100) == SENTENCES
    [message] = caplog.messages
    assert "logo.png" in message

    (tmp_path / "a.md").write_text("# Another house")
    assert opened(tmp_path).digest != text.digest
    with pytest.raises(SpecDecError, match="choose by target_lang"):
        opened(tmp_path, Options())
    (tmp_path / "deep" / "er" / "b.txt").unlink()
    with pytest.raises(SpecDecError, match="has no text to train on"):
        opened(tmp_path / "deep")


def test_a_summarizer_gets_parts_of_documents_and_whole_lines(opened, tmp_path):
    options = Options(prefix="summarize: ")
    (tmp_path / "articles.txt").write_text(f"{ARTICLE}\n{PARAGRAPH}\n")
    assert opened(tmp_path / "articles.txt", options).evenly(9) == [ARTICLE, PARAGRAPH]
    (tmp_path / "long.md").write_text("\n\n".join(f"# Part {n}\n\n{ARTICLE}" for n in range(6)))
    parts = opened(tmp_path / "long.md", options).evenly(99)
    assert len(parts) > 1
    assert sum(part.count("Part ") for part in parts) == 6
    assert not any("#" in part for part in parts)


def test_a_run_that_read_a_document_as_lines_has_the_same_digest(opened, tmp_path):
    path = shutil.copy(DATA / "guide.md", tmp_path)
    assert opened(path).digest == opened(path, format="lines").digest


def test_a_task_that_every_line_names_is_recorded(opened, tmp_path, caplog):
    path = tmp_path / "prefixed.en"
    path.write_text("".join(f"translate English to French: {each}\n" for each in SENTENCES))
    assert task_of(opened(path), t5(), Options()) == t5().task(FRENCH)
    assert not caplog.messages
    assert not task_of(opened(DATA / "captions.en"), t5(), Options()).options
    assert "is given no task" in caplog.text
