"""A LoRA adapter as peft saves it. Each weight is merged with the adapter when it is read."""

import re
from pathlib import Path

from torch import Tensor

from specdec.errors import SpecDecError, failing_as, prefixing_errors
from specdec.io.records import read_json
from specdec.loaders.hub import ADAPTER_CONFIG, Snapshot
from specdec.loaders.tensors import WeightFiles

_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
# These settings make an adapter do more than add a product of two matrices.
_VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "fan_in_fan_out", "kasa_config"),
    *("layer_replication", "lora_bias", "target_parameters", "trainable_token_indices"),
    *("use_bdlora", "use_dora", "use_qalora"),
)
# Other ways to start an adapter, such as PiSSA, also change the base model's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_STORED_KEY = re.compile(r"base_model\.model\.(?:model\.)?(.+)")
# Tied tables are stored once, so a change to one of them cannot be merged into it.
_TABLE = re.compile(r"\b(shared|embed_tokens|lm_head)\b")


class Adapter:
    def __init__(self, snapshot: Snapshot) -> None:
        self.name, self._snapshot = snapshot.name, snapshot
        config = self._config = read_json(snapshot.folder / ADAPTER_CONFIG)
        if config.get("peft_type") != "LORA":
            raise self.cannot_merge(f"it is {config.get('peft_type')}, not LoRA")
        if variant := next(filter(config.get, _VARIANTS), None):
            raise self.cannot_merge(f"it sets {variant}")
        if (start := config.get("init_lora_weights", True)) not in _PLAIN_STARTS:
            raise self.cannot_merge(f"it was started by {start}")

    def base(self, patterns: list[str]) -> Snapshot:
        """The model that the adapter was trained on."""
        if not isinstance(name := self._config.get("base_model_name_or_path"), str) or not name:
            raise SpecDecError(f"the adapter {self.name} does not name its base model")
        revision = None if Path(name).is_dir() else self._config.get("revision")
        with prefixing_errors(f"{self.name} is an adapter, and for its base"):
            return Snapshot(name, patterns, revision)

    def files(self) -> list[Path]:
        folder = self._snapshot.folder
        for file in sorted(_WEIGHTS, key=lambda file: not (folder / file).exists()):
            if (path := self._snapshot.file(file)).exists():
                return [path, folder / ADAPTER_CONFIG]
        raise SpecDecError(f"the adapter {self.name} has no weights: it lacks {_WEIGHTS[0]}")

    def scale(self, module: str, rank: int) -> float:
        with failing_as(f"the {ADAPTER_CONFIG} of {self.name} is damaged", Exception):
            patterns = (self._config.get("alpha_pattern") or {}).items()
            own = (alpha for key, alpha in patterns if re.fullmatch(rf"(.*\.)?({key})", module))
            alpha = next(own, self._config["lora_alpha"])
            return alpha / (rank**0.5 if self._config.get("use_rslora") else rank)

    def cannot_merge(self, reason: str) -> SpecDecError:
        return SpecDecError(
            f"the adapter {self.name} cannot be merged here, as {reason}: "
            "save the model that peft's merge_and_unload gives"
        )


class AdaptedWeights:
    """The base model's tensors, with the adapter's changes."""

    def __init__(self, base: WeightFiles, adapter: Adapter) -> None:
        self._base, self._adapter = base, adapter
        self._own = WeightFiles(adapter.files()[:1])
        # By the base's key: the adapter's key of a whole tensor, or the name of a LoRA module.
        self._replaced: dict[str, str] = {}
        self._modules: dict[str, str] = {}
        for stored in self._own:
            module, is_factor, _ = stored.partition(".lora_")
            found = _STORED_KEY.fullmatch(f"{module}.weight" if is_factor else stored)
            key = found[1].replace(".base_layer", "") if found else stored
            key = key if key in base else f"model.{key}"
            if _TABLE.search(stored):
                raise adapter.cannot_merge("it changes the embeddings or the output layer")
            if is_factor and stored not in _factors(module):
                raise adapter.cannot_merge(f"it has the tensor {stored}")
            has_pair = all(factor in self._own for factor in _factors(module))
            if key not in base or (is_factor and not has_pair):
                raise SpecDecError(f"the adapter {adapter.name} does not fit its base at {stored}")
            (self._modules if is_factor else self._replaced)[key] = module

    def __contains__(self, key: str) -> bool:
        return key in self._base

    def read(self, key: str) -> Tensor:
        replaced = self._replaced.get(key)
        weight = self._own.read(replaced) if replaced else self._base.read(key)
        if (module := self._modules.get(key)) is None:
            return weight
        down, up = (self._own.read(factor).float() for factor in _factors(module))
        scale = self._adapter.scale(module.removeprefix("base_model.model."), len(down))
        with failing_as(f"the adapter {self._adapter.name} does not fit {key}", RuntimeError):
            return weight.float().addmm(up, down, alpha=scale)

    def unread(self) -> set[str]:
        return (self._base.unread() - self._replaced.keys()) | self._own.unread()


def _factors(module: str) -> list[str]:
    return [f"{module}.lora_{side}.weight" for side in "AB"]
