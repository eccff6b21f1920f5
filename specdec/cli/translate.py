"""Translate a document: text, Markdown, HTML, subtitles, a PO catalog or CSV columns."""

from argparse import ArgumentParser, Namespace
from functools import partial

from specdec.cli.document import DocumentRun, add_document_flags
from specdec.cli.loading import open_generator
from specdec.documents.formats import FORMATS


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--format", choices=FORMATS, help="default: by the file's extension")
    about = "a column of a CSV or TSV file to translate; repeat it for more"
    add("--column", action="append", metavar="NAME", help=about)
    add("--glossary", metavar="FILE", help="on each line a term, a tab and its translation")
    add_document_flags(parser)


def run(flags: Namespace) -> None:
    from specdec.documents.glossary import Glossary

    document = DocumentRun(flags)
    glossary = Glossary.of(flags.glossary, flags.encoding)
    generator = open_generator(flags)
    translator = generator.translator(document.options, glossary)
    format, columns, encoding = document.file.format, flags.column or [], document.file.encoding
    parsed = document.parsed(lambda text: translator.parse(text, format, columns, encoding))
    result = document.run(generator, partial(translator.translate, parsed), "sentence")
    document.write(result, document.file.encoded)
