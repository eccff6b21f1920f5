"""int8 products: a scale for each output's weights, and one for each token's inputs.

With a scale of its own, a token's result does not depend on the rest of its block or batch.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Converted this many outputs at a time, the weights stay in the CPU's cache.
_SLICE = 128


def quantized(rows: Tensor) -> tuple[Tensor, Tensor]:
    """[n, width] -> whole numbers from -127 to 127, in float32, and each row's scale, [n]."""
    rows = rows.float()
    scales = rows.abs().amax(dim=1).clamp(min=1e-30) / 127
    return (rows / scales[:, None]).round_(), scales


class Int8Linear(nn.Module):
    """For any CPU. It saves memory and no time: the products are those of float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.levels, self.scales = quantized_weights(weight)
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        levels, scales = quantized(inputs.flatten(end_dim=-2))
        sums = torch.cat([F.linear(levels, part.float()) for part in self.levels.split(_SLICE)], 1)
        outputs = (sums * scales[:, None] * self.scales).unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias


def quantized_weights(weight: Tensor) -> tuple[Tensor, Tensor]:
    """[outputs, inputs] int8, and [outputs] scales."""
    stored, scales = torch.empty_like(weight, dtype=torch.int8), torch.empty(len(weight))
    for start in range(0, len(weight), _SLICE):
        part = slice(start, start + _SLICE)
        stored[part], scales[part] = quantized(weight[part])
    return stored, scales


class Int8Embedding(nn.Module):
    def __init__(self, table: Tensor) -> None:
        super().__init__()
        self.weight, self.scales = quantized_weights(table)

    def forward(self, tokens: Tensor) -> Tensor:
        ids = tokens.numpy()  # NumPy takes a fifth of the time over a few tokens
        return torch.from_numpy(self.weight.numpy()[ids] * self.scales.numpy()[ids, None])
