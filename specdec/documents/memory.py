"""The model's outputs for a text's sentences, so that an edit decodes only what is new."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, chain, repeat

from specdec.drafters.choice import DrafterChoice
from specdec.errors import SpecDecError
from specdec.io.reading import Input
from specdec.job import Finished, Job
from specdec.loaders.opening import AnyCheckpoint
from specdec.postprocess import Result
from specdec.preprocess import Preprocessor


@dataclass
class Entry:
    tokens: list[int]
    warnings: list[str]
    # For each character of the tokens' text: "1" if it was drafted, or else "0".
    marks: str


class TooManyNew(Exception):
    pass


class Memory:
    """Decodes only the sentences that it has no entry for. A key hashes an input and options."""

    def __init__(
        self,
        checkpoint: AnyCheckpoint,
        drafter: DrafterChoice,
        decoder: Callable[[Preprocessor, list[Input]], Job],
        entries: dict[str, Entry],
    ) -> None:
        self._checkpoint, self._drafter, self._decoder = checkpoint, drafter, decoder
        self._entries, self._is_first = entries, True
        self._used: dict[str, Entry] = {}

    def decode(
        self, preprocessor: Preprocessor, inputs: list[Input], most_new: int | None = None
    ) -> list[Result]:
        call = f"{self._checkpoint.name} {preprocessor.options}"
        keys = [_digest(f"{call} {replace(given, label='')}") for given in inputs]
        new = {k: given for k, given in zip(keys, inputs, strict=True) if k not in self._entries}
        hints = chain(self._hints(preprocessor, keys, len(new)), repeat(None))
        if most_new is not None and len(new) > most_new:
            raise TooManyNew
        job = self._decoder(preprocessor, [replace(v, hint=next(hints)) for v in new.values()])
        self._entries |= zip(new, map(self._entry, job.in_order()), strict=True)
        self._used |= {key: self._entries[key] for key in keys}
        return [self._result(self._entries[key]) for key in keys]

    def take_used(self) -> dict[str, Entry]:
        """The entries that were asked for since the last time, in that order."""
        used, self._used = self._used, {}
        return used

    def text_of(self, entry: Entry) -> str:
        return self._checkpoint.tokenizer.decode(entry.tokens)

    def _hints(self, preprocessor: Preprocessor, keys: list[str], count: int) -> list[str]:
        """A text's first round has its sentences. A gone sentence is a new sentence's hint."""
        if not (self._is_first and keys):
            return []
        self._is_first, wanted = False, set(keys)
        try:
            self._drafter.check_hint(preprocessor.options)
        except SpecDecError:  # nobody asked for hints
            return []
        gone = [entry for key, entry in self._entries.items() if key not in wanted]
        return list(map(self.text_of, gone[:count]))

    def _entry(self, finished: Finished) -> Entry:
        [result], marks = finished.results(), ""
        for end in accumulate(finished.accepted_lengths):
            # A pass ends with the verifier's own token.
            for count, mark in ((end - 1, "1"), (end, "0")):
                length = len(self._checkpoint.tokenizer.decode(result.token_ids[:count]))
                marks = marks[:length].ljust(length, mark)
        return Entry(result.token_ids, list(result.warnings), marks)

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
