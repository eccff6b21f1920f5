"""Serve models over HTTP: LibreTranslate's and OpenAI's routes, and a page to type in."""

import ipaddress
import logging
import os
import re
import socket
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from importlib.util import find_spec

from specdec.cli.flags import add_generation_flags, checked_options, given_options, refuse_flags
from specdec.cli.loading import open_generator
from specdec.errors import SpecDecError, failing_as, install_command
from specdec.options import Options, TextFiles, check_whole_number

logger = logging.getLogger(__name__)

KEY_VARIABLE = "SPECDEC_API_KEY"
_EXTRA = (
    "fastapi",
    "fastapi_offline",
    "httptools",
    "prometheus_client",
    "python_multipart",
    "uvicorn",
)
# These flags name one model's files, task or tokens.
_FOR_ONE_MODEL = (
    *("revision", "prefix", *(field.name for field in fields(TextFiles))),
    *("forced_bos_token_id", "forced_eos_token_id"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
)
# Their warnings are about single requests, and may quote a client's text.
_SILENCED = ("specdec.preprocess", "specdec.documents", "python_multipart")
_ORIGIN = re.compile(r"\*|[a-z][a-z0-9+.-]*://[^/?#*\s]+")


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("models", nargs="+", metavar="MODEL", help="a hub name, a folder or a fairseq .pt")
    add("--revision", metavar="REV", help="a hub model's branch, tag or commit (default: main)")
    add("--host", default="127.0.0.1", help="default: 127.0.0.1, so only this machine")
    add("--port", type=int, default=8000, help="default: 8000; 0 picks a free one")
    add("--api-key", metavar="KEY", help=f"clients must send it (default: ${KEY_VARIABLE})")
    add("--max-body", type=int, default=2**20, metavar="BYTES", help="default: 1 MB")
    add("--max-upload", type=int, default=16 << 20, metavar="BYTES", help="default: 16 MB")
    add("--max-queue", type=int, default=256, metavar="N", help="requests at once (default: 256)")
    about = "terms for a target language, as de=FILE, or a path with {lang}; repeat it for more"
    add("--glossary", action="append", default=[], metavar="FILE", help=about)
    about = "let this site's pages call the server, as https://example.org; repeat it for more"
    add("--cors-origin", action="append", default=[], metavar="ORIGIN", help=about)
    add_generation_flags(parser)


def run(flags: Namespace) -> None:
    checked_options(flags)
    check_whole_number("port", flags.port, 0, 65535)
    for name in ("max_body", "max_upload", "max_queue"):
        check_whole_number(name, vars(flags)[name], 1)
    key = os.environ.get(KEY_VARIABLE) if flags.api_key is None else flags.api_key
    if (key := key and key.strip()) == "":
        raise SpecDecError("the API key is empty")
    if flags.models[1:]:
        refuse_flags(flags, _FOR_ONE_MODEL, "suits only one model, and there are several")
    flags.cors_origin = list(map(_origin, flags.cors_origin))
    if not all(map(find_spec, _EXTRA)):
        raise SpecDecError(f"this needs the server extra: {install_command('server')}")
    # Listening first finds a port that is taken before the weights load.
    with failing_as(f"cannot listen on {flags.host} port {flags.port}", OSError, UnicodeError):
        family = socket.AF_INET6 if ":" in flags.host else socket.AF_INET
        listener = socket.create_server((flags.host, flags.port), family=family, backlog=2048)
    with listener:
        _serve(flags, key, listener)


def _origin(given: str) -> str:
    """As a browser sends it."""
    if not _ORIGIN.fullmatch(origin := given.lower().removesuffix("/")):
        raise SpecDecError(f"--cors-origin {given} is no origin, such as https://example.org")
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))


def _serve(flags: Namespace, key: str | None, listener: socket.socket) -> None:
    from specdec.cli.suggestion import for_server
    from specdec.server.app import serve
    from specdec.server.service import Config, Service

    each_models_flags = [Namespace(**vars(flags), model=name) for name in flags.models]
    config = Config(
        defaults=given_options(flags),
        api_key=key,
        max_body=flags.max_body,
        max_upload=flags.max_upload,
        max_queue=flags.max_queue,
        glossaries=flags.glossary,
        cors_origins=flags.cors_origin,
    )
    service = Service(list(map(open_generator, each_models_flags)), config)
    notes: list[str | None] = []
    for model, own_flags in zip(service.models.all, each_models_flags, strict=True):
        options = Options(**model.defaults).seeded()
        generator = model.generator.load_weights(options)
        if trained := [member.name for member in generator.drafter.members if member.fits]:
            notes.append(f"`auto` has these trained drafters: {', '.join(trained)}")
        notes.append(for_server(own_flags, generator, options))
    for name in _SILENCED:
        logging.getLogger(name).setLevel(logging.CRITICAL)

    host, port = listener.getsockname()[:2]
    if key is None and not ipaddress.ip_address(host).is_loopback:
        logger.warning("anyone who can reach %s can use this server: see --api-key", host)
    address = f"http://{f'[{host}]' if ':' in host else host}:{port}"
    for note in filter(None, [f"serving {', '.join(service.by_name)} at {address}", *notes]):
        print(f"specdec: {note}", file=sys.stderr, flush=True)
    serve(service, listener)
