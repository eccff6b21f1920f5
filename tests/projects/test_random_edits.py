"""Seeded histories of edits to a source and to its translation, with runs that are killed.

Each sentence has a number of its own, and each correction is a word that nothing else holds.
"""

import itertools
import os
import random
import re
import textwrap
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import catalog_tools
import office_tools
import pytest
from document_tools import MAKERS, structure, translated_file
from office_tools import run, unzipped, word
from project_tools import Files, Killed, Model, rot13

from specdec.documents.formats.files import DocumentFile

WORDS = re.findall(
    r"\w+",
    """small green old quiet long dark house river boat garden street window bridge
    warm heavy young bright field forest mountain kitchen school teacher morning winter apple""",
)
ROUNDS = int(os.environ.get("SPECDEC_TEST_HISTORIES", 4))


class Layout(NamedTuple):
    """A file is its head, its blocks with a separator between them, and its tail."""

    extension: str
    block: object
    separator: str
    head: str = ""
    tail: str = "\n"


def _markdown(key, text):
    shapes = ["{}", "{}", "## {}", "> {}", "**Note:** {}", "| a | b |\n|---|---|\n| 7 | {} |"]
    return shapes[key % 6].format(textwrap.fill(text, 45) if key % 6 == 1 else text)


def _cue(key, text):
    return f"{key % 7 + 1}\n00:00:00,{key % 1000:03} --> 00:00:02,000\n{text}"


LAYOUTS = {
    "text": Layout("txt", lambda key, text: text, "\n\n"),
    "markdown": Layout("md", _markdown, "\n\n", "---\nslug: a\n---\n\n"),
    "html": Layout("html", lambda key, text: f"  <p>{text}</p>", "\n", "<body>\n", "\n</body>\n"),
    "srt": Layout("srt", _cue, "\n\n"),
    "csv": Layout("csv", lambda key, text: f'k{key % 1000},"{text}",9.50', "\n", "id,text,price\n"),
    "po": Layout(
        "po",
        lambda key, text: f'#: a.c:{key % 1000}\nmsgid "{text}"\nmsgstr ""',
        "\n\n",
        'msgid ""\nmsgstr ""\n"Language: de\\n"\n"Content-Type: text/plain; charset=UTF-8\\n"\n\n',
    ),
    "json": Layout("json", lambda key, text: f'  "k{key % 1000}": "{text}"', ",\n", "{\n", "\n}\n"),
    "properties": Layout("properties", lambda key, text: f"k{key % 1000} = {text}", "\n"),
    "android": Layout(
        "xml",
        lambda key, text: f'  <string name="k{key % 1000}">{text}</string>',
        "\n",
        "<resources>\n",
        "\n</resources>\n",
    ),
    "xliff": Layout(
        "xlf",
        lambda key, text: f'<trans-unit id="k{key % 1000}">\n  <source>{text}</source>\n',
        "</trans-unit>\n",
        '<xliff version="1.2">\n<file original="a" source-language="en" '
        'target-language="de">\n<body>\n',
        "</trans-unit>\n</body>\n</file>\n</xliff>\n",
    ),
    "docx": Layout("docx", lambda key, text: f"<w:p>{run(text)}", "</w:p>", tail="</w:p>"),
}


