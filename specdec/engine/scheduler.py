"""Which requests run in the next pass: continuous batching, fair turns and the memory budget."""

import logging
import traceback
from collections import deque
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from itertools import count

from specdec.decoding.request import Request
from specdec.decoding.step import Step
from specdec.engine.memory import Footprint, Load, MemoryBudget, expected_cells, needed_cells
from specdec.errors import first_line, is_out_of_memory
from specdec.model.blocks import bucket

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Batch:
    """Requests that can share a pass. When one finishes, the next in line takes its slot."""

    # The most requests in one pass.
    size: int
    # It holds the KV cache, whose size is the footprint.
    step: Step
    footprint: Footprint = field(default_factory=Footprint)
    waiting: deque[Request] = field(default_factory=deque)
    # By slot.
    running: dict[int, Request] = field(default_factory=dict)
    # Whether the first in line has a free slot, and waits for memory alone.
    needs_memory: bool = False

    def requests(self) -> list[Request]:
        return [self.running[slot] for slot in sorted(self.running)]


@dataclass
class _Ticket:
    """What the scheduler remembers of an unfinished request."""

    # Its position in the order of arrival.
    number: int
    # How much of the output cache it is to start with.
    cells: int
    # After a failed pass: a smaller batch size than its call's.
    batch_size: int | None = None


