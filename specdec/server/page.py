"""The routes behind the page. They are no public interface.

The page sends its whole text, and gets what `/translate` would give. The server keeps nothing, so
the page sends its memory of sentences too. If many are new, previews of the text come first.
"""

import asyncio
import base64
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import aclosing
from functools import partial
from itertools import pairwise
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from specdec.checks import WARNINGS
from specdec.documents.formats import PROSE, Document
from specdec.documents.formats.files import DocumentFile
from specdec.documents.memory import Entry, Memory, TooManyNew
from specdec.documents.result import DocumentResult
from specdec.documents.segments import assemble
from specdec.documents.sentences import sentence_ranges
from specdec.errors import SpecDecError
from specdec.server import files
from specdec.server.codes import Tag
from specdec.server.http import error_message, fields, service_of, streamed
from specdec.server.marking import MOST_MARKED, runs
from specdec.server.models import Model
from specdec.server.service import MAX_OUTPUT_TOKENS, Call
from specdec.server.translating import Translation, route_for, summary

router = APIRouter(prefix="/page", include_in_schema=False)

# This many new sentences are quick enough to need no previews.
_MOST_UNANNOUNCED = 8
# In characters: the first preview comes soon, and the later ones fill the engine's batches.
_FIRST_PREVIEW, _LONGEST_PREVIEW = 200, 2000
# While it works, the server sends a line this often, so the page can tell when it has frozen.
_PULSE_SECONDS = 1


class Work(BaseModel):
    q: str
    # One for each model that the text goes through.
    memory: list[dict[str, Entry]] = Field([], max_length=2)
    summarize: bool = False
    source: str | None = None
    target: str | None = None


class FileWork(files.Upload):
    summarize: bool = False


@router.get("/about")
async def about(request: Request) -> dict[str, Any]:
    models, config = service_of(request).models, service_of(request).config
    return {
        "models": [model.name for model in models.all],
        "languages": models.listed,
        "pair": models.usual_pair,
        "translates": bool(models.codes or models.one_task),
        "summarizes": bool(models.summarizing),
        "needsKey": config.api_key is not None,
        "maxBody": config.max_body,
        "maxUpload": config.max_upload,
        "extensions": {"translate": files.extensions(), "summarize": files.extensions(PROSE)},
        # A reader of the page cannot follow advice about flags.
        "warnings": {code: text.partition(" (see")[0] for code, text in WARNINGS.items()},
    }


@router.post("/work")
async def work(request: Request) -> Response:
    """Lines of JSON: pulses, any previews, which join up, and then the result or an error."""
    asked = await fields(request, Work)

    async def lines() -> AsyncIterator[str]:
        async with (
            service_of(request).call(request) as call,
            aclosing(_pulsed(request, call, _steps(call, asked), len(asked.q))) as own,
        ):
            async for line in own:
                yield line

    return await streamed(lines(), "application/x-ndjson")


@router.post("/file")
async def file_work(request: Request) -> Response:
    """As `work`, with no previews. A translated file comes in Base64, so the server keeps none."""

    async def lines() -> AsyncIterator[str]:
        async with files.received(request, FileWork) as (call, asked, file):
            steps = _file_steps(call, asked, file)
            async with aclosing(_pulsed(request, call, steps, files.cost(asked, file))) as own:
                async for line in own:
                    yield line

    return await streamed(lines(), "application/x-ndjson")


async def _pulsed(
    request: Request, call: Call, steps: Iterator[dict[str, Any]], characters: int
) -> AsyncGenerator[str, None]:
    def next_line() -> str:
        return next((json.dumps(step) + "\n" for step in steps), "")

    step = asyncio.ensure_future(call.do(next_line, characters))
    try:
        yield ""
        while True:
            if not (await asyncio.wait([step], timeout=_PULSE_SECONDS))[0]:
                yield json.dumps({"pulse": [call.total("done"), call.total("total")]}) + "\n"
            elif line := step.result():
                yield line
                step = asyncio.ensure_future(call.do(next_line, characters))
            else:
                return
    except ClientDisconnect:
        return
    except SpecDecError as error:
        yield json.dumps({"error": error_message(request, error)}) + "\n"
    finally:
        if not step.cancel():
            step.exception()  # or asyncio would log it, with its message


