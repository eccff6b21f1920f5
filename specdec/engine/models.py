"""Load a verifier and its drafter."""

import logging
import os
from dataclasses import dataclass
from typing import Any

import torch

from specdec.decoding.acceptance import Relaxed, Strict
from specdec.decoding.drafting import Drafter
from specdec.decoding.loop import Loop
from specdec.drafters.autoregressive import AutoregressiveDrafter
from specdec.drafters.copy import CopyDrafter
from specdec.drafters.none import NoDrafter
from specdec.errors import SpecDecError
from specdec.loaders.checkpoint import Checkpoint
from specdec.model.transformer import EncoderDecoder
from specdec.options import DTYPES, Options, check_threads

logger = logging.getLogger(__name__)

Name = str | os.PathLike[str]

_BUILT_IN_DRAFTERS: dict[str, type[Drafter[Any]]] = {"copy": CopyDrafter, "none": NoDrafter}
_DEFAULT_TAU = 1.0
_DEFAULT_BATCH_SIZES = {"cpu": 8, "cuda": 32}


@dataclass(frozen=True)
class Models:
    checkpoint: Checkpoint
    verifier: EncoderDecoder
    drafter: Drafter[Any]

    def loop(self, options: Options) -> Loop:
        if isinstance(self.drafter, NoDrafter):
            refuse_draft_options(options)
        tau = _DEFAULT_TAU if options.tau is None else options.tau
        return Loop(
            self.verifier,
            self.drafter,
            Strict() if options.beta == 1 else Relaxed(options.beta, tau),
            options.batch_size or _DEFAULT_BATCH_SIZES[self.verifier.device.type],
            options.block_size,
        )


def refuse_draft_options(options: Options) -> None:
    if options.block_size or options.beta > 1:
        raise SpecDecError("--block-size and --beta act on drafts, and --drafter none makes none")


def open_verifier(name: Name) -> Checkpoint:
    if not isinstance(name, str | os.PathLike):
        raise SpecDecError(f"the model must be a hub name or a folder, not {type(name).__name__}")
    return Checkpoint(os.fspath(name))


def warn_of_unapplied_settings(checkpoint: Checkpoint) -> None:
    if checkpoint.unapplied_settings:
        settings = ", ".join(checkpoint.unapplied_settings)
        logger.warning("decoding is greedy, without the checkpoint's %s", settings)


def load_models(
    checkpoint: Checkpoint,
    drafter: Name | Drafter[Any],
    device: str | torch.device | None,
    dtype: str,
    threads: int | None,
) -> Models:
    """Everything is checked before any weights are read."""
    device = choose_device(device)
    if (dtype := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise SpecDecError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    check_threads(threads)
    chosen = choose_drafter(drafter, checkpoint)
    if threads:
        torch.set_num_threads(threads)
    verifier = checkpoint.load_model(getattr(torch, dtype), device)
    if isinstance(chosen, Checkpoint):
        small_model = chosen.load_model(verifier.dtype, device)
        chosen = AutoregressiveDrafter(small_model, verifier.config.decoder.vocab_size)
    return Models(checkpoint, verifier, chosen)


def choose_device(name: str | torch.device | None) -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in _DEFAULT_BATCH_SIZES:
        raise SpecDecError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SpecDecError(f"--device {name}: PyTorch finds {torch.cuda.device_count()} GPUs here")
    return device


def choose_drafter(drafter: object, verifier: Checkpoint) -> Drafter[Any] | Checkpoint:
    """The drafter, or for a model its checkpoint, whose weights are still to be loaded."""
    if isinstance(drafter, Drafter) and not isinstance(drafter, type):
        return drafter
    if not isinstance(drafter, str | os.PathLike):
        raise SpecDecError(
            "the drafter must be 'copy', 'none', a model, or an object with the methods "
            f"start and draft, not {drafter!r}"
        )
    if drafter in _BUILT_IN_DRAFTERS:
        return _BUILT_IN_DRAFTERS[str(drafter)]()
    try:
        small = Checkpoint(os.fspath(drafter))
    except SpecDecError as error:
        raise SpecDecError(f"--drafter takes copy, none or a model, but {error}") from error
    if small.tokenizer.vocabularies() != verifier.tokenizer.vocabularies():
        raise SpecDecError(
            f"the drafter {small.name} has another vocabulary than {verifier.name}; "
            "a drafter must share its verifier's tokenizer"
        )
    return small
