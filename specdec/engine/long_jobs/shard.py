"""This process's share of the work under torchrun. The processes meet in the file system only."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import torch

from specdec.engine.models import choose_device
from specdec.errors import SpecDecError

Item = TypeVar("Item")


@dataclass(frozen=True)
class Shard:
    rank: int
    world_size: int
    local_rank: int

    @classmethod
    def from_environment(cls) -> "Shard":
        defaults = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
        values = [os.environ.get(name) or default for name, default in defaults.items()]
        if not all(map(str.isdecimal, values)) or int(values[0]) >= int(values[1]):
            stated = ", ".join(map("=".join, zip(defaults, values, strict=True)))
            raise SpecDecError(f"the environment is not one that torchrun sets: {stated}")
        return cls(*map(int, values))

    @classmethod
    def from_torchrun(cls) -> "Shard":
        """Other launchers set those variables too, for processes that each have their own work."""
        return cls.from_environment() if "TORCHELASTIC_RUN_ID" in os.environ else cls(0, 1, 0)

    def device(self, name: str | None, dtype: str = "float32") -> torch.device:
        """With no index given, each process of a machine takes a GPU of its own."""
        device = choose_device(name, dtype)
        if device.type == "cuda" and device.index is None:
            return choose_device(f"cuda:{self.local_rank}")
        return device

    def share(self, parts: Sequence[Item]) -> Sequence[Item]:
        return parts[self.rank :: self.world_size]
