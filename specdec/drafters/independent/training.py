"""Training the independent drafter: its first weights, block masking and the glancing loss."""

import logging
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.drafters.independent.model import EncodedSources, SpecDrafter
from specdec.errors import SpecDecError
from specdec.loaders.fairseq.stored import StoredModel
from specdec.loaders.fairseq.transformer import TransformerWeights, layer_count
from specdec.model.layers import fairseq_sinusoids

logger = logging.getLogger(__name__)

_BERT_DEVIATION = 0.02


@torch.no_grad()
def initialize(model: SpecDrafter, like_bert: bool) -> None:
    """Initialise as BERT does, or as a Transformer with sinusoids, which learns faster at first."""
    width = model.config.model.width
    for name, module in model.named_modules():
        if not isinstance(module, nn.Linear | nn.Embedding):
            continue
        if like_bert or module is model.copy_query:
            module.weight.normal_(std=_BERT_DEVIATION)
        elif name.endswith("positions"):
            scale = model.encoder.embedding_scale / width**0.5
            module.weight.copy_(fairseq_sinusoids(len(module.weight) + 2, width)[2:] * scale)
        elif isinstance(module, nn.Embedding) or module is model.output:
            module.weight.normal_(std=width**-0.5)
        else:
            nn.init.xavier_uniform_(module.weight)
        if isinstance(module, nn.Linear) and module.bias is not None:
            module.bias.zero_()


@torch.no_grad()
def copy_stacks(model: SpecDrafter, verifier: StoredModel, stacks: Sequence[str]) -> None:
    """Copy the tensors of a fairseq model's "encoder" or "decoder" that match ours in shape."""
    config = model.config.model
    rows, width = verifier.shape("encoder.embed_tokens.weight")
    # BART's table has a row for `<mask>` too.
    if width != config.width or rows - config.encoder.vocab_size not in (0, 1):
        raise SpecDecError(
            f"the drafter cannot start from {verifier.name}: that has {rows} tokens of width "
            f"{width}, and the drafter {config.encoder.vocab_size} of width {config.width}"
        )
    weights = TransformerWeights(verifier, config)
    for stack in stacks:
        # A table that both stacks share is listed once, as the encoder's.
        own = {name: value for name, value in model.named_parameters() if name.startswith(stack)}
        copied = 0
        for name, parameter in own.items():
            theirs = _verifier_name(name, config.decoder.layers, layer_count(verifier, "decoder"))
            if all(key in verifier.weights for key in weights.keys(theirs)):
                tensor = weights.unchecked(theirs, parameter.shape)
                # The verifier's position table may be the shorter one.
                destination = parameter[: len(tensor)] if "positions" in name else parameter
                if tensor.shape == destination.shape:
                    destination.copy_(tensor)
                    copied += 1
        logger.info("%d of the %s's %d tensors are from %s", copied, stack, len(own), verifier.name)


def _verifier_name(name: str, own_layers: int, their_layers: int) -> str:
    """The verifier's name for a parameter. Decoder layers are spaced evenly, ending at its last."""

    def theirs(own: re.Match[str]) -> str:
        return str(math.ceil((int(own[0]) + 1) * their_layers / own_layers) - 1)

    return re.sub(r"(?<=^decoder\.layers\.)\d+", theirs, name)


@torch.no_grad()
def copy_authors_drafter(model: SpecDrafter, stored: StoredModel) -> None:
    """Copy every tensor of a drafter in the authors' `block` format."""
    weights = TransformerWeights(stored, model.config.model)
    # A tied table is read under each of its names. The first name is copied last, and so decides.
    for name, parameter in reversed([*model.named_parameters(remove_duplicate=False)]):
        parameter.copy_(weights(name, parameter.shape))
    weights.check_all_read()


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
