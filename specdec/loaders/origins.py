"""Where a Hugging Face checkpoint comes from: its files, or a transformers model in memory."""

from copy import deepcopy
from pathlib import Path
from typing import Any

from specdec.errors import SpecDecError
from specdec.io.records import read_json
from specdec.loaders.adapter import AdaptedWeights, Adapter
from specdec.loaders.direct import direct_config
from specdec.loaders.generation import read_settings
from specdec.loaders.hub import ADAPTER_CONFIG, SMALL_FILES, Snapshot
from specdec.loaders.tensors import WeightFiles
from specdec.loaders.tokenizer import open_tokenizer


class InFiles:
    def __init__(self, name: str, revision: str | None = None) -> None:
        """`name` is a folder or a hub name."""
        self.name, own = name, Snapshot(name, SMALL_FILES, revision)
        self.commit = own.commit
        self.adapter = Adapter(own) if (own.folder / ADAPTER_CONFIG).exists() else None
        self.base = own
        if self.adapter and not (own.folder / "config.json").exists():
            self.base = self.adapter.base(SMALL_FILES)
        if not (config := self.base.folder / "config.json").exists():
            raise SpecDecError(
                f"{self.base.name} is not a Hugging Face checkpoint: it has no config.json"
            )
        self.stored_config = read_json(config)
        has_tokenizer = (own.folder / "tokenizer_config.json").exists()
        self._tokenizer_folder = (own if has_tokenizer else self.base).folder
        self.folders = {own.folder, self.base.folder}

    def config(self) -> Any:
        """The config as transformers reads it, with defaults filled in."""
        if config := direct_config(self.stored_config):
            return config
        from transformers import AutoConfig  # it takes seconds to import

        return AutoConfig.from_pretrained(self.base.folder, trust_remote_code=False)

    def generation_settings(self) -> dict[str, Any]:
        return read_settings(self.base.folder)

    def tokenizer(self) -> Any:
        return open_tokenizer(self.name, self._tokenizer_folder)

    def tensors(self, copies: bool) -> WeightFiles | AdaptedWeights:
        base = WeightFiles(self.base.weight_paths(), copies)
        return AdaptedWeights(base, self.adapter) if self.adapter else base

    def files(self) -> list[Path]:
        folders = {self.base.folder, self._tokenizer_folder}
        small = {path for own in folders for pattern in SMALL_FILES for path in own.glob(pattern)}
        adapter = self.adapter.files() if self.adapter else []
        return [*self.base.weight_paths(), *sorted(small), *adapter]


class InMemory:
    """A transformers model and its tokenizer. Neither is changed."""

    adapter = commit = None

    def __init__(self, model: Any, tokenizer: Any) -> None:
        from transformers import PreTrainedModel, PreTrainedTokenizerBase

        if any(".lora_" in key for key in model.state_dict()):
            raise SpecDecError(
                "the model has a LoRA adapter: give the folder that it saves, or the model that "
                "peft's merge_and_unload gives"
            )
        if not isinstance(model, PreTrainedModel):
            raise SpecDecError(f"a {type(model).__name__} is not a transformers model")
        if not isinstance(tokenizer, PreTrainedTokenizerBase):
            raise SpecDecError("a transformers model needs its tokenizer: pass tokenizer=...")
        self.name = model.name_or_path or type(model).__name__
        if any(parameter.is_meta for parameter in model.parameters()):
            raise SpecDecError(f"some weights of {self.name} are offloaded: give its name instead")
        self._model, self._tokenizer = model, tokenizer
        self.stored_config: dict[str, Any] = model.config.to_dict()
        self.folders: set[Path] = set()

    def config(self) -> Any:
        return self._model.config

    def generation_settings(self) -> dict[str, Any]:
        stated = getattr(self._model, "generation_config", None)
        settings = stated.to_diff_dict() if stated else {}
        return {name: value for name, value in settings.items() if value is not None}

    def tokenizer(self) -> Any:
        return deepcopy(self._tokenizer)  # encoding sets its language and its truncation

    def tensors(self, copies: bool) -> WeightFiles:
        return WeightFiles.in_memory(self._model.state_dict(), copies)

    def files(self) -> list[Path]:
        return []

    def close(self) -> None:
        """Once the weights are copied, let the caller free the model."""
        del self._model, self._tokenizer
