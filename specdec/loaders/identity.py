"""Recognise a verifier, whatever its name, its folder and the precision of its weights."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from specdec.errors import SpecDecError
from specdec.loaders.fairseq.data_bin import digest
from specdec.loaders.opening import AnyCheckpoint

logger = logging.getLogger(__name__)

_SAMPLES_PER_MATRIX = 32
# Tolerances for weights saved in 16 bits: twice bfloat16's rounding, and float16's smallest step.
_RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING = 2.0**-7, 2.0**-24
# Related weights have at least this cosine similarity. Fine-tuning leaves it near 1, and for
# unrelated models it is within about 0.1 of 0.
_MIN_COSINE = 0.5


@dataclass(frozen=True)
class VerifierIdentity:
    # The name is used in messages only.
    name: str
    width: int
    # The numbers of encoder and decoder layers.
    layers: list[int]
    # A digest of the source's and the target's symbols.
    vocabulary: str
    # Evenly spaced values from the self-attention weights of each stack's first and last layer.
    # Those weights are sampled because even LoRA changes them.
    weight_samples: list[float]

    @classmethod
    def of(cls, verifier: AnyCheckpoint) -> "VerifierIdentity":
        config = verifier.config
        return cls(
            portable_name(verifier.name),
            config.width,
            [config.encoder.layers, config.decoder.layers],
            digest(verifier.dictionaries()),
            list(_weight_samples(verifier)),
        )

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "VerifierIdentity":
        samples = [float(value) for value in stored["weight_samples"]]
        if len(samples) != 4 * _SAMPLES_PER_MATRIX:
            raise ValueError(f"it has {len(samples)} weight samples")
        return cls(stored["name"], stored["width"], stored["layers"], stored["vocabulary"], samples)

    def is_same(self, other: "VerifierIdentity") -> bool:
        return not self._difference(other) and np.allclose(
            self.weight_samples, other.weight_samples, _RELATIVE_ROUNDING, _ABSOLUTE_ROUNDING
        )

    def is_related_to(self, verifier: AnyCheckpoint) -> bool:
        """Whether `verifier` is this model or a fine-tuned copy. Compares sizes before weights."""
        config = verifier.config
        size = config.width, [config.encoder.layers, config.decoder.layers]
        return size == (self.width, self.layers) and not self._difference(self.of(verifier))

    def check(self, verifier: AnyCheckpoint, drafter: str) -> None:
        """Refuse an unrelated verifier, and warn of a fine-tuned copy."""
        given = self.of(verifier)
        if difference := self._difference(given):
            raise SpecDecError(
                f"the drafter {drafter} was trained for {self.name}, and {verifier.name} has "
                f"{difference}: make it a drafter of its own with `specdec train`"
            )
        if not self.is_same(given):
            logger.warning(
                "the drafter %s was trained for %s, and %s seems to be a fine-tuned copy: "
                "drafts may be accepted less often",
                drafter,
                self.name,
                verifier.name,
            )

    def _difference(self, other: "VerifierIdentity") -> str | None:
        if self.vocabulary != other.vocabulary:
            return "another vocabulary"
        if (self.width, self.layers) != (other.width, other.layers):
            return "another size"
        own, others = np.array(self.weight_samples), np.array(other.weight_samples)
        related = own @ others >= _MIN_COSINE * np.linalg.norm(own) * np.linalg.norm(others)
        return None if related else "unrelated weights"


def portable_name(name: str) -> str:
    """Keep a hub name, but shorten a local path to its last part, which is valid anywhere."""
    path = Path(name).expanduser()
    return path.absolute().name if path.exists() else name


def _weight_samples(verifier: AnyCheckpoint) -> Iterator[float]:
    config, read = verifier.config, verifier.weights()
    for name, stack in (("encoder", config.encoder), ("decoder", config.decoder)):
        shape = torch.Size([3 * stack.heads * stack.head_width, config.width])
        for layer in (0, stack.layers - 1):
            matrix = read(f"{name}.layers.{layer}.self_attention.qkv.weight", shape).flatten()
            indices = (
                torch.arange(_SAMPLES_PER_MATRIX) * (len(matrix) - 1) // (_SAMPLES_PER_MATRIX - 1)
            )
            yield from (float(f"{value:.4g}") for value in matrix[indices].tolist())
