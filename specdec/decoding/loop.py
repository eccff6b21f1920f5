"""The one decoding loop. Greedy decoding is this loop with an empty draft."""

import math
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import accumulate, islice, product
from typing import Any, Literal

import torch
from torch import Tensor

from specdec.decoding.acceptance import AcceptanceRule
from specdec.decoding.block_size import Allowance, BlockSizes, FixedSize, Outcome, RepeatableSizes
from specdec.decoding.costs import pass_costs
from specdec.decoding.drafting import Drafter, OutputRow, SourceRow
from specdec.decoding.economy import EconomicalSizes
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.proposals import Proposal, proposals_from
from specdec.decoding.sampler import Sampler, SamplingSettings
from specdec.errors import SpecDecError
from specdec.model.blocks import Block
from specdec.model.cache import KVCache
from specdec.model.transformer import EncoderDecoder

FinishReason = Literal["eos", "length"]


@dataclass
class Row:
    """One output's progress."""

    # Which source it is for, and which of that source's samples it is.
    index: int
    sample: int
    sampler: Sampler | None
    rules: LogitRules
    # The start token, then the output.
    tokens: list[int]
    # [n, width]: the verifier's states for the tokens that the last pass kept.
    states: Tensor
    log_probs: list[float] = field(default_factory=list)
    passes: int = 0
    # If the loop keeps states: the encoder's, then each pass's. Joined, a row for each token.
    kept_states: list[Tensor] = field(default_factory=list)

    @property
    def finish_reason(self) -> FinishReason | None:
        at_limit = len(self.tokens) > self.rules.max_new_tokens
        if at_limit and self.rules.forced_last_token is not None:
            return "length"
        if self.tokens[-1] in self.rules.eos_tokens:
            return "eos"
        return "length" if at_limit else None


