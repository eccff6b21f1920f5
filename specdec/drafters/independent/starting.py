"""The independent drafter's first weights: drawn at random, or copied from a trained model."""

import logging
import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from specdec.drafters.independent.checkpoint import LayerDesign
from specdec.drafters.independent.model import SpecDrafter
from specdec.errors import SpecDecError
from specdec.loaders.fairseq.checkpoint import check_is_verifier
from specdec.loaders.fairseq.data_bin import EOS, Dictionary
from specdec.loaders.fairseq.stored import StoredModel
from specdec.loaders.fairseq.transformer import TransformerWeights, table_sizes, transformer_config
from specdec.loaders.opening import fairseq_file, open_hugging_face
from specdec.model.backend import Backend
from specdec.model.config import ModelConfig
from specdec.model.layers import fairseq_sinusoids
from specdec.model.transformer import EncoderDecoder

logger = logging.getLogger(__name__)

_BERT_DEVIATION = 0.02
# A subclass initialises the other modules itself.
_STOCK_MODULES = ("encoder", "decoder", "copy_query", "distances", "start", "output")
_TABLE = "decoder.embedding.weight"
# Gives a trained model's tensor for one of our names, or None. Its shape may not be that asked for.
Finder = Callable[[str, torch.Size], Tensor | None]


@torch.no_grad()
def initialize(model: SpecDrafter, like_bert: bool) -> None:
    """Initialise as BERT does, or as a Transformer with sinusoids, which learns faster at first."""
    width = model.config.model.width
    for name, module in model.named_modules():
        is_stock = name.partition(".")[0] in _STOCK_MODULES
        if not (is_stock and isinstance(module, nn.Linear | nn.Embedding)):
            continue
        if name.endswith("positions") and model.config.relative:
            module.weight.zero_()
        elif like_bert or module is model.copy_query:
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


@dataclass(frozen=True)
class Pretrained:
    """An autoregressive model to start from: the verifier, or another with its vocabulary."""

    name: str
    config: ModelConfig
    find: Finder
    start_token: int
    # A fairseq checkpoint holds none.
    dictionaries: Sequence[Dictionary]

    @classmethod
    def open(cls, name: str) -> "Pretrained":
        if path := fairseq_file(name):
            check_is_verifier(stored := StoredModel.read(path))
            config = transformer_config(stored, table_sizes(stored))
            return cls(stored.name, config, partial(_in_fairseq, stored, config), EOS, ())
        checkpoint = open_hugging_face(name)
        with torch.device("meta"):
            empty = EncoderDecoder(checkpoint.config, Backend.choose(torch.device("cpu")))
        shapes, read = {n: each.shape for n, each in empty.named_parameters()}, checkpoint.weights()
        return cls(
            checkpoint.name,
            checkpoint.config,
            lambda name, _: read(name, shapes[name]) if name in shapes else None,
            checkpoint.rules.start_token,
            checkpoint.dictionaries(),
        )

    def has_vocabulary(self, dictionaries: Sequence[Dictionary]) -> bool:
        """Some BARTs have one more token, `<mask>`, than others."""
        pairs = zip(self.dictionaries, dictionaries, strict=False)
        return all(other.symbols in (own.symbols, own.symbols[:-1]) for own, other in pairs)

    def design(self) -> LayerDesign:
        shape = torch.Size([self.config.decoder.vocab_size, self.config.width])
        table, output = self.find(_TABLE, shape), self.find("output.weight", shape)
        return LayerDesign.of(self.config, table is None or output is None or table.equal(output))


def _in_fairseq(
    stored: StoredModel, config: ModelConfig, name: str, shape: torch.Size
) -> Tensor | None:
    weights = TransformerWeights(stored, config)
    is_stored = all(key in stored.weights for key in weights.keys(name))
    return weights.unchecked(name, shape) if is_stored else None


