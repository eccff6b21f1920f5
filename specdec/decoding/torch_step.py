"""The PyTorch step. On a GPU, drafting and verifying are a graph each, and the host waits once."""

import time
from collections.abc import Hashable, Sequence
from functools import partial
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.acceptance import Drafts
from specdec.decoding.drafting import PaddedDraft, Row, RowTensors, Workspace, rows_by_slot
from specdec.decoding.members import BatchDrafter, Members, forced_draft, with_forced_prefix
from specdec.decoding.request import Request
from specdec.decoding.step import PassReport, Plan
from specdec.decoding.verification import Judge, Trees, read_summary
from specdec.model.blocks import Block
from specdec.model.cache import Extent
from specdec.model.passes import Pass
from specdec.model.recording import DeviceClock, Graphs


class TorchStep:
    """Takes any drafter and any acceptance rule. It pads only if its `Graphs` records."""

    is_reusable: ClassVar[bool] = False

    def __init__(self, members: Members, graphs: Graphs) -> None:
        self._model, self._graphs = members.model, graphs
        self.cache = graphs.new_cache(members.model.config.decoder, members.model.dtype)
        self.drafter = BatchDrafter(members, Workspace(self.cache, graphs))

    @staticmethod
    def batch_key(request: Request) -> Hashable:
        return Judge.key(request), request.settings.block_size

    def start(self, requests: Sequence[Request]) -> None:
        self.drafter.forget([request.slot for request in requests])

    def run(self, plan: Plan) -> PassReport:
        began, drafting, rows = time.perf_counter(), DeviceClock(self._model.device), plan.rows
        draft = self._draft(plan)
        drafting.mark()
        extent, tensors = self._inputs(rows, draft)
        verify = self._verify
        if rows[0].request.sampler:  # the draws need the blocks, and so cannot be recorded
            assert isinstance(draft, list)
            drafts = [(row.request, block) for row, block in zip(rows, draft, strict=True)]
            verify = partial(verify, drafts=drafts)
        settings = Judge.of(rows[0].request, self._model.device), extent
        summary, states = self._graphs.run(verify, settings, tensors, self.cache.stores)

        by_row, size = summary.tolist(), max(extent.sizes)  # the one wait for the device
        draft_seconds = drafting.seconds()
        seconds = draft_seconds, time.perf_counter() - began - draft_seconds
        path_probs, counts = [], []
        for index, row in enumerate(rows):
            request, own = row.request, by_row[row.slot - extent.first]
            accepted = read_summary(own[size:], row.slot - extent.first, request)
            if request.settings.traces:
                assert isinstance(draft, list)
                request.trace.append(accepted.traced(draft[index]))
            self.cache.lengths[row.slot] += len(accepted.path)
            accepted.add_to(request, states, self.drafter.members.reads_states)
            path_probs.append([path_prob for path_prob in own[1:size] if path_prob >= 0])
            counts.append(len(accepted.path) - 1)
        return PassReport(path_probs, counts, len(rows) + sum(map(len, path_probs)), *seconds)

    def _draft(self, plan: Plan) -> list[Block] | PaddedDraft:
        if not self._graphs.records:
            return self.drafter.blocks(plan)
        # Padding is almost free in a graph, so nothing is pruned.
        requests = [row.request for row in plan.rows]
        needs_blocks = any(each.settings.traces or forced_draft(each) for each in requests)
        draft = self.drafter.draft(plan.rows, may_stay=not needs_blocks)
        return list(map(with_forced_prefix, draft, requests)) if isinstance(draft, list) else draft

    def _inputs(
        self, rows: list[Row], draft: list[Block] | PaddedDraft
    ) -> tuple[Extent, list[Tensor]]:
        """The tensors are the fields of `RowTensors`, then those of `Trees` or of the draft."""
        if isinstance(draft, list):
            extent = self.cache.extent({block.slot: len(block.tokens) for block in draft})
            blocks, size = extent.rows({block.slot: block for block in draft}), max(extent.sizes)
            drafted = list(Trees.of(blocks, size, self._model.device))
        else:
            longest = draft.tokens.shape[1]
            extent = self.cache.extent({row.slot: 1 + min(row.limit, longest) for row in rows})
            order, size = extent.rows({r.slot: i for i, r in enumerate(rows)}), max(extent.sizes)
            drafted = [F.pad(p, (0, size - 1 - longest), value=-1) for p in draft.select(order)]
        return extent, [*RowTensors.of(rows_by_slot(extent, rows), size, self._graphs), *drafted]

    def _verify(
        self, judge: Judge, extent: Extent, *tensors: Tensor, drafts: Drafts = ()
    ) -> tuple[Tensor, Tensor]:
        """Verify, accept and commit.

        Returns each row's path probabilities beside its summary, and the accepted paths' states.
        """
        model, rows, drafted = self._model, RowTensors(*tensors[:4]), tensors[4:]
        if len(drafted) == len(Trees._fields):
            trees = Trees(*drafted)
        else:
            vocab_size = model.config.decoder.vocab_size
            trees = Trees.trimmed(PaddedDraft(*drafted), rows, judge.rules, vocab_size)
        starts = rows.sizes[:, 0] - 1
        inputs = Pass(extent, starts, rows.sizes[:, 2], trees.ancestors)
        states = model.run_pass(self.cache, inputs, trees.tokens)
        path, state_rows, summary = judge.verdicts(
            model.logits(states), inputs.layout, trees, rows, self._graphs, drafts
        )
        if path.shape[1] > 1:  # move the path's keys and values together, behind the root's
            slots = extent.first + torch.arange(len(path), device=path.device)[:, None]
            cells = starts[:, None] + torch.arange(1, path.shape[1], device=path.device)
            store = self.cache.target
            store[:, slots, :, :, cells] = store[:, slots, :, :, starts[:, None] + path[:, 1:]]
        return torch.cat([trees.path_probs, summary], dim=1), states.index_select(
            0, state_rows.flatten()
        )


class RecordedStep(TorchStep):
    """The same step, for the batches that are recorded as graphs."""

    # A graph takes far longer to record than a line to decode.
    is_reusable: ClassVar[bool] = True
