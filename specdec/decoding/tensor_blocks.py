"""A pass's blocks as tensors, and how a draft that is on the device gets into them."""

from collections.abc import Sequence
from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.kernels.fusion import fused
from specdec.model.attention import Ancestry
from specdec.model.blocks import Block, ancestors_of, on_host


class Trees(NamedTuple):
    """Blocks that are padded to [rows, size]. Padding repeats the root, and sees only the root."""

    tokens: Tensor
    # The root is its own parent.
    parents: Tensor
    # -1 for padding.
    path_probs: Tensor
    depths: Tensor
    # [rows, size, size]: whether the second token is on the path to the first.
    ancestors: Tensor
    # Each token's index in its block, and among the pass's flat states.
    indices: Tensor
    places: Tensor

    @classmethod
    def of(cls, blocks: Sequence[Block], sizes: Sequence[int]) -> "Trees":
        """On the host. `sizes` is how many flat states each block has, with its padding."""
        size, rows, path_probs = max(sizes), [], []
        indices = [*range(size)]
        for block, own, first in zip(blocks, sizes, accumulate(sizes, initial=0), strict=False):
            spare = size - len(block.tokens)
            # Padding repeats the root, as a token that the model never meets might overflow.
            tokens, zeros = block.tokens + block.tokens[:1] * spare, [0] * spare
            depths = [len(path) - 1 for path in block.paths] + zeros
            places = [*range(first, first + own)] + [0] * (size - own)
            rows.append([tokens, [0, *block.parents[1:], *zeros], depths, indices, places])
            path_probs.append(block.path_probs + [-1] * spare)
        ids, parents, levels, columns, flat = map(on_host, np.array(rows).swapaxes(0, 1).copy())
        ancestors = on_host(ancestors_of(blocks, size, size), bool)
        return cls(ids, parents, on_host(path_probs, np.float32), levels, ancestors, columns, flat)

    @property
    def ancestry(self) -> Ancestry | None:
        if self.tokens.shape[1] == 1:
            return None
        return Ancestry(self.ancestors, self.depths, self.indices, self.depths)

    def histories(self, before: Tensor, positions: Tensor) -> Tensor:
        """Each token's history, [rows, size, any], from its row's and from its position."""
        size, spare = self.tokens.shape[1], before.shape[1] - 1
        copies = before[:, None].expand(-1, size, -1)
        if size == 1:
            return copies
        # No history reaches the last column, so that takes the tokens that are off the path.
        columns = positions[:, None].where(self.ancestors, spare)
        return copies.scatter(2, columns, self.tokens[:, None].expand(-1, size, -1))


class PaddedDraft(NamedTuple):
    """The draft tokens of a batch's blocks, as [rows, k] tensors on the device.

    No token is likelier than one before it.
    """

    tokens: Tensor
    # As in a `Block`, where index 0 is the root.
    parents: Tensor
    # Negative for padding.
    path_probs: Tensor

    @classmethod
    def chains(cls, tokens: Tensor, confidence: Tensor) -> "PaddedDraft":
        """From [rows, k] tokens, and each token's probability given those before it."""
        parents = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return cls(tokens, parents, confidence.cumprod(dim=1))

    def add_to(self, blocks: Sequence[Block], first_slot: int) -> None:
        """Row 0 is that of `first_slot`. On a GPU, this waits for the device."""
        by_row = torch.stack([part.double() for part in self], dim=2).tolist()
        for block in blocks:
            nodes = by_row[block.slot - first_slot]
            for token, parent, path_prob in takewhile(lambda node: node[2] >= 0, nodes):
                block.add(int(token), int(parent), path_prob)


@fused(writes=lambda trees, *_: trees[:5])
def fill(trees: Trees, draft: PaddedDraft, limits: Tensor, thresholds: Tensor, eos: Tensor) -> None:
    """Put the draft under the root of each of the first rows whose limit is not 0.

    A draft is cut at its first token that is over the limit, unlikely, or past an EOS.
    """
    (rows, count), size = draft.tokens.shape, trees.tokens.shape[1]
    indices, roots = trees.indices[0], trees.tokens[:rows, :1]
    tokens, parents, path_probs = (F.pad(part, (1, size - 1 - count), value=-1) for part in draft)
    parents = parents.clamp(0, count)
    is_past_eos = (tokens.gather(1, parents)[..., None] == eos).any(dim=2)
    is_wanted = (path_probs >= thresholds[:, None]) & (indices <= limits[:, None]) & ~is_past_eos
    is_kept = F.pad(is_wanted[:, 1:].long().cumprod(dim=1), (1, 0)).bool()
    parents = parents * is_kept

    # Each squaring doubles how far up the tree it reaches.
    ancestors = (indices == parents[..., None]) | (indices == (indices * is_kept)[..., None])
    for _ in range((size - 1).bit_length()):
        ancestors = ancestors.float() @ ancestors.float() > 0

    path_probs = path_probs.where(is_kept, torch.where(indices == 0, 1.0, -1.0))
    new = tokens.where(is_kept, roots), parents, path_probs, ancestors.sum(dim=2) - 1, ancestors
    for old, values in zip(trees, new, strict=False):
        is_asked = (limits > 0).view(-1, *[1] * (old.dim() - 1))
        old[:rows] = values.where(is_asked, old[:rows])
