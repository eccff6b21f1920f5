"""The one decoding loop. Greedy decoding is this loop with an empty draft."""

import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice, product
from typing import Any

import torch

from specdec.decoding.acceptance import AcceptanceRule
from specdec.decoding.block_size import BlockSizes, FixedSize, RepeatableSizes
from specdec.decoding.costs import pass_costs
from specdec.decoding.drafting import Drafter, SourceRow
from specdec.decoding.economy import EconomicalSizes
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.proposals import Proposal, proposals_from, with_forced_prefix
from specdec.decoding.rows import Row
from specdec.decoding.sampler import SamplingSettings
from specdec.decoding.verification import Verifier
from specdec.errors import is_out_of_memory
from specdec.model.cache import KVCache
from specdec.model.threads import at_most_threads
from specdec.model.transformer import EncoderDecoder

logger = logging.getLogger(__name__)


@dataclass
class Batch:
    """All that belongs to one run."""

    cache: KVCache
    drafter_state: Any = None
    # By slot.
    rows: dict[int, Row] = field(default_factory=dict)


@dataclass
class Loop:
    """Keeps a batch of rows full. A subclass may change what a pass does."""

    model: EncoderDecoder
    drafter: Drafter[Any]
    acceptance: AcceptanceRule
    batch_size: int
    # None lets it adapt.
    block_size: int | None = None
    sampling: SamplingSettings | None = None
    # Rows for each source.
    samples: int = 1
    # The most that the rows times their longest source may be, which is what the cache holds.
    batch_tokens: int | None = None
    most_threads: int | None = None
    keeps_states: bool = False
    traces: bool = False
    # fairseq reports the log-probabilities after its temperature.
    log_prob_temperature: float = 1.0
    # Time spent on sources so far: the encoder, and the keys and values for cross-attention.
    encoder_seconds: float = 0.0

    def run(
        self,
        sources: Sequence[list[int]],
        rules: Sequence[LogitRules],
        numbers: Sequence[int] | None = None,
    ) -> Iterator[Row]:
        """Decode each source under its own rules, and yield the outputs as they finish.

        A source's random draws go by its number, which is its index unless `numbers` is given.
        """
        for row in self.steps(sources, rules, numbers):
            if row.finish_reason:
                yield from row.outputs()

    def steps(
        self,
        sources: Sequence[list[int]],
        rules: Sequence[LogitRules],
        numbers: Sequence[int] | None = None,
    ) -> Generator[Row, None, None]:
        """Each row after each of its passes. If memory runs out, the unfinished start again."""

        def new_row(index: int, sample: int, source: SourceRow) -> Row:
            row = self._new_row(index, rules[index], source)
            if self.sampling:
                number = numbers[index] if numbers else index
                row.sample, row.sampler = (
                    sample,
                    self.sampling.sampler(number, sample, source.tokens),
                )
            return row

        # Longest first: batch mates are alike, and the cache seldom grows.
        order = sorted(range(len(sources)), key=lambda index: -len(sources[index]))
        unfinished = dict.fromkeys(product(order, range(self.samples)))
        while unfinished:
            try:
                for row in self._steps(deque(unfinished), sources, new_row):
                    if row.finish_reason:
                        del unfinished[row.index, row.sample]
                    yield row
            except (MemoryError, RuntimeError) as error:
                if not (is_out_of_memory(error) and self._make_room(len(unfinished))):
                    raise

    def _make_room(self, unfinished: int) -> bool:
        """Whether another try would need less memory."""
        if (rows := min(self.batch_size, unfinished)) > 1:
            self.batch_size = rows // 2
            logger.warning("out of memory: going on with --batch-size %d", self.batch_size)
        return rows > 1

    def _room(self, longest_source: int) -> int:
        """In rows."""
        fitting = self.batch_tokens // longest_source if self.batch_tokens else self.batch_size
        return min(self.batch_size, max(fitting, 1))

    def _steps(
        self,
        waiting: deque[tuple[int, int]],
        sources: Sequence[list[int]],
        new_row: Callable[[int, int, SourceRow], Row],
    ) -> Iterator[Row]:
        longest = len(sources[waiting[0][0]])
        with self._new_batch(min(self._room(longest), len(waiting)), longest) as batch:
            rows = batch.rows
            while waiting or rows:
                with torch.inference_mode(), at_most_threads(self.most_threads):
                    if admitted := self._admitted(rows, waiting, sources):
                        wanted = {slot: sources[index] for slot, (index, _) in admitted.items()}
                        started = self._encode(batch.cache, wanted)
                        rows |= {each.slot: new_row(*admitted[each.slot], each) for each in started}
                        self._start(batch, started)
                    self._advance(batch)
                for slot, row in list(rows.items()):
                    if row.finish_reason:
                        del rows[slot]
                        batch.cache.close(slot)
                    yield row

    def _admitted(
        self, rows: dict[int, Row], waiting: deque[tuple[int, int]], sources: Sequence[list[int]]
    ) -> dict[int, tuple[int, int]]:
        """The free slots, each with the next in line."""
        if not waiting:
            return {}
        indices = [row.index for row in rows.values()] or [waiting[0][0]]
        room = self._room(max(len(sources[index]) for index in indices))
        free = (slot for slot in range(room) if slot not in rows)
        return {slot: waiting.popleft() for slot in islice(free, len(waiting))}

    def _encode(self, cache: KVCache, sources: dict[int, list[int]]) -> list[SourceRow]:
        began = time.perf_counter()
        encoded = self.model.start(cache, list(sources), list(sources.values()))
        if self.model.device.type == "cuda":
            # Not the whole device, on which another thread may be recording a graph.
            torch.cuda.current_stream(self.model.device).synchronize()
        self.encoder_seconds += time.perf_counter() - began
        return [
            SourceRow(slot=slot, tokens=list(tokens), states=states)
            for (slot, tokens), states in zip(sources.items(), encoded, strict=True)
        ]

    def _new_batch(self, rows: int, longest_source: int) -> AbstractContextManager[Batch]:
        return nullcontext(Batch(self.model.new_cache()))

    def _new_row(self, index: int, rules: LogitRules, source: SourceRow) -> Row:
        tokens, kept = [rules.start_token], [source.states] if self.keeps_states else []
        return Row(
            index=index, rules=rules, tokens=tokens, states=source.states[:0], kept_states=kept
        )

    def _start(self, batch: Batch, sources: list[SourceRow]) -> None:
        batch.drafter_state = self.drafter.start(batch.drafter_state, sources)
        for source in sources:
            self._sizes.start(source.slot)

    def _advance(self, batch: Batch) -> None:
        """One pass."""
        began = time.perf_counter()
        proposals = self._propose(batch)
        draft_seconds = time.perf_counter() - began
        verifier = Verifier(self.model, self.acceptance, self.log_prob_temperature, self.traces)
        self._sizes.record(verifier.verify(batch.cache, proposals, batch.rows), draft_seconds)

    def _propose(self, batch: Batch) -> list[Proposal]:
        slots, vocab_size = sorted(batch.rows), self.model.config.decoder.vocab_size
        allowances = zip(slots, self._sizes.allow(slots), strict=True)
        shown = [batch.rows[slot].shown(slot, allowance) for slot, allowance in allowances]
        if self.block_size == 0:  # a very small model's pass takes less time than asking does
            return [with_forced_prefix(Proposal.empty(row)) for row in shown]
        draft = self.drafter.draft(batch.drafter_state, shown)
        proposals = proposals_from(draft, shown, vocab_size)
        least = self._sizes.least_chance([proposal.chances for proposal in proposals])
        if any(chance < least for proposal in proposals for chance in proposal.chances):
            shown = [replace(row, min_confidence=least) for row in shown]
            proposals = proposals_from(draft, shown, vocab_size)
        return list(map(with_forced_prefix, proposals))

    @cached_property
    def _sizes(self) -> BlockSizes:
        """It outlasts a run, so that a file's later lines gain from what the first ones showed."""
        if self.block_size is not None:
            return FixedSize(self.block_size)
        if self.acceptance.draft_affects_output:
            return RepeatableSizes()
        return EconomicalSizes(pass_costs(self.model))
