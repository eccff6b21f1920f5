"""A chat's reply: the translation or the summary of the last user message."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from specdec.documents.cancel import check_cancelled
from specdec.documents.result import Decode, DocumentResult
from specdec.errors import SpecDecError
from specdec.server.codes import codes_by_name, is_language
from specdec.server.models import Model, Models
from specdec.server.service import Call
from specdec.server.translating import Translation, route_for, summary

# Only this much of a system prompt is searched for the task.
_SEARCHED = 2000
_PHRASE = r"(?=([A-Za-z][A-Za-z-]*(?: \(?[A-Za-z]+\)?){0,2}))"
_TARGET = re.compile(rf"\b(?:to|into|in) (?:(?:fluent|natural|the) )?{_PHRASE}", re.IGNORECASE)
_SOURCE = re.compile(rf"\b(?:from|translate) {_PHRASE}", re.IGNORECASE)
# An instruction that opens the user's message, as in "Translate this into French: ...".
_OPENING = re.compile(r"\s*(?:translate\b[^\n:]{1,200}|summari[sz]e(?: this)?):\s+", re.IGNORECASE)
# Some codes are also common English words.
_CODE = re.compile(
    r"(?!(?:a[mns]|be|he|i[nst]|my|no|or|so|to)\Z)[a-z]{2}(?:-(?:[A-Za-z]{2}|[A-Z][a-z]{3}))?"
)
_WORDS_AT_ONCE = 256


class Task(NamedTuple):
    text: str
    source: str | None = None
    target: str | None = None
    summarizes: bool = False


class Reply(NamedTuple):
    text: str
    finish_reason: str
    warnings: tuple[str, ...]


def task_of(model: Model, system: str, message: str) -> Task:
    """Clients name the task in a system prompt, or at the start of the message."""
    if opening := _OPENING.match(message):
        task = _instructed(opening[0], message[opening.end() :])
        if (task.target and model.targets) or (task.summarizes and model.summarizes):
            return task
    if _summarizes_by_default(model) and not model.targets:
        return Task(message, summarizes=True)
    return _instructed(system[:_SEARCHED], message)


def _instructed(instruction: str, text: str) -> Task:
    first = re.search("translat|summar", instruction, re.IGNORECASE)
    if first and first[0].lower() == "summar":
        return Task(text, summarizes=True)
    # A target counts most after the word "translate".
    target = first and _language(_TARGET, instruction[first.start() :])
    return Task(text, _language(_SOURCE, instruction), target or _language(_TARGET, instruction))


def _language(pattern: re.Pattern[str], instruction: str) -> str | None:
    """The first language that the pattern leads to, by its English name or its code."""
    for found in pattern.finditer(instruction):
        words = found[1].split()
        # Short names in lower case, such as "even", are ordinary words.
        if words[0][0].isupper() or len(words[0]) > 4:
            names = (" ".join(words[:count]).lower() for count in range(len(words), 0, -1))
            if code := next(filter(None, map(codes_by_name().get, names)), None):
                return code
        if _CODE.fullmatch(words[0]) and is_language(words[0]):
            return words[0]
    return None


def results(
    call: Call,
    models: Models,
    task: Task,
    terms: dict[str, str],
    hint: str | None,
    count: int,
    options: dict[str, Any],
) -> Iterator[DocumentResult]:
    """`models` has only the model that the request names."""
    [model] = models.all
    decode = _hinted(call.decoder(model), hint)
    is_summary = task.summarizes or (not task.target and _summarizes_by_default(model))
    if is_summary and terms:
        raise SpecDecError("a summary takes no glossary")
    route = () if is_summary else route_for(models, task.source, task.target, lambda: task.text)
    if route and not route[0].target and model.targets:
        _check_needs_no_target(model)
    if count > 1 and not model.options(**options).get("sample"):
        if is_summary:
            raise SpecDecError("n above 1 needs a temperature for a summary")
        if route:
            translator = Translation(call, route, terms, [decode], **options).translator
            ranked = translator.ranked([translator.parse(task.text, "text")], decode)
            yield from (DocumentResult(text=text) for [text] in islice(ranked, count))
            return
    seed = model.options(**options).get("seed")
    for index in range(count):
        own = options if seed is None else options | {"seed": (seed + index) % 2**64}
        if is_summary:
            yield summary(call, model, task.text, decode=decode, **own)
        elif route:
            yield Translation(call, route, terms, [decode], **own).of_text(task.text)
        else:
            yield DocumentResult(text=task.text)


def within(result: DocumentResult, model: Model, max_tokens: int | None) -> Reply:
    """A reply that has more than `max_tokens` ends after the last word that fits."""
    text, tokenizer = result.text, model.generator.checkpoint.tokenizer
    words = re.finditer(r"\s*\S{1,24}", text)
    left = max_tokens or 0
    while max_tokens and (some := list(islice(words, _WORDS_AT_ONCE))):
        check_cancelled()
        for word, tokens in zip(some, tokenizer.encode_outputs([w[0] for w in some]), strict=True):
            if (left := left - len(tokens)) < 0:
                return Reply(text[: word.start()], "length", result.warnings)
    return Reply(text, "eos", result.warnings)


def _check_needs_no_target(model: Model) -> None:
    """The command's prefix, or the checkpoint, may choose the language."""
    try:
        model.generator.translator(model.options())
    except SpecDecError as error:
        advice = "or name the language in a system message, as in 'Translate to German'"
        raise SpecDecError(f"{error.message}, {advice}") from None


def _summarizes_by_default(model: Model) -> bool:
    stated = model.tasks.summarization
    if prefix := model.defaults.get("prefix"):
        return prefix == stated.get("prefix")
    return bool(stated) and not model.targets


def _hinted(decode: Decode, hint: str | None) -> Decode:
    if not hint:
        return decode
    return lambda call, inputs: decode(call, [replace(given, hint=hint) for given in inputs])
