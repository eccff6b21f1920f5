"""The one choice, made at load, of where and how a model computes: PyTorch or the C code."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.errors import SpecDecError, option
from specdec.kernels.bindings import Library, find_library
from specdec.kernels.fusion import Fusion, simulates_gpu
from specdec.kernels.gpu_linear import FusedLinear
from specdec.kernels.linear import Kernel, NativeLinear, cpu_kernels, is_faster_in_bfloat16
from specdec.model.runners import LayerRunner, NativeRunner, TorchRunner
from specdec.options import DTYPES


@dataclass(frozen=True)
class Backend:
    """A verifier and its drafter are both built on one of these."""

    device: torch.device
    # The type that the weights are rounded to.
    precision: torch.dtype
    # The C code, if it is in use.
    library: Library | None
    # Whether the device is a GPU, or a CPU that simulates one.
    is_gpu: bool
    # Whether passes are padded, and on a GPU recorded as CUDA graphs.
    uses_graphs: bool
    # The Triton kernels, if they are in use.
    fusion: Fusion | None = field(default=None, compare=False)
    _kernels: dict[tuple, list[Kernel]] = field(default_factory=dict, compare=False)

    @classmethod
    def choose(
        cls, device: str | torch.device | None = None, dtype: str | torch.dtype = "float32"
    ) -> "Backend":
        if (dtype := str(dtype).removeprefix("torch.")) not in DTYPES:
            raise SpecDecError(
                f"{option('dtype')} must be one of {', '.join(DTYPES)}, not {dtype!r}"
            )
        device = choose_device(device, dtype)
        if device.type == "cuda":
            # cuDNN's attention builds a plan for each new shape, and text brings hundreds.
            torch.backends.cuda.enable_cudnn_sdp(False)
        is_gpu = device.type == "cuda" or simulates_gpu()
        wants_graphs = os.environ.get("SPECDEC_STATIC", str(int(is_gpu))) == "1"
        # On a CPU, graphs in float16 are a rehearsal of a GPU's arithmetic.
        library = None if is_gpu or (wants_graphs and dtype == "float16") else _library()
        uses_graphs = wants_graphs and library is None
        fuses = is_gpu and uses_graphs and os.environ.get("SPECDEC_TRITON") != "0"
        precision = getattr(torch, dtype)
        return cls(device, precision, library, is_gpu, uses_graphs, Fusion() if fuses else None)

    @property
    def host_library(self) -> Library | None:
        """The C code beside a GPU, for drafters that run on the host."""
        return _library() if self.is_gpu else None

    @property
    def precision_name(self) -> str:
        return str(self.precision).removeprefix("torch.")

    @property
    def drafting_precision(self) -> torch.dtype:
        """The attached drafter's. In C, int8 halves its time, and its guesses are as good."""
        return torch.int8 if self.library else torch.float32

    def kernels(self, dtype: torch.dtype, follows_relu: bool = False) -> list[Kernel]:
        """The linear kernels to try, the fastest first."""
        if self.is_gpu:
            # Triton's interpreter would take minutes over a model's matrices.
            return [FusedLinear] if dtype == torch.float32 and self.device.type == "cuda" else []
        if (key := (dtype, follows_relu)) not in self._kernels:
            self._kernels[key] = cpu_kernels(dtype, self.library, follows_relu)
        return self._kernels[key]

    def compute_dtype(self, stored: torch.dtype, for_encoder: bool = False) -> torch.dtype:
        """The type of a model's states, if its weights are rounded to `stored`.

        A pass is bound by memory, and the C code stores 16-bit weights in 16 bits anyway. An
        encoder is bound by arithmetic, which some CPUs do faster in bfloat16.
        """
        if self.library:
            is_faster = stored == torch.bfloat16 and for_encoder and is_faster_in_bfloat16()
            return stored if is_faster else torch.float32
        return torch.float32 if stored == torch.int8 else stored

    def runner(
        self, layers: Sequence[Any], final_norm: nn.Module, bias: Tensor | None
    ) -> LayerRunner:
        """For layers that were packed with `kernels`."""
        is_packed_for_c = isinstance(layers[0].feed_forward.up, NativeLinear)
        return (NativeRunner if is_packed_for_c else TorchRunner)(layers, final_norm, bias)

    def rounded_linear(
        self, weight: Tensor, bias: Tensor | None = None
    ) -> Callable[[Tensor], Tensor]:
        """A packed layer for the attached drafter, which rounds float32 `weight` to 16 bits."""
        for part in weight.split(1024):  # in place, as a vocabulary's table is large
            part.copy_(part.half())
        for kernel in self.kernels(self.drafting_precision):
            if (packed := kernel(weight, bias)) is not None:
                return packed
        return partial(F.linear, weight=weight, bias=bias)


def _library() -> Library | None:
    return None if os.environ.get("SPECDEC_NATIVE") == "0" else find_library()


def choose_device(
    name: str | torch.device | None, dtype: str = "float32", default_gpu: int | None = None
) -> torch.device:
    """`default_gpu` is the index to use if the name gives none: under torchrun, the local rank."""
    if name is None:
        name = "cuda" if torch.cuda.is_available() and dtype != "int8" else "cpu"
    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise SpecDecError(f"{option('device')} must be cpu, cuda or cuda:N, not {name!r}")
    if dtype == "int8" and (device.type == "cuda" or simulates_gpu()):
        raise SpecDecError(f"{option('dtype')} int8 is for CPUs: on a GPU, use float16 or bfloat16")
    if device.type == "cpu":
        return device
    if device.index is None and default_gpu is not None:
        device = torch.device("cuda", default_gpu)
    if (device.index or 0) >= torch.cuda.device_count():
        raise SpecDecError(
            f"{option('device')} {device}: PyTorch finds {torch.cuda.device_count()} GPUs here"
        )
    return device
