"""fairseq-train's checkpoints: average them, and repair their folder after a kill."""

import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from specdec.errors import SpecDecError
from specdec.io.records import is_whole_zip
from specdec.loaders.fairseq.stored import read_checkpoint

LAST_CHECKPOINT = "checkpoint_last.pt"


def average_checkpoints(paths: Sequence[Path], dtype: torch.dtype) -> dict[str, Any]:
    """The content of a checkpoint with the mean weights and the last checkpoint's settings."""
    sums: dict[str, Tensor] = {}
    for path in paths:
        content = read_checkpoint(path)
        weights = content["model"]
        if sums and _shapes(weights) != _shapes(sums):
            raise SpecDecError(f"{path} and {paths[0]} are checkpoints of different models")
        for key, tensor in weights.items():
            if not tensor.is_floating_point():
                sums[key] = tensor.clone()
            else:
                sums[key] = tensor.double() + sums.get(key, 0)

    averages: dict[str, Tensor] = {}
    # Keep tied tables as one tensor, so that they are saved only once.
    by_address: dict[tuple[int, torch.Size], Tensor] = {}
    for key, total in sums.items():
        average = (total / len(paths)).to(dtype) if total.is_floating_point() else total
        # `_float_tensor` is never initialised or read.
        if not key.endswith("_float_tensor") and not average.isfinite().all():
            raise SpecDecError(f"{key} does not fit {dtype}, or holds values that are not numbers")
        averages[key] = by_address.setdefault((weights[key].data_ptr(), average.shape), average)
    return {
        "args": content.get("args"),
        "cfg": content.get("cfg"),
        "model": averages,
        # fairseq cannot load a model without these two entries.
        "optimizer_history": [_bare_history(content)],
        "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
    }


def _shapes(weights: dict[str, Tensor]) -> dict[str, torch.Size]:
    return {key: tensor.shape for key, tensor in weights.items()}


def _bare_history(content: dict[str, Any]) -> dict[str, Any]:
    last = (content.get("optimizer_history") or [{}])[-1]
    return {
        "criterion_name": last.get("criterion_name"),
        "optimizer_name": last.get("optimizer_name"),
        "lr_scheduler_state": {"best": None},
        "num_updates": last.get("num_updates", 0),
    }


def repair_checkpoints(folder: Path) -> None:
    """Delete the checkpoints that a kill cut short, and restore `checkpoint_last.pt`.

    fairseq saves one file atomically but then copies it, so a copy can be incomplete. Its
    `crash.pt` is never used, as that is saved in the middle of a failed update.
    """
    for path in folder.glob("checkpoint*.pt"):
        if not is_whole_zip(path):
            path.unlink()
    newest = max(
        folder.glob("checkpoint*.pt"), key=lambda path: path.stat().st_mtime_ns, default=None
    )
    if newest and not (folder / LAST_CHECKPOINT).exists():
        shutil.copyfile(newest, folder / LAST_CHECKPOINT)
