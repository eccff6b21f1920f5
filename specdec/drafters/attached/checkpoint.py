"""A stored attached drafter: a drafter folder, or a fairseq-train checkpoint."""

import json
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from specdec.decoding.drafting import Description, NewProposer
from specdec.drafters.attached.drafter import AttachedDrafter
from specdec.drafters.attached.model import AttachedConfig, AttachedModel
from specdec.drafters.attached.native import NativeAttachedDrafter, weights_struct
from specdec.drafters.attached.weights import AttachedWeights
from specdec.drafters.task import Task
from specdec.errors import SpecDecError, check_format, failing_as
from specdec.io.records import read_json
from specdec.io.writing import replacing
from specdec.loaders.fairseq.stored import ATTACHED_SETTING, PREFIX, StoredModel
from specdec.loaders.hub import DRAFTER_FORMAT, Snapshot
from specdec.loaders.identity import VerifierIdentity
from specdec.loaders.opening import AnyCheckpoint, target_ids
from specdec.loaders.tensors import refuse_unread
from specdec.model.backend import Backend
from specdec.model.build import build_small_model
from specdec.model.transformer import EncoderDecoder

# Version 1 has no table of bigrams, and versions 1 and 2 have no task.
FORMAT_VERSION = 3
CONFIG, WEIGHTS, CARD = "config.json", "model.safetensors", "README.md"
# Where `specdec train` keeps its files until the drafter is finished.
WORK = "work"
# For one row of a batch, with its share of reading the source.
_ROW_SECONDS = 6e-4


def describe(
    config: AttachedConfig, verifier: VerifierIdentity, task: Task | None = None
) -> dict[str, Any]:
    """The content of a drafter's config.json."""
    return {
        "format": DRAFTER_FORMAT,
        "format_version": FORMAT_VERSION,
        "task": task and asdict(task),
        "model": asdict(config),
        "verifier": asdict(verifier),
    }


@dataclass(frozen=True)
class StoredDrafter:
    name: str
    config: AttachedConfig
    verifier: VerifierIdentity
    read_tensors: Callable[[], dict[str, Tensor]]
    # None if it is not recorded.
    task: Task | None = None

    @classmethod
    def find(cls, name: str, path: Path | None = None) -> "StoredDrafter | None":
        """Open `path`, or else a folder or a hub name. Returns None for any other model."""
        snapshot = Snapshot(str(path or name), [CONFIG])
        folder = snapshot.folder
        if not (folder / CONFIG).exists():
            if (folder / WORK).is_dir():
                raise SpecDecError(f"{name} is unfinished: run its `specdec train` command again")
            return None
        if (record := read_json(folder / CONFIG)).get("format") != DRAFTER_FORMAT:
            return None
        # Read the bytes rather than mapping the file, which might change while the model is in use.
        return cls._from_record(
            name,
            record,
            lambda: safetensors.torch.load(snapshot.file(WEIGHTS).read_bytes()),
        )

    @classmethod
    def from_fairseq(cls, stored: StoredModel) -> "StoredDrafter":
        own = {k.removeprefix(PREFIX): t for k, t in stored.weights.items() if k.startswith(PREFIX)}
        # Only the loss uses `state_guess`.
        known = (PREFIX, "state_guess.")
        refuse_unread(stored.name, (key for key in stored.weights if not key.startswith(known)))
        with failing_as(f"the settings of {stored.name} are damaged", TypeError, ValueError):
            record = dict(json.loads(stored.settings[ATTACHED_SETTING]))
        return cls._from_record(stored.name, record, partial(compacted, own))

    @classmethod
    def _from_record(
        cls, name: str, record: Mapping[str, Any], read_tensors: Callable[[], dict[str, Tensor]]
    ) -> "StoredDrafter":
        if (version := record.get("format_version")) not in (1, 2):
            check_format(name, "drafter", version, FORMAT_VERSION)
        with failing_as(f"the settings of {name} are damaged", KeyError, TypeError, ValueError):
            config = AttachedConfig(**record["model"])
            verifier = VerifierIdentity.from_json(record["verifier"])
            task = Task.from_json(record["task"]) if record.get("task") else None
            return cls(name, config, verifier, read_tensors, task)

    def describe(self, verifier: AnyCheckpoint) -> Description:
        return Description(
            self.name,
            lambda model: self.load(model, target_ids(verifier)),
            reads_states=True,
            token_bytes=lambda _: self.config.token_bytes,
            row_seconds=_ROW_SECONDS,
        )

    def load(self, verifier: EncoderDecoder, target_ids: Sequence[int] | None) -> NewProposer:
        model = self._load_model(verifier.config.decoder.vocab_size, verifier.backend)
        weights = AttachedWeights(model, verifier.decoder.embedding, verifier.backend, target_ids)
        if not (native := verifier.native):
            return partial(AttachedDrafter, weights)
        packed = weights_struct(weights, verifier.decoder)
        return lambda _: NativeAttachedDrafter(native.library, weights, packed)

    def for_training(self, vocab_size: int, dropout: float) -> AttachedModel:
        model = AttachedModel(self.config, dropout)
        with self._checked_tensors(vocab_size) as tensors:
            model.load_state_dict(tensors)
        return model

    def checked_tensors(self, vocab_size: int = sys.maxsize) -> dict[str, Tensor]:
        with self._checked_tensors(vocab_size) as tensors:
            return tensors

    def _load_model(self, vocab_size: int, backend: Backend) -> AttachedModel:
        make = partial(AttachedModel, self.config)
        with self._checked_tensors(vocab_size) as tensors:
            return build_small_model(make, tensors, backend, backend.drafting_precision)

    @contextmanager
    def _checked_tensors(self, vocab_size: int) -> Iterator[dict[str, Tensor]]:
        with failing_as(f"the weights of {self.name} are damaged or missing", Exception):
            tensors = self.read_tensors()
            tokens = tensors["vocabulary"]
            if not (tokens[0] >= 0 and tokens.diff().gt(0).all() and tokens[-1] < vocab_size):
                raise ValueError("its vocabulary is not the verifier's")
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                raise ValueError("some are not numbers")
            yield tensors

    def write_folder(self, folder: Path, card: str) -> None:
        """Write the config last, so that a half-written folder is never taken for a drafter."""
        record = json.dumps(describe(self.config, self.verifier, self.task), indent=2) + "\n"
        weights = safetensors.torch.save(self.read_tensors())
        for name, content in {
            WEIGHTS: weights,
            CARD: card.encode(),
            CONFIG: record.encode(),
        }.items():
            with replacing(folder / name) as file:
                file.write(content)


def compacted(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copies on the CPU. Matrices become float16, which halves the file and what a pass reads."""
    return {
        key: tensor.to("cpu", torch.float16 if tensor.dim() > 1 else tensor.dtype, copy=True)
        for key, tensor in tensors.items()
    }
