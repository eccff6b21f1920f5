"""Position signals: sinusoid tables and T5's relative attention bias."""

import math

import torch
from torch import Tensor, nn

from specdec.model.config import RelativePositions


def marian_sinusoids(count: int, width: int) -> Tensor:
    """[count, width]: sines, then cosines, with the frequencies of Vaswani et al. 2017."""
    frequencies = 10000 ** (-torch.arange(0, width, 2, dtype=torch.float64) / width)
    angles = torch.arange(count)[:, None] * frequencies
    return torch.cat([angles.sin(), angles[:, : width // 2].cos()], dim=1).float()


def fairseq_sinusoids(count: int, width: int) -> Tensor:
    """[count, width]: the same, but the last frequency is exactly 1/10000."""
    half = width // 2
    frequencies = torch.exp(torch.arange(half) * -(math.log(10000) / (half - 1)))
    angles = torch.arange(count)[:, None] * frequencies
    return torch.cat([angles.sin(), angles.cos(), torch.zeros(count, width % 2)], dim=1)


class RelativeBias(nn.Module):
    """A learned attention bias for each head and each bucket of distances."""

    buckets: Tensor

    def __init__(self, config: RelativePositions, heads: int, causal: bool) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(config.buckets, heads))
        self.reach = config.max_distance
        self.register_buffer("buckets", _bucket_of_each_offset(config, causal), persistent=False)

    def forward(self, query_positions: Tensor, key_positions: Tensor) -> Tensor:
        """[rows, queries] and [rows, keys] -> [rows, heads, queries, keys]."""
        offsets = key_positions[:, None, :] - query_positions[:, :, None]
        return self.by_offset()[:, offsets.clamp(-self.reach, self.reach) + self.reach].movedim(
            0, 1
        )

    def by_offset(self) -> Tensor:
        """[heads, 2 * reach + 1]"""
        return self.weight[self.buckets].T


def _bucket_of_each_offset(config: RelativePositions, causal: bool) -> Tensor:
    """[2 * max_distance + 1]: near distances get a bucket each, far ones share by logarithm."""
    offsets = torch.arange(-config.max_distance, config.max_distance + 1, device="cpu")
    per_side = config.buckets if causal else config.buckets // 2
    near = per_side // 2
    distances = offsets.abs()
    farness = torch.log(distances.clamp(min=near) / near) / math.log(config.max_distance / near)
    far_buckets = (near + (farness * (per_side - near)).long()).clamp(max=per_side - 1)
    buckets = torch.where(distances < near, distances, far_buckets)
    return buckets if causal else buckets + per_side * (offsets > 0)
