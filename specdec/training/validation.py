"""Tokens per pass without the verifier: its greedy outputs say which drafts it would keep."""

import torch
from torch import Tensor

from specdec.model.spec_drafter import EncodedSources, SpecDrafter
from specdec.training.blocks import mask_blocks


@torch.no_grad()
def count_passes(
    model: SpecDrafter, sources: EncodedSources, targets: Tensor, lengths: Tensor
) -> int:
    """The passes that strict decoding takes to write targets, [rows, longest], of `lengths`."""
    written, passes = torch.zeros_like(lengths), 0
    while rows := (written < lengths).nonzero().flatten().tolist():
        blocks = mask_blocks(
            targets[rows],
            lengths[rows],
            written[rows],
            model.config.block_size,
            model.max_positions,
        )
        mistakes = blocks.mistakes(blocks.logits(model, sources.select(rows)))
        kept = (blocks.predicted & (mistakes.cumsum(dim=1) == 0)).sum(dim=1)
        written[rows] += kept + 1
        passes += len(rows)
    return passes
