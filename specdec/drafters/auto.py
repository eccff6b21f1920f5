"""`--drafter auto`: several drafters as one. The draft policy says which each request asks.

A member is built at its first draft, and is not called again until its next.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Generic, TypeVar

from specdec.decoding.drafting import GraphProposer, LoadedDrafter, Member, PaddedDraft, Proposer
from specdec.decoding.graph import graph_proposer
from specdec.decoding.request import Request
from specdec.model.blocks import Block
from specdec.model.cache import KVCache
from specdec.model.recording import Graphs
from specdec.model.transformer import EncoderDecoder

Kind = TypeVar("Kind", Proposer, GraphProposer)


def auto_drafter(model: EncoderDecoder, members: Sequence[Member]) -> LoadedDrafter:
    return LoadedDrafter(
        partial(AutoDrafter, members),
        partial(AutoGraphDrafter, members, model),
        sum(member.token_bytes for member in members),
        members,
    )


class _Proposers(Generic[Kind]):
    """One batch's proposers. Each starts a request only at its first draft for that request."""

    def __init__(self, new: Callable[[int], Kind]) -> None:
        self._new: Callable[[int], Kind] = new
        self._proposers: dict[int, Kind] = {}
        self._started_slots: dict[int, set[int]] = defaultdict(set)

    def forget(self, requests: Sequence[Request]) -> None:
        for slots in self._started_slots.values():
            slots.difference_update(request.slot for request in requests)

    def ready_for(self, requests: Sequence[Request]) -> Kind:
        """They all ask the same member."""
        if (index := requests[0].drafter) not in self._proposers:
            self._proposers[index] = self._new(index)
        started = self._started_slots[index]
        if new := [request for request in requests if request.slot not in started]:
            self._proposers[index].start(new)
            started.update(request.slot for request in new)
        return self._proposers[index]


class AutoDrafter(Proposer):
    def __init__(self, members: Sequence[Member]) -> None:
        self.reads_states = any(member.reads_states for member in members)
        self._members = members
        self._proposers = _Proposers(partial(_new_proposer, members, None))

    def share_cache(self, cache: KVCache) -> None:
        self._proposers = _Proposers(partial(_new_proposer, self._members, cache))

    def start(self, requests: Sequence[Request]) -> None:
        self._proposers.forget(requests)

    def draft(self, requests: Sequence[Request]) -> list[Block]:
        by_member: dict[int, list[Request]] = defaultdict(list)
        for request in requests:
            if request.draft_limit:
                by_member[request.drafter].append(request)
        blocks: dict[Request, Block] = {}
        for own in by_member.values():
            blocks.update(zip(own, self._proposers.ready_for(own).draft(own), strict=True))
        return [blocks.get(request) or request.empty_block() for request in requests]


def _new_proposer(members: Sequence[Member], cache: KVCache | None, index: int) -> Proposer:
    proposer = members[index].load().new_proposer()
    if cache:
        proposer.share_cache(cache)
    return proposer


class AutoGraphDrafter:
    """In a CUDA graph, all the requests of a pass ask the same member."""

    def __init__(self, members: Sequence[Member], model: EncoderDecoder, graphs: Graphs) -> None:
        self.reads_states = any(member.reads_states for member in members)
        self._proposers = _Proposers(lambda i: graph_proposer(members[i].load(), model, graphs))

    def start(self, requests: Sequence[Request]) -> None:
        self._proposers.forget(requests)

    def draft(self, requests: Sequence[Request]) -> PaddedDraft | None:
        if not any(request.draft_limit for request in requests):
            return None
        return self._proposers.ready_for(requests).draft(requests)
