"""The public `Drafter` protocol, and the adapter that lets the engine use a user's own drafter."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any, Protocol, TypeVar, runtime_checkable
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from specdec.decoding.drafting import Description, NewProposer, Proposer, Row
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.request import Settings
from specdec.decoding.sampler import Sampler
from specdec.errors import SpecDecError
from specdec.model.blocks import Block, Ragged
from specdec.model.transformer import EncoderDecoder

State = TypeVar("State")

# For each token of a drafter that states no confidence.
_ASSUMED_CONFIDENCE = 0.8


@dataclass(frozen=True, kw_only=True)
class SourceRow:
    """An input that has just taken a slot of the batch."""

    slot: int
    tokens: list[int]
    # [source length, width]: the verifier's encoder output.
    states: Tensor


@dataclass(frozen=True, kw_only=True)
class OutputRow:
    """An unfinished output."""

    slot: int
    # The start token, then the output so far.
    tokens: list[int]
    # [n, width]: the verifier's decoder output for the n tokens before the newest, which has
    # none yet. Each state is shown once after a slot starts.
    states: Tensor
    # The most draft tokens that will be verified. It can be 0.
    limit: int
    # A token is dropped unverified if the product of the confidences up to it is below this.
    min_confidence: float
    rules: LogitRules
    # Under sampling: `sampler.sample(scores, tokens)` draws a draft token.
    sampler: Sampler | None = None


@dataclass(frozen=True)
class Draft:
    """Guesses for the rows that `Drafter.draft` was given, in their order."""

    # [rows, k], padded with anything.
    tokens: Tensor
    # [rows]: how many of each row's tokens count.
    lengths: Tensor
    # [rows, k]: for a tree, the index of an earlier token, or -1 to follow the output so far.
    parents: Tensor | None = None
    # [rows, k, vocabulary]: for a chain, the distributions that `OutputRow.sampler` drew its
    # tokens from. A token that was drawn must be in the draft, however unlikely it is.
    probabilities: Tensor | None = None
    # [rows, k]: the probability that each token is accepted if those before it are.
    confidence: Tensor | None = None

    @classmethod
    def from_lists(
        cls,
        tokens: Sequence[Sequence[int]],
        confidence: Sequence[Sequence[float]] | None = None,
        *,
        probabilities: Sequence[Sequence[Tensor]] | None = None,
        device: torch.device | str = "cpu",
    ) -> "Draft":
        """A draft from one list of tokens a row; the lists may differ in length."""
        longest = max(map(len, tokens))

        def tensor(values: list, dtype: type) -> Tensor:
            return torch.from_numpy(np.array(values, dtype)).to(device)

        def padded(rows: Sequence[Sequence[float]], dtype: type) -> Tensor:
            return tensor([[*row, *[0] * (longest - len(row))] for row in rows], dtype)

        return cls(
            padded(tokens, np.int64),
            tensor([len(row) for row in tokens], np.int64),
            probabilities=_stacked(probabilities or [], device),
            confidence=None if confidence is None else padded(confidence, np.float32),
        )


def _stacked(rows: Sequence[Sequence[Tensor]], device: torch.device | str) -> Tensor | None:
    """Lists of [vocabulary] tensors as [rows, longest, vocabulary], or None if all are empty."""
    if not (flat := [each for row in rows for each in row]):
        return None
    return Ragged([len(row) for row in rows], torch.device(device)).pad(
        torch.stack(flat).to(device)
    )


@runtime_checkable
class Drafter(Protocol[State]):
    """Guesses how outputs go on. Under strict acceptance, a wrong guess only costs time.

    A row is one request of a call. One drafter serves many calls, so what it learns about a call's
    rows goes in the state.
    """

    def start(self, state: State | None, rows: Sequence[SourceRow]) -> State:
        """Start or refill slots. `state` is None at first, then what this method last returned."""

    def draft(self, state: State, rows: Sequence[OutputRow]) -> Draft:
        """Guess what follows in each row. Called before every pass, with every unfinished row."""


@dataclass
class _Call:
    """What a `Drafter` knows of one call. That outlasts a batch, and may span two at once."""

    state: Any = None
    # By the slot that the drafter was shown.
    holders: WeakValueDictionary[int, Row] = field(default_factory=WeakValueDictionary)

    def seat(self, row: Row, replaced: Row | None) -> int:
        """The slot to show for a row, which takes the place of `replaced` in its batch."""

        def is_free(slot: int) -> bool:
            if (held := self.holders.get(slot, replaced)) is None or held is replaced:
                return True
            # A request that started again has a new list of tokens.
            has_moved = not held.request.settings.beams and held.tokens is not held.request.tokens
            return has_moved or held.request.is_finished

        # After a failed pass, a call's requests can have the same slot in two batches.
        slot = next(filter(is_free, count(row.slot)))
        self.holders[slot] = row
        return slot


def custom_drafter(drafter: Drafter[Any]) -> Description:
    def load(verifier: EncoderDecoder) -> NewProposer:
        # A call is known by its settings.
        calls: WeakKeyDictionary[Settings, _Call] = WeakKeyDictionary()
        return lambda _: CustomDrafter(drafter, verifier.config.decoder.vocab_size, calls)

    name = type(drafter).__name__
    return Description(name, load, samples=True, reads_states=True, sees_every_pass=True)


class CustomDrafter(Proposer):
    """Shows a `Drafter` each call's rows apart, so it never meets the rows of another call."""

    def __init__(
        self, drafter: Drafter[Any], vocab_size: int, calls: WeakKeyDictionary[Settings, _Call]
    ) -> None:
        self._drafter, self._vocab_size, self._calls = drafter, vocab_size, calls
        # By slot: the row that started it, the slot that the drafter is shown, and how many tokens
        # the drafter has been shown.
        self._first_rows: dict[int, Row] = {}
        self._shown: dict[int, int] = {}
        self._seen: dict[int, int] = {}

    def start(self, rows: Sequence[Row]) -> None:
        for settings, own in _by_call(rows).items():
            call = self._calls.setdefault(settings, _Call())
            call.state = self._drafter.start(call.state, [self._source_row(r, call) for r in own])

    def draft(self, rows: Sequence[Row]) -> list[Block]:
        blocks: dict[Row, Block] = {}
        for settings, own in _by_call(rows).items():
            draft = self._drafter.draft(self._calls[settings].state, list(map(self._row, own)))
            _check_shapes(draft, len(own))
            blocks |= zip(own, _blocks(draft, own, self._vocab_size), strict=True)
        return [blocks[row] for row in rows]

    def _source_row(self, row: Row, call: _Call) -> SourceRow:
        shown = self._shown[row.slot] = call.seat(row, self._first_rows.get(row.slot))
        self._first_rows[row.slot], self._seen[row.slot] = row, 1
        request = row.request
        return SourceRow(slot=shown, tokens=list(request.source), states=request.encoder_states)

    def _row(self, row: Row) -> OutputRow:
        unseen = len(row.tokens) - self._seen[row.slot]
        self._seen[row.slot] = len(row.tokens)
        return OutputRow(
            slot=self._shown[row.slot],
            tokens=list(row.tokens),
            states=row.last_states(unseen).clone(),  # a later request overwrites the slot's
            limit=row.limit,
            min_confidence=row.threshold,
            rules=row.request.rules,
            sampler=row.request.draft_sampler,
        )


