"""A linear layer whose weights lie in the panels that c/products.h reads."""

import ctypes

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.model.native.library import Int, Pointer, call, fields

_STORAGES = (torch.float32, torch.float16, torch.int8)


class Matrix(ctypes.Structure):
    _fields_ = fields((Pointer, "panels scales biases"), (Int, "storage inputs outputs"))


class NativeLinear(nn.Module):
    """float32 in and out. An output is `scales * (stored @ inputs) + bias`."""

    def __init__(
        self, library: ctypes.CDLL, stored: Tensor, scales: Tensor, bias: Tensor | None
    ) -> None:
        """`stored` is [outputs, inputs] in float32, float16 or int8, and `scales` is [outputs]."""
        super().__init__()
        self.library = library
        outputs, inputs = stored.shape
        panel = library.panel_width()
        group = library.group_size() if stored.dtype == torch.int8 else 1
        spare = -outputs % panel
        if spare or inputs % group:
            stored = F.pad(stored, (0, -inputs % group, 0, spare))
        panels = stored.unflatten(1, (-1, group)).unflatten(0, (-1, panel)).transpose(1, 2)
        # `matrix` points into these.
        self._kept = [
            panels.clone(memory_format=torch.contiguous_format),
            F.pad(scales.float(), (0, spare)),
            torch.zeros(outputs + spare) if bias is None else F.pad(bias.float(), (0, spare)),
        ]
        addresses = (tensor.data_ptr() for tensor in self._kept)
        self.matrix = Matrix(*addresses, _STORAGES.index(stored.dtype), inputs, outputs)
        self._padded_width, self.weight_bytes = outputs + spare, panels.nbytes

    def forward(self, inputs: Tensor) -> Tensor:
        matrix = self.matrix
        if inputs.shape[-1] != matrix.inputs:
            raise ValueError(f"{inputs.shape[-1]} inputs for a layer of {matrix.inputs}")
        inputs = inputs.cpu().float().contiguous()
        outputs = inputs.new_empty(*inputs.shape[:-1], self._padded_width)
        rows = inputs.numel() // matrix.inputs
        call(self.library.linear, ctypes.byref(matrix), inputs.data_ptr(), rows, outputs.data_ptr())
        return outputs if self._padded_width == matrix.outputs else outputs[..., : matrix.outputs]
