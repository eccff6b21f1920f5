"""Linear layers with packed weights for CPUs, int8 quantisation, and the choice of a kernel.

A pass over a few tokens spends its time reading weights, and `F.linear` repacks them on every call.
These layers pack them once. They rely on our C code or on private PyTorch operators, so
`cpu_kernels` checks each on a small GEMM before it is used.
"""

import math
from collections.abc import Callable
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.hardware import cpu_name
from specdec.kernels.bindings import C, Fields, Library, buffer, call, stored, struct, zeros
from specdec.kernels.pages import empty_in_huge_pages

# A kernel builds a layer from an [outputs, inputs] weight and a bias, or returns None to decline.
Kernel = Callable[[Tensor, Tensor | None], nn.Module | None]

# Weights are converted this many outputs at a time, so that the copies stay in the CPU's cache.
_SLICE = 128


def cpu_kernels(
    dtype: torch.dtype, library: Library | None, follows_relu: bool = False
) -> list[Kernel]:
    """The kernels that work on this CPU, the fastest first.

    After a ReLU most inputs are zero. The C kernels skip those, so int8 does not rotate them.
    """
    kernels: list[Kernel] = [HalfStoredLinear.if_exact, OneDnnLinear]
    if dtype == torch.int8:
        kernels = [partial(Int8Linear, follows_relu=follows_relu)]
    elif dtype != torch.float32:
        kernels.reverse()  # oneDNN takes 16 bits only where the CPU computes in them
    probed_in = torch.float32 if dtype == torch.int8 else dtype
    native = {torch.float32: native_float32, torch.int8: native_int8}.get(dtype)
    if native and library:
        kernels.insert(0, partial(native, library, follows_relu=follows_relu))
    return [kernel for kernel in kernels if _works(kernel, probed_in)]


def pack(linear: nn.Linear, kernels: list[Kernel]) -> nn.Module:
    """An inference-only layer from the first kernel that accepts `linear`, or else `linear`."""
    for kernel in kernels:
        if (packed := kernel(linear.weight, linear.bias)) is not None:
            return packed
    return linear


class NativeLinear(nn.Module):
    """The C GEMM, with float32 in and out. It computes `scales * (stored @ inputs) + bias`."""

    def __init__(
        self,
        library: Library,
        packed: Tensor,
        inputs: int,
        scales: Tensor,
        bias: Tensor | None,
        follows_relu: bool = False,
    ) -> None:
        """`packed` is laid out as a `Matrix` in boundary.h. `scales` is [outputs]."""
        super().__init__()
        self.library, self.inputs, self.outputs = library, inputs, len(scales)
        self.weight_dtype, self.weight_bytes = packed.dtype, packed.nbytes
        padding = -self.outputs % library.panel_width()
        biases = torch.zeros_like(scales) if bias is None else bias
        self._scales, self._biases = (F.pad(t.float(), (0, padding)) for t in (scales, biases))
        self._padded_width = self.outputs + padding
        self.matrix: Fields = {
            "packed": stored(packed),
            "scales": buffer(self._scales),
            "biases": buffer(self._biases),
            "inputs": inputs,
            "outputs": self.outputs,
            "follows_relu": follows_relu,
        }
        self._matrix = struct("Matrix", **self.matrix)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.shape[-1] != self.inputs:
            raise ValueError(f"{inputs.shape[-1]} inputs for a layer of {self.inputs}")
        inputs = inputs.cpu().float().contiguous()
        outputs = inputs.new_empty(*inputs.shape[:-1], self._padded_width)
        rows = inputs.numel() // self.inputs
        call(self.library.linear, self._matrix, buffer(inputs), rows, buffer(outputs))
        return outputs if self._padded_width == self.outputs else outputs[..., : self.outputs]

    def fill(self, weight: Tensor, scale: float) -> bool:
        """Pack [outputs, inputs] float32 weights times `scale`. Returns whether they are exact."""
        is_exact = zeros("int64_t", 1).data
        call(self.library.pack_floats, self._matrix, buffer(weight), scale, is_exact)
        return bool(is_exact[0])

    def quantize(self, weight: Tensor) -> None:
        """Pack [outputs, inputs] float32 weights in int8, and set the scales."""
        call(self.library.pack_int8, self._matrix, buffer(weight))

    def rounded(self) -> "NativeLinear":
        """A copy with 4-bit weights (csrc/int4.h), unless skipping zeros reads fewer bytes."""
        if self.matrix["follows_relu"]:
            return self
        packed = empty_in_huge_pages(self.library.int4_bytes(self._matrix), torch.uint8)
        scales, biases = self._scales[: self.outputs], self._biases[: self.outputs]
        layer = NativeLinear(self.library, packed, self.inputs, scales, biases)
        call(self.library.round_to_int4, self._matrix, layer._matrix)
        return layer


