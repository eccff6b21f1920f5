"""Let many small jobs share the model's batches.

A job is a generator. It yields the prompts that it needs next, and is sent their replies. So each
sentence's retries read as plain steps, while all sentences go through the engine together.
"""

from collections.abc import Callable, Generator, Iterable
from itertools import islice
from typing import NamedTuple, TypeAlias, TypeVar

T = TypeVar("T")


class Prompt(NamedTuple):
    text: str
    bans_repeats: bool = False


class Reply(NamedTuple):
    text: str
    warnings: frozenset[str]


Job: TypeAlias = Generator[list[Prompt], list[Reply], T]


def together(jobs: Iterable[Job[T]]) -> Job[list[T]]:
    """One job that advances all of these in each round."""
    running = dict(enumerate(jobs))
    results: dict[int, T] = {}
    answers: dict[int, list[Reply]] = {}
    while True:
        asked = {}
        for index, job in running.items():
            try:
                asked[index] = job.send(answers[index]) if answers else next(job)
            except StopIteration as finished:
                results[index] = finished.value
        if not asked:
            return [results[index] for index in range(len(results))]
        running = {index: running[index] for index in asked}
        replies = iter((yield [prompt for own in asked.values() for prompt in own]))
        answers = {index: list(islice(replies, len(own))) for index, own in asked.items()}


def run(job: Job[T], answer: Callable[[list[Prompt]], dict[Prompt, Reply]]) -> T:
    """No prompt is answered twice."""
    known: dict[Prompt, Reply] = {}
    try:
        prompts = next(job)
        while True:
            known |= answer([prompt for prompt in dict.fromkeys(prompts) if prompt not in known])
            prompts = job.send([known[prompt] for prompt in prompts])
    except StopIteration as finished:
        return finished.value
