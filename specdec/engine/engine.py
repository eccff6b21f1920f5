"""One engine for a loaded model. Every caller adds requests to it, so all can share its passes."""

import math
import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from weakref import WeakSet

import torch

from specdec.decoding import rescoring
from specdec.decoding.acceptance import CustomRule
from specdec.decoding.beam_native import NativeBeamStep
from specdec.decoding.beam_torch import TorchBeamStep
from specdec.decoding.custom_step import CustomRuleStep
from specdec.decoding.members import Members
from specdec.decoding.native import NativeStep
from specdec.decoding.request import Request
from specdec.decoding.step import PassReport, Step
from specdec.decoding.torch_step import SamplingStep, TorchStep
from specdec.drafters.choice import DrafterChoice
from specdec.engine.memory import MemoryBudget
from specdec.engine.policy import DraftPolicy
from specdec.engine.scheduler import Batch, Scheduler
from specdec.errors import SpecDecError
from specdec.kernels.threads import at_most_threads, thread_limit, threads_under
from specdec.loaders.opening import AnyCheckpoint
from specdec.model.backend import Backend
from specdec.model.recording import Graphs
from specdec.model.transformer import EncoderDecoder
from specdec.options import check_threads

# Callers are woken once one in this many has a result, or a result has waited this many steps.
_CALLERS_A_WAKE_UP, _MOST_SILENT_STEPS = 10, 4


def step_type(model: EncoderDecoder, request: Request) -> type[Step]:
    if request.settings.beams:
        in_c = model.native and not request.rules.renormalizes
        return NativeBeamStep if in_c else TorchBeamStep
    if isinstance(request.settings.acceptance, CustomRule):
        return CustomRuleStep
    if model.native:
        return NativeStep
    return SamplingStep if request.sampler else TorchStep


def _new_step(members: Members, graphs: Graphs, kind: type) -> Step:
    return kind(members, graphs)


@dataclass
class Times:
    """Where an engine's time has gone, in seconds."""

    # The verifier's encoder, and cross-attention's keys and values.
    encode: float = 0.0
    # A drafter reads a source in its first draft.
    draft: float = 0.0
    verify: float = 0.0
    # A pass over a whole batch counts once.
    passes: int = 0

    def add(self, report: PassReport) -> None:
        self.draft += report.draft_seconds
        self.verify += report.verify_seconds
        self.passes += report.passes


