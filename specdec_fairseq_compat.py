"""Let fairseq 0.12.2 run on today's Python and PyTorch, with its files left as they are.

A `.pth` file calls `install` as Python starts, because fairseq fails before it reads `--user-dir`.
Nothing happens until fairseq or hydra is imported. docs/fairseq.md lists each change.
"""

# Every Python process in the environment runs these imports, so all the others are local.
from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

    Execute = Callable[[Any], None]

# The encoder layer keeps a second copy of these weights, which only its fast path uses.
_FAST_PATH_WEIGHTS = [
    f"{layer}_{kind}"
    for layer in ("in_proj", "out_proj", "fc1", "fc2")
    for kind in ("weight", "bias")
]


def _allow_dataclass_defaults(module: Any, execute: Execute) -> None:
    """Make the module's dataclasses hashable: Python 3.11 refuses unhashable field defaults."""
    import dataclasses

    original: Any = dataclasses.dataclass

    def dataclass(cls: Any = None, /, **settings: Any) -> Any:
        if cls is None:
            return lambda cls: dataclass(cls, **settings)
        cls = original(cls, **settings)
        if cls.__module__ == module.__name__ and cls.__hash__ is None:
            cls.__hash__ = object.__hash__
        return cls

    dataclasses.dataclass = dataclass
    try:
        execute(module)
    finally:
        dataclasses.dataclass = original


def _allow_checkpoint_contents(module: Any, execute: Execute) -> None:
    """Let `torch.load` read the plain data in checkpoints, with `weights_only` still on."""
    import pkgutil

    import torch

    from specdec.loaders.fairseq.stored import plain_data_types

    execute(module)
    torch.serialization.add_safe_globals(plain_data_types(pkgutil.resolve_name))


def _drop_encoder_fast_path(module: Any, execute: Execute) -> None:
    """Turn off the fast path, which fails on padded batches and gets no gradients."""
    execute(module)
    layer_class = module.TransformerEncoderLayerBase
    original_init = layer_class.__init__

    def init(layer: Any, *args: Any, **settings: Any) -> None:
        original_init(layer, *args, **settings)
        layer.can_use_fastpath = False
        for name in _FAST_PATH_WEIGHTS:
            delattr(layer, name)

    def load(layer: Any, weights: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name in _FAST_PATH_WEIGHTS:
            weights.pop(prefix + name, None)
        super(layer_class, layer)._load_from_state_dict(weights, prefix, *rest)

    layer_class.__init__ = init
    layer_class._load_from_state_dict = load


def _broadcast_with_torch(module: Any, execute: Execute) -> None:
    """Broadcast with torch: fairseq sends helper classes that `torch.load` now refuses."""
    import torch.distributed

    def broadcast(value: Any, src_rank: int, group: Any, dist_device: Any) -> Any:
        box = [value]
        torch.distributed.broadcast_object_list(box, src_rank, group, dist_device)
        return box[0]

    execute(module)
    module._broadcast_object_slow = broadcast


def _block_repeated_ngrams(module: Any, execute: Execute) -> None:
    """Fix the n-gram blocker, which reads the unused end of the token buffer and blocks nothing."""
    execute(module)
    original = module.NGramRepeatBlock._no_repeat_ngram

    def block(blocker: Any, tokens: Any, lprobs: Any, bsz: int, beam_size: int, step: int) -> Any:
        return original(blocker, tokens[:, : step + 1], lprobs, bsz, beam_size, step)

    module.NGramRepeatBlock._no_repeat_ngram = block


def _copy_settings_alone(module: Any, execute: Execute) -> None:
    """omegaconf copies a setting with the whole tree around it, and then drops that tree."""
    import copy
    from types import SimpleNamespace

    from omegaconf import basecontainer

    def deepcopy(node: Any) -> Any:
        parent = node._get_parent()
        return copy.deepcopy(node, {id(parent): parent})

    execute(module)
    vars(basecontainer)["copy"] = SimpleNamespace(deepcopy=deepcopy)


def _restore_find_module(module: Any, execute: Execute) -> None:
    """Hydra's plugin scan calls a method that Python 3.12 removed."""
    import importlib
    import pkgutil
    from types import SimpleNamespace

    loader = SimpleNamespace(load_module=importlib.import_module)
    finder = SimpleNamespace(find_module=lambda name: loader)

    def walk_packages(*args: Any, **settings: Any) -> Any:
        for found in pkgutil.walk_packages(*args, **settings):
            yield finder, found.name, found.ispkg

    execute(module)
    module.pkgutil = SimpleNamespace(walk_packages=walk_packages)


_FIXES = {
    "hydra.conf": _allow_dataclass_defaults,
    "fairseq.dataclass.configs": _allow_dataclass_defaults,
    "fairseq.models.transformer.transformer_config": _allow_dataclass_defaults,
    "fairseq.dataclass.utils": _copy_settings_alone,
    "fairseq.checkpoint_utils": _allow_checkpoint_contents,
    "fairseq.modules.transformer_layer": _drop_encoder_fast_path,
    "fairseq.distributed.utils": _broadcast_with_torch,
    "fairseq.ngram_repeat_block": _block_repeated_ngrams,
}
if sys.version_info >= (3, 12):
    _FIXES["hydra.core.plugins"] = _restore_find_module


def _needs_fixing(package: str) -> bool:
    """Other releases, such as a current hydra in use by another project, are left alone."""
    version = getattr(sys.modules[package], "__version__", "")
    if package == "fairseq":
        return version == "0.12.2"
    from importlib.metadata import distributions

    return any(found.version.startswith("1.0.") for found in distributions(name="hydra-core"))


class _Finder:
    """Wraps the loading of the modules in `_FIXES`."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        # hydra has a pytest plugin, so pytest's finder takes its modules unless ours is ahead.
        if name == "omegaconf":
            sys.meta_path.sort(key=lambda finder: finder is not self)
        if name not in _FIXES or not _needs_fixing(name.partition(".")[0]):
            return None
        from importlib.machinery import PathFinder

        spec: Any = PathFinder.find_spec(name, path)
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: _FIXES[name](module, execute)
        return spec


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
