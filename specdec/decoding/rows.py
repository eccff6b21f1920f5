"""One output's progress."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Literal, NamedTuple

from torch import Tensor

from specdec.decoding.block_size import Allowance
from specdec.decoding.drafting import OutputRow
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.sampler import Sampler

FinishReason = Literal["eos", "length"]


def shared_length(sequences: Sequence[Sequence]) -> int:
    """That of their common start."""
    return sum(
        1 for _ in takewhile(lambda items: len(set(items)) == 1, zip(*sequences, strict=False))
    )


class TracedPass(NamedTuple):
    kept: list[int]
    # How the draft went on from there; in a tree, by its likeliest branch.
    rejected: list[int]
    # The verifier's own token, unless a kept EOS ended the output.
    own: list[int]
    # All draft tokens that were verified.
    drafted: int


@dataclass(kw_only=True)
class Row:
    # Which source it is for, and which of that source's outputs it is.
    index: int
    sample: int = 0
    sampler: Sampler | None = None
    rules: LogitRules
    # The start token, then the output.
    tokens: list[int]
    # [n, width]: the verifier's states for the tokens that the last pass kept.
    states: Tensor
    log_probs: list[float] = field(default_factory=list)
    # How many tokens each pass added.
    yields: list[int] = field(default_factory=list)
    # If the loop keeps states: the encoder's, then each pass's. Joined, a row for each token.
    kept_states: list[Tensor] = field(default_factory=list)
    # If the loop traces.
    trace: list[TracedPass] = field(default_factory=list)

    @property
    def passes(self) -> int:
        return len(self.yields)

    @property
    def finish_reason(self) -> FinishReason | None:
        at_limit = len(self.tokens) > self.rules.max_new_tokens
        if at_limit and self.rules.forced_last_token is not None:
            return "length"
        if self.yields and self.tokens[-1] in self.rules.eos_tokens:  # BART starts from an EOS
            return "eos"
        return "length" if at_limit else None

    def extend(self, tokens: list[int], log_probs: list[float], states: Tensor) -> None:
        """Take a pass's tokens, and the states of those that it read and kept."""
        self.tokens += tokens
        self.log_probs += log_probs
        self.yields.append(len(tokens))
        self.states = states
        if self.kept_states:
            self.kept_states.append(states[: len(tokens)])

    def outputs(self) -> list["Row"]:
        """What a finished row has made."""
        return [self]

    def shown(self, slot: int, allowance: Allowance) -> OutputRow:
        """As the drafter sees it."""
        sampler = self.sampler and Sampler(self.sampler.settings, self.sampler.key, self.passes)
        return OutputRow(
            slot=slot,
            tokens=list(self.tokens),
            states=self.states,
            # The verifier's own token must fit under the length limit too.
            limit=min(allowance.limit, self.rules.max_new_tokens - len(self.tokens)),
            min_confidence=allowance.min_confidence,
            rules=self.rules,
            sampler=sampler,
        )
