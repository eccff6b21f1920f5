"""Decode a split with several systems in turns, through fairseq-generate, and read the figures.

Each shard runs fairseq-generate's own `main` in a process of its own. Its log and its measurements
are kept, so an experiment that was stopped goes on, and two experiments can share a decoding.
"""

import hashlib
import io
import json
import logging
import math
import multiprocessing
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.tasks import FairseqTask
from fairseq_cli import generate

from specdec.drafters.attached.checkpoint import WEIGHTS
from specdec.errors import SpecDecError
from specdec.evaluation.fairseq_log import LoggedOutput, read_log
from specdec.hardware import cpu_name, peak_memory, release_freed_memory, reset_peak_memory
from specdec.io.records import read_json
from specdec.io.writing import replacing
from specdec.loaders.fairseq.data_bin import write_token_file
from specdec.timing import in_turns

FORMAT_VERSION = 1
# Maps each system's name to its flags.
Systems = Mapping[str, Sequence[object]]


@dataclass(frozen=True)
class Split:
    name: str
    # The flags of fairseq-generate that select it, beginning with the data-bin.
    flags: list[str]
    examples: int
    # Of its sources.
    digest: str

    @classmethod
    def open(cls, name: str, flags: list[str]) -> "Split":
        flags = [*flags, "--gen-subset", name]
        sources = _task_with(name, flags).dataset(name).src
        rows = [sources[index].numpy() for index in range(len(sources))]
        return cls(name, flags, len(rows), _digest(rows))

    def sample(self, most: int, folder: Path) -> "Split":
        """Write evenly spaced sources to a data-bin of their own."""
        task = _task_with(self.name, self.flags)
        sources, step = task.dataset(self.name).src, math.ceil(self.examples / most)
        rows = [sources[index].numpy() for index in range(0, self.examples, step)]
        source, target = task.cfg.source_lang, task.cfg.target_lang
        folder.mkdir(parents=True, exist_ok=True)
        task.src_dict.save(str(folder / f"dict.{source}.txt"))
        task.tgt_dict.save(str(folder / f"dict.{target}.txt"))
        stem = folder / f"{self.name}.{source}-{target}.{source}"
        write_token_file(stem, rows, len(task.src_dict))
        return Split("sample", [str(folder), *self.flags[1:]], len(rows), _digest(rows))


@dataclass(frozen=True)
class Decoding:
    """One system's outputs for a split, and what they cost."""

    outputs: list[LoggedOutput]
    seconds: float
    # For specdec's systems, the seconds of "encode", "draft" and "verify".
    parts: dict[str, float]
    # The most bytes that the process held while it decoded, and that PyTorch held on the GPU.
    memory: int
    gpu_memory: int
    hardware: str
    # What specdec warned of, such as going on without CUDA graphs.
    warnings: tuple[str, ...] = ()

    @property
    def texts(self) -> list[str]:
        return [output.text for output in self.outputs]

    @property
    def tokens_per_pass(self) -> float | None:
        passes = sum(output.passes or 0 for output in self.outputs)
        return sum(output.tokens or 0 for output in self.outputs) / passes if passes else None


def decode(
    folder: Path, split: Split, systems: Systems, batch_size: int, rounds: int
) -> dict[str, Decoding]:
    """The systems take turns on `rounds` shards, so that a machine's drift hits them alike."""
    rounds = min(rounds, math.ceil(split.examples / batch_size))
    # Shard by the world size: fairseq-generate parses --num-shards, but ignores it.
    shared = [*split.flags, "--batch-size", batch_size, "--distributed-world-size", rounds]

    def shard(name: str, number: int) -> tuple[str, dict[str, Any]]:
        words = [*map(str, [*shared, *systems[name], "--distributed-rank", number])]
        own = folder / split.name / re.sub(r"[^\w.]+", "-", f"{name}, batch {batch_size}")
        log, record = own / f"{number}.log", own / f"{number}.json"
        run = {"format_version": FORMAT_VERSION, "sources": split.digest, "flags": words}
        # A model that was trained again has the same name.
        run["files"] = [path.stat().st_mtime for path in _files(words)]
        if not (log.exists() and record.exists() and read_json(record).get("run") == run):
            about = f"{name}, batch size {batch_size}, part {number + 1} of {rounds}"
            print(f"{split.name}: {about}", file=sys.stderr)
            printed, measured = _in_a_new_process(partial(_generate, words))
            own.mkdir(parents=True, exist_ok=True)
            for path, text in ((log, printed), (record, json.dumps({"run": run} | measured))):
                with replacing(path) as file:
                    file.write(text.encode())
        return log.read_text("utf-8"), read_json(record)

    turns = list(in_turns({name: partial(shard, name) for name in systems}, range(rounds)))
    machines = {timed.result[1]["hardware"] for turn in turns for timed in turn.values()}
    if len(machines) > 1:
        raise SpecDecError(f"{folder} has times from {' and from '.join(machines)}: delete it")
    return {name: _joined([turn[name].result for turn in turns]) for name in systems}