class History:
    def __init__(self, seed, format, folder):
        self.rng, self.format, self.layout = random.Random(seed), format, LAYOUTS[format]
        self.source, self.output = (folder / f"{name}.{self.layout.extension}" for name in "ab")
        self.numbers, self.model = itertools.count(1000), Model()
        # By a block's key, its sentences by their numbers.
        self.blocks = [self.new_block() for _ in range(self.rng.randint(3, 9))]
        # By a correction, the key of its block, or None for a block that the person added.
        self.corrections = {}
        # The keys of the blocks whose source has changed, and of those that the person removed.
        self.changed, self.removed = set(), set()

    def read(self, path):
        if self.format != "docx":
            return path.read_bytes().decode()
        part = unzipped(path.read_bytes())["word/document.xml"].decode()
        return re.search("<w:body>(.*)</w:body>", part)[1]

    def write(self, path, text):
        path.write_bytes(word(text) if self.format == "docx" else text.encode())

    def new_sentence(self):
        number, words = next(self.numbers), self.rng.choices(WORDS, k=5)
        return number, f"The {' '.join(words[:3])} has {number} {' '.join(words[3:])}."

    def new_block(self):
        return next(self.numbers), dict(self.new_sentence() for _ in range(self.rng.randint(1, 3)))

    def edit_source(self):
        rng, blocks = self.rng, self.blocks
        action, at = (
            rng.choice(["change", "change", "add", "remove", "move"]),
            rng.randrange(len(blocks)),
        )
        key, sentences = blocks[at]
        if action == "change":
            old, number = rng.choice(list(sentences)), next(self.numbers)
            reworded = sentences[old].replace(str(old), str(number)).replace("has", "had", 1)
            new = rng.choice([(number, reworded), self.new_sentence()])
            blocks[at] = key, dict(new if own[0] == old else own for own in sentences.items())
            self.changed.add(key)
        elif action == "add":
            blocks.insert(rng.randint(0, len(blocks)), self.new_block())
        elif action == "move":
            blocks.insert(rng.randrange(len(blocks)), blocks.pop(at))
        elif len(blocks) > 2:
            self.changed.add(blocks.pop(at)[0])

    def edit_output(self):
        rng, layout, whole = self.rng, self.layout, self.read(self.output)
        text, line_end = whole.replace("\r\n", "\n"), "\r\n" if "\r" in whole else "\n"
        assert text.startswith(layout.head)
        body = text[len(layout.head) :].removesuffix(layout.tail)
        blocks, fix = body.split(layout.separator), f"Fix{next(self.numbers) - 1000}z"
        action = rng.choice(["correct"] * 4 + ["add", "remove", "move", "line ends"])
        at = rng.randrange(len(blocks))
        owners = [k for k, own in self.blocks if any(str(n) in blocks[at] for n in own)]
        places = list(re.finditer("|".join(rf"\b{rot13(each)}\b" for each in WORDS), blocks[at]))
        if action == "correct" and places:
            start, end = rng.choice(places).span()
            blocks[at] = blocks[at][:start] + fix + blocks[at][end:]
            self.corrections[fix] = owners[0] if owners else "outdated"
        elif action == "add":
            added = layout.block(next(self.numbers), f"Eine Anmerkung {fix}.")
            blocks.insert(rng.randint(0, len(blocks)), added)
            self.corrections[fix] = None
        elif action == "move":
            blocks.insert(rng.randrange(len(blocks)), blocks.pop(at))
        elif action == "remove" and len(blocks) > 2 and owners:
            self.removed.add(owners[0])
            for each in re.findall(r"Fix\d+z", blocks.pop(at)):
                del self.corrections[each]
        elif action == "line ends":
            line_end = "\n" if line_end == "\r\n" else "\r\n"
        text = layout.head + layout.separator.join(blocks) + layout.tail
        self.write(self.output, text.replace("\n", line_end))

    def run(self, **options):
        layout = self.layout
        blocks = (layout.block(key, " ".join(own.values())) for key, own in self.blocks)
        self.write(self.source, layout.head + layout.separator.join(blocks) + layout.tail)
        columns = ["text"] * (self.format == "csv")
        return self.model.run(self.source, self.output, columns=columns, **options)[0]

    def run_and_kill(self, monkeypatch):
        """At some output of the model, or at some change to the disk."""
        steps = itertools.count(-self.rng.randrange(12))

        def or_killed(work):
            def call(*arguments, **keywords):
                # Nothing can clean up after a kill, but the system releases a lock.
                if ".lock" not in str(arguments[0]) and next(steps) >= 0:
                    raise Killed
                return work(*arguments, **keywords)

            return call

        with monkeypatch.context() as patch:
            for owner, name in [
                (os, "fsync"),
                (Path, "replace"),
                (Path, "unlink"),
                (self.model, "translate"),
            ]:
                patch.setattr(owner, name, or_killed(getattr(owner, name)))
            with suppress(Killed):
                self.run()

    def check(self, result):
        text = self.read(self.output).replace("\r", "")
        entries = [*result.replaced, *result.replaced_earlier]
        reported = " ".join(each.correction for each in entries)
        undone = " ".join(each.before for each in entries if not each.correction)
        # A file whose syntax cannot be merged gets its source's.
        is_rebuilt = any(each.copy for each in entries)
        assert not is_rebuilt or self.format not in ("text", "markdown", "html", "csv")
        for fix, key in self.corrections.items():
            assert fix in text or fix in reported
            # A block that took a removed block's place is taken for a correction of it.
            is_at_risk = key is None and (is_rebuilt or self.removed & self.changed)
            if key not in self.changed | {"outdated"} and not is_at_risk:
                assert text.count(fix) == 1
        # The file is up to date: it has each sentence once, and no sentence that is gone.
        translations = re.sub(r'(?m)^msgid ".*|<source>.*|<span id="[^"]*">', "", text)
        found = Counter(map(int, re.findall(r"\b\d{4}\b", translations)))
        for key, sentences in self.blocks:
            counts = {found.pop(number, 0) for number in sentences}
            may_return = (
                is_rebuilt or key in self.changed or any(str(n) in undone for n in sentences)
            )
            assert counts in ([{1}] if key not in self.removed else [{0}, {int(may_return)}])
        assert not found
        if self.format in MAKERS:
            structure(text, self.format)
        elif self.format in catalog_tools.READERS:
            catalog_tools.READERS[self.format](text.encode())


