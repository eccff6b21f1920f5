"""What the commands show on stderr."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tqdm import tqdm

from specdec.text.writing import on_one_line


class _OneLineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = on_one_line(record.getMessage())
        tqdm.write(f"specdec: {record.levelname.lower()}: {message}", file=sys.stderr)


@contextmanager
def log_to_stderr() -> Iterator[None]:
    logger, handler = logging.getLogger("specdec"), _OneLineHandler()
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def progress_bar(total: int | None, unit: str, hidden: bool = False) -> tqdm:
    """Draws on a terminal only."""
    return tqdm(total=total, unit=unit, disable=hidden or None, leave=False, smoothing=0)