def _file_steps(call: Call, asked: FileWork, file: DocumentFile) -> Iterator[dict[str, Any]]:
    if not asked.summarize:
        output, result = files.translated(call, asked, file)
        saved = {"name": output.name, "data": base64.b64encode(output.data).decode()}
        yield {"file": saved, "flagged": files.passages(result)} | _figures(call)
    elif file.format in PROSE:
        result = summary(call, call.service.models.summarizing, file.text, file.format)
        yield _shown(call, result, [])
    else:
        raise SpecDecError(f"{file.name} holds no running text to summarize")


def _steps(call: Call, asked: Work) -> Iterator[dict[str, Any]]:
    models = call.service.models
    if asked.summarize:
        memories = _memories(call, asked, list(filter(None, [models.summarizing])))
        decode = memories[0].decode if memories else None
        yield _shown(call, summary(call, models.summarizing, asked.q, decode=decode), memories)
        return
    if not (route := route_for(models, asked.source, asked.target, lambda: asked.q)):
        yield _shown(call, DocumentResult(text=asked.q), [])
        return
    memories = _memories(call, asked, [leg.model for leg in route])
    most_new: int | None = _MOST_UNANNOUNCED
    decoders = [lambda *given, own=own: own.decode(*given, most_new) for own in memories]
    translation = Translation(call, route, {}, decoders)
    shown = partial(_shown, call, memories=memories, source=route[0].source)
    try:
        yield shown(translation.of_text(asked.q))
        return
    except TooManyNew:
        most_new = None
    for memory in memories:
        memory.take_used()
    translator = translation.translator
    edges = _edges(translator.parse(asked.q, "text"), Tag.of(route[0].source or "en").language)
    for start, end in pairwise(edges):
        part = asked.q[start:end]
        preview = translator.translate(translator.parse(part, "text"), translation.decode)
        # JavaScript counts in UTF-16.
        yield shown(preview) | {"covers": len(part.encode("utf-16-le")) // 2}
    # A part may read differently in its place, so only this is sure to be what `/translate` gives.
    yield shown(translation.of_text(asked.q))


def _shown(
    call: Call, result: DocumentResult, memories: Sequence[Memory], source: str = ""
) -> dict[str, Any]:
    used = [memory.take_used() for memory in memories]
    outputs = [(memories[-1].text_of(e), e.marks) for own in used[-1:] for e in own.values()]
    return _figures(call) | {
        "runs": runs(result, outputs),
        "flagged": [{"warnings": each.warnings} for each in result.flagged[:MOST_MARKED]],
        "unmarked": max(len(result.flagged) - MOST_MARKED, 0),
        "memory": [{key: vars(entry) for key, entry in own.items()} for own in used],
        "source": source,
    }


def _figures(call: Call) -> dict[str, Any]:
    return {"tokens": call.total("output_tokens"), "passes": call.total("passes")}


def _memories(call: Call, asked: Work, models: Sequence[Model]) -> list[Memory]:
    memories = []
    for model, given in zip(models, [*asked.memory, {}, {}], strict=False):
        generator = model.generator
        size = generator.checkpoint.config.decoder.vocab_size
        entries = {key: entry for key, entry in given.items() if _is_sound(entry, size)}
        decoder = generator.decoder(call.progress(model))
        memories.append(Memory(generator.checkpoint, generator.drafter, decoder, entries))
    return memories


def _is_sound(entry: Entry, vocab_size: int) -> bool:
    return (
        len(entry.tokens) <= MAX_OUTPUT_TOKENS
        and all(0 <= token < vocab_size for token in entry.tokens)
        and all(code in WARNINGS for code in entry.warnings)
    )


def _edges(document: Document, language: str) -> list[int]:
    """Where to cut a text for previews."""
    edges = [0]
    for end in _ends(document, language):
        if end - edges[-1] >= min(_FIRST_PREVIEW + edges[-1], _LONGEST_PREVIEW):
            edges.append(end)
    return edges


def _ends(document: Document, language: str) -> Iterator[int]:
    """Where each paragraph ends, and each sentence of a long one that is on a single line."""
    at = len(document.bom)
    for piece in document.pieces:
        source = assemble([piece], {})
        if len(source) > _FIRST_PREVIEW and len(source.splitlines()) == 1:
            yield from (at + end for _, end in sentence_ranges(source, language))
        at += len(source)
        if not isinstance(piece, str):
            yield at