@pytest.mark.parametrize("format", LAYOUTS)
@pytest.mark.parametrize("seed", range(ROUNDS))
def test_no_correction_is_lost_without_being_reported(seed, format, tmp_path, monkeypatch):
    history = History(seed, format, tmp_path)
    rng = history.rng
    for _ in range(8):
        for _ in range(rng.randrange(4) * history.output.exists()):
            history.edit_output()
        for _ in range(rng.randrange(4)):
            history.edit_source()
        if rng.random() < 0.4:
            history.run_and_kill(monkeypatch)
        else:
            history.check(history.run())
    history.check(history.run())
    assert (history.run().status, history.model.asked) == ("unchanged", [])
    assert {path.suffix for path in (tmp_path / ".specdec").iterdir()} <= {
        ".jsonl",
        ".replaced",
        history.output.suffix,
        ".run",
    }


ALL_MAKERS = MAKERS | catalog_tools.MAKERS | office_tools.MAKERS


@pytest.mark.parametrize("format", ALL_MAKERS)
@pytest.mark.parametrize("seed", range(ROUNDS // 2))
def test_the_record_gives_back_any_document_and_any_other_can_follow_it(seed, format, tmp_path):
    rng, column = random.Random(seed), "text" if format == "csv" else None
    first, second = (ALL_MAKERS[format](rng) for _ in "ab")
    files = Files(tmp_path, first, format, format=format, columns=[column] * bool(column))
    expected = translated_file(files.source.read_bytes(), rot13, format, column=column)
    assert (files.output.read_bytes(), files.first.flagged) == (expected.data, expected.flagged)
    files.output.unlink()
    assert (files.run().flagged, files.asked) == (expected.flagged, [])
    assert files.output.read_bytes() == expected.data

    text = expected.text.replace(rot13("The"), "Fixz", 1)
    files.output.write_bytes(DocumentFile.of("a", expected.data, format).encoded(text))
    files.source.write_bytes(second if isinstance(second, bytes) else second.encode())
    reported = "".join(each.correction for each in files.run().replaced)
    output = DocumentFile.of("a", files.output.read_bytes(), format)
    assert ("Fixz" in text) == ("Fixz" in output.text + reported)
