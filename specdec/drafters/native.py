"""What the drafters in C share: the rows that go in, and the drafts that come out."""

from collections.abc import Callable, Sequence
from functools import lru_cache

from specdec.decoding.drafting import Row
from specdec.decoding.packing import request_list
from specdec.kernels.bindings import Pointer, call, struct, zeros
from specdec.model.blocks import Block


class NativeDrafts:
    """Calls a drafter's entry point for one batch."""

    def __init__(self, entry_point: Callable[..., object]) -> None:
        self._entry_point = entry_point
        # Allocating the drafts for each pass would take a few microseconds.
        self._drafts_for = lru_cache(maxsize=16)(_new_drafts)

    def blocks(self, rows: Sequence[Row], *arguments: object) -> list[Block]:
        """`arguments` are the entry point's, before the rows and the drafts."""
        room = 1 + max(row.limit for row in rows)
        drafts, nodes, sizes = self._drafts_for(len(rows), room)
        call(self._entry_point, *arguments, request_list(rows), drafts)
        blocks = [row.empty_block() for row in rows]
        for index, block in enumerate(blocks):
            for node in nodes[index * room + 1 : index * room + sizes[index]]:
                block.add(node.token, node.parent, node.path_prob)
        return blocks


def _new_drafts(count: int, room: int) -> tuple[Pointer, Pointer, Pointer]:
    """A `Drafts` for the C code, its nodes and its sizes."""
    nodes, sizes = zeros("Node", count * room), zeros("int64_t", count)
    return struct("Drafts", nodes=nodes, sizes=sizes, room=room), nodes.data, sizes.data
