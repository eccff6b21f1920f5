"""Initialise a Spec-Drafter: first at random, and then from the weights of its verifier."""

import logging
import math
import re
from collections.abc import Sequence

import torch
from torch import nn

from specdec.drafters.independent.model import SpecDrafter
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
    for name, parameter in model.named_parameters():
        parameter.copy_(weights(name, parameter.shape))
