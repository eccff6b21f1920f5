"""The native step: one call to the C code verifies, accepts and commits. See csrc/round.h."""

import time
from collections.abc import Hashable, Sequence
from functools import lru_cache

import torch
from torch import Tensor

from specdec.decoding.acceptance import AcceptanceRule, Relaxed, Sampling, Strict
from specdec.decoding.drafting import Row, Workspace
from specdec.decoding.members import BatchDrafter, Members
from specdec.decoding.packing import check_rules, request_list
from specdec.decoding.request import Request
from specdec.decoding.step import Accepted, PassReport, Plan
from specdec.kernels.bindings import (
    C,
    Fields,
    Pointer,
    array_of,
    buffer,
    call,
    integers,
    struct,
    zeros,
)
from specdec.model.blocks import Block
from specdec.model.native_cache import NativeCache
from specdec.model.recording import Graphs


class NativeStep:
    """Takes any drafter. Requests share the pass, whatever their rules."""

    def __init__(self, members: Members, graphs: Graphs) -> None:
        self.model = model = members.model
        cache = model.new_cache()
        assert model.native
        assert isinstance(cache, NativeCache)
        self.cache, self._native = cache, model.native
        self.drafter = BatchDrafter(members, Workspace(self.cache, graphs))
        # Allocating the results for each pass would take a few microseconds.
        self._results_for = lru_cache(maxsize=16)(_new_results)

    @staticmethod
    def batch_key(request: Request) -> Hashable:
        return None

    def start(self, requests: Sequence[Request]) -> None:
        for request in requests:
            check_rules(request.rules, self.model.config.decoder)
        self.drafter.forget([request.slot for request in requests])

    def run(self, plan: Plan) -> PassReport:
        began, members = time.perf_counter(), self.drafter.members
        blocks = self.drafter.blocks(plan)
        most_passes = 1 if members.sees_every_pass else plan.plain_passes
        drafted = time.perf_counter()
        states, results = self.verify(plan.rows, blocks, most_passes)
        verified = time.perf_counter()

        tokens = sum(len(block.tokens) for block in blocks)
        passes = len(results[0].path) if tokens == len(blocks) else 1
        for row, block, accepted in zip(plan.rows, blocks, results, strict=True):
            if row.request.settings.traces:
                row.request.trace.append(accepted.traced(block))
            accepted.add_to(row.request, states, members.reads_states, passes)
        counts = [len(accepted.path) - passes for accepted in results]
        path_probs = [block.path_probs[1:] for block in blocks]
        seconds, other = (drafted - began, verified - drafted), time.perf_counter() - verified
        return PassReport(path_probs, counts, tokens, *seconds, passes, other)

    def verify(
        self, rows: Sequence[Row], blocks: list[Block], most_passes: int = 1
    ) -> tuple[Tensor, list[Accepted]]:
        """The [passes * tokens, width] states, and what the passes add to each request.

        With no drafts, it goes on for up to `most_passes`, and stops when an output ends.
        """
        sizes = [len(block.tokens) for block in blocks]
        if (tokens := sum(sizes)) > len(blocks):
            most_passes = 1
        cache, count, native = self.cache, len(blocks), self._native
        room = max(most_passes, *sizes)
        cache.reserve({row.slot: len(row.tokens) - 1 + room for row in rows})
        states = torch.empty(most_passes * tokens, self.model.config.width, dtype=torch.float32)
        outputs, (steps, added, log_probs, counts) = self._results_for(count, room)
        call(
            native.library.verify,
            native.decoder,
            cache.native(),
            request_list(rows),
            array_of("Block", list(map(_block_fields, rows, blocks))),
            most_passes,
            buffer(states),
            outputs,
        )

        results: list[Accepted] = []
        first = 0
        for index, (row, size) in enumerate(zip(rows, sizes, strict=True)):
            start, end = index * room, index * room + counts[index]
            path = [step - first for step in steps[start:end]]
            made = slice(start, end - (added[end - 1] == C.NO_TOKEN))
            new = list(added[made])
            # The commit has moved a draft's accepted states together.
            stride = tokens if most_passes > 1 else 1
            own_rows = slice(first, first + len(new) * stride, stride)
            results.append(Accepted(path, new, list(log_probs[made]), own_rows))
            cache.lengths[row.slot] += len(path)
            first += size
        return states, results


def _block_fields(row: Row, block: Block) -> Fields:
    settings = row.request.settings
    fields = {
        "tokens": integers(block.tokens),
        "parents": integers(block.parents),
        "acceptance": _acceptance_struct(settings.acceptance, settings.log_prob_temperature),
    }
    if stated := block.distributions:
        lent = [
            buffer(stated[index].to("cpu", torch.float32).contiguous() if index in stated else None)
            for index in range(len(block.tokens))
        ]
        fields |= {"distributions": array_of("FloatBuffer", lent), "passes": row.request.passes}
    return fields


def _new_results(count: int, room: int) -> tuple[Pointer, list[Pointer]]:
    """An `Accepted` for the C code, and its arrays."""
    arrays = {
        "rows": zeros("int64_t", count * room),
        "tokens": zeros("int64_t", count * room),
        "log_probs": zeros("float", count * room),
        "counts": zeros("int64_t", count),
    }
    return struct("Accepted", **arrays, room=room), [each.data for each in arrays.values()]


@lru_cache(maxsize=256)
def _acceptance_struct(rule: AcceptanceRule, log_prob_temperature: float) -> Pointer:
    assert type(rule) in (Strict, Relaxed, Sampling), "the C code has only these rules"
    fields = {"beta": 1} | vars(rule)
    return struct("Acceptance", **fields, log_prob_temperature=log_prob_temperature)
