"""Serve a model over HTTP: LibreTranslate's and OpenAI's routes, and a page to type in."""

import ipaddress
import logging
import os
import socket
import sys
from argparse import ArgumentParser, Namespace
from importlib.util import find_spec

from specdec.cli.flags import add_generation_flags, add_model_name, checked_options, given_options
from specdec.cli.loading import open_generator
from specdec.errors import SpecDecError, failing_as, install_command
from specdec.options import Options, check_whole_number

logger = logging.getLogger(__name__)

KEY_VARIABLE = "SPECDEC_API_KEY"
_EXTRA = ("fastapi", "prometheus_client", "python_multipart", "uvicorn")


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add_model_name(parser)
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, so only this machine")
    add("--port", type=int, default=8000, help="default: 8000; 0 picks a free one")
    add("--api-key", metavar="KEY", help=f"clients must send it (default: ${KEY_VARIABLE})")
    add("--max-body", type=int, default=2**20, metavar="BYTES", help="default: 1 MB")
    add("--max-queue", type=int, default=256, metavar="N", help="requests at once (default: 256)")
    add_generation_flags(parser)


def run(flags: Namespace) -> None:
    options = checked_options(flags)
    check_whole_number("port", flags.port, 0, 65535)
    check_whole_number("max_body", flags.max_body, 1)
    check_whole_number("max_queue", flags.max_queue, 1)
    if (key := os.environ.get(KEY_VARIABLE) if flags.api_key is None else flags.api_key) == "":
        raise SpecDecError("the API key is empty")
    if not all(map(find_spec, _EXTRA)):
        raise SpecDecError(f"this needs the server extra: {install_command('server')}")
    # Listening first finds a port that is taken before the weights load.
    with failing_as(f"cannot listen on {flags.host} port {flags.port}", OSError, UnicodeError):
        family = socket.AF_INET6 if ":" in flags.host else socket.AF_INET
        listener = socket.create_server((flags.host, flags.port), family=family, backlog=2048)
    with listener:
        _serve(flags, options, key, listener)


def _serve(flags: Namespace, options: Options, key: str | None, listener: socket.socket) -> None:
    from specdec.cli.suggestion import for_server
    from specdec.server.app import serve
    from specdec.server.service import Config, Service

    generator = open_generator(flags)
    generator.check(options)
    generator.load_weights(options)
    # The preprocessor's warnings are about single requests, so they go to the clients instead.
    logging.getLogger("specdec.preprocess").setLevel(logging.ERROR)
    config = Config(given_options(flags), key, flags.max_body, flags.max_queue)

    host, port = listener.getsockname()[:2]
    if key is None and not ipaddress.ip_address(host).is_loopback:
        logger.warning("anyone who can reach %s can use this server: see --api-key", host)
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    notes = [f"serving {generator.checkpoint.name} at {address}"]
    trained = [member.name for member in generator.drafter.members if member.fits]
    notes += [f"`auto` has these trained drafters: {', '.join(trained)}"] if trained else []
    for note in filter(None, [*notes, for_server(flags, generator, options)]):
        print(f"specdec: {note}", file=sys.stderr, flush=True)
    serve(Service(generator, config), listener)
