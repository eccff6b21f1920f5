"""Decide how many lines there is time to distill, and pick them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from statistics import fmean

import numpy as np
import torch

from specdec.api import Generator
from specdec.errors import option, out_of_memory_advice, unlogged
from specdec.evaluation.harness.ours import timed
from specdec.io.reading import Input
from specdec.io.writing import LineWriter
from specdec.job import Finished, Job
from specdec.options import Options
from specdec.preprocess import Source
from specdec.training.attached.examples import Examples
from specdec.training.distillation.corpora import held_out_count
from specdec.training.pipeline.text import Text
from specdec.training.pipeline.trial import COUNTED_LINES, ENOUGH_LINES

_LEAST_DISTILLING_SHARE, _MOST_DISTILLING_SHARE = 0.25, 0.7
# The best number of epochs, where distilling a line costs as much as training on it once.
_EPOCHS_AT_EQUAL_COST = 1.6
# A sample that takes longer than this share of the run, or these seconds, is the last.
_PROBE_SHARE, _LONGEST_PROBE = 0.008, 10
_FIRST_PROBE_LINES = 4
_LARGEST_BATCH, _BATCH_SOURCE_TOKENS = 64, 8192
# A killed run loses at most one part, so a part should take about this long.
_PART_SECONDS = 60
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


def fastest_dtype(generator: Generator) -> str:
    """In int8 a CPU distills several times as much, and the drafter serves any precision."""
    return "int8" if generator.backend.library and not generator.is_tiny else "float32"


def distilling_share(distilling: float, training: float) -> float:
    """From a line's seconds in each stage. Dearer lines are fewer, and are seen more often."""
    epochs = _EPOCHS_AT_EQUAL_COST * math.sqrt(distilling / training)
    share = distilling / (distilling + epochs * training)
    return min(max(share, _LEAST_DISTILLING_SHARE), _MOST_DISTILLING_SHARE)


def make_plan(
    text: Text,
    generator: Generator,
    options: Options,
    seconds: float,
    processes: int,
    time_training: Callable[[Examples], float],
) -> Plan:
    """Time larger and larger samples of the text, until the next one would take too long.

    `time_training` gives the seconds that a process takes to train once on an example.
    """
    with unlogged():
        lines = [Input("", line) for line in text.evenly(4 * _LARGEST_BATCH)]
        sources = [Source(each.tokens) for each in generator.tokenize(lines, options, cuts=True)]
        lengths, rules = [len(each.tokens) for each in sources], generator.logit_rules(options)
    fitting = min(max(int(_BATCH_SOURCE_TOKENS / fmean(lengths)), 1), _LARGEST_BATCH)
    # Cap the output length: an output that loops until the model's limit wastes time.
    ample = max(2 * max(lengths), rules.min_new_tokens + 1, _MIN_OUTPUT_LIMIT)
    limit = options.max_new_tokens or min(ample, rules.max_new_tokens)
    options = replace(options, batch_size=options.batch_size or fitting, max_new_tokens=limit)

    job, count = generator.submit([], options, cuts=True, keeps_states=True), _FIRST_PROBE_LINES
    while True:
        tried = sources[:: max(len(sources) // count, 1)][:count]
        with out_of_memory_advice(f"lower {option('batch_size')} or {option('max_source_tokens')}"):
            finished, taken = _timed_probe(generator, job, tried)
        if len(tried) == len(sources) or taken > min(_PROBE_SHARE * seconds, _LONGEST_PROBE):
            break
        count *= 4

    one_line, share = taken / len(tried), _LEAST_DISTILLING_SHARE
    if text.count * one_line / processes > share * seconds:
        share = distilling_share(one_line, time_training(_examples_of(finished)))
    total = min(max(int(share * seconds * processes / one_line), _FIRST_PROBE_LINES), text.count)
    part = min(_PART_SECONDS / one_line, total / processes, _LARGEST_PART)
    # The batch size is lower now, if memory ran out.
    return Plan(total, one_line / processes, job.batch_size, math.ceil(part), limit)


def _timed_probe(
    generator: Generator, job: Job, sources: Sequence[Source]
) -> tuple[list[Finished], float]:
    """The seconds leave out a GPU's compiling and recording, which take as long as many lines."""
    finished, cost = timed(generator, lambda: lambda: list(job.with_inputs(sources).as_finished()))
    return finished, cost.seconds


def _examples_of(finished: Sequence[Finished]) -> Examples:
    sources = [torch.tensor(each.source.tokens) for each in finished]
    targets = [torch.tensor(each.outputs[0].tokens) for each in finished]
    states = [torch.as_tensor(each.outputs[0].states).cpu() for each in finished]
    return Examples(
        np.array(list(map(len, sources))),
        np.array(list(map(len, targets))),
        lambda index: (sources[index], targets[index]),
        lambda index, _: states[index],
    )


def write_sample(text: Text, dev: Text | None, count: int, train: Path, valid: Path) -> None:
    """Write `count` lines of the text. The held-out lines come from `dev`, or from among them."""
    lines = text.evenly(count)
    # One line in 20, but enough for a sound figure as long as that leaves most for training.
    wanted = max(min(len(lines) // 20, COUNTED_LINES), min(len(lines) // 4, ENOUGH_LINES))
    if dev:
        held_out = dev.evenly(max(wanted, ENOUGH_LINES))
    else:
        wanted = max(wanted, held_out_count(text.name, len(lines), 1))
        is_held_out = [index * wanted % len(lines) < wanted for index in range(len(lines))]
        held_out = list(compress(lines, is_held_out))
        lines = [line for line, is_held in zip(lines, is_held_out, strict=True) if not is_held]
    for path, own in ((train, lines), (valid, held_out)):
        with LineWriter(str(path)) as writer:
            writer.write("\n".join(own))
