"""The loop with a static pass, and the caches and graphs that outlast its runs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.block_size import Allowance, Outcome
from specdec.decoding.drafting import Draft, OutputRow
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.loop import Batch, Loop
from specdec.decoding.proposals import ASSUMED_CONFIDENCE, check_shapes
from specdec.decoding.static.rules import DeviceRules, forced_after, shared_part
from specdec.decoding.static.verification import Inputs, verify
from specdec.decoding.verification import checked
from specdec.model.graphs import Graphs, bucket, to_device
from specdec.model.static import StaticCache, every_slot

# Up to about this many tokens, a GPU's pass takes as long as one over a single token.
_FREE_TOKENS = 256
_MOST_RULE_SETS = 32


@dataclass(kw_only=True)
class Workspace(Batch):
    """A graph takes far longer to record than a line to decode, so runs hand these on."""

    cache: StaticCache
    graphs: Graphs
    rules: dict[LogitRules, DeviceRules] = field(default_factory=dict)
    most_rows: int = 0
    longest_source: int = 0


@dataclass(kw_only=True)
class StaticLoop(Loop):
    """For strict and relaxed acceptance, and rows that differ only in first tokens and limits."""

    # The workspaces that no run is using.
    spares: list[Workspace]
    # Whether the drafter's state holds graphs of its own.
    keeps_drafter_state: bool

    _has_inherited: bool = field(default=False, init=False)

    def _make_room(self, unfinished: int) -> bool:
        self.spares.clear()
        return super()._make_room(unfinished) or self._has_inherited

    @contextmanager
    def _new_batch(self, rows: int, longest_source: int) -> Iterator[Workspace]:
        work, model = None, self.model
        with suppress(IndexError):
            work = self.spares.pop()
        # Caches only grow, so one that had many rows must not take on long sources too.
        if work and self._room(max(work.longest_source, longest_source)) < max(
            work.most_rows, rows
        ):
            work = None
        self._has_inherited = work is not None
        if work is None:
            cache = StaticCache(model.config.decoder, model.dtype, model.device)
            work = Workspace(cache=cache, graphs=Graphs(model.device))
        work.most_rows = max(work.most_rows, rows)
        work.longest_source = max(work.longest_source, longest_source)
        with suppress(GeneratorExit):  # after any other exception, it is in no known state
            yield work
        work.rows.clear()
        work.cache.clear()
        if not self.keeps_drafter_state:
            work.drafter_state = None
        self.spares.append(work)

    def _advance(self, work: Any) -> None:
        slots, cache = sorted(work.rows), work.cache
        allowances = zip(slots, self._allowances(slots), strict=True)
        shown = {slot: work.rows[slot].shown(slot, allowance) for slot, allowance in allowances}
        draft = self.drafter.draft(work.drafter_state, list(shown.values()))
        check_shapes(draft, len(slots))

        size = bucket(1 + min(draft.tokens.shape[1], max(row.limit for row in shown.values())))
        extent = cache.extent(slots, size)
        inputs = self._inputs(every_slot(shown), cache, draft, slots, size, extent.keys)
        settings = self._device_rules(work, shown[slots[0]].rules), self.acceptance, extent
        function = partial(verify, self.model, cache)
        summary, states = work.graphs.run(function, settings, inputs, cache.stores)

        outcomes, by_slot = {}, summary.tolist()  # the one wait for the device
        for slot in slots:
            row, (is_step, following, log_probs, chances) = work.rows[slot], by_slot[slot]
            steps = int(sum(is_step))
            tokens = [int(token) for token in following[:steps]]
            if steps > 1 and tokens[-2] in row.rules.eos_tokens:
                tokens.pop()
            row.extend(tokens, checked(log_probs[: len(tokens)]), states[slot, :steps])
            cache.lengths[slot] += steps
            outcomes[slot] = Outcome([chance for chance in chances[1:] if chance >= 0], steps - 1)
        self._sizes.record(outcomes, 0.0)

    def _allowances(self, slots: list[int]) -> list[Allowance]:
        """All rows are padded to the longest draft, so a fuller batch gets shorter ones."""
        allowances = self._sizes.allow(slots)
        if self.block_size is not None or self.acceptance.draft_affects_output:
            return allowances
        most = max(_FREE_TOKENS // bucket(slots[-1] + 1) - 1, 1)
        return [each._replace(limit=min(each.limit, most)) for each in allowances]

    def _inputs(
        self,
        rows: Sequence[OutputRow],
        cache: StaticCache,
        draft: Draft,
        slots: list[int],
        size: int,
        keys: int,
    ) -> Inputs:
        device = self.model.device
        histories = np.zeros((len(rows), keys), np.int64)
        for history, row in zip(histories, rows, strict=True):
            history[: len(row.tokens)] = row.tokens
        sizes = [(len(row.tokens), cache.source_lengths[row.slot], row.limit) for row in rows]
        forced = [
            [forced_after(row.rules, len(row.tokens) + depth) for depth in range(size)]
            for row in rows
        ]
        drafted_for = to_device([slots.index(row.slot) for row in rows], device)

        def by_slot(values: Tensor, dtype: torch.dtype) -> Tensor:
            chosen = to_device(values, device)[drafted_for, : size - 1].to(dtype)
            return F.pad(chosen, (0, size - 1 - chosen.shape[1]))

        parents, confidence, longest = draft.parents, draft.confidence, draft.tokens.shape[1]
        if parents is None:
            parents = torch.arange(-1, longest - 1).expand(len(slots), -1).contiguous()
        if confidence is None:
            confidence = torch.full(draft.tokens.shape, ASSUMED_CONFIDENCE)
        return Inputs(
            to_device(torch.from_numpy(histories), device),
            to_device(sizes, device),
            to_device([row.min_confidence for row in rows], device, np.float32),
            to_device(forced, device),
            by_slot(draft.tokens, torch.long),
            to_device(draft.lengths, device)[drafted_for].long().clamp(max=longest),
            by_slot(parents, torch.long),
            by_slot(confidence, torch.float32),
        )

    def _device_rules(self, work: Workspace, rules: LogitRules) -> DeviceRules:
        if (shared := shared_part(rules)) not in work.rules:
            if len(work.rules) >= _MOST_RULE_SETS:
                work.rules.clear()
            vocab_size = self.model.config.decoder.vocab_size
            work.rules[shared] = DeviceRules(shared, vocab_size, self.model.device)
        return work.rules[shared]
