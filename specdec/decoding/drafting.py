"""What a drafter is: its description, the rows that it is asked about, and the drafts it gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from specdec.decoding.request import Request
from specdec.decoding.tensor_rules import forced_after, padded_histories, tensor_rules
from specdec.model.backend import Backend
from specdec.model.blocks import Block, to_device
from specdec.model.cache import Extent, KVCache
from specdec.model.recording import Graphs
from specdec.model.transformer import EncoderDecoder


@dataclass(eq=False, slots=True, weakref_slot=True)
class Row:
    """An unfinished output in one pass. In beam search, it is one of a request's hypotheses."""

    request: Request
    slot: int
    # The start token, then the output so far.
    tokens: list[int]
    # [n, width] each: the verifier's states that chose the latest tokens.
    decoder_states: list[Tensor]
    # The draft policy's plan: the index of the drafter to ask, the most tokens to draft, and the
    # least path probability that a draft token needs.
    drafter: int = 0
    limit: int = 0
    threshold: float = 0.0

    @classmethod
    def of(cls, request: Request) -> "Row":
        return cls(request, request.slot, request.tokens, request.decoder_states)

    def empty_block(self) -> Block:
        """The next pass's block, for a drafter to add to."""
        return Block.root(self.slot, self.tokens[-1])

    def last_states(self, count: int) -> Tensor:
        """[count, width]: the decoder states that chose the last `count` tokens."""
        parts: list[Tensor] = []
        for states in reversed(self.decoder_states):
            if count <= 0:
                break
            if states.shape[0] == count and not parts:  # the usual case needs no copy
                return states
            parts.append(states[-count:])
            count -= states.shape[0]
        return torch.cat(parts[::-1]) if parts else self.request.encoder_states[:0]


def rows_by_slot(extent: Extent, rows: Sequence[Row]) -> list[Row]:
    """A row for each slot of the extent. An idle slot repeats a row, and may draft nothing."""
    by_slot = {row.slot: row for row in rows}
    return list(rows) if len(rows) == len(extent.sizes) else extent.rows(by_slot, _idle(rows[0]))


def padded_rows(rows: Sequence[Row], graphs: Graphs) -> list[Row]:
    """The same for a drafter that keeps no cache, and so needs no row in its slot's place."""
    spare = graphs.size(len(rows)) - len(rows)
    return [*rows, *[_idle(rows[0])] * spare] if spare else list(rows)


def _idle(row: Row) -> Row:
    return replace(row, limit=0)


class RowTensors(NamedTuple):
    """Rows on the device, for a pass or a draft that reaches some depth past their tokens."""

    # [rows, any]: the tokens, with room for that depth. It is empty if no rule reads them.
    histories: Tensor
    # [rows, 4]: the number of tokens, the newest token, the source's length, and the limit.
    sizes: Tensor
    # [rows, depth]: what `forced_after` gives at each depth.
    forced: Tensor
    # [rows], in float64 as on the host.
    thresholds: Tensor

    @classmethod
    def of(cls, rows: Sequence[Row], depth: int, graphs: Graphs) -> "RowTensors":
        device, histories = graphs.device, [row.tokens for row in rows]
        width = 0
        if tensor_rules(rows[0].request.rules, device).reads_history:
            width = graphs.size(max(map(len, histories)) + depth, least=64)
        sizes = [(len(r.tokens), r.tokens[-1], len(r.request.source), r.limit) for r in rows]
        forced = [
            [forced_after(row.request.rules, len(row.tokens) + ahead) for ahead in range(depth)]
            for row in rows
        ]
        thresholds = to_device([row.threshold for row in rows], device, np.float64)
        integers = padded_histories(histories, width), sizes, forced
        return cls._make([*(to_device(each, device) for each in integers), thresholds])


class PaddedDraft(NamedTuple):
    """The draft tokens of a batch's blocks, as [rows, k] tensors on the device."""

    tokens: Tensor
    # As in a `Block`, where index 0 is the root.
    parents: Tensor
    # Padding comes last, and has a negative path probability.
    path_probs: Tensor

    @classmethod
    def chains(cls, tokens: Tensor, confidence: Tensor) -> "PaddedDraft":
        """From [rows, k] tokens, and each token's probability given those before it."""
        parents = torch.arange(tokens.shape[1], device=tokens.device).expand_as(tokens)
        return cls(tokens, parents, confidence.cumprod(dim=1))

    def select(self, indices: Sequence[int]) -> "PaddedDraft":
        if list(indices) == list(range(len(self.tokens))):
            return self
        wanted = to_device(indices, self.tokens.device)
        return PaddedDraft(*(part[wanted] for part in self))

    def blocks(self, rows: Sequence[Row]) -> list[Block]:
        """On a GPU, this waits for the device."""
        blocks = [row.empty_block() for row in rows]
        for block, *columns in zip(blocks, *(part.tolist() for part in self), strict=True):
            for node in takewhile(lambda node: node[2] >= 0, zip(*columns, strict=True)):
                block.add(*node)
        return blocks


class Proposer(ABC):
    """A drafter at work on one batch. It may keep state by slot."""

    def start(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """These rows are about to get their first draft, so their slots begin afresh."""

    @abstractmethod
    def draft(self, rows: Sequence[Row]) -> list[Block] | PaddedDraft:
        """A draft for each row. Tokens past a row's limit, or below its threshold, are dropped.

        The rows are in rising order of slot. A limit is 0 only if the batch records graphs, which
        have a row for every slot, or if the drafter `sees_every_pass`.
        """


class Workspace(NamedTuple):
    """What a batch lends to its proposers."""

    # The verifier's cache. A drafter may read it, and write past each slot's length.
    cache: KVCache
    graphs: Graphs


NewProposer = Callable[[Workspace], Proposer]


@dataclass(frozen=True)
class Description:
    """All that the engine knows of a drafter. Its weights, if it has any, are not loaded yet."""

    name: str
    # Loads the weights for the verifier's backend. The result serves any number of batches.
    load: Callable[[EncoderDecoder], NewProposer]
    _: KW_ONLY

    # What it can serve.
    runs_on: Callable[[Backend], bool] = lambda _: True
    max_block_size: int | None = None
    serves_beams: bool = True
    needs_hint: bool = False
    is_hugging_face_model: bool = False

    # Whether it may draw tokens at random. Then a draft can change a seeded sample, so the draft's
    # length must not depend on timing.
    samples: bool = False
    # Whether it calls `Row.last_states`. Otherwise those states are not kept.
    reads_states: bool = False
    # Whether it is asked about every row before every pass, even with a limit of 0.
    sees_every_pass: bool = False

    # What it costs beside the verifier: the bytes that it caches for a token, the plain passes that
    # a drafted token takes, and the seconds of a CPU that each row's draft takes.
    token_bytes: Callable[[EncoderDecoder], int] = lambda _: 0
    token_cost: Callable[[EncoderDecoder], float] = lambda _: 0.0
    row_seconds: float = 0.0