def _files(words: list[str]) -> list[Path]:
    """The files that these flags name, and the weights of the drafter folders."""
    named = [Path(word.split("=", 1)[-1] if word.startswith("--") else word) for word in words]
    return [file for path in named for file in (path, path / WEIGHTS) if file.is_file()]


def _digest(rows: list[Any]) -> str:
    return hashlib.sha256(b"".join(row.tobytes() for row in rows)).hexdigest()


def _joined(shards: list[tuple[str, dict[str, Any]]]) -> Decoding:
    logs, records = zip(*shards, strict=True)
    return Decoding(
        read_log("".join(logs).split("\n")),
        sum(record["seconds"] for record in records),
        {part: sum(record["parts"][part] for record in records) for part in records[0]["parts"]},
        max(record["memory"] for record in records),
        max(record["gpu_memory"] for record in records),
        records[0]["hardware"],
        tuple(sorted({warning for record in records for warning in record["warnings"]})),
    )


def _in_a_new_process(function: Callable[[], Any]) -> Any:
    """So that no system holds another's memory. Forking spares it the imports."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function).result()


class _Meter:
    """Wraps the call that fairseq-generate itself times, and warms it up with the first batch."""

    def __init__(self) -> None:
        self._step, self._seconds = FairseqTask.inference_step, 0.0
        self._ours: Any = None
        self._parts: Counter[str] = Counter()
        self._device: torch.device | None = None

    def step(self, task: Any, generator: Any, models: Any, sample: Any, **rest: Any) -> Any:
        run = partial(self._step, task, generator, models, sample, **rest)
        if self._device is None:
            self._device = sample["net_input"]["src_tokens"].device
            self._ours = getattr(generator, "generator", None)
            self._warm_up(run)
        ours = self._ours
        recorded = ours and ours.graphs_recorded
        hypotheses, seconds = self._timed(run)
        # Recording a graph for a new shape is done once in a model's life, so it is not counted.
        if ours and ours.graphs_recorded > recorded:
            ours.take_times()
            hypotheses, seconds = self._timed(run)
        if times := ours and ours.take_times():
            draft = times.start + times.draft
            self._parts.update({"encode": times.encode, "draft": draft, "verify": times.verify})
        self._seconds += seconds
        return hypotheses

    def _timed(self, run: Callable[[], Any]) -> tuple[Any, float]:
        began = time.perf_counter()
        hypotheses = run()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return hypotheses, time.perf_counter() - began

    def _warm_up(self, run: Callable[[], Any]) -> None:
        run()
        if self._ours:
            self._ours.take_times()
        # Loading holds the weights more than once, which is no cost of decoding.
        release_freed_memory()
        reset_peak_memory()
        if torch.cuda.is_initialized():
            torch.cuda.reset_peak_memory_stats()

    def record(self) -> dict[str, Any]:
        on_gpu = self._device is not None and self._device.type == "cuda"
        cpu = f"{cpu_name()}, {torch.get_num_threads()} threads"
        return {
            "seconds": self._seconds,
            "parts": dict(self._parts),
            "memory": peak_memory(),
            "gpu_memory": torch.cuda.max_memory_allocated() if on_gpu else 0,
            "hardware": torch.cuda.get_device_name() if on_gpu else cpu,
        }


def _generate(words: list[str]) -> tuple[str, dict[str, Any]]:
    """Run fairseq-generate. Returns all that it prints, and the measurements."""
    meter = _Meter()
    FairseqTask.inference_step = lambda *given, **rest: meter.step(*given, **rest)
    with redirect_stdout(io.StringIO()) as log:
        logging.basicConfig(stream=log, level=logging.INFO, force=True)
        logging.getLogger("specdec").addHandler(warned := BufferingHandler(sys.maxsize))
        generate.main(_parse(words))
    warnings = [each.getMessage() for each in warned.buffer if each.levelno >= logging.WARNING]
    return log.getvalue(), meter.record() | {"warnings": warnings}


def _parse(words: list[str]) -> Any:
    words = [*words, "--num-workers", "0", "--no-progress-bar"]
    parser = options.get_generation_parser()
    return convert_namespace_to_omegaconf(options.parse_args_and_arch(parser, words))


def _task_with(split: str, flags: list[str]) -> Any:
    task = tasks.setup_task(_parse(flags).task)
    task.load_dataset(split)
    return task
