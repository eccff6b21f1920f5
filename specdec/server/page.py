"""The routes behind the page. They are no public interface.

The page sends its whole text, and gets what `/translate` would give. The server keeps nothing, so
the page sends its memory of sentences too. If many are new, previews of the text come first.
"""

import json
from collections.abc import AsyncIterator, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel
from starlette.requests import ClientDisconnect

from specdec.checks import WARNINGS
from specdec.documents.formats import Document
from specdec.documents.memory import Entry, Memory, TooManyNew
from specdec.documents.result import DocumentResult
from specdec.documents.segments import assemble
from specdec.documents.sentences import sentence_ranges
from specdec.documents.translation import Translator
from specdec.errors import SpecDecError
from specdec.loaders.tasks import iso_code
from specdec.server.http import error_message, fields, service_of, streamed
from specdec.server.marking import runs
from specdec.server.service import MAX_OUTPUT_TOKENS, Call, Service

router = APIRouter(prefix="/page", include_in_schema=False)

# This many new sentences are quick enough to need no previews.
_MOST_UNANNOUNCED = 8
# In characters: the first preview comes soon, and the later ones fill the engine's batches.
_FIRST_PREVIEW, _LONGEST_PREVIEW = 200, 2000


class Work(BaseModel):
    q: str
    memory: dict[str, Entry] = {}
    summarize: bool = False
    source: str | None = None
    target: str | None = None


@router.get("/about")
async def about(request: Request) -> dict[str, Any]:
    service = service_of(request)
    tasks = service.checkpoint.tasks
    return {
        "model": service.checkpoint.name,
        "languages": service.languages.listed(),
        "source": service.languages.default_source,
        "target": service.languages.default_target,
        "hasOneTask": not tasks.targets
        and (
            "prefix" in service.config.defaults or not (tasks.summarization or tasks.reads_prefix)
        ),
        "summarizes": bool(tasks.summarization) or not (tasks.targets or tasks.reads_prefix),
        "needsKey": service.config.api_key is not None,
        "maxBody": service.config.max_body,
    }


@router.post("/work")
async def work(request: Request) -> Response:
    """Lines of JSON: any previews, which join up, and then the whole result or an error."""
    return await streamed(_lines(request, await fields(request, Work)), "application/x-ndjson")


async def _lines(request: Request, asked: Work) -> AsyncIterator[str]:
    service = service_of(request)
    async with service.call(request) as call:
        step = partial(call.do, partial(next, _steps(service, call, asked), ""), len(asked.q))
        line = await step()
        yield ""
        try:
            while line:
                yield line
                line = await step()
        except ClientDisconnect:
            return
        except SpecDecError as error:
            yield json.dumps({"error": error_message(request, error)}) + "\n"


def _steps(service: Service, call: Call, asked: Work) -> Iterator[str]:
    generator, checkpoint = service.generator, service.checkpoint
    size = checkpoint.config.decoder.vocab_size
    entries = {key: entry for key, entry in asked.memory.items() if _is_sound(entry, size)}
    memory = Memory(checkpoint, generator.drafter, generator.decoder(call.progress), entries)

    def line(result: DocumentResult, is_preview: bool = False) -> str:
        used = memory.take_used()
        shown = {
            "isPreview": is_preview,
            "runs": runs(result, ((memory.text_of(each), each.marks) for each in used.values())),
            "warnings": [WARNINGS[code] for code in result.warnings],
            "memory": {key: vars(entry) for key, entry in used.items()},
            "tokens": call.progress.output_tokens,
            "passes": call.progress.passes,
        }
        return json.dumps(shown) + "\n"

    if asked.summarize:
        ended = ["source_lang", "target_lang", *["prefix"] * bool(checkpoint.tasks.summarization)]
        summarizer = generator.summarizer(service.options() | dict.fromkeys(ended))
        yield line(summarizer.summarize(summarizer.parse(asked.q, "text"), memory.decode))
        return
    translator = service.translator(asked.source, asked.target)
    if isinstance(done := _result_or_edges(translator, asked, memory), DocumentResult):
        yield line(done)
        return
    for start, end in pairwise(done):
        part = translator.parse(asked.q[start:end], "text")
        yield line(translator.translate(part, memory.decode), is_preview=True)
    # A part may read differently in its place, so only this is sure to be what `/translate` gives.
    yield line(translator.translate(translator.parse(asked.q, "text"), memory.decode))


def _is_sound(entry: Entry, vocab_size: int) -> bool:
    return (
        len(entry.tokens) <= MAX_OUTPUT_TOKENS
        and all(0 <= token < vocab_size for token in entry.tokens)
        and all(code in WARNINGS for code in entry.warnings)
    )


def _result_or_edges(
    translator: Translator, asked: Work, memory: Memory
) -> DocumentResult | list[int]:
    """The translation if little of the text is new, or else where to cut it for previews."""
    document = translator.parse(asked.q, "text")
    try:
        return translator.translate(document, partial(memory.decode, most_new=_MOST_UNANNOUNCED))
    except TooManyNew:
        memory.take_used()
    edges = [0]
    for end in _ends(document, iso_code(asked.source or "en")):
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
