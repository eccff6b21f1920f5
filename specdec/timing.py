"""Time several functions in turns."""

import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

Key = TypeVar("Key")
Work = TypeVar("Work")


class Timed(NamedTuple):
    result: Any
    seconds: float


def in_turns(
    systems: Mapping[Key, Callable[[Work], Any]], work: Iterable[Work]
) -> Iterator[dict[Key, Timed]]:
    """Run every system on each piece of work, and yield their results and times for that piece.

    A machine's speed drifts, so the systems take turns, and they take turns at going first.
    """
    keys = list(systems)
    for turn, piece in enumerate(work):
        first, timed = turn % len(keys), {}
        for key in keys[first:] + keys[:first]:
            began = time.perf_counter()
            result = systems[key](piece)
            timed[key] = Timed(result, time.perf_counter() - began)
        yield {key: timed[key] for key in keys}
