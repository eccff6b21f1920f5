"""Decode a corpus part by part, in one process or as one of several under torchrun."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import groupby
from pathlib import Path
from typing import Any

from specdec.decoding.loop import Loop
from specdec.engine.prepare import Prepared, Preparer
from specdec.errors import out_of_memory_advice
from specdec.loaders.fairseq.dictionary import digest
from specdec.loaders.opening import AnyCheckpoint, fairseq_file
from specdec.options import Options, flag
from specdec.training.distillation.corpora import Corpus, file_digest
from specdec.training.distillation.folder import DistillationFolder, Part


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

    def share(self, parts: Sequence[Part]) -> Sequence[Part]:
        return parts[self.rank :: self.world_size]


def describe_run(
    checkpoint: AnyCheckpoint, corpus: Corpus, options: Options, drafter: str, **settings: Any
) -> dict[str, Any]:
    """All that decides the outputs, by the names that an error would give it."""
    named = {field.name: getattr(options, field.name) for field in fields(options)} | settings
    del named["batch_size"]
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


def distill_parts(
    parts: Sequence[Part],
    corpus: Corpus,
    folder: DistillationFolder,
    preparer: Preparer,
    loop: Loop,
    on_example: Callable[[], object],
) -> None:
    for split, group in groupby(parts, key=lambda part: part.split):
        split_parts = list(group)
        tasks = corpus.splits[split].tasks(preparer, [part.examples for part in split_parts])
        for part, part_tasks in zip(split_parts, tasks, strict=True):
            folder.save(part, _pairs(part_tasks, loop, preparer.rules.eos_tokens[0], on_example))


def _pairs(
    tasks: list[Prepared | None], loop: Loop, eos: int, on_example: Callable[[], object]
) -> list[tuple[list[int], list[int]]]:
    """Each source and its output. A blank line keeps its place, as two bare EOS tokens."""
    pairs = [([eos], [eos]) for _ in tasks]
    filled = [(place, task) for place, task in enumerate(tasks) if task]
    sources, rules = [task.source for _, task in filled], [task.rules for _, task in filled]
    with out_of_memory_advice("lower --batch-size or --max-source-tokens"):
        for row in loop.run(sources, rules):
            pairs[filled[row.index][0]] = (sources[row.index], row.tokens[1:])
            on_example()
    return pairs
