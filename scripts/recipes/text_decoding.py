"""Decode raw text with a Hugging Face verifier, and log it as fairseq-generate would."""

import argparse
import hashlib
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from subwords import corpus_file

import specdec
from specdec.cli import flags as shared
from specdec.evaluation.harness import Measurement, in_groups
from specdec.evaluation.harness.ours import timed
from specdec.io.reading import LineReader
from specdec.io.writing import LineWriter


@dataclass(frozen=True)
class TextSplit:
    name: str
    # The model, flags of `specdec generate`, and last of all the file of sources.
    flags: list[str]
    examples: int
    digest: str

    @classmethod
    def open(cls, name: str, flags: list[str], corpus: Path, language: str) -> "TextSplit":
        return cls._of(name, flags, corpus_file(corpus, f"{name}.{language}"))

    @classmethod
    def _of(cls, name: str, flags: list[str], file: Path) -> "TextSplit":
        lines = _lines(str(file))
        digest = hashlib.sha256("\n".join(lines).encode()).hexdigest()
        return cls(name, [*flags, "-i", str(file)], len(lines), digest)

    def sample(self, most: int, folder: Path) -> "TextSplit":
        """Write evenly spaced sources to a file of their own."""
        folder.mkdir(parents=True, exist_ok=True)
        with LineWriter(str(file := folder / "sources")) as writer:
            for line in _lines(self.flags[-1])[:: math.ceil(self.examples / most)]:
                writer.write(line)
        return self._of("sample", self.flags[:-2], file)


def decode(words: list[str], on_warm: Callable[[], None]) -> tuple[Measurement, bool]:
    """Print one shard's log. Returns what it cost, and whether it ran on a GPU."""
    parser = argparse.ArgumentParser("specdec generate")
    shared.add_model_name(parser)
    parser.add_argument("-i", dest="input")
    shared.add_generation_flags(parser)
    for name in ("--distributed-world-size", "--distributed-rank"):
        parser.add_argument(name, type=int)
    flags = parser.parse_args(words)
    options, hardware = shared.checked_options(flags), ("device", "dtype", "threads", "revision")
    named = {name: getattr(flags, name) for name in hardware}
    generator, total = specdec.load(flags.model, drafter=flags.drafter, **named), Measurement()

    def submitted(texts: list[str]) -> Callable[[], list[specdec.Result]]:
        return partial(list, generator.submit(texts, options, cuts=True))

    batches = in_groups(list(enumerate(_lines(flags.input))), flags.batch_size)
    for batch in batches[flags.distributed_rank :: flags.distributed_world_size]:
        prepare = partial(submitted, [text for _, text in batch])
        if not total.turn_seconds:
            prepare()()
            on_warm()
        results, cost = timed(generator, prepare)
        cost.accepted_lengths = [result.accepted_lengths for result in results]
        total.add(cost)
        for (number, source), result in zip(batch, results, strict=True):
            print(*_entries(number, source, result), sep="\n")
    return total, generator.backend.device.type == "cuda"


def _entries(number: int, source: str, result: specdec.Result) -> Iterator[str]:
    yield f"S-{number}\t{source}"
    for kind in "HD":
        yield f"{kind}-{number}\t{result.score}\t{' '.join(result.text.splitlines())}"
    yield f"P-{number}\t{' '.join(f'{each:.4f}' for each in result.log_probs)}"
    yield f"I-{number}\t{result.passes}"


def _lines(path: str) -> list[str]:
    with LineReader(path) as reader:
        return [line for _, line in reader]
