"""What each pass of an output kept, rejected and corrected, as text."""

from collections.abc import Callable
from typing import TypedDict

from specdec.decoding.rows import Row, shared_length

_END = "</s>"


class SpelledPass(TypedDict):
    kept: str
    rejected: str
    # The verifier's own token.
    own: str
    # In tokens.
    kept_count: int
    drafted_count: int


Trace = list[SpelledPass]


def spelled(row: Row, decode: Callable[[list[int]], str]) -> Trace:
    def after(before: list[int], tokens: list[int]) -> str:
        """Tokens decode differently by themselves: spaces go, and characters are cut."""
        whole = decode(before + tokens)
        text = whole[shared_length([decode(before), whole]) :]
        return text + _END if tokens and tokens[-1] in row.rules.eos_tokens else text

    trace: Trace = []
    written: list[int] = []
    for kept, rejected, own, drafted in row.trace:
        trace.append(
            SpelledPass(
                kept=after(written, kept),
                rejected=after(written + kept, rejected),
                own=after(written + kept, own),
                kept_count=len(kept),
                drafted_count=drafted,
            )
        )
        written += kept + own
    return trace