def native_float32(
    build: Library, weight: Tensor, bias: Tensor | None, follows_relu: bool = False
) -> nn.Module:
    """Our C kernel. Like FBGEMM's, it stores the weights in 16 bits if that is lossless."""
    weight = weight.float().contiguous()
    outputs, inputs = weight.shape
    for scale in (*_half_scales(weight), None):
        dtype = torch.float32 if scale is None else torch.float16
        packed = torch.empty(outputs + -outputs % build.panel_width(), inputs, dtype=dtype)
        scales = weight.new_full([outputs], 1 / (scale or 1))
        if NativeLinear(build, packed, inputs, scales, None).fill(weight, scale or 1):
            break
    kept = empty_in_huge_pages(packed.numel(), dtype).copy_(packed.flatten())
    return NativeLinear(build, kept, inputs, scales, bias, follows_relu)


def native_int8(
    build: Library, weight: Tensor, bias: Tensor | None, follows_relu: bool = False
) -> nn.Module:
    outputs, inputs = weight.shape
    size = (outputs + -outputs % build.panel_width()) * (inputs + -inputs % build.group_size())
    packed = empty_in_huge_pages(size, torch.int8)
    layer = NativeLinear(
        build, packed, inputs, torch.ones(outputs, device="cpu"), bias, follows_relu
    )
    layer.quantize(weight.float().contiguous())
    return layer


class HalfStoredLinear(nn.Module):
    """float32 arithmetic on weights that are stored in 16 bits without loss (FBGEMM).

    BART and T5 were trained in 16 bits and published in 32, so half of their bytes are zeros.
    Leaving those unread halves the time of a pass and changes no weight.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, scale: float) -> None:
        super().__init__()
        self.undo_scale = None if scale == 1 else torch.tensor(1 / scale, dtype=torch.float32)
        self.packed = torch.ops.quantized.linear_prepack_fp16(
            weight.float() * scale, None if bias is None else bias.float() * scale
        )

    @classmethod
    def if_exact(cls, weight: Tensor, bias: Tensor | None) -> nn.Module | None:
        # A scale of 1 spares it a multiplication in every call.
        scales = (1.0, *scales) if (scales := _half_scales(weight)) else ()
        scale = next((scale for scale in scales if _fits_float16(weight, scale)), None)
        return None if scale is None else cls(weight, bias, scale)

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.dtype != torch.float32:
            return self.forward(inputs.float()).to(inputs.dtype)
        # `op` skips a search of the arguments, which takes a third of a small layer's time.
        outputs = torch.ops.quantized.linear_dynamic_fp16.op(inputs, self.packed)
        return outputs if self.undo_scale is None else outputs.mul_(self.undo_scale)

    __call__ = forward  # nothing hooks into a packed layer


class OneDnnLinear(nn.Module):
    """float32 or bfloat16 weights in oneDNN's blocked layout."""

    # oneDNN picks its layout for a given number of rows. The layout for 16 rows is also the best
    # for 512, and the layout for 1 row is not.
    _TYPICAL_ROWS = 16

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight, self._TYPICAL_ROWS)
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        gemm = torch.ops.mkldnn._linear_pointwise
        return gemm(inputs, self.packed, self.bias, "none", [], "")


class Int8Linear(nn.Module):
    """The int8 fallback for any CPU. It saves memory but no time, as its GEMM is float32."""

    def __init__(self, weight: Tensor, bias: Tensor | None, follows_relu: bool = False) -> None:
        super().__init__()
        self.follows_relu = follows_relu
        self.levels, self.scales = quantized_weights(weight, rotates=not follows_relu)
        self.bias = bias

    def forward(self, inputs: Tensor) -> Tensor:
        rows = inputs.flatten(end_dim=-2)
        levels, scales = quantized(rows if self.follows_relu else rotated(rows))
        sums = torch.cat([F.linear(levels, part.float()) for part in self.levels.split(_SLICE)], 1)
        outputs = (sums * scales[:, None] * self.scales).unflatten(0, inputs.shape[:-1])
        return outputs if self.bias is None else outputs + self.bias


