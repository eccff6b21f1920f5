"""What a drafter is: its description, the rows that it is asked about, and the drafts it gives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from specdec.decoding.request import Request
from specdec.model.backend import Backend
from specdec.model.blocks import Block
from specdec.model.cache import KVCache
from specdec.model.recording import Graphs
from specdec.model.transformer import EncoderDecoder

if TYPE_CHECKING:
    from specdec.decoding.tensor_drafting import TensorProposer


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


class Proposer(ABC):
    """A drafter at work on one batch, whose drafts are on the host. It may keep state by slot."""

    def start(self, rows: Sequence[Row]) -> None:  # noqa: B027
        """These rows are about to get their first draft, so their slots begin afresh."""

    @abstractmethod
    def draft(self, rows: Sequence[Row]) -> list[Block]:
        """A draft for each row. Tokens past a row's limit, or below its threshold, are dropped.

        The rows are in rising order of slot. A limit is 0 only if the drafter `sees_every_pass`.
        """


class Workspace(NamedTuple):
    """What a batch lends to its proposers."""

    # The verifier's cache. A drafter may read it, and write past each slot's length.
    cache: KVCache
    graphs: Graphs
    # Whether every request is known to have one hypothesis, and no random draws.
    is_greedy: bool = False


NewProposer = Callable[[Workspace], "Proposer | TensorProposer"]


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
    # For a trained member of `auto`: whether a request has the task that it was trained for.
    fits: Callable[[Request], bool] | None = None
    is_hugging_face_model: bool = False

    # Whether it may draw tokens at random. Then a draft can change a seeded sample, so the draft's
    # length must not depend on timing.
    samples: bool = False
    # Whether it reads the verifier's states. Otherwise those are not kept.
    reads_states: bool = False
    # Whether it is asked about every row before every pass, even with a limit of 0.
    sees_every_pass: bool = False

    # What it costs beside the verifier: the bytes that it caches for a token, the plain passes that
    # a drafted token takes, and the seconds of a CPU that each row's draft takes.
    token_bytes: Callable[[EncoderDecoder], int] = lambda _: 0
    token_cost: Callable[[EncoderDecoder], float] = lambda _: 0.0
    row_seconds: float = 0.0
