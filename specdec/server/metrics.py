"""What `/metrics` tells Prometheus. Labels are the server's own names, and never a client's."""

import time
from collections import Counter as Tally
from collections.abc import Callable, Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specdec.documents.result import DocumentResult
from specdec.job import Finished

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)
_TASK = ("model", "source", "target")


class Metrics:
    def __init__(self, queue_length: Callable[[], int], file_bytes: Callable[[], int]) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._latency = Histogram(
            "specdec_request_seconds",
            "Time from a request's arrival to the end of its response",
            ("route", "status"),
            buckets=_SECONDS,
            registry=registry,
        )

        def counter(name: str, about: str, *labels: str) -> Counter:
            return Counter(f"specdec_{name}", about, labels, registry=registry)

        def gauge(name: str, about: str, *labels: str) -> Gauge:
            return Gauge(f"specdec_{name}", about, labels, registry=registry)

        self._tokens = counter("output_tokens", "Tokens made", "model")
        self._passes = counter("passes", "Passes, summed over outputs", "model")
        self._ratio = gauge("tokens_per_pass", "Since the server started", "model")
        # By model: its tokens and its passes.
        self._totals: dict[str, tuple[int, int]] = {}
        self._texts = counter("texts", "Texts, files and prompts that were finished", *_TASK)
        self._warnings = counter("warnings", "Passages with a warning", *_TASK, "warning")
        gauge("queue_length", "Requests running or waiting").set_function(queue_length)
        gauge("file_bytes", "Memory held by uploads and their results").set_function(file_bytes)

    def count_output(self, model: str, finished: Finished) -> None:
        tokens, passes = sum(finished.accepted_lengths), len(finished.accepted_lengths)
        self._tokens.labels(model).inc(tokens)
        self._passes.labels(model).inc(passes)
        all_tokens, all_passes = self._totals.get(model, (0, 0))
        self._totals[model] = all_tokens, all_passes = all_tokens + tokens, all_passes + passes
        self._ratio.labels(model).set(all_tokens / max(all_passes, 1))

    def count_texts(
        self, model: str, source: str, target: str, results: Sequence[DocumentResult]
    ) -> None:
        flagged = [passage.warnings for result in results for passage in result.flagged]
        self.count((model, source, target), len(results), flagged)

    def count(self, task: Sequence[str], texts: int, warnings: Sequence[Sequence[str]]) -> None:
        self._texts.labels(*task).inc(texts)
        for code, count in Tally(code for own in warnings for code in own).items():
            self._warnings.labels(*task, code).inc(count)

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
