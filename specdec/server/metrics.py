"""What `/metrics` tells Prometheus."""

import time
from collections.abc import Callable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specdec.job import Finished

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self, queue_length: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._latency = Histogram(
            "specdec_request_seconds",
            "Time from a request's arrival to the end of its response",
            ("route", "status"),
            buckets=_SECONDS,
            registry=registry,
        )
        self._tokens = Counter("specdec_output_tokens", "Tokens made", registry=registry)
        self._passes = Counter("specdec_passes", "Passes, summed over outputs", registry=registry)
        self._totals = (0, 0)
        queue = Gauge("specdec_queue_length", "Requests running or waiting", registry=registry)
        queue.set_function(queue_length)
        ratio = Gauge("specdec_tokens_per_pass", "Since the server started", registry=registry)
        ratio.set_function(lambda: self._totals[0] / max(self._totals[1], 1))

    def count(self, finished: Finished) -> None:
        tokens, passes = sum(finished.accepted_lengths), len(finished.accepted_lengths)
        self._tokens.inc(tokens)
        self._passes.inc(passes)
        self._totals = self._totals[0] + tokens, self._totals[1] + passes

    def timing(self, app: ASGIApp) -> ASGIApp:
        """Middleware. It labels by route and not by path, so clients cannot add labels."""

        async def timed(scope: Scope, receive: Receive, send: Send) -> None:
            began, status = time.perf_counter(), 500

            async def noting(message: Message) -> None:
                nonlocal status
                status = message.get("status", status)
                await send(message)

            try:
                await app(scope, receive, noting)
            finally:
                if route := getattr(scope.get("route"), "path", None):
                    self._latency.labels(route, status).observe(time.perf_counter() - began)

        return timed
