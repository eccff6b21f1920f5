"""What a batch costs in memory, and how much of that the engine allows."""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple
from weakref import WeakKeyDictionary

import torch

from specdec.decoding.beam import DRAFTER_SLOTS_A_BEAM
from specdec.decoding.request import Request, Settings
from specdec.engine.costs import LONGEST_DRAFT
from specdec.engine.policy import MOST_ADAPTIVE_TOKENS, drafting_slots
from specdec.kernels.bindings import C
from specdec.model.blocks import bucket
from specdec.model.cache import FIRST_CAPACITY
from specdec.model.transformer import EncoderDecoder

_DEFAULT_BATCH_SIZES = {"cpu": 8, "cuda": 32}
# Past the smallest, a default batch fills whole tiles of the GEMM.
_SMALLEST_NATIVE_BATCH, _LARGEST_NATIVE_BATCH, _TILE_ROWS = 16, 60, 12
_DEFAULT_BATCH_TOKENS = {"cpu": 16384, "cuda": 32768}
# The budget is a KV cache of `batch_tokens` tokens, and this much more.
_CPU_ALLOWANCE, _GPU_ALLOWANCE_SHARE = 512 << 20, 0.25
# How many copies of its logits a pass holds at once. The C code samples in place.
_LOGIT_COPIES, _LOGIT_COPIES_SAMPLING = 3, 8
# Python's objects for one candidate of one beam.
_CANDIDATE_BYTES = 300


class Footprint(NamedTuple):
    """The size of a batch's KV cache. Every slot has room for the longest source and output."""

    slots: int = 0
    source_tokens: int = 0
    output_tokens: int = 0


class Load(NamedTuple):
    """What a batch's requests need in each pass, beside the cache."""

    # Rows of logits for requests whose draft length is their own, and how many others there are.
    greedy_rows: int = 0
    sampled_rows: int = 0
    adaptive_requests: int = 0
    beams: int = 0
    # Whether any of the requests with beams has a block size.
    has_block_size: bool = False

    def plus(self, request: Request) -> "Load":
        settings, rules = request.settings, request.rules
        if settings.beams:
            has_block_size = self.has_block_size or settings.block_size is not None
            return self._replace(beams=settings.beams.size, has_block_size=has_block_size)
        is_own_length = settings.sampling or settings.acceptance.is_lossy
        if settings.block_size is None and not (is_own_length or rules.forced_prefix):
            return self._replace(adaptive_requests=self.adaptive_requests + 1)
        longest = max(settings.block_size or LONGEST_DRAFT, len(rules.forced_prefix))
        rows = 1 + min(longest, rules.max_new_tokens)
        if settings.sampling:
            return self._replace(sampled_rows=self.sampled_rows + rows)
        return self._replace(greedy_rows=self.greedy_rows + rows)

    @classmethod
    def of(cls, requests: Iterable[Request]) -> "Load":
        load = cls()
        for request in requests:
            load = load.plus(request)
        return load


