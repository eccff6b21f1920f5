"""Speculative decoding for translation and summarization models.

The names in `__all__` are the public API. They load on first use, as torch is slow to import.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from specdec.api import Generator, load
    from specdec.decoding.acceptance import Guesses
    from specdec.documents.result import DocumentResult, Passage
    from specdec.drafters.custom import Draft, Drafter, OutputRow, SourceRow
    from specdec.drafters.independent.model import SpecDrafter
    from specdec.errors import SpecDecError
    from specdec.postprocess import Result, Scored
    from specdec.projects.result import Correction, FileResult

__all__ = [
    "Correction",
    "DocumentResult",
    "Draft",
    "Drafter",
    "FileResult",
    "Generator",
    "Guesses",
    "OutputRow",
    "Passage",
    "Result",
    "Scored",
    "SourceRow",
    "SpecDecError",
    "SpecDrafter",
    "load",
]

# A name comes from the first of these modules that has it, and the light ones come first.
_MODULES = (
    "errors",
    "documents.result",
    "projects.result",
    "drafters.custom",
    "api",
    "decoding.acceptance",
    "drafters.independent.model",
)


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'specdec' has no attribute {name!r}")
    modules = (import_module(f"specdec.{module}") for module in _MODULES)
    return next(getattr(module, name) for module in modules if hasattr(module, name))


def __dir__() -> list[str]:
    return __all__
