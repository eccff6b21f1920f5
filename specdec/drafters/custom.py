"""The public `Drafter` protocol, and the adapter that lets the engine use a user's own drafter."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import count
from typing import Any, Protocol, TypeVar, runtime_checkable
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from specdec.decoding.drafting import LoadedDrafter, Proposer
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.request import Request, Settings
from specdec.decoding.sampler import Sampler
from specdec.errors import SpecDecError
from specdec.model.blocks import Block, Ragged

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
    holders: WeakValueDictionary[int, Request] = field(default_factory=WeakValueDictionary)

    def seat(self, request: Request, replaced: Request | None) -> int:
        """The slot to show for a request, which takes the place of `replaced` in its batch."""

        def is_free(slot: int) -> bool:
            held = self.holders.get(slot, request)
            return held in (request, replaced) or held.is_finished or held.slot < 0

        # After a failed pass, a call's requests can have the same slot in two batches.
        slot = next(filter(is_free, count(request.slot)))
        self.holders[slot] = request
        return slot


def custom_drafter(drafter: Drafter[Any], vocab_size: int) -> LoadedDrafter:
    # A call is known by its settings.
    calls: WeakKeyDictionary[Settings, _Call] = WeakKeyDictionary()
    return LoadedDrafter(partial(CustomDrafter, drafter, vocab_size, calls))


class CustomDrafter(Proposer):
    """Shows a `Drafter` each call's requests apart, so it never meets the rows of another call."""

    reads_states, may_skip_passes = True, False

    def __init__(
        self, drafter: Drafter[Any], vocab_size: int, calls: WeakKeyDictionary[Settings, _Call]
    ) -> None:
        self._drafter, self._vocab_size, self._calls = drafter, vocab_size, calls
        # By slot: the slot that the drafter is shown, and how many tokens it has been shown.
        self._shown: dict[int, int] = {}
        self._seen: dict[int, int] = {}
        self._requests: WeakValueDictionary[int, Request] = WeakValueDictionary()
        # Beam search shows copies of a request, which hold their slots only while they are kept.
        self._branches: dict[int, Request] = {}

    def start(self, requests: Sequence[Request]) -> None:
        for settings, own in _by_call(requests).items():
            call = self._calls.setdefault(settings, _Call())
            self._shown |= {r.slot: call.seat(r, self._requests.get(r.slot)) for r in own}
            self._requests.update({r.slot: r for r in own})
            self._branches |= {r.slot: r for r in own if settings.beams}
            rows = [
                SourceRow(slot=self._shown[r.slot], tokens=list(r.source), states=r.encoder_states)
                for r in own
            ]
            call.state = self._drafter.start(call.state, rows)
        self._seen |= {request.slot: 1 for request in requests}

    def draft(self, requests: Sequence[Request]) -> list[Block]:
        blocks: dict[Request, Block] = {}
        for settings, own in _by_call(requests).items():
            draft = self._drafter.draft(self._calls[settings].state, list(map(self._row, own)))
            _check_shapes(draft, len(own))
            blocks |= zip(own, _blocks(draft, own, self._vocab_size), strict=True)
        return [blocks[request] for request in requests]

    def _row(self, request: Request) -> OutputRow:
        unseen = len(request.tokens) - self._seen[request.slot]
        self._seen[request.slot] = len(request.tokens)
        return OutputRow(
            slot=self._shown[request.slot],
            tokens=list(request.tokens),
            states=request.last_states(unseen),
            limit=request.draft_limit,
            min_confidence=request.draft_threshold,
            rules=request.rules,
            sampler=request.draft_sampler,
        )


def _by_call(requests: Sequence[Request]) -> dict[Settings, list[Request]]:
    calls: dict[Settings, list[Request]] = {}
    for request in requests:
        calls.setdefault(request.settings, []).append(request)
    return calls


def _blocks(draft: Draft, requests: Sequence[Request], vocab_size: int) -> list[Block]:
    """A token whose parent does not come before it is dropped."""
    rows, longest = draft.tokens.shape
    parents = [range(-1, longest)] * rows if draft.parents is None else draft.parents.tolist()
    assumed = [[_ASSUMED_CONFIDENCE] * longest] * rows
    confidence = assumed if draft.confidence is None else draft.confidence.tolist()
    drawn_from = _sampled_from(draft, vocab_size) if requests[0].sampler else None
    blocks = []
    for row, (tokens, length) in enumerate(
        zip(draft.tokens.tolist(), draft.lengths.tolist(), strict=True)
    ):
        block, tokens = requests[row].empty_block(), tokens[: max(length, 0)]
        block_index = {-1: 0}
        for index, token in enumerate(tokens):
            parent = block_index.get(parents[row][index])
            if parent is not None and len(block.paths[parent]) <= requests[row].draft_limit:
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
