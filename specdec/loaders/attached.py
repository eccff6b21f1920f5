"""A stored attached drafter: a drafter folder, or a checkpoint of fairseq-train's."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from specdec.errors import SpecDecError, failing_as
from specdec.loaders.fairseq.spec_drafter import ATTACHED_SETTING, PREFIX
from specdec.loaders.fairseq.stored import StoredModel
from specdec.loaders.files import DRAFTER_FORMAT, fetch, read_json
from specdec.loaders.identity import VerifierIdentity
from specdec.model.attached import AttachedConfig, AttachedModel
from specdec.model.build import build_small_model
from specdec.text.writing import replacing

FORMAT_VERSION = 1
CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
# Where `specdec train` keeps its files until the drafter is finished.
WORK = "work"
# In an installed wheel, and in a checkout.
_SHIPPED = [folder / "checkpoints" for folder in Path(__file__).parents[1:3]]


def describe(config: AttachedConfig, verifier: VerifierIdentity) -> dict[str, Any]:
    """The content of a drafter's config.json."""
    return {
        "format": DRAFTER_FORMAT,
        "format_version": FORMAT_VERSION,
        "model": asdict(config),
        "verifier": asdict(verifier),
    }


def shipped_drafters() -> dict[str, Path]:
    folder = next((folder for folder in _SHIPPED if folder.is_dir()), _SHIPPED[0])
    return {path.parent.name: path.parent for path in sorted(folder.glob(f"*/{CONFIG}"))}


@dataclass(frozen=True)
class StoredDrafter:
    name: str
    config: AttachedConfig
    verifier: VerifierIdentity
    read_tensors: Callable[[], dict[str, Tensor]]

    @classmethod
    def find(cls, name: str) -> "StoredDrafter | None":
        """By a folder, a shipped drafter's name or a hub name. None if it is some other model."""
        place = name if Path(name).exists() else str(shipped_drafters().get(name, name))
        folder = fetch(place, [CONFIG])
        if not (folder / CONFIG).exists():
            if (folder / WORK).is_dir():
                raise SpecDecError(f"{name} is unfinished: run its `specdec train` command again")
            return None
        if (record := read_json(folder / CONFIG)).get("format") != DRAFTER_FORMAT:
            return None
        # From bytes, so that the model never depends on a file that may change.
        return cls._described(
            name,
            record,
            lambda: safetensors.torch.load((fetch(place, [WEIGHTS]) / WEIGHTS).read_bytes()),
        )

    @classmethod
    def from_fairseq(cls, stored: StoredModel) -> "StoredDrafter":
        def read_tensors() -> dict[str, Tensor]:
            own = {key: t for key, t in stored.weights.items() if key.startswith(PREFIX)}
            return {key.removeprefix(PREFIX): _compact(tensor) for key, tensor in own.items()}

        with failing_as(f"the settings of {stored.name} are damaged", TypeError, ValueError):
            record = dict(json.loads(stored.settings[ATTACHED_SETTING]))
        return cls._described(stored.name, record, read_tensors)

    @classmethod
    def _described(
        cls, name: str, record: Mapping[str, Any], read_tensors: Callable[[], dict[str, Tensor]]
    ) -> "StoredDrafter":
        if (version := record.get("format_version")) != FORMAT_VERSION:
            raise SpecDecError(
                f"{name} has drafter format {version}, and this specdec reads format "
                f"{FORMAT_VERSION}: upgrade specdec"
            )
        with failing_as(f"the settings of {name} are damaged", KeyError, TypeError, ValueError):
            config = AttachedConfig(**record["model"])
            return cls(name, config, VerifierIdentity.from_json(record["verifier"]), read_tensors)

    def load_model(self, embedding: Tensor) -> AttachedModel:
        """For the verifier that has this table, and on its device."""
        with failing_as(f"the weights of {self.name} are damaged or missing", Exception):
            tensors = self.read_tensors()
            tokens = tensors["vocabulary"]
            if not (tokens[0] >= 0 and tokens.diff().gt(0).all() and tokens[-1] < len(embedding)):
                raise ValueError("its vocabulary is not the verifier's")
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                raise ValueError("some are not numbers")
            return build_small_model(lambda: AttachedModel(self.config), tensors, embedding.device)

    def write_folder(self, folder: Path, card: str) -> None:
        """The config comes last: until it is there, nothing takes the folder for a drafter."""
        record = json.dumps(describe(self.config, self.verifier), indent=2) + "\n"
        weights = safetensors.torch.save(self.read_tensors())
        for name, content in {
            WEIGHTS: weights,
            CARD: card.encode(),
            CONFIG: record.encode(),
        }.items():
            with replacing(folder / name) as file:
                file.write(content)


def _compact(tensor: Tensor) -> Tensor:
    """A copy. Matrices go to 16 bits, which halves the file and the time to read them in a pass."""
    return tensor.to(torch.float16 if tensor.dim() == 2 else tensor.dtype, copy=True)
