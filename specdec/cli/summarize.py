"""Summarize a file of any length, as one document."""

from argparse import ArgumentParser, Namespace
from functools import partial

from specdec.cli.document import DocumentRun, add_document_flags
from specdec.documents.formats import PROSE, format_of
from specdec.errors import SpecDecError


def add_flags(parser: ArgumentParser) -> None:
    about = "default: by the file's extension, or text"
    parser.add_argument("--format", choices=PROSE, help=about)
    add_document_flags(parser)


def run(flags: Namespace) -> None:
    document = DocumentRun(flags)
    if (format := flags.format or format_of(flags.file)) not in PROSE:
        raise SpecDecError(f"a {format} file is no running text; --format text takes any text")

    from specdec.documents.summary import Summarizer

    parsed = document.parsed(partial(Summarizer.parse, format=format))
    checkpoint = document.open_checkpoint()
    summarizer = Summarizer(checkpoint, document.options)
    result = document.run(checkpoint, partial(summarizer.summarize, parsed), "part")
    document.write(result, lambda text: f"{text}\n".encode() if text else b"")
