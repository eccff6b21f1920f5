"""Decode a corpus part by part, in one process or as one of several under torchrun."""

from collections.abc import Callable, Sequence
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from specdec.api import Generator
from specdec.errors import option, out_of_memory_advice, unlogged
from specdec.job import Job, Progress
from specdec.loaders.fairseq.data_bin import digest
from specdec.loaders.identity import VerifierIdentity
from specdec.options import Options
from specdec.resuming.description import describe_decoding
from specdec.resuming.parts import Part
from specdec.training.distillation.corpora import Corpus
from specdec.training.distillation.folder import KEEPS_STATES, DistillationFolder
from specdec.training.distillation.states import check_room_for_states

# The size of the states is estimated from this many lines.
_SAMPLED_LINES = 256


class Distillation:
    """Decodes a corpus into a folder. Raises SpecDecError if the options do not suit the model."""

    def __init__(self, generator: Generator, corpus: Corpus, options: Options) -> None:
        self._generator, self._corpus, self._options = generator, corpus, options
        self._rules = generator.logit_rules(options)

    def open_folder(
        self, path: Path, part_size: int, drafter: str, **settings: Any
    ) -> DistillationFolder:
        """`settings` are for `describe_decoding`: what else decides the data."""
        checkpoint, corpus = self._generator.checkpoint, self._corpus
        run = describe_decoding(checkpoint, self._options, drafter, **settings) | {
            "dictionary": digest(corpus.dictionaries),
            "input": {name: [len(split), split.digest] for name, split in corpus.splits.items()},
            "direction": corpus.languages,
        }
        if KEEPS_STATES in run:
            check_room_for_states(path, self._expected_tokens(), checkpoint.config.width)
        teacher = {
            "verifier": asdict(VerifierIdentity.of(checkpoint)),
            "start_token": self._rules.start_token,
        }
        return DistillationFolder(path, corpus, run, part_size, teacher)

    def decode(
        self, folder: DistillationFolder, parts: Sequence[Part], on_example: Callable[[], object]
    ) -> None:
        progress, keeps_states = Progress(lambda _: on_example()), folder.keeps_states
        job = self._generator.submit(
            [], self._options, progress, cuts=True, keeps_states=keeps_states
        )
        for split, group in groupby(parts, key=lambda part: part.split):
            split_parts = list(group)
            by_part = self._corpus.splits[split].inputs([part.examples for part in split_parts])
            for part, inputs in zip(split_parts, by_part, strict=True):
                self._decode_part(folder, part, job.with_inputs(inputs))

    def _decode_part(self, folder: DistillationFolder, part: Part, job: Job) -> None:
        eos, pairs = [self._rules.eos_tokens[0]], {}
        with (
            folder.states_writer(part) as write_states,
            out_of_memory_advice(f"lower {option('max_source_tokens')}"),
        ):
            # Write each example's states as it finishes: a whole part's may not fit in memory.
            for finished in job.as_finished():
                source, outputs = finished.source.tokens, finished.outputs
                if write_states and outputs[0].states is not None:
                    write_states(finished.index, outputs[0].states)
                # A blank line stays in the data, as two bare EOS tokens.
                pairs[finished.index] = [(source or eos, each.tokens or eos) for each in outputs]
        folder.save(part, [pair for index in sorted(pairs) for pair in pairs[index]])

    def _expected_tokens(self) -> int:
        """Estimate the tokens in all sources and outputs, taking outputs as long as sources."""
        splits = self._corpus.splits
        [inputs] = splits["train"].inputs([range(min(len(splits["train"]), _SAMPLED_LINES))])
        with unlogged():  # these lines give their warnings when they are decoded
            lengths = [len(s.tokens) for s in self._generator.tokenize(inputs, self._options, True)]
        tokens = sum(length + min(length, self._rules.max_new_tokens) for length in lengths)
        return tokens * sum(map(len, splits.values())) // len(lengths)
