"""The one exception that users are meant to catch."""

import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager


class SpecDecError(Exception):
    """A mistake that the user can fix: a bad option, input, file or checkpoint."""


def first_line(error: BaseException) -> str:
    """Another library's exception, short enough to quote in a one-line message."""
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def failing_as(message: str, *kinds: type[Exception]) -> Iterator[None]:
    """Turn exceptions of these kinds into `SpecDecError("message: their cause")`."""
    try:
        yield
    except (SpecDecError, BrokenPipeError, MemoryError):
        raise
    except kinds as error:
        raise SpecDecError(f"{message}: {first_line(error)}") from error


def is_out_of_memory(error: Exception) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError.
    return isinstance(error, MemoryError) or bool(
        re.search("out of memory|allocate memory", str(error))
    )


@contextmanager
def out_of_memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        if is_out_of_memory(error):
            raise SpecDecError(f"out of memory: {advice}") from error
        raise


@contextmanager
def unlogged() -> Iterator[None]:
    """Silence warnings, for a trial run on lines that will be read again."""
    logger = logging.getLogger("specdec")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
