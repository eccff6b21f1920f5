"""The PyTorch step. On a GPU, drafting and verifying are a graph each.

A batch's cache, histories and drafts stay on the device. In a pass, the host sends one tensor with
lengths and limits, and waits once, for one tensor with the accepted tokens.
"""

import time
from collections.abc import Hashable, Sequence
from typing import ClassVar

from torch import Tensor

from specdec.decoding.acceptance import Draws
from specdec.decoding.drafting import Row, Workspace
from specdec.decoding.members import BatchDrafter, Deferred, Members
from specdec.decoding.request import Request
from specdec.decoding.step import PassReport, Plan
from specdec.decoding.tensor_blocks import Trees
from specdec.decoding.tensor_rules import FREE, forced_ahead
from specdec.decoding.verification import Judge, accept, read_summary
from specdec.model.blocks import Block, Ragged, on_host
from specdec.model.cache import close_gaps
from specdec.model.cuda import DeviceClock
from specdec.model.passes import Pass
from specdec.model.recording import Graphs


class TorchStep:
    """Takes any drafter and any built-in acceptance rule. It pads only if its `Graphs` records."""

    is_greedy: ClassVar[bool] = True

    def __init__(self, members: Members, graphs: Graphs) -> None:
        self._model, self._graphs = members.model, graphs
        self.cache = graphs.new_cache(self._model.config.decoder, self._model.dtype)
        self.drafter = BatchDrafter(members, Workspace(self.cache, graphs, self.is_greedy))
        self._histories = self.drafter.histories

    @property
    def stores(self) -> tuple:
        return self.cache, self._histories

    @staticmethod
    def batch_key(request: Request) -> Hashable:
        return Judge.key(request), request.settings.block_size, request.settings.keeps_states

    def start(self, requests: Sequence[Request]) -> None:
        self.drafter.forget([request.slot for request in requests])

    def run(self, plan: Plan) -> PassReport:
        began, drafting, rows = time.perf_counter(), DeviceClock(self._model.device), plan.rows
        graphs, histories, first = self._graphs, self._histories, rows[0].request
        judge = Judge.of(first, self._model.device)
        reads_states = self.drafter.members.reads_states or first.settings.keeps_states
        # Where passes are not recorded, histories that nothing reads are not worth their time.
        if keeps_histories := graphs.records or reads_states or judge.rules.reads_history:
            histories.update(rows, with_states=False)

        deferred = self.drafter.defer(rows)
        blocks = self.drafter.blocks(plan, deferred)
        message = self._message(rows, blocks, deferred, judge)
        extent, size = message[0].extent, max(message[0].extent.sizes)
        if keeps_histories:
            histories.reserve(extent.slots.stop, max(len(row.tokens) for row in rows) + size + 1)
        message, arguments = graphs.send((message, deferred and deferred.arguments))
        if deferred:
            self.drafter.fill(message[1], deferred, arguments)
        drafting.mark()
        stated = Draws.stated_by(blocks, extent, graphs) if first.sampler else None
        summary = graphs.run("verify", self._verify, judge, keeps_histories, *message, stated)

        by_row = summary.tolist()  # the one wait for the device
        draft_seconds = drafting.seconds()
        seconds = draft_seconds, time.perf_counter() - began - draft_seconds
        path_probs, counts = [], []
        for row, block in zip(rows, blocks, strict=True):
            request, own = row.request, by_row[row.slot - extent.first]
            accepted = read_summary(own[size:], request)
            if request.settings.traces:
                request.trace.append(accepted.traced(block))
            self.cache.lengths[row.slot] += len(accepted.path)
            if keeps_histories:
                histories.lengths[row.slot] += len(accepted.tokens)
            states = histories.states[row.slot] if reads_states else histories.states
            accepted.add_to(request, states, reads_states)
            path_probs.append([path_prob for path_prob in own[1:size] if path_prob >= 0])
            counts.append(len(accepted.path) - 1)
        return PassReport(path_probs, counts, len(rows) + sum(map(len, path_probs)), *seconds)

    def _message(
        self, rows: list[Row], blocks: list[Block], deferred: Deferred | None, judge: Judge
    ) -> tuple[Pass, Trees, Tensor | None, Draws | None]:
        limits, depth = (deferred.limits, deferred.depth) if deferred else ({}, 0)
        sizes = {block.slot: len(block.tokens) + limits.get(block.slot, 0) for block in blocks}
        extent = self.cache.extent(sizes)
        size, idle = max(extent.sizes), Block.root(0, blocks[0].tokens[0])
        trees = Trees.of(extent.rows({block.slot: block for block in blocks}, idle), extent.sizes)

        ahead = {row.slot: forced_ahead(row.request.rules, len(row.tokens), size) for row in rows}
        forced = None
        # One graph serves all passes in which the rules' kernel runs anyway.
        if judge.rules.needs_forced(ahead.values(), always=self._graphs.records):
            forced = on_host(extent.rows(ahead, [FREE] * size))

        draws = None
        if rows[0].request.sampler:
            vocab_size = self._model.config.decoder.vocab_size
            draws = Draws.of(
                rows, blocks, dict.fromkeys(limits, depth), extent, vocab_size, self._graphs
            )
        return Pass.chains(extent, self.cache), trees, forced, draws

    def _verify(
        self,
        judge: Judge,
        keeps_histories: bool,
        inputs: Pass,
        trees: Trees,
        forced: Tensor | None,
        draws: Draws | None,
        stated: Tensor | None,
    ) -> Tensor:
        """Verify, accept and commit. Returns the summary of `accept`."""
        model, extent, starts = self._model, inputs.extent, inputs.starts
        states = model.run_pass(self.cache, inputs._replace(ancestry=trees.ancestry), trees.tokens)
        logits, layout = model.logits(states), Ragged(extent.sizes, starts.device)
        stores = tuple(s[extent.slots] for s in self._histories.stores) if keeps_histories else ()
        histories = stores[0] if stores else self._histories.tokens
        draws = draws and draws._replace(stated=stated)
        verdicts = judge.verdicts(logits, layout, trees, starts, forced, histories, draws)
        temperature = judge.log_prob_temperature
        paths, summary = accept(
            stores, starts, trees, verdicts, layout, states, logits, temperature, self._graphs
        )
        if paths.shape[1] > 1:
            close_gaps(self.cache.target[:, extent.slots], starts, paths)
        return summary


class SamplingStep(TorchStep):
    """The same step. Its drafters may differ, so it never inherits a greedy batch's."""

    is_greedy: ClassVar[bool] = False
