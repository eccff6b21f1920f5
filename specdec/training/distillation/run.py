"""Decode a corpus part by part, in one process or as one of several under torchrun."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specdec.decoding.loop import Loop
from specdec.engine.long_jobs.parts import Part
from specdec.engine.long_jobs.records import describe_decoding
from specdec.engine.prepare import Prepared, Preparer
from specdec.errors import out_of_memory_advice, unlogged
from specdec.loaders.fairseq.dictionary import digest
from specdec.loaders.identity import VerifierIdentity
from specdec.loaders.opening import AnyCheckpoint
from specdec.options import Options
from specdec.training.distillation.corpora import Corpus
from specdec.training.distillation.folder import KEEPS_STATES, DistillationFolder
from specdec.training.distillation.states import check_room_for_states

_ESTIMATED_FROM = 256


def describe_run(
    checkpoint: AnyCheckpoint, corpus: Corpus, options: Options, drafter: str, **settings: Any
) -> dict[str, Any]:
    return describe_decoding(checkpoint, options, drafter, **settings) | {
        "dictionary": digest(corpus.dictionaries),
        "input": {name: [len(split), split.digest] for name, split in corpus.splits.items()},
        "direction": corpus.languages,
    }


def open_folder(
    path: Path,
    checkpoint: AnyCheckpoint,
    corpus: Corpus,
    options: Options,
    run: dict[str, Any],
    part_size: int,
) -> DistillationFolder:
    """Checks first that the states will fit, if they are to be kept."""
    preparer, train = Preparer(checkpoint, options), corpus.splits["train"]
    if KEEPS_STATES in run:
        with unlogged():  # these lines give their warnings when they are decoded
            [tasks] = train.tasks(preparer, [range(min(len(train), _ESTIMATED_FROM))])
        # An output is taken to be as long as its source.
        lengths = [len(task.source) for task in tasks if task]
        tokens = sum(length + min(length, preparer.rules.max_new_tokens) for length in lengths)
        lines = sum(map(len, corpus.splits.values()))
        check_room_for_states(path, tokens * lines // len(tasks), checkpoint.config.width)
    maker = {
        "verifier": asdict(VerifierIdentity.of(checkpoint)),
        "start_token": preparer.row_rules().start_token,
    }
    return DistillationFolder(path, corpus, run, part_size, maker)


def distill_parts(
    parts: Sequence[Part],
    corpus: Corpus,
    folder: DistillationFolder,
    preparer: Preparer,
    loop: Loop,
    on_example: Callable[[], object],
) -> None:
    loop.keeps_states = folder.keeps_states
    for split, group in groupby(parts, key=lambda part: part.split):
        split_parts = list(group)
        tasks = corpus.splits[split].tasks(preparer, [part.examples for part in split_parts])
        for part, part_tasks in zip(split_parts, tasks, strict=True):
            with folder.states_writer(part) as write_states:
                pairs = _pairs(part_tasks, loop, preparer, write_states, on_example)
            folder.save(part, pairs)


def _pairs(
    tasks: list[Prepared | None],
    loop: Loop,
    preparer: Preparer,
    write_states: Callable[[int, Tensor], None] | None,
    on_example: Callable[[], object],
) -> list[tuple[list[int], list[int]]]:
    """Each source and output. A blank line keeps its place, as two bare EOS tokens."""
    eos, each = preparer.rules.eos_tokens[0], preparer.options.outputs_each
    pairs = [([eos], [eos])] * (len(tasks) * each)
    filled = [(place, task) for place, task in enumerate(tasks) if task]
    sources, rules = [task.source for _, task in filled], [task.rules for _, task in filled]
    with out_of_memory_advice("lower --max-source-tokens"):
        for row in loop.run(sources, rules):
            place = filled[row.index][0]
            pairs[place * each + row.sample] = (sources[row.index], row.tokens[1:])
            if write_states:
                write_states(place, torch.cat(row.kept_states))
            if not row.sample:
                on_example()
    return pairs
