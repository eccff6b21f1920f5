"""The native step: one call to the C code verifies, accepts and commits. See csrc/round.h."""

import time
from collections.abc import Hashable, Sequence
from functools import lru_cache
from itertools import groupby
from typing import ClassVar

import torch
from torch import Tensor

from specdec.decoding.acceptance import Accepted, Drafts, Relaxed, Strict, accept
from specdec.decoding.drafting import LoadedDrafter
from specdec.decoding.packing import check_rules, request_list
from specdec.decoding.request import Request, Settings
from specdec.decoding.step import PassReport, Plan, add_to_output, drafted_blocks
from specdec.kernels.bindings import C, Pointer, array_of, buffer, call, integers, struct, zeros
from specdec.model.blocks import Block
from specdec.model.transformer import EncoderDecoder

# With this beta and tau, the C code only gives the request's logits, for Python's `accept`.
_LEFT_TO_PYTHON = 0, 0.0


class NativeStep:
    """Takes any drafter. Sampled requests share the pass, but their draws are made in Python."""

    is_reusable: ClassVar[bool] = False

    def __init__(self, model: EncoderDecoder, drafter: LoadedDrafter) -> None:
        assert model.native
        self.model, self.cache, self.proposer = model, model.new_cache(), drafter.new_proposer()
        self.proposer.share_cache(self.cache)
        self._native, self._vocab_size = model.native, model.config.decoder.vocab_size
        # Allocating the results for each pass would take a few microseconds.
        self._results_for = lru_cache(maxsize=16)(_new_results)

    @staticmethod
    def batch_key(request: Request) -> Hashable:
        return None

    def start(self, requests: Sequence[Request]) -> None:
        for request in requests:
            check_rules(request.rules, self.model.config.decoder)
        self.proposer.start(requests)

    def run(self, requests: Sequence[Request], plan: Plan) -> PassReport:
        began = time.perf_counter()
        blocks = drafted_blocks(self.proposer, requests, plan, self._vocab_size)
        most_passes = plan.plain_passes if self.proposer.may_skip_passes else 1
        drafted = time.perf_counter()
        states, results = self.verify(requests, blocks, most_passes)
        verified = time.perf_counter()

        tokens = sum(len(block.tokens) for block in blocks)
        passes = len(results[0].path) if tokens == len(blocks) else 1
        for request, block, accepted in zip(requests, blocks, results, strict=True):
            add_to_output(request, block, accepted, states, self.proposer.reads_states, passes)
        counts = [len(accepted.path) - passes for accepted in results]
        path_probs = [block.path_probs[1:] for block in blocks]
        seconds, other = (drafted - began, verified - drafted), time.perf_counter() - verified
        return PassReport(path_probs, counts, tokens, *seconds, passes, other)

    def verify(
        self, requests: Sequence[Request], blocks: list[Block], most_passes: int = 1
    ) -> tuple[Tensor, list[Accepted]]:
        """The [passes * tokens, width] states, and what the passes add to each request.

        With no drafts, it goes on for up to `most_passes`, and stops when an output ends.
        """
        rules = [_beta_and_tau(request.settings) for request in requests]
        sizes = [len(block.tokens) for block in blocks]
        if (tokens := sum(sizes)) > len(blocks) or _LEFT_TO_PYTHON in rules:
            most_passes = 1
        cache, count, native = self.cache, len(blocks), self._native
        room = max(most_passes, *sizes)
        cache.reserve(max(len(request.tokens) for request in requests) - 1 + room)
        trees = [
            {"tokens": integers(b.tokens), "parents": integers(b.parents), "beta": beta, "tau": tau}
            for b, (beta, tau) in zip(blocks, rules, strict=True)
        ]
        states = torch.empty(most_passes * tokens, self.model.config.width, dtype=torch.float32)
        logits = None
        if _LEFT_TO_PYTHON in rules:
            logits = states.new_empty(tokens, self._vocab_size + -self._vocab_size % C.CHUNK)
        outputs, (rows, added, log_probs, counts) = self._results_for(count, room)
        call(
            native.library.verify,
            native.decoder,
            cache.native(),
            request_list(requests),
            array_of("Block", trees),
            most_passes,
            buffer(states),
            buffer(logits),
            outputs,
        )

        results: list[Accepted] = []
        first = 0
        for is_done, indices in groupby(range(count), key=lambda index: counts[index] > 0):
            if not is_done:
                assert logits is not None
                results += self._accept(logits, [(requests[i], blocks[i]) for i in indices], first)
                first = sum(sizes[: len(results)])
                continue
            for index in indices:
                start, end = index * room, index * room + counts[index]
                path = [row - first for row in rows[start:end]]
                made = slice(start, end - (added[end - 1] == C.NO_TOKEN))
                new = list(added[made])
                # The commit has moved a draft's accepted states together.
                step = tokens if most_passes > 1 else 1
                own_rows = list(range(first, first + len(new) * step, step))
                results.append(Accepted(path, new, list(log_probs[made]), own_rows))
                cache.lengths[requests[index].slot] += len(path)
                first += sizes[index]
        return states, results

    def _accept(self, logits: Tensor, drafts: Drafts, first_row: int) -> list[Accepted]:
        """Accept and commit as the eager step does. `logits` are the whole pass's, padded."""
        end = first_row + sum(len(block.tokens) for _, block in drafts)
        results = accept(logits[first_row:end, : self._vocab_size], drafts, first_row)
        for (request, _), accepted in zip(drafts, results, strict=True):
            self.cache.keep(request.slot, accepted.path)
        return results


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
