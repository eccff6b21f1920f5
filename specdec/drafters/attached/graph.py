"""The attached drafter in a CUDA graph: its frontier has the same size at every depth."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.drafting import PaddedDraft
from specdec.decoding.request import Request
from specdec.drafters.attached.drafter import AttachedWeights, unread_anchors
from specdec.drafters.attached.model import RECENT_TOKENS, recent_tokens
from specdec.drafters.attached.pointer import NO_TOKEN, Choices, Offers
from specdec.model.graphs import Graphs, bucket, to_device
from specdec.model.ragged import Ragged
from specdec.model.static import Extent, StaticCache, StaticPass, every_slot

_TIPS = 4


class AttachedGraphDrafter:
    reads_states = True

    def __init__(self, weights: AttachedWeights) -> None:
        self._weights, self._model, self._graphs = weights, weights.model, Graphs(weights.device)
        self._cache = StaticCache(weights.model.config.stack, torch.float32, weights.device)
        # By slot.
        self._offers: dict[int, Offers] = {}
        self._trails: dict[int, Tensor] = {}
        # The slots of the last pass, and their offers.
        self._joined: tuple[list[int], list[Tensor]] | None = None

    def start(self, requests: Sequence[Request]) -> None:
        self._cache.open([r.slot for r in requests], [len(r.source) for r in requests])
        for request in requests:
            offers = self._offers[request.slot] = self._weights.read_source(self._cache, request)
            self._trails[request.slot] = offers.empty_trails()
        self._joined = None

    def draft(self, requests: Sequence[Request]) -> PaddedDraft | None:
        if not (count := bucket(1 + max(request.draft_limit for request in requests)) - 1):
            return None
        cache, slots = self._cache, [request.slot for request in requests]
        window = bucket(max(len(r.tokens) - cache.lengths[r.slot] for r in requests))
        depth = min(self._model.config.block_size, count)
        extent = cache.extent(slots, window + depth)
        inputs = self._inputs(every_slot({r.slot: r for r in requests}), window, extent)
        trails, *draft = self._graphs.run(self._trees, (extent, depth, count), inputs, cache.stores)
        for request in requests:
            cache.lengths[request.slot] = len(request.tokens)
            self._trails[request.slot] = trails[request.slot, None]
        wanted = to_device(slots, self._weights.device)
        return PaddedDraft(*(part[wanted] for part in draft))

    def _inputs(self, rows: list[Request], window: int, extent: Extent) -> list[Tensor]:
        described, states, trails = [], [], []
        for row in rows:
            start, trail = self._cache.lengths[row.slot], self._trails[row.slot]
            new, chosen_by = unread_anchors(row, start)
            padding = [NO_TOKEN] * (window - len(new))
            described.append(
                [start, len(row.source), len(new), *recent_tokens(row.tokens), *new, *padding]
            )
            states.append(F.pad(chosen_by, (0, 0, 0, len(padding))))
            trails.append(F.pad(trail, (0, extent.source - trail.shape[2])))
        slots = [row.slot for row in rows]
        if self._joined is None or self._joined[0] != slots:
            offers = Offers.join([self._offers[slot] for slot in slots], extent.source)
            self._joined = slots, list(vars(offers).values())
        tensors = [to_device(described, self._weights.device), torch.stack(states).float()]
        return [*tensors, torch.cat(trails), *self._joined[1]]

    def _trees(
        self,
        extent: Extent,
        depth: int,
        count: int,
        described: Tensor,
        states: Tensor,
        trails: Tensor,
        *offered: Tensor,
    ) -> tuple[Tensor, ...]:
        """The slots' new trails, and the parts of a `PaddedDraft`."""
        offers, (recent, new) = Offers(*offered), described[:, 3:].tensor_split([RECENT_TOKENS], 1)
        ahead = self._look_ahead(extent, depth, described[:, :3], new, states)
        for tokens in new.unbind(1):
            followed = offers.follow(trails, tokens, slice(None))
            trails = followed.where((tokens != NO_TOKEN)[:, None, None], trails)

        path_probs, tokens, parents = self._grow(ahead, recent, trails, offers)
        order = path_probs.argsort(dim=1, descending=True, stable=True)
        block_indices = F.pad(order.argsort(dim=1) + 1, (1, 0))
        draft = (tokens, block_indices.gather(1, parents + 1), path_probs)
        return trails, *(part.gather(1, order[:, :count]) for part in draft)

    def _look_ahead(
        self,
        extent: Extent,
        depth: int,
        sizes: Tensor,
        new: Tensor,
        states: Tensor,
    ) -> Tensor:
        """[slots, depth, width]. A row is its new tokens, then the newest again and again."""
        model, (starts, source_lengths, counts) = self._model, sizes.unbind(1)
        steps = torch.arange(new.shape[1] + depth - 1, device=new.device)
        newest = counts[:, None] - 1
        anchors, places = steps.minimum(newest), (steps - newest).clamp(0, depth - 1)
        ids = new.gather(1, anchors).flatten()
        anchored = model.anchors(
            states.take_along_dim(anchors[..., None], dim=1).flatten(0, 1),
            model.embed(self._weights.embedding, ids),
            ids != NO_TOKEN,
        )
        chain = StaticPass.chain(extent, starts, source_lengths, len(steps))
        bias = model.attention_bias(chain.visible, chain.positions, chain.key_positions)
        context = chain.context(self._cache, bias)
        ahead = model.look_ahead(anchored, places.flatten(), chain.positions.flatten(), context)
        wanted = (newest + steps[:depth])[..., None]
        return ahead.unflatten(0, anchors.shape).take_along_dim(wanted, dim=1)

    def _grow(self, ahead: Tensor, recent: Tensor, trails: Tensor, offers: Offers) -> list[Tensor]:
        """The likeliest few nodes of each depth: their path probabilities, tokens and parents."""
        model, slots = self._model, len(ahead)
        layout, choices = Ragged([_TIPS] * slots, ahead.device), Choices(model.vocabulary, offers)
        recent, trails = recent[layout.rows], trails[layout.rows]
        path_probs = (
            layout.columns == 0
        ).float()  # the root is one tip, and the others are hopeless
        levels = []
        for place, queries in enumerate(ahead[layout.rows].unbind(1)):
            embedded = model.embed(self._weights.embedding, recent.flatten()).reshape(
                len(recent), -1
            )
            states, offer_logits = model.head(queries, embedded, trails, offers, layout)
            shares, ids = choices.likeliest(
                self._weights.vocabulary_logits(states), offer_logits, layout.rows, _TIPS
            )
            path_probs, picks = (
                (path_probs.view(-1, 1) * shares.clamp(max=1)).view(slots, -1).topk(_TIPS)
            )
            tokens = ids.view(slots, -1).gather(1, picks)
            tips = picks // shares.shape[1]
            parents = tips + (place - 1) * _TIPS if place else torch.full_like(tips, -1)
            levels.append((path_probs, tokens, parents))
            origins = tips.flatten() + _TIPS * layout.rows
            trails = offers.follow(trails[origins], tokens.flatten(), layout.rows)
            recent = torch.cat([tokens.view(-1, 1), recent[origins, :-1]], dim=1)
        return [torch.cat(parts, dim=1) for parts in zip(*levels, strict=True)]
