"""The native step: one call to the C code verifies, accepts and commits. See csrc/round.h."""

import time
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import ClassVar

import torch
from torch import Tensor

from specdec.decoding.acceptance import Relaxed, Strict
from specdec.decoding.drafting import Row, RowTensors, Workspace
from specdec.decoding.members import BatchDrafter, Members
from specdec.decoding.packing import check_rules, request_list
from specdec.decoding.request import Request, Settings
from specdec.decoding.step import Accepted, PassReport, Plan
from specdec.decoding.verification import Judge, Trees, read_summary
from specdec.kernels.bindings import C, Pointer, array_of, buffer, call, integers, struct, zeros
from specdec.model.blocks import Block, Ragged
from specdec.model.recording import Graphs

# With this beta and tau, the C code only gives the request's logits, for a `Judge`.
_LEFT_TO_PYTHON = 0, 0.0


class NativeStep:
    """Takes any drafter. Sampled requests share the pass, but their draws are made in Python."""

    is_reusable: ClassVar[bool] = False

    def __init__(self, members: Members, graphs: Graphs) -> None:
        self.model = model = members.model
        assert model.native
        self.cache, self._graphs = model.new_cache(), graphs
        self.drafter = BatchDrafter(members, Workspace(self.cache, graphs))
        self._native, self._vocab_size = model.native, model.config.decoder.vocab_size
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
        rules = [_beta_and_tau(row.request.settings) for row in rows]
        sizes = [len(block.tokens) for block in blocks]
        if (tokens := sum(sizes)) > len(blocks) or _LEFT_TO_PYTHON in rules:
            most_passes = 1
        cache, count, native = self.cache, len(blocks), self._native
        room = max(most_passes, *sizes)
        cache.reserve(max(len(row.tokens) for row in rows) - 1 + room)
        trees = [
            {"tokens": integers(b.tokens), "parents": integers(b.parents), "beta": beta, "tau": tau}
            for b, (beta, tau) in zip(blocks, rules, strict=True)
        ]
        states = torch.empty(most_passes * tokens, self.model.config.width, dtype=torch.float32)
        logits = None
        if _LEFT_TO_PYTHON in rules:
            logits = states.new_empty(tokens, self._vocab_size + -self._vocab_size % C.CHUNK)
        outputs, (steps, added, log_probs, counts) = self._results_for(count, room)
        call(
            native.library.verify,
            native.decoder,
            cache.native(),
            request_list(rows),
            array_of("Block", trees),
            most_passes,
            buffer(states),
            buffer(logits),
            outputs,
        )

        results: list[Accepted] = []
        first = 0
        for is_left, group in groupby(range(count), key=lambda i: not counts[i] and _key(rows[i])):
            if is_left:
                assert logits is not None
                own = [(rows[index], blocks[index]) for index in group]
                results += self._judged(logits, own, first)
                first = sum(sizes[: len(results)])
                continue
            for index in group:
                start, end = index * room, index * room + counts[index]
                path = [step - first for step in steps[start:end]]
                made = slice(start, end - (added[end - 1] == C.NO_TOKEN))
                new = list(added[made])
                # The commit has moved a draft's accepted states together.
                stride = tokens if most_passes > 1 else 1
                own_rows = slice(first, first + len(new) * stride, stride)
                results.append(Accepted(path, new, list(log_probs[made]), own_rows))
                cache.lengths[rows[index].slot] += len(path)
                first += sizes[index]
        return states, results

    def _judged(self, logits: Tensor, own: list[tuple[Row, Block]], first: int) -> list[Accepted]:
        """Accept in PyTorch, and commit. The blocks begin at row `first` of the padded logits."""
        (rows, blocks), graphs = zip(*own, strict=True), self._graphs
        sizes = [len(block.tokens) for block in blocks]
        verdicts = Judge.of(rows[0].request, graphs.device).verdicts(
            logits[first : first + sum(sizes), : self._vocab_size],
            Ragged(sizes, graphs.device),
            Trees.of(blocks, max(sizes), graphs.device),
            RowTensors.of(rows, max(sizes), graphs),
            graphs,
            [(row.request, block) for row, block in own],
        )
        results = []
        for row, size, summary in zip(rows, sizes, verdicts.summary.tolist(), strict=True):
            path, tokens, log_probs, _ = read_summary(summary, 0, row.request)
            self.cache.keep(row.slot, path)
            results.append(
                Accepted(path, tokens, log_probs, [first + i for i in path[: len(tokens)]])
            )
            first += size
        return results


def _key(row: Row) -> Hashable:
    return Judge.key(row.request)


def _new_results(count: int, room: int) -> tuple[Pointer, list[Pointer]]:
    """An `Accepted` for the C code, and its arrays."""
    arrays = {
        "rows": zeros("int64_t", count * room),
        "tokens": zeros("int64_t", count * room),
        "log_probs": zeros("float", count * room),
        "counts": zeros("int64_t", count),
    }
    return struct("Accepted", **arrays, room=room), [each.data for each in arrays.values()]


def _beta_and_tau(settings: Settings) -> tuple[int, float]:
    rule = settings.acceptance
    if settings.log_prob_temperature != 1:
        return _LEFT_TO_PYTHON
    if isinstance(rule, Strict):
        return 1, 0.0
    return (rule.beta, rule.tau) if isinstance(rule, Relaxed) else _LEFT_TO_PYTHON
