"""OpenAI's routes. A prompt is a source for `generate`, and a chat is translated or summarized."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Generator
from functools import partial
from typing import Any, Literal

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field
from starlette.requests import ClientDisconnect

from specdec.errors import SpecDecError
from specdec.io.reading import Input
from specdec.job import Job
from specdec.postprocess import Result
from specdec.server import chat
from specdec.server.codes import Tag
from specdec.server.glossaries import Terms, size_of
from specdec.server.http import (
    check_key,
    documented,
    error_message,
    fields,
    openai_error,
    service_of,
    streamed,
)
from specdec.server.models import Model, Models
from specdec.server.service import MAX_BEAMS, MAX_OUTPUT_TOKENS, MAX_OUTPUTS, Call

router = APIRouter(prefix="/v1", tags=["OpenAI"])

_STARTED = int(time.time())
_FINISH_REASONS = {"eos": "stop", "length": "length"}
# Clients send these by default. These values ask for nothing, and any other value is refused.
_NEUTRAL: dict[str, list[Any]] = {
    "best_of": [1],
    "echo": [False],
    "frequency_penalty": [0],
    "function_call": ["none", "auto"],
    "logit_bias": [{}],
    "logprobs": [False],
    "modalities": [["text"]],
    "presence_penalty": [0],
    "response_format": [{"type": "text"}],
    "stop": [[], ""],
    "store": [False],
    "suffix": [""],
    "tool_choice": ["none", "auto"],
    "top_logprobs": [0],
}
# No value of these asks for another answer. A model is free to call no tool.
_WITHOUT_EFFECT = {
    *("functions", "parallel_tool_calls", "tools", "reasoning_effort", "service_tier"),
    *("metadata", "prompt_cache_key", "prompt_cache_retention", "safety_identifier", "user"),
}


class Part(BaseModel):
    type: str
    text: str = ""


class Content(BaseModel):
    content: str | list[Part] | None = None

    @property
    def text(self) -> str:
        if not isinstance(self.content, list):
            return self.content or ""
        if others := [part.type for part in self.content if part.type != "text"]:
            raise SpecDecError(f"the model reads only text, and not {others[0][:40]!r}")
        return "".join(part.text for part in self.content)


class Message(Content):
    role: str


class Prediction(Content):
    type: Literal["content"]


class StreamOptions(BaseModel, extra="forbid"):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Generation(BaseModel, extra="allow"):
    model: str
    max_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, description="without it or top_p, decoding is greedy")
    top_p: float | None = Field(None, ge=0, le=1)
    n: int = Field(1, ge=1)
    seed: int | None = Field(None, description="a negative one is none")
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    prediction: Prediction | None = Field(None, description="a guess at the output")
    # These are specdec's own.
    source_lang: str | None = None
    target_lang: str | None = None
    top_k: int | None = Field(None, ge=1)
    beam: int | None = Field(None, ge=1, le=MAX_BEAMS)


class Completion(Generation):
    prompt: str | list[str]


class Chat(Generation):
    messages: list[Message]
    max_completion_tokens: int | None = Field(None, ge=1)
    glossary: Terms = {}


@router.get("/models")
async def models(request: Request) -> dict[str, Any]:
    listed = [await model(request, name) for name in service_of(request).by_name]
    return {"object": "list", "data": listed}


@router.get("/models/{name:path}")
async def model(request: Request, name: str) -> dict[str, Any]:
    check_key(request)
    _named(request, name)
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "specdec"}


@router.post("/completions", openapi_extra=documented(Completion))
async def completions(request: Request) -> Response:
    """The model's raw output for each prompt."""
    return await _CompletionAnswer(request, await fields(request, Completion)).response()


@router.post("/chat/completions", openapi_extra=documented(Chat))
async def chat_completions(request: Request) -> Response:
    """The translation or the summary of the last user message."""
    return await _ChatAnswer(request, await fields(request, Chat)).response()


