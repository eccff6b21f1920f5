"""Keep the shapes of a network's products few, so that a CPU reuses its compiled kernels."""

from functools import partial
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from specdec.drafters.attached.loss import ROW_STEP


def round_up_rows(network: nn.Module) -> None:
    """From now on, each linear layer pads its rows to a multiple of `ROW_STEP`."""
    layer: Any
    for layer in network.modules():
        if isinstance(layer, nn.Linear):
            vars(layer)["forward"] = partial(_padded_linear, layer)


def _padded_linear(layer: nn.Linear, inputs: Tensor) -> Tensor:
    """[rows, inputs] -> [rows, outputs]"""
    if not (spare := -len(inputs) % ROW_STEP):
        return F.linear(inputs, layer.weight, layer.bias)
    return F.linear(F.pad(inputs, (0, 0, 0, spare)), layer.weight, layer.bias)[: len(inputs)]
