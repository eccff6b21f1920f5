"""Time several systems on the same batches, in turns."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from tempfile import TemporaryDirectory

from specdec.errors import SpecDecError
from specdec.evaluation.bench import Outcome
from specdec.evaluation.bench.plan import Plan
from specdec.evaluation.bench.worker import Worker
from specdec.options import flag
from specdec.postprocess import Trace
from specdec.timing import in_turns

logger = logging.getLogger(__name__)

# Pause between systems: idle OpenMP threads spin for a moment, and would slow the next one.
_SETTLING_SECONDS = 0.05


@dataclass
class Measurement:
    name: str
    lossy: bool
    # One entry for each batch of each repeat.
    outcomes: list[Outcome] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    peak_memory: int = 0
    # One round at each other batch size.
    sweep: dict[int, "Measurement"] = field(default_factory=dict)
    # Traces of the first few inputs.
    traces: list[Trace] = field(default_factory=list)


def measure(
    plan: Plan,
    repeats: int,
    on_batch: Callable[[], object],
    sweep: Sequence[int] = (),
    traced_inputs: int = 0,
) -> list[Measurement]:
    with ExitStack() as stack:
        workers = _start_workers(plan, stack)
        results = _take_turns(workers, plan.batches * repeats, on_batch)
        for worker, result in zip(workers, results, strict=True):
            result.peak_memory = worker.peak_memory()
        for size in sweep:
            batching = workers[: len(workers) - len(plan.assistants)]  # assistants cannot batch
            batches = plan.batches_of(size)
            for worker in batching:
                worker.run(batches[0])  # warm-up
            for result, other in zip(
                results, _take_turns(batching, batches, on_batch), strict=False
            ):
                result.sweep[size] = other
        for system, worker, result in zip(plan.own_systems, workers, results, strict=False):
            result.lossy = system.lossy
            if system.drafter != "none" and not system.options.has_beams:
                result.traces = list(map(worker.trace, plan.sources[:traced_inputs]))
    return results


def _take_turns(
    workers: list[Worker], batches: list[list[list[int]]], on_batch: Callable[[], object]
) -> list[Measurement]:
    results = {worker: Measurement(worker.name, lossy=False) for worker in workers}
    for timed in in_turns({worker: partial(_settled_run, worker) for worker in workers}, batches):
        # The worker's own time leaves out the pause, and the messages between the processes.
        for worker, ((outcome, seconds), _) in timed.items():
            results[worker].outcomes.append(outcome)
            results[worker].seconds.append(seconds)
        on_batch()
    return list(results.values())


def _settled_run(worker: Worker, batch: list[list[int]]) -> tuple[Outcome, float]:
    time.sleep(_SETTLING_SECONDS)
    return worker.run(batch)


def _start_workers(plan: Plan, stack: ExitStack) -> list[Worker]:
    def start(name: str, module: str, *arguments: object) -> Worker:
        with ExitStack() as on_failure:
            worker = on_failure.enter_context(Worker(name, module))
            worker.load(*arguments)
            worker.run(plan.batches[0])  # warm-up
            stack.push(on_failure.pop_all())
        return worker

    def start_peer(name: str) -> Worker:
        if name == "transformers":
            return start(name, "transformers_peer", plan.setup)
        folder = stack.enter_context(TemporaryDirectory(prefix="specdec-bench-"))
        with Worker(name, "ctranslate2_peer") as converter:
            setup = plan.setup
            converter.call("convert", setup.model, folder, setup.text_files, setup.commit)
        return start(name, "ctranslate2_peer", plan.setup, folder)

    workers = [
        start(own.name, "ours", replace(plan.setup, options=own.options), own.drafter)
        for own in plan.own_systems
    ]
    for peer in plan.peers:
        try:
            workers.append(start_peer(peer))
        except SpecDecError as error:
            if plan.peers_were_named:
                raise
            logger.warning("going on without a peer, as %s", error.worded(flag))
    for name in plan.assistants:
        workers.append(start(f"transformers with {name}", "transformers_peer", plan.setup, name))
    return workers
