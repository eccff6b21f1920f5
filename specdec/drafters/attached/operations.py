"""The attached drafter's work between its GEMMs. On a GPU, each operation is one kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from specdec.decoding.tensor_drafting import RowTensors
from specdec.drafters.attached.model import AttachedModel
from specdec.drafters.attached.pointer_generator import (
    CHANNELS,
    KEY_WIDTH,
    NO_TOKEN,
    CopyCandidates,
    ExtendedVocabulary,
    dot_products,
)
from specdec.drafters.attached.weights import AttachedWeights
from specdec.drafters.tensor_tree import Frontier
from specdec.kernels.fusion import fused
from specdec.model.blocks import Ragged
from specdec.model.cache import resized


class Copying(NamedTuple):
    """What the pointer-generator keeps of a batch's sources, by slot."""

    # Only a position's own token has a vector. The vocabulary's GEMM scores the shortlists.
    candidates: CopyCandidates
    extended: ExtendedVocabulary
    # [slots, 2, channels, longest]. A draft reads one side and writes the other, so that it gives
    # the same result if it is run again.
    coverage: Tensor

    @classmethod
    def empty(cls, model: AttachedModel) -> "Copying":
        width, ranks = model.config.width, 1 + model.config.glosses
        ids, values = model.vocabulary, model.vocabulary_bias
        sizes = [ranks], [ranks], [1, width], [KEY_WIDTH], [width]
        candidates = CopyCandidates(
            ids.new_zeros(0, 0, ranks), *(values.new_zeros(0, 0, *s) for s in sizes)
        )
        extended = ExtendedVocabulary(ids.new_zeros(0, len(ids)), ids.new_zeros(0, 0, ranks))
        return cls(candidates, extended, values.new_zeros(0, 2, CHANNELS, 0))

    @property
    def frequent(self) -> int:
        """How many tokens the drafter can draft for any source."""
        return self.extended.tokens.shape[1] - self.coverage.shape[3]

    def resized(self, slots: int, longest: int) -> "Copying":
        if (slots, longest) == self.candidates.tokens.shape[:2]:
            return self
        (tokens, columns), size = self.extended, self.frequent + longest
        # A finished source may have been longer.
        columns = resized(columns, slots, longest).clamp_(max=size - 1)
        return Copying(
            CopyCandidates(*(resized(part, slots, longest) for part in self.candidates)),
            ExtendedVocabulary(resized(tokens, slots, size), columns),
            resized(self.coverage, slots, 2, CHANNELS, longest),
        )

    def part(self, slots: slice, longest: int) -> "Copying":
        tokens, columns = self.extended
        return Copying(
            CopyCandidates(*(part[slots, :longest] for part in self.candidates)),
            ExtendedVocabulary(tokens[slots, : self.frequent + longest], columns[slots, :longest]),
            self.coverage[slots, :, :, :longest],
        )

    def store(
        self,
        slots: Tensor,
        lengths: Tensor,
        candidates: CopyCandidates,
        extended: ExtendedVocabulary,
    ) -> None:
        """Put new sources into the [rows] slots."""
        for store in (self.candidates.strengths, self.extended.columns, self.coverage):
            store.index_fill_(0, slots, 0)
        is_real = torch.arange(candidates.tokens.shape[1], device=slots.device) < lengths[:, None]
        candidates = candidates._replace(strengths=candidates.strengths * is_real[..., None])
        extended = extended._replace(columns=extended.columns * is_real[..., None])
        for store, new in zip(
            (*self.candidates, *self.extended), (*candidates, *extended), strict=True
        ):
            store[slots, : new.shape[1]] = new


