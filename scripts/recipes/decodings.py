"""Decode a split with several systems in turns, and read the figures.

Each shard runs fairseq-generate's own `main` in a process of its own, or for a Hugging Face
verifier the code of text_decoding.py. Its log and its measurements are kept, so an experiment that
was stopped goes on, and two experiments can share a decoding.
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
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass
from functools import partial
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any

import text_decoding
import torch
from fairseq import options, tasks
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.tasks import FairseqTask
from fairseq_cli import generate
from text_decoding import TextSplit

from specdec.drafters.attached.checkpoint import WEIGHTS
from specdec.errors import SpecDecError
from specdec.evaluation.fairseq_log import read_log
from specdec.evaluation.harness import Measurement, Report, run_experiment
from specdec.evaluation.harness.ours import timed
from specdec.hardware import cpu_name, peak_memory, release_freed_memory, reset_peak_memory
from specdec.io.records import read_json
from specdec.io.writing import replacing
from specdec.loaders.fairseq.data_bin import write_token_file

FORMAT_VERSION = 2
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


class Decodings:
    """Decodes into `folder`, and gathers what holds for all the decodings."""

    def __init__(self, folder: Path) -> None:
        self._folder, self.hardware = folder, ""
        # What specdec warned of, such as going on without CUDA graphs.
        self.warnings: set[str] = set()

    def run(
        self, split: Split | TextSplit, systems: Systems, batch_size: int, rounds: int
    ) -> Report:
        """The systems take turns on `rounds` shards. Each output is a `LoggedOutput`."""
        rounds = min(rounds, math.ceil(split.examples / batch_size))
        # Shard by the world size: fairseq-generate parses --num-shards, but ignores it.
        shared = [*split.flags, "--batch-size", batch_size, "--distributed-world-size", rounds]

        def shard(name: str, turn: list[int]) -> Measurement:
            words = [*map(str, [*shared, *systems[name], "--distributed-rank", *turn])]
            own = self._folder / split.name / re.sub(r"[^\w.]+", "-", f"{name}, batch {batch_size}")
            log, record = own / f"{turn[0]}.log", own / f"{turn[0]}.json"
            run = {"format_version": FORMAT_VERSION, "sources": split.digest, "flags": words}
            # A model that was trained again has the same name.
            run["files"] = [path.stat().st_mtime for path in _files(words)]
            if not (log.exists() and record.exists() and read_json(record).get("run") == run):
                about = f"{name}, batch size {batch_size}, part {turn[0] + 1} of {rounds}"
                print(f"{split.name}: {about}", file=sys.stderr)
                # In a new process, no system holds another's memory. A fork spares it the imports.
                with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
                    is_text = isinstance(split, TextSplit)
                    printed, measured = process.submit(_generate, words, is_text).result()
                own.mkdir(parents=True, exist_ok=True)
                for path, text in ((log, printed), (record, json.dumps({"run": run} | measured))):
                    with replacing(path) as file:
                        file.write(text.encode())
            return self._read(name, log.read_text("utf-8"), read_json(record))

        turns = [[number] for number in range(rounds)]
        report = run_experiment({name: partial(shard, name) for name in systems}, turns, warm_up=0)
        for own in report.values():  # a log can be checked only with all its shards
            own.outputs = read_log("".join(own.outputs).split("\n"))
            own.tokens = sum(output.tokens or 0 for output in own.outputs)
            own.passes = sum(output.passes or 0 for output in own.outputs)
        return report

    def _read(self, name: str, log: str, record: dict[str, Any]) -> Measurement:
        self.hardware = self.hardware or record["hardware"]
        if record["hardware"] != self.hardware:
            both = f"{self.hardware} and from {record['hardware']}"
            raise SpecDecError(f"{self._folder} has times from {both}: delete it")
        self.warnings |= {f"{name}: {warning}" for warning in record["warnings"]}
        memory = {"cpu": record["memory"], "cuda": record["gpu_memory"]}
        details = {name: record[name] for name in ("parts", "accepted_lengths")}
        return Measurement([log], 0, [record["seconds"]], memory, **details)


def _files(words: list[str]) -> list[Path]:
    """The files that these flags name, and the weights of the drafter folders."""
    named = [Path(word.split("=", 1)[-1] if word.startswith("--") else word) for word in words]
    return [file for path in named for file in (path, path / WEIGHTS) if file.is_file()]


def _digest(rows: list[Any]) -> str:
    return hashlib.sha256(b"".join(row.tobytes() for row in rows)).hexdigest()


class _Meter:
    """Wraps the call that fairseq-generate itself times, and warms it up with the first batch."""

    def __init__(self) -> None:
        self._step, self.total = FairseqTask.inference_step, Measurement()

    def step(self, task: Any, generator: Any, *given: Any, **rest: Any) -> Any:
        def run() -> Any:
            hypotheses = self._step(task, generator, *given, **rest)
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()
            return hypotheses

        if not self.total.turn_seconds:
            run()
            _reset_peaks()
        if ours := getattr(generator, "generator", None):
            hypotheses, cost = timed(ours, lambda: run)
            cost.accepted_lengths = [own[0]["accepted_lengths"] for own in hypotheses]
        else:
            began, hypotheses = time.perf_counter(), run()
            cost = Measurement(turn_seconds=[time.perf_counter() - began])
        self.total.add(cost)
        return hypotheses


def _reset_peaks() -> None:
    """Loading holds the weights more than once, which is no cost of decoding."""
    release_freed_memory()
    reset_peak_memory()
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()


def _fairseq_generate(words: list[str]) -> tuple[Measurement, bool]:
    """Returns what it cost, and whether it ran on a GPU."""
    meter, config = _Meter(), _parse(words)
    FairseqTask.inference_step = lambda *given, **rest: meter.step(*given, **rest)
    generate.main(config)
    return meter.total, torch.cuda.is_available() and not config.common.cpu


def _generate(words: list[str], is_text: bool) -> tuple[str, dict[str, Any]]:
    """Decode one shard. Returns all that it prints, and the measurements."""
    decode = partial(text_decoding.decode, on_warm=_reset_peaks) if is_text else _fairseq_generate
    with redirect_stdout(io.StringIO()) as log:
        logging.basicConfig(stream=log, level=logging.INFO, force=True)
        logging.getLogger("specdec").addHandler(warned := BufferingHandler(sys.maxsize))
        total, on_gpu = decode(words)
    cpu = f"{cpu_name()}, {torch.get_num_threads()} threads"
    return log.getvalue(), {
        "seconds": total.seconds,
        "parts": total.parts,
        "accepted_lengths": total.accepted_lengths,
        "memory": peak_memory(),
        "gpu_memory": torch.cuda.max_memory_allocated() if on_gpu else 0,
        "hardware": torch.cuda.get_device_name() if on_gpu else cpu,
        "warnings": [
            each.getMessage() for each in warned.buffer if each.levelno >= logging.WARNING
        ],
    }


def _parse(words: list[str]) -> Any:
    words = [*words, "--num-workers", "0", "--no-progress-bar"]
    parser = options.get_generation_parser()
    return convert_namespace_to_omegaconf(options.parse_args_and_arch(parser, words))


def _task_with(split: str, flags: list[str]) -> Any:
    task = tasks.setup_task(_parse(flags).task)
    task.load_dataset(split)
    return task
