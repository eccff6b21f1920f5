"""Decide how many lines there is time to distill, and pick them."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean

from specdec.api import Generator
from specdec.errors import SpecDecError, option, out_of_memory_advice, unlogged
from specdec.io.reading import Input, LineReader
from specdec.io.writing import LineWriter
from specdec.loaders.opening import AnyCheckpoint
from specdec.loaders.readable import is_blank
from specdec.options import Options
from specdec.preprocess import Source
from specdec.training.distillation.corpora import Lines, held_out_count

_DISTILLING_SHARE = 0.6
_PROBE_SHARE = 0.02
_FIRST_PROBE_LINES = 4
_MAX_HELD_OUT = 200
_LARGEST_BATCH, _BATCH_SOURCE_TOKENS = 64, 8192
# A killed run loses at most one part, so a part should take no longer than this.
_PART_SECONDS = 120
_LARGEST_PART = 4096
_MIN_OUTPUT_LIMIT = 128


@dataclass(frozen=True)
class Plan:
    # How many lines to distill, including any that are held out from them.
    lines: int
    seconds_a_line: float
    batch_size: int
    part_size: int
    max_new_tokens: int


class Text:
    """The lines of a file that are not blank. Lines are read on demand, and not kept."""

    def __init__(self, reader: LineReader, checkpoint: AnyCheckpoint) -> None:
        self._reader, self._checkpoint = reader, checkpoint
        self.name, self.digest = reader.name, Lines.of(reader).digest
        self.count = sum(1 for _ in self._lines())
        if not self.count:
            raise SpecDecError(f"{reader.name} has only blank lines")

    def evenly(self, count: int) -> Iterator[str]:
        """Yield `count` lines, spread evenly over the file, or all of them if it has fewer."""
        for index, line in enumerate(self._lines()):
            if (index + 1) * count // self.count > index * count // self.count:
                yield line

    def _lines(self) -> Iterator[str]:
        return (line for _, line in self._reader if not is_blank(self._checkpoint, line))


def make_plan(
    text: Text, generator: Generator, options: Options, seconds: float, processes: int
) -> Plan:
    """Time larger and larger samples of the text, until the next one would take too long."""
    with unlogged():
        lines = [Input("", line) for line in text.evenly(4 * _LARGEST_BATCH)]
        sources = [Source(each.tokens) for each in generator.tokenize(lines, options, cuts=True)]
        lengths, rules = [len(each.tokens) for each in sources], generator.logit_rules(options)
    fitting = min(max(int(_BATCH_SOURCE_TOKENS / fmean(lengths)), 1), _LARGEST_BATCH)
    # Cap the output length: an output that loops until the model's limit wastes time.
    ample = max(2 * max(lengths), rules.min_new_tokens + 1, _MIN_OUTPUT_LIMIT)
    limit = options.max_new_tokens or min(ample, rules.max_new_tokens)
    options = replace(options, batch_size=options.batch_size or fitting, max_new_tokens=limit)

    job, count = generator.submit([], options, cuts=True), _FIRST_PROBE_LINES
    while True:
        tried = sources[:: max(len(sources) // count, 1)][:count]
        began = time.monotonic()
        with out_of_memory_advice(f"lower {option('batch_size')} or {option('max_source_tokens')}"):
            list(job.with_inputs(tried).as_finished())
        taken = time.monotonic() - began
        if len(tried) == len(sources) or 4 * taken > _PROBE_SHARE * seconds:
            break
        count *= 4

    seconds_a_line = taken / len(tried) / processes
    affordable = max(int(_DISTILLING_SHARE * seconds / seconds_a_line), _FIRST_PROBE_LINES)
    total = min(affordable, text.count)
    part = min(_PART_SECONDS / (seconds_a_line * processes), total / processes, _LARGEST_PART)
    batch_size = job.batch_size  # lower, if memory ran out
    return Plan(total, seconds_a_line, batch_size, max(int(part), batch_size), limit)


def write_sample(text: Text, dev: Text | None, count: int, train: Path, valid: Path) -> None:
    """Write `count` lines of the text. The held-out lines come from `dev`, or from among them."""
    held_out = _MAX_HELD_OUT if dev else held_out_count(text.name, count, _MAX_HELD_OUT)
    with LineWriter(str(train)) as train_writer, LineWriter(str(valid)) as valid_writer:
        for index, line in enumerate(text.evenly(count)):
            is_held_out = dev is None and index * held_out % count < held_out
            (valid_writer if is_held_out else train_writer).write(line)
        for line in dev.evenly(min(held_out, count)) if dev else ():
            valid_writer.write(line)
