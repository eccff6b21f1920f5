"""What a run saves so that it can resume, and the same from a checkpoint of fairseq-train."""

from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specdec.drafters.attached.checkpoint import StoredDrafter
from specdec.drafters.attached.model import AttachedConfig
from specdec.errors import SpecDecError, check_format, failing_as
from specdec.io.records import is_whole_zip
from specdec.io.writing import replacing
from specdec.loaders.fairseq.stored import StoredModel, read_checkpoint, read_pickle
from specdec.training.attached.settings import Settings

_FORMAT, _FORMAT_VERSION = "specdec-training", 1
_NEWEST, _EARLIER = "newest.pt", "earlier.pt"


@dataclass(frozen=True)
class Saved:
    config: AttachedConfig
    settings: Settings
    # The state of the trainer's network, whose keys are those of fairseq-train, and of Muon.
    weights: dict[str, Tensor]
    optimizer: dict[str, Any]
    updates: int
    seconds: float

    def write(self, folder: Path) -> None:
        """The checkpoint before this one is kept, in case this one gets damaged."""
        content = vars(self) | {"config": asdict(self.config), "settings": asdict(self.settings)}
        with failing_as(f"cannot write to {folder}", OSError, RuntimeError):
            folder.mkdir(exist_ok=True)
            for left_by_a_kill in folder.glob("*.partial"):
                left_by_a_kill.unlink()
            if is_whole_zip(folder / _NEWEST):
                (folder / _NEWEST).replace(folder / _EARLIER)
            with replacing(folder / _NEWEST) as file:
                torch.save({"format": _FORMAT, "format_version": _FORMAT_VERSION} | content, file)

    @classmethod
    def find(cls, folder: Path) -> "Saved | None":
        """The latest checkpoint that is whole. Earlier releases ran fairseq-train in the folder."""
        if own := next(filter(is_whole_zip, [folder / _NEWEST, folder / _EARLIER]), None):
            return cls._read(own)
        theirs = map(cls._read_fairseq, filter(is_whole_zip, folder.glob("checkpoint*.pt")))
        return max(theirs, key=lambda saved: saved.updates, default=None)

    @classmethod
    def _read(cls, path: Path) -> "Saved":
        content = read_pickle(path)
        if not isinstance(content, dict) or content.pop("format", None) != _FORMAT:
            raise SpecDecError(f"{path} is not a checkpoint of `specdec train`")
        check_format(path, "training", content.pop("format_version", None), _FORMAT_VERSION)
        with failing_as(f"{path} is damaged", KeyError, TypeError, ValueError):
            content["config"] = AttachedConfig(**content["config"])
            content["settings"] = Settings(**content["settings"])
            return cls(**content)

    @classmethod
    def _read_fairseq(cls, path: Path) -> "Saved":
        content, stored = read_checkpoint(path), StoredModel.read(path)
        with failing_as(f"{path} is damaged", KeyError, IndexError, TypeError):
            flags, history = stored.settings, content["optimizer_history"][-1]
            known = {each.name: flags[each.name] for each in fields(Settings) if each.name in flags}
            # In fairseq, a limit of 0 is no limit. The machine decides the precision again.
            known |= {name: flags.get(name) or None for name in ("max_update", "max_epoch")}
            known |= {"lr": flags["lr"][0], "max_sentences": flags.get("batch_size")}
            known |= {"save_interval_updates": None, "cpu_bf16": None}
            return cls(
                StoredDrafter.from_fairseq(stored).config,
                Settings(**known),
                content["model"],
                content["last_optimizer_state"],
                history["num_updates"],
                history["lr_scheduler_state"].get("seconds", 0.0),
            )
