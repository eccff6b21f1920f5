"""Let a caller stop the work on a document, which may run for seconds between two batches."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_check: ContextVar[Callable[[], object]] = ContextVar("check", default=lambda: None)


@contextmanager
def cancellable(check: Callable[[], object]) -> Iterator[None]:
    """Within the block, parsing and translating call `check` often. `check` raises to stop them."""
    token = _check.set(check)
    try:
        yield
    finally:
        _check.reset(token)


def check_cancelled() -> None:
    _check.get()()
