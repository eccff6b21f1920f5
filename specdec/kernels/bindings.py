"""Find the build of the C code that suits this CPU, and mirror its structures for ctypes.

The structures are those of microkernel.h, layers.h and model.h. They keep no tensor alive.
"""

import ctypes
import logging
import platform
import sys
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Int, Pointer = ctypes.c_int64, ctypes.c_void_p

logger = logging.getLogger(__name__)

# By PyTorch's name for what the CPU can do, or else by the machine's. The fastest come first.
_BUILDS = {
    "AVX512": ("amx", "avx512_vnni", "avx512", "avx2"),
    "AVX2": ("avx_vnni", "avx2"),
    "aarch64": ("neon",),
    "arm64": ("neon",),
}
# In the order of `Storage` in csrc/microkernel.h.
STORAGES = (torch.float32, torch.float16, torch.int8, "int4")
# As in csrc/logits.h: a row of logits is padded to a multiple of this.
LOGITS_CHUNK = 256


def fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    """Build a ctypes `_fields_` list from pairs of a type and space-separated names."""
    return [(name, kind) for kind, names in groups for name in names.split()]


def call(function: Any, *arguments: object) -> None:
    """Call an entry point with PyTorch's thread count, as the two share one OpenMP runtime."""
    if not function(*arguments, torch.get_num_threads()):
        raise MemoryError


@cache
def find_library() -> ctypes.CDLL | None:
    """The best build that this CPU runs. If there is none, it says why, once."""
    names = _BUILDS.get(torch.backends.cpu.get_cpu_capability(), _BUILDS.get(platform.machine()))
    cause = "this CPU has neither AVX2 nor Arm's dot-product instructions"
    if sys.platform == "win32":
        names, cause = (), "there are none for Windows, except under WSL"
    for path in map(build_path, names or ()):
        try:
            if (build := open_build(path)).runs_here():
                return build
        except (OSError, AttributeError) as error:
            missing = "they were not compiled: install a C compiler, and then specdec again"
            cause = f"they do not load ({error})" if path.exists() else missing
    logger.warning("decoding takes a slower path without the C kernels, as %s", cause)
    return None


def build_path(name: str) -> Path:
    return Path(__file__).with_name(f"_{name}.abi3.so")


def open_build(path: Path) -> ctypes.CDLL:
    build = ctypes.CDLL(str(path))
    for name, types in signatures().items():
        function = getattr(build, name)
        function.argtypes, function.restype = types, Int
    return build


class Matrix(ctypes.Structure):
    """Mirrors `Matrix` in csrc/microkernel.h, which describes the packed layout."""

    _fields_ = fields((Pointer, "packed scales biases"), (Int, "storage inputs outputs"))


class Norm(ctypes.Structure):
    _fields_ = fields((Pointer, "weight bias"), (ctypes.c_double, "epsilon"))

    @classmethod
    def of(cls, norm: Any) -> "Norm":
        if isinstance(norm, nn.Identity):
            return cls()
        bias = norm.bias.data_ptr() if isinstance(norm, nn.LayerNorm) else None
        return cls(norm.weight.data_ptr(), bias, norm.eps)


class Sublayer(ctypes.Structure):
    _fields_ = fields((Norm, "norm"), (Matrix, "in_ out"))

    @classmethod
    def of(cls, norm: nn.Module, in_: Any, out: Any) -> "Sublayer":
        return cls(Norm.of(norm), in_.matrix, out.matrix)


class LayerWeights(ctypes.Structure):
    _fields_ = fields((Sublayer, "self_attention cross_attention feed_forward"))

    @classmethod
    def of(cls, layer: Any) -> "LayerWeights":
        own, forward, cross = layer.self_attention, layer.feed_forward, Sublayer()
        if layer.is_decoder:
            across = layer.cross_attention
            cross = Sublayer.of(layer.cross_attention_norm, across.query, across.out)
        return cls(
            Sublayer.of(layer.self_attention_norm, own.qkv, own.out),
            cross,
            Sublayer.of(layer.feed_forward_norm, forward.up, forward.down),
        )


class StackWeights(ctypes.Structure):
    _fields_ = fields(
        (Pointer, "layers"),
        (Int, "depth heads head_width pre_norm activation"),
        (ctypes.c_double, "attention_scale"),
        (Pointer, "bias"),
        (Int, "tables reach"),
        (Norm, "final_norm"),
    )


class Store(ctypes.Structure):
    _fields_ = fields((Pointer, "data"), (Int, "slots capacity storage"))

    @classmethod
    def of(cls, store: Tensor) -> "Store":
        return cls(store.data_ptr(), store.shape[1], store.shape[4], STORAGES.index(store.dtype))


class Pass(ctypes.Structure):
    _fields_ = fields(
        (Pointer, "sequences"),
        (Int, "sequence_count"),
        (Pointer, "paths positions"),
        (Store, "target source"),
    )


class Embedding(ctypes.Structure):
    _fields_ = fields(
        (Pointer, "table row_scales positions"),
        (Int, "width unpositioned_token"),
        (ctypes.c_double, "scale"),
        (Norm, "norm"),
    )

    @classmethod
    def of(cls, stack: Any) -> "Embedding":
        table, scales = stack.embedding.weight, getattr(stack.embedding, "scales", None)
        return cls(
            table.data_ptr(),
            None if scales is None else scales.data_ptr(),
            None if stack.positions is None else stack.positions.weight.data_ptr(),
            table.shape[1],
            -1 if stack.unpositioned_token is None else stack.unpositioned_token,
            stack.embedding_scale,
            Norm.of(stack.embedding_norm),
        )


class Encoder(ctypes.Structure):
    _fields_ = fields((Embedding, "embedding"), (Pointer, "stack"))


class Decoder(ctypes.Structure):
    _fields_ = fields(
        (Embedding, "embedding"),
        (Pointer, "stack key_values"),
        (Matrix, "output"),
        (ctypes.c_double, "output_scale"),
    )


def signatures() -> dict[str, list[Any]]:
    encoder, decoder, pass_ = map(ctypes.POINTER, (Encoder, Decoder, Pass))
    # Every drafter's last arguments: the requests, their count, the drafts and the threads.
    drafting = [Pointer, Int, Pointer, Int]
    return {
        "runs_here": [],
        "panel_width": [],
        "group_size": [],
        "team_size": [Int],
        "linear": [Pointer, Pointer, Int, Pointer, Int],
        "pack_floats": [Pointer, Pointer, ctypes.c_double, Int],
        "int4_bytes": [Pointer],
        "round_to_int4": [Pointer, Pointer, Int],
        "run_stack": [Pointer, Pointer, Pointer, Int],
        "encode": [encoder, decoder, pass_, Pointer, Pointer, Int],
        "verify": [decoder, pass_, Pointer, Pointer, Int, Int, Pointer, Pointer, Pointer, Int],
        "best_candidates": [decoder, Pointer, Pointer, Int, Int, Pointer, Int],
        "candidates_bytes": [Pointer, Int],
        "read_source": [Pointer, pass_, Pointer, Pointer, Pointer, Int],
        "draft_attached": [Pointer, pass_, Pointer, *drafting],
        "draft_copies": [Pointer, Pointer, *drafting],
        "draft_independent": [Pointer, Pointer, Pointer, Pointer, Pointer, *drafting],
        "draft_self": [decoder, pass_, Pointer, ctypes.c_double, *drafting],
    }