class Engine:
    """It works on token ids. `add`, `abort` and `step` are its core, and any thread may call them.

    It has no thread of its own. Of the callers that wait in `run` or `stream`, one steps for all,
    unless a thread is in `serve`.
    """

    def __init__(
        self, model: EncoderDecoder, drafter: DrafterChoice, max_threads: int | None = None
    ) -> None:
        self.model, self.drafter, self.max_threads = model, drafter, max_threads
        with at_most_threads(max_threads):
            self._members = members = Members(model, drafter.members)
            self.budget = MemoryBudget(model, members.token_bytes)
        self.graphs = Graphs(model.device, model.backend.uses_graphs, model.backend.fusion)
        new_step = partial(_new_step, members, self.graphs)
        self._scheduler = Scheduler(self.budget, partial(step_type, model), new_step)
        self._policy = DraftPolicy(members, self.graphs)
        # To time a part of the work, replace it with a new one first.
        self.times = Times()

        # Requests arrive through a queue, so that they need not wait for a step to end.
        self._arrivals: deque[Request] = deque()
        # It wakes the thread that is in `serve`, if there is one.
        self._arrived: threading.Event | None = None
        # By `time.monotonic`: when that thread was last between two steps.
        self.heartbeat = -math.inf
        # The finished requests whose callers still sleep, and the steps since the first of them.
        self._unreported = self._silent_steps = 0
        # The other engines that share the cores.
        self.peers: Sequence[Engine] = ()
        self._make_locks()
        _engines.add(self)

    def _make_locks(self) -> None:
        self._stepping = threading.Lock()
        # The thread that steps for the waiting callers.
        self._driver: int | None = None
        self._driver_lock = threading.RLock()
        # For each sleeping caller: the queue that wakes it, and what it waits for. Waking all
        # of a server's callers would take the cores from the next pass.
        self._sleepers: dict[SimpleQueue[None], Callable[[], bool]] = {}

    @classmethod
    def load(
        cls,
        verifier: AnyCheckpoint,
        drafter: DrafterChoice,
        backend: Backend,
        threads: int | None = None,
    ) -> "Engine":
        """`threads` sets PyTorch's count. Without it, steps keep to the CPUs that may be used."""
        check_threads(threads)
        if threads:
            torch.set_num_threads(threads)
        max_threads = None if threads else thread_limit()
        with at_most_threads(max_threads):
            return cls(verifier.load_model(backend), drafter, max_threads)

    def with_drafter(self, drafter: DrafterChoice) -> "Engine":
        """Another engine on the same weights."""
        return Engine(self.model, drafter, self.max_threads)

    @property
    def threads(self) -> int:
        return threads_under(self.max_threads)

    @property
    def has_work(self) -> bool:
        return bool(self._arrivals) or self._scheduler.has_work

    def drafters_used(self) -> str | None:
        """In words, what `auto` has drafted with so far. None for any other drafter."""
        return self._policy.summary() if self._members.are_several else None

    def add(self, request: Request) -> None:
        self._arrivals.append(request)
        if arrived := self._arrived:
            arrived.set()

    def cancel(self, *requests: Request) -> None:
        """Stop the unfinished requests, and wake their callers. This never waits for a step."""
        for request in requests:
            request.is_aborted = not request.outputs
        if any(request.is_aborted for request in requests):
            self._wake_waiters()

    def abort(self, *requests: Request) -> None:
        """Cancel the requests and free their memory. A finalizer may call this during a step."""
        self.cancel(*requests)
        # Otherwise the next step frees their memory.
        if not self._stepping.locked():
            with self._stepping:
                self._take_arrivals()
                self._scheduler.drop_finished()

    def step(self) -> list[Request]:
        """Run one pass for the batch whose turn it is, and return that batch's requests.

        Where nothing is drafted and passes are short, it may run a few.
        A request that fails gets an `error`. Only an interrupt is raised, and it loses no request.
        """
        with self._stepping, torch.inference_mode(), at_most_threads(self._share_of_threads()):
            try:
                self._take_arrivals()
                batch = self._scheduler.schedule()
                requests = self._run_pass(batch) if batch else []
            except BaseException:
                self._scheduler.restart_all()
                raise
            has_news = self._has_news(requests)
        if has_news:
            self._wake_waiters()
        return requests

    def run(self, requests: Iterable[Request]) -> Generator[Request, None, None]:
        """Yield each request as it finishes or fails. Closing the iterator aborts the rest.

        Only one batch of them is in the engine at a time, so other callers get their turns.
        """
        # Longest first: the requests of a batch are alike, and the cache seldom grows.
        ahead = deque(sorted(requests, key=lambda request: -len(request.source)))
        added: list[Request] = []
        try:
            while ahead or added:
                while ahead and len(added) < self.budget.batch_capacity(ahead[0]):
                    added.append(ahead.popleft())
                    self.add(added[-1])
                self._wait_until(lambda: any(request.is_finished for request in added))
                finished = dict.fromkeys(request for request in added if request.is_finished)
                added[:] = [request for request in added if request not in finished]
                yield from finished
        finally:
            self.abort(*added)

    def complete(self, requests: list[Request]) -> list[Request]:
        """Decode them all and return them, or raise the first error."""
        with closing(self.run(requests)) as finished:
            for request in finished:
                request.check()
        return requests

    def stream(self, request: Request) -> Generator[None, None, None]:
        """Yield whenever the request has advanced. It is finished by the last time."""
        passes, is_finished = 0, False

        def has_advanced() -> bool:
            return request.is_finished or request.passes != passes

        try:
            self.add(request)
            while not is_finished:
                self._wait_until(has_advanced)
                passes, is_finished = request.passes, request.is_finished
                request.check()
                yield
        finally:
            self.abort(request)

    def rescore(self, pairs: Sequence[rescoring.Pair]) -> list[list[float]]:
        """Each target's log-probabilities. Its batches take turns with the steps of other calls."""
        self._refuse_reentry()
        found: dict[int, list[float]] = {}
        for batch in rescoring.batches(pairs):
            with (
                self._stepping,
                torch.inference_mode(),
                torch.autocast(self.model.device.type, enabled=False),
                at_most_threads(self.max_threads),
            ):
                own = rescoring.log_probs(self.model, [pairs[index] for index in batch])
            found.update(zip(batch, own, strict=True))
        return [found[index] for index in range(len(pairs))]

    def serve(self, stop: threading.Event) -> None:
        """Step for all callers until `stop` is set, so that they need no compute threads each."""
        arrived = self._arrived = threading.Event()

        def step_or_rest() -> None:
            self.heartbeat = time.monotonic()
            if self.has_work:
                self.step()
            else:
                arrived.wait(0.2)
                arrived.clear()

        try:
            self._wait_until(stop.is_set, step_or_rest)
        finally:
            self._arrived, self.heartbeat = None, -math.inf

    def _has_news(self, requests: list[Request]) -> bool:
        """Whether to wake callers after this step. Among many callers, a few are woken at once.

        Each wake-up disturbs a pass, and requests that arrive together share an encoder pass.
        """
        self._unreported += sum(request.is_finished for request in requests)
        self._silent_steps += bool(self._unreported)
        is_due = self._unreported >= max(len(self._sleepers) // _CALLERS_A_WAKE_UP, 1)
        is_late = self._silent_steps > _MOST_SILENT_STEPS or (self._unreported and not requests)
        if is_due or is_late or any(request.settings.streams for request in requests):
            self._unreported = self._silent_steps = 0
            return True
        return False

    def _share_of_threads(self) -> int | None:
        """Busy engines step side by side, so that none waits for another's long encoder pass."""
        busy = 1 + sum(peer.has_work for peer in self.peers)
        return self.max_threads if busy == 1 else max(self.threads // busy, 1)

    def _run_pass(self, batch: Batch) -> list[Request]:
        step, requests = batch.step, batch.requests()
        try:
            if new := [request for request in requests if not request.passes]:
                self._encode(step, new)
                step.start(new)
            plan = self._policy.plan(requests, type(step))
            recordings = self.graphs.recordings
            report = step.run(plan)
            self.times.add(report)
            if self.graphs.recordings != recordings:  # its time says nothing about the drafter
                report = report._replace(draft_seconds=0.0)
            self._policy.record(plan, report)
        except Exception as error:
            self._scheduler.recover(batch, error)
        else:
            if any(request.error for request in requests):
                self._scheduler.retire(batch)
        return requests

    def _encode(self, step: Step, requests: list[Request]) -> None:
        began = time.perf_counter()
        slots, sources = [r.slot for r in requests], [r.source for r in requests]
        encoded = self.model.start(step.cache, slots, sources, self.graphs)
        step.cache.expect({request.slot: request.expected_cells for request in requests})
        for request, states in zip(requests, encoded, strict=True):
            request.encoder_states = states
        if self.model.device.type == "cuda":
            # Not the whole device, on which another engine may be recording a graph.
            torch.cuda.current_stream(self.model.device).synchronize()
        self.times.encode += time.perf_counter() - began

    def _take_arrivals(self) -> None:
        while self._arrivals:
            self._scheduler.add(self._arrivals[0])
            self._arrivals.popleft()  # only now, so that an interrupt cannot lose it

    def _wait_until(
        self, is_ready: Callable[[], bool], step: Callable[[], object] | None = None
    ) -> None:
        """Step until it is, or sleep while another thread steps."""
        self._refuse_reentry()
        thread, alarm = threading.get_ident(), SimpleQueue[None]()
        try:
            self._sleepers[alarm] = is_ready
            while not self._becomes_driver(thread):
                if is_ready():
                    return
                # With a timeout, as an interrupt can cost the driver its wake-up call.
                with suppress(Empty):
                    alarm.get(timeout=1.0)
            self._sleepers.pop(alarm, None)
            # This caller's autocast must not reach the requests of others.
            with torch.autocast(self.model.device.type, enabled=False):
                while not is_ready():
                    (step or self.step)()
        finally:
            if self._driver == thread:
                self._driver = None
                self._wake_waiters()
            self._sleepers.pop(alarm, None)

    def _becomes_driver(self, thread: int) -> bool:
        with self._driver_lock:
            if self._driver is None:
                self._driver = thread
            return self._driver == thread

    def _refuse_reentry(self) -> None:
        """A call from within a step would wait for that step to end."""
        if self._driver == threading.get_ident():
            raise SpecDecError("a drafter cannot decode with the Generator that it drafts for")

    def _wake_waiters(self) -> None:
        for alarm, is_ready in self._sleepers.copy().items():
            if self._driver is None or is_ready():
                alarm.put(None)

    @staticmethod
    def _after_fork() -> None:
        """The thread that was stepping does not exist in the child."""
        for engine in _engines:
            if engine._stepping.locked():
                engine._scheduler.restart_all()
            engine._make_locks()


_engines: WeakSet[Engine] = WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=Engine._after_fork)
