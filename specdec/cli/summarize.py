"""Summarize a file of any length, as one document."""

from argparse import ArgumentParser, Namespace
from functools import partial

from specdec.cli.document import DocumentRun, add_document_flags
from specdec.cli.loading import open_generator
from specdec.documents.formats import PROSE
from specdec.errors import SpecDecError


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("--format", choices=PROSE, help="default: by the file's extension")
    add_document_flags(parser)


def run(flags: Namespace) -> None:
    document = DocumentRun(flags)
    name, format = document.file.name, document.file.format
    if format not in PROSE:
        raise SpecDecError(f"{name}: a {format} file has no running text to summarize")

    from specdec.documents.summary import Summarizer

    parsed = document.parsed(partial(Summarizer.parse, format=format))
    generator = open_generator(flags)
    summarizer = generator.summarizer(document.options)
    result = document.run(generator, partial(summarizer.summarize, parsed), "part")
    document.write(result, lambda text: f"{text}\n".encode() if text else b"")
