"""Summarize a text file of any length, as one document."""

from argparse import ArgumentParser, Namespace
from functools import partial

from specdec.cli.document import DocumentRun, add_document_flags


def add_flags(parser: ArgumentParser) -> None:
    add_document_flags(parser)


def run(flags: Namespace) -> None:
    document = DocumentRun(flags)

    from specdec.documents.summary import Summarizer

    checkpoint = document.open_checkpoint()
    summarizer = Summarizer(checkpoint, document.options)
    result = document.run(checkpoint, partial(summarizer.summarize, document.text), "part")
    document.write(result, end="\n" if result.text else "")
