"""Time each linear kernel on the matrix products of one bart-large decoder pass."""

import time
from statistics import median

import torch
from torch import nn

from specdec.model.kernels import pack, working_kernels

# (inputs, outputs): twelve layers, then the vocabulary.
SHAPES = [(1024, 3072), *[(1024, 1024)] * 3, (1024, 4096), (4096, 1024)] * 12 + [(1024, 50264)]
TOKEN_COUNTS = (1, 6, 12, 32, 512)
ROUNDS = 3


def milliseconds(layers: list[nn.Module], tokens: int) -> float:
    inputs = {width: torch.randn(tokens, width) for width in (1024, 4096)}
    began = time.perf_counter()
    for layer, (width, _) in zip(layers, SHAPES, strict=True):
        layer(inputs[width])
    return 1000 * (time.perf_counter() - began)


@torch.inference_mode()
def main() -> None:
    linears = [nn.Linear(*shape).half().float() for shape in SHAPES]
    cpu = torch.device("cpu")
    kernels = [*working_kernels(torch.float32, cpu), *working_kernels(torch.int8, cpu)[:-1]]
    choices = [[], *([kernel] for kernel in kernels)]
    models = [[pack(linear, kernels) for linear in linears] for kernels in choices]
    print("ms by tokens".ljust(18), *(f"{tokens:7}" for tokens in TOKEN_COUNTS))
    # Rounds, then kernels, then token counts.
    times = [
        [[milliseconds(layers, tokens) for tokens in TOKEN_COUNTS] for layers in models]
        for _ in range(ROUNDS)
    ]
    names = [getattr(kernel, "func", kernel).__qualname__.split(".")[0] for kernel in kernels]
    for name, rounds in zip(["Linear", *names], zip(*times, strict=True), strict=True):
        medians = map(median, zip(*rounds, strict=True))
        print(name.ljust(18), *(f"{each:7.0f}" for each in medians))


if __name__ == "__main__":
    main()
