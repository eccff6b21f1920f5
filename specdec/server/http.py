"""From an HTTP request to checked fields, and from an error to its protocol's response."""

import asyncio
import json
import logging
import secrets
import traceback
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specdec.errors import SpecDecError, failing_as
from specdec.options import flag
from specdec.server.service import Service
from specdec.server.storage import File

logger = logging.getLogger(__name__)

Fields = TypeVar("Fields", bound=BaseModel)

_FORMS = ("application/x-www-form-urlencoded", "multipart/form-data")
# nginx's status for a client that left before its response.
_CLIENT_LEFT = 499
_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
# By option: the parameter that sets it in OpenAI's routes, and in the other routes.
_OPENAI_PARAMETERS = {"max_new_tokens": "max_tokens", "num_samples": "n", "nbest": "n"} | {
    name: name
    for name in ("temperature", "top_p", "top_k", "seed", "beam", "source_lang", "target_lang")
}
_PARAMETERS = {"source_lang": "source", "target_lang": "target"} | {
    name: name for name in ("format", "column", "encoding")
}
# A client that sends nothing for this long must not keep the room that its upload has taken.
STALLED_BODY_SECONDS = 60
ERRORS = (SpecDecError, HTTPException, ClientDisconnect)


def service_of(request: Request) -> Service:
    return request.app.state.service


def documented(model: type[BaseModel], media_type: str = "application/json") -> dict[str, Any]:
    """For OpenAPI: the body that `fields` reads, with its nested models written out."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inlined(part: Any) -> Any:
        if isinstance(part, dict) and "$ref" in part:
            return inlined(definitions[part["$ref"].rpartition("/")[2]])
        if isinstance(part, dict):
            return {key: inlined(value) for key, value in part.items()}
        return list(map(inlined, part)) if isinstance(part, list) else part

    return {"requestBody": {"required": True, "content": {media_type: {"schema": inlined(schema)}}}}


async def fields(
    request: Request, model: type[Fields], take_room: Callable[[int], None] | None = None
) -> Fields:
    """Check the key, and read the fields from JSON or, outside /v1, from a form or the query.

    With `take_room`, the request is an upload, and that function is told of the bytes that arrive.
    """
    kind = request.headers.get("content-type", "").lower()
    pairs: list[tuple[str, Any]] = [] if _is_openai(request) else request.query_params.multi_items()
    body = b""
    if kind.startswith("multipart/form-data") and not _is_openai(request):
        pairs += await _multipart(request, take_room)
    elif take_room:
        raise SpecDecError("a file must come as multipart/form-data")
    else:
        limit = service_of(request).config.max_body
        body = b"".join([chunk async for chunk in _chunks(request, limit)])
    # curl calls any body a form, unless it is told otherwise.
    if kind.startswith(_FORMS) and not (_is_openai(request) or body.lstrip().startswith(b"{")):
        # Starlette would read curl's unescaped UTF-8 as Latin-1.
        with failing_as("the form is not UTF-8", UnicodeError):
            pairs += parse_qsl(body.decode(), keep_blank_values=True, errors="strict")
        body = b""
    given = dict(pairs)
    if len(texts := [value for name, value in pairs if name == "q"]) > 1:
        given["q"] = texts
    if "column" in given:
        given["column"] = [value for name, value in pairs if name == "column" and value]
    if body:
        with failing_as("the body is not a JSON object", ValueError, TypeError):
            given = {**given, **from_json(body.removeprefix(BOM_UTF8), allow_inf_nan=False)}
    check_key(request, given.pop("api_key", None))
    if not _is_openai(request):
        # `secret` is LibreTranslate's proof that a request comes from its page. Clients send
        # a field that the user left blank as an empty string.
        given = {k: v for k, v in given.items() if k != "secret" and (v != "" or k == "q")}
    try:
        return model.model_validate({k: v for k, v in given.items() if v is not None})
    except ValidationError as error:
        first = error.errors()[0]
        problem = "not supported" if first["type"] == "extra_forbidden" else first["msg"].lower()
        raise SpecDecError(f"{first['loc'][0]}: {problem}") from None


async def streamed(lines: AsyncIterator[str], media_type: str) -> Response:
    """`lines` starts with an empty line. An error before that line still sets the HTTP status."""
    await anext(lines)
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines, media_type=media_type, headers=headers)


def check_key(request: Request, given: object = None) -> None:
    if (key := service_of(request).config.api_key) is None:
        return
    bearer = request.headers.get("authorization", "").partition(" ")[2]
    # A pasted key often brings a space or a line end along.
    offered = (str(each).strip().encode() for each in (bearer, given or ""))
    if not any(secrets.compare_digest(each, key.encode()) for each in offered):
        raise HTTPException(401 if _is_openai(request) else 403, "the API key is missing or wrong")


async def error_response(request: Request, error: Exception) -> Response:
    status, message, headers = 500, "the server failed: see its log", None
    if isinstance(error, HTTPException):
        status, message, headers = error.status_code, error.detail, error.headers
    elif isinstance(error, SpecDecError):
        status, message = 400, error_message(request, error)
    elif isinstance(error, ClientDisconnect):
        status, message = _CLIENT_LEFT, "the client left"
    body = openai_error(status, message) if _is_openai(request) else {"error": message}
    return Response(json.dumps(body), status, headers, "application/json")


def logging_failures(app: ASGIApp) -> ASGIApp:
    """Middleware. It logs where a bug struck, but not the message, which may quote a text."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        has_begun = False

        async def noting(message: Message) -> None:
            nonlocal has_begun
            has_begun = True
            await send(message)

        try:
            await app(scope, receive, noting)
        except Exception as error:
            frames = reversed(traceback.extract_tb(error.__traceback__))
            places = ", ".join(f"{each.filename}:{each.lineno}" for each in frames)
            logger.error("a request failed with %s at %s", type(error).__name__, places)
            if not has_begun:
                await (await error_response(Request(scope), error))(scope, receive, send)

    return guarded


