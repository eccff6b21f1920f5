"""The Spec-Drafter's loss: draft once, reveal some of the block, and learn the rest."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.model.spec_drafter import EncodedSources, SpecDrafter
from specdec.training.blocks import MaskedBlocks


@dataclass(frozen=True)
class GlancingSchedule:
    """The ratio of revealed tokens to mistakes. It falls in a line, then stays."""

    start: float
    drop: float
    updates: int

    def ratio(self, update: int) -> float:
        return self.start - self.drop * min(update / self.updates, 1)


@dataclass(frozen=True)
class Loss:
    # Summed over `tokens`, in nats.
    total: Tensor
    tokens: int


def glancing_loss(
    model: SpecDrafter,
    sources: EncodedSources,
    blocks: MaskedBlocks,
    ratio: float,
    label_smoothing: float,
) -> Loss:
    """The worse a row's first draft, the more of its block the second one is shown."""
    if ratio > 0:
        with torch.no_grad():
            mistakes = blocks.mistakes(blocks.logits(model, sources)).sum(dim=1)
        torch.clear_autocast_cache()  # in some releases, its weights would now take no gradients
        blocks = blocks.revealing((mistakes * ratio).long())
    logits = blocks.logits(model, sources)
    total = F.cross_entropy(
        logits, blocks.answers, reduction="sum", label_smoothing=label_smoothing
    )
    return Loss(total, len(logits))
