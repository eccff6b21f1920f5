"""The threads that prepare requests and wait for the engine, and which request gets one when."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# In characters: the longest text of the first size class, and how much each class may have in work.
_SHORT, _BUDGET = 2**12, 2**20
# Each class takes texts this many times as long as the one before.
_GROWTH = 4


def _size_class(characters: int) -> int:
    longest = _SHORT
    while longest < min(characters, _BUDGET):
        longest *= _GROWTH
    return longest


class Workers:
    """Work takes memory and the interpreter's time by its text's size, so long texts take turns.

    Each size class has its own threads. A text waits only for others of about its size, and a short
    one never waits.
    """

    def __init__(self, most_calls: int) -> None:
        self._most_calls = most_calls
        # By the longest text that each pool takes.
        self._pools: dict[int | None, ThreadPoolExecutor] = {
            None: ThreadPoolExecutor(1, "specdec-call")
        }

    def submit(self, work: Callable[[], T], characters: int | None) -> Future[T]:
        """Quick work of unknown size, such as unpacking a file, gives None, and has one thread."""
        longest = None if characters is None else _size_class(characters)
        if longest and longest not in self._pools:
            threads = self._most_calls if longest == _SHORT else _BUDGET // longest
            self._pools[longest] = ThreadPoolExecutor(threads, "specdec-call")
        # A pool keeps cancelled work until its turn comes, and that must not keep the text.
        held = [work]
        future = self._pools[longest].submit(lambda: held[0]())
        future.add_done_callback(lambda _: held.clear())
        return future

    def shutdown(self) -> None:
        for pool in self._pools.values():
            pool.shutdown(cancel_futures=True)
