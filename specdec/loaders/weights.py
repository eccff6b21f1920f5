"""Answer the model's requests for weights from a Hugging Face checkpoint."""

import re
from dataclasses import dataclass

import torch
from torch import Tensor

from specdec.errors import SpecDecError
from specdec.loaders.families import Family
from specdec.loaders.files import WeightFiles
from specdec.model.config import ModelConfig

IN_STACK = re.compile(r"(encoder|decoder)\.(?:layers\.(\d+)\.)?(.+)\.(weight|bias)")
# Tied tables are saved once, under any of these names.
_TIED_TABLES = [
    "shared.weight",
    "decoder.embed_tokens.weight",
    "encoder.embed_tokens.weight",
    "lm_head.weight",
]


@dataclass
class CheckpointWeights:
    """A `WeightReader`."""

    name: str
    files: WeightFiles
    family: Family
    config: ModelConfig
    has_own_output_table: bool

    def __post_init__(self) -> None:
        for stack, size in (("encoder", self.config.encoder), ("decoder", self.config.decoder)):
            [norm] = self.family.names(self.config, stack)["self_attention_norm"]
            if self._find(f"{norm.format(layer=size.layers)}.weight"):
                raise SpecDecError(
                    f"the weights of {self.name} do not fit its config.json: "
                    f"they have more than {size.layers} {stack} layers"
                )

    def __call__(self, parameter: str, shape: torch.Size) -> Tensor:
        tensor = self._lookup(parameter, shape)
        if tensor.shape != shape or not tensor.is_floating_point():
            raise SpecDecError(
                f"the weights of {self.name} do not fit its config.json: {parameter} is "
                f"{tensor.dtype} {list(tensor.shape)}, where floats of {list(shape)} are needed"
            )
        return tensor

    def _lookup(self, parameter: str, shape: torch.Size) -> Tensor:
        if parameter == "output.weight":
            return self._read(
                "lm_head.weight", *([] if self.has_own_output_table else _TIED_TABLES)
            )
        if parameter == "output.bias":
            stored = self._find("final_logits_bias")
            return self.files.read(stored).flatten() if stored else torch.zeros(shape)
        match = IN_STACK.fullmatch(parameter)
        assert match
        stack, layer, module, kind = match.groups()
        if module == "embedding":
            return self._read(f"{stack}.embed_tokens.weight", *_TIED_TABLES)
        templates = self.family.names(self.config, stack)[module]
        keys = [f"{template.format(layer=layer)}.{kind}" for template in templates]
        if module == "positions":
            return self._positions(keys[0], shape)
        parts = [self._read(key) for key in keys]
        if any(part.shape != parts[0].shape for part in parts):
            raise SpecDecError(f"the weights of {self.name} are damaged near {keys[0]}")
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _positions(self, key: str, shape: torch.Size) -> Tensor:
        offset, sinusoids = self.family.position_offset, self.family.sinusoids
        if sinusoids and not self._find(key):
            return sinusoids(shape[0] + offset, shape[1])[offset:]
        return self._read(key)[offset:]

    def _find(self, *keys: str) -> str | None:
        """The first of these keys that is stored. A bare BartModel saves no `model.` prefix."""
        spellings = (prefix + key for key in keys for prefix in ("model.", ""))
        return next((key for key in spellings if key in self.files), None)

    def _read(self, *keys: str) -> Tensor:
        if (key := self._find(*keys)) is None:
            raise SpecDecError(f"the weights of {self.name} are incomplete: {keys[0]} is missing")
        return self.files.read(key)
