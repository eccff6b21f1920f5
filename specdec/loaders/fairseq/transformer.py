"""Map the settings and weights of fairseq's Transformer and BART onto our model."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from specdec.errors import SpecDecError, failing_as
from specdec.loaders.fairseq.stored import StoredModel
from specdec.loaders.families import IN_STACK, bart_names
from specdec.loaders.tensors import refuse_unread
from specdec.model.config import AbsolutePositions, ModelConfig, StackConfig
from specdec.model.layers import ACTIVATIONS, fairseq_sinusoids

# fairseq numbers positions from just after its pad token, so position 0 is this row of the table.
_FIRST_POSITION_ROW = 2
_DEFAULT_MAX_POSITIONS = 1024
# fairseq's defaults for a BART checkpoint that does not store these settings.
_BART_DEFAULTS: dict[str, Any] = {"activation_fn": "gelu", "no_scale_embedding": True}
_KNOWN_TENSOR = re.compile(
    r"(encoder|decoder)\.("
    r"embed_tokens|embed_positions|layernorm_embedding|layer_norm|output_projection|copy_attn"
    r"|layers\.\d+\.(fc[12]|final_layer_norm|(self|encoder)_attn(_layer_norm|\.([qkv]|out)_proj))"
    r")\.(weight|bias)"
)
# These flags change the computation, but cannot be detected from the names of the weights.
_UNSUPPORTED_FLAGS = ("cross_self_attention", "no_cross_attention", "adaptive_input")


def transformer_config(stored: StoredModel, vocab_sizes: tuple[int, int]) -> ModelConfig:
    """Sizes come from the weights, as an old checkpoint's settings may leave them out."""
    _refuse_other_designs(stored)
    settings = (_BART_DEFAULTS if stored.arch.startswith("bart") else {}) | stored.settings
    with failing_as(
        f"the settings of {stored.name} are damaged", LookupError, TypeError, ValueError
    ):
        width = stored.shape("encoder.embed_tokens.weight")[1]
        return ModelConfig(
            width=width,
            encoder=_stack(stored, "encoder", "source", vocab_sizes[0], width),
            decoder=_stack(stored, "decoder", "target", vocab_sizes[1], width),
            positions=AbsolutePositions(),
            activation=settings.get("activation_fn", "relu"),
            embedding_norm="encoder.layernorm_embedding.weight" in stored.weights,
            embedding_scale=1.0 if settings.get("no_scale_embedding") else width**0.5,
        )


def table_sizes(stored: StoredModel) -> tuple[int, int]:
    """How many source and target tokens have an embedding."""
    source, target = (stored.shape(f"{s}.embed_tokens.weight")[0] for s in ("encoder", "decoder"))
    return source, target


def layer_count(stored: StoredModel, stack: str) -> int:
    return sum(key.startswith(stack) and key.endswith("fc1.weight") for key in stored.weights)


def _stack(stored: StoredModel, stack: str, side: str, vocab_size: int, width: int) -> StackConfig:
    heads = stored.settings.get(f"{stack}_attention_heads", 8)
    if heads < 1 or width % heads:
        raise ValueError(f"a width of {width} cannot have {heads} heads")
    positions = stored.settings.get(f"max_{side}_positions", _DEFAULT_MAX_POSITIONS)
    if (table := stored.weights.get(f"{stack}.embed_positions.weight")) is not None:
        positions = min(positions, len(table) - _FIRST_POSITION_ROW)
    return StackConfig(
        vocab_size,
        layers=layer_count(stored, stack),
        heads=heads,
        head_width=width // heads,
        feed_forward_width=stored.shape(f"{stack}.layers.0.fc1.weight")[0],
        max_positions=positions,
        pre_norm=bool(stored.settings.get(f"{stack}_normalize_before")),
        final_norm=f"{stack}.layer_norm.weight" in stored.weights,
    )


def _refuse_other_designs(stored: StoredModel) -> None:
    refuse_unread(stored.name, (key for key in stored.weights if not _KNOWN_TENSOR.fullmatch(key)))
    features = [name for name in _UNSUPPORTED_FLAGS if stored.settings.get(name)]
    if (activation := stored.settings.get("activation_fn", "relu")) not in ACTIVATIONS:
        features.append(f"the activation {activation}")
    if len({stored.shape(f"{s}.embed_tokens.weight")[1:] for s in ("encoder", "decoder")}) > 1:
        features.append("an encoder and a decoder of different widths")
    if features:
        raise SpecDecError(f"{stored.name} has {features[0]}, which specdec does not support")


@dataclass(frozen=True)
class TransformerWeights:
    """A `WeightReader` that finds our parameters in a fairseq checkpoint."""

    stored: StoredModel
    config: ModelConfig
    _read: set[str] = field(default_factory=set, init=False)

    def check_all_read(self) -> None:
        refuse_unread(self.stored.name, self.stored.weights.keys() - self._read)

    def keys(self, parameter: str) -> list[str]:
        """The stored tensors that are joined to make one of our parameters."""
        if parameter == "output.weight":
            own = "decoder.output_projection.weight"
            return [own if own in self.stored.weights else "decoder.embed_tokens.weight"]
        if parameter == "copy_query.weight":
            return ["decoder.copy_attn.weight"]
        match = IN_STACK.fullmatch(parameter)
        assert match
        stack, layer, module, kind = match.groups()
        names = bart_names(self.config, stack) | {"embedding": [f"{stack}.embed_tokens"]}
        return [f"{name.format(layer=layer)}.{kind}" for name in names[module]]

    def __call__(self, parameter: str, shape: torch.Size) -> Tensor:
        tensor = self.unchecked(parameter, shape)
        if tensor.shape != shape or not tensor.is_floating_point():
            raise SpecDecError(
                f"the weights of {self.stored.name} are damaged: {self.keys(parameter)[0]} does "
                "not fit the others"
            )
        return self.stored.detached(tensor)

    def unchecked(self, parameter: str, shape: torch.Size) -> Tensor:
        """The stored value, which may not have the shape asked for."""
        keys = self.keys(parameter)
        if parameter.endswith("positions.weight"):
            return self._positions(keys[0], shape)
        parts = [self._tensor(key) for key in keys]
        if len(parts) > 1:
            with failing_as(f"the weights of {self.stored.name} are damaged", RuntimeError):
                return torch.cat(parts)
        # BART's tables end with a row for `<mask>`, which no dictionary lists.
        is_table = parameter.endswith(("embedding.weight", "output.weight"))
        return parts[0][: shape[0]] if is_table else parts[0]

    def _tensor(self, key: str) -> Tensor:
        self._read.add(key)
        return self.stored.tensor(key)

    def _positions(self, key: str, shape: torch.Size) -> Tensor:
        if self.stored.settings.get("no_token_positional_embeddings"):
            return torch.zeros(shape)
        rows = shape[0] + _FIRST_POSITION_ROW
        learned = self.stored.settings.get(f"{key.partition('.')[0]}_learned_pos")
        if learned or key in self.stored.weights:
            return self._tensor(key)[_FIRST_POSITION_ROW:rows]
        return fairseq_sinusoids(rows, shape[1])[_FIRST_POSITION_ROW:]
