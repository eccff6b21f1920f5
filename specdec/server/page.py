"""The routes behind the page. They are no public interface."""

from collections.abc import Iterator
from dataclasses import replace
from difflib import SequenceMatcher
from functools import partial
from itertools import accumulate, groupby
from typing import Any

from fastapi import APIRouter, Request
from pydantic import BaseModel

from specdec.api import decode_inputs
from specdec.checks import WARNINGS
from specdec.decoding import request as engine
from specdec.documents.formats import parse
from specdec.documents.summary import Summarizer
from specdec.errors import SpecDecError
from specdec.io.reading import Input
from specdec.options import Options
from specdec.postprocess import Result
from specdec.preprocess import Preprocessor
from specdec.server.http import fields, service_of
from specdec.server.service import Call, Service

router = APIRouter(prefix="/page", include_in_schema=False)

# Marking drafted text takes quadratic time, so it stops at this many characters or tokens.
_LONGEST_MARKED = 2000


class Work(BaseModel):
    q: str
    hint: str = ""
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
    }


@router.post("/work")
async def work(request: Request) -> dict[str, Any]:
    service, asked = service_of(request), await fields(request, Work)
    async with service.call(request) as call:
        return await call.do(partial(_done, service, call, asked))


def _done(service: Service, call: Call, asked: Work) -> dict[str, Any]:
    checkpoint, pieces = service.checkpoint, parse(asked.q, "text")
    keywords = service.options()
    hint = asked.hint[:_LONGEST_MARKED]
    try:
        service.engine.drafter.check_hint(Options.from_keywords(keywords))
    except SpecDecError:  # the page offers hints unasked
        hint = ""
    finished: list[engine.Request] = []

    def decode(preprocessor: Preprocessor, inputs: list[Input]) -> Iterator[Result]:
        hinted = [replace(given, hint=hint) for given in inputs]
        return decode_inputs(
            call.engine, preprocessor, hinted, lambda own, *_: finished.append(own)
        )

    if asked.summarize:
        ended = ["source_lang", "target_lang", *["prefix"] * bool(checkpoint.tasks.summarization)]
        options = Options.from_keywords(keywords | dict.fromkeys(ended))
        result = Summarizer(checkpoint, options).summarize(pieces, decode)
    else:
        result = service.translator(asked.source, asked.target).translate(pieces, decode)
    return {
        "runs": _runs(result.text, finished, service),
        "warnings": [WARNINGS[code] for code in result.warnings],
        "tokens": call.output_tokens,
        "passes": sum(each.passes for each in finished),
    }


def _runs(text: str, finished: list[engine.Request], service: Service) -> list[tuple[str, bool]]:
    """The text in runs, each with whether it was drafted.

    Stand-ins and retries come between the tokens and the text, so the two are matched by likeness.
    """
    drafted = [False] * len(text)
    written, flags = "", list[bool]()
    for request in finished:
        tokens, base = request.outputs[0].tokens, len(written)
        for end in accumulate(request.accepted_lengths):
            # A pass ends with the verifier's own token.
            for count, is_draft in ((end - 1, True), (end, False)):
                if len(written) < _LONGEST_MARKED:
                    written = written[:base] + service.checkpoint.tokenizer.decode(tokens[:count])
                    flags = (flags + [is_draft] * len(written))[: len(written)]
    matcher = SequenceMatcher(None, written, text[:_LONGEST_MARKED], autojunk=False)
    for first, start, size in matcher.get_matching_blocks():
        drafted[start : start + size] = flags[first : first + size]
    runs = groupby(zip(text, drafted, strict=True), key=lambda pair: pair[1])
    return [("".join(character for character, _ in run), flag) for flag, run in runs]
