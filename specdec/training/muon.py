"""Muon (Jordan et al. 2024) for a model's matrices, and Adam for the rest of it.

`torch.optim.Muon` is not used because it takes only matrices, and always computes in bfloat16,
which is many times slower on a CPU without bfloat16 instructions.
"""

from collections import defaultdict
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
            # Like tensors take their steps together, as a GPU's time goes by its launches.
            matrices: dict[torch.Size, list[Tensor]] = defaultdict(list)
            others: list[Tensor] = []
            for each in (each for each in group["params"] if each.grad is not None):
                is_map = each.dim() == 2 and min(each.shape) >= _NARROWEST_MATRIX
                (matrices[each.shape] if is_map else others).append(each)
            for like in matrices.values():
                self._muon_step(like, group["lr"], group["weight_decay"])
            self._adam_step(others, group["lr"])

    def _muon_step(self, matrices: list[Any], rate: float, decay: float) -> None:
        gradients, means = [each.grad for each in matrices], self._moments(matrices, "mean")
        torch._foreach_lerp_(means, gradients, 1 - _MOMENTUM)
        changes = orthogonalized(torch.stack(gradients).lerp_(torch.stack(means), _MOMENTUM))
        step_size = rate * _STEP_SIZE * max(matrices[0].shape) ** 0.5
        torch._foreach_mul_(matrices, 1 - rate * decay)
        changes = changes.to(matrices[0].dtype).contiguous()
        torch._foreach_add_(matrices, changes.unbind(), alpha=-step_size)

    def _adam_step(self, tensors: list[Any], rate: float) -> None:
        """The fused kernel reads a large table once, where separate operations take ten times."""
        if not tensors:
            return
        steps = [self.state[each].get("steps", 0) for each in tensors]
        for each, done in zip(tensors, steps, strict=True):
            self.state[each]["steps"] = done + 1
        adam(
            tensors,
            [each.grad.contiguous() for each in tensors],
            self._moments(tensors, "mean"),
            self._moments(tensors, "squares"),
            [],
            list(torch.tensor(steps, dtype=torch.float32, device=tensors[0].device)),
            fused=True,
            amsgrad=False,
            beta1=_MOMENTUM,
            beta2=_SQUARES_MOMENTUM,
            lr=rate,
            weight_decay=0.0,
            eps=1e-8,
            maximize=False,
        )

    def _moments(self, tensors: list[Tensor], name: str) -> list[Tensor]:
        for each in tensors:
            if name not in self.state[each]:
                self.state[each][name] = torch.zeros_like(each)
        return [self.state[each][name] for each in tensors]


def orthogonalized(matrices: Tensor) -> Tensor:
    """[n, rows, columns]: each matrix with all its singular values brought near 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalized(matrices.mT).mT
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    matrices = matrices / (matrices.norm(dim=(1, 2), keepdim=True) + 1e-12)
    if is_faster_in_bfloat16() if matrices.is_cpu else torch.cuda.is_bf16_supported(False):
        matrices = matrices.bfloat16()
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = matrices @ matrices.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        matrices = torch.baddbmm(matrices, polynomial, matrices, beta=a)
    return matrices
