"""From a request's tokens to text: results, streamed pieces and traces."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypedDict

from specdec.decoding.request import FinishReason, Request, shared_length

# Detokenizers close up spaces and replace escapes, as in "do n ' t" and "it &apos;s". None
# reaches back further than two words, or than this many characters.
_LAST_TWO_WORDS = re.compile(r"(\s*\S+)?\s+\S*\s*\Z|\A\S*\Z")
_REACH = 12
_END = "</s>"


@dataclass(frozen=True, kw_only=True)
class Result:
    """The output for one input, or one of its samples or n-best outputs."""

    text: str
    # Without the start token, but with a forced first token and an emitted EOS.
    token_ids: list[int]
    # The verifier's log-probability of each token, in nats, before logit rules and temperature.
    log_probs: list[float]
    # Verifier passes. The adaptive draft length depends on timing, so `==` leaves this out.
    passes: int = field(compare=False)
    # "length" also where the limit forced the EOS.
    finish_reason: FinishReason
    source_truncated: bool
    # Codes for possible faults, such as "changed_numbers". `==` leaves this out, so a
    # result equals one that was stored without it.
    warnings: tuple[str, ...] = field(default=(), compare=False)
    # `token_ids` as the vocabulary spells them.
    tokens: list[str] = field(default_factory=list, compare=False)
    # Beam search's score, with the length penalty. Without beams, the sum of `log_probs`.
    score: float = field(default=0.0, compare=False)
    # The tokens that each pass added: its accepted guesses, and the verifier's own token.
    accepted_lengths: list[int] = field(default_factory=list, compare=False)


@dataclass(frozen=True, kw_only=True)
class Scored:
    """What `rescore` gives for one target. The fields mean what they do in `Result`."""

    token_ids: list[int]
    log_probs: list[float]
    source_truncated: bool


def settled_text(text: str) -> str:
    """The start of an unfinished output's text, which no later token can change."""
    text = text.rstrip("\ufffd")  # a character whose bytes are not all there yet
    tail = _LAST_TWO_WORDS.search(text[-_REACH:])
    return text[: len(text) - len(tail[0])] if tail else text


class SpelledPass(TypedDict):
    """One pass as text. The keys are those of the benchmark's JSON."""

    kept: str
    rejected: str
    # The correction or bonus token.
    own: str
    # In tokens.
    kept_count: int
    drafted_count: int


Trace = list[SpelledPass]


def spelled_trace(request: Request, decode: Callable[[list[int]], str]) -> Trace:
    def after(before: list[int], tokens: list[int]) -> str:
        """The text that `tokens` add. Decoded alone, they would lose spaces or cut characters."""
        whole = decode(before + tokens)
        text = whole[shared_length([decode(before), whole]) :]
        return text + _END if tokens and tokens[-1] in request.rules.eos_tokens else text

    trace: Trace = []
    written: list[int] = []
    for kept, rejected, own, drafted in request.trace:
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
