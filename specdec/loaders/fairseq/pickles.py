"""Read a fairseq checkpoint's file without running any code that it holds."""

import argparse
import collections
import pickle
import re
import threading
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch

from specdec.errors import SpecDecError, failing_as

# Classes that older checkpoints hold instances of: training meters, and the settings' containers.
_RECORD_CLASSES = [
    *(
        f"{module}.{kind}Meter"
        for module in ("fairseq.meters", "fairseq.logging.meters")
        for kind in ("Average", "Stopwatch", "Sum", "Time")
    ),
    *(f"omegaconf.nodes.{kind}Node" for kind in ("Any", "Boolean", "Float", "Integer", "String")),
    "omegaconf.base.ContainerMetadata",
    "omegaconf.base.Metadata",
    "omegaconf.dictconfig.DictConfig",
    "omegaconf.listconfig.ListConfig",
]
# PyTorch keeps one list of allowed types for the whole process.
_ALLOWED_TYPES_LOCK = threading.Lock()


def plain_data_types(record_class: Callable[[str], Any]) -> list[Any]:
    """What checkpoints hold beside tensors, in the form of `torch.serialization.safe_globals`.

    `record_class` gives the class to use for one of fairseq's or omegaconf's dotted names.
    """
    builders = [np.zeros(0).__reduce__()[0], np.float64(0).__reduce__()[0]]
    return [
        *(argparse.Namespace, collections.defaultdict, Any, bool, dict, float, int, list, str),
        *(np.ndarray, np.dtype, *{type(np.dtype(code)) for code in "?bBhHiIlLqQefd"}),
        *(
            (builder, f"numpy.{core}.multiarray.{name}")
            for builder, name in zip(builders, ("_reconstruct", "scalar"), strict=True)
            for core in ("core", "_core")
        ),
        *((record_class(name), name) for name in _RECORD_CLASSES),
    ]


def read_pickle(path: Path) -> Any:
    """The file's content. Meters become None, and omegaconf's containers plain ones."""
    with _ALLOWED_TYPES_LOCK, failing_as(f"cannot read the checkpoint {path}", Exception):
        # Leaving the block forgets its types, so it takes none that were allowed before.
        allowed = torch.serialization.get_safe_globals()
        extra = [kind for kind in plain_data_types(lambda name: _Record) if kind not in allowed]
        try:
            with torch.serialization.safe_globals(extra):
                content = torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
        except pickle.UnpicklingError as error:
            if found := re.search(r"GLOBAL ([\w.]+)", str(error)):
                raise SpecDecError(
                    f"{path} is refused: loading it would run {found[1]}, which is not plain data"
                ) from None
            raise not_a_checkpoint(path) from error
        return _plain(content)


def not_a_checkpoint(path: Path) -> SpecDecError:
    return SpecDecError(
        f"{path} is a file, but not a fairseq checkpoint, or a damaged one; "
        "for a Hugging Face checkpoint, give its folder or its hub name"
    )


class _Record:
    """Takes an object's attributes, and has none of its methods."""


def _plain(value: Any) -> Any:
    if isinstance(value, _Record) or type(value).__module__.startswith(("omegaconf", "fairseq")):
        return _plain(vars(value).get("_content", vars(value).get("_val")))
    if isinstance(value, argparse.Namespace):
        return argparse.Namespace(**_plain(vars(value)))
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list) else value
