"""A Spec-Drafter's checkpoint: ours, or one in the `block` format of the SpecDec authors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from specdec.drafters.independent.model import SpecDrafter, SpecDrafterConfig
from specdec.errors import SpecDecError, check_format, failing_as, out_of_memory_advice
from specdec.loaders.fairseq.stored import PREFIX, VERSION_SETTING, StoredModel
from specdec.loaders.fairseq.transformer import TransformerWeights, table_sizes, transformer_config
from specdec.loaders.tensors import refuse_unread
from specdec.model.backend import Backend
from specdec.model.build import build_model
from specdec.model.config import AbsolutePositions, ModelConfig, StackConfig

FORMAT_VERSION = 1
RELEASED_BLOCK_SIZE = 25


def config_from_flags(flags: Mapping[str, Any], vocab_sizes: tuple[int, int]) -> SpecDrafterConfig:
    """The model that these flags of fairseq-train describe."""
    width = flags["encoder_embed_dim"]

    def stack(name: str, side: str, vocab_size: int) -> StackConfig:
        heads, pre_norm = flags[f"{name}_attention_heads"], flags[f"{name}_normalize_before"]
        if heads < 1 or width % heads:
            raise ValueError(f"a width of {width} cannot have {heads} heads")
        sizes = (flags[f"{name}_layers"], heads, width // heads, flags[f"{name}_ffn_embed_dim"])
        positions = flags[f"max_{side}_positions"]
        return StackConfig(vocab_size, *sizes, positions, pre_norm=pre_norm, final_norm=pre_norm)

    model = ModelConfig(
        width=width,
        encoder=stack("encoder", "source", vocab_sizes[0]),
        decoder=stack("decoder", "target", vocab_sizes[1]),
        positions=AbsolutePositions(),
        activation=flags["activation_fn"],
        embedding_scale=width**0.5 if flags["scale_embedding"] else 1.0,
        dropout=flags["dropout"],
        attention_dropout=flags["attention_dropout"],
        activation_dropout=flags["activation_dropout"],
    )
    return SpecDrafterConfig(
        model, flags["block_size"], flags["src_embedding_copy"], flags["anchor_masks"]
    )


class _OwnWeights:
    """A `WeightReader` for a checkpoint in our format."""

    def __init__(self, stored: StoredModel) -> None:
        self._stored, self._unread = stored, set(stored.weights)

    def __call__(self, parameter: str, shape: torch.Size) -> Tensor:
        stored, key = self._stored, PREFIX + parameter
        if stored.shape(key) != shape:
            raise SpecDecError(f"the weights of {stored.name} do not fit its settings: {parameter}")
        self._unread.discard(key)
        return stored.detached(stored.tensor(key))

    def check_all_read(self) -> None:
        refuse_unread(self._stored.name, self._unread)


class SpecDrafterCheckpoint:
    def __init__(self, stored: StoredModel) -> None:
        self.name, self._stored = stored.name, stored
        self.read: TransformerWeights | _OwnWeights
        if VERSION_SETTING in stored.settings:
            self.config, self.read = self._own_config(), _OwnWeights(stored)
        else:
            self.config = self._authors_config()
            self.read = TransformerWeights(stored, self.config.model)

    def load_model(self, backend: Backend) -> SpecDrafter:
        with out_of_memory_advice(f"the drafter {self.name} does not fit beside its verifier"):
            model = build_model(lambda: SpecDrafter(self.config), self.read, backend)
        self.read.check_all_read()
        return model

    def _own_config(self) -> SpecDrafterConfig:
        check_format(self.name, "drafter", self._stored.settings[VERSION_SETTING], FORMAT_VERSION)
        source, target = (
            self._stored.shape(f"{PREFIX}{stack}.embedding.weight")[0]
            for stack in ("encoder", "decoder")
        )
        with failing_as(
            f"the settings of {self.name} are damaged", KeyError, TypeError, ValueError
        ):
            return config_from_flags(self._stored.settings, (source, target))

    def _authors_config(self) -> SpecDrafterConfig:
        model = transformer_config(self._stored, table_sizes(self._stored))
        if model.embedding_norm:
            raise SpecDecError(f"{self.name} has --layernorm-embedding, which a drafter cannot")
        return SpecDrafterConfig(
            # The authors' model does not scale its embeddings, whatever its settings say.
            replace(model, embedding_scale=1.0),
            self._stored.settings.get("block_size", RELEASED_BLOCK_SIZE),
            copies_source="decoder.copy_attn.weight" in self._stored.weights,
        )
