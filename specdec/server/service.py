"""What all routes share: the models, the limits, and a place in the queue for each call."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from fastapi import HTTPException, Request
from starlette.requests import ClientDisconnect

from specdec.api import Generator
from specdec.documents.cancel import cancellable
from specdec.documents.glossary import Glossary
from specdec.documents.lexicon import language_identifier
from specdec.documents.result import Decode
from specdec.errors import SpecDecError, option
from specdec.job import Progress
from specdec.server.codes import matches
from specdec.server.glossaries import read_glossaries
from specdec.server.metrics import Metrics
from specdec.server.models import Model, Models, defaults_for
from specdec.server.storage import Storage
from specdec.server.workers import Workers

T = TypeVar("T")

MAX_OUTPUTS, MAX_OUTPUT_TOKENS, MAX_BEAMS = 128, 1024, 8
# This key is in the ASGI scope of a request that has been given a place in the queue.
ACCEPTED = "specdec.accepted"


@dataclass(frozen=True, kw_only=True)
class Config:
    # The keywords of `generate` that the command's flags have set.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    api_key: str | None = None
    max_body: int
    max_upload: int
    max_queue: int
    # As `--glossary` takes them.
    glossaries: Sequence[str] = ()
    cors_origins: Sequence[str] = ()


class Call:
    """One client's work. It counts the tokens of its jobs, and can cancel them."""

    def __init__(self, service: "Service", client: Request) -> None:
        self.service, self._client = service, client
        self.work: Future[Any] | None = None
        self._progress: dict[Model, Progress] = {}
        self._is_aborted = False

    def progress(self, model: Model) -> Progress:
        if model not in self._progress:
            self._progress[model] = Progress(partial(self.service.metrics.count_output, model.name))
        self._check()
        return self._progress[model]

    def decoder(self, model: Model) -> Decode:
        return model.generator.decoder(self.progress(model))

    def total(self, count: str) -> int:
        """One of the counts of a `Progress`, over all models."""
        return sum(getattr(each, count) for each in list(self._progress.values()))

    async def do(self, work: Callable[[], T], characters: int | None = 0) -> T:
        """Wait for blocking work on a text of this size, but only while the client does."""
        self.work = self.service.workers.submit(partial(self._until_aborted, work), characters)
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
        self._is_aborted = True
        for progress in list(self._progress.values()):
            progress.cancel()

    def _check(self) -> None:
        if self._is_aborted:
            raise CancelledError

    def _until_aborted(self, work: Callable[[], Any]) -> Any:
        # A future would keep the exception, and through its traceback the parsed document.
        with suppress(CancelledError), cancellable(self._check):
            return work()

    async def _disconnection(self) -> None:
        while (await self._client.receive())["type"] != "http.disconnect":
            pass


class Service:
    """Raises SpecDecError if the settings do not suit the models. It needs no weights for that."""

    def __init__(self, generators: Sequence[Generator], config: Config) -> None:
        self.config, defaults = config, config.defaults
        own = [defaults_for(g, defaults) if generators[1:] else defaults for g in generators]
        served = list(map(Model, generators, own))
        for model in served:
            model.generator.check(model.defaults)
        source, target = defaults.get("source_lang"), defaults.get("target_lang")
        self.models = Models(served, source, target)
        if generators[1:]:
            _check_languages(self.models, source, target)
        # For the routes whose requests name a model.
        self.by_name = {model.name: Models([model], source, target) for model in served}
        if len(self.by_name) < len(served):
            raise SpecDecError("a model is named twice")
        self.glossaries = read_glossaries(config.glossaries, self.models)
        self._calls: set[Call] = set()
        self.workers, self.storage = Workers(config.max_queue), Storage(config.max_upload)
        self.metrics = Metrics(self._calls.__len__, lambda: self.storage.held)

    @contextmanager
    def running(self) -> Iterator[None]:
        language_identifier()  # or the first requests would each load a copy, side by side
        first, *others = (model.generator for model in self.models.all)
        with first.serving(*others):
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

    def glossary(self, target: str, terms: Mapping[str, str]) -> Glossary | None:
        """The server's glossary for a target language, overridden by a request's terms."""
        own = next((self.glossaries[each] for each in matches(target, self.glossaries)), None)
        own = own or self.glossaries.get("")
        if not terms:
            return own
        return own.overridden_by(Glossary(terms)) if own else Glossary(terms)


def _check_languages(models: Models, source: str | None, target: str | None) -> None:
    if source and target:
        models.route(source, target)
    elif target and not models.default_target:
        raise SpecDecError(f"no model writes {option('target_lang')} {target!r}")
    elif source and not any(models.find_route(source, each) for each in models.targets):
        raise SpecDecError(f"no model reads {option('source_lang')} {source!r}")
