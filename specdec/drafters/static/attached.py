"""The attached Spec-Drafter with the same number of tips at each depth of its tree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.drafting import Draft, OutputRow, SourceRow
from specdec.model.attached import RECENT_TOKENS, AttachedModel, recent_tokens
from specdec.model.graphs import Graphs, bucket, to_device
from specdec.model.pointer import NO_TOKEN, Choices, Offers
from specdec.model.ragged import Ragged
from specdec.model.static import Extent, StaticCache, StaticPass, every_slot

_TIPS = 4


@dataclass
class _Slot:
    offers: Offers
    trail: Tensor
    # The states that chose the tokens which the cache lacks.
    unread: list[Tensor]


@dataclass
class _State:
    cache: StaticCache
    graphs: Graphs
    slots: dict[int, _Slot] = field(default_factory=dict)
    # The slots of the last pass, and their offers.
    joined: tuple[list[int], list[Tensor]] | None = None


@dataclass(frozen=True)
class StaticAttachedDrafter:
    model: AttachedModel
    embedding: Tensor
    vocabulary_logits: Callable[[Tensor], Tensor]
    # Stores a source's keys and values, and gives its offers.
    read_source: Callable[[StaticCache, SourceRow], Offers]

    def start(self, state: _State | None, rows: Sequence[SourceRow]) -> _State:
        device = self.embedding.device
        if state is None:
            state = _State(
                StaticCache(self.model.config.stack, torch.float32, device), Graphs(device)
            )
        state.cache.open([row.slot for row in rows], [len(row.tokens) for row in rows])
        for row in rows:
            offers = self.read_source(state.cache, row)
            no_state = torch.zeros_like(row.states[:1])  # for the start token
            state.slots[row.slot] = _Slot(offers, offers.empty_trails(), [no_state])
        state.joined = None
        return state

    def draft(self, state: _State, rows: Sequence[OutputRow]) -> Draft:
        for row in rows:
            state.slots[row.slot].unread.append(row.states)
        if not (count := bucket(1 + max(row.limit for row in rows)) - 1):
            return Draft.from_lists([[] for _ in rows])
        cache, slots = state.cache, [row.slot for row in rows]
        window = bucket(max(len(row.tokens) - cache.lengths[row.slot] for row in rows))
        depth = min(self.model.config.block_size, count)
        extent = cache.extent(slots, window + depth)
        inputs = self._inputs(
            state, every_slot(dict(zip(slots, rows, strict=True))), window, extent
        )
        function, settings = partial(self._trees, cache), (extent, depth, count)
        trails, *draft = state.graphs.run(function, settings, inputs, cache.stores)
        for row in rows:
            cache.lengths[row.slot] = len(row.tokens)
            state.slots[row.slot].trail, state.slots[row.slot].unread = trails[row.slot, None], []
        wanted = to_device(slots, self.embedding.device)
        tokens, parents, confidence = (part[wanted] for part in draft)
        lengths = torch.full([len(rows)], tokens.shape[1])
        return Draft(tokens, lengths, parents, confidence=confidence)

    def _inputs(
        self, state: _State, rows: list[OutputRow], window: int, extent: Extent
    ) -> list[Tensor]:
        cache, described, states, trails = state.cache, [], [], []
        for row in rows:
            slot, start = state.slots[row.slot], cache.lengths[row.slot]
            new = [NO_TOKEN, *row.tokens[1:]][start:]
            sizes = [start, cache.source_lengths[row.slot], len(new)]
            described.append(
                sizes + recent_tokens(row.tokens) + new + [NO_TOKEN] * (window - len(new))
            )
            states.append(F.pad(torch.cat(slot.unread), (0, 0, 0, window - len(new))))
            trails.append(F.pad(slot.trail, (0, extent.source - slot.trail.shape[2])))
        if state.joined is None or state.joined[0] != [row.slot for row in rows]:
            offers = Offers.join([state.slots[row.slot].offers for row in rows], extent.source)
            state.joined = [row.slot for row in rows], list(vars(offers).values())
        tensors = [to_device(described, self.embedding.device), torch.stack(states).float()]
        return [*tensors, torch.cat(trails), *state.joined[1]]

    def _trees(
        self,
        cache: StaticCache,
        extent: Extent,
        depth: int,
        count: int,
        described: Tensor,
        states: Tensor,
        trails: Tensor,
        *offered: Tensor,
    ) -> tuple[Tensor, ...]:
        """The slots' new trails, and their drafts' tokens, parents and confidence."""
        offers, (recent, new) = Offers(*offered), described[:, 3:].tensor_split([RECENT_TOKENS], 1)
        ahead = self._look_ahead(cache, extent, depth, described[:, :3], new, states)
        for tokens in new.unbind(1):
            followed = offers.follow(trails, tokens, slice(None))
            trails = followed.where((tokens != NO_TOKEN)[:, None, None], trails)

        chances, tokens, parents, confidence = self._grow(ahead, recent, trails, offers)
        order = chances.argsort(dim=1, descending=True, stable=True)
        places = F.pad(order.argsort(dim=1), (1, 0), value=-1)
        draft = (tokens, places.gather(1, parents + 1), confidence)
        return trails, *(part.gather(1, order[:, :count]) for part in draft)

    def _look_ahead(
        self,
        cache: StaticCache,
        extent: Extent,
        depth: int,
        sizes: Tensor,
        new: Tensor,
        states: Tensor,
    ) -> Tensor:
        """[slots, depth, width]. A row is its new tokens, then the newest again and again."""
        model, (starts, source_lengths, counts) = self.model, sizes.unbind(1)
        steps = torch.arange(new.shape[1] + depth - 1, device=new.device)
        newest = counts[:, None] - 1
        anchors, places = steps.minimum(newest), (steps - newest).clamp(0, depth - 1)
        ids = new.gather(1, anchors).flatten()
        anchored = model.anchors(
            states.take_along_dim(anchors[..., None], dim=1).flatten(0, 1),
            model.embed(self.embedding, ids),
            ids != NO_TOKEN,
        )
        chain = StaticPass.chain(extent, starts, source_lengths, len(steps))
        bias = model.attention_bias(chain.visible, chain.positions, chain.key_positions)
        context = chain.context(cache, bias)
        ahead = model.look_ahead(anchored, places.flatten(), chain.positions.flatten(), context)
        wanted = (newest + steps[:depth])[..., None]
        return ahead.unflatten(0, anchors.shape).take_along_dim(wanted, dim=1)

    def _grow(self, ahead: Tensor, recent: Tensor, trails: Tensor, offers: Offers) -> list[Tensor]:
        """The likeliest few nodes of each depth: their chances, tokens, parents and confidence."""
        model, slots = self.model, len(ahead)
        layout, choices = Ragged([_TIPS] * slots, ahead.device), Choices(model.vocabulary, offers)
        recent, trails = recent[layout.rows], trails[layout.rows]
        chances = (layout.columns == 0).float()  # the root is one tip, and the others are hopeless
        levels = []
        for place, queries in enumerate(ahead[layout.rows].unbind(1)):
            embedded = model.embed(self.embedding, recent.flatten()).reshape(len(recent), -1)
            states, offer_logits = model.head(queries, embedded, trails, offers, layout)
            shares, ids = choices.likeliest(
                self.vocabulary_logits(states), offer_logits, layout.rows, _TIPS
            )
            chances, picks = (chances.view(-1, 1) * shares.clamp(max=1)).view(slots, -1).topk(_TIPS)
            tokens, confidence = (part.view(slots, -1).gather(1, picks) for part in (ids, shares))
            tips = picks // shares.shape[1]
            parents = tips + (place - 1) * _TIPS if place else torch.full_like(tips, -1)
            levels.append((chances, tokens, parents, confidence))
            origins = tips.flatten() + _TIPS * layout.rows
            trails = offers.follow(trails[origins], tokens.flatten(), layout.rows)
            recent = torch.cat([tokens.view(-1, 1), recent[origins, :-1]], dim=1)
        return [torch.cat(parts, dim=1) for parts in zip(*levels, strict=True)]