@fused()
def anchor_inputs(
    weights: AttachedWeights,
    tokens: Tensor,
    states: Tensor,
    starts: Tensor,
    rows: RowTensors,
    layout: Ragged,
) -> tuple[Tensor, Tensor]:
    """The backbone's inputs, from the rows' part of `Histories`.

    Returns each query's standardised verifier state, [queries, verifier width], whose projection is
    yet to be added, and the rest of the query, [queries, width].
    """
    model, positions = weights.model, starts[layout.rows] + layout.columns
    anchors = positions.minimum(rows.lengths[layout.rows] - 1)
    # No state chose the start token, so it has neither a state nor an embedding.
    has_state, depths = anchors > 0, (positions - anchors).clamp(max=rows.depth - 1)
    standardized = model.decoder_input.standardized(states[layout.rows, anchors].float())
    embedded = model.embed(
        weights.embedding, tokens[layout.rows, anchors].where(has_state, NO_TOKEN)
    )
    return standardized * has_state[:, None], model.queries(embedded, depths, positions)


@fused(writes=lambda copying, *_: [copying.coverage])
def cover(
    copying: Copying, sides: Tensor, tokens: Tensor, starts: Tensor, lengths: Tensor, most: int
) -> Tensor:
    """Add each row's tokens from its start on, at `most` that many, to its coverage.

    Returns the coverage, [rows, channels, longest], and stores it on the other side.
    """
    rows = torch.arange(len(sides), device=sides.device)
    positions = starts[:, None] + torch.arange(most, device=sides.device)
    is_new = ((positions > 0) & (positions < lengths[:, None]))[..., None, None]
    coverage, new = copying.coverage[rows, sides], tokens.gather(1, positions * is_new[..., 0, 0])
    for token, applies in zip(new.unbind(1), is_new.unbind(1), strict=True):
        coverage = copying.candidates.update_coverage(coverage, token, slice(None)).where(
            applies, coverage
        )
    copying.coverage[rows, 1 - sides] = coverage
    return coverage


@fused(is_uneven=True)
def point(
    weights: AttachedWeights,
    hidden: Tensor,
    newest: Tensor,
    depth: int,
    frontier: Frontier,
    recent: Tensor,
    coverage: Tensor,
    copying: Copying,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The head up to its feed-forward network, for each node of the frontier.

    `recent` and `coverage` are those of the last frontier, or of the roots. Returns the states,
    their norm, the pointer's log-probabilities, and the nodes' own `recent` and `coverage`.
    """
    model, (layout, _, _, tokens, origins, _) = weights.model, frontier
    if tokens is not None:
        coverage = copying.candidates.update_coverage(coverage[origins], tokens, layout.rows)
        recent = torch.cat([tokens[:, None], recent[origins, :-1]], dim=1)
    read = model.read_recent(recent, model.embed(weights.embedding, recent))
    # An idle row has no states of its own.
    states = hidden[(newest[layout.rows] + depth).clamp(max=len(hidden) - 1)]
    states, log_probs = model.point(states, read, coverage, copying.candidates, layout)
    return states, model.feed_forward_norm(states), log_probs, recent, coverage


@fused(ranks=6)
def guess(
    weights: AttachedWeights,
    states: Tensor,
    logits: Tensor,
    log_probs: Tensor,
    copying: Copying,
    layout: Ragged,
    count: int,
) -> tuple[Tensor, Tensor]:
    """The likeliest tokens' probabilities and ids, [nodes, count] each.

    From the head's final states, their logits for the frequent tokens, and `point`'s `log_probs`.
    """
    model, (candidates, extended, _) = weights.model, copying
    own = dot_products(states, candidates.vectors[:, :, 0], layout)[..., None]
    # A shortlist's tokens are frequent ones, so the vocabulary's logits hold their products.
    columns = extended.columns[layout.rows, :, 1:]
    shortlists = (logits - model.vocabulary_bias).gather(1, columns.flatten(1)).view_as(columns)
    by_position = model.pointer.position_logits(states, log_probs, candidates, layout)
    copy_logits = (by_position + torch.cat([own, shortlists], dim=2)).flatten(1)
    return extended.top_k(logits, copy_logits, layout.rows, count)
