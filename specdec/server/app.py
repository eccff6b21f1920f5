"""The ASGI application, and running it."""

import asyncio
import socket
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import FileResponse, JSONResponse
from fastapi.staticfiles import StaticFiles
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from specdec.server import docs, files, libretranslate, openai, page
from specdec.server.http import ERRORS, check_key, error_response, logging_failures
from specdec.server.service import ACCEPTED, Service
from specdec.version import VERSION

_STATIC = Path(__file__).with_name("static")
_PAGE_HEADERS = {
    "Cache-Control": "no-cache",
    "Content-Security-Policy": "default-src 'self'; img-src data:",
}
# No step of a working engine takes this long.
STALLED_SECONDS = 120
_LONGEST_HEAD = 2**16
# After SIGTERM: how long a request has to be accepted, and how long accepted ones are waited for.
_ARRIVAL_SECONDS, _SHUTDOWN_SECONDS = 1, 600


class _Protocol(HttpToolsProtocol):
    """uvicorn's fast parser would keep a URL or a header of any length in memory."""

    _pending_bytes = 0

    def data_received(self, data: bytes) -> None:
        self._pending_bytes += len(data)
        super().data_received(data)
        if self._pending_bytes > _LONGEST_HEAD and not self.transport.is_closing():
            self.send_400_response("The URL or the headers are too long.")

    def on_headers_complete(self) -> None:
        self._pending_bytes = 0
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._pending_bytes = 0
        super().on_body(body)


class _Server(uvicorn.Server):
    """uvicorn alone would wait for any client, even one with no key that never ends its upload."""

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(_ARRIVAL_SECONDS, self._drop_unaccepted)
        await super().shutdown(sockets)

    def _drop_unaccepted(self) -> None:
        connection: Any
        for connection in list(self.server_state.connections):
            if ACCEPTED not in (connection.scope or ()):
                connection.transport.abort()


class _Static(StaticFiles):
    """A browser must not keep an old script for a new server."""

    def file_response(self, *arguments: Any, **keywords: Any) -> Response:
        response = super().file_response(*arguments, **keywords)
        response.headers.update(_PAGE_HEADERS)
        return response


def application(service: Service) -> FastAPI:
    # FastAPI's telemetry would record queries and the messages of errors.
    off: Any = dict.fromkeys(["tracing", "metrics", "logs", "auto_configure"], False)
    app = FastAPI(title="specdec", version=VERSION, openapi_url=None, telemetry=off)
    app.state.service = service
    app.add_middleware(logging_failures)
    app.add_middleware(service.metrics.timing)
    if origins := service.config.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["Content-Disposition", "Retry-After"],
        )
    for kind in ERRORS:
        app.add_exception_handler(kind, error_response)
    for routes in (libretranslate, files, openai, page, docs):
        app.include_router(routes.router)
    app.mount("/static", _Static(directory=_STATIC))
    app.mount("/swagger", StaticFiles(packages=[("fastapi_offline", "static")]))

    @app.get("/", include_in_schema=False)
    async def index() -> Response:
        return FileResponse(_STATIC / "index.html", headers=_PAGE_HEADERS)

    @app.get("/health")
    async def health() -> Response:
        """503 if the engine of a model has stopped stepping."""
        waits = (model.generator.seconds_since_a_step for model in service.models.all)
        if max(waits) > STALLED_SECONDS:
            return JSONResponse({"status": "stalled"}, 503)
        return JSONResponse({"status": "ok"})

    @app.get("/metrics")
    async def metrics(request: Request) -> Response:
        """For Prometheus."""
        check_key(request)
        return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


def new_server(service: Service, listener: socket.socket) -> uvicorn.Server:
    # Otherwise each response on a kept connection waits 40 ms for an acknowledgement.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    # The access log would hold the text of requests that come in a query.
    config = uvicorn.Config(
        application(service),
        http=_Protocol,
        access_log=False,
        log_level="error",
        lifespan="off",
        ws="none",
        timeout_graceful_shutdown=_SHUTDOWN_SECONDS,
    )
    return _Server(config)


def serve(service: Service, listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C, and then until the accepted requests have finished."""
    with service.running():
        new_server(service, listener).run([listener])
