"""The CUDA-graph step: drafting and verifying are a graph each, and the host waits once a pass."""

import time
from collections.abc import Hashable, Sequence
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from specdec.decoding.acceptance import overflow_error
from specdec.decoding.drafting import (
    GraphProposer,
    LoadedDrafter,
    PaddedDraft,
    Proposer,
    forced_draft,
    trimmed,
    with_forced_prefix,
)
from specdec.decoding.graph_pass import DeviceRules, Inputs, forced_after, shared_part, verify
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.request import Request
from specdec.decoding.step import PassReport, Plan
from specdec.model.blocks import Block
from specdec.model.graphs import StaticCache, bucket, every_slot, to_device
from specdec.model.recording import DeviceClock, Graphs
from specdec.model.transformer import EncoderDecoder

_MOST_RULE_SETS = 32


class GraphStep:
    """For strict and relaxed acceptance. Padding is almost free on a GPU, so it prunes nothing."""

    # A graph takes far longer to record than a line to decode.
    is_reusable: ClassVar[bool] = True

    def __init__(self, model: EncoderDecoder, drafter: LoadedDrafter, graphs: Graphs) -> None:
        self.model, self._graphs = model, graphs
        self.cache = StaticCache(model.config.decoder, model.dtype, model.device)
        self.proposer = graph_proposer(drafter, model, graphs)
        self._rules: dict[LogitRules, DeviceRules] = {}

    @staticmethod
    def batch_key(request: Request) -> Hashable:
        settings = request.settings
        return settings.acceptance, settings.block_size, shared_part(request.rules)

    def start(self, requests: Sequence[Request]) -> None:
        self.proposer.start(requests)

    def run(self, requests: Sequence[Request], plan: Plan) -> PassReport:
        began, drafting = time.perf_counter(), DeviceClock(self.model.device)
        draft = self.proposer.draft(requests)
        drafting.mark()
        if any(map(forced_draft, requests)):
            draft = _with_forced_prefixes(draft, requests, self.model.device)
        longest = min(draft.tokens.shape[1], max(map(_limit, requests))) if draft else 0
        size = bucket(1 + longest)
        extent = self.cache.extent([request.slot for request in requests], size)
        inputs = self._inputs(requests, draft, size, extent.keys)
        constants = self._device_rules(requests[0].rules), requests[0].settings.acceptance, extent
        summary, states = self._graphs.run(self._verify, constants, inputs, self.cache.stores)

        by_slot = summary.tolist()  # the one wait for the device
        draft_seconds = drafting.seconds()
        seconds = draft_seconds, time.perf_counter() - began - draft_seconds
        drafted, accepted = [], []
        for request in requests:
            is_step, following, log_probs, path_probs = by_slot[request.slot]
            steps = int(sum(is_step))
            tokens = [int(token) for token in following[:steps]]
            if steps > 1 and tokens[-2] in request.rules.eos_tokens:
                tokens.pop()
            self.cache.lengths[request.slot] += steps
            drafted.append([path_prob for path_prob in path_probs[1:] if path_prob >= 0])
            accepted.append(steps - 1)
            if error := overflow_error(log_probs := log_probs[: len(tokens)]):
                request.error = error
                continue
            needs_states = self.proposer.reads_states or request.settings.keeps_states
            own_states = states[request.slot, : len(tokens)] if needs_states else None
            request.extend(tokens, log_probs, own_states)
        return PassReport(drafted, accepted, len(requests) + sum(map(len, drafted)), *seconds)

    def _verify(self, *arguments: Any) -> tuple[Tensor, Tensor]:
        return verify(self.model, self.cache, *arguments)

    def _inputs(
        self, requests: Sequence[Request], draft: PaddedDraft | None, size: int, keys: int
    ) -> Inputs:
        """A row for every slot, with `size` tokens in its block."""
        device = self.model.device
        order = every_slot({request.slot: index for index, request in enumerate(requests)})
        rows, indices = [requests[index] for index in order], to_device(order, device)
        histories = np.zeros((len(rows), keys), np.int64)
        for history, row in zip(histories, rows, strict=True):
            history[: len(row.tokens)] = row.tokens
        forced = [[forced_after(r.rules, len(r.tokens) + d) for d in range(size)] for r in rows]

        def by_slot(part: int, dtype: torch.dtype) -> Tensor:
            if draft is None:
                return torch.zeros(len(rows), 0, dtype=dtype, device=device)
            chosen = draft[part][indices, : size - 1].to(dtype)
            return F.pad(chosen, (0, size - 1 - chosen.shape[1]), value=-1)

        return Inputs(
            to_device(torch.from_numpy(histories), device),
            to_device([(len(r.tokens), len(r.source), _limit(r)) for r in rows], device),
            to_device([row.draft_threshold for row in rows], device, np.float32),
            to_device(forced, device),
            *map(by_slot, range(3), (torch.long, torch.long, torch.float32)),
        )

    def _device_rules(self, rules: LogitRules) -> DeviceRules:
        if (shared := shared_part(rules)) not in self._rules:
            if len(self._rules) >= _MOST_RULE_SETS:
                self._rules.clear()
            vocab_size = self.model.config.decoder.vocab_size
            self._rules[shared] = DeviceRules(shared, vocab_size, self.model.device)
        return self._rules[shared]


def graph_proposer(drafter: LoadedDrafter, model: EncoderDecoder, graphs: Graphs) -> GraphProposer:
    in_graph = drafter.new_graph_proposer
    return in_graph(graphs) if in_graph else _OnHost(drafter.new_proposer(), model)


class _OnHost:
    """A `GraphProposer` from a drafter that has none: its blocks are padded and sent over."""

    def __init__(self, proposer: Proposer, model: EncoderDecoder) -> None:
        self._proposer, self._model, self.reads_states = proposer, model, proposer.reads_states

    def start(self, requests: Sequence[Request]) -> None:
        self._proposer.start(requests)

    def draft(self, requests: Sequence[Request]) -> PaddedDraft | None:
        vocab_sizes = [self._model.config.decoder.vocab_size] * len(requests)
        blocks = list(map(trimmed, self._proposer.draft(requests), requests, vocab_sizes))
        if all(len(block.tokens) == 1 for block in blocks):
            return None
        return _padded(blocks, self._model.device)


def _padded(blocks: list[Block], device: torch.device) -> PaddedDraft:
    size = max(len(block.tokens) for block in blocks)

    def padded(rows: list[list], dtype: type) -> Tensor:
        return to_device([row[1:] + [-1] * (size - len(row)) for row in rows], device, dtype)

    return PaddedDraft(
        padded([block.tokens for block in blocks], np.int64),
        padded([block.parents for block in blocks], np.int64),
        padded([block.path_probs for block in blocks], np.float32),
    )


def _with_forced_prefixes(
    draft: PaddedDraft | None, requests: Sequence[Request], device: torch.device
) -> PaddedDraft:
    """As in the other steps, the rest of a forced prefix takes the place of a request's draft."""
    forced = _padded([with_forced_prefix(r.empty_block(), r) for r in requests], device)
    if draft is None:
        return forced
    size = max(draft.tokens.shape[1], forced.tokens.shape[1])
    wide = [F.pad(part, (0, size - part.shape[1]), value=-1) for part in (*forced, *draft)]
    is_forced = forced.tokens[:, :1] >= 0
    return PaddedDraft(
        *(own.where(is_forced, drafted) for own, drafted in zip(wide[:3], wide[3:], strict=True))
    )


def _limit(request: Request) -> int:
    """The most draft tokens to verify."""
    return len(forced_draft(request)) or request.draft_limit
