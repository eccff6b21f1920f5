"""OpenAI's routes. A prompt, or a chat's one user message, is a source for `generate`."""

import json
import time
import uuid
from collections.abc import AsyncIterator, Generator
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Request
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from specdec.errors import SpecDecError
from specdec.io.reading import Input
from specdec.job import Job, Progress
from specdec.postprocess import Result
from specdec.server.http import (
    check_key,
    documented,
    error_message,
    fields,
    openai_error,
    service_of,
    streamed,
)
from specdec.server.service import MAX_BEAMS, MAX_OUTPUT_TOKENS, Call, Service, check_count

router = APIRouter(prefix="/v1", tags=["OpenAI"])

_STARTED = int(time.time())
_FINISH_REASONS = {"eos": "stop", "length": "length"}
# Clients send these by default. They ask for nothing, and any other value is refused.
_NEUTRAL = {
    "best_of": 1,
    "echo": False,
    "frequency_penalty": 0,
    "logit_bias": {},
    "logprobs": False,
    "presence_penalty": 0,
    "response_format": {"type": "text"},
    "stop": [],
    "store": False,
    "tool_choice": "none",
    "tools": [],
    "top_logprobs": 0,
}


class TextPart(BaseModel, extra="forbid"):
    type: Literal["text"]
    text: str


class Content(BaseModel, extra="forbid"):
    content: str | list[TextPart]

    @property
    def text(self) -> str:
        if isinstance(self.content, str):
            return self.content
        return "".join(part.text for part in self.content)


class Message(Content):
    role: str
    name: str | None = None


class Prediction(Content):
    type: Literal["content"]


class StreamOptions(BaseModel, extra="forbid"):
    include_usage: bool = False


class Generation(BaseModel, extra="allow"):
    model: str
    max_tokens: int | None = Field(None, ge=1, le=MAX_OUTPUT_TOKENS)
    temperature: float | None = Field(None, description="without it or top_p, decoding is greedy")
    top_p: float | None = Field(None, gt=0, le=1)
    n: int = Field(1, ge=1)
    seed: int | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prediction: Prediction | None = Field(None, description="a guess at the output")
    user: str | None = None
    # These are specdec's own.
    source_lang: str | None = None
    target_lang: str | None = None
    top_k: int | None = Field(None, ge=1)
    beam: int | None = Field(None, ge=1, le=MAX_BEAMS)


class Completion(Generation):
    prompt: str | list[str]


class Chat(Generation):
    messages: list[Message]
    max_completion_tokens: int | None = Field(None, ge=1, le=MAX_OUTPUT_TOKENS)


@router.get("/models")
async def models(request: Request) -> dict[str, Any]:
    return {"object": "list", "data": [await model(request, service_of(request).checkpoint.name)]}


@router.get("/models/{name:path}")
async def model(request: Request, name: str) -> dict[str, Any]:
    check_key(request)
    _check_name(service_of(request), name)
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "specdec"}


@router.post("/completions", openapi_extra=documented(Completion))
async def completions(request: Request) -> Any:
    asked = await fields(request, Completion)
    prompts = [asked.prompt] if isinstance(asked.prompt, str) else asked.prompt
    return await _Answer(request, asked, prompts).response()


@router.post("/chat/completions", openapi_extra=documented(Chat))
async def chat_completions(request: Request) -> Any:
    asked = await fields(request, Chat)
    asked.max_tokens = asked.max_completion_tokens or asked.max_tokens
    roles = [message.role.replace("developer", "system") for message in asked.messages]
    takes_a_task = service_of(request).checkpoint.tasks.reads_prefix
    if roles != ["user"] and not (takes_a_task and roles == ["system", "user"]):
        task = ", after a system message with its task if you like" * takes_a_task
        raise SpecDecError(f"this model holds no conversation: send one user message{task}")
    prefix = f"{asked.messages[0].text.rstrip()} " if len(roles) > 1 else None
    return await _Answer(request, asked, [asked.messages[-1].text], prefix).response()


