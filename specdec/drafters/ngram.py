"""The n-gram drafter (Leviathan et al. 2023): counting n-grams, storing them and drafting.

Its drafts are seldom right, but they cost almost nothing.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from specdec.decoding.drafting import Description, NewProposer, Proposer, Row
from specdec.drafters.trees import Chain
from specdec.errors import check_format, failing_as
from specdec.loaders.tensors import refuse_unread
from specdec.model.blocks import Block

FORMAT, FORMAT_VERSION = "specdec-ngrams", 1
# A safetensors file starts with a JSON header, so this many bytes are enough to recognise ours.
_HEADER_BYTES = 4096


@dataclass(frozen=True)
class Ngrams:
    """Level n holds the (n + 1)-grams, sorted by key.

    A key is `prefix * (vocab_size + 1) + last token`, where `prefix` is the index of the n-gram
    before that token in the level above, or 0. The token `vocab_size` stands for a line's start.
    """

    vocab_size: int
    keys: Sequence[np.ndarray]
    counts: Sequence[np.ndarray]

    @classmethod
    def count(cls, lines: Iterable[Sequence[int]], order: int, vocab_size: int) -> "Ngrams":
        tokens = np.fromiter((t for line in lines for t in (vocab_size, *line)), np.int32)
        # Where each occurrence of an n-gram ends, and the index of all but its last token.
        ends, prefixes = np.arange(len(tokens)), np.zeros(len(tokens), np.int64)
        keys, counts = [], []
        for _ in range(order):
            occurrences = prefixes * (vocab_size + 1) + tokens[ends]
            level, indices, times = np.unique(occurrences, return_inverse=True, return_counts=True)
            keys.append(level)
            counts.append(times)
            goes_on = np.append(tokens[1:], vocab_size)[ends] != vocab_size
            ends, prefixes = ends[goes_on] + 1, indices[goes_on]
        return cls(vocab_size, keys, counts)

    @property
    def lines(self) -> int:
        return int(self.counts[0][self.keys[0] == self.vocab_size].sum())

    def followers(self, output: Sequence[int]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The next tokens and their counts, for each known suffix of `output`, longest first."""
        line = [self.vocab_size, *output[-len(self.keys) :]]
        for length in reversed(range(min(len(line) + 1, len(self.keys)))):
            if (prefix := self._index(line[len(line) - length :])) is None:
                continue
            lowest = prefix * (self.vocab_size + 1)
            found = slice(*self.keys[length].searchsorted([lowest, lowest + self.vocab_size]))
            yield self.keys[length][found] - lowest, self.counts[length][found]

    def _index(self, ngram: Sequence[int]) -> int | None:
        index = 0
        for level, token in zip(self.keys, ngram, strict=False):
            key = index * (self.vocab_size + 1) + token
            index = int(level.searchsorted(key))
            if index == len(level) or level[index] != key:
                return None
        return index


class NgramDrafter(Proposer):
    def __init__(self, ngrams: Ngrams) -> None:
        self._ngrams = ngrams

    def draft(self, rows: Sequence[Row]) -> list[Block]:
        chains = [Chain(row) for row in rows]
        while growing := [c for c in chains if c.can_grow(c.row.threshold)]:
            Chain.grow(growing, torch.stack([self._next_scores(chain) for chain in growing]))
        return [chain.block for chain in chains]

    def _next_scores(self, chain: Chain) -> Tensor:
        """[vocabulary] log-probabilities, from the longest context with an allowed next token."""
        scores = torch.full([self._ngrams.vocab_size], -math.inf)
        for tokens, counts in self._ngrams.followers(chain.history[1:]):
            scores.numpy()[tokens] = np.log(counts / counts.sum())
            [scores] = Chain.scores([chain], scores[None])
            if scores.amax() > -math.inf:
                return scores
        return scores.zero_()


def serialized(ngrams: Ngrams, vocabulary: str) -> bytes:
    """`vocabulary` is the digest of the target's dictionary."""
    arrays = {f"keys.{level}": keys for level, keys in enumerate(ngrams.keys)}
    arrays |= {f"counts.{level}": counts for level, counts in enumerate(ngrams.counts)}
    header = {"format": FORMAT, "format_version": str(FORMAT_VERSION), "vocabulary": vocabulary}
    return safetensors.numpy.save(arrays, header)


@dataclass(frozen=True)
class StoredNgrams:
    name: str
    vocabulary: str

    @classmethod
    def find(cls, path: Path) -> "StoredNgrams | None":
        """Read the file's header, or return None if it is not an n-gram file."""
        with failing_as(f"cannot read {path}", OSError), path.open("rb") as file:
            if f'"format":"{FORMAT}"'.encode() not in file.read(_HEADER_BYTES):
                return None
        with failing_as(f"{path} is damaged", SafetensorError), safe_open(path, "np") as opened:
            header = opened.metadata()
        check_format(path, "n-gram", header.get("format_version"), str(FORMAT_VERSION))
        return cls(str(path), header.get("vocabulary", ""))

    def describe(self, vocab_size: int) -> Description:
        def load(_: object) -> NewProposer:
            ngrams = self.load(vocab_size)
            return lambda _: NgramDrafter(ngrams)

        return Description(self.name, load, samples=True)

    def load(self, vocab_size: int) -> Ngrams:
        with failing_as(f"{self.name} is damaged", SafetensorError, OSError, KeyError, ValueError):
            arrays = safetensors.numpy.load(Path(self.name).read_bytes())
            levels = range(max(len(arrays) // 2, 1))
            keys, counts = (
                [arrays.pop(f"{kind}.{n}") for n in levels] for kind in ("keys", "counts")
            )
            refuse_unread(self.name, arrays)
            if not all(map(_is_valid_level, keys, counts)):
                raise ValueError("its n-grams are out of order, or lack counts")
        return Ngrams(vocab_size, keys, counts)


def _is_valid_level(keys: np.ndarray, counts: np.ndarray) -> bool:
    alike = keys.ndim == 1 and keys.shape == counts.shape and keys.dtype == np.int64
    return alike and bool((np.diff(keys, prepend=-1) > 0).all() and (counts > 0).all())
