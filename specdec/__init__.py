"""Speculative decoding for translation and summarization models.

The names in `__all__` are the public API. They load on first use, as torch is slow to import.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from specdec.api import Generator, load
    from specdec.documents.result import DocumentResult, Passage
    from specdec.drafters.custom import Draft, Drafter, OutputRow, SourceRow
    from specdec.errors import SpecDecError
    from specdec.postprocess import Result, Scored

__all__ = [
    "DocumentResult",
    "Draft",
    "Drafter",
    "Generator",
    "OutputRow",
    "Passage",
    "Result",
    "Scored",
    "SourceRow",
    "SpecDecError",
    "load",
]

_HOMES = {
    "DocumentResult": "documents.result",
    "Draft": "drafters.custom",
    "Drafter": "drafters.custom",
    "Generator": "api",
    "OutputRow": "drafters.custom",
    "Passage": "documents.result",
    "Result": "postprocess",
    "Scored": "postprocess",
    "SourceRow": "drafters.custom",
    "SpecDecError": "errors",
    "load": "api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'specdec' has no attribute {name!r}")
    return getattr(import_module(f"specdec.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
