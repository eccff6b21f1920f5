"""How a pass's tokens are laid out: the one format of a draft, and its masks and padding."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor


def bucket(size: int, least: int = 1) -> int:
    """The next power of two, so that a few shapes serve all passes."""
    return max(1 << (size - 1).bit_length(), least)


def to_device(
    values: Sequence | np.ndarray, device: torch.device, dtype: type = np.int64
) -> Tensor:
    """Without waiting for the device."""
    tensor = torch.from_numpy(np.asarray(values, dtype))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class Ragged:
    """Converts between flat [tokens, ...] and padded [rows, longest, ...] tensors."""

    def __init__(self, lengths: Sequence[int], device: torch.device) -> None:
        self.shape = (len(lengths), max(lengths))
        self.is_full = min(lengths) == max(lengths)
        # [tokens] each: where the flat tokens lie in the padded tensor.
        if self.is_full:  # made on the device, as a CUDA graph needs
            indices = torch.arange(math.prod(self.shape), device=device)
            longest = max(self.shape[1], 1)
            self.rows, self.columns = indices // longest, indices % longest
        else:
            filled = np.arange(max(lengths)) < np.array(lengths)[:, None]
            self.rows, self.columns = to_device(filled.nonzero(), device).unbind()

    def pad(self, flat: Tensor) -> Tensor:
        if self.is_full:
            return flat.view(*self.shape, *flat.shape[1:])
        padded = flat.new_zeros(*self.shape, *flat.shape[1:])
        padded[self.rows, self.columns] = flat
        return padded

    def unpad(self, padded: Tensor) -> Tensor:
        return padded.flatten(0, 1) if self.is_full else padded[self.rows, self.columns]


def padding_bias(lengths: Sequence[int], like: Tensor) -> Tensor | None:
    """Hides each row's padding from attention: [rows, 1, 1, longest], or None if there is none."""
    if min(lengths) == max(lengths):
        return None
    return bias_past(torch.tensor(lengths, device=like.device), max(lengths), like.dtype)


def bias_past(lengths: Tensor, keys: int, dtype: torch.dtype) -> Tensor:
    """The same from [rows] lengths: [rows, 1, 1, keys]."""
    visible = torch.arange(keys, device=lengths.device) < lengths[:, None]
    return hide_unless(visible, dtype)[:, None, None]


def hide_unless(visible: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)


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


def cells_needed(blocks: Sequence[Block], cached: Mapping[int, int]) -> int:
    return max(cached[block.slot] + block.cells for block in blocks)


def tokens_and_positions(
    blocks: Sequence[Block], cached: Mapping[int, int], device: torch.device
) -> tuple[Tensor, Tensor]:
    """[tokens] each."""
    tokens = [token for block in blocks for token in block.tokens]
    positions = [cached[block.slot] + len(path) - 1 for block in blocks for path in block.paths]
    both = torch.from_numpy(np.array([tokens, positions])).to(device)
    return both[0], both[1]


def ancestors_of(blocks: Sequence[Block], size: int) -> np.ndarray:
    """[blocks, size, cells]: whether each cell is on each token's path."""
    cells = max(size, *(block.cells for block in blocks))
    ancestors = np.zeros((len(blocks), size, cells), bool)
    for own, block in zip(ancestors, blocks, strict=True):
        own[len(block.paths) :, 0] = True  # padding must see something too, or its softmax is 0/0
        for token, path in zip(own, block.paths, strict=False):
            token[path] = True
    return ancestors
