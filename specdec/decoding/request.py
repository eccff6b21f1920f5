"""A request: one source on its way to an output."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import TYPE_CHECKING, Literal, NamedTuple

import torch
from torch import Tensor

from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.sampler import Sampler, SamplingSettings
from specdec.options import BeamSettings

if TYPE_CHECKING:
    from specdec.decoding.acceptance import AcceptanceRule, CustomRule

FinishReason = Literal["eos", "length"]
_NO_STATES = torch.empty(0, 0)
# Few translations have more tokens than this times their source's.
_OUTPUT_RATIO = 1.25
# The cells that a draft takes, and those that each beam has to itself.
_CELLS_AHEAD, _CELLS_A_BEAM = 16, 8


@dataclass(frozen=True, eq=False)
class Settings:
    """How to decode. A call's requests share one object, whose identity stands for the call."""

    acceptance: AcceptanceRule | CustomRule
    sampling: SamplingSettings | None = None
    beams: BeamSettings | None = None
    # None leaves the choice to the engine.
    block_size: int | None = None
    batch_size: int | None = None
    batch_tokens: int | None = None
    # Whether outputs come with the verifier's states, which an attached drafter trains on.
    keeps_states: bool = False
    traces: bool = False
    # Whether the caller reads the output after every pass.
    streams: bool = False
    # fairseq reports the log-probabilities after its temperature.
    log_prob_temperature: float = 1.0
    # Whether beams are ranked as in fairseq: see `beam_search.py`.
    ranks_like_fairseq: bool = False

    @property
    def allows_trees(self) -> bool:
        """Whether the independent drafter drafts a tree, of which more is accepted than of a chain.

        A block size asks for the paper's chain, and under a lossy rule the draft decides the text.
        """
        return self.block_size is None and not self.acceptance.is_lossy


class Output(NamedTuple):
    # Without the start token.
    tokens: list[int]
    log_probs: list[float]
    finish_reason: FinishReason
    # With `keeps_states`, [source + output tokens, width]: the encoder's, then the decoder's.
    states: Tensor | None = None
    # A beam's, with the length penalty.
    score: float | None = None


class TracedPass(NamedTuple):
    accepted: list[int]
    # How the draft went on from there; in a tree, by its likeliest branch.
    rejected: list[int]
    # The verifier's correction or bonus token. It is empty if an accepted EOS ended the output.
    correction: list[int]
    # How many draft tokens were verified.
    drafted: int


@dataclass(eq=False)
class Request:
    """`dataclasses.replace` gives a copy that has not started."""

    # A request with no source is finished from the start, with an empty output.
    source: list[int]
    rules: LogitRules
    settings: Settings
    # Its input's index, and its own among that input's samples. They seed its random draws.
    number: int = 0
    sample: int = 0
    source_truncated: bool = False
    # How messages name it: "line 3".
    label: str = ""
    # A guess at the output, to draft from.
    hint: list[int] = field(default_factory=list)

    # Once it is finished, it has one of these: its n-best list, or what went wrong.
    outputs: list[Output] = field(default_factory=list, init=False)
    error: Exception | None = field(default=None, init=False)
    is_aborted: bool = field(default=False, init=False)
    # How often the scheduler has made it start again.
    restarts: int = field(default=0, init=False)

    def __post_init__(self) -> None:
        sampling, beams = self.settings.sampling, self.settings.beams
        self.sampler = sampling.sampler(self.number, self.sample, self.source) if sampling else None
        self.restart()
        if not self.source:
            self.outputs = [Output([], [], "eos")] * (beams.outputs if beams else 1)

    def restart(self) -> None:
        """Forget all progress. Decoding again gives the same tokens."""
        # The start token, then the output. In beam search, the tokens that all beams agree on.
        self.tokens = [self.rules.start_token]
        self.log_probs: list[float] = []
        # How many tokens each pass added.
        self.accepted_lengths: list[int] = []
        self.trace: list[TracedPass] = []

        # Its slot in the KV cache, and how many cells of that slot it fills.
        self.slot, self.cells = -1, 0
        # [source length, width], while it runs.
        self.encoder_states = _NO_STATES
        # [tokens, width] for each pass: the states that chose the tokens, if anything reads them.
        self.decoder_states: list[Tensor] = []

    @property
    def passes(self) -> int:
        return len(self.accepted_lengths)

    @property
    def is_finished(self) -> bool:
        return bool(self.outputs) or self.error is not None or self.is_aborted

    @property
    def expected_cells(self) -> int:
        """How much of the KV cache its output is likely to fill. The limit is mostly far more."""
        length = min(round(_OUTPUT_RATIO * len(self.source)), self.rules.max_new_tokens)
        beams = self.settings.beams
        return length + _CELLS_AHEAD + (_CELLS_A_BEAM * beams.size if beams else 0)

    @property
    def draft_sampler(self) -> Sampler | None:
        """Under sampling, what a drafter draws its tokens with in this pass."""
        return self.sampler and replace(self.sampler, passes=self.passes)

    def check(self) -> None:
        """Raise its error, if it has failed."""
        if self.error:
            raise self.error

    def source_as(self, target_ids: Sequence[int] | None) -> list[int]:
        """The source in the output's ids. `target_ids` gives each token's, where the two differ."""
        return self.source if target_ids is None else [target_ids[token] for token in self.source]

    def extend(
        self, tokens: list[int], log_probs: list[float], states: Tensor | None, passes: int = 1
    ) -> None:
        """Commit one pass's tokens, or one from each of several. Finish if they end the output."""
        self.tokens += tokens
        self.log_probs += log_probs
        self.cells = len(self.tokens)
        self.accepted_lengths += [len(tokens) // passes] * passes
        if states is not None:
            self.decoder_states.append(states)
        if reason := self.rules.finish_reason(self.tokens):
            self.finish([self.output(self.tokens, self.log_probs, reason, self.decoder_states)])

    def output(
        self, tokens: list[int], log_probs: list[float], reason: FinishReason, states: list[Tensor]
    ) -> Output:
        """From tokens that begin with the start token, and the decoder states that chose them."""
        kept = torch.cat([self.encoder_states, *states]) if self.settings.keeps_states else None
        return Output(tokens[1:], log_probs, reason, kept)

    def finish(self, outputs: list[Output]) -> None:
        self.encoder_states, self.decoder_states = _NO_STATES, []
        self.outputs = outputs  # last, as another thread may be watching for it


def shared_length(sequences: Sequence[Sequence]) -> int:
    """The length of their longest common prefix."""
    columns = zip(*sequences, strict=False)
    return sum(1 for _ in takewhile(lambda items: len(set(items)) == 1, columns))
