"""A real server on a free loopback port, in this process."""

import json
import socket
import threading
import time
from contextlib import contextmanager
from dataclasses import fields
from urllib.parse import urlsplit

import requests
from prometheus_client.parser import text_string_to_metric_families

from specdec.server.app import new_server
from specdec.server.service import Config, Service

# The start of a request whose body never ends.
UPLOAD = b'POST /translate HTTP/1.1\r\nHost: a\r\nContent-Length: 100\r\n\r\n{"q": "'


@contextmanager
def serving(*generators, port=0, **settings):
    """Yields its URL. The settings are the fields of `Config`, and the keywords of `generate`."""
    own = {f.name: settings.pop(f.name) for f in fields(Config) if f.name in settings}
    limits = {"max_body": 2**20, "max_upload": 2**21, "max_queue": 64}
    config = Config(defaults=settings, **limits | own)
    service = Service([each.with_drafter(each.drafter) for each in generators], config)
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


def metric(url, name, **labels):
    families = text_string_to_metric_families(requests.get(f"{url}/metrics").text)
    samples = (s for family in families for s in family.samples if s.name == f"specdec_{name}")
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


@contextmanager
def stalled(url, data):
    """A client that sends these bytes, reads nothing, and leaves at the end of the block."""
    with socket.create_connection(("127.0.0.1", urlsplit(url).port)) as connection:
        connection.sendall(data)
        yield connection


def unanswered(url, path, body):
    data = json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: a\r\nContent-Length: {len(data)}\r\n\r\n"
    return stalled(url, head.encode() + data)
