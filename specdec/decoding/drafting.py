"""What the steps ask of a drafter, and how a draft is cut down to what is worth verifying."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from specdec.decoding.request import Request
from specdec.model.blocks import Block
from specdec.model.cache import KVCache
from specdec.model.recording import Graphs


class Proposer(ABC):
    """A drafter at work on one batch. It may keep state by slot."""

    # Whether it calls `Request.last_states`. If not, those states are not kept.
    reads_states = False
    # Whether passes that draft nothing may go by without a call to `draft`.
    may_skip_passes = True

    def share_cache(self, cache: KVCache) -> None:  # noqa: B027
        """The verifier's cache. A drafter may read it, and write past each slot's length."""

    def start(self, requests: Sequence[Request]) -> None:  # noqa: B027
        """These requests have taken their slots. Costly work should wait for the first draft."""

    @abstractmethod
    def draft(self, requests: Sequence[Request]) -> list[Block]:
        """A block for each request, in order.

        A request's `draft_limit` may be 0. Tokens past it, or below `draft_threshold`, are dropped.
        """


class NoDrafter(Proposer):
    """Plain decoding is speculative decoding with empty drafts."""

    def draft(self, requests: Sequence[Request]) -> list[Block]:
        return [request.empty_block() for request in requests]


class PaddedDraft(NamedTuple):
    """The draft tokens of a batch's blocks, padded into [requests, k] tensors on the device."""

    tokens: Tensor
    # As in a `Block`, where index 0 is the root.
    parents: Tensor
    # Padding has a negative one.
    path_probs: Tensor

    @classmethod
    def chains(cls, tokens: Tensor, confidence: Tensor) -> "PaddedDraft":
        """From [requests, k] tokens, and each one's probability given those before it."""
        parents = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return cls(tokens, parents, confidence.cumprod(dim=1))


class GraphProposer(Protocol):
    """A `Proposer` that drafts in a CUDA graph, and never waits for the device."""

    reads_states: bool

    def start(self, requests: Sequence[Request]) -> None: ...

    def draft(self, requests: Sequence[Request]) -> PaddedDraft | None:
        """None if there is nothing to draft."""


@dataclass(frozen=True)
class LoadedDrafter:
    """A drafter's weights, ready to serve any number of batches."""

    new_proposer: Callable[[], Proposer]
    # Without this, the CUDA-graph step drafts on the host.
    new_graph_proposer: Callable[[Graphs], GraphProposer] | None = None
    # What it caches for each token of a request, in bytes.
    token_bytes: int = 0
    # The drafters that `auto` chooses among, the likeliest to pay first.
    members: Sequence["Member"] = ()


@dataclass(frozen=True)
class Member:
    """One of `auto`'s drafters, as far as it is known before it is built."""

    name: str
    # It builds the drafter at its first call.
    load: Callable[[], LoadedDrafter]
    token_bytes: int = 0
    # About what each drafted token costs, in plain passes, where that is much.
    token_cost: float = 0.0
    # About how many seconds of a CPU each request's draft takes, where that is much.
    request_seconds: float = 0.0
    reads_states: bool = False
    serves_beams: bool = True
    needs_hint: bool = False


def trimmed(block: Block, request: Request, vocab_size: int) -> Block:
    """Without tokens that are unlikely, out of range, past an EOS or over the request's limit."""
    if len(block.tokens) == 1:
        return block
    kept, eos_tokens = request.empty_block(), request.rules.eos_tokens
    # For each token that can have children: its index in `kept`, by its index in `block`.
    new_index = {0: 0}
    for index in range(1, len(block.tokens)):
        token, parent, path_prob = (
            block.tokens[index],
            block.parents[index],
            block.path_probs[index],
        )
        if len(kept.tokens) > request.draft_limit:
            break
        if parent in new_index and 0 <= token < vocab_size and path_prob >= request.draft_threshold:
            added = kept.add(token, new_index[parent], path_prob)
            if token not in eos_tokens:
                new_index[index] = added
    # A draw counts even if its token is dropped. Otherwise the samples would be biased.
    kept.distributions = {i: q for i, q in block.distributions.items() if i < len(kept.tokens)}
    return kept


def forced_draft(request: Request) -> Sequence[int]:
    """The rest of the request's forced prefix, if that is long enough to be a draft."""
    rules = request.rules
    rest = rules.forced_prefix[len(request.tokens) - 1 : rules.max_new_tokens - 1]
    return rest if len(rest) > 1 else ()


def with_forced_prefix(block: Block, request: Request) -> Block:
    """While a request has a forced prefix to write, the rest of that prefix is its draft."""
    if not (rest := forced_draft(request)):
        return block
    # fairseq's prefixes may hold an EOS, and nothing can follow that.
    end = next(
        (i + 1 for i, token in enumerate(rest) if token in request.rules.eos_tokens), len(rest)
    )
    return Block.chain(block.slot, [request.tokens[-1], *rest[:end]])
