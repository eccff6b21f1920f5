"""The settings and tensors of a fairseq model, whichever release of fairseq saved them."""

import re
from argparse import Namespace
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from specdec.errors import SpecDecError
from specdec.loaders.fairseq.pickles import not_a_checkpoint, read_pickle

# Bookkeeping, second copies of weights, and parts that generation never runs.
_UNUSED = re.compile(
    r".*\.version|.*\.embed_positions\.(_float_tensor|weights)|classification_heads\..*"
    r"|encoder\.layers\.\d+\.(in_proj|out_proj|fc1|fc2)_(weight|bias)"
    r"|encoder\.output_projection\.weight"
)
_NUMBERED_NORMS = {
    "encoder": ["self_attn", "final"],
    "decoder": ["self_attn", "encoder_attn", "final"],
}


@dataclass(frozen=True)
class StoredModel:
    # How messages name it.
    name: str
    # By the names of fairseq-train's flags: `encoder_attention_heads`.
    settings: dict[str, Any]
    # By the names that fairseq 0.12 gives them.
    weights: dict[str, Tensor]
    # Whether they may be views of a mapped file.
    from_file: bool = False

    @classmethod
    def read(cls, path: Path) -> "StoredModel":
        content = read_checkpoint(path)
        weights = current_weights(content["model"])
        return cls(str(path), stored_settings(content), weights, from_file=True)

    @property
    def arch(self) -> str:
        return str(self.settings.get("arch") or self.settings.get("_name"))

    def detached(self, tensor: Tensor) -> Tensor:
        """One of its tensors to keep, so that a model never depends on a file that may change."""
        return tensor.clone() if self.from_file else tensor

    def shape(self, key: str) -> tuple[int, ...]:
        return tuple(self.tensor(key).shape)

    def tensor(self, key: str) -> Tensor:
        if key not in self.weights:
            raise SpecDecError(f"the weights of {self.name} are incomplete: {key} is missing")
        return self.weights[key]


def read_checkpoint(path: Path) -> dict[str, Any]:
    content = read_pickle(path)
    if not (
        isinstance(content, dict)
        and isinstance(content.get("model"), dict)
        and all(isinstance(tensor, Tensor) for tensor in content["model"].values())
        and (isinstance(content.get("args"), Namespace) or isinstance(content.get("cfg"), dict))
    ):
        raise not_a_checkpoint(path)
    return content


def stored_settings(content: Mapping[str, Any]) -> dict[str, Any]:
    if content.get("args") is not None:
        return flat_settings(content["args"])
    settings: dict[str, Any] = {}
    for group in ("bpe", "tokenizer", "task"):
        stored = content["cfg"].get(group)
        values = {"_name": stored} if isinstance(stored, str) else flat_settings(stored)
        settings |= values | {group: values.get("_name")}
    return settings | flat_settings(content["cfg"].get("model"))


def flat_settings(group: Any) -> dict[str, Any]:
    """Those that are set, with `{"encoder": {"layers": 6}}` as `encoder_layers`."""
    flat: dict[str, Any] = {}
    for name, value in (vars(group) if isinstance(group, Namespace) else group or {}).items():
        if isinstance(value, Mapping):
            flat |= {f"{name}_{inner}": item for inner, item in flat_settings(value).items()}
        elif value is not None:
            flat[name] = value
    return flat


def current_weights(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The tensors that generation uses, with old names brought up to date."""
    weights = {}
    for key, tensor in stored.items():
        if _UNUSED.fullmatch(key):
            continue
        if fused := re.fullmatch(r"(.+_attn\.)in_proj_(weight|bias)", key):
            for part, third in zip("qkv", tensor.chunk(3), strict=False):
                weights[f"{fused[1]}{part}_proj.{fused[2]}"] = third
        elif norm := re.fullmatch(r"(encoder|decoder)(.+)layer_norms\.([012])\.(\w+)", key):
            name = _NUMBERED_NORMS[norm[1]][int(norm[3])]
            weights[f"{norm[1]}{norm[2]}{name}_layer_norm.{norm[4]}"] = tensor
        else:
            weights[key.replace("decoder.embed_out", "decoder.output_projection.weight")] = tensor
    return weights