class ScaledEmbedding(nn.Module):
    """A table in fewer bits, with a scale for each row. Its outputs are float32."""

    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        super().__init__()
        self.weight, self.scales = weight, scales

    @classmethod
    def in_int8(cls, table: Tensor) -> "ScaledEmbedding":
        return cls(*quantized_weights(table))

    @classmethod
    def in_float16(cls, table: Tensor) -> "ScaledEmbedding | None":
        """None if that would change a weight."""
        for scale in _half_scales(table):
            if _fits_float16(table, scale):
                halves = torch.empty_like(table, dtype=torch.float16)
                for own, part in zip(halves.split(_SLICE), table.split(_SLICE), strict=True):
                    own.copy_(part * scale)
                return cls(halves, table.new_full([len(table)], 1 / scale))
        return None

    def forward(self, tokens: Tensor) -> Tensor:
        ids = tokens.numpy()  # NumPy takes a fifth of the time over a few tokens
        return torch.from_numpy(self.weight.numpy()[ids] * self.scales.numpy()[ids, None])


def quantized(rows: Tensor) -> tuple[Tensor, Tensor]:
    """[n, width] -> whole numbers from -127 to 127, in float32, and each row's scale, [n]."""
    rows = rows.float()
    scales = rows.abs().amax(dim=1).clamp(min=1e-30) / 127
    return (rows / scales[:, None]).round_(), scales


def rotated(rows: Tensor) -> Tensor:
    """The Walsh-Hadamard transform of each block of columns: [n, width], in float32.

    A few of a token's activations are far larger than the rest, which one int8 scale would round
    to nothing. This spreads them over their block, as in QuaRot (Ashkboos et al. 2024). Weights
    get the inverse, so the products stay the same.
    """
    matrix = _hadamard(rows.shape[1])
    return (rows.float().reshape(-1, len(matrix)) @ matrix).view(rows.shape)


def _rotated_weights(rows: Tensor) -> Tensor:
    return rotated(rows).div_(len(_hadamard(rows.shape[1])))


@cache
def _hadamard(width: int) -> Tensor:
    """For the longest blocks that divide this width."""
    size = min(width & -width, C.LONGEST_ROTATION)
    signs = range(size if size >= C.SHORTEST_ROTATION else 1)
    rows = [[(-1) ** (row & column).bit_count() for column in signs] for row in signs]
    return torch.tensor(rows, dtype=torch.float32, device="cpu")


def quantized_weights(weight: Tensor, rotates: bool = False) -> tuple[Tensor, Tensor]:
    """Quantise each output separately: [outputs, inputs] int8 weights, and [outputs] scales."""
    levels = torch.empty_like(weight, dtype=torch.int8)
    scales = torch.empty(len(weight), dtype=torch.float32)
    for start in range(0, len(weight), _SLICE):
        part = slice(start, start + _SLICE)
        levels[part], scales[part] = quantized(
            _rotated_weights(weight[part]) if rotates else weight[part]
        )
    return levels, scales


def has_bfloat16_arithmetic() -> bool:
    is_supported = getattr(torch.cpu, "_is_avx512_bf16_supported", None)  # private to PyTorch
    return bool(is_supported and is_supported())


@cache
def is_faster_in_bfloat16() -> bool:
    """Whether bfloat16 GEMM beats float32 on this CPU. On Intel's it does so only with AMX."""
    has_amx = getattr(torch.cpu, "_is_amx_tile_supported", bool)  # private to PyTorch
    return has_bfloat16_arithmetic() and (has_amx() or "Intel" not in cpu_name())


def _half_scales(weight: Tensor) -> tuple[float, ...]:
    """The powers of two that may make every weight exact in float16."""
    low, high = weight.aminmax()
    if not math.isfinite(largest := max(-low.item(), high.item())):
        return ()
    # bfloat16's small values underflow in float16 unless they are scaled up first.
    scale = 2.0 ** min(15 - math.frexp(largest)[1], 24)
    return (scale,) if scale >= 1 else (1.0, scale)


def _fits_float16(weight: Tensor, scale: float) -> bool:
    # Slices stay in the CPU's cache, and let the check stop at the first inexact one.
    slices = (part.float() * scale for part in weight.split(128))
    return all(torch.equal(part.half().float(), part) for part in slices)


def _works(kernel: Kernel, dtype: torch.dtype) -> bool:
    """Whether the kernel runs here and gives the exact result for a small GEMM."""
    # int8 does not rotate rows of this width.
    weight = (torch.arange(32 * 24).view(32, 24) % 5 - 2).to(dtype)
    inputs, bias = weight[:27].clone(), weight[:, 0].clone()
    # A value of 127 in each row makes its int8 scale 1, so quantising is exact. Each is multiplied
    # by 0, so the sums stay small enough to be exact in bfloat16.
    weight[:, 0], weight[:, 1], inputs[:, 0], inputs[:, 1] = 127, 0, 0, -127
    try:
        layer = kernel(weight, bias)
        return layer is not None and torch.equal(layer(inputs), F.linear(inputs, weight, bias))
    except (AttributeError, RuntimeError):
        return False
