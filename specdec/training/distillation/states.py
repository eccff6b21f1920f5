"""The verifier's states for distilled examples, on disk. An attached drafter learns from them.

A part's file starts with an int64 for each example: the offset of its states, or 0 for a blank
line. The states are bfloat16 rows, one for each source token and then one for each output token.
"""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from specdec.errors import SpecDecError, failing_as
from specdec.io.writing import replacing

STATES_FOLDER = "states"
_DTYPE = torch.bfloat16
_OFFSET = np.dtype("<i8")


def state_file(folder: Path, split: str, first_example: int) -> Path:
    return folder / STATES_FOLDER / f"{split}.{first_example}.bin"


@contextmanager
def writing_states(path: Path, examples: int) -> Iterator[Callable[[int, Tensor], None]]:
    """Yield `write(index, states)`, for [tokens, width] states. Examples may come in any order."""
    offsets = np.zeros(examples, _OFFSET)
    with replacing(path) as file:

        def write(index: int, states: Tensor) -> None:
            offsets[index] = file.tell()
            file.write(states.to("cpu", _DTYPE).view(torch.uint8).numpy().tobytes())

        file.seek(offsets.nbytes)
        yield write
        file.seek(0)
        file.write(offsets.tobytes())


class StoredStates:
    """One split's states. They are read on demand and not mapped, to keep memory use flat."""

    def __init__(self, folder: Path, split: str, part_size: int, width: int) -> None:
        self._folder, self._split, self._part_size, self._width = folder, split, part_size, width

    def read(self, example: int, tokens: int) -> Tensor:
        """An example's [tokens, width] states, where `tokens` counts its source and its output."""
        index = example % self._part_size
        path = state_file(self._folder, self._split, example - index)
        states = torch.zeros(tokens, self._width, dtype=_DTYPE)
        problem = f"{path} is damaged; delete {path.parent} to have the states recomputed"
        with failing_as(problem, OSError, ValueError), path.open("rb") as file:
            [offset] = np.fromfile(file, _OFFSET, count=1, offset=index * _OFFSET.itemsize)
            file.seek(offset)
            if offset and file.readinto(states.view(torch.uint8).numpy().data) != states.nbytes:
                raise SpecDecError(problem)
        return states


def check_room_for_states(folder: Path, tokens: int, width: int) -> None:
    """`folder` need not exist yet. The states that it holds already count towards `tokens`."""
    with failing_as(f"cannot write to {folder}", OSError):
        existing = next(p for p in (folder, *folder.absolute().parents) if p.exists())
        written = sum(path.stat().st_size for path in folder.glob(f"{STATES_FOLDER}/*.bin"))
        free = shutil.disk_usage(existing).free
    needed = tokens * width * _DTYPE.itemsize - written
    if needed > free:
        raise SpecDecError(
            f"the verifier's states take about {needed / 1e9:.2f} GB, and {existing} has "
            f"{free / 1e9:.2f} GB free: give less text or another folder, or pass --no-keep-states"
        )