@torch.no_grad()
def start_from(model: SpecDrafter, pretrained: Pretrained, decoder_too: bool) -> None:
    """Copy the embeddings, the encoder and maybe the decoder, where the shapes match."""
    theirs, own = pretrained.config, model.config.model
    _check_table(model, pretrained.name, theirs.encoder.vocab_size, theirs.width)
    stacks = ("encoder", "decoder") if decoder_too else ("encoder",)
    for stack in stacks:
        _check_norms(model, pretrained.name, stack, getattr(theirs, stack).pre_norm)

    def find(name: str, shape: torch.Size) -> Tensor | None:
        tensor = pretrained.find(_spaced(name, own.decoder.layers, theirs.decoder.layers), shape)
        if tensor is not None and name == "decoder.relative_bias.weight":
            assert model.decoder.relative_bias
            # A later position starts with the bias of an earlier one at the same distance.
            by_table = tensor.unflatten(0, (model.decoder.relative_bias.tables, -1))
            return by_table.repeat(1, 2, 1).flatten(0, 1)
        return tensor

    _copy(model, pretrained.name, find, stacks)
    if decoder_too and model.start is not None and model.distances is not None:
        # The first mask then reads just what the copied decoder read. The others must stand out.
        table = model.decoder.embedding.weight
        model.start.weight.copy_(table[pretrained.start_token])
        model.distances.weight.normal_(std=float(table.std()))[0] = 0


def check_encoder(model: SpecDrafter, stored: StoredModel) -> None:
    """Refuse a fairseq checkpoint whose encoder would compute something else in this drafter."""
    _check_table(model, stored.name, *stored.shape("encoder.embed_tokens.weight"))
    _check_norms(model, stored.name, "encoder", "encoder.layer_norm.weight" in stored.weights)


@torch.no_grad()
def copy_encoder(model: SpecDrafter, stored: StoredModel) -> None:
    """From a fairseq checkpoint that may have no decoder and no settings."""
    _copy(model, stored.name, partial(_in_fairseq, stored, model.config.model), ["encoder"])


@torch.no_grad()
def copy_authors_drafter(model: SpecDrafter, stored: StoredModel) -> None:
    """Copy every tensor of a drafter in the authors' `block` format."""
    weights = TransformerWeights(stored, model.config.model)
    # A tied table is read under each of its names. The first name is copied last, and so decides.
    for name, parameter in reversed([*model.named_parameters(remove_duplicate=False)]):
        parameter.copy_(weights(name, parameter.shape))
    weights.check_all_read()


def _check_table(model: SpecDrafter, name: str, rows: int, width: int) -> None:
    config = model.config.model
    # BART's table has a row for `<mask>` too.
    if width != config.width or rows - config.encoder.vocab_size not in (0, 1):
        raise SpecDecError(
            f"the drafter cannot start from {name}: that has {rows} tokens of width "
            f"{width}, and the drafter {config.encoder.vocab_size} of width {config.width}"
        )


def _check_norms(model: SpecDrafter, name: str, stack: str, pre_norm: bool) -> None:
    if getattr(model.config.model, stack).pre_norm != pre_norm:
        kind, advice = ("pre", "pass") if pre_norm else ("post", "leave out")
        raise SpecDecError(
            f"the drafter cannot start from {name}, whose {stack} has {kind}-norm layers: "
            f"{advice} --{stack}-normalize-before"
        )


def _copy(model: SpecDrafter, origin: str, find: Finder, stacks: Sequence[str]) -> None:
    for stack in stacks:
        # A shared table is listed once, as the encoder's. An untied output layer is the decoder's.
        modules = (stack, "output") if stack == "decoder" else (stack,)
        own = {name: each for name, each in model.named_parameters() if name.startswith(modules)}
        copied = 0
        for name, parameter in own.items():
            if (tensor := find(name, parameter.shape)) is None:
                continue
            # Either table may be the shorter one.
            is_table = name.rpartition(".")[0].endswith(("positions", "embedding", "output"))
            rows = min(len(tensor), len(parameter)) if is_table else None
            if tensor[:rows].shape == parameter[:rows].shape:
                parameter[:rows] = tensor[:rows]
                copied += 1
        logger.info("%d of the %s's %d tensors are from %s", copied, stack, len(own), origin)


def _spaced(name: str, own_layers: int, their_layers: int) -> str:
    """The other model's name for a parameter. Decoder layers are evenly spaced, up to its last."""

    def theirs(own: re.Match[str]) -> str:
        return str(math.ceil((int(own[0]) + 1) * their_layers / own_layers) - 1)

    return re.sub(r"(?<=^decoder\.layers\.)\d+", theirs, name)
