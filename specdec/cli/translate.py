"""Translate a document or a folder of them. Running it again updates the translations."""

import os
from argparse import ArgumentParser, Namespace
from functools import partial

from specdec.cli import project
from specdec.cli.document import DocumentRun, add_document_flags
from specdec.cli.loading import open_generator
from specdec.documents.formats import FORMATS, format_named
from specdec.errors import SpecDecError
from specdec.projects.tree import for_language


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    about = "default: by the file's extension; of a folder, only the files in this format"
    add("--format", choices=FORMATS, help=about)
    about = "a column of a CSV or TSV file to translate; repeat it for more"
    add("--column", action="append", metavar="NAME", help=about)
    add("--glossary", metavar="FILE", help="on each line a term, a tab and its translation")
    about = "an output that specdec has no record of writing"
    add("--overwrite", action="store_true", help=f"replace {about}")
    add("--adopt", action="store_true", help=f"keep {about}, and update it from now on")
    add_document_flags(parser, takes_folders=True)


def run(flags: Namespace) -> None:
    if project.writes_files(flags):
        project.run(flags)
    else:
        _run_to_stream(flags)


def _run_to_stream(flags: Namespace) -> None:
    """A stream has no earlier translation, and no place for a record."""
    from specdec.documents.glossary import Glossary

    flags.file = for_language(flags.file, flags.target_lang)
    flags.glossary = flags.glossary and for_language(flags.glossary, flags.target_lang)
    document = DocumentRun(flags)
    if flags.output == "-" and format_named(document.file.format).container and os.isatty(1):
        raise SpecDecError(f"a {document.file.format} file is not for a terminal: give -o")
    glossary = Glossary.of(flags.glossary, flags.encoding)
    generator = open_generator(flags)
    translator = generator.translator(document.options, glossary)
    format, columns, encoding = document.file.format, flags.column or [], document.file.encoding
    parsed = document.parsed(lambda text: translator.parse(text, format, columns, encoding))
    result = document.run(generator, partial(translator.translate, parsed), "sentence")
    document.write(result, document.file.encoded)
