"""Make more sources to distill, as a drafter learns more from new text than from a repeat.

A spliced source begins as one training source, and goes on as another from a pair of tokens that
the two share. It needs no translation, because the verifier supplies that.
"""

import argparse
import random
import shutil
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

from specdec.loaders.fairseq.data_bin import Dictionary, TokenFile, write_token_file


def spliced(sources: Sequence[list[int]], rounds: int) -> Iterator[list[int]]:
    """In each round, every source gets another's end. None grows longer than the longest."""
    ends: dict[tuple[int, int], list[tuple[list[int], int]]] = defaultdict(list)
    for source in sources:
        for index, pair in enumerate(pairwise(source)):
            ends[pair].append((source, index))
    longest, draws = max(map(len, sources)), random.Random(0)
    for source in chain.from_iterable([sources] * rounds):
        # The last pair holds EOS, and a pair that occurs once leads nowhere else.
        pairs = enumerate(pairwise(source[:-1]))
        if joints := [(index, pair) for index, pair in pairs if len(ends[pair]) > 1]:
            index, pair = draws.choice(joints)
            other, start = draws.choice(ends[pair])
            if index + len(other) - start <= longest:
                source = source[:index] + other[start:]
        yield source


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a data-bin")
    parser.add_argument("output", type=Path, help="gets a copy, with the new sources as a shard")
    parser.add_argument("--language", required=True, help="of the sources")
    parser.add_argument("--rounds", type=int, required=True, help="new sources for each source")
    flags = parser.parse_args()

    shards = list(flags.data.glob(f"train*.{flags.language}.idx"))
    files = [TokenFile(shard.with_suffix("")) for shard in sorted(shards)]
    sources = [file[index] for file in files for index in range(len(file))]
    shutil.copytree(flags.data, flags.output, dirs_exist_ok=True, copy_function=shutil.copyfile)
    stem = flags.output / f"train{len(shards)}.{shards[0].stem.partition('.')[2]}"
    size = len(Dictionary.read(flags.data / f"dict.{flags.language}.txt"))
    write_token_file(stem, map(np.array, spliced(sources, flags.rounds)), size)


if __name__ == "__main__":
    main()
