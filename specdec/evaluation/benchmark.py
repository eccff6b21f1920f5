"""Time several systems on the same batches, in turns."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from tempfile import TemporaryDirectory

import torch

from specdec.engine.drafters import DrafterChoice, choose_drafter
from specdec.engine.models import choose_device, open_verifier, warn_of_unapplied_settings
from specdec.engine.prepare import Preparer
from specdec.errors import SpecDecError
from specdec.evaluation.systems import ASSISTED, PEERS, Outcome, Setup
from specdec.evaluation.worker import Worker
from specdec.extras import install_command
from specdec.loaders.fairseq.checkpoint import FairseqCheckpoint
from specdec.options import Options, TextFiles
from specdec.text.inputs import Input

logger = logging.getLogger(__name__)

# The system whose output all the others are compared with.
GREEDY = "specdec none"
# Idle OpenMP threads spin for a moment, and would take cores from the next system.
_SETTLING_SECONDS = 0.05


@dataclass(frozen=True)
class Plan:
    setup: Setup
    drafters: list[str]
    peers: list[str]
    # A peer that was asked for by name must run; one that cannot is otherwise left out.
    peers_were_named: bool
    # The sources' token ids, batch by batch.
    batches: list[list[list[int]]]
    # The drafters that transformers' assisted generation is timed with.
    assistants: list[str] = field(default_factory=list)


@dataclass
class Measurement:
    name: str
    lossy: bool
    # One entry for each batch of each repeat.
    outcomes: list[Outcome] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    peak_memory: int = 0


def plan_benchmark(
    model: str,
    inputs: Sequence[Input],
    options: Options,
    *,
    drafters: Sequence[str],
    peers: Sequence[str] | None,
    device: str | None,
    dtype: str,
    threads: int | None,
    text_files: TextFiles | None = None,
) -> Plan:
    """Check and tokenize everything, without loading any weights."""
    text_files = text_files or TextFiles()
    device, checkpoint = str(choose_device(device, dtype)), open_verifier(model, text_files)
    drafters = list(dict.fromkeys(["none", *drafters]))
    # Beside others, `none` runs without their options.
    choices = [choose_drafter(drafter, checkpoint) for drafter in drafters[1:] or drafters]
    for choice in choices:
        choice.check(options)
    if isinstance(checkpoint, FairseqCheckpoint):
        peers = peers or []
        if set(peers) - {"ctranslate2"}:
            raise SpecDecError("of --peers, only ctranslate2 runs fairseq checkpoints")
    installed_peers = _installed_peers(peers)

    batch_size = options.batch_size or 1
    options = replace(options.seeded(), batch_size=batch_size)
    assistants = _assistants(choices, batch_size) if ASSISTED in (peers or []) else []
    tasks = [task for task in map(Preparer(checkpoint, options).prepare, inputs) if task]
    if not tasks:
        raise SpecDecError("the input has no text to time")
    sources = [task.source for task in tasks]
    if batch_size > 1:
        sources.sort(key=len, reverse=True)  # spares the peers padding
    batches = [sources[start : start + batch_size] for start in range(0, len(sources), batch_size)]
    warn_of_unapplied_settings(checkpoint)
    threads = threads or torch.get_num_threads()
    setup = Setup(model, device, dtype, threads, options, tasks[0].rules, text_files)
    return Plan(setup, drafters, installed_peers, peers is not None, batches, assistants)


def measure(plan: Plan, repeats: int, on_batch: Callable[[], object]) -> list[Measurement]:
    with ExitStack() as stack:
        workers = _start_workers(plan, stack)
        lossy = workers[1 : len(plan.drafters)] if plan.setup.options.lossy_rule else []
        results = {worker: Measurement(worker.name, worker in lossy) for worker in workers}
        for turn, batch in enumerate(plan.batches * repeats):
            # A machine's speed drifts, so the systems take turns, and turns at going first.
            first = turn % len(workers)
            for worker in workers[first:] + workers[:first]:
                time.sleep(_SETTLING_SECONDS)
                outcome, seconds = worker.run(batch)
                results[worker].outcomes.append(outcome)
                results[worker].seconds.append(seconds)
            on_batch()
        for worker, result in results.items():
            result.peak_memory = worker.peak_memory()
    return list(results.values())


def _start_workers(plan: Plan, stack: ExitStack) -> list[Worker]:
    def start(name: str, module: str, *arguments: object) -> Worker:
        with ExitStack() as on_failure:
            worker = on_failure.enter_context(Worker(name, module))
            worker.load(plan.setup, *arguments)
            worker.run(plan.batches[0])  # warm-up
            stack.push(on_failure.pop_all())
        return worker

    def start_peer(name: str) -> Worker:
        if name == "transformers":
            return start(name, "transformers_peer")
        folder = stack.enter_context(TemporaryDirectory(prefix="specdec-bench-"))
        with Worker(name, "ctranslate2_peer") as converter:
            converter.call("convert", plan.setup.model, folder, plan.setup.text_files)
        return start(name, "ctranslate2_peer", folder)

    workers = [start(f"specdec {drafter}", "ours", drafter) for drafter in plan.drafters]
    for peer in plan.peers:
        try:
            workers.append(start_peer(peer))
        except SpecDecError as error:
            if plan.peers_were_named:
                raise
            logger.warning("going on without a peer, as %s", error)
    for name in plan.assistants:
        workers.append(start(f"transformers with {name}", "transformers_peer", name))
    return workers


def _assistants(choices: Sequence[DrafterChoice], batch_size: int) -> list[str]:
    if batch_size > 1:
        raise SpecDecError("transformers' assisted generation takes --batch-size 1 only")
    if not (names := [choice.name for choice in choices if choice.is_hugging_face_model]):
        raise SpecDecError(f"--peers {ASSISTED} needs a --drafter that is a Hugging Face model")
    return names


def _installed_peers(wanted: Sequence[str] | None) -> list[str]:
    peers = [peer for peer in PEERS if wanted is None or peer in wanted]
    if "ctranslate2" in peers and find_spec("ctranslate2") is None:
        advice = f"install it with {install_command('ctranslate2')}"
        if wanted is not None:
            raise SpecDecError(f"CTranslate2 is missing: {advice}")
        logger.warning("CTranslate2 is left out: %s", advice)
        peers.remove("ctranslate2")
    return peers
