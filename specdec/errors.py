"""The one exception that users are meant to catch, and the helpers that word its messages."""

import json
import logging
import re
import shlex
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import PackageNotFoundError, distribution
from urllib.parse import urlparse
from urllib.request import url2pathname

# No path or command line can hold a NUL, and `repr` escapes it in the values that messages quote.
_MARK = "\0"


class SpecDecError(Exception):
    """A mistake that the user can fix: a bad option, input, file or checkpoint.

    `str` spells the options in the message as Python's keywords.
    """

    def __init__(self, message: str) -> None:
        # With the marks of `option`. Quote this in another error, and not `str`, to keep them.
        self.message = message
        super().__init__(self.worded(str))

    def worded(self, spell: Callable[[str], str]) -> str:
        """The message, with each option's name as `spell` gives it: a flag, for example."""
        parts = self.message.split(_MARK)
        return "".join(spell(part) if index % 2 else part for index, part in enumerate(parts))


class OutOfMemory(SpecDecError):
    """Its advice can be replaced by a caller that knows better: see `out_of_memory_advice`."""


def option(name: str) -> str:
    """Mark an option's name in an error's message, so that each front end can spell it."""
    return f"{_MARK}{name}{_MARK}"


def would_lose_input(output: object, part_of: str | None = None) -> SpecDecError:
    whose = f", part of {part_of}" if part_of else ""
    return SpecDecError(f"cannot write {output}: it is an input{whose}, which would be lost")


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


@contextmanager
def prefixing_errors(prefix: str) -> Iterator[None]:
    """Say where a SpecDecError arose, as "prefix: its message"."""
    try:
        yield
    except SpecDecError as error:
        raise SpecDecError(f"{prefix}: {error.message}") from error.__cause__


def is_out_of_memory(error: Exception) -> bool:
    # PyTorch's CPU allocator, cuBLAS and cuDNN raise a plain RuntimeError.
    return isinstance(error, MemoryError) or bool(
        re.search("out of memory|allocate memory|_STATUS_ALLOC_FAILED", str(error))
    )


@contextmanager
def out_of_memory_advice(advice: str) -> Iterator[None]:
    try:
        yield
    except (MemoryError, RuntimeError, OutOfMemory) as error:
        if is_out_of_memory(error):
            raise OutOfMemory(f"out of memory: {advice}") from error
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


def check_format(name: object, kind: str, version: object, known: object) -> None:
    if version != known:
        raise SpecDecError(
            f"{name} has {kind} format {version}, and this specdec reads format {known}: "
            "upgrade specdec"
        )


def install_command(extra: str) -> str:
    try:
        origin = json.loads(distribution("specdec").read_text("direct_url.json") or "{}")
    except PackageNotFoundError:
        origin = {}
    if not (url := origin.get("url")):
        return f"pip install '.[{extra}]' in a clone of specdec"
    if repository := origin.get("vcs_info"):
        url = f"{repository['vcs']}+{url}@{repository['commit_id']}"
    if origin.get("dir_info", {}).get("editable"):
        folder = url2pathname(urlparse(url).path)
        return f"pip install -e {shlex.quote(f'{folder}[{extra}]')}"
    return f"pip install {shlex.quote(f'specdec[{extra}] @ {url}')}"


def missing_fairseq() -> SpecDecError:
    # Newer pips reject the metadata of omegaconf 2.0, which fairseq needs.
    return SpecDecError(
        f"this needs the fairseq extra: pip install 'pip<24.1' && {install_command('fairseq')}"
    )
