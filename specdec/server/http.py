"""From an HTTP request to checked fields, and from an error to its protocol's response."""

import json
import secrets
from codecs import BOM_UTF8
from collections.abc import AsyncIterator
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from fastapi import Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specdec.errors import SpecDecError, failing_as
from specdec.options import flag
from specdec.server.service import Service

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
_PARAMETERS = {"source_lang": "source", "target_lang": "target", "format": "format"}
ERRORS = (SpecDecError, HTTPException, ClientDisconnect, Exception)


def service_of(request: Request) -> Service:
    return request.app.state.service


def documented(model: type[BaseModel]) -> dict[str, Any]:
    """For OpenAPI: the body that `fields` reads, with its nested models written out."""
    schema = model.model_json_schema()
    definitions = schema.pop("$defs", {})

    def inlined(part: Any) -> Any:
        if isinstance(part, dict) and "$ref" in part:
            return inlined(definitions[part["$ref"].rpartition("/")[2]])
        if isinstance(part, dict):
            return {key: inlined(value) for key, value in part.items()}
        return list(map(inlined, part)) if isinstance(part, list) else part

    return {"requestBody": {"content": {"application/json": {"schema": inlined(schema)}}}}


async def fields(request: Request, model: type[Fields]) -> Fields:
    """Check the key, and read the fields from JSON or, outside /v1, from a form or the query."""
    body = await _body(request)
    kind = request.headers.get("content-type", "").lower()
    # curl calls any body a form, unless it is told otherwise.
    is_form = kind.startswith(_FORMS) and not (
        _is_openai(request) or body.lstrip().startswith(b"{")
    )
    pairs: list[tuple[str, Any]] = [] if _is_openai(request) else request.query_params.multi_items()
    if is_form and kind.startswith("multipart"):
        limit = service_of(request).config.max_body
        again = Request(request.scope)  # so that a request does not keep its body while it waits
        again._body = body  # where `Request.form` looks for it
        async with again.form(max_files=0, max_part_size=limit) as form:
            pairs += form.multi_items()
    elif is_form:  # Starlette would read curl's unescaped UTF-8 as Latin-1
        with failing_as("the form is not UTF-8", UnicodeError):
            pairs += parse_qsl(body.decode(), keep_blank_values=True, errors="strict")
    given = dict(pairs)
    if len(texts := [value for name, value in pairs if name == "q"]) > 1:
        given["q"] = texts
    if body and not is_form:
        with failing_as("the body is not a JSON object", ValueError, TypeError):
            given = {**given, **from_json(body.removeprefix(BOM_UTF8), allow_inf_nan=False)}
    check_key(request, given.pop("api_key", None))
    try:
        return model.model_validate({k: v for k, v in given.items() if v is not None})
    except ValidationError as error:
        first = error.errors()[0]
        problem = "not supported" if first["type"] == "extra_forbidden" else first["msg"].lower()
        raise SpecDecError(f"{first['loc'][0]}: {problem}") from None


async def streamed(lines: AsyncIterator[str], media_type: str) -> Response:
    """`lines` starts with an empty line. An error before that line still sets the HTTP status."""
    await anext(lines)
    headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
    return StreamingResponse(lines, media_type=media_type, headers=headers)


def check_key(request: Request, given: object = None) -> None:
    if (key := service_of(request).config.api_key) is None:
        return
    bearer = request.headers.get("authorization", "").partition(" ")[2]
    if not any(
        secrets.compare_digest(str(each).encode(), key.encode()) for each in (bearer, given or "")
    ):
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


def error_message(request: Request, error: SpecDecError) -> str:
    """An option that the route has no parameter for is spelled as a flag of `specdec serve`."""
    parameters = _OPENAI_PARAMETERS if _is_openai(request) else _PARAMETERS
    return error.worded(lambda option: parameters.get(option) or flag(option))


def openai_error(status: int, message: str) -> dict[str, Any]:
    kind = _OPENAI_TYPES.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": None, "code": None}}


def _is_openai(request: Request) -> bool:
    return request.scope["path"].startswith("/v1/")


async def _body(request: Request) -> bytes:
    limit, body = service_of(request).config.max_body, bytearray()
    too_large = HTTPException(413, f"the request is over {limit:,} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    return bytes(body)
