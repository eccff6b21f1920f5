"""A GPU's float32 linear layer.

cuBLAS is quick for one row and for hundreds. A block of draft tokens or a sentence lies between,
where its float32 kernels take several times as long as for one row.
"""

import torch.nn.functional as F
from torch import Tensor, nn

from specdec.kernels.fusion import fused


class FusedLinear(nn.Module):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, inputs: Tensor) -> Tensor:
        return linear(inputs, self.weight, self.bias)


@fused()
def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[..., inputs] and [outputs, inputs] -> [..., outputs]."""
    return F.linear(inputs, weight, bias)
