"""Train and validate the independent drafter: block masking, glancing loss and tokens per pass.

Glancing drafts a block once, reveals some of its tokens in proportion to the mistakes, and trains
on the rest.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.drafters.independent.model import EncodedSources, SpecDrafter


@dataclass(frozen=True)
class MaskedBlocks:
    """Decoder inputs, one row for each prefix. No id marks padding, as any id can be a token."""

    # [rows, longest]: the target's tokens. Past the target's end, the values are arbitrary.
    tokens: Tensor
    # Boolean, [rows, longest] each. `present` marks the prefix and its block, `masked` the block's
    # hidden tokens, and `predicted` the hidden tokens that lie within the target.
    present: Tensor
    masked: Tensor
    predicted: Tensor

    def logits(self, model: SpecDrafter, sources: EncodedSources) -> Tensor:
        """float32 [predicted tokens, vocabulary], row after row."""
        lengths = self.present.sum(dim=1).tolist()
        states = model.decode(
            sources, self.tokens[self.present], self.masked[self.present], lengths
        )
        return model.output(states[self.predicted[self.present]]).float()

    @property
    def answers(self) -> Tensor:
        """The target's ids at the predicted positions, [predicted tokens]."""
        return self.tokens[self.predicted]

    def mistakes(self, logits: Tensor) -> Tensor:
        """[rows, longest]: where the top token of `logits` is not the target's."""
        return self.predicted.masked_scatter(self.predicted, logits.argmax(dim=-1) != self.answers)

    def revealing(self, counts: Tensor) -> "MaskedBlocks":
        """Unmask `counts`, [rows], of each row's predicted tokens, picked at random."""
        order = torch.rand(self.tokens.shape, device=counts.device).masked_fill(~self.predicted, 2)
        revealed = self.predicted & (order.argsort(dim=1).argsort(dim=1) < counts[:, None])
        return replace(self, masked=self.masked & ~revealed, predicted=self.predicted & ~revealed)


def mask_blocks(
    targets: Tensor, lengths: Tensor, prefix_lengths: Tensor, block_size: int, max_positions: int
) -> MaskedBlocks:
    """targets: [rows, longest], padded on the right. lengths, prefix_lengths: [rows].

    A block keeps its size past the end of the target, because decoding does not know that end.
    """
    ends = (prefix_lengths + block_size).clamp(max=max_positions)
    columns = torch.arange(int(ends.max()), device=targets.device)
    present = columns < ends[:, None]
    masked = present & (columns >= prefix_lengths[:, None])
    tokens = targets[:, columns.clamp(max=targets.shape[1] - 1)]
    return MaskedBlocks(tokens, present, masked, predicted=masked & (columns < lengths[:, None]))


def random_prefix_lengths(lengths: Tensor) -> Tensor:
    """[rows] -> [rows]: uniformly random, from an empty prefix to all but the last token."""
    drawn = (torch.rand(lengths.shape, device=lengths.device) * lengths).long()
    return drawn.minimum(lengths - 1)


@dataclass(frozen=True)
class GlancingSchedule:
    """The ratio of revealed tokens to mistakes. It falls linearly, then stays constant."""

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
    """The more mistakes a row's first draft has, the more tokens are revealed for the second."""
    if ratio > 0:
        with torch.no_grad():
            mistakes = blocks.mistakes(blocks.logits(model, sources)).sum(dim=1)
        torch.clear_autocast_cache()  # or, in some releases, the cached weights get no gradients
        blocks = blocks.revealing((mistakes * ratio).long())
    logits = blocks.logits(model, sources)
    total = F.cross_entropy(
        logits, blocks.answers, reduction="sum", label_smoothing=label_smoothing
    )
    return Loss(total, len(logits))


@torch.no_grad()
def count_passes(
    model: SpecDrafter, sources: EncodedSources, targets: Tensor, lengths: Tensor
) -> int:
    """Count the passes that strict decoding needs for targets, [rows, longest], of `lengths`."""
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
        accepted = (blocks.predicted & (mistakes.cumsum(dim=1) == 0)).sum(dim=1)
        written[rows] += accepted + 1
        passes += len(rows)
    return passes
