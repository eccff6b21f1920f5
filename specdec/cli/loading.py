"""Open the Generator that a command's flags name. Only calling these functions imports torch."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from specdec.cli.flags import text_files

if TYPE_CHECKING:
    from specdec.api import Generator
    from specdec.loaders.opening import AnyCheckpoint


def open_checkpoint(flags: Namespace) -> AnyCheckpoint:
    from specdec.loaders.opening import open_verifier

    return open_verifier(flags.model, text_files(flags), flags.revision)


def open_generator(
    flags: Namespace,
    checkpoint: AnyCheckpoint | None = None,
    drafter: str | None = None,
    gpu: int | None = None,
) -> Generator:
    """No weights are loaded yet. `gpu` is the GPU's index if --device gives none."""
    from specdec.api import Generator
    from specdec.model_files import check_outputs

    checkpoint = checkpoint or open_checkpoint(flags)
    if drafter is None:
        drafter = "auto" if flags.drafter is None else flags.drafter
    check_outputs(map(vars(flags).get, ("output", "report")), checkpoint, [drafter])
    return Generator.open(checkpoint, drafter, flags.device, flags.dtype, flags.threads, gpu)