@dataclass
class Loop:
    model: EncoderDecoder
    drafter: Drafter[Any]
    acceptance: AcceptanceRule
    batch_size: int
    # None lets it adapt.
    block_size: int | None = None
    sampling: SamplingSettings | None = None
    # Outputs for each source.
    samples: int = 1
    # The most that the rows times their longest source may be, which is what the cache holds.
    batch_tokens: int | None = None
    keeps_states: bool = False
    # fairseq reports the log-probabilities after its temperature.
    log_prob_temperature: float = 1.0
    # Time spent on sources so far: the encoder, and the keys and values for cross-attention.
    encoder_seconds: float = 0.0

    @torch.inference_mode()
    def run(
        self,
        sources: Sequence[list[int]],
        rules: Sequence[LogitRules],
        numbers: Sequence[int] | None = None,
    ) -> Iterator[Row]:
        """Decode each source under its own rules, and yield the rows as they finish.

        A source's random draws go by its number, which is its index unless `numbers` is given.
        """
        numbers = numbers or range(len(sources))
        # Longest first: batch mates are alike, and the cache seldom grows.
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        waiting = deque(product(order, range(self.samples)))
        rows: dict[int, Row] = {}
        cache = self.model.new_cache()
        drafter_state = None
        while waiting or rows:
            indices = [row.index for row in rows.values()] or [waiting[0][0]]
            free = self._free_slots(rows, max(len(sources[index]) for index in indices))
            admitted = {slot: waiting.popleft() for slot in islice(free, len(waiting))}
            if admitted:
                started = self._encode(cache, {s: sources[i] for s, (i, _) in admitted.items()})
                drafter_state = self.drafter.start(drafter_state, started)
                for source, (i, sample) in zip(started, admitted.values(), strict=True):
                    rows[source.slot] = self._new_row(i, numbers[i], sample, rules[i], source)
                    self._sizes.start(source.slot)

            began = time.perf_counter()
            proposals = self._propose(drafter_state, rows)
            draft_seconds = time.perf_counter() - began
            self._sizes.record(self._verify(cache, proposals, rows), draft_seconds)

            for slot in [slot for slot, row in rows.items() if row.finish_reason]:
                yield rows.pop(slot)

    @cached_property
    def _sizes(self) -> BlockSizes:
        """It outlasts a run, so that a file's later lines gain from what the first ones showed."""
        if self.block_size is not None:
            return FixedSize(self.block_size)
        if self.acceptance.draft_affects_output:
            return RepeatableSizes()
        return EconomicalSizes(pass_costs(self.model))

    def _free_slots(self, rows: dict[int, Row], longest_source: int) -> Iterator[int]:
        room = self.batch_size
        if self.batch_tokens:
            room = min(room, max(self.batch_tokens // longest_source, 1))
        return (slot for slot in range(room) if slot not in rows)

    def _propose(self, drafter_state: Any, rows: dict[int, Row]) -> list[Proposal]:
        slots, vocab_size = sorted(rows), self.model.config.decoder.vocab_size
        allowances = zip(slots, self._sizes.allow(slots), strict=True)
        shown = [_show(slot, rows[slot], allowance) for slot, allowance in allowances]
        draft = self.drafter.draft(drafter_state, shown)
        proposals = proposals_from(draft, shown, vocab_size)
        least = self._sizes.least_chance([proposal.chances for proposal in proposals])
        if any(chance < least for proposal in proposals for chance in proposal.chances):
            shown = [replace(row, min_confidence=least) for row in shown]
            proposals = proposals_from(draft, shown, vocab_size)
        return proposals

    def _verify(
        self, cache: KVCache, proposals: list[Proposal], by_slot: dict[int, Row]
    ) -> dict[int, Outcome]:
        """One pass: extend each row by its kept draft tokens and one of the verifier's own."""
        blocks = [proposal.block for proposal in proposals]
        rows = [by_slot[block.slot] for block in blocks]
        states = self.model.decode(cache, blocks)
        logits = self.model.logits(states)
        roots = [0, *accumulate(len(block.tokens) for block in blocks)]

        scores = logits.clone()
        edges = []
        for row, block, root in zip(rows, blocks, roots, strict=False):
            for index, path in enumerate(block.paths):
                row.rules.apply(scores[root + index], row.tokens + block.tokens_after_root(index))
                if index:
                    edges.append((block.tokens[index], root + path[-2]))
        drafted, parents = torch.tensor(edges, dtype=torch.long).view(-1, 2).to(scores.device).T
        acceptable, own_tokens = self.acceptance.judge(scores, drafted, parents, proposals)
        if self.log_prob_temperature != 1:
            logits /= self.log_prob_temperature

        verdicts, own = iter(acceptable.tolist()), own_tokens.tolist()
        outcomes = {}
        for row, proposal, block, root in zip(rows, proposals, blocks, roots, strict=False):
            path = _longest_kept_path(block, [next(verdicts) for _ in block.tokens[1:]])
            tokens = block.tokens_after_root(path[-1])
            outcomes[block.slot] = Outcome(proposal.chances, kept=len(tokens))
            if not tokens or tokens[-1] not in row.rules.eos_tokens:
                tokens.append(own[root + path[-1]])
            places = [root + index for index in path]
            row.tokens += tokens
            row.log_probs += _log_probs(logits[places[: len(tokens)]], tokens)
            row.states = states[places]
            if self.keeps_states:
                row.kept_states.append(row.states[: len(tokens)])
            row.passes += 1
            cache.keep(block.slot, path)
        return outcomes

    def _encode(self, cache: KVCache, sources: dict[int, list[int]]) -> list[SourceRow]:
        began = time.perf_counter()
        encoded = self.model.start(cache, list(sources), list(sources.values()))
        if self.model.device.type == "cuda":
            torch.cuda.synchronize(self.model.device)
        self.encoder_seconds += time.perf_counter() - began
        return [
            SourceRow(slot=slot, tokens=list(tokens), states=states)
            for (slot, tokens), states in zip(sources.items(), encoded, strict=True)
        ]

    def _new_row(
        self, index: int, number: int, sample: int, rules: LogitRules, source: SourceRow
    ) -> Row:
        kept = [source.states] if self.keeps_states else []
        sampler = self.sampling.sampler(number, sample, source.tokens) if self.sampling else None
        tokens, states = [rules.start_token], source.states[:0]
        return Row(index, sample, sampler, rules, tokens, states, kept_states=kept)


def _show(slot: int, row: Row, allowance: Allowance) -> OutputRow:
    """The row as the drafter sees it."""
    return OutputRow(
        slot=slot,
        tokens=list(row.tokens),
        states=row.states,
        # The verifier's own token must fit under the length limit too.
        limit=min(allowance.limit, row.rules.max_new_tokens - len(row.tokens)),
        min_confidence=allowance.min_confidence,
        rules=row.rules,
        sampler=row.sampler and replace(row.sampler, passes=row.passes),
    )


def _longest_kept_path(block: Block, acceptable: list[bool]) -> list[int]:
    """`acceptable` has one verdict for each token after the root."""
    kept = (path for path in block.paths if all(acceptable[index - 1] for index in path[1:]))
    return max(kept, key=len)


def _log_probs(logits: Tensor, tokens: list[int]) -> list[float]:
    """The log-probability of each token under its row of [tokens, vocabulary] logits."""
    log_probs = logits.log_softmax(dim=-1)[range(len(tokens)), tokens].tolist()
    if any(map(math.isnan, log_probs)):
        raise SpecDecError(
            "the model's scores are not numbers: it overflows in float16 (try bfloat16 or "
            "float32), or its weights are damaged"
        )
    return log_probs