class MemoryBudget:
    """Counts both caches, the drafter's, the beams and the logits. The weights are not in it."""

    def __init__(self, model: EncoderDecoder, drafter_token_bytes: int) -> None:
        self._device_type, config = model.device.type, model.config
        self._token_bytes, self._drafter_token_bytes = model.token_bytes, drafter_token_bytes
        self._state_bytes = config.width * model.dtype.itemsize
        self._logit_bytes = 4 * (config.decoder.vocab_size + config.decoder.feed_forward_width)
        self._sampling_copies = _LOGIT_COPIES if model.native else _LOGIT_COPIES_SAMPLING
        self._source_room = model.new_cache().room_for
        self._rounds_up = model.backend.uses_graphs
        self._default_batch_size = default_batch_size(model)
        # By call: the batch size that it goes on with, after running out of memory.
        self.lowered_batch_sizes: WeakKeyDictionary[Settings, int] = WeakKeyDictionary()
        # The budgets of the other models that share this one, and the lock for admitting requests.
        self.peers: Sequence[MemoryBudget] = ()
        self.lock: AbstractContextManager[object] = nullcontext()
        # For the peers: the bytes that the batches hold, and whether a request waits for more.
        self.held, self.is_short = 0, False
        self._allowance = _CPU_ALLOWANCE
        if self._device_type == "cuda":
            total = torch.cuda.get_device_properties(model.device).total_memory
            self._allowance = int(_GPU_ALLOWANCE_SHARE * total)

    def batch_size(self, settings: Settings) -> int:
        return self.lowered_batch_sizes.get(
            settings, settings.batch_size or self._default_batch_size
        )

    def batch_tokens(self, settings: Settings) -> int:
        return settings.batch_tokens or _DEFAULT_BATCH_TOKENS[self._device_type]

    def limit(self, settings: Settings) -> int:
        """In bytes: the most that all batches may hold once a request with these has joined.

        Models that share a budget have the largest of their budgets in all. A model may use what
        the others leave, but a model that is short of memory is left an equal share.
        """
        total = max(each._limit_alone(settings) for each in (self, *self.peers))
        share = total // (1 + len(self.peers))
        return total - sum(max(peer.held, share * peer.is_short) for peer in self.peers)

    def _limit_alone(self, settings: Settings) -> int:
        return self.batch_tokens(settings) * self._token_bytes + self._allowance

    def cost(self, footprint: Footprint, load: Load) -> int:
        """In bytes."""
        slots, source, output = map(bucket, footprint) if self._rounds_up else footprint
        source = self._source_room(source)
        drafter_slots = slots
        if load.beams:
            served = slots if load.has_block_size else min(slots, drafting_slots(load.beams))
            drafter_slots = served * DRAFTER_SLOTS_A_BEAM * load.beams
        token_bytes = self._token_bytes + self._state_bytes
        caches = slots * (source + output) * token_bytes
        drafted_output = output // (load.beams or 1)
        caches += drafter_slots * (source + drafted_output) * self._drafter_token_bytes

        adaptive = load.adaptive_requests
        rows = min((1 + LONGEST_DRAFT) * adaptive, max(2 * adaptive, MOST_ADAPTIVE_TOKENS))
        rows += min((1 + LONGEST_DRAFT) * slots * load.beams, C.NODES_AT_ONCE)
        # Padding a batch and its blocks to powers of two can double each.
        padding = 4 if self._rounds_up else 1
        rows = _LOGIT_COPIES * (rows + load.greedy_rows) + self._sampling_copies * load.sampled_rows
        logits = padding * rows * self._logit_bytes
        return caches + logits + slots * load.beams**2 * _CANDIDATE_BYTES

    def batch_capacity(self, request: Request) -> int:
        """About how many requests like this one fit in a batch."""
        settings, length = request.settings, max(len(request.source), 1)
        count = max(min(self.batch_size(settings), self.batch_tokens(settings) // length), 1)
        slot_bytes = (length + expected_cells(request)) * self._token_bytes
        return max(min(count, self._limit_alone(settings) // slot_bytes), 1)


def default_batch_size(model: EncoderDecoder) -> int:
    """Large enough that a pass spends its time on arithmetic, and not on reading weights."""
    if not model.native:
        return _DEFAULT_BATCH_SIZES["cuda" if model.backend.is_gpu else "cpu"]
    size = 4 * model.native.balanced_tokens(torch.get_num_threads())
    return min(max(size - size % _TILE_ROWS, _SMALLEST_NATIVE_BATCH), _LARGEST_NATIVE_BATCH)


def expected_cells(request: Request) -> int:
    """How much of the output cache to set aside when a request starts."""
    return bucket(request.expected_cells, FIRST_CAPACITY)


def needed_cells(request: Request) -> int:
    """How much of the output cache a running request may touch in its next pass."""
    settings, room = request.settings, request.rules.max_new_tokens - len(request.tokens)
    draft = min(settings.block_size or LONGEST_DRAFT, room)
    return request.cells + draft + (settings.beams.size if settings.beams else 0)
