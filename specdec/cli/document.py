"""What `translate` and `summarize` share: their flags, and a run from a file to a file."""

import json
import logging
import sys
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING

from specdec.cli.console import WarningTally, progress_bar
from specdec.cli.flags import (
    add_beam_flags,
    add_decoding_flags,
    add_drafter_flag,
    add_model_name,
    add_sampling_flags,
    add_source_flags,
    checked_options,
    text_files,
)
from specdec.documents.formats import Document, format_named
from specdec.documents.formats.names import format_of
from specdec.errors import SpecDecError
from specdec.io.reading import Input, LineReader
from specdec.io.writing import LineWriter, is_regular_output

if TYPE_CHECKING:
    from specdec.documents.result import Decode, DocumentResult
    from specdec.loaders.opening import AnyCheckpoint
    from specdec.postprocess import Result
    from specdec.preprocess import Preprocessor

logger = logging.getLogger(__name__)

REPORT_VERSION = 1


def add_document_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_model_name(parser)
    add("file", metavar="FILE", help="the document, or - for stdin")
    add("-o", "--output", default="-", metavar="FILE", help="default: stdout")
    add("--report", metavar="FILE", help="list the passages to look at, as JSON")
    add("--encoding", metavar="NAME", help="of the input (default: what it declares, or UTF-8)")
    add_drafter_flag(parser)
    add_source_flags(parser)
    add_beam_flags(parser, nbest=False)
    add_sampling_flags(parser)
    add_decoding_flags(parser, batch_default="it suits the machine and the model")


class DocumentRun:
    """Making one reads the document, and checks that the results can be written."""

    def __init__(self, flags: Namespace) -> None:
        self._flags, self.options = flags, checked_options(flags)
        with LineReader(flags.file, flags.encoding) as reader:
            for path in (flags.output, flags.report):
                if path is not None:
                    is_regular_output(path)
            self.name = reader.name
            self.format = flags.format or format_of(flags.file, self.options.source_lang)
            self.text, self.encoding = reader.whole(format_named(self.format).declared_encoding)
        self._tokens = self._passes = 0
        self._seconds = 0.0

    def parsed(self, parse: Callable[[str], Document]) -> Document:
        try:
            return parse(self.text)
        except SpecDecError as error:
            raise SpecDecError(f"{self.name}: {error.message}") from None

    def open_checkpoint(self) -> "AnyCheckpoint":
        from specdec.cli.loading import check_outputs
        from specdec.loaders.opening import open_verifier

        flags = self._flags
        checkpoint = open_verifier(flags.model, text_files(flags), flags.revision)
        check_outputs([flags.output, flags.report], checkpoint, [flags.drafter])
        return checkpoint

    def run(
        self, checkpoint: "AnyCheckpoint", work: Callable[["Decode"], "DocumentResult"], unit: str
    ) -> "DocumentResult":
        """Load the weights, and do the work with a progress bar that grows with each round."""
        from specdec.api import decode_inputs
        from specdec.cli.loading import load_engine

        engine = load_engine(self._flags, checkpoint, self.options)

        def decode(preprocessor: "Preprocessor", inputs: list[Input]) -> Iterator["Result"]:
            bar.total = (bar.total or 0) + len(inputs)
            for result in decode_inputs(engine, preprocessor, inputs, lambda *_: bar.update()):
                self._tokens += len(result.token_ids)
                self._passes += result.passes
                yield result

        began = time.perf_counter()
        with progress_bar(0, unit) as bar:
            result = work(decode)
        self._seconds = time.perf_counter() - began
        return result

    def write(self, result: "DocumentResult", encode: Callable[[str], bytes]) -> None:
        try:
            data = encode(result.text)
        except UnicodeEncodeError as error:
            lacking = error.object[error.start]
            logger.warning("%s has no %r, so the output is in UTF-8", self.encoding, lacking)
            data = result.text.encode()
        flags, tally = self._flags, WarningTally()
        with LineWriter(flags.output) as writer:
            writer.write_bytes(data)
        for passage in result.flagged:
            tally.add(passage.line, passage.warnings)
        tally.show()
        # The report comes last, so that a failure to write it costs nothing else.
        if flags.report is not None:
            report = {"format_version": REPORT_VERSION, "flagged": [*map(asdict, result.flagged)]}
            with LineWriter(flags.report) as writer:
                writer.write(json.dumps(report, ensure_ascii=False, indent=2))
        print(f"specdec: {', '.join(self._figures(len(result.flagged)))}", file=sys.stderr)

    def _figures(self, flagged: int) -> Iterator[str]:
        yield f"{self._tokens} tokens"
        if self._passes:
            yield f"{self._tokens / self._passes:.2f} tokens per pass"
            yield f"{self._tokens / self._seconds:.1f} tokens per second"
        if flagged:
            advice = " (see --report)" * (self._flags.report is None)
            yield f"{flagged} passage{'s' * (flagged > 1)} to look at{advice}"
        if self.options.is_random:
            yield f"sampled with --seed {self.options.seed}"
        if self.options.lossy_rule:
            yield f"{self.options.lossy_rule} (lossy)"
