"""Draft a whole block in one pass of the independent drafter. native.py does so in C."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from specdec.decoding.drafting import Description, NewProposer, Row
from specdec.decoding.ranking import top_k
from specdec.decoding.request import Request
from specdec.decoding.tensor_blocks import PaddedDraft
from specdec.decoding.tensor_drafting import Histories, RowTensors, TensorProposer, slots_of
from specdec.decoding.tensor_rules import ruled_scores
from specdec.drafters.independent.checkpoint import SpecDrafterCheckpoint
from specdec.drafters.independent.model import SpecDrafter
from specdec.drafters.independent.native import NativeIndependentDrafter, weights_struct
from specdec.drafters.independent.subclassed import SubclassDrafter
from specdec.drafters.tensor_tree import MOST_GUESSES, TensorTree, bare_roots
from specdec.kernels.fusion import fused
from specdec.model.blocks import Ragged, on_host, to_device
from specdec.model.passes import Sources, source_groups
from specdec.model.recording import Graphs
from specdec.model.transformer import EncoderDecoder

_MASK = -1
_SHORTEST_GRAPH_INPUT = 32


def independent_drafter(name: str, checkpoint: SpecDrafterCheckpoint) -> Description:
    def load(verifier: EncoderDecoder) -> NewProposer:
        model = checkpoint.load_model(verifier.backend)
        if type(model) is not SpecDrafter:
            return lambda _: SubclassDrafter(model)
        if not verifier.native:
            return lambda workspace: IndependentDrafter(model, workspace.graphs)
        weights = weights_struct(model)
        return lambda _: NativeIndependentDrafter(model, weights)

    config = checkpoint.config.model
    # Its keys and values, and those of the soft copy.
    values = config.decoder.cached_values + 2 * config.width
    return Description(
        name,
        load,
        max_block_size=checkpoint.config.block_size,
        token_bytes=lambda verifier: values * verifier.dtype.itemsize,
    )


class IndependentDrafter(TensorProposer):
    def __init__(self, model: SpecDrafter, graphs: Graphs) -> None:
        self._model, self._graphs, stack = model, graphs, model.config.model.decoder
        # Only its sources are cached. The soft copy's keys and values lie there as one more layer.
        layers = stack.layers + model.config.copies_source
        self._cache = graphs.new_cache(replace(stack, layers=layers), model.decoder.dtype)

    @property
    def stores(self) -> tuple:
        return self._model, self._cache

    def start(self, rows: Sequence[Row]) -> None:
        longest = self._model.config.model.encoder.max_positions
        self._cache.load({r.slot: tuple(r.request.source[:longest]) for r in rows}, self._store)

    def _store(self, sources: Mapping[int, tuple[int, ...]]) -> dict[int, Tensor]:
        longest = self._model.config.model.encoder.max_positions
        for _, group in source_groups(sources, self._graphs, longest):
            self._graphs.run("read", self._read_sources, group)
        return dict.fromkeys(sources, torch.empty(0))

    def _read_sources(self, sources: Sources) -> None:
        layout = sources.layout
        memories, copied = self._model.memories(sources.tokens, layout)
        if self._model.config.copies_source:
            memories.append(copied.view_as(memories[0]))
        self._cache.store_sources(memories, sources.slots, layout)

    def most_tokens(self, row: Row) -> int:
        masks = self._model.mask_count(row.tokens)
        return row.limit if masks == self._model.config.block_size else masks

    def prepare(self, rows: Sequence[Row], histories: Histories) -> tuple:
        model, graphs, slots = self._model, self._graphs, slots_of(rows, self._graphs)
        tensors = RowTensors.of(rows, graphs, model.config.block_size)
        # The model always gets as many masks as it was trained with, even for a shorter draft.
        known = {row.slot: len(row.tokens) - 1 for row in rows}
        totals = {row.slot: known[row.slot] + model.mask_count(row.tokens) for row in rows}
        idle_length = 1 if graphs.records else 0
        lengths = sizes = [totals.get(slot, idle_length) for slot in slots]
        if graphs.records:
            width = min(graphs.size(max(lengths), _SHORTEST_GRAPH_INPUT), model.max_positions)
            sizes = [width] * len(slots)
        histories.reserve(slots.stop, 1 + max(sizes))
        # [rows, depth]: where the first masks are among the flat states.
        places = [
            [
                first + min(known.get(slot, 0) + depth, max(size - 1, 0))
                for depth in range(tensors.depth)
            ]
            for slot, size, first in zip(slots, sizes, accumulate(sizes, initial=0), strict=False)
        ]
        extent = self._cache.extent(dict.fromkeys(known, 1))
        sources = (
            extent.source,
            on_host(self._cache.lengths_in(extent)[1]) if extent.pads_sources else None,
        )
        roots = bare_roots(tensors) if rows[0].request.settings.allows_trees else None
        real = on_host(lengths) if graphs.records else None
        return tensors, roots, tuple(sizes), real, on_host(places), *sources

    def draft(
        self,
        histories: Histories,
        rows: RowTensors,
        roots: PaddedDraft | None,
        sizes: tuple[int, ...],
        lengths: Tensor | None,
        places: Tensor,
        longest_source: int,
        source_lengths: Tensor | None,
    ) -> PaddedDraft:
        model, device = self._model, self._graphs.device
        layout = Ragged(sizes, device, lengths)
        sources = Ragged([longest_source] * len(sizes), device, source_lengths)
        stored = self._cache.source[:, rows.slots, :, :, :longest_source]
        given = histories.tokens[rows.slots], rows.lengths, layout, stored[-1], sources
        inputs, positions = decoder_inputs(model, *given)
        states = model.run_decoder(inputs, positions, layout, (stored, sources))
        logits = model.logits(states.index_select(0, places.view(-1)))
        guesses = top_k(logits, min(MOST_GUESSES, logits.shape[1]) if roots else 1, True)
        probabilities, tokens = (each.unflatten(0, places.shape) for each in guesses)
        if not roots:  # the paper's draft: each mask's top token, whatever the logit rules say
            return PaddedDraft.chains(tokens[..., 0], probabilities[..., 0])
        # No mask sees another's token, so all nodes of one depth have the same guesses.
        tree = TensorTree(roots, rows, histories, self._graphs)
        while tree.grow(probabilities[:, tree.depth], tokens[:, tree.depth], by_row=True):
            pass
        return tree.draft()


@fused()
def decoder_inputs(
    model: SpecDrafter,
    tokens: Tensor,
    lengths: Tensor,
    layout: Ragged,
    copied: Tensor,
    sources: Ragged,
) -> tuple[Tensor, Tensor]:
    """`SpecDrafter.embed` for the rows' outputs, each with a block of masks after it.

    tokens, lengths: the rows' part of `Histories`, with the start token, which is not read.
    copied: [rows, 2, heads, longest, head_width].
    """
    past_the_end = layout.columns + 1 - lengths[layout.rows]
    masked = (past_the_end >= 0) & (past_the_end < model.config.block_size)
    if model.config.copies_source:
        copied = copied.transpose(2, 3).flatten(3)
    return model.embed(
        layout.unpad(tokens[:, 1 : 1 + layout.shape[1]]), masked, layout, copied, sources
    )


def decode_alone(model: SpecDrafter, requests: Sequence[Request], block_size: int) -> None:
    """Finish the requests with no verifier, by keeping every block whole. This is lossy."""
    sources = [each.source[: model.config.model.encoder.max_positions] for each in requests]
    flat = to_device([token for source in sources for token in source], model.device)
    encoded = model.encode(flat, list(map(len, sources)))
    while rows := [row for row, each in enumerate(requests) if not each.is_finished]:
        going = [requests[row] for row in rows]
        inputs = [each.tokens[1:] + [_MASK] * model.mask_count(each.tokens) for each in going]
        tokens, lengths = (
            to_device([t for own in inputs for t in own], model.device),
            list(map(len, inputs)),
        )
        states = model.decode(encoded.select(rows), tokens, tokens == _MASK, lengths)
        for request, own in zip(going, states.split(lengths), strict=True):
            rules, history, kept = request.rules, list(request.tokens), []
            logits = model.logits(own[len(history) - 1 :][:block_size])
            for guess in logits.float().log_softmax(dim=1).cpu():
                history.append(int(ruled_scores(guess[None], [(rules, history)]).argmax()))
                kept.append(float(guess[history[-1]]))
                if rules.finish_reason(history):
                    break
            request.extend(history[len(request.tokens) :], kept, None)
