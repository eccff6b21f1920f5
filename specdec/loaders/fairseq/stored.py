"""Read a fairseq checkpoint of any release: its settings and its weights, under today's names.

The file is a pickle. Only tensors and plain data are loaded from it, so it cannot run code.
"""

import argparse
import collections
import pickle
import re
from argparse import Namespace
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from specdec.errors import SpecDecError, failing_as
from specdec.hardware import fork_safe_lock
from specdec.loaders.tensors import load_tensors

# Settings that fairseq-train stores for our independent drafter.
VERSION_SETTING, DIGEST_SETTING = "spec_drafter_format", "dictionary_digest"
# An attached drafter stores its config.json as a string, in this setting.
ATTACHED_SETTING = "attached_drafter"
# The heads of Blockwise Decoding store their config in this setting.
BLOCKWISE_SETTING = "blockwise_drafter"
# The names of any drafter's tensors start with this.
PREFIX = "drafter."
# The names that the SpecDec authors' code has for its drafter.
AUTHORS_ARCHITECTURES = ("block", "block_base", "block_6e6d512")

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

# Classes that older checkpoints hold instances of: training meters, and the settings' containers.
_RECORD_CLASSES = [
    *(
        f"{module}.{kind}Meter"
        for module in ("fairseq.meters", "fairseq.logging.meters")
        for kind in ("Average", "Stopwatch", "Sum", "Time")
    ),
    *(f"omegaconf.nodes.{kind}Node" for kind in ("Any", "Boolean", "Float", "Integer", "String")),
    "omegaconf.base.ContainerMetadata",
    "omegaconf.base.Metadata",
    "omegaconf.dictconfig.DictConfig",
    "omegaconf.listconfig.ListConfig",
]
# PyTorch keeps one list of allowed types for the whole process.
_ALLOWED_TYPES_LOCK = fork_safe_lock()


@dataclass(frozen=True)
class StoredModel:
    # The name to use in messages.
    name: str
    # The keys are the names of fairseq-train's flags, such as `encoder_attention_heads`.
    settings: dict[str, Any]
    # The keys are the names that fairseq 0.12 uses.
    weights: dict[str, Tensor]
    # If true, the weights may be views of a memory-mapped file.
    from_file: bool = False

    @classmethod
    def read(cls, path: Path) -> "StoredModel":
        content = read_checkpoint(path)
        weights = current_weights(content["model"])
        return cls(str(path), stored_settings(content), weights, from_file=True)

    @property
    def arch(self) -> str:
        return str(self.settings.get("arch") or self.settings.get("_name"))

    @property
    def is_spec_drafter(self) -> bool:
        """Whether it is one of our drafters, or the SpecDec authors' `block` model."""
        ours = {VERSION_SETTING, ATTACHED_SETTING, BLOCKWISE_SETTING}
        return bool(ours & self.settings.keys()) or self.arch in AUTHORS_ARCHITECTURES

    def detached(self, tensor: Tensor) -> Tensor:
        """Copy a tensor out of the file, so that the model is safe if the file changes."""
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
    """Flatten nested settings, such as `encoder.layers` to `encoder_layers`, and drop any None."""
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


def plain_data_types(record_class: Callable[[str], Any]) -> list[Any]:
    """The types that checkpoints hold besides tensors, for `torch.serialization.safe_globals`.

    `record_class` gives the class to use for one of fairseq's or omegaconf's dotted names.
    """
    builders = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    return [
        *(argparse.Namespace, collections.defaultdict, Any, bool, dict, float, int, list, str),
        *(np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}),
        *(
            (builder, f"numpy.{core}.multiarray.{name}")
            for builder, name in zip(builders, ("_reconstruct", "scalar"), strict=True)
            for core in ("core", "_core")
        ),
        *((record_class(name), name) for name in _RECORD_CLASSES),
    ]


def read_pickle(path: Path) -> Any:
    """Load the file safely. Meters become None, and omegaconf's containers dicts and lists."""
    with _ALLOWED_TYPES_LOCK, failing_as(f"cannot read the checkpoint {path}", Exception):
        # `safe_globals` removes its types on exit, so leave out any that were already allowed.
        allowed = torch.serialization.get_safe_globals()
        extra = [kind for kind in plain_data_types(lambda name: _Record) if kind not in allowed]
        try:
            with torch.serialization.safe_globals(extra):
                content = load_tensors(path)
        except pickle.UnpicklingError as error:
            if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
                raise SpecDecError(
                    f"{path} is refused: loading it would run {found[1]}, which is not plain data"
                ) from None
            raise not_a_checkpoint(path) from error
        return _plain(content)


def not_a_checkpoint(path: Path) -> SpecDecError:
    return SpecDecError(
        f"{path} is a file, but not a fairseq checkpoint, or a damaged one; "
        "for a Hugging Face checkpoint, give its folder or its hub name"
    )


class _Record:
    """Stands in for a fairseq or omegaconf object: it holds the attributes and runs no code."""


def _plain(value: Any) -> Any:
    if isinstance(value, _Record) or type(value).__module__.startswith(("omegaconf", "fairseq")):
        return _plain(vars(value).get("_content", vars(value).get("_val")))
    if isinstance(value, argparse.Namespace):
        return argparse.Namespace(**_plain(vars(value)))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value
