"""An output holds its source's text, so it is no more readable than that source."""

import os
import stat
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

# The umask would do this too, but it would also reach models that download to a shared cache.
_sources: ContextVar[Sequence[os.stat_result]] = ContextVar("sources", default=())


@contextmanager
def made_from(sources: Sequence[os.stat_result]) -> Iterator[None]:
    """Within the block, `allowed_mode` shuts out whoever cannot read one of these files.

    The files of an enclosing block count too.
    """
    token = _sources.set([*_sources.get(), *sources])
    try:
        yield
    finally:
        _sources.reset(token)


def allowed_mode(path: Path) -> int:
    """The permission bits that a new file or folder at `path` may have."""
    private = [source for source in _sources.get() if not source.st_mode & stat.S_IROTH]
    if not private:
        return 0o777
    folder = next(each for each in path.absolute().parents if each.exists()).stat()
    inherits_group = folder.st_mode & stat.S_ISGID or sys.platform == "darwin"
    group = folder.st_gid if inherits_group else os.getegid()
    is_shared = all(each.st_mode & stat.S_IRGRP and each.st_gid == group for each in private)
    return 0o770 if is_shared else 0o700


def private_opener(path: str, flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags, 0o666 & allowed_mode(Path(path)))
