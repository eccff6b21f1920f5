"""What `translate` and `summarize` share: their flags, and a run from a file to a file."""

import json
import re
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING

from specdec.cli.console import WarningTally, acceptance_notes, counted, progress_bar, speed_figures
from specdec.cli.flags import add_generation_flags, add_model_name, checked_options
from specdec.documents.formats import Document
from specdec.documents.formats.files import DocumentFile
from specdec.errors import prefixing_errors
from specdec.io.reading import LineReader
from specdec.io.writing import LineWriter, is_regular_output
from specdec.options import Options

if TYPE_CHECKING:
    from specdec.api import Generator
    from specdec.documents.result import Decode, DocumentResult
    from specdec.job import Progress

REPORT_VERSION = 1
REPORT_START = re.compile(rb'{\s*"format_version": \d+,\s*"flagged"')


def add_document_flags(parser: ArgumentParser, takes_folders: bool = False) -> None:
    add = parser.add_argument
    add_model_name(parser)
    name, source, output = "FILE", "the document", "default: stdout"
    if takes_folders:
        name, source = "PATH", "a document or a folder"
        output += "; with --target-lang de,fr it holds {lang}"
    add("file", metavar=name, help=f"{source}, or - for stdin")
    add("-o", "--output", default="-", metavar=name, help=output)
    add("--report", metavar="FILE", help="list the passages to look at, as JSON")
    add("--encoding", metavar="NAME", help="of the input (default: what it declares, or UTF-8)")
    add_generation_flags(parser)


class DocumentRun:
    """Reads the document when it is made. Raises SpecDecError if an output is not writable."""

    def __init__(self, flags: Namespace) -> None:
        self._flags, self.options = flags, checked_options(flags)
        with LineReader(flags.file, flags.encoding) as reader:
            for path in (flags.output, flags.report):
                if path is not None:
                    is_regular_output(path)
            self.file = DocumentFile.read(reader, flags.format, self.options.source_lang)
        # For the closing line.
        self._figures: list[str] = []

    def parsed(self, parse: Callable[[str], Document]) -> Document:
        with prefixing_errors(self.file.name):
            return parse(self.file.text)

    def run(
        self, generator: "Generator", work: Callable[["Decode"], "DocumentResult"], unit: str
    ) -> "DocumentResult":
        """Load the weights, and do the work with a progress bar that grows with each round."""
        from specdec.job import Progress

        def advance(_: object) -> None:
            bar.total = progress.total
            bar.update()

        generator.load_weights(self.options)
        began, progress = time.perf_counter(), Progress(advance)
        with progress_bar(0, unit) as bar:
            result = work(generator.decoder(progress))
        self._figures = work_figures(generator, self.options, progress, time.perf_counter() - began)
        return result

    def write(self, result: "DocumentResult", encode: Callable[[str], bytes]) -> None:
        data = encode(result.text)
        flags, tally = self._flags, WarningTally()
        with LineWriter(flags.output) as writer:
            writer.write_bytes(data)
        for passage in result.flagged:
            tally.add(passage.line, passage.warnings)
        tally.show()
        # The report comes last, so that the document is saved even if the report fails.
        if flags.report is not None:
            write_report(flags.report, {"flagged": [*map(asdict, result.flagged)]})
        close_run(self._figures, len(result.flagged), flags.report is not None, self.options)


def work_figures(
    generator: "Generator", options: Options, progress: "Progress", seconds: float
) -> list[str]:
    figures = list(speed_figures(progress.output_tokens, progress.passes, seconds))
    if options.lossy_rule and progress.passes:  # then the drafter decides the text
        figures += filter(None, [generator.drafters_used()])
    return figures


def write_report(path: str, lists: Mapping[str, object]) -> None:
    report = json.dumps({"format_version": REPORT_VERSION, **lists}, ensure_ascii=False, indent=2)
    with LineWriter(path) as writer:
        # A file's name may hold bytes that are not UTF-8.
        writer.write_bytes(f"{report}\n".encode(errors="backslashreplace"))


def close_run(figures: list[str], flagged: int, has_report: bool, options: Options) -> None:
    """Print the closing line."""
    if flagged:
        advice = " (see --report)" * (not has_report)
        figures = [*figures, f"{counted(flagged, 'passage')} to look at{advice}"]
    print(f"specdec: {', '.join([*figures, *acceptance_notes(options)])}", file=sys.stderr)
