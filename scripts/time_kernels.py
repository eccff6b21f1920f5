#!/usr/bin/env python
"""Time each linear kernel on the matrix products of one bart-large decoder pass."""

from functools import partial
from statistics import median

import torch
from torch import Tensor, nn

from specdec.kernels.linear import pack
from specdec.model.backend import Backend
from specdec.timing import in_turns

# (inputs, outputs): twelve layers, then the vocabulary.
SHAPES = [(1024, 3072), *[(1024, 1024)] * 3, (1024, 4096), (4096, 1024)] * 12 + [(1024, 50264)]
TOKEN_COUNTS = (1, 6, 12, 32, 512)
ROUNDS = 3


def multiply(layers: list[nn.Module], inputs: dict[int, Tensor]) -> None:
    for layer, (width, _) in zip(layers, SHAPES, strict=True):
        layer(inputs[width])


@torch.inference_mode()
def main() -> None:
    linears = [nn.Linear(*shape).half().float() for shape in SHAPES]
    backend = Backend.choose("cpu")
    systems = {"Linear": partial(multiply, list(linears))}
    for kernel in [*backend.kernels(torch.float32), *backend.kernels(torch.int8)[:-1]]:
        name = getattr(kernel, "func", kernel).__qualname__.split(".")[0]
        systems[name] = partial(multiply, [pack(linear, [kernel]) for linear in linears])
    inputs = [
        {width: torch.randn(count, width) for width in (1024, 4096)} for count in TOKEN_COUNTS
    ]
    by_count = [list(in_turns(systems, [each] * ROUNDS)) for each in inputs]
    print("ms by tokens".ljust(18), *(f"{count:7}" for count in TOKEN_COUNTS))
    for name in systems:
        medians = (median(timed[name].seconds for timed in rounds) for rounds in by_count)
        print(name.ljust(18), *(f"{1000 * each:7.0f}" for each in medians))


if __name__ == "__main__":
    main()
