"""A real server on a free loopback port, in this process."""

import socket
import threading
import time
from contextlib import contextmanager

from specdec.server.app import new_server
from specdec.server.service import Config, Service


@contextmanager
def serving(generator, api_key=None, max_queue=64, port=0, **defaults):
    """Yields its URL."""
    engine = generator._engine.with_drafter(generator._engine.drafter)
    service = Service(generator._checkpoint, engine, Config(defaults, api_key, 2**20, max_queue))
    with socket.create_server(("127.0.0.1", port)) as listener, service.running():
        server = new_server(service, listener)
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            wait_for(lambda: server.started)
            yield url
        finally:
            server.should_exit = True
            thread.join()


def wait_for(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.01)
