"""Load a verifier and its drafter."""

import logging
import os
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from specdec.decoding.acceptance import AcceptanceRule, Relaxed, Strict
from specdec.decoding.beam.loop import BeamLoop
from specdec.decoding.drafting import Drafter
from specdec.decoding.loop import Loop
from specdec.decoding.sampler import SamplingSettings
from specdec.decoding.sampling import Sampling
from specdec.decoding.static.loop import StaticLoop, Workspace
from specdec.engine.drafters import DrafterChoice, choose_drafter, static_twin
from specdec.engine.prepare import beam_settings
from specdec.errors import SpecDecError
from specdec.loaders.opening import AnyCheckpoint, open_checkpoint
from specdec.model.threads import at_most_threads, thread_limit, threads_under
from specdec.model.transformer import EncoderDecoder
from specdec.options import DTYPES, Name, Options, TextFiles, check_threads

logger = logging.getLogger(__name__)

_DEFAULT_TAU = 1.0
_DEFAULT_BATCH_SIZES = {"cpu": 8, "cuda": 32}
_DEFAULT_BATCH_TOKENS = {"cpu": 16384, "cuda": 32768}


@dataclass(frozen=True)
class Models:
    checkpoint: AnyCheckpoint
    verifier: EncoderDecoder
    drafter: Drafter[Any]
    choice: DrafterChoice
    most_threads: int | None = None
    _workspaces: list[Workspace] = field(default_factory=list, init=False)

    def loop(self, options: Options, traces: bool = False) -> Loop:
        loop = self.general_loop(options, traces)
        if beams := beam_settings(self.checkpoint, options):
            if loop.batch_tokens and static_twin(self.drafter):  # it holds a source for each beam
                loop.batch_tokens = max(loop.batch_tokens // beams.size, 1)
            return BeamLoop(**vars(loop), settings=beams)
        if traces or loop.sampling or not self._wants_static_passes:
            return loop
        twin = static_twin(self.drafter)
        loop.drafter = twin or self.drafter
        return StaticLoop(**vars(loop), spares=self._workspaces, keeps_drafter_state=bool(twin))

    def general_loop(self, options: Options, traces: bool = False) -> Loop:
        """The one that takes any drafter and acceptance rule, on any device."""
        self.choice.check(options)
        device = self.verifier.device.type
        return Loop(
            self.verifier,
            self.drafter,
            self._acceptance(options),
            options.batch_size or _DEFAULT_BATCH_SIZES[device],
            0 if self.choice.most_tokens == 0 else options.block_size,
            _sampling_settings(options.seeded()),
            options.num_samples or 1,
            options.batch_tokens or _DEFAULT_BATCH_TOKENS[device],
            self.most_threads,
            traces=traces,
        )

    @property
    def threads(self) -> int:
        return threads_under(self.most_threads)

    def with_drafter(self, choice: DrafterChoice) -> "Models":
        return replace(self, drafter=choice.load(self.verifier), choice=choice)

    @property
    def _wants_static_passes(self) -> bool:
        usual = "1" if self.verifier.device.type == "cuda" else "0"
        return os.environ.get("SPECDEC_STATIC", usual) == "1" and not self.verifier.decoder.native

    def _acceptance(self, options: Options) -> AcceptanceRule:
        if options.is_random:
            return Sampling(float(options.lenience or 1), self.choice.samples)
        tau = _DEFAULT_TAU if options.tau is None else options.tau
        return Strict() if options.beta == 1 else Relaxed(options.beta, tau)


def _sampling_settings(options: Options) -> SamplingSettings | None:
    if not options.is_random:
        return None
    assert options.seed is not None
    return SamplingSettings(
        seed=int(options.seed),
        temperature=float(options.temperature or 1),
        top_k=options.top_k and int(options.top_k),
        top_p=float(options.top_p or 1),
    )


def open_verifier(name: Name, text_files: TextFiles | None = None) -> AnyCheckpoint:
    if not isinstance(name, str | os.PathLike):
        raise SpecDecError(f"the model must be a hub name or a path, not {type(name).__name__}")
    return open_checkpoint(os.fspath(name), text_files or TextFiles())


def warn_of_unapplied_settings(checkpoint: AnyCheckpoint, options: Options | None = None) -> None:
    settings = checkpoint.unapplied_settings
    if options and options.beam:
        settings = [each for each in settings if not each.startswith("num_beams=")]
    if settings:
        only_beams = all(each.startswith("num_beams=") for each in settings)
        advice = "unless --beam is given, " if only_beams else ""
        logger.warning("%sdecoding goes without the checkpoint's %s", advice, ", ".join(settings))


def load_models(
    checkpoint: AnyCheckpoint,
    drafter: Name | Drafter[Any],
    device: str | torch.device | None,
    dtype: str | torch.dtype,
    threads: int | None,
    options: Options | None = None,
) -> Models:
    """Everything is checked before any weights are read, the `options` too if they are known."""
    if (dtype := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise SpecDecError(f"--dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    device = choose_device(device, dtype)
    check_threads(threads)
    choice = choose_drafter(drafter, checkpoint)
    choice.check(options or Options())
    if threads:
        torch.set_num_threads(threads)
    most_threads = None if threads else thread_limit()
    with at_most_threads(most_threads):
        verifier = checkpoint.load_model(getattr(torch, dtype), device)
        return Models(checkpoint, verifier, choice.load(verifier), choice, most_threads)


def choose_device(name: str | torch.device | None, dtype: str = "float32") -> torch.device:
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() and dtype != "int8" else "cpu")
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in _DEFAULT_BATCH_SIZES:
        raise SpecDecError(f"--device must be cpu, cuda or cuda:N, not {name!r}")
    if device.type == "cuda" and dtype == "int8":
        raise SpecDecError("--dtype int8 is for CPUs: on a GPU, use float16 or bfloat16")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise SpecDecError(f"--device {name}: PyTorch finds {torch.cuda.device_count()} GPUs here")
    return device
