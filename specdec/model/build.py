"""Fill a model with weights, one layer at a time, so that memory never holds two copies."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from specdec.hardware import release_freed_memory
from specdec.kernels.linear import ScaledEmbedding, pack
from specdec.model.backend import Backend
from specdec.model.config import ModelConfig
from specdec.model.layers import FeedForward, Widened
from specdec.model.transformer import EncoderDecoder, Stack

# Gives the tensor for one of a model's parameter names, in the shape asked for.
WeightReader = Callable[[str, torch.Size], Tensor]
Model = TypeVar("Model", bound=nn.Module)


class _NoInitialization(TorchFunctionMode):
    """Drawing weights on the meta device imports PyTorch's compiler: seconds, and 100 MB."""

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if getattr(function, "__module__", None) == "torch.nn.init":
            return kwargs["tensor"]
        return function(*args, **kwargs or {})


def build_model(make: Callable[[], Model], read: WeightReader, backend: Backend) -> Model:
    """A frozen model with packed linear layers."""
    model, dtype, device = _without_weights(make), backend.precision, backend.device
    is_verifier = isinstance(model, EncoderDecoder)
    # T5's feed-forward outputs overflow float16, and so does the sum that its norms read.
    is_t5 = any(isinstance(module, nn.RMSNorm) for module in model.modules())
    overflows = is_t5 and backend.compute_dtype(dtype) == torch.float16
    after_relu = {
        f"{name}.down"
        for name, module in model.named_modules()
        if isinstance(module, FeedForward) and module.is_sparse
    }
    vocabulary_tables: list[nn.Parameter] = []
    for module_name in [name for name, _ in model.named_modules()]:
        module = model.get_submodule(module_name)
        is_wide = overflows and (isinstance(module, nn.RMSNorm) or module_name.endswith(".down"))
        stored = torch.float32 if is_wide or dtype == torch.int8 else dtype
        computed = backend.compute_dtype(stored, is_verifier and module_name.startswith("encoder"))
        for name, empty in list(module.named_parameters(recurse=False)):
            tensor = read(f"{module_name}.{name}", empty.shape).to(device, stored)
            parameter = nn.Parameter(tensor.to(computed).contiguous(), requires_grad=False)
            if name == "weight" and module_name.endswith(("embedding", "output")):
                parameter = _tied(parameter, vocabulary_tables)
            setattr(module, name, parameter)
        if isinstance(module, nn.Linear):
            precision = dtype if dtype == torch.int8 else computed
            packed = pack(module, backend.kernels(precision, module_name in after_relu))
            model.set_submodule(module_name, Widened(packed, stored) if is_wide else packed)
        elif is_wide:
            model.set_submodule(module_name, Widened(module, dtype))
    if dtype == torch.int8:
        _shrink_embeddings(model, ScaledEmbedding.in_int8)
    elif dtype == torch.float32 and backend.library:
        _shrink_embeddings(model, ScaledEmbedding.in_float16)
    for parameter in model.parameters():
        if parameter.is_cpu:  # it may map a file, which may change
            parameter.data = parameter.data.clone()
    model.to(device).eval()
    for stack in model.children():
        if isinstance(stack, Stack):
            bias = stack.bias_by_offset()
            stack.runner = backend.runner(list(stack.layers), stack.final_norm, bias)
    return model


def build_encoder_decoder(
    config: ModelConfig, read: WeightReader, backend: Backend
) -> EncoderDecoder:
    model = build_model(lambda: EncoderDecoder(config, backend), read, backend)
    release_freed_memory()
    return model


def build_small_model(
    make: Callable[[], Model],
    tensors: Mapping[str, Tensor],
    backend: Backend,
    precision: torch.dtype = torch.float32,
) -> Model:
    """A frozen float32 model from its whole state dict, with linear layers in `precision`."""
    model = _without_weights(make)
    model.load_state_dict(tensors, assign=True)
    model.requires_grad_(False).to(backend.device, torch.float32).eval()
    for name, module in list(model.named_modules()):
        if isinstance(module, nn.Linear):
            model.set_submodule(name, pack(module, backend.kernels(precision)))
    return model


def _shrink_embeddings(model: nn.Module, shrink: Callable[[Tensor], nn.Module | None]) -> None:
    shrink = cache(shrink)  # tied tables stay tied
    for name, module in list(model.named_modules()):
        if name.endswith(".embedding") and (smaller := shrink(module.weight)):
            model.set_submodule(name, smaller)


def _without_weights(make: Callable[[], Model]) -> Model:
    with torch.device("meta"), _NoInitialization():
        return make()


def _tied(table: nn.Parameter, earlier: list[nn.Parameter]) -> nn.Parameter:
    """An earlier table with the same values, if there is one."""
    for other in earlier:
        if table.dtype == other.dtype and torch.equal(table, other):
            return other
    earlier.append(table)
    return table
