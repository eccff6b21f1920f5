"""The attached drafter in C: one call reads a source (source.h), and one drafts (drafter.h)."""

import ctypes
from array import array
from collections.abc import Sequence
from struct import Struct
from typing import Any

import torch
from torch import Tensor

from specdec.decoding.drafting import Proposer
from specdec.decoding.request import Request, shared_length
from specdec.drafters.attached.drafter import AttachedWeights
from specdec.drafters.trees import native_drafts
from specdec.kernels.bindings import Embedding, Int, Matrix, Norm, Pointer, Sublayer, call, fields
from specdec.model.blocks import Block
from specdec.model.native import key_value_matrices, source_pass

_ANCHORS = Struct("PqPq")


class _Standardizing(ctypes.Structure):
    _fields_ = fields((Pointer, "mean deviation"), (Matrix, "linear"))

    @classmethod
    def of(cls, projection: Any) -> "_Standardizing":
        statistics = projection.mean.data_ptr(), projection.deviation.data_ptr()
        return cls(*statistics, projection.linear.matrix)


class NativeWeights(ctypes.Structure):
    """Mirrors `Attached` in source.h."""

    _fields_ = fields(
        (Embedding, "embedding"),
        (Pointer, "stack key_values frequent frequent_biases places rates bigrams"),
        (Int, "bigram_count block_size ranks width widest"),
        (_Standardizing, "encoder_input decoder_input token_input token_output"),
        (Matrix, "shortlist gloss_input key recent_input query coverage_weights read"),
        (Matrix, "rank_weights vocabulary"),
        (Norm, "source_norm pointer_norm final_norm"),
        (Sublayer, "feed_forward"),
    )

    def __init__(self, weights: AttachedWeights, embedding: Embedding) -> None:
        """`embedding` is the verifier's."""
        packed: Any = weights
        model, pointer, config = packed.model, packed.model.pointer, weights.model.config
        key_values, rates = key_value_matrices(model.layers), model.sinusoid_rates()
        self.weights, self.library, self._kept = weights, pointer.key.library, (key_values, rates)
        tables = model.vocabulary, model.vocabulary_bias, model.places.weight, rates
        projections = model.encoder_input, model.decoder_input, model.token_input
        linears = [model.gloss_input, pointer.key, model.recent_input, pointer.query]
        linears += [pointer.trail_weights, pointer.out, pointer.rank_weights]
        matrices = [*key_values, *(each.matrix for each in linears)]
        sizes = [max(matrix.inputs, matrix.outputs) for matrix in matrices]
        super().__init__(
            embedding,
            packed.runner.address,
            ctypes.addressof(key_values),
            *(table.data_ptr() for table in tables),
            model.bigrams.data_ptr() if config.bigrams else None,
            *(config.bigrams, config.block_size, 1 + config.glosses, config.width),
            max(*sizes, config.verifier_width, config.feed_forward_width),
            *map(_Standardizing.of, (*projections, model.token_output)),
            *(
                each.matrix
                for each in (packed.shortlist_logits, *linears, packed.vocabulary_logits)
            ),
            *map(Norm.of, (model.source_norm, pointer.norm, model.final_norm)),
            Sublayer.of(model.feed_forward_norm, model.feed_forward.up, model.feed_forward.down),
        )


class NativeAttachedDrafter(Proposer):
    reads_states = True

    def __init__(self, native: NativeWeights) -> None:
        self._native, self._library, weights = native, native.library, native.weights
        stack = weights.model.config.stack
        self._cache = weights.runner.new_cache(stack, torch.float32, weights.device)
        # By slot: the tokens whose anchors it holds. Its candidates are in `cache.encoded`.
        self._tokens: dict[int, list[int]] = {}
        # A source is read at its first draft, so a request that never drafts costs nothing.
        self._unread_slots: set[int] = set()

    def start(self, requests: Sequence[Request]) -> None:
        self._unread_slots.update(request.slot for request in requests)

    def draft(self, requests: Sequence[Request]) -> list[Block]:
        return native_drafts(requests, self._draft)

    def _draft(self, requests: list[Request], *packed: object) -> None:
        cache = self._cache
        if new := [request for request in requests if request.slot in self._unread_slots]:
            cache.open([r.slot for r in new], [len(r.source) for r in new])
            for request in new:
                self._fill_slot(request)
        cache.reserve(max(len(request.tokens) for request in requests) + self._native.block_size)
        states, anchors = [], []
        for request in requests:
            slot, tokens = request.slot, request.tokens
            cached, candidates = cache.lengths[slot], cache.encoded[slot][1].data_ptr()
            covered = 0 if slot in self._unread_slots else cached
            states.append(request.last_states(len(tokens) - max(cached, 1)).contiguous())
            anchors.append(_ANCHORS.pack(candidates, cached, states[-1].data_ptr(), covered))
            cache.lengths[slot], self._tokens[slot] = len(tokens), tokens.copy()
            self._unread_slots.discard(slot)
        weights, stores = ctypes.byref(self._native), cache.native_stores()
        call(self._library.draft_attached, weights, stores, b"".join(anchors), *packed)

    def _fill_slot(self, request: Request) -> None:
        """Reuse what the cache has: beam search starts its slots on one source again and again."""
        cache, slot, source = self._cache, request.slot, tuple(request.source)
        holders = [other for other, (held, _) in cache.encoded.items() if held == source]
        if slot in holders:
            cache.lengths[slot] = shared_length([self._tokens[slot], request.tokens[:-1]])
        elif holders:
            cache.share_sources({slot: holders[0]})
            cache.encoded[slot] = source, cache.encoded[slot][1].clone()  # for its own coverage
        else:
            cache.encoded[slot] = source, self._read_source(request)

    def _read_source(self, request: Request) -> Tensor:
        weights, packed = ctypes.byref(self._native), self._native.weights
        last = len(packed.embedding) - 1  # the encoder's table may be the larger
        tokens = array("q", [min(token, last) for token in request.source_as(packed.target_ids)])
        size = self._library.candidates_bytes(weights, len(tokens))
        candidates = torch.empty(size, dtype=torch.uint8)
        inputs = source_pass(self._cache, [request.slot], [len(tokens)])
        given = tokens.buffer_info()[0], request.encoder_states.data_ptr(), candidates.data_ptr()
        call(self._library.read_source, weights, inputs, *given)
        return candidates
