"""Draft a tree with the attached drafter in PyTorch. native.py does so in C."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from specdec.decoding.drafting import Row, Workspace
from specdec.decoding.tensor_blocks import PaddedDraft
from specdec.decoding.tensor_drafting import Histories, RowTensors, TensorProposer, slots_of
from specdec.drafters.attached.model import recent_tokens
from specdec.drafters.attached.operations import Copying, anchor_inputs, cover, guess, point
from specdec.drafters.attached.pointer_generator import ExtendedVocabulary
from specdec.drafters.attached.weights import AttachedWeights
from specdec.drafters.tensor_tree import MOST_GUESSES, TensorTree, bare_roots
from specdec.model.blocks import on_host
from specdec.model.layers import add_norm
from specdec.model.passes import Pass, Sources, source_groups
from specdec.model.runners import TorchRunner

# A graph cannot stop early. On newstest2013, this depth takes fewer launches a token than 6 does.
_RECORDED_DEPTH = 7


class AttachedDrafter(TensorProposer):
    def __init__(self, weights: AttachedWeights, workspace: Workspace) -> None:
        self._weights, self._model, self._graphs = weights, weights.model, workspace.graphs
        self._cache = workspace.graphs.new_cache(weights.model.config.stack, torch.float32)
        self._copying = Copying.empty(weights.model)
        # By slot: which of its two coverages is up to date. A draft writes the other.
        self._sides: dict[int, int] = defaultdict(int)

    @property
    def stores(self) -> tuple:
        return self._weights, self._cache, self._copying

    def start(self, rows: Sequence[Row]) -> None:
        cache, graphs, by_slot = self._cache, self._graphs, {row.slot: row for row in rows}
        sources = {row.slot: self._weights.source_of(row.request) for row in rows}
        cache.open(list(sources), list(map(len, sources.values())))
        self._copying = self._copying.resized(cache.source.shape[1], cache.source.shape[4])
        for slots, group in source_groups(sources, graphs):
            # A padded group repeats its first source.
            slots += slots[:1] * (len(group.sizes) - len(slots))
            states = graphs.joined([by_slot[s].request.encoder_states for s in slots], group.sizes)
            graphs.run("read", self._read_sources, group, states)

    def _read_sources(self, sources: Sources, encoder_states: Tensor) -> None:
        model, weights, layout = self._model, self._weights, sources.layout
        encoded = encoder_states.float()
        shortlist = model.shortlist(weights.shortlist_logits, encoded)
        memories, candidates = model.read_sources(
            weights.embedding, sources.tokens, encoded, shortlist, layout, for_drafting=True
        )
        self._cache.store_sources(memories, sources.slots, layout)
        extended = ExtendedVocabulary.of(model.vocabulary, candidates)
        self._copying.store(sources.slots, sources.lengths, candidates, extended)

    def prepare(self, rows: Sequence[Row], histories: Histories) -> tuple:
        cache, graphs, deepest = self._cache, self._graphs, self._model.config.block_size
        deepest = min(deepest, _RECORDED_DEPTH) if graphs.records else deepest
        tensors = RowTensors.of(rows, graphs, deepest)
        # A row reads its new anchors, and the newest again at each further depth.
        unread = {row.slot: len(row.tokens) - cache.lengths[row.slot] for row in rows}
        repeats = tensors.depth - 1
        # A pass adds at most one more token than the depth, so one graph serves after any pass.
        least = 1 + tensors.depth if graphs.records else 0
        extent = cache.extent({slot: max(count, least) + repeats for slot, count in unread.items()})
        inputs, slots = Pass.chains(extent, cache), slots_of(rows, graphs)
        firsts = zip(slots, accumulate(extent.sizes, initial=0), strict=False)
        newest = on_host([first + unread.get(slot, 1) - 1 for slot, first in firsts])
        sides = on_host([self._sides[slot] for slot in slots])
        recent = on_host(extent.rows({row.slot: recent_tokens(row.tokens) for row in rows}))
        for row in rows:
            cache.lengths[row.slot] = len(row.tokens)
            self._sides[row.slot] ^= 1
        most_unread = max(extent.sizes) - repeats
        return tensors, bare_roots(tensors), inputs, most_unread, newest, sides, recent

    def draft(
        self,
        histories: Histories,
        rows: RowTensors,
        roots: PaddedDraft,
        inputs: Pass,
        most_unread: int,
        newest: Tensor,
        sides: Tensor,
        recent: Tensor,
    ) -> PaddedDraft:
        """newest: [rows], where each row's newest anchor is among the backbone's states."""
        model, weights, runner = self._model, self._weights, self._weights.runner
        assert isinstance(runner, TorchRunner)
        tokens, states = (store[rows.slots] for store in histories.stores)
        context = inputs.context(self._cache, runner.bias)
        layout = context.mask.layout
        standardized, queries = anchor_inputs(weights, tokens, states, inputs.starts, rows, layout)
        hidden = runner.run((queries, model.decoder_input.linear(standardized)), context)

        copying = self._copying.part(rows.slots, inputs.extent.source)
        coverage = cover(copying, sides, tokens, inputs.starts, rows.lengths, most_unread)
        tree = TensorTree(roots, rows, histories, self._graphs)
        while True:
            frontier = tree.frontier
            head, normed, log_probs, recent, coverage = point(
                weights, hidden, newest, tree.depth, frontier, recent, coverage, copying
            )
            _, final = add_norm(head, model.feed_forward(normed), model.final_norm)
            logits = weights.vocabulary_logits(final)
            guesses = guess(
                weights, final, logits, log_probs, copying, frontier.layout, MOST_GUESSES
            )
            if not tree.grow(*guesses):
                return tree.draft()
