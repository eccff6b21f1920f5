"""Training the independent drafter: block masking, and its two losses."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from specdec.drafters.independent.model import EncodedSources, SpecDrafter

_NO_ANSWER = -1
# Few different shapes let a CPU reuse its compiled kernels.
_MASKS_STEP = 4
# It keeps a block's priorities apart when the decay is 1.
_BELOW_ONE = 0.999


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
        """[predicted tokens, vocabulary], row after row."""
        lengths = self.present.sum(dim=1).tolist()
        states = model.decode(
            sources, self.tokens[self.present], self.masked[self.present], lengths
        )
        return model.logits(states[self.predicted[self.present]])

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
    return _cross_entropy(blocks.logits(model, sources), blocks.answers, label_smoothing)


def all_prefixes_loss(
    model: SpecDrafter,
    sources: EncodedSources,
    targets: Tensor,
    lengths: Tensor,
    place_decay: float,
    label_smoothing: float,
) -> Loss:
    """For a causal drafter: a block after every prefix of targets, [rows, longest], in one pass."""
    anchors, depths, is_real = draw_blocks(lengths, model.config.block_size, place_decay)
    states = model.decode_blocks(sources, targets, anchors, depths)
    columns = (anchors + depths).clamp(max=targets.shape[1] - 1)
    answers = targets.gather(1, columns).masked_fill(~is_real, _NO_ANSWER)
    return _cross_entropy(model.logits(states), answers.flatten(), label_smoothing)


def draw_blocks(lengths: Tensor, block_size: int, decay: float) -> tuple[Tensor, Tensor, Tensor]:
    """[rows] -> [rows, masks] each: a mask's prefix length, its depth, and if it is no padding.

    Every prefix has a first mask, and each depth about `decay` times as many as the one before.
    All rows get the same number of masks, as padding would cost as much as they do.
    """
    prefixes = torch.arange(int(lengths.max()), device=lengths.device)[:, None]
    depths = torch.arange(block_size, device=lengths.device)
    is_real, shares = prefixes + depths < lengths[:, None, None], decay**depths
    wanted = max(int((is_real * shares).sum() / len(lengths)), len(prefixes))
    count = min(wanted + -wanted % _MASKS_STEP, len(prefixes) * block_size)
    # A block's priorities fall with depth, so a chosen mask comes with those before it.
    draws = torch.empty(len(lengths), len(prefixes), 1, device=lengths.device).exponential_()
    priorities = (draws + depths * math.log(decay * _BELOW_ONE)).where(depths > 0, math.inf)
    chosen = priorities.masked_fill(~is_real, -math.inf).flatten(1).topk(count).indices
    is_chosen_real = is_real.flatten(1).gather(1, chosen)
    # Padding lies past its target's end, so it comes after every real mask, and none sees it.
    return chosen // block_size, chosen % block_size, is_chosen_real


def _cross_entropy(logits: Tensor, answers: Tensor, label_smoothing: float) -> Loss:
    """[tokens, vocabulary] and [tokens]. On a CPU, a float32 copy would cost a sixth of a step."""
    log_probs, counted = logits.log_softmax(dim=1), answers != _NO_ANSWER
    losses = -log_probs.gather(1, answers.clamp(min=0)[:, None])[:, 0].float()
    if label_smoothing:
        losses = losses.lerp(-log_probs.mean(dim=1).float(), label_smoothing)
    return Loss(losses[counted].sum(), int(counted.sum()))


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