def error_message(request: Request, error: SpecDecError) -> str:
    """An option that the route has no parameter for is spelled as a flag of `specdec serve`."""
    parameters = _OPENAI_PARAMETERS if _is_openai(request) else _PARAMETERS
    return error.worded(lambda option: parameters.get(option) or flag(option))


def openai_error(status: int, message: str) -> dict[str, Any]:
    kind = _OPENAI_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _is_openai(request: Request) -> bool:
    return request.scope["path"].startswith("/v1/")


async def _multipart(
    request: Request, take_room: Callable[[int], None] | None
) -> list[tuple[str, str | File]]:
    config = service_of(request).config
    limit = config.max_upload if take_room else config.max_body
    chunks = _chunks(request, limit, take_room)
    parser = MultiPartParser(
        request.headers, chunks, max_files=bool(take_room), max_part_size=config.max_body
    )
    parser.spool_max_size = limit  # so that no upload reaches the disk
    with failing_as("the form cannot be read", MultiPartException, LookupError):
        form = await parser.parse()
    try:
        return [
            (name, own if isinstance(own, str) else File(own.filename or "", await own.read()))
            for name, own in form.multi_items()
        ]
    finally:
        await form.close()


async def _chunks(
    request: Request, limit: int, take_room: Callable[[int], None] | None = None
) -> AsyncGenerator[bytes, None]:
    too_large = partial(HTTPException, 413, f"the request is over {limit:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large()
    size, stream = 0, request.stream()
    while True:
        try:
            async with asyncio.timeout(STALLED_BODY_SECONDS):
                chunk = await anext(stream, b"")
        except TimeoutError:
            raise HTTPException(
                408, "the request's body has stalled", {"Connection": "close"}
            ) from None
        if not chunk:
            return
        if (size := size + len(chunk)) > limit:
            raise too_large()
        if take_room:
            take_room(len(chunk))
        yield chunk
