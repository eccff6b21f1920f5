"""What the drafters in C share: the requests that go in, and the drafts that come out."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from specdec.decoding.packing import request_list
from specdec.decoding.request import Request
from specdec.kernels.bindings import Pointer, call, struct, zeros
from specdec.model.blocks import Block


class NativeDrafts:
    """Calls a drafter's entry point for one batch."""

    def __init__(self, entry_point: Callable[..., object]) -> None:
        self._entry_point = entry_point
        # Allocating the drafts for each pass would take a few microseconds.
        self._drafts_for = lru_cache(maxsize=16)(_new_drafts)

    def blocks(
        self, requests: Sequence[Request], prepare: Callable[[list[Request]], Sequence[object]]
    ) -> list[Block]:
        """`prepare` gets the requests that may draft, and returns the call's first arguments."""
        blocks = {request: request.empty_block() for request in requests}
        if drafting := [request for request in requests if request.draft_limit]:
            room = 1 + max(request.draft_limit for request in drafting)
            drafts, nodes, sizes = self._drafts_for(len(drafting), room)
            call(self._entry_point, *prepare(drafting), request_list(drafting), drafts)
            for index, request in enumerate(drafting):
                root, block = index * room, blocks[request]
                for node in nodes[root + 1 : root + sizes[index]]:
                    block.add(node.token, node.parent, node.path_prob)
        return list(blocks.values())


def _new_drafts(count: int, room: int) -> tuple[Pointer, Pointer, Pointer]:
    """A `Drafts` for the C code, its nodes and its sizes."""
    nodes, sizes = zeros("Node", count * room), zeros("int64_t", count)
    return struct("Drafts", nodes=nodes, sizes=sizes, room=room), nodes.data, sizes.data
