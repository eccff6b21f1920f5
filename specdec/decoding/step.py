"""The interface of a step, and the eager step, which the others are tested against."""

import time
from collections.abc import Hashable, Sequence
from typing import ClassVar, NamedTuple, Protocol

from torch import Tensor

from specdec.decoding.acceptance import Accepted, accept, overflow_error, select_rows
from specdec.decoding.drafting import LoadedDrafter, Proposer, trimmed, with_forced_prefix
from specdec.decoding.request import Request
from specdec.model.blocks import Block
from specdec.model.cache import KVCache
from specdec.model.transformer import EncoderDecoder


class Plan(Protocol):
    """The draft policy's say in a step."""

    # How many passes in a row may go without drafts, before the policy is asked again.
    plain_passes: int

    def prune(
        self, requests: Sequence[Request], path_probs: Sequence[Sequence[float]], tokens: int
    ) -> bool:
        """Called between drafting and verifying. Returns whether it raised a `draft_threshold`.

        It is given each request's path probabilities, and how many tokens the pass reads anyway.
        """


class PassReport(NamedTuple):
    """What the draft policy learns from, and where the time went."""

    # For each request: the path probabilities of its verified draft, and how much was accepted.
    path_probs: list[list[float]]
    accepted: list[int]
    # All the tokens that the verifier read.
    tokens: int
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    # More than one only if nothing was drafted. The other fields hold for each.
    passes: int = 1
    # The step's own bookkeeping, where it is timed apart from verifying.
    other_seconds: float = 0.0


class Step(Protocol):
    """Runs whole rounds for one batch: draft, verify, accept, commit.

    It owns the batch's KV cache and drafter state, so it may run a round in any way that it likes.
    """

    # Whether it is worth keeping for the next batch once its own is empty.
    is_reusable: ClassVar[bool]

    @property
    def cache(self) -> KVCache: ...

    @staticmethod
    def batch_key(request: Request) -> Hashable:
        """Requests can share a pass only if this is equal."""

    def start(self, requests: Sequence[Request]) -> None:
        """These requests have taken their slots, and their sources are in the cache."""

    def run(self, requests: Sequence[Request], plan: Plan) -> PassReport:
        """One round for all the batch's requests, in rising order of slot."""


class EagerStep:
    """Takes any drafter and any mix of acceptance rules, on any backend."""

    is_reusable: ClassVar[bool] = False

    def __init__(self, model: EncoderDecoder, drafter: LoadedDrafter) -> None:
        self.model, self.cache, self.proposer = model, model.new_cache(), drafter.new_proposer()
        self.proposer.share_cache(self.cache)

    @staticmethod
    def batch_key(request: Request) -> Hashable:
        return None

    def start(self, requests: Sequence[Request]) -> None:
        self.proposer.start(requests)

    def run(self, requests: Sequence[Request], plan: Plan) -> PassReport:
        began = time.perf_counter()
        blocks = drafted_blocks(self.proposer, requests, plan, self.model.config.decoder.vocab_size)
        drafted = time.perf_counter()

        states = self.model.decode(self.cache, blocks)
        drafts = list(zip(requests, blocks, strict=True))
        results = accept(self.model.logits(states), drafts)

        for (request, block), accepted in zip(drafts, results, strict=True):
            self.cache.keep(request.slot, accepted.path)
            add_to_output(request, block, accepted, states, self.proposer.reads_states)
        counts = [len(accepted.path) - 1 for accepted in results]
        seconds = drafted - began, time.perf_counter() - drafted
        return PassReport([b.path_probs[1:] for b in blocks], counts, len(states), *seconds)


def drafted_blocks(
    proposer: Proposer, requests: Sequence[Request], plan: Plan, vocab_size: int
) -> list[Block]:
    """Each request's block, cut down to what is worth verifying."""
    vocab_sizes = [vocab_size] * len(requests)
    blocks = list(map(trimmed, proposer.draft(requests), requests, vocab_sizes))
    if plan.prune(requests, [block.path_probs[1:] for block in blocks], len(requests)):
        blocks = list(map(trimmed, blocks, requests, vocab_sizes))
    return list(map(with_forced_prefix, blocks, requests))


def add_to_output(
    request: Request,
    block: Block,
    accepted: Accepted,
    states: Tensor,
    drafter_reads_states: bool,
    passes: int = 1,
) -> None:
    """`states` are those of the whole batch, [tokens, width]."""
    if request.settings.traces:
        request.trace.append(accepted.traced(block))
    if error := overflow_error(accepted.log_probs):
        request.error = error
        return
    needs_states = drafter_reads_states or request.settings.keeps_states
    own_states = select_rows(states, accepted.rows) if needs_states else None
    request.extend(accepted.tokens, accepted.log_probs, own_states, passes)
