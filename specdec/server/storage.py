"""Uploads and translated files. They are in memory only, so not even a crash leaves one behind."""

import asyncio
import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from fastapi import HTTPException

LIFETIME_SECONDS = 300
# All uploads and results together may take this many times the size of the largest upload.
_ROOM_IN_UPLOADS = 16
# In bytes, beside a file's data.
_OVERHEAD = 1024


class File(NamedTuple):
    name: str
    data: bytes


class Storage:
    """Only the event loop's thread may use it."""

    def __init__(self, max_upload: int) -> None:
        self._room, self._files = _ROOM_IN_UPLOADS * max_upload, dict[str, File]()
        # In bytes.
        self.held = 0

    @contextmanager
    def lending(self) -> Iterator[Callable[[int], None]]:
        """Gives a function that takes room for some bytes, until the block ends."""
        lent = 0

        def take(size: int) -> None:
            nonlocal lent
            if self.held + size > self._room:
                message = "the server holds too many files: try again shortly"
                raise HTTPException(429, message, {"Retry-After": "10"})
            self.held, lent = self.held + size, lent + size

        try:
            yield take
        finally:
            self.held -= lent

    def keep(self, file: File) -> str:
        """Returns the file's secret. Finished work is never refused, as its upload made room."""
        secret = secrets.token_hex(16)
        self._files[secret] = file
        self.held += len(file.data) + _OVERHEAD
        asyncio.get_running_loop().call_later(LIFETIME_SECONDS, self._delete, secret)
        return secret

    def find(self, secret: str) -> File | None:
        return self._files.get(secret)

    def _delete(self, secret: str) -> None:
        self.held -= len(self._files.pop(secret).data) + _OVERHEAD
