"""LibreTranslate's routes for texts and languages."""

from collections import defaultdict
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from specdec.documents.cancel import check_cancelled
from specdec.server.codes import name_of
from specdec.server.detection import SAMPLE, Detection
from specdec.server.files import TEXT_FORMATS, extensions
from specdec.server.glossaries import Terms, size_of
from specdec.server.http import documented, fields, service_of
from specdec.server.models import AUTO, Language, Route
from specdec.server.service import MAX_BEAMS, Call
from specdec.server.translating import Translation, detected_route

router = APIRouter(tags=["LibreTranslate"])

# In characters: what each text of a list costs beside its own.
_OVERHEAD = 16
# In milliseconds: how long LibreTranslate's page waits after a key.
_TYPING_DELAY = 500


class Translate(BaseModel, extra="forbid"):
    q: str | list[str]
    source: str = Field(description="a code from /languages, or auto")
    target: str
    format: Literal[TEXT_FORMATS] = "text"  # type: ignore[valid-type]
    alternatives: int = Field(0, ge=0, description=f"at most {MAX_BEAMS - 1} are given")
    glossary: Terms = {}


class Detect(BaseModel):
    q: str | list[str]


@router.post("/translate", openapi_extra=documented(Translate))
async def translate(request: Request) -> Response:
    """Translate a text or a list of them. `glossary` and `warnings` are specdec's own fields."""
    service, asked = service_of(request), await fields(request, Translate)
    texts = [asked.q] if isinstance(asked.q, str) else asked.q
    size = sum(map(len, texts)) + _OVERHEAD * len(texts) + size_of(asked.glossary)
    async with service.call(request) as call:
        columns = await call.do(partial(_translated, call, asked, texts), size)
    is_one = isinstance(asked.q, str)
    return JSONResponse({name: own[0] if is_one else own for name, own in columns.items()})


@router.get("/languages")
async def languages(request: Request) -> list[Language]:
    """Each language, with all that it can be translated to."""
    return service_of(request).models.listed


@router.post("/detect", openapi_extra=documented(Detect))
async def detect_language(request: Request) -> list[Detection]:
    """The likeliest languages of a text, or of a list of texts as a whole."""
    service, asked = service_of(request), await fields(request, Detect)
    text = asked.q if isinstance(asked.q, str) else "\n".join(each[:SAMPLE] for each in asked.q)
    async with service.call(request) as call:
        best, *others = await call.do(partial(service.models.detect, text))
    return [best, *(each for each in others if each["confidence"] >= 10)]


@router.get("/frontend/settings")
async def settings(request: Request) -> dict[str, Any]:
    """What a client may ask of this server."""
    service = service_of(request)
    pair, needs_key = service.models.usual_pair or (AUTO, "en"), service.config.api_key is not None
    return {
        "charLimit": -1,
        "frontendTimeout": _TYPING_DELAY,
        "apiKeys": needs_key,
        "keyRequired": needs_key,
        "suggestions": False,
        "filesTranslation": True,
        "supportedFilesFormat": extensions(),
        "language": {
            side: {"code": code, "name": "Auto Detect" if code == AUTO else name_of(code)}
            for side, code in zip(("source", "target"), pair, strict=True)
        },
    }


@router.post("/suggest", include_in_schema=False)
async def suggest() -> None:
    raise HTTPException(403, "this server takes no suggestions")


def _translated(call: Call, asked: Translate, texts: list[str]) -> dict[str, list[Any]]:
    """Each field of the response, with a value for each text."""
    models = call.service.models
    outputs, warnings = list(texts), list[tuple[str, ...]]([()] * len(texts))
    columns: dict[str, list[Any]] = {"translatedText": outputs, "warnings": warnings}
    if asked.alternatives:
        columns["alternatives"] = [[]] * len(texts)
    by_route: dict[Route, list[int]] = defaultdict(list)
    if asked.source == AUTO:
        models.check_target(asked.target)
        columns["detectedLanguage"] = []
        # One foreign text does not fail a list.
        find = partial(detected_route, models) if isinstance(asked.q, str) else models.find_route
        for index, text in enumerate(texts):
            check_cancelled()
            columns["detectedLanguage"].append(found := models.source_of(text, asked.target))
            if (route := find(found["language"], asked.target)) is None:
                warnings[index] = ("other_language",)
            by_route[route or ()].append(index)
    else:
        by_route[models.route(asked.source, asked.target)] = list(range(len(texts)))
    by_route.pop((), None)
    for route, indices in by_route.items():
        new = partial(Translation, call, route, asked.glossary)
        usual = new()
        documents = [usual.translator.parse(texts[index], asked.format) for index in indices]
        ranked: list[list[str]] = []
        if asked.alternatives:
            searching = new(beam=min(asked.alternatives + 1, MAX_BEAMS))
            ranked += searching.translator.ranked(documents, searching.decode)
        for index, result, *others in zip(indices, usual.of(documents), *ranked, strict=True):
            outputs[index], warnings[index] = result.text, result.warnings
            if others:
                others = [text for text in dict.fromkeys(others) if text != result.text]
                columns["alternatives"][index] = others[: min(asked.alternatives, MAX_BEAMS - 1)]
    return columns