class _Answer(ABC):
    """The form of a response, whole or as a stream."""

    def __init__(self, request: Request, asked: Generation, texts: list[str], kind: str) -> None:
        self._request, self._asked, self._kind = request, asked, kind
        self._models = _named(request, asked.model)
        [self._model] = self._models.all
        if (count := len(texts) * asked.n) > MAX_OUTPUTS:
            raise SpecDecError(f"{count} outputs are more than the {MAX_OUTPUTS} of one request")
        if asked.stream and count != 1:
            raise SpecDecError("stream takes one prompt, and n of 1")
        self._decoding = _decoding(self._model, asked)
        self._hint = asked.prediction.text if asked.prediction else None
        self._characters = sum(map(len, [*texts, self._hint or ""]))
        self._id = f"{'cmpl' if kind == 'text_completion' else 'chatcmpl'}-{uuid.uuid4().hex}"
        self._created = int(time.time())

    @abstractmethod
    def _replies(self, call: Call) -> list[chat.Reply]: ...

    @abstractmethod
    def _pieces(self, call: Call) -> Generator[str, None, chat.Reply]: ...

    @abstractmethod
    def _content(self, text: str) -> dict[str, Any]: ...

    async def response(self) -> Response:
        if self._asked.stream:
            return await streamed(self._events(), "text/event-stream")
        async with service_of(self._request).call(self._request) as call:
            replies = await call.do(partial(self._replies, call), self._characters)
        choices = [self._choice(reply.text, reply, index) for index, reply in enumerate(replies)]
        return JSONResponse(self._body(choices) | {"usage": _usage(call)})

    async def _events(self) -> AsyncIterator[str]:
        async with service_of(self._request).call(self._request) as call:
            pieces = await call.do(partial(self._pieces, call), self._characters)
            yield ""
            try:
                while isinstance(reply := await call.do(partial(_advance, pieces)), str):
                    yield _event(self._body([self._choice(reply)]))
            except ClientDisconnect:
                return
            except SpecDecError as error:
                yield _event(openai_error(400, error_message(self._request, error)))
                return
        yield _event(self._body([self._choice("", reply)]))
        if self._asked.stream_options.include_usage:
            yield _event(self._body([]) | {"usage": _usage(call)})
        yield "data: [DONE]\n\n"

    def _choice(self, text: str, end: chat.Reply | None = None, index: int = 0) -> dict[str, Any]:
        choice = {"index": index, "logprobs": None, "finish_reason": None} | self._content(text)
        if end:
            choice |= {
                "finish_reason": _FINISH_REASONS[end.finish_reason],
                "warnings": end.warnings,
            }
        return choice

    def _body(self, choices: list[dict[str, Any]]) -> dict[str, Any]:
        return {
            "id": self._id,
            "object": self._kind,
            "created": self._created,
            "model": self._asked.model,
            "choices": choices,
        }


class _CompletionAnswer(_Answer):
    def __init__(self, request: Request, asked: Completion) -> None:
        self._prompts = [asked.prompt] if isinstance(asked.prompt, str) else asked.prompt
        super().__init__(request, asked, self._prompts, "text_completion")

    def _replies(self, call: Call) -> list[chat.Reply]:
        return [self._counted(call, result) for result in self._job(call)]

    def _pieces(self, call: Call) -> Generator[str, None, chat.Reply]:
        def pieces(job: Job) -> Generator[str, None, chat.Reply]:
            return self._counted(call, (yield from job.pieces()))

        return pieces(self._job(call))

    def _content(self, text: str) -> dict[str, Any]:
        return {"text": text}

    def _job(self, call: Call) -> Job:
        asked, generator = self._asked, self._model.generator
        positions = generator.checkpoint.config.decoder.max_positions or MAX_OUTPUT_TOKENS
        self._options = options = self._model.options(
            max_new_tokens=asked.max_tokens and min(asked.max_tokens, MAX_OUTPUT_TOKENS, positions),
            source_lang=self._model.sources.get(asked.source_lang or "", asked.source_lang),
            target_lang=self._model.targets.get(asked.target_lang or "", asked.target_lang),
            **self._decoding,
        )
        if asked.n > 1:
            options["num_samples" if options.get("sample") else "nbest"] = asked.n
        inputs = [
            Input(f"input {number + 1}", text, number=number, hint=self._hint)
            for number, text in enumerate(self._prompts)
        ]
        return generator.submit(inputs, options, call.progress(self._model), streams=asked.stream)

    def _counted(self, call: Call, result: Result) -> chat.Reply:
        model, options = self._model, self._options
        source, target, _ = model.tasks.direction(*map(options.get, ("source_lang", "target_lang")))
        pair = [Tag.of(own).short if own else "" for own in (model.sources and source, target)]
        call.service.metrics.count([model.name, *pair], 1, [result.warnings])
        return chat.Reply(result.text, result.finish_reason, result.warnings)