class _Answer:
    def __init__(
        self, request: Request, asked: Generation, sources: list[str], prefix: str | None = None
    ) -> None:
        self._request, self._asked, self._sources = request, asked, sources
        self._service, self._is_chat = service_of(request), isinstance(asked, Chat)
        _check_name(self._service, asked.model)
        check_count("outputs", len(sources) * asked.n)
        if asked.stream and len(sources) * asked.n != 1:
            raise SpecDecError("stream takes one prompt, and n of 1")
        self._options = _options(self._service, asked, prefix)
        self._hint = asked.prediction.text if asked.prediction else None
        self._characters = sum(len(text or "") for text in [*sources, prefix, self._hint])
        self._id = f"{'chatcmpl' if self._is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._created = int(time.time())

    async def response(self) -> Any:
        if self._asked.stream:
            return await streamed(self._events(), "text/event-stream")
        async with self._service.call(self._request) as call:
            results = await call.do(lambda: list(self._job(call)), self._characters)
        choices = [
            self._choice(result.text, result.finish_reason, index) | {"warnings": result.warnings}
            for index, result in enumerate(results)
        ]
        return self._body(choices) | {"usage": _usage(call.progress)}

    async def _events(self) -> AsyncIterator[str]:
        async with self._service.call(self._request) as call:
            pieces = await call.do(lambda: self._job(call).pieces(), self._characters)
            yield ""
            try:
                if self._is_chat:
                    opening = self._choice("") | {"delta": {"role": "assistant", "content": ""}}
                    yield _event(self._body([opening]))
                while isinstance(result := await call.do(partial(_advance, pieces)), str):
                    yield _event(self._body([self._choice(result)]))
            except ClientDisconnect:
                return
            except SpecDecError as error:
                yield _event(openai_error(400, error_message(self._request, error)))
                return
        last = self._choice("", result.finish_reason) | {"warnings": result.warnings}
        yield _event(self._body([last]))
        if self._asked.stream_options.include_usage:
            yield _event(self._body([]) | {"usage": _usage(call.progress)})
        yield "data: [DONE]\n\n"

    def _job(self, call: Call) -> Job:
        inputs = [
            Input(f"input {number + 1}", text, number=number, hint=self._hint)
            for number, text in enumerate(self._sources)
        ]
        submit = self._service.generator.submit
        return submit(inputs, self._options, call.progress, streams=self._asked.stream)

    def _choice(self, text: str, reason: str | None = None, index: int = 0) -> dict[str, Any]:
        choice = {
            "index": index,
            "logprobs": None,
            "finish_reason": reason and _FINISH_REASONS[reason],
        }
        if not self._is_chat:
            return choice | {"text": text}
        if self._asked.stream:
            return choice | {"delta": {"content": text} if text else {}}
        return choice | {"message": {"role": "assistant", "content": text, "refusal": None}}

    def _body(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        chat_kind = "chat.completion.chunk" if self._asked.stream else "chat.completion"
        return {
            "id": self._id,
            "object": chat_kind if self._is_chat else "text_completion",
            "created": self._created,
            "model": self._asked.model,
            "choices": choices,
        }


def _advance(pieces: Generator[str, None, Result]) -> str | Result:
    """A stream's next piece, or at its end its result."""
    try:
        return next(pieces)
    except StopIteration as end:
        return end.value


def _options(service: Service, asked: Generation, prefix: str | None) -> dict[str, Any]:
    for name, value in (asked.model_extra or {}).items():
        # `logprobs=0` asks for them, though it equals False.
        is_zero_for_false = name == "logprobs" and value is not False
        if name not in _NEUTRAL or value != _NEUTRAL[name] or is_zero_for_false:
            raise SpecDecError(f"{name}: not supported")
    sampling = asked.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
    if asked.temperature == 0:  # a search is as sure as greedy decoding, so a default beam stays
        sampling = {"sample": False} if service.config.defaults.get("sample") else {}
    elif sampling not in ({}, {"top_p": 1}):
        sampling |= {"sample": True, "seed": asked.seed}
    elif service.config.defaults.get("sample") and not asked.beam:
        sampling["seed"] = asked.seed
    else:
        sampling = {}
    options = service.options(
        prefix=prefix,
        max_new_tokens=asked.max_tokens,
        **asked.model_dump(include={"source_lang", "target_lang", "beam"}),
        **sampling,
    )
    if prefix:  # the message takes the place of the command's task
        options |= {"prefix": prefix, **asked.model_dump(include={"source_lang", "target_lang"})}
    if asked.n > 1:
        options["num_samples" if options.get("sample") else "nbest"] = asked.n
        if not (options.get("sample") or options.get("beam")):
            raise SpecDecError("n above 1 needs a temperature, or beam")
    return options


def _check_name(service: Service, name: str) -> None:
    if name != (served := service.checkpoint.name):
        raise HTTPException(404, f"there is no model {name[:100]!r}; this server has {served!r}")


def _usage(progress: Progress) -> dict[str, int]:
    return {
        "prompt_tokens": progress.source_tokens,
        "completion_tokens": progress.output_tokens,
        "total_tokens": progress.source_tokens + progress.output_tokens,
    }


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"
