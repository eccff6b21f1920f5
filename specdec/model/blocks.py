"""The new tokens of a pass, and the positions and mask that follow from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch

from specdec.model.ragged import Ragged


@dataclass
class Block:
    """One slot's new tokens. A draft's are a tree whose root, at index 0, follows the cache."""

    slot: int
    tokens: list[int]
    # For each token, the cells past the slot's length that lead to it, its own last. A draft's
    # token has the cell of its index. Beam search picks cells, and leaves tokens in them.
    paths: list[list[int]]

    @classmethod
    def chain(cls, slot: int, tokens: Sequence[int]) -> "Block":
        return cls(slot, list(tokens), [list(range(end + 1)) for end in range(len(tokens))])

    def add(self, token: int, parent: int) -> int:
        """Hang a token under the one at index `parent`, and return its index."""
        index = len(self.tokens)
        self.tokens.append(token)
        self.paths.append([*self.paths[parent], index])
        return index

    def tokens_after_root(self, index: int) -> list[int]:
        """The tokens on the way from the root to the one at `index`, the root left out."""
        return [self.tokens[step] for step in self.paths[index][1:]]


def cells_needed(blocks: Sequence[Block], cached: Mapping[int, int]) -> int:
    return max(cached[block.slot] + max(map(max, block.paths)) + 1 for block in blocks)


def tokens_and_positions(
    blocks: Sequence[Block], cached: Mapping[int, int]
) -> tuple[torch.Tensor, torch.Tensor]:
    """[tokens] each, on the CPU."""
    tokens = [token for block in blocks for token in block.tokens]
    positions = [cached[block.slot] + len(path) - 1 for block in blocks for path in block.paths]
    return torch.from_numpy(np.array(tokens)), torch.from_numpy(np.array(positions))


class PassInputs:
    """Blocks, in rising order of slot, as tensors. The rows are the slots from first to last."""

    def __init__(
        self, blocks: Sequence[Block], cached: Mapping[int, int], device: torch.device
    ) -> None:
        self.slots = slice(blocks[0].slot, blocks[-1].slot + 1)
        self.key_count = cells_needed(blocks, cached)
        sizes = {block.slot: len(block.tokens) for block in blocks}
        self.sizes = [sizes.get(slot, 0) for slot in range(self.slots.start, self.slots.stop)]
        self.layout = Ragged(self.sizes, device)

        rows, longest = self.layout.shape
        visible = np.zeros((rows, longest, self.key_count), dtype=bool)
        visible[:, :, 0] = True  # padding must see something too, or its softmax is 0/0
        key_positions = np.tile(np.arange(self.key_count), (rows, 1))
        flat = []
        for block in blocks:
            row, start = block.slot - self.slots.start, cached[block.slot]
            visible[row, : len(block.tokens), 0] = False
            visible[row, :, :start] = True
            for index, (token, path) in enumerate(zip(block.tokens, block.paths, strict=True)):
                position = start + len(path) - 1
                visible[row, index, start:][path] = True
                key_positions[row, start:][path] = range(start, position + 1)
                flat.append((token, position, start + path[-1]))

        # [tokens] each. In a tree, a token's position differs from its cell in the cache.
        self.tokens, self.positions, self.cells = torch.tensor(flat, device=device).unbind(1)
        # [rows, keys] and [rows, longest, keys]
        self.key_positions = torch.from_numpy(key_positions).to(device)
        self.visible = torch.from_numpy(visible).to(device)
