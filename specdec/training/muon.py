"""Muon (Jordan et al. 2024) for a model's matrices, and Adam for the rest of it.

`torch.optim.Muon` is not used because it takes only matrices, and always computes in bfloat16,
which is many times slower on a CPU without bfloat16 instructions.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.optim.adam import adam

from specdec.kernels.linear import is_faster_in_bfloat16

_MOMENTUM = 0.9
_SQUARES_MOMENTUM = 0.98
# A narrower matrix acts as a table of vectors rather than a linear map, so it gets Adam.
_NARROWEST_MATRIX = 32
# Scale Muon's steps to the usual size of Adam's, so that one learning rate serves both.
_STEP_SIZE = 0.2
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)


class Muon(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        """Weight decay applies only to the matrices that Muon updates."""
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        assert closure is None
        for group in self.param_groups:
            for parameter in group["params"]:
                if parameter.grad is None:
                    continue
                if parameter.dim() == 2 and min(parameter.shape) >= _NARROWEST_MATRIX:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                    _muon_step(parameter, parameter.grad, self.state[parameter], group["lr"])
                else:
                    _adam_step(parameter, parameter.grad, self.state[parameter], group["lr"])


def orthogonalized(matrix: Tensor) -> Tensor:
    """The matrix with all its singular values brought near 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalized(matrix.T).T
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / (matrix.norm() + 1e-12)
    if matrix.is_cpu and is_faster_in_bfloat16():
        matrix = matrix.bfloat16()
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=b, alpha=c), matrix, beta=a)
    return matrix


def _muon_step(weights: Tensor, gradient: Tensor, state: dict[str, Any], rate: float) -> None:
    mean = _moment(state, "mean", gradient).lerp_(gradient, 1 - _MOMENTUM)
    change = orthogonalized(gradient.lerp(mean, _MOMENTUM))
    weights.add_(change, alpha=-rate * _STEP_SIZE * max(gradient.shape) ** 0.5)


def _adam_step(weights: Tensor, gradient: Tensor, state: dict[str, Any], rate: float) -> None:
    """PyTorch's fused kernel reads a large table once, where separate operations take ten times."""
    steps = state.get("steps", 0)
    state["steps"] = steps + 1
    adam(
        [weights],
        [gradient.contiguous()],
        [_moment(state, "mean", weights)],
        [_moment(state, "squares", weights)],
        [],
        [torch.full((), float(steps), device=weights.device)],
        fused=True,
        amsgrad=False,
        beta1=_MOMENTUM,
        beta2=_SQUARES_MOMENTUM,
        lr=rate,
        weight_decay=0.0,
        eps=1e-8,
        maximize=False,
    )


def _moment(state: dict[str, Any], name: str, like: Tensor) -> Tensor:
    if name not in state:
        state[name] = torch.zeros_like(like)
    return state[name]
