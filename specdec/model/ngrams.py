"""How often each token followed each few tokens, as a trie in sorted arrays."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np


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
        """Tokens and counts for each ending of `output` that was seen, from the longest to none."""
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
