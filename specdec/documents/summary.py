"""Summarize a document of any length: in parts that fit the model, whose summaries are joined."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from rapidfuzz.fuzz import token_sort_ratio

from specdec.checks import new_numbers
from specdec.documents.cancel import check_cancelled
from specdec.documents.formats import Context, Document, parse
from specdec.documents.formats.source import TAG
from specdec.documents.result import Decode, DocumentResult, Passage, Prompts
from specdec.documents.segments import Markup, Part, is_kind, segments_of
from specdec.documents.sentences import halves, sentence_ranges
from specdec.errors import SpecDecError, option
from specdec.io.reading import Input
from specdec.loaders.opening import AnyCheckpoint
from specdec.loaders.tasks import iso_code
from specdec.options import Options
from specdec.preprocess import Preprocessor

# A source is held to the checkpoint's minimum length only if it is this many times as long.
_ROOM_FOR_THE_MINIMUM = 4
# A part ends early, at a paragraph's end, once it has this share of its due.
_NEARLY = 0.85


class _Text(NamedTuple):
    text: str
    line: int
    tokens: int = 0
    ends_paragraph: bool = True


class Summarizer:
    """Summarizes documents. Raises SpecDecError if the options do not suit the model."""

    def __init__(self, checkpoint: AnyCheckpoint, options: Options) -> None:
        options.check_gives_one_output("summarize")
        tasks = checkpoint.tasks
        if tasks.reads_prefix:
            options = _with_t5s_settings(checkpoint, options)
        elif tasks.targets and checkpoint.tokenizer.default_source_lang is None:
            raise SpecDecError(f"{tasks.describe()}, and does not summarize")
        self._usual = Preprocessor(checkpoint, options, translates=False, cuts=True)
        unpadded = replace(options, min_new_tokens=options.min_new_tokens or 0)
        self._unpadded = Preprocessor(checkpoint, unpadded, translates=False, cuts=True)
        # A text that is no longer than the shortest summary is kept as its summary.
        self._least = checkpoint.rules.min_new_tokens or tasks.summarization.get("min_length", 0)
        self._language = iso_code(options.source_lang or "en")
        self._overhead = self._usual.count_tokens("")
        self._room = self._usual.source_limit - self._overhead
        if self._room < 8:
            raise SpecDecError(
                f"{option('max_source_tokens')} leaves no room for a part of the document"
            )

    @staticmethod
    def parse(text: str, format: str) -> Document:
        return parse(text, format, Context(summarizes=True))

    def prompts(self, document: Document) -> list[Prompts]:
        """One for each part of the document that is long enough to be summarized."""
        parts = self._parts(_paragraphs(document))
        return [[part.text].copy for part in parts if part.tokens > self._least]

    def summarize(self, document: Document, decode: Decode) -> DocumentResult:
        paragraphs = _paragraphs(document)
        flagged: list[Passage] = []
        before = math.inf
        while True:
            parts = self._parts(paragraphs)
            # A summary of summaries favours the first, so it waits until there are too many.
            if len(parts) <= 1 and before < math.inf:
                break
            if len(parts) >= before:
                raise SpecDecError(
                    f"the summaries are as long as their parts: lower {option('max_new_tokens')}"
                )
            before, paragraphs = len(parts), self._summaries(parts, decode, flagged)
            if len(parts) <= 1:
                break
        return DocumentResult(
            text="\n\n".join(p.text for p in paragraphs if p.text), flagged=tuple(flagged)
        )

    def _summaries(self, parts: list[_Text], decode: Decode, flagged: list[Passage]) -> list[_Text]:
        summaries = {part: part.text for part in parts}
        roomy = _ROOM_FOR_THE_MINIMUM * self._least
        long = [part for part in summaries if part.tokens >= roomy]
        short = [part for part in summaries if self._least < part.tokens < roomy]
        for preprocessor, own in ((self._usual, long), (self._unpadded, short)):
            results = decode(preprocessor, [Input(f"line {part.line}", part.text) for part in own])
            for part, result in zip(own, results, strict=True):
                lines = (
                    self._without_new_numbers(part.text, " ".join(line.split()))
                    for line in preprocessor.tokenizer.decode_lines(result.token_ids)
                )
                summaries[part] = text = "\n".join(dict.fromkeys(lines))
                if warnings := tuple(w for w in result.warnings if w != "changed_numbers"):
                    flagged.append(
                        Passage(line=part.line, source=part.text, output=text, warnings=warnings)
                    )
        return [_Text(summaries[part], part.line) for part in parts]

    def _without_new_numbers(self, source: str, summary: str) -> str:
        """A sentence with a number that the source lacks gives way to the source's likeliest."""
        if not new_numbers(source, summary):
            return summary
        sources, own = (
            [text[start:end] for start, end in sentence_ranges(text, self._language)]
            for text in (source, summary)
        )
        for index, sentence in enumerate(own):
            if new_numbers(source, sentence):
                own[index] = max(sources, key=partial(token_sort_ratio, sentence))
        return " ".join(dict.fromkeys(own))

    def _parts(self, paragraphs: list[_Text]) -> list[_Text]:
        """As few parts as fit the model, of about one size, so that the last part is no scrap."""
        sentences = [each for paragraph in paragraphs for each in self._sentences(paragraph)]
        left = sum(sentence.tokens for sentence in sentences)
        parts: list[_Text] = []
        own: list[_Text] = []
        size, due = 0, 0.0
        for index, sentence in enumerate(sentences):
            if not own:
                size, due = 0, left / math.ceil(max(left, 1) / self._room)
            own.append(sentence)
            size, left = size + sentence.tokens, left - sentence.tokens
            following = sentences[index + 1 : index + 2]
            share = _NEARLY if sentence.ends_paragraph else 1
            is_enough = size + left > self._room and size >= due * share
            if not following or is_enough or size + following[0].tokens > self._room:
                parts.append(_Text(" ".join(each.text for each in own), own[0].line, size))
                own = []
        return parts

    def _sentences(self, paragraph: _Text) -> Iterator[_Text]:
        ranges = sentence_ranges(paragraph.text, self._language)
        for start, end in ranges:
            is_last = end == ranges[-1][1]
            for text, tokens in self._fitting(paragraph.text[start:end]):
                yield _Text(text, paragraph.line, tokens, is_last)

    def _fitting(self, text: str) -> Iterator[tuple[str, int]]:
        """The text in pieces that fit, each with its number of tokens."""
        check_cancelled()
        tokens = len(text)
        if tokens <= 16 * self._room:
            # A first word can take more tokens without the space before it.
            tokens = max(map(self._usual.count_tokens, (text, f" {text}"))) - self._overhead
        if tokens > self._room and (ranges := halves(text, anywhere=True)):
            for start, end in ranges:
                yield from self._fitting(text[start:end])
        else:
            yield text, tokens


def _paragraphs(document: Document) -> list[_Text]:
    return [_Text(_prose(each.parts), each.line) for each in segments_of(document.pieces)]


def _prose(parts: Sequence[Part]) -> str:
    def spelled(part: Markup) -> str:
        return TAG.sub("", part.source) if is_kind(part, "word") else part.reading

    return " ".join("".join(p if isinstance(p, str) else spelled(p) for p in parts).split())


def _with_t5s_settings(checkpoint: AnyCheckpoint, options: Options) -> Options:
    """T5 keeps a task's prefix and logit rules apart from its generation settings."""
    stated = checkpoint.tasks.summarization
    if options.target_lang or options.source_lang:
        raise SpecDecError("T5's languages ask for a translation, so summarize takes none")
    if not (prefix := options.prefix or stated.get("prefix")):
        raise SpecDecError(
            f"{checkpoint.name} lists no summarization task: give it as {option('prefix')}"
        )
    defaults = {
        "max_new_tokens": stated.get("max_length"),
        "no_repeat_ngram_size": stated.get("no_repeat_ngram_size"),
    }
    unset: dict[str, Any] = {
        name: value for name, value in defaults.items() if vars(options)[name] is None
    }
    return replace(options, prefix=prefix, **unset)
