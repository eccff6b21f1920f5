"""LibreTranslate's routes for files, and the work on an upload, which the page shares."""

import re
import threading
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import asdict
from functools import partial
from itertools import islice
from pathlib import PureWindowsPath
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import quote

from fastapi import APIRouter, HTTPException, Request, Response
from pydantic import BaseModel, Field, WithJsonSchema

from specdec.documents.formats import FORMATS, Context, format_named, parse
from specdec.documents.formats.files import DocumentFile
from specdec.documents.result import DocumentResult
from specdec.documents.segments import plain_text, segments_of
from specdec.errors import prefixing_errors
from specdec.server.codes import Tag
from specdec.server.glossaries import Terms, size_of
from specdec.server.http import documented, fields, service_of
from specdec.server.service import Call
from specdec.server.storage import LIFETIME_SECONDS, File
from specdec.server.translating import Translation, route_for

router = APIRouter(tags=["LibreTranslate"])

TEXT_FORMATS = tuple(name for name in FORMATS if not format_named(name).container)
# An Office file's XML may be this many times as long as a text, since most of it is markup.
_XML_GROWTH = 16
_SAMPLED_SEGMENTS, _LONGEST_NAME, _MOST_PASSAGES = 100, 200, 1000
# An Office file's parts may unpack to far more than its size, so files are packed one at a time.
_PACKING = threading.Lock()
# A download is never shown as a page of this site, and no cache keeps it.
_DOWNLOAD_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "sandbox",
    "X-Content-Type-Options": "nosniff",
}


class Upload(BaseModel, extra="forbid"):
    # The form's file, which `fields` gives with its name.
    file: Annotated[File, WithJsonSchema({"type": "string", "format": "binary"})]
    source: str | None = Field(None, description="a code from /languages, or auto")
    target: str | None = None
    glossary: Terms = {}
    column: list[str] = Field([], description="for a CSV or TSV file: the columns to translate")
    format: Literal[tuple(FORMATS)] | None = None  # type: ignore[valid-type]
    encoding: str | None = None


class TranslateFile(Upload):
    source: str = Field(description="a code from /languages, or auto")
    target: str


AnyUpload = TypeVar("AnyUpload", bound=Upload)


def extensions(formats: Iterable[str] = FORMATS) -> list[str]:
    return [each for name in formats for each in FORMATS[name][1].split()]


@router.post("/translate_file", openapi_extra=documented(TranslateFile, "multipart/form-data"))
async def translate_file(request: Request) -> dict[str, Any]:
    """Translate a file, and give the result's address. `flagged` lists passages to look at."""
    async with received(request, TranslateFile) as (call, asked, file):
        output, result = await call.do(partial(translated, call, asked, file), cost(asked, file))
    secret = call.service.storage.keep(output)
    # Some clients save a download under the last part of its address.
    ending = next((each for each in extensions() if output.name.lower().endswith(each)), "")
    prefix = quote(request.headers.get("x-forwarded-prefix", "").strip("/"))
    path = "/".join(filter(None, [prefix, "download_file", secret + ending]))
    return {
        "translatedFileUrl": f"{request.base_url}{path}",
        "warnings": result.warnings,
        "flagged": passages(result),
    }


@router.get("/download_file/{name}")
async def download_file(request: Request, name: str) -> Response:
    """A translated file. The address is the secret, so this needs no key."""
    if not (file := service_of(request).storage.find(name.partition(".")[0])):
        minutes = LIFETIME_SECONDS // 60
        raise HTTPException(404, f"there is no such file: a result is kept for {minutes} minutes")
    plain = re.sub(r"[^\w .()-]", "_", file.name, flags=re.ASCII)
    named = f"attachment; filename=\"{plain}\"; filename*=UTF-8''{quote(file.name, safe='')}"
    headers = _DOWNLOAD_HEADERS | {"Content-Disposition": named}
    return Response(file.data, headers=headers, media_type="application/octet-stream")


@asynccontextmanager
async def received(
    request: Request, model: type[AnyUpload]
) -> AsyncIterator[tuple[Call, AnyUpload, DocumentFile]]:
    """Read the upload. It holds room in the storage and a place in the queue within the block."""
    service = service_of(request)
    with service.storage.lending() as take:
        asked = await fields(request, model, take)
        async with service.call(request) as call:
            opening = partial(_opened, asked, service.config.max_body)
            file = await call.do(opening, None)
            take(len(file.text))
            yield call, asked, file


def cost(asked: Upload, file: DocumentFile) -> int:
    """In characters of plain text."""
    return len(file.text) // _growth(file) + size_of(asked.glossary)


def translated(call: Call, asked: Upload, file: DocumentFile) -> tuple[File, DocumentResult]:
    def sample() -> str:
        context = Context(asked.target and Tag.of(asked.target).full, asked.column, file.encoding)
        with prefixing_errors(file.name):
            segments = segments_of(parse(file.text, file.format, context).pieces)
        return "\n".join(plain_text(each.parts) for each in islice(segments, _SAMPLED_SEGMENTS))

    if not (route := route_for(call.service.models, asked.source, asked.target, sample)):
        return File(file.name, file.data), DocumentResult(text=file.text)
    translation = Translation(call, route, asked.glossary)
    with prefixing_errors(file.name):
        document = translation.translator.parse(file.text, file.format, asked.column, file.encoding)
    [result] = translation.of([document])
    path = PureWindowsPath(file.name)
    name = f"{path.stem}_{route[-1].target or 'translated'}{path.suffix}"
    with _PACKING:
        return File(name, file.encoded(result.text)), result


def passages(result: DocumentResult) -> list[dict[str, Any]]:
    return list(map(asdict, result.flagged[:_MOST_PASSAGES]))


def _opened(asked: Upload, max_text: int) -> DocumentFile:
    # A client may send a whole path, in the way of any system.
    name = PureWindowsPath(asked.file.name).name[-_LONGEST_NAME:]
    name = "".join(each if each.isprintable() else "_" for each in name) or "file"
    file = DocumentFile.of(name, asked.file.data, asked.format, asked.encoding, asked.source)
    if len(file.text) > (limit := max_text * _growth(file)):
        raise HTTPException(413, f"{name} holds over {limit:,} characters: split it")
    return file


def _growth(file: DocumentFile) -> int:
    return 1 if file.format in TEXT_FORMATS else _XML_GROWTH
