"""What `translate` and `summarize` share: their flags, and a run from a file to a file."""

import json
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING

from specdec.cli.console import WarningTally, acceptance_notes, progress_bar, speed_figures
from specdec.cli.flags import add_generation_flags, add_model_name, checked_options
from specdec.documents.formats import Document
from specdec.documents.formats.files import DocumentFile
from specdec.errors import prefixing_errors
from specdec.io.reading import LineReader
from specdec.io.writing import LineWriter, is_regular_output

if TYPE_CHECKING:
    from specdec.api import Generator
    from specdec.documents.result import Decode, DocumentResult

REPORT_VERSION = 1


def add_document_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_model_name(parser)
    add("file", metavar="FILE", help="the document, or - for stdin")
    add("-o", "--output", default="-", metavar="FILE", help="default: stdout")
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
        seconds = time.perf_counter() - began
        self._figures += speed_figures(progress.output_tokens, progress.passes, seconds)
        if self.options.lossy_rule and progress.passes:  # then the drafter decides the text
            self._figures += filter(None, [generator.drafters_used()])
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
            report = {"format_version": REPORT_VERSION, "flagged": [*map(asdict, result.flagged)]}
            with LineWriter(flags.report) as writer:
                writer.write(json.dumps(report, ensure_ascii=False, indent=2))
        if flagged := len(result.flagged):
            advice = " (see --report)" * (flags.report is None)
            self._figures.append(f"{flagged} passage{'s' * (flagged > 1)} to look at{advice}")
        self._figures += acceptance_notes(self.options)
        print(f"specdec: {', '.join(self._figures)}", file=sys.stderr)
