"""What may come next in one output: forced, banned and penalised tokens, and the length limits."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:  # the benchmark sends these rules to a process that must not load torch
    from numpy import ndarray
    from torch import Tensor


@dataclass(frozen=True)
class LogitRules:
    """Each method takes a history: the start token, then the output so far."""

    start_token: int
    eos_tokens: tuple[int, ...]
    max_new_tokens: int
    min_new_tokens: int = 0
    forced_first_token: int | None = None
    forced_last_token: int | None = None
    no_repeat_ngram_size: int = 0
    repetition_penalty: float = 1.0
    bad_words_ids: tuple[tuple[int, ...], ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()
    # The output starts with these.
    forced_prefix: tuple[int, ...] = ()
    # (token, nats) pairs: what each of these tokens loses.
    penalties: tuple[tuple[int, float], ...] = ()
    # Whether beam search turns the scores back into log-probabilities after the other rules.
    renormalizes: bool = False

    @property
    def first_free_position(self) -> int:
        return 1 if self.forced_first_token is None else 2

    def finish_reason(self, history: Sequence[int]) -> Literal["eos", "length"] | None:
        """Why the output ends here, if it does. The history must be past the start token."""
        at_limit = len(history) > self.max_new_tokens
        if at_limit and self.forced_last_token is not None:
            return "length"
        if history[-1] in self.eos_tokens:
            return "eos"
        return "length" if at_limit else None

    def forced(self, history: Sequence[int]) -> int | None:
        """The token that must come next, if any. It outranks every ban."""
        if len(history) == self.max_new_tokens and self.forced_last_token is not None:
            return self.forced_last_token
        if len(history) <= len(self.forced_prefix):
            return self.forced_prefix[len(history) - 1]
        return self.forced_first_token if len(history) == 1 else None

    def banned(self, history: Sequence[int]) -> list[int]:
        """The tokens that must not come next."""
        banned = [*self.suppress_tokens, *self._ngram_completions(history)]
        if len(history) <= self.min_new_tokens:
            banned += self.eos_tokens
        if len(history) == self.first_free_position:
            banned += self.begin_suppress_tokens
        for word in self.bad_words_ids:
            if len(word) == 1 or tuple(history[1 - len(word) :]) == word[:-1]:
                banned.append(word[-1])
        return banned

    def apply(self, logits: Tensor | ndarray, history: Sequence[int]) -> None:
        """Turn the [vocabulary] logits of the next token into its scores, in place."""
        if banned := self.apply_all_but_bans(logits, history):
            logits[banned] = -math.inf

    def apply_all_but_bans(self, logits: Tensor | ndarray, history: Sequence[int]) -> list[int]:
        """Returns the tokens that are left to ban."""
        if (forced := self.forced(history)) is not None:
            logits[:] = -math.inf
            logits[forced] = 0
            return []
        if self.repetition_penalty != 1:
            seen = list(set(history))
            before: Any = logits[seen]
            penalty = self.repetition_penalty
            logits[seen] = before.clip(max=0) * penalty + before.clip(min=0) / penalty
        for token, nats in self.penalties:
            logits[token] -= nats
        return self.banned(history)

    def _ngram_completions(self, history: Sequence[int]) -> Sequence[int]:
        """The tokens that would complete an n-gram which the history already holds."""
        size = self.no_repeat_ngram_size
        if size <= 1:
            return history if size else ()
        last, stem = history[-1], history[1 - size :]
        return [
            history[end]
            for end in range(size - 1, len(history))
            if history[end - 1] == last and history[end + 1 - size : end] == stem
        ]


def apply_rules(logits: Tensor, contexts: Iterable[tuple[LogitRules, Sequence[int]]]) -> None:
    """Turn [tokens, vocabulary] logits into scores, in place, by each one's rules and history."""
    table = logits.numpy() if logits.is_cpu else logits  # NumPy indexes ten times as fast
    rows: list[int] = []
    tokens: list[int] = []
    for index, (rules, history) in enumerate(contexts):
        tokens += (banned := rules.apply_all_but_bans(table[index], history))
        rows += [index] * len(banned)
    if tokens:  # all at once, as each assignment waits for a GPU
        table[rows, tokens] = -math.inf
