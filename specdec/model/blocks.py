"""How a pass's tokens are laid out: the one format of a draft, and its padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import torch
from torch import Tensor


def bucket(size: int, least: int = 1) -> int:
    """The next power of two, so that a few shapes serve all passes."""
    return max(1 << (size - 1).bit_length(), least)


def on_host(values: Sequence | np.ndarray, dtype: type = np.int64) -> Tensor:
    return torch.from_numpy(np.asarray(values, dtype))


def to_device(
    values: Sequence | np.ndarray, device: torch.device, dtype: type = np.int64
) -> Tensor:
    """Without waiting for the device."""
    tensor = on_host(values, dtype)
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


class Ragged:
    """Converts between flat [tokens, ...] and padded [rows, longest, ...] tensors."""

    def __init__(
        self, sizes: Sequence[int], device: torch.device, lengths: Tensor | None = None
    ) -> None:
        """`lengths` is [rows]: how many of each row's tokens are real, if not all of them are."""
        self.sizes, self.device, self._lengths = sizes, device, lengths
        self.shape = (len(sizes), max(sizes))
        self.is_full = min(sizes) == self.shape[1]

    @property
    def lengths(self) -> Tensor | None:
        """[rows], or None if the padded tensor holds no padding."""
        if self._lengths is None and not self.is_full:
            self._lengths = to_device(self.sizes, self.device)
        return self._lengths

    @cached_property
    def rows(self) -> Tensor:
        """[tokens]: the row of each flat token."""
        if self.is_full:  # made on the device, as a CUDA graph needs
            rows = torch.arange(self.shape[0], device=self.device)
            return rows[:, None].expand(self.shape).flatten()
        return to_device(np.arange(self.shape[0]).repeat(self.sizes), self.device)

    @cached_property
    def columns(self) -> Tensor:
        """[tokens]: each flat token's place in its row."""
        if self.is_full:
            return torch.arange(self.shape[1], device=self.device).expand(self.shape).flatten()
        return to_device([column for size in self.sizes for column in range(size)], self.device)

    def pad(self, flat: Tensor) -> Tensor:
        if self.is_full:
            return flat.view(*self.shape, *flat.shape[1:])
        padded = flat.new_zeros(*self.shape, *flat.shape[1:])
        padded[self.rows, self.columns] = flat
        return padded

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1) if self.is_full else padded[self.rows, self.columns]


@dataclass(slots=True)
class Block:
    """The tokens that one pass reads for one request: its newest token, then its draft.

    They form a tree, stored flat with each parent before its children. Say that the output ends in
    "Das", and the drafter guesses "Haus ist" or "Heim":

        index         0      1       2          3
        tokens        Das    Haus    ist        Heim
        parents       -1     0       1          0
        path_probs    1      0.7     0.6        0.2
        paths         [0]    [0, 1]  [0, 1, 2]  [0, 3]

    A pass lays its blocks end to end. Each token attends to its request's cache and to the tokens
    on its own path (tree attention).
    """

    slot: int
    tokens: list[int]
    parents: list[int]
    # The drafter's estimate that the token is accepted, with all before it on its path.
    path_probs: list[float]
    # The cache cells of the token's ancestors and its own, counted from the slot's length. In a
    # draft, a token's cell is its index. Beam search assigns cells itself, and has no other fields.
    paths: list[list[int]]
    # Under sampling, by index: the [vocabulary] distribution that the next token was drawn from.
    distributions: dict[int, Tensor] = field(default_factory=dict)

    @classmethod
    def root(cls, slot: int, token: int) -> "Block":
        """A block with no draft."""
        return cls(slot, [token], [-1], [1.0], [[0]])

    @classmethod
    def chain(cls, slot: int, tokens: Sequence[int]) -> "Block":
        """Tokens that are known to follow one another."""
        count = len(tokens)
        paths = [list(range(end + 1)) for end in range(count)]
        return cls(slot, list(tokens), list(range(-1, count - 1)), [1.0] * count, paths)

    def add(self, token: int, parent: int, path_prob: float) -> int:
        """Add a token under the one at index `parent`, and return its index."""
        index = len(self.tokens)
        self.tokens.append(token)
        self.parents.append(parent)
        self.path_probs.append(path_prob)
        self.paths.append([*self.paths[parent], index])
        return index

    def draft_to(self, index: int) -> list[int]:
        """The draft tokens on the path to the one at `index`, itself included."""
        return [self.tokens[step] for step in self.paths[index][1:]]

    @property
    def cells(self) -> int:
        """How many of the cache's cells its paths reach, past those that are committed."""
        return max(map(max, self.paths)) + 1


def tokens_and_positions(
    blocks: Sequence[Block], cached: Mapping[int, int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """[tokens] each."""
    tokens = [token for block in blocks for token in block.tokens]
    positions = [cached[block.slot] + len(path) - 1 for block in blocks for path in block.paths]
    both = torch.from_numpy(np.array([tokens, positions])).to(device)
    return both[0], both[1]


def ancestors_of(blocks: Sequence[Block], size: int, cells: int) -> np.ndarray:
    """[blocks, size, cells]: whether each cell is on each token's path."""
    ancestors = np.zeros((len(blocks), size, cells), bool)
    ancestors[:, :, 0] = True  # padding sees the root, as its softmax would be 0/0 otherwise
    ancestors.flat[
        [
            (row * size + token) * cells + cell
            for row, block in enumerate(blocks)
            for token, path in enumerate(block.paths)
            for cell in path
        ]
    ] = True
    return ancestors
