"""Run one system in its own process, so that it has its own thread pool and peak memory."""

import logging
import multiprocessing
import signal
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from importlib import import_module
from typing import Any, TypeVar, cast

from specdec.errors import SpecDecError, first_line
from specdec.evaluation.bench import Outcome, System
from specdec.hardware import peak_memory

Answer = TypeVar("Answer")

# Set in the child process only.
_system: System


class Worker:
    """`module` names a module of `specdec.evaluation.bench`. Only the child process imports it."""

    def __init__(self, name: str, module: str) -> None:
        self.name = name
        self._module = f"specdec.evaluation.bench.{module}"
        context = multiprocessing.get_context("spawn")
        self._process = ProcessPoolExecutor(1, context, initializer=_silence_child)

    def __enter__(self) -> "Worker":
        return self

    def __exit__(self, *exception: object) -> None:
        self._process.shutdown(cancel_futures=True)

    def call(self, function: str, *arguments: object) -> None:
        self._ask(_call, self._module, function, *arguments)

    def load(self, *arguments: object) -> None:
        self._ask(_load, self._module, *arguments)

    def run(self, sources: list[list[int]]) -> tuple[Outcome, float]:
        """The outcome, and the seconds it took inside the child."""
        return self._ask(_timed_run, sources)

    def trace(self, source: list[int]) -> Any:
        return self._ask(_trace, source)

    def peak_memory(self) -> int:
        """The most resident memory so far, loading included, in bytes."""
        return self._ask(peak_memory)

    def _ask(self, function: Callable[..., Answer], *arguments: object) -> Answer:
        try:
            return self._process.submit(function, *arguments).result()
        except SpecDecError as error:
            raise SpecDecError(f"{self.name} failed: {error.message}") from error
        except Exception as error:  # a peer can fail in any way, or be killed
            raise SpecDecError(f"{self.name} failed: {first_line(error)}") from error


def _silence_child() -> None:
    """Leave warnings and Ctrl-C to the parent process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    logging.disable(logging.WARNING)


def _call(module: str, function: str, *arguments: object) -> Any:
    return getattr(import_module(module), function)(*arguments)


def _load(module: str, *arguments: object) -> None:
    global _system
    _system = _call(module, "Runner", *arguments)


def _timed_run(sources: list[list[int]]) -> tuple[Outcome, float]:
    began = time.perf_counter()
    outcome = _system.run(sources)
    return outcome, time.perf_counter() - began


def _trace(source: list[int]) -> Any:
    return cast(Any, _system).trace(source)
