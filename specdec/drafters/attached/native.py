"""The attached drafter in C: one call reads a source (source.h), and one drafts (drafter.h)."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from specdec.decoding.drafting import Proposer, Row
from specdec.decoding.request import Request, shared_length
from specdec.drafters.attached.weights import AttachedWeights
from specdec.drafters.native import NativeDrafts
from specdec.kernels.bindings import (
    Fields,
    Library,
    Pointer,
    array_of,
    buffer,
    call,
    integers,
    struct,
)
from specdec.model.blocks import Block
from specdec.model.native import embedding_fields, key_value_matrices
from specdec.model.runners import NativeRunner, norm_fields, sublayer_fields
from specdec.model.transformer import Stack


def weights_struct(weights: Any, verifier_decoder: Stack) -> Pointer:
    """An `Attached` for the C code, from `AttachedWeights`."""
    model, pointer, config = weights.model, weights.model.pointer, weights.model.config
    forward = model.feed_forward
    return struct(
        "Attached",
        embedding=embedding_fields(verifier_decoder),
        stack=weights.runner.stack,
        key_values=key_value_matrices(model.layers),
        frequent=buffer(model.vocabulary),
        frequent_biases=buffer(model.vocabulary_bias),
        places=buffer(model.places.weight),
        rates=buffer(weights.sinusoid_rates),
        bigrams=buffer(model.bigrams),
        bigram_count=config.bigrams,
        block_size=config.block_size,
        ranks=1 + config.glosses,
        width=config.width,
        encoder_input=_standardizing_fields(model.encoder_input),
        decoder_input=_standardizing_fields(model.decoder_input),
        token_input=_standardizing_fields(model.token_input),
        token_output=_standardizing_fields(model.token_output),
        shortlist=weights.shortlist_logits.matrix,
        gloss_input=model.gloss_input.matrix,
        key=pointer.key.matrix,
        recent_input=model.recent_input.matrix,
        query=pointer.query.matrix,
        coverage_weights=pointer.trail_weights.matrix,
        read=pointer.out.matrix,
        rank_weights=pointer.rank_weights.matrix,
        vocabulary=weights.vocabulary_logits.matrix,
        source_norm=norm_fields(model.source_norm),
        pointer_norm=norm_fields(pointer.norm),
        final_norm=norm_fields(model.final_norm),
        feed_forward=sublayer_fields(model.feed_forward_norm, forward.up, forward.down),
    )


def _standardizing_fields(projection: Any) -> Fields:
    mean, deviation = buffer(projection.mean), buffer(projection.deviation)
    return {"mean": mean, "deviation": deviation, "linear": projection.linear.matrix}


class NativeAttachedDrafter(Proposer):
    def __init__(self, library: Library, weights: AttachedWeights, native: Pointer) -> None:
        """`native` is from `weights_struct`."""
        self._library, self._weights, self._native = library, weights, native
        self._drafts = NativeDrafts(library.draft_attached)
        stack = weights.model.config.stack
        assert isinstance(weights.runner, NativeRunner)
        self._cache = weights.runner.new_cache(stack)
        # This cache is too small to gain from float16, which would change some drafts.
        self._cache.target_dtype = torch.float32
        # By slot: the tokens whose anchors it holds. Its candidates are in `cache.encoded`.
        self._tokens: dict[int, list[int]] = {}
        self._new_slots: set[int] = set()

    def start(self, rows: Sequence[Row]) -> None:
        self._cache.open([row.slot for row in rows], [len(row.request.source) for row in rows])
        for row in rows:
            self._fill_slot(row)
            self._new_slots.add(row.slot)

    def draft(self, rows: Sequence[Row]) -> list[Block]:
        cache, anchors = self._cache, []
        cache.reserve({row.slot: len(row.tokens) + self._native.block_size for row in rows})
        for row in rows:
            slot, tokens, cached = row.slot, row.tokens, cache.lengths[row.slot]
            anchors.append(
                {
                    "memory": buffer(cache.encoded[slot][1]),
                    "cached": cached,
                    "states": buffer(row.last_states(len(tokens) - max(cached, 1)).contiguous()),
                    "covered": 0 if slot in self._new_slots else cached,
                }
            )
            cache.lengths[slot], self._tokens[slot] = len(tokens), tokens.copy()
            self._new_slots.discard(slot)
        return self._drafts.blocks(rows, self._native, cache.native(), array_of("Anchors", anchors))

    def _fill_slot(self, row: Row) -> None:
        """Reuse what the cache has: beam search starts its slots on one source again and again."""
        cache, slot, source = self._cache, row.slot, tuple(row.request.source)
        holders = [other for other, (held, _) in cache.encoded.items() if held == source]
        if slot in holders:
            cache.lengths[slot] = shared_length([self._tokens[slot], row.tokens[:-1]])
        elif holders:
            cache.share_sources({slot: holders[0]})
            cache.encoded[slot] = source, cache.encoded[slot][1].clone()  # for its own coverage
        else:
            cache.encoded[slot] = source, self._read_source(slot, row.request)

    def _read_source(self, slot: int, request: Request) -> Tensor:
        tokens = integers(self._weights.source_of(request))
        self._cache.make_room([slot])
        length = self._library.memory_length(self._native, tokens.length)
        memory = torch.empty(length, dtype=torch.int64)
        buffers = tokens, buffer(request.encoder_states), buffer(memory)
        call(self._library.read_source, self._native, self._cache.native(), slot, *buffers)
        return memory
