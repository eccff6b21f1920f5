"""Decode a corpus part by part, in one process or as one of several under torchrun."""

import os
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, fields, replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specdec.decoding.loop import Loop
from specdec.engine.models import choose_device
from specdec.engine.prepare import Prepared, Preparer
from specdec.errors import out_of_memory_advice, unlogged
from specdec.loaders.fairseq.dictionary import digest
from specdec.loaders.identity import VerifierIdentity
from specdec.loaders.opening import AnyCheckpoint, fairseq_file
from specdec.options import BATCHING, Options, flag
from specdec.training.distillation.corpora import Corpus, file_digest
from specdec.training.distillation.folder import KEEPS_STATES, DistillationFolder, Part
from specdec.training.distillation.states import check_room_for_states

_ESTIMATED_FROM = 256


@dataclass(frozen=True)
class Shard:
    """This process's share of the work. The processes meet in the file system only."""

    rank: int
    world_size: int
    local_rank: int

    @classmethod
    def from_environment(cls) -> "Shard":
        defaults = {"RANK": 0, "WORLD_SIZE": 1, "LOCAL_RANK": 0}
        return cls(*(int(os.environ.get(name, default)) for name, default in defaults.items()))

    def device(self, name: str | None, dtype: str = "float32") -> torch.device:
        """With no index given, each process of a machine takes a GPU of its own."""
        device = choose_device(name, dtype)
        if device.type == "cuda" and device.index is None:
            return choose_device(f"cuda:{self.local_rank}")
        return device

    def share(self, parts: Sequence[Part]) -> Sequence[Part]:
        return parts[self.rank :: self.world_size]


def describe_run(
    checkpoint: AnyCheckpoint, corpus: Corpus, options: Options, drafter: str, **settings: Any
) -> dict[str, Any]:
    """All that decides the outputs, by the names that an error would give it."""
    named = {field.name: getattr(options, field.name) for field in fields(options)} | settings
    named = {name: value for name, value in named.items() if name not in BATCHING}
    if options.beta == 1:  # drafts change nothing but the time
        del named["block_size"]
    else:
        file: Path | None = fairseq_file(drafter)
        named["drafter"] = file_digest([file]) if file else drafter
    return {
        "model": file_digest(checkpoint.files()),
        "dictionary": digest(corpus.dictionaries),
        "input": {name: [len(split), split.digest] for name, split in corpus.splits.items()},
        "direction": corpus.languages,
        **{flag(name): value for name, value in named.items() if value is not None},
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
    eos = preparer.rules.eos_tokens[0]
    for split, group in groupby(parts, key=lambda part: part.split):
        split_parts = list(group)
        tasks = corpus.splits[split].tasks(preparer, [part.examples for part in split_parts])
        for part, part_tasks in zip(split_parts, tasks, strict=True):
            with folder.states_writer(part) as write_states:
                pairs = _pairs(part_tasks, loop, eos, write_states, on_example)
            folder.save(part, pairs)


def _pairs(
    tasks: list[Prepared | None],
    loop: Loop,
    eos: int,
    write_states: Callable[[int, Tensor], None] | None,
    on_example: Callable[[], object],
) -> list[tuple[list[int], list[int]]]:
    """Each source and its output. A blank line keeps its place, as two bare EOS tokens."""
    pairs = [([eos], [eos]) for _ in tasks]
    filled = [(place, task) for place, task in enumerate(tasks) if task]
    sources, rules = [task.source for _, task in filled], [task.rules for _, task in filled]
    with out_of_memory_advice("lower --batch-size or --max-source-tokens"):
        for row in replace(loop, keeps_states=bool(write_states)).run(sources, rules):
            place = filled[row.index][0]
            pairs[place] = (sources[row.index], row.tokens[1:])
            if write_states:
                write_states(place, torch.cat(row.kept_states))
            on_example()
    return pairs
