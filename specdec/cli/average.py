"""Average fairseq checkpoints into one file of weights, without the optimizer's state."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from specdec.io.writing import replacing
from specdec.options import FLOATS


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoints", type=Path, nargs="+", metavar="CHECKPOINT", help="all of the same model")
    add("-o", "--output", type=Path, required=True, metavar="FILE")
    add("--dtype", choices=FLOATS, default="float32", help="of the output (default: float32)")


def run(flags: Namespace) -> None:
    import torch

    from specdec.training.checkpoints import average_checkpoints

    with replacing(flags.output) as file:
        torch.save(average_checkpoints(flags.checkpoints, getattr(torch, flags.dtype)), file)
