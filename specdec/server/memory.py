"""The model's outputs for a page's sentences. The page keeps them, as the server keeps nothing."""

import hashlib
from dataclasses import replace
from itertools import accumulate, chain, repeat

from pydantic import BaseModel

from specdec.api import decode_inputs
from specdec.checks import WARNINGS
from specdec.decoding.request import Request
from specdec.errors import SpecDecError
from specdec.io.reading import Input
from specdec.loaders.opening import AnyCheckpoint
from specdec.postprocess import Result
from specdec.preprocess import Preprocessor
from specdec.server.service import MAX_OUTPUT_TOKENS, Call


class Entry(BaseModel):
    tokens: list[int]
    warnings: list[str]
    # For each character of the tokens' text: "1" if it was drafted, or else "0".
    marks: str


class TooManyNew(Exception):
    pass


class Memory:
    """Decodes only the sentences that it has no entry for. A key stands for all of an input."""

    def __init__(self, checkpoint: AnyCheckpoint, call: Call, entries: dict[str, Entry]) -> None:
        self._checkpoint, self._call = checkpoint, call
        self._entries = {key: entry for key, entry in entries.items() if self._is_sound(entry)}
        self._used: dict[str, Entry] = {}
        self._is_first = True
        self.passes = 0

    def decode(
        self, preprocessor: Preprocessor, inputs: list[Input], most_new: int | None = None
    ) -> list[Result]:
        call = f"{self._checkpoint.name} {preprocessor.options}"
        keys = [_digest(f"{call} {replace(given, label='')}") for given in inputs]
        new = {k: given for k, given in zip(keys, inputs, strict=True) if k not in self._entries}
        hints = chain(self._hints(preprocessor, keys, len(new)), repeat(None))
        if most_new is not None and len(new) > most_new:
            raise TooManyNew
        hinted = {key: replace(given, hint=next(hints)) for key, given in new.items()}
        key_of = {id(given): key for key, given in hinted.items()}

        def remember(request: Request, given: Input, results: list[Result]) -> None:
            self.passes += request.passes
            self._entries[key_of[id(given)]] = Entry(
                tokens=results[0].token_ids,
                warnings=list(results[0].warnings),
                marks=self._marks(request),
            )

        list(decode_inputs(self._call.engine, preprocessor, hinted.values(), remember))
        self._used |= {key: self._entries[key] for key in keys}
        return [self._result(self._entries[key]) for key in keys]

    def take_used(self) -> dict[str, Entry]:
        """The entries that were asked for since the last time, in that order."""
        used, self._used = self._used, {}
        return used

    def text_of(self, entry: Entry) -> str:
        return self._checkpoint.tokenizer.decode(entry.tokens)

    def _hints(self, preprocessor: Preprocessor, keys: list[str], count: int) -> list[str]:
        """A text's first round has its sentences. The new ones replace those that are gone."""
        if not (self._is_first and keys):
            return []
        self._is_first, wanted = False, set(keys)
        try:
            self._call.engine.drafter.check_hint(preprocessor.options)
        except SpecDecError:  # nobody asked for hints
            return []
        gone = [entry for key, entry in self._entries.items() if key not in wanted]
        return list(map(self.text_of, gone[:count]))

    def _marks(self, request: Request) -> str:
        tokens, marks = request.outputs[0].tokens, ""
        for end in accumulate(request.accepted_lengths):
            # A pass ends with the verifier's own token.
            for count, mark in ((end - 1, "1"), (end, "0")):
                length = len(self._checkpoint.tokenizer.decode(tokens[:count]))
                marks = marks[:length].ljust(length, mark)
        return marks

    def _is_sound(self, entry: Entry) -> bool:
        size = self._checkpoint.config.decoder.vocab_size
        return (
            len(entry.tokens) <= MAX_OUTPUT_TOKENS
            and all(0 <= token < size for token in entry.tokens)
            and all(code in WARNINGS for code in entry.warnings)
        )

    def _result(self, entry: Entry) -> Result:
        """Documents read no scores."""
        return Result(
            text=self.text_of(entry),
            token_ids=entry.tokens,
            log_probs=[],
            passes=0,
            finish_reason="length" if "length_limit" in entry.warnings else "eos",
            source_truncated="source_truncated" in entry.warnings,
            warnings=tuple(entry.warnings),
        )


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:20]
