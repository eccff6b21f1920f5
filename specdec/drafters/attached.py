"""Draft a tree with the attached Spec-Drafter, from the verifier's own states."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate, islice

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.drafting import Draft, OutputRow, SourceRow
from specdec.drafters.tree import Tree
from specdec.model.attached import RECENT_TOKENS, AttachedModel
from specdec.model.blocks import Block, PassInputs
from specdec.model.cache import KVCache
from specdec.model.kernels import rounded_linear
from specdec.model.pointer import NO_TOKEN, Choices, Offers
from specdec.model.ragged import Ragged

_MOST_CHILDREN = 6


@dataclass
class _State:
    cache: KVCache
    offers: dict[int, Offers] = field(default_factory=dict)
    # [1, tracks, source length]: each slot's trail, up to its newest token.
    trails: dict[int, Tensor] = field(default_factory=dict)
    # The slots of the last pass and their sources, which the next one is likely to need again.
    last: tuple[list[int], Offers, Choices] | None = None


class AttachedDrafter:
    """It computes in float32, whatever the verifier does."""

    def __init__(
        self, model: AttachedModel, embedding: Tensor, target_ids: Sequence[int] | None = None
    ) -> None:
        """`embedding` is the verifier's. `target_ids` gives each source token's id in it."""
        self._model, self._embedding, self._target_ids = model, embedding, target_ids
        self._device = embedding.device
        self._gloss_logits = rounded_linear(model.gloss_table(embedding))
        self._vocabulary_logits = rounded_linear(
            model.output_vectors(embedding, model.vocabulary), model.vocabulary_bias
        )

    def start(self, state: _State | None, rows: Sequence[SourceRow]) -> _State:
        model, ids = self._model, self._target_ids
        state = state or _State(KVCache(model.config.stack, torch.float32, self._device))
        state.cache.open([row.slot for row in rows], [len(row.tokens) for row in rows])
        state.last = None
        for row in rows:
            tokens = self._tensor(row.tokens if ids is None else [ids[t] for t in row.tokens])
            encoded = row.states.float()
            glosses = model.glosses(self._gloss_logits, encoded)
            layout = Ragged([len(tokens)], self._device)
            attended, offers = model.read_sources(self._embedding, tokens, encoded, glosses, layout)
            for layer, memory in enumerate(attended):
                state.cache.store_source(layer, row.slot, memory)
            state.offers[row.slot], state.trails[row.slot] = offers, offers.empty_trails()
        return state

    def draft(self, state: _State, rows: Sequence[OutputRow]) -> Draft:
        depth = min(self._model.config.block_size, max(row.limit for row in rows))
        ahead = self._look_ahead(state, rows, max(depth, 1))
        offers, choices = self._sources(state, [row.slot for row in rows])
        trees = [Tree(row) for row in rows]
        # Those of each tip's parent, or for a root its own.
        trails = [self._trail(state, row, offers) for row in rows]
        trails_before = torch.cat(trails)[[i for i, tree in enumerate(trees) if tree.tips]]

        for place in range(depth):
            if not (tips := [tip for tree in trees for tip in tree.tips]):
                break
            counts = [len(tree.tips) for tree in trees]
            layout = Ragged(counts, self._device)
            recent = self._tensor([_recent(tip.history) for tip in tips])
            if place:
                trails_before = offers.follow(trails_before, recent[:, 0], layout.rows)
            embedded = self._model.embed(self._embedding, recent.flatten()).view(len(tips), -1)
            states, offer_logits = self._model.head(
                ahead[layout.rows, place], embedded, trails_before, offers, layout
            )
            probabilities, tokens = choices.likeliest(
                self._vocabulary_logits(states), offer_logits, layout.rows, _MOST_CHILDREN
            )
            guesses = map(_guess, tokens.tolist(), probabilities.tolist())
            parents = [
                first + parent
                for tree, count, first in zip(trees, counts, accumulate([0, *counts]), strict=False)
                for parent in tree.grow(list(islice(guesses, count)))
            ]
            trails_before = trails_before[parents]
        return Tree.as_draft(trees, self._device)

    def _look_ahead(self, state: _State, rows: Sequence[OutputRow], depth: int) -> Tensor:
        """Cache the new tokens, and run the newest one's queries: [rows, depth, width]."""
        model, cache = self._model, state.cache
        new = [row.tokens[len(row.tokens) - len(row.states) :] or [NO_TOKEN] for row in rows]
        chosen_by = [F.pad(row.states, (0, 0, 0, not len(row.states))) for row in rows]
        # To the layers, a row is a causal chain: its new tokens, then the newest again and again.
        blocks, anchors, places = [], [], []
        wanted: list[int] = []
        for row, tokens, end in zip(rows, new, accumulate(map(len, new)), strict=True):
            blocks.append(Block.chain(row.slot, tokens + tokens[-1:] * (depth - 1)))
            anchors += [*range(end - len(tokens), end - 1), *[end - 1] * depth]
            places += [*[0] * (len(tokens) - 1), *range(depth)]
            wanted += range(len(places) - depth, len(places))

        inputs = PassInputs(blocks, cache.lengths, self._device)
        anchored = model.anchors(
            torch.cat(chosen_by)[anchors].float(),
            model.embed(self._embedding, inputs.tokens),
            inputs.tokens != NO_TOKEN,
        )
        bias = model.attention_bias(
            inputs.visible, inputs.layout.pad(inputs.positions), inputs.key_positions
        )
        context = cache.context(inputs, bias)
        states = model.look_ahead(anchored, self._tensor(places), inputs.positions, context)
        for row, tokens in zip(rows, new, strict=True):
            cache.keep(row.slot, range(len(tokens)))
        return states[wanted].unflatten(0, (len(rows), depth))

    def _sources(self, state: _State, slots: list[int]) -> tuple[Offers, Choices]:
        if state.last is None or state.last[0] != slots:
            offers = Offers.join([state.offers[slot] for slot in slots])
            state.last = slots, offers, Choices(self._model.vocabulary, offers)
        return state.last[1:]

    def _trail(self, state: _State, row: OutputRow, joined: Offers) -> Tensor:
        """The row's trail with its new tokens, padded to the longest source."""
        trail = state.trails[row.slot]
        for token in self._tensor(row.tokens[len(row.tokens) - len(row.states) :]):
            trail = state.offers[row.slot].follow(trail, token[None], slice(None))
        state.trails[row.slot] = trail
        return F.pad(trail, (0, joined.tokens.shape[1] - trail.shape[2]))

    def _tensor(self, values: Sequence) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)


def _recent(history: list[int]) -> list[int]:
    """The last few tokens, newest first. The start token is never read."""
    return [*history[:0:-1], *[NO_TOKEN] * RECENT_TOKENS][:RECENT_TOKENS]


def _guess(tokens: list[int], probabilities: list[float]) -> dict[int, float]:
    # A column that repeats a token has probability 0.
    return {token: p for token, p in zip(tokens, probabilities, strict=True) if p > 0}
