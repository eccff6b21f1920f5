"""The best tokens of each row of scores."""

import torch
from torch import Tensor

from specdec.kernels.fusion import fused, is_fusing


def top_tokens(scores: Tensor) -> Tensor:
    """[n, vocabulary] -> [n]. Of equal scores, the first wins."""
    if scores.is_cpu and not is_fusing():  # NumPy's argmax is vectorised, and eight times as fast
        return torch.from_numpy(scores.numpy().argmax(axis=-1))
    return scores.argmax(dim=-1)


@fused(ranks=1)
def top_k(scores: Tensor, count: int, as_probabilities: bool) -> tuple[Tensor, Tensor]:
    """[n, vocabulary] -> the best values in float32, and their tokens: [n, count] each."""
    scores = scores.float().softmax(dim=1) if as_probabilities else scores.float()
    count = min(count, scores.shape[1])
    values, tokens = scores.max(dim=1, keepdim=True) if count == 1 else scores.topk(count)
    return values, tokens
