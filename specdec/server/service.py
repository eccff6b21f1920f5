"""What all routes share: the model, the limits, and a place in the queue for each call."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from concurrent.futures import CancelledError, Future
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from specdec.api import Generator
from specdec.documents.cancel import cancellable
from specdec.documents.translation import Translator
from specdec.errors import SpecDecError
from specdec.job import Progress
from specdec.server.languages import Languages
from specdec.server.metrics import Metrics
from specdec.server.workers import Workers

T = TypeVar("T")

MAX_TEXTS, MAX_OUTPUT_TOKENS, MAX_BEAMS = 128, 1024, 8
# This key is in the ASGI scope of a request that has been given a place in the queue.
ACCEPTED = "specdec.accepted"
# The options of each way to decode.
_WAYS = {
    "beam": ["beam", "length_penalty", "early_stopping"],
    "sample": ["sample", "temperature", "top_k", "top_p", "seed", "lenience"],
    "beta": ["beta", "tau"],
}


@dataclass(frozen=True)
class Config:
    # The keywords of `generate` that the command's flags have set.
    defaults: Mapping[str, Any]
    api_key: str | None
    max_body: int
    max_queue: int


class Call:
    """One client's work. Its jobs share `progress`, which counts their tokens and cancels them."""

    def __init__(self, service: "Service", client: Request) -> None:
        self._service, self._client = service, client
        self.progress = Progress(service.metrics.count)
        self.work: Future[Any] | None = None

    async def do(self, work: Callable[[], T], characters: int = 0) -> T:
        """Wait for blocking work on a text of this size, but only while the client does."""
        self.work = self._service.workers.submit(partial(self._until_aborted, work), characters)
        done = asyncio.wrap_future(self.work)
        left = asyncio.ensure_future(self._disconnection())
        try:
            both: list[asyncio.Future[Any]] = [done, left]
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
            if not done.done():
                raise ClientDisconnect
            return done.result()
        finally:
            self.work.cancel()
            done.cancel()
            left.cancel()

    def abort(self) -> None:
        self.progress.cancel()

    def _until_aborted(self, work: Callable[[], Any]) -> Any:
        # A future would keep the exception, and through its traceback the parsed document.
        with suppress(CancelledError), cancellable(self.progress.check):
            return work()

    async def _disconnection(self) -> None:
        while (await self._client.receive())["type"] != "http.disconnect":
            pass


class Service:
    def __init__(self, generator: Generator, config: Config) -> None:
        self.generator, self.checkpoint, self.config = generator, generator.checkpoint, config
        self.languages = Languages(self.checkpoint.tasks, config.defaults)
        self._calls: set[Call] = set()
        self.metrics = Metrics(queue_length=self._calls.__len__)
        self.workers = Workers(config.max_queue)

    @contextmanager
    def running(self) -> Iterator[None]:
        with self.generator.serving():
            try:
                yield
            finally:
                self.workers.shutdown()

    @asynccontextmanager
    async def call(self, client: Request) -> AsyncIterator[Call]:
        if len(self._calls) >= self.config.max_queue:
            message = f"the server is busy with {len(self._calls)} requests: try again shortly"
            raise HTTPException(429, message, {"Retry-After": "1"})
        call = Call(self, client)
        self._calls.add(call)
        client.scope[ACCEPTED] = True
        try:
            yield call
        finally:
            call.abort()
            if call.work:  # the call keeps its place until its worker has stopped
                call.work.add_done_callback(lambda _: self._calls.discard(call))
            else:
                self._calls.discard(call)

    def options(self, **given: Any) -> dict[str, Any]:
        """The command's options, overridden by a client's. A way to decode cancels the others."""
        given = {name: value for name, value in given.items() if value is not None}
        options = dict(self.config.defaults)
        if chosen := given.keys() & _WAYS:
            ended = [name for way in _WAYS if way not in chosen for name in _WAYS[way]]
            ended += _WAYS["beam"] * (given.get("beam") == 1)
            ended += _WAYS["sample"] * (given.get("sample") is False)
            options = {name: value for name, value in options.items() if name not in ended}
        if "target_lang" in given and self.checkpoint.tasks.prefixes:
            options.pop("prefix", None)  # the languages choose T5's prefix
        return options | given

    def translator(self, source: str | None, target: str | None, **more: Any) -> Translator:
        """A model that lists no languages has one task, and is not told them."""
        tasks = self.checkpoint.tasks
        source, target = source if tasks.sources else None, target if tasks.targets else None
        options = self.options(source_lang=source, target_lang=target, **more)
        return self.generator.translator(options)


def check_count(what: str, count: int) -> None:
    if count > MAX_TEXTS:
        raise SpecDecError(
            f"{count} {what} are more than the {MAX_TEXTS} that one request may have"
        )
