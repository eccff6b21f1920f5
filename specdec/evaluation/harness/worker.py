"""Run a system in a process of its own, so that it has its own thread pool and peak memory."""

import logging
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from pkgutil import resolve_name
from tempfile import TemporaryDirectory
from typing import Any

from specdec.errors import SpecDecError, first_line
from specdec.evaluation.harness import Measurement, System, run_experiment
from specdec.hardware import peak_memory

# The pause before a turn: idle OpenMP threads spin for a moment, and would slow the next system.
_SETTLING_SECONDS = 0.05
# Only the child can know that it gave up a kernel or its graphs, or that it timed a recording.
_HEARD = ("specdec.kernels.fusion", "specdec.model.recording", f"{__package__}.ours")

# Set in the child process only.
_system: System


@contextmanager
def in_own_process(name: str, factory: str, *arguments: object) -> Iterator[System]:
    """`factory` is the "module:function" that makes the system. Only the child imports it."""

    def ask(function: Callable[..., Any], *given: object) -> Any:
        try:
            return process.submit(function, *given).result()
        except SpecDecError as error:
            raise SpecDecError(f"{name} failed: {error.message}") from error
        except Exception as error:  # a peer can fail in any way, or be killed
            raise SpecDecError(f"{name} failed: {first_line(error)}") from error

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _silence_child) as process:
        ask(_load, factory, *arguments)
        yield partial(ask, _take_turn)


@contextmanager
def converted_for_ctranslate2(model: str, *files_and_commit: object) -> Iterator[str]:
    """A temporary folder. Converting loads torch and all the weights, so a child does it."""
    convert = f"{__package__}.ctranslate2_peer:convert"
    with TemporaryDirectory(prefix="specdec-bench-") as folder:
        with in_own_process("ctranslate2", convert, model, folder, *files_and_commit):
            pass
        yield folder


def _silence_child() -> None:
    """Leave Ctrl-C and most warnings to the parent process."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ.update(TRANSFORMERS_VERBOSITY="error", HF_HUB_VERBOSITY="error")
    logging.getLogger().setLevel(logging.ERROR)
    for name in _HEARD:
        logging.getLogger(name).setLevel(logging.WARNING)


def _load(factory: str, *arguments: object) -> None:
    global _system
    _system = resolve_name(factory)(*arguments)


def _take_turn(inputs: list[Any]) -> Measurement:
    """The child times the turn, which leaves out the pause and the messages between processes."""
    time.sleep(_SETTLING_SECONDS)
    [measurement] = run_experiment({0: _system}, [inputs], warm_up=0).values()
    measurement.peak_memory = {"cpu": peak_memory()}
    return measurement
