"""Run the attached drafter's head in decoding, to expand the frontier of each draft tree.

`TorchHead` is the reference. `NativeHead` does the same in one call to the C code in head.h.
"""

import ctypes
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.drafters.attached.model import AttachedModel
from specdec.drafters.attached.pointer_generator import CopyCandidates, ExtendedVocabulary
from specdec.kernels.bindings import Int, Matrix, Norm, Pointer, Sublayer, call, fields
from specdec.kernels.linear import NativeLinear
from specdec.model.backend import Backend
from specdec.model.blocks import Ragged


@dataclass(frozen=True)
class Frontier:
    """The tree nodes to expand at one depth, grouped by request."""

    slots: list[int]
    # How many nodes each request has.
    counts: list[int]
    # [nodes][RECENT_TOKENS]: each node's token and those before it, newest first.
    recent: list[list[int]]
    # The index of each node's parent in the previous frontier, or None for the roots.
    parents: list[int] | None


class Head(Protocol):
    """Predicts next tokens. It keeps the copy candidates and the coverage of each cache slot."""

    def start(self, slot: int, candidates: CopyCandidates) -> None: ...

    def update_coverage(self, slot: int, tokens: Sequence[int]) -> None:
        """Update the slot's coverage with its newly committed tokens."""

    def expand(self, frontier: Frontier, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The probabilities and ids of each node's likeliest next tokens, [nodes, count] each.

        `hidden` is the backbone's output at this depth, [requests, width].
        """


def head_type(backend: Backend, embedding: Tensor) -> Callable[[AttachedModel, Tensor, Any], Head]:
    if embedding.dtype == torch.float16:  # the C code reads float32 and int8 tables only
        return TorchHead
    return {"torch": TorchHead, "c": NativeHead}[backend.name]


class TorchHead:
    def __init__(
        self, model: AttachedModel, embedding: Tensor, vocabulary_logits: Callable[[Tensor], Tensor]
    ) -> None:
        self._model, self._embedding, self._vocabulary_logits = model, embedding, vocabulary_logits
        self._candidates: dict[int, CopyCandidates] = {}
        # [1, channels, source length]: each slot's coverage, up to its newest token.
        self._coverage: dict[int, Tensor] = {}
        # The last pass's slots and their joined sources, which the next pass is likely to reuse.
        self._last: tuple[list[int], CopyCandidates, ExtendedVocabulary] | None = None
        self._frontier_coverage = torch.empty(0)

    def start(self, slot: int, candidates: CopyCandidates) -> None:
        self._candidates[slot], self._coverage[slot] = candidates, candidates.empty_coverage()
        self._last = None

    def update_coverage(self, slot: int, tokens: Sequence[int]) -> None:
        candidates = self._candidates[slot]
        for token in self._tensor(tokens):
            self._coverage[slot] = candidates.update_coverage(
                self._coverage[slot], token[None], slice(None)
            )

    def expand(self, frontier: Frontier, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
        candidates, extended = self._sources(frontier.slots)
        layout, recent = Ragged(frontier.counts, hidden.device), self._tensor(frontier.recent)
        if frontier.parents is None:
            longest = candidates.tokens.shape[1]
            roots = [self._coverage[slot] for slot in frontier.slots]
            padded = [F.pad(root, (0, longest - root.shape[2])) for root in roots]
            self._frontier_coverage = torch.cat(padded)[layout.rows]
        else:
            before = self._frontier_coverage[frontier.parents]
            self._frontier_coverage = candidates.update_coverage(before, recent[:, 0], layout.rows)
        embedded = self._model.embed(self._embedding, recent.flatten()).reshape(len(recent), -1)
        states, copy_logits = self._model.head(
            hidden[layout.rows], embedded, self._frontier_coverage, candidates, layout
        )
        return extended.top_k(self._vocabulary_logits(states), copy_logits, layout.rows, count)

    def _sources(self, slots: list[int]) -> tuple[CopyCandidates, ExtendedVocabulary]:
        if self._last is None or self._last[0] != slots:
            candidates = CopyCandidates.join([self._candidates[slot] for slot in slots])
            self._last = slots, candidates, ExtendedVocabulary(self._model.vocabulary, candidates)
        return self._last[1:]

    def _tensor(self, values: Sequence) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._embedding.device)


class _Candidates(ctypes.Structure):
    """Mirrors `CopyCandidates` in head.h."""

    _fields_ = fields(
        (Pointer, "tokens columns extended strengths scores vectors keys values"),
        (Int, "length ranks"),
    )


class _Weights(ctypes.Structure):
    """Mirrors `DraftHead` in head.h."""

    _fields_ = fields(
        (Pointer, "embedding mean deviation"),
        (Int, "embedding_is_int8"),
        (Matrix, "token_input recent_input query coverage_weights read rank_weights vocabulary"),
        (Norm, "pointer_norm final_norm"),
        (Sublayer, "feed_forward"),
    )


class _Source:
    """One slot's candidates and coverage. It keeps alive the tensors that the C code reads."""

    def __init__(self, candidates: CopyCandidates, vocabulary: Tensor) -> None:
        extended = ExtendedVocabulary(vocabulary, candidates)
        arrays = [candidates.tokens, extended.columns, extended.tokens, candidates.strengths]
        arrays += [candidates.scores, candidates.vectors, candidates.keys, candidates.values]
        self._kept = [array.contiguous() for array in arrays]
        addresses = (array.data_ptr() for array in self._kept)
        self._struct = _Candidates(*addresses, *candidates.tokens.shape[1:])
        self.address = ctypes.addressof(self._struct)
        self.coverage = candidates.empty_coverage()


class NativeHead:
    """The `Head` in C. It needs packed layers, and a float32 or int8 embedding table."""

    def __init__(self, model: AttachedModel, embedding: Tensor, vocabulary: NativeLinear) -> None:
        self._model, self._kept, self._library = model, (embedding, vocabulary), vocabulary.library
        tokens, pointer, forward = model.token_input, model.pointer, model.feed_forward
        linears: list[Any] = [tokens.linear, model.recent_input, pointer.query]
        linears += [pointer.trail_weights, pointer.out, pointer.rank_weights, vocabulary]
        self._weights = _Weights(
            *(table.data_ptr() for table in (embedding, tokens.mean, tokens.deviation)),
            embedding.dtype == torch.int8,
            *(linear.matrix for linear in linears),
            Norm.of(pointer.norm),
            Norm.of(model.final_norm),
            Sublayer.of(model.feed_forward_norm, forward.up, forward.down),
        )
        up: Any = forward.up
        matrices = [linear.matrix for linear in [*linears, up]]
        self._widest = max(max(matrix.inputs, matrix.outputs) for matrix in matrices)
        self._sources: dict[int, _Source] = {}
        # The addresses of the last frontier's coverage, and the array that keeps them valid.
        self._frontier_coverage: list[int] = []
        self._coverage_memory: np.ndarray | None = None

    def start(self, slot: int, candidates: CopyCandidates) -> None:
        self._sources[slot] = _Source(candidates, self._model.vocabulary)

    def update_coverage(self, slot: int, tokens: Sequence[int]) -> None:
        source = self._sources[slot]
        for token in tokens:
            coverage = source.coverage.data_ptr()
            self._library.update_coverage(source.address, coverage, token, coverage)

    def expand(self, frontier: Frontier, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
        requests = [request for request, n in enumerate(frontier.counts) for _ in range(n)]
        sources = [self._sources[frontier.slots[request]] for request in requests]
        size = max(source.coverage.numel() for source in sources)
        memory = np.empty((len(requests), size), np.float32)
        if frontier.parents is None:
            before = after = [source.coverage.data_ptr() for source in sources]
        else:
            before = [self._frontier_coverage[parent] for parent in frontier.parents]
            first = memory.ctypes.data
            after = [first + node * memory.strides[0] for node in range(len(requests))]
        states = [hidden.data_ptr() + 4 * request * hidden.stride(0) for request in requests]
        # Each row is a `FrontierNode` of head.h.
        nodes = np.array(
            [
                (source.address, *addresses, *recent)
                for source, recent, *addresses in zip(
                    sources, frontier.recent, states, before, after, strict=True
                )
            ],
            np.int64,
        )
        probabilities = torch.zeros(len(requests), count, dtype=torch.float32)
        tokens = torch.zeros(len(requests), count, dtype=torch.long)
        inputs = ctypes.byref(self._weights), self._widest, nodes.ctypes.data, len(requests)
        outputs = tokens.data_ptr(), probabilities.data_ptr()
        call(self._library.expand_frontier, *inputs, count, *outputs)
        self._frontier_coverage, self._coverage_memory = after, memory
        return probabilities, tokens
