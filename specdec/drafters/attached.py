"""Draft a tree with the attached Spec-Drafter, from the verifier's own states."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from specdec.decoding.drafting import Draft, OutputRow, SourceRow
from specdec.drafters.static.attached import StaticAttachedDrafter
from specdec.drafters.tree import Tree
from specdec.model.attached import AttachedModel, recent_tokens
from specdec.model.blocks import Block, PassInputs, tokens_and_positions
from specdec.model.cache import KVCache
from specdec.model.head import Head, Tips, TorchHead
from specdec.model.kernels import rounded_linear
from specdec.model.native.head import NativeHead
from specdec.model.native.layers import NativeLayers
from specdec.model.native.linear import NativeLinear
from specdec.model.pointer import NO_TOKEN, Offers
from specdec.model.ragged import Ragged

_MOST_CHILDREN = 6


@dataclass
class _State:
    cache: KVCache
    head: Head
    # What has been shown for each slot since it was last drafted for.
    unread_sources: dict[int, SourceRow] = field(default_factory=dict)
    unread_states: dict[int, list[Tensor]] = field(default_factory=dict)


class AttachedDrafter:
    """It computes in float32, whatever the verifier does."""

    def __init__(
        self,
        model: AttachedModel,
        embedding: Tensor,
        target_ids: Sequence[int] | None = None,
        row_scales: Tensor | None = None,
    ) -> None:
        """`embedding` is the verifier's. `target_ids` gives each source token's id in it.

        An int8 table has `row_scales`. Only the glosses need them: elsewhere rows are normalised.
        """
        self._model, self._embedding, self._target_ids = model, embedding, target_ids
        self._device = embedding.device
        glosses = model.gloss_table(embedding)
        if row_scales is not None:
            glosses *= row_scales[model.vocabulary, None]
        self._gloss_logits = rounded_linear(glosses)
        self._frequent = frequent = rounded_linear(
            model.output_vectors(embedding, model.vocabulary), model.vocabulary_bias
        )
        self._native = None
        self._new_head: Callable[[], Head] = partial(TorchHead, model, embedding, frequent)
        if isinstance(frequent, NativeLinear):
            self._native = NativeLayers.of(model.layers, nn.Identity(), model.bias_by_offset())
            if self._native and embedding.dtype in (torch.float32, torch.int8):
                self._new_head = partial(NativeHead, model, embedding, frequent)

    def start(self, state: _State | None, rows: Sequence[SourceRow]) -> _State:
        if state is None:
            library = self._native.library if self._native else None
            cache = KVCache(self._model.config.stack, torch.float32, self._device, library)
            state = _State(cache, self._new_head())
        state.unread_sources |= {row.slot: row for row in rows}
        state.unread_states |= {row.slot: [] for row in rows}
        return state

    def draft(self, state: _State, rows: Sequence[OutputRow]) -> Draft:
        for row in rows:
            state.unread_states[row.slot].append(row.states)
        if not (depth := min(self._model.config.block_size, max(row.limit for row in rows))):
            return Draft.from_lists([[] for _ in rows])
        rows = self._caught_up(state, rows)
        ahead = self._look_ahead(state, rows, depth)
        for row in rows:
            state.head.follow(row.slot, _new_tokens(row))
        slots, trees = [row.slot for row in rows], [Tree(row) for row in rows]
        parents = None
        for place in range(depth):
            if not (recent := [recent_tokens(tip.history) for tree in trees for tip in tree.tips]):
                break
            counts = [len(tree.tips) for tree in trees]
            tips = Tips(slots, counts, recent, parents)
            probabilities, tokens = state.head.guess(tips, ahead[:, place], _MOST_CHILDREN)
            guesses = map(_guess, tokens.tolist(), probabilities.tolist())
            parents = [
                first + parent
                for tree, count, first in zip(trees, counts, accumulate([0, *counts]), strict=False)
                for parent in tree.grow(list(islice(guesses, count)))
            ]
        return Tree.as_draft(trees)

    def static(self) -> StaticAttachedDrafter:
        return StaticAttachedDrafter(
            self._model, self._embedding, self._frequent, self._read_source
        )

    def _caught_up(self, state: _State, rows: Sequence[OutputRow]) -> list[OutputRow]:
        """The rows with all their unread states, so that a pause in drafting costs nothing."""
        unread = state.unread_sources
        if sources := [unread.pop(row.slot) for row in rows if row.slot in unread]:
            state.cache.open([row.slot for row in sources], [len(row.tokens) for row in sources])
        for source in sources:
            state.head.start(source.slot, self._read_source(state.cache, source))
        whole = [replace(row, states=torch.cat(state.unread_states[row.slot])) for row in rows]
        state.unread_states |= {row.slot: [] for row in rows}
        return whole

    def _read_source(self, cache: KVCache, row: SourceRow) -> Offers:
        model, ids = self._model, self._target_ids
        tokens = self._tensor(row.tokens if ids is None else [ids[t] for t in row.tokens])
        encoded = row.states.float()
        glosses = model.glosses(self._gloss_logits, encoded)
        layout = Ragged([len(tokens)], self._device)
        attended, offers = model.read_sources(self._embedding, tokens, encoded, glosses, layout)
        for layer, memory in enumerate(attended):
            cache.store_sources(layer, [row.slot], [len(memory)], memory)
        return offers

    def _look_ahead(self, state: _State, rows: Sequence[OutputRow], depth: int) -> Tensor:
        """Cache the new tokens, and run the newest one's queries: [rows, depth, width]."""
        model, cache = self._model, state.cache
        new, chosen_by = [], []
        for row in rows:
            is_first = not cache.lengths[row.slot]  # no state chose the start token
            new.append([NO_TOKEN] * is_first + _new_tokens(row))
            chosen_by.append(F.pad(row.states, (0, 0, is_first, 0)))
        # To the layers, a row is a causal chain: its new tokens, then the newest again and again.
        blocks, anchors, places = [], [], []
        wanted: list[int] = []
        for row, tokens, end in zip(rows, new, accumulate(map(len, new)), strict=True):
            blocks.append(Block.chain(row.slot, tokens + tokens[-1:] * (depth - 1)))
            anchors += [*range(end - len(tokens), end - 1), *[end - 1] * depth]
            places += [*[0] * (len(tokens) - 1), *range(depth)]
            wanted += range(len(places) - depth, len(places))

        ids, positions = (t.to(self._device) for t in tokens_and_positions(blocks, cache.lengths))
        anchored = model.anchors(
            torch.cat(chosen_by)[anchors].float(),
            model.embed(self._embedding, ids),
            ids != NO_TOKEN,
        )
        if self._native:
            queries = model.queries(anchored, self._tensor(places), positions)
            states = self._native.decode(queries, cache, blocks)
        else:
            inputs = PassInputs(blocks, cache.lengths, self._device)
            padded = inputs.layout.pad(positions)
            bias = model.attention_bias(inputs.visible, padded, inputs.key_positions)
            context = cache.context(inputs, bias)
            states = model.look_ahead(anchored, self._tensor(places), positions, context)
        for row, tokens in zip(rows, new, strict=True):
            cache.keep(row.slot, range(len(tokens)))
        return states[wanted].unflatten(0, (len(rows), depth))

    def _tensor(self, values: Sequence) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self._device)


def _new_tokens(row: OutputRow) -> list[int]:
    return row.tokens[len(row.tokens) - len(row.states) :]


def _guess(tokens: list[int], probabilities: list[float]) -> dict[int, float]:
    # A column that repeats a token has probability 0.
    return {token: p for token, p in zip(tokens, probabilities, strict=True) if p > 0}
