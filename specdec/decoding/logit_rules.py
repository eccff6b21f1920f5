"""What may come next in one output: forced, banned and penalised tokens, and the length limits.

Each backend applies the bans and penalties in one place: tensor_rules.py, and rules.h for C.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal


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
        # Imported here, as the benchmark sends these rules to a process that must not load torch.
        from specdec.decoding.tensor_rules import banned_tokens

        return banned_tokens(self, [history])[0]

    def shared_part(self) -> "LogitRules":
        """Without what may differ within a batch: the first tokens, and the length limit."""
        return _shared_part(self)


@lru_cache(maxsize=256)
def _shared_part(rules: LogitRules) -> LogitRules:
    return replace(
        rules, start_token=0, max_new_tokens=0, forced_first_token=None, forced_prefix=()
    )