class _ChatAnswer(_Answer):
    def __init__(self, request: Request, asked: Chat) -> None:
        if not (own := [message for message in asked.messages if message.role == "user"]):
            raise SpecDecError("messages: there is no user message to translate or summarize")
        kind = "chat.completion.chunk" if asked.stream else "chat.completion"
        super().__init__(request, asked, [text := own[-1].text], kind)
        system = "\n".join(m.text for m in asked.messages if m.role in ("system", "developer"))
        task = chat.task_of(self._model, system, text)
        self._task = task._replace(
            source=asked.source_lang or task.source,
            target=asked.target_lang or task.target,
            summarizes=task.summarizes and not asked.target_lang,
        )
        self._terms, self._max_tokens = (
            asked.glossary,
            asked.max_completion_tokens or asked.max_tokens,
        )
        self._characters += size_of(self._terms)
        self._has_begun = False

    def _replies(self, call: Call) -> list[chat.Reply]:
        results = chat.results(
            call, self._models, self._task, self._terms, self._hint, self._asked.n, self._decoding
        )
        return [chat.within(result, self._model, self._max_tokens) for result in results]

    def _pieces(self, call: Call) -> Generator[str, None, chat.Reply]:
        """A sentence may be tried again until the text is whole, so the text is the only piece."""

        def pieces(reply: chat.Reply) -> Generator[str, None, chat.Reply]:
            yield reply.text
            return reply

        return pieces(self._replies(call)[0])

    def _content(self, text: str) -> dict[str, Any]:
        message = {"role": "assistant", "content": text}
        if not self._asked.stream:
            return {"message": message | {"refusal": None}}
        is_first, self._has_begun = not self._has_begun, True
        return {"delta": message if is_first else {}}


def _advance(pieces: Generator[str, None, chat.Reply]) -> str | chat.Reply:
    """A stream's next piece, or at its end its reply."""
    try:
        return next(pieces)
    except StopIteration as end:
        return end.value


def _decoding(model: Model, asked: Generation) -> dict[str, Any]:
    """The options for the way to decode that a client asks for."""
    for name, value in (asked.model_extra or {}).items():
        # `logprobs=0` asks for them, though it equals False.
        is_zero_for_false = name == "logprobs" and value is not False
        if name not in _WITHOUT_EFFECT and (
            value not in _NEUTRAL.get(name, ()) or is_zero_for_false
        ):
            raise SpecDecError(f"{name}: not supported")
    sampling = asked.model_dump(include={"temperature", "top_p", "top_k"}, exclude_none=True)
    seed = None if (asked.seed or 0) < 0 else asked.seed
    # A search is as sure as greedy decoding, so a default beam stays.
    if asked.temperature == 0 or asked.top_p == 0:
        sampling = {"sample": False} if model.defaults.get("sample") else {}
    elif sampling not in ({}, {"top_p": 1}):
        sampling |= {"sample": True, "seed": seed}
    elif model.defaults.get("sample") and not asked.beam:
        sampling["seed"] = seed
    else:
        sampling = {}
    options = model.options(beam=asked.beam, **sampling)
    if not options.get("sample") and asked.n > options.get("beam", 1):
        raise SpecDecError("n above 1 needs a temperature, or a beam of at least n")
    return sampling | {"beam": asked.beam}


def _named(request: Request, name: str) -> Models:
    if name not in (served := service_of(request).by_name):
        names = ", ".join(map(repr, served))
        raise HTTPException(404, f"there is no model {name[:100]!r}; this server has {names}")
    return served[name]


def _usage(call: Call) -> dict[str, int]:
    prompt, completion = call.total("source_tokens"), call.total("output_tokens")
    return {
        "prompt_tokens": prompt,
        "completion_tokens": completion,
        "total_tokens": prompt + completion,
    }


def _event(body: dict[str, Any]) -> str:
    return f"data: {json.dumps(body)}\n\n"
