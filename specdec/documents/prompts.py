"""What `translate` and `summarize` would first ask the model about a document, with no decoding."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from specdec.documents.formats import Document
from specdec.documents.segments import Markup, Part, Piece, cut, segments_of
from specdec.documents.summary import Summarizer
from specdec.documents.translation import Translator

# Gives a passage's prompts. Making them is slow, and a caller may want only some passages.
Prompts = Callable[[], list[str]]


class TranslationPrompts(Translator):
    def of(self, document: Document) -> list[Prompts]:
        """One for each sentence. A sentence in another language, or of no words, has no prompt."""
        return [partial(self._prompts, each) for each in self._sentences_in(list(document.pieces))]

    def _sentences_in(self, pieces: list[Piece]) -> Iterator[list[Part]]:
        for segment in segments_of(pieces):
            yield from cut(segment.parts, self._sentence_ranges(segment.parts))[1::2]
            for part in segment.parts:
                if isinstance(part, Markup) and part.inner:
                    yield from self._sentences_in(list(part.inner))

    def _prompts(self, sentence: list[Part]) -> list[str]:
        return [prompt.text for prompt in next(self._sentences.translate(sentence), [])]


class SummaryPrompts(Summarizer):
    def of(self, document: Document) -> list[Prompts]:
        """One for each part of the document."""
        self._found: list[Prompts] = []
        self.summarize(document, lambda *_: [])
        return self._found

    def _summaries(self, parts: list[Any], *_: Any) -> list[Any]:
        self._found += [[part.text].copy for part in parts if part.tokens > self._least]
        return []