class Scheduler:
    """Requests that cannot share a pass are in different batches, and those take turns."""

    def __init__(
        self,
        budget: MemoryBudget,
        step_type: Callable[[Request], type[Step]],
        new_step: Callable[[type[Step]], Step],
    ) -> None:
        self._budget, self._step_type, self._new_step = budget, step_type, new_step
        self._tickets: dict[Request, _Ticket] = {}
        self._numbers = count()
        # In the order of their turns.
        self._batches: dict[Hashable, Batch] = {}
        # By the type of its step: an empty batch whose cache is reusable.
        self._spares: dict[type, Batch] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._tickets)

    def add(self, request: Request) -> None:
        if not request.is_finished and request not in self._tickets:
            self._tickets[request] = _Ticket(next(self._numbers), expected_cells(request))
            self._enqueue(request)

    def schedule(self) -> Batch | None:
        """The batch whose turn it is, with its free slots filled. None if there is no work."""
        self.drop_finished()
        if self._tickets and not self._batches:  # `restart_all` was itself interrupted
            self.restart_all()
        for key in list(self._batches):
            batch = self._batches[key] = self._batches.pop(key)
            with self._budget.lock:
                self._grow_or_preempt(batch)
                if batch.waiting:
                    self._admit(batch)
                self._tell_peers()
            if batch.running:
                return batch
        return None

    def drop_finished(self) -> None:
        """Free the slots of finished and aborted requests, and the memory of empty batches."""
        for key, batch in list(self._batches.items()):
            for slot in [slot for slot, request in batch.running.items() if request.is_finished]:
                del self._tickets[batch.running.pop(slot)]
                batch.step.cache.close(slot)
            while batch.waiting and batch.waiting[0].is_finished:
                del self._tickets[batch.waiting.popleft()]
            if not (batch.running or batch.waiting):
                del self._batches[key]
                if batch.step.cache.is_reusable and key is not batch:
                    batch.step.cache.forget_sources()
                    self._spares[type(batch.step)] = batch
        if not self._batches:
            self._tell_peers()

    def retire(self, batch: Batch) -> None:
        """Let its running requests finish, but never use its cache for another.

        An overflow leaves NaNs there, and attention's mask does not hide those.
        """
        # It is its own key, which no request asks for.
        self._batches = {batch if b is batch else key: b for key, b in self._batches.items()}
        while batch.waiting:
            self._enqueue(batch.waiting.popleft())

    def recover(self, batch: Batch, error: Exception) -> None:
        """After a failed pass, whose cache is in no known state: retry in smaller batches.

        Only a request that fails by itself gets the error.
        """
        self._batches = {key: other for key, other in self._batches.items() if other is not batch}
        requests = [request for request in batch.requests() if not request.is_finished]
        lacks_memory = is_out_of_memory(error)
        if lacks_memory:
            traceback.clear_frames(error.__traceback__)  # they hold the tensors of the pass
            self._spares = {}
        size = len(batch.running) // 2 if lacks_memory else 1
        if len(batch.running) == 1:
            for request in requests:
                # It may have inherited a large cache, so it gets one try with a fresh one.
                if not lacks_memory or self._tickets[request].batch_size == 1:
                    request.error = error
        elif not lacks_memory:
            logger.warning(
                "a pass failed (%s), so its requests go on one by one", first_line(error)
            )
        else:
            logger.warning("out of memory: going on with --batch-size %d", size)
            # In a shared batch the cause may be another call, so no call's later requests change.
            if len({request.settings for request in requests}) == 1:
                self._budget.lowered_batch_sizes[requests[0].settings] = size
        for request in requests:
            self._tickets[request].batch_size = max(size, 1)
        self._start_again([*batch.requests(), *batch.waiting])

    def restart_all(self) -> None:
        """After an interrupt, which may have come at any point."""
        self._batches, self._spares = {}, {}
        self._start_again(list(self._tickets))

    def _start_again(self, requests: list[Request]) -> None:
        for request in requests:
            if request.is_finished:
                del self._tickets[request]
            else:
                request.restart()
                request.restarts += 1
                self._enqueue(request)

    def _enqueue(self, request: Request) -> None:
        size = self._budget.batch_size(request.settings)
        size = min(self._tickets[request].batch_size or size, size)
        kind = self._step_type(request)
        if (key := (size, kind, kind.batch_key(request))) not in self._batches:
            if spare := self._spares.pop(kind, None):
                self._batches[key] = Batch(size, spare.step, spare.footprint)
            else:
                self._batches[key] = Batch(size, self._new_step(kind))
        self._batches[key].waiting.append(request)

    def _admit(self, batch: Batch) -> None:
        """Give free slots to waiting requests, in order, for as long as they fit."""
        batch.needs_memory = False
        if len(batch.running) == batch.size:
            return
        running, others = batch.running, self._memory_of_others(batch)
        load, allocated = Load.of(running.values()), batch.footprint
        longest = max((len(request.source) for request in running.values()), default=0)
        for slot in (slot for slot in range(batch.size) if slot not in running):
            while batch.waiting and batch.waiting[0].is_finished:
                del self._tickets[batch.waiting.popleft()]
            if not batch.waiting or self._must_yield(batch.waiting[0]):
                break
            request = batch.waiting[0]
            longest, load = max(longest, len(request.source)), load.plus(request)
            footprint = self._grown(batch.footprint, slot, longest, request)
            if not running and not self._fits(request, footprint, load, others):
                self._free_cache(batch)  # earlier requests have left it too large
                allocated = batch.footprint
                footprint = self._grown(batch.footprint, slot, longest, request)
            # Adding a slot copies the cache, so the old one counts too.
            old = self._budget.cost(allocated, Load()) if slot >= allocated.slots else 0
            # A request that is too large for the budget runs when its model runs nothing else.
            if (running or others) and not self._fits(request, footprint, load, others + old):
                batch.needs_memory = True
                break
            request.slot, batch.footprint = slot, footprint
            running[slot] = batch.waiting.popleft()
        if not running:
            self._free_cache(batch)

    def _grown(self, footprint: Footprint, slot: int, longest: int, request: Request) -> Footprint:
        """Once the request has this slot. `longest` is the longest source that is in use."""
        cells = max(footprint.output_tokens, self._tickets[request].cells)
        if slot >= footprint.slots:  # the cache is made anew, without the finished sources
            return Footprint(slot + 1, longest, cells)
        return Footprint(footprint.slots, max(footprint.source_tokens, longest), cells)

    def _fits(self, request: Request, footprint: Footprint, load: Load, others: int) -> bool:
        budget, settings = self._budget, request.settings
        source_tokens = footprint.slots * footprint.source_tokens
        has_room = footprint.slots == 1 or source_tokens <= budget.batch_tokens(settings)
        return has_room and others + budget.cost(footprint, load) <= budget.limit(settings)

    def _must_yield(self, request: Request) -> bool:
        """Whether an earlier request waits for memory. Smaller ones would starve it otherwise."""
        number = self._tickets[request].number
        firsts = (b.waiting[0] for b in self._batches.values() if b.needs_memory and b.waiting)
        return any(self._tickets[first].number < number for first in firsts)

    def _grow_or_preempt(self, batch: Batch) -> None:
        """An output that outgrows the cache enlarges every slot.

        If that is over the budget, the request starts again later, with the room that it needs.
        """
        for request in list(batch.running.values()):
            if (needed := needed_cells(request)) <= batch.footprint.output_tokens:
                continue
            grown = batch.footprint._replace(output_tokens=bucket(needed))
            load, others = Load.of(batch.running.values()), self._memory_of_others(batch)
            if grown.slots == 1 or self._fits(request, grown, load, others):
                batch.footprint = grown
                continue
            batch.step.cache.close(batch.running.pop(request.slot).slot)
            self._tickets[request].cells = 2 * grown.output_tokens
            self._start_again([request])

    def _tell_peers(self) -> None:
        if (budget := self._budget).peers:
            budget.held = self._memory_of_others(None)
            budget.is_short = any(b.needs_memory and b.waiting for b in self._batches.values())

    def _memory_of_others(self, batch: Batch | None) -> int:
        busy = (other for other in self._batches.values() if other.running and other is not batch)
        return sum(self._budget.cost(b.footprint, Load.of(b.running.values())) for b in busy)

    def _free_cache(self, batch: Batch) -> None:
        if batch.footprint.slots:
            batch.step, batch.footprint = self._new_step(type(batch.step)), Footprint()
