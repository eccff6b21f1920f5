"""Let many small jobs share the model's batches.

A job is a generator. It yields the prompts that it needs next, and is sent their replies. So each
sentence's retries read as plain steps, while all sentences go through the engine together.
"""

from collections.abc import Callable, Generator, Iterable
from itertools import chain, islice
from typing import Any, Literal, NamedTuple, TypeAlias, TypeVar

from specdec.documents.cancel import check_cancelled

T = TypeVar("T")

# This many prompts fill many batches, and bound the memory that waiting jobs take.
_ROUND_SIZE = 4096


# What the output may not have: repeated n-grams, or the unknown token.
Ban: TypeAlias = Literal["repeats", "unknown", None]


class Prompt(NamedTuple):
    text: str
    ban: Ban = None
    # A guess at the reply, which saves time.
    hint: str | None = None
    # Set where several languages share a round.
    target_lang: str | None = None


class Reply(NamedTuple):
    text: str
    warnings: frozenset[str]


Job: TypeAlias = Generator[list[Prompt], list[Reply], T]


def together(jobs: Iterable[Job[T]]) -> Job[list[T]]:
    """One job that advances these side by side. A job starts when a round has room for it."""
    waiting = ((index, job, None) for index, job in enumerate(jobs))
    running: list[tuple[int, Job[T], list[Reply] | None]] = []
    results: list[Any] = []
    while True:
        prompts: list[Prompt] = []
        asked = []
        for index, job, replies in chain(running, waiting):
            check_cancelled()
            if replies is None:
                results.append(None)
            try:
                prompts += (own := next(job) if replies is None else job.send(replies))
                asked.append((index, job, len(own)))
            except StopIteration as finished:
                results[index] = finished.value
            if replies is None and len(prompts) >= _ROUND_SIZE:
                break
        if not asked:
            return results
        answers = iter((yield prompts))
        running = [(index, job, list(islice(answers, count))) for index, job, count in asked]


def with_fields(job: Job[T], **fields: Any) -> Job[T]:
    """The job, with these fields set in each of its prompts."""
    try:
        prompts = next(job)
        while True:
            prompts = job.send((yield [prompt._replace(**fields) for prompt in prompts]))
    except StopIteration as finished:
        return finished.value


def run(job: Job[T], answer: Callable[[list[Prompt]], dict[Prompt, Reply]]) -> T:
    """Run a job to its end. `answer` gets each distinct prompt only once."""
    known: dict[Prompt, Reply] = {}
    try:
        prompts = next(job)
        while True:
            known |= answer([prompt for prompt in dict.fromkeys(prompts) if prompt not in known])
            prompts = job.send([known[prompt] for prompt in prompts])
    except StopIteration as finished:
        return finished.value
