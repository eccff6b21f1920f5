"""Run engines as a server does: a thread for each, on shared cores and one memory budget."""

import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext

from specdec.engine.engine import Engine


@contextmanager
def serving(engines: Sequence[Engine]) -> Iterator[None]:
    stop, admitting = threading.Event(), threading.Lock()
    with ExitStack() as threads:
        for engine in engines:
            if peers := [other for other in engines if other is not engine]:
                engine.peers, engine.budget.peers = peers, [peer.budget for peer in peers]
                engine.budget.lock = admitting
                threads.callback(_set_apart, engine)
        for engine in engines:
            engine.heartbeat = time.monotonic()
            thread = threading.Thread(target=engine.serve, args=[stop], name="specdec-engine")
            thread.start()
            threads.callback(thread.join)
            threads.callback(stop.set)
        yield


def _set_apart(engine: Engine) -> None:
    engine.peers, engine.budget.peers, engine.budget.lock = (), (), nullcontext()
