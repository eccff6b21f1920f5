"""Decode a corpus part by part, in one process or as one of several under torchrun."""

from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, replace
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor

from specdec.decoding.request import Request
from specdec.engine.engine import Engine
from specdec.errors import out_of_memory_advice, unlogged
from specdec.io.parts import Part
from specdec.loaders.fairseq.data_bin import digest
from specdec.loaders.identity import VerifierIdentity, describe_decoding
from specdec.loaders.opening import AnyCheckpoint
from specdec.options import Options
from specdec.preprocess import Preprocessor
from specdec.training.distillation.corpora import Corpus
from specdec.training.distillation.folder import KEEPS_STATES, DistillationFolder
from specdec.training.distillation.states import check_room_for_states

# The size of the states is estimated from this many lines.
_SAMPLED_LINES = 256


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
    """Open the output folder. If states are to be stored, first check that the disk has room."""
    preprocessor, train = Preprocessor(checkpoint, options, cuts=True), corpus.splits["train"]
    if KEEPS_STATES in run:
        with unlogged():  # these lines give their warnings when they are decoded
            [requests] = train.requests(preprocessor, [range(min(len(train), _SAMPLED_LINES))])
        # Assume that each output is as long as its source.
        lengths = [len(request.source) for request in requests]
        tokens = sum(length + min(length, preprocessor.rules.max_new_tokens) for length in lengths)
        lines = sum(map(len, corpus.splits.values()))
        check_room_for_states(path, tokens * lines // len(requests), checkpoint.config.width)
    teacher = {
        "verifier": asdict(VerifierIdentity.of(checkpoint)),
        "start_token": preprocessor.default_rules().start_token,
    }
    return DistillationFolder(path, corpus, run, part_size, teacher)


def distill_parts(
    parts: Sequence[Part],
    corpus: Corpus,
    folder: DistillationFolder,
    preprocessor: Preprocessor,
    engine: Engine,
    on_example: Callable[[], object],
) -> None:
    preprocessor.settings = replace(preprocessor.settings, keeps_states=folder.keeps_states)
    eos = [preprocessor.rules.eos_tokens[0]]
    for split, group in groupby(parts, key=lambda part: part.split):
        split_parts = list(group)
        by_part = corpus.splits[split].requests(preprocessor, [p.examples for p in split_parts])
        for part, requests in zip(split_parts, by_part, strict=True):
            with folder.states_writer(part) as write_states:
                _decode(engine, requests, write_states, on_example)
            # A blank line stays in the data, as two bare EOS tokens.
            pairs = [(r.source or eos, each.tokens or eos) for r in requests for each in r.outputs]
            folder.save(part, pairs)


def _decode(
    engine: Engine,
    requests: list[Request],
    write_states: Callable[[int, Tensor], None] | None,
    on_example: Callable[[], object],
) -> None:
    indices = {request: index for index, request in enumerate(requests)}
    with (
        out_of_memory_advice("lower --max-source-tokens"),
        closing(engine.run(requests)) as finished,
    ):
        for request in finished:
            request.check()
            if write_states and (states := request.outputs[0].states) is not None:
                write_states(indices[request], states)
                # Free the states now: those of a whole part may not fit in memory.
                request.outputs = [request.outputs[0]._replace(states=None)]
            on_example()
