"""A stand-in model for runs over files, whose translation is ROT13."""

import codecs
import copy
import re
from types import SimpleNamespace

from document_tools import stand_in_checkpoint

from specdec.documents.translation import Translator
from specdec.options import Options
from specdec.projects.project import FileOptions, Project
from specdec.projects.tree import languages_in


def rot13(text):
    """Stand-ins, such as X1, stay."""
    return re.sub(r"[A-Za-z]{2,}", lambda word: codecs.encode(word[0], "rot13"), text)


class Killed(BaseException):
    pass


class Model:
    def __init__(self, translate=rot13, weights=()):
        """`weights` are the files that tell this model from another."""
        self.checkpoint, self.translate = copy.copy(stand_in_checkpoint()), translate
        self.checkpoint.files = lambda: weights
        self.drafter = SimpleNamespace(name="auto", check_hint=lambda options: None)
        # The inputs of the last run, and of each of its jobs.
        self.asked, self.jobs = [], []

    def translator(self, options, glossary):
        return Translator(self.checkpoint, options, glossary)

    def decoder(self, progress):
        return lambda _, inputs: SimpleNamespace(as_finished=lambda: self._finished(inputs))

    def _finished(self, inputs):
        self.jobs.append(inputs)
        for index, given in reversed(list(enumerate(inputs))):
            result = SimpleNamespace(token_ids=[*map(ord, self.translate(given.text))], warnings=())
            self.asked.insert(0, given)
            yield SimpleNamespace(index=index, results=[result].copy)

    def kill_after(self, count):
        """From now on, a run is killed once it has this many outputs."""

        def translate(text):
            if len(self.asked) == count:
                raise Killed
            return rot13(text)

        self.translate = translate

    def run(self, source, output, languages="de", options=None, shard=None, **files):
        self.asked, self.jobs = [], []
        paths, options = (str(source), str(output)), Options(**options or {})
        project = Project(
            self, *paths, languages_in(languages), options, FileOptions(**files), shard
        )
        return list(project.run())


class Files:
    """A source and its translation."""

    def __init__(self, folder, text, extension="md", **options):
        self.source, self.output = folder / f"en.{extension}", folder / f"de.{extension}"
        self.record = folder / ".specdec" / f"de.{extension}.jsonl"
        self.model, self.options = Model(), options
        self.source.write_bytes(text if isinstance(text, bytes) else text.encode())
        self.first = self.run()

    def run(self, **options):
        [result] = self.model.run(self.source, self.output, **self.options | options)
        return result

    @property
    def text(self):
        return self.output.read_bytes().decode()

    @property
    def asked(self):
        return [given.text for given in self.model.asked]


def edit(path, *pairs):
    """Replace each text, which must be there, by the next."""
    text = path.read_bytes().decode()
    for old, new in zip(pairs[::2], pairs[1::2], strict=True):
        assert old in text, (old, text)
        text = text.replace(old, new, 1)
    path.write_bytes(text.encode())


def files_under(folder):
    paths = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths)}
