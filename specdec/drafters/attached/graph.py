"""The attached drafter in a CUDA graph. Shapes must be static, so its frontier has a fixed size."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.drafting import PaddedDraft
from specdec.decoding.request import Request
from specdec.drafters.attached.drafter import AttachedWeights, unread_anchors
from specdec.drafters.attached.model import RECENT_TOKENS, recent_tokens
from specdec.drafters.attached.pointer_generator import NO_TOKEN, CopyCandidates, ExtendedVocabulary
from specdec.model.blocks import Ragged
from specdec.model.graphs import (
    Extent,
    StaticCache,
    StaticPass,
    bucket,
    every_slot,
    to_device,
)
from specdec.model.recording import Graphs

_FRONTIER_SIZE = 4


class AttachedGraphDrafter:
    reads_states = True

    def __init__(self, weights: AttachedWeights, graphs: Graphs) -> None:
        self._weights, self._model, self._graphs = weights, weights.model, graphs
        self._cache = StaticCache(weights.model.config.stack, torch.float32, weights.device)
        # Each slot's copy candidates and coverage.
        self._candidates: dict[int, CopyCandidates] = {}
        self._coverage: dict[int, Tensor] = {}
        # The last pass's slots and their joined candidates, which the next pass is likely to reuse.
        self._joined: tuple[list[int], list[Tensor]] | None = None

    def start(self, requests: Sequence[Request]) -> None:
        self._cache.open([r.slot for r in requests], [len(r.source) for r in requests])
        for request in requests:
            candidates = self._weights.read_source(self._cache, request)
            self._candidates[request.slot] = candidates
            self._coverage[request.slot] = candidates.empty_coverage()
        self._joined = None

    def draft(self, requests: Sequence[Request]) -> PaddedDraft | None:
        if not (count := bucket(1 + max(request.draft_limit for request in requests)) - 1):
            return None
        cache, slots = self._cache, [request.slot for request in requests]
        window = bucket(max(len(r.tokens) - cache.lengths[r.slot] for r in requests))
        depth = min(self._model.config.block_size, count)
        extent = cache.extent(slots, window + depth)
        inputs = self._inputs(every_slot({r.slot: r for r in requests}), window, extent)
        coverage, *draft = self._graphs.run(
            self._trees, (extent, depth, count), inputs, cache.stores
        )
        for request in requests:
            cache.lengths[request.slot] = len(request.tokens)
            self._coverage[request.slot] = coverage[request.slot, None]
        wanted = to_device(slots, self._weights.device)
        return PaddedDraft(*(part[wanted] for part in draft))

    def _inputs(self, requests: list[Request], window: int, extent: Extent) -> list[Tensor]:
        integers, states, coverage = [], [], []
        for request in requests:
            start, covered = self._cache.lengths[request.slot], self._coverage[request.slot]
            new, decoder_states = unread_anchors(request, start)
            padding = [NO_TOKEN] * (window - len(new))
            sizes = [start, len(request.source), len(new)]
            integers.append([*sizes, *recent_tokens(request.tokens), *new, *padding])
            states.append(F.pad(decoder_states, (0, 0, 0, len(padding))))
            coverage.append(F.pad(covered, (0, extent.source - covered.shape[2])))
        slots = [request.slot for request in requests]
        if self._joined is None or self._joined[0] != slots:
            joined = CopyCandidates.join([self._candidates[slot] for slot in slots], extent.source)
            self._joined = slots, list(vars(joined).values())
        tensors = [to_device(integers, self._weights.device), torch.stack(states).float()]
        return [*tensors, torch.cat(coverage), *self._joined[1]]

    def _trees(
        self,
        extent: Extent,
        depth: int,
        count: int,
        integers: Tensor,
        states: Tensor,
        coverage: Tensor,
        *candidate_fields: Tensor,
    ) -> tuple[Tensor, ...]:
        """The captured function. Returns each slot's new coverage, then a `PaddedDraft`'s fields.

        A row of `integers` is a slot's cached length, source length and number of new tokens, then
        its recent tokens, then its new tokens, padded.
        """
        candidates = CopyCandidates(*candidate_fields)
        recent, new = integers[:, 3:].tensor_split([RECENT_TOKENS], 1)
        hidden = self._run_backbone(extent, depth, integers[:, :3], new, states)
        for tokens in new.unbind(1):
            updated = candidates.update_coverage(coverage, tokens, slice(None))
            coverage = updated.where((tokens != NO_TOKEN)[:, None, None], coverage)

        path_probs, tokens, parents = self._grow(hidden, recent, coverage, candidates)
        order = path_probs.argsort(dim=1, descending=True, stable=True)
        block_indices = F.pad(order.argsort(dim=1) + 1, (1, 0))
        draft = (tokens, block_indices.gather(1, parents + 1), path_probs)
        return coverage, *(part.gather(1, order[:, :count]) for part in draft)

    def _run_backbone(
        self,
        extent: Extent,
        depth: int,
        sizes: Tensor,
        new: Tensor,
        states: Tensor,
    ) -> Tensor:
        """[slots, depth, width]. A slot's input is its new anchors, with the newest repeated."""
        model, (starts, source_lengths, counts) = self._model, sizes.unbind(1)
        steps = torch.arange(new.shape[1] + depth - 1, device=new.device)
        newest = counts[:, None] - 1
        anchors, depths = steps.minimum(newest), (steps - newest).clamp(0, depth - 1)
        ids = new.gather(1, anchors).flatten()
        anchored = model.anchors(
            states.take_along_dim(anchors[..., None], dim=1).flatten(0, 1),
            model.embed(self._weights.embedding, ids),
            ids != NO_TOKEN,
        )
        chain = StaticPass.chain(extent, starts, source_lengths, len(steps))
        bias = model.attention_bias(chain.visible, chain.positions, chain.key_positions)
        context = chain.context(self._cache, bias)
        hidden = model.backbone(anchored, depths.flatten(), chain.positions.flatten(), context)
        wanted = (newest + steps[:depth])[..., None]
        return hidden.unflatten(0, anchors.shape).take_along_dim(wanted, dim=1)

    def _grow(
        self, hidden: Tensor, recent: Tensor, coverage: Tensor, candidates: CopyCandidates
    ) -> list[Tensor]:
        """A beam search. Returns the path probabilities, tokens and parents of all its nodes."""
        model, slots = self._model, len(hidden)
        layout = Ragged([_FRONTIER_SIZE] * slots, hidden.device)
        extended = ExtendedVocabulary(model.vocabulary, candidates)
        recent, coverage = recent[layout.rows], coverage[layout.rows]
        # The first frontier is the root alone, so its other nodes have path probability 0.
        path_probs = (layout.columns == 0).float()
        levels = []
        for depth, queries in enumerate(hidden[layout.rows].unbind(1)):
            read = model.read_recent(recent, model.embed(self._weights.embedding, recent))
            states, copy_logits = model.head(queries, read, coverage, candidates, layout)
            probs, ids = extended.top_k(
                self._weights.vocabulary_logits(states), copy_logits, layout.rows, _FRONTIER_SIZE
            )
            path_probs, picks = (
                (path_probs.view(-1, 1) * probs.clamp(max=1)).view(slots, -1).topk(_FRONTIER_SIZE)
            )
            tokens = ids.view(slots, -1).gather(1, picks)
            beams = picks // probs.shape[1]
            parents = beams + (depth - 1) * _FRONTIER_SIZE if depth else torch.full_like(beams, -1)
            levels.append((path_probs, tokens, parents))
            origins = beams.flatten() + _FRONTIER_SIZE * layout.rows
            coverage = candidates.update_coverage(coverage[origins], tokens.flatten(), layout.rows)
            recent = torch.cat([tokens.view(-1, 1), recent[origins, :-1]], dim=1)
        return [torch.cat(parts, dim=1) for parts in zip(*levels, strict=True)]