def _by_call(rows: Sequence[Row]) -> dict[Settings, list[Row]]:
    calls: dict[Settings, list[Row]] = {}
    for row in rows:
        calls.setdefault(row.request.settings, []).append(row)
    return calls


def _blocks(draft: Draft, asked: Sequence[Row], vocab_size: int) -> list[Block]:
    """A token whose parent does not come before it is dropped."""
    rows, longest = draft.tokens.shape
    parents = [range(-1, longest)] * rows if draft.parents is None else draft.parents.tolist()
    assumed = [[_ASSUMED_CONFIDENCE] * longest] * rows
    confidence = assumed if draft.confidence is None else draft.confidence.tolist()
    drawn_from = _sampled_from(draft, vocab_size) if asked[0].request.sampler else None
    blocks = []
    for row, (tokens, length) in enumerate(
        zip(draft.tokens.tolist(), draft.lengths.tolist(), strict=True)
    ):
        block, tokens = asked[row].empty_block(), tokens[: max(length, 0)]
        block_index = {-1: 0}
        for index, token in enumerate(tokens):
            parent = block_index.get(parents[row][index])
            if parent is not None and len(block.paths[parent]) <= asked[row].limit:
                share = min(1.0, max(0.0, confidence[row][index]))
                block_index[index] = block.add(token, parent, block.path_probs[parent] * share)
        if drawn_from is not None:
            block.distributions = dict(enumerate(drawn_from[row, : len(tokens)]))
        blocks.append(block)
    return blocks


def _sampled_from(draft: Draft, vocab_size: int) -> Tensor | None:
    """Only a chain's distributions are used: a tree is checked against the verifier's own draws."""
    stated = draft.probabilities
    if stated is None or draft.parents is not None:
        return None
    if not (isinstance(stated, Tensor) and stated.shape == (*draft.tokens.shape, vocab_size)):
        raise SpecDecError(f"a Draft's probabilities must be a [rows, k, {vocab_size}] tensor")
    return stated


def _check_shapes(draft: object, rows: int) -> None:
    if not isinstance(draft, Draft):
        raise SpecDecError(f"the drafter must return a specdec.Draft, not {type(draft).__name__}")
    tokens, lengths = draft.tokens, draft.lengths
    per_token = [part for part in (draft.parents, draft.confidence) if part is not None]
    if not (
        all(isinstance(part, Tensor) for part in (tokens, lengths, *per_token))
        and tokens.dim() == 2
        and tokens.shape[:1] == lengths.shape == (rows,)
        and all(part.shape == tokens.shape for part in per_token)
        and not (tokens.numel() and (tokens.is_floating_point() or lengths.is_floating_point()))
    ):
        raise SpecDecError(
            f"a Draft for {rows} rows holds integer tensors of [{rows}, k] tokens and [{rows}] "
            "lengths, and its parents and confidence have the shape of its tokens"
        )
