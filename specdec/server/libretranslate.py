"""LibreTranslate's routes."""

from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, Field

from specdec.server.http import documented, fields, service_of
from specdec.server.languages import Detection, Language, detect
from specdec.server.service import MAX_BEAMS, Call, Service, check_count

router = APIRouter(tags=["LibreTranslate"])


class Translate(BaseModel, extra="forbid"):
    q: str | list[str]
    source: str = Field(description="an ISO code, or auto", examples=["en"])
    target: str = Field(examples=["de"])
    format: Literal["text", "html", "markdown", "srt", "vtt", "po"] = "text"
    alternatives: int = Field(0, ge=0, lt=MAX_BEAMS)


class Detect(BaseModel):
    q: str


@router.post("/translate", openapi_extra=documented(Translate))
async def translate(request: Request) -> dict[str, Any]:
    """Translate a text or a list of them. `warnings` is specdec's own field."""
    service, asked = service_of(request), await fields(request, Translate)
    texts = [asked.q] if isinstance(asked.q, str) else asked.q
    check_count("texts", len(texts))
    async with service.call(request) as call:
        columns = await call.do(
            partial(_translated, service, call, asked, texts), sum(map(len, texts))
        )
    return {name: own[0] for name, own in columns.items()} if isinstance(asked.q, str) else columns


@router.get("/languages")
async def languages(request: Request) -> list[Language]:
    return service_of(request).languages.listed()


@router.post("/detect", openapi_extra=documented(Detect))
async def detect_language(request: Request) -> list[Detection]:
    asked = await fields(request, Detect)
    async with service_of(request).call(request) as call:
        best, *others = await call.do(partial(detect, asked.q), len(asked.q))
    return [best, *(each for each in others[:2] if each["confidence"] >= 10)]


def _translated(
    service: Service, call: Call, asked: Translate, texts: list[str]
) -> dict[str, list[Any]]:
    """Each field of the response, with a value for each text."""
    columns: dict[str, list[Any]] = {}
    sources, decode = [asked.source] * len(texts), service.generator.decoder(call.progress)
    if asked.source == "auto":
        columns["detectedLanguage"] = found = [
            service.languages.source_of(text, asked.target) for text in texts
        ]
        sources = [each["language"] for each in found]
    done: dict[int, tuple[str, tuple[str, ...], list[str]]] = {}
    for source in dict.fromkeys(sources):
        indices = [index for index, own in enumerate(sources) if own == source]
        if source == asked.target:
            done |= {index: (texts[index], (), []) for index in indices}
            continue
        new = partial(service.translator, source, asked.target)
        translator = new()
        documents = [translator.parse(texts[index], asked.format) for index in indices]
        beams = asked.alternatives + 1
        ranked = list(new(beam=beams).ranked(documents, decode)) if beams > 1 else []
        results = translator.translate_all(documents, decode)
        for index, result, *others in zip(indices, results, *ranked, strict=True):
            alternatives = [text for text in dict.fromkeys(others) if text != result.text]
            done[index] = result.text, result.warnings, alternatives[: asked.alternatives]
    names = ["translatedText", "warnings", *["alternatives"] * bool(asked.alternatives)]
    return {n: [done[i][part] for i in sorted(done)] for part, n in enumerate(names)} | columns
