"""The task that a drafter was trained for, and how to tell that a request has that task."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from specdec.decoding.request import Request
from specdec.loaders.tasks import Tasks, iso_code
from specdec.options import flag

_LONGEST_LABEL = 40


@dataclass(frozen=True, kw_only=True)
class Task:
    """A request is matched by its tokens, so a task counts whether a flag or the text names it.

    The field names are the keys of `task` in a drafter's config.json.
    """

    # The options that ask for the task. The languages are in the model's codes.
    prefix: str = ""
    source_lang: str | None = None
    target_lang: str | None = None

    # A source starts with one of these: the prefix in its usual spellings, or a language's token.
    openings: Sequence[Sequence[int]] = ((),)
    # The language token that ends a source, and the one that starts an output, if there are any.
    source_end: int | None = None
    output_start: int | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Task":
        openings = tuple(tuple(map(int, each)) for each in stored["openings"])
        task = cls(**{**stored, "openings": openings})
        if not all(isinstance(value, str) for value in task.options.values()):
            raise ValueError("its task is not text")
        return task

    def fits(self, request: Request) -> bool:
        source, rules = request.source, request.rules
        return (
            any(source[: len(opening)] == list(opening) for opening in self.openings)
            and self.source_end in (None, *source[-1:])
            and self.output_start in (None, rules.start_token, rules.forced_first_token)
        )

    def is_same(self, other: "Task") -> bool:
        ours, theirs = ({tuple(opening) for opening in each.openings} for each in (self, other))
        languages = [(each.source_end, each.output_start) for each in (self, other)]
        return bool(ours & theirs) and languages[0] == languages[1]

    @property
    def options(self) -> dict[str, str]:
        named = {name: getattr(self, name) for name in ("prefix", "source_lang", "target_lang")}
        return {name: value for name, value in named.items() if value}

    @property
    def flags(self) -> list[str]:
        return [word for name, value in self.options.items() for word in (flag(name), value)]

    def __str__(self) -> str:
        return shlex.join(self.flags) or "any request"

    def label(self, tasks: Tasks) -> str:
        """For a drafter's name: "en-fr", or the words of the prefix. It may be empty."""
        only = [own[0] if len(own) == 1 else None for own in (tasks.sources, tasks.targets)]
        if tasks.reads_prefix and not self.target_lang:
            only = [None, None]
        languages = filter(None, [self.source_lang or only[0], self.target_lang or only[1]])
        words = [*map(iso_code, languages), *re.findall(r"\w+", self.prefix.lower())]
        return "-".join(words)[:_LONGEST_LABEL].rstrip("-")
