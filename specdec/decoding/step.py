"""A step runs rounds for one batch. This is what it is given, and what it reports."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from torch import Tensor

from specdec.decoding.drafting import Row
from specdec.decoding.request import Request, TracedPass
from specdec.errors import SpecDecError
from specdec.model.blocks import Block
from specdec.model.cache import KVCache


@dataclass
class Plan:
    """The draft policy's say in a step."""

    # For each of the batch's requests, in rising order of slot.
    rows: list[Row]
    # How many passes in a row may go without drafts, before the policy is asked again.
    plain_passes: int = 1

    def prune(self, path_probs: Sequence[Sequence[float]], tokens: int) -> bool:
        """Called between drafting and verifying. Returns whether it raised a row's threshold.

        It is given each row's path probabilities, and how many tokens the pass reads anyway.
        """
        return False


class PassReport(NamedTuple):
    """What the draft policy learns from, and where the time went."""

    # For each row: the path probabilities of its verified draft, and how much was accepted.
    path_probs: list[list[float]]
    accepted: list[int]
    # All the tokens that the verifier read.
    tokens: int
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0
    # More than one only if nothing was drafted. The other fields hold for each pass.
    passes: int = 1
    # The step's bookkeeping, where that is timed apart from verifying.
    other_seconds: float = 0.0
    # In plain passes: the cost of reading the batch's keys and values, which drafts do not raise.
    cache_cost: float = 0.0


class Step(Protocol):
    """Runs whole rounds for one batch: draft, verify, accept, commit.

    It owns the batch's KV cache and drafter state.
    """

    @property
    def cache(self) -> KVCache: ...

    @staticmethod
    def batch_key(request: Request) -> Hashable:
        """Requests can share a pass only if this is equal."""

    def start(self, requests: Sequence[Request]) -> None:
        """These requests have taken their slots, and their sources are in the cache."""

    def run(self, plan: Plan) -> PassReport: ...


class Accepted(NamedTuple):
    """What a pass adds to one request."""

    # The longest path of the block whose draft tokens are all acceptable.
    path: list[int]
    # Those draft tokens, then the verifier's correction or bonus token, unless they end in EOS.
    tokens: list[int]
    log_probs: list[float]
    # Where the states that chose `tokens` are.
    rows: slice

    def add_to(
        self, request: Request, states: Tensor, drafter_reads_states: bool, passes: int = 1
    ) -> None:
        """`states` is the [any, width] tensor that `rows` indexes."""
        if error := overflow_error(self.log_probs):
            request.error = error
            return
        keeps = drafter_reads_states or request.settings.keeps_states
        request.extend(self.tokens, self.log_probs, states[self.rows] if keeps else None, passes)

    def traced(self, block: Block) -> TracedPass:
        branch = self.path[-1]
        for index, parent in enumerate(block.parents):  # a drafter lists likelier tokens first
            if parent == branch:
                branch = index
        count = len(self.path) - 1
        rejected = block.draft_to(branch)[count:]
        return TracedPass(self.tokens[:count], rejected, self.tokens[count:], len(block.tokens) - 1)


def overflow_error(log_probs: Sequence[float]) -> SpecDecError | None:
    if not any(map(math.isnan, log_probs)):
        return None
    return SpecDecError(
        "the model's scores are not numbers: it overflows in float16 (try bfloat16 or "
        "float32), or its weights are damaged"
    )
