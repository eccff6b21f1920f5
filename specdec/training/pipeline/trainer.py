"""Run fairseq-train in a child process, with flags chosen for the distilled data and the time."""

import json
import os
import re
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import fields
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from specdec.errors import SpecDecError
from specdec.kernels.linear import has_bfloat16_arithmetic
from specdec.options import Options, flag
from specdec.resuming.parts import Shard
from specdec.training.distillation.folder import FinishedFolder
from specdec.training.distillation.states import STATES_FOLDER

_SETTINGS = """--task specdec --arch attached_drafter --criterion anchored
    --optimizer muon --weight-decay 0.2 --clip-norm 1
    --lr-scheduler timed --warmup-updates 20
    --required-batch-size-multiple 1 --num-workers 0 --log-format json --log-interval 10
    --keep-interval-updates 2 --no-epoch-checkpoints
    --save-interval 1000000 --validate-interval 1000000"""
_OUTPUT_TOKENS_PER_UPDATE = 1200
_MAX_BATCH_TOKENS = 4096
# Without stored states, each update also runs the verifier and is much slower, so save more often.
_SAVE_INTERVAL, _SAVE_INTERVAL_WITHOUT_STATES = 300, 50
# After this many epochs the drafter has learned what the data can teach, so the run ends early.
_MAX_EPOCHS, _MAX_EPOCHS_IF_TRAINED = 15, 5
# A trained drafter gets a lower rate, so that a little new data does not undo its training.
_RATE, _RATE_IF_TRAINED = 0.005, 0.0015
# Stop glibc from returning each large tensor to the system, which makes the next one page-fault.
_KEEP_FREED_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(2**30), "MALLOC_TRIM_THRESHOLD_": str(2**32)}


class Distilled(FinishedFolder):
    def __init__(self, path: Path) -> None:
        super().__init__(path)
        if not self.dev_splits:
            raise SpecDecError(f"{path} has no dev split to measure the drafter on")
        self.has_states = (path / STATES_FOLDER).is_dir()
        self.held_out_sources, outputs = self.sides(min(self.dev_splits))
        self.longest_held_out = max(self.held_out_sources.longest, outputs.longest)

    @property
    def options(self) -> Options:
        """The options that the data was distilled with, reduced to plain greedy decoding."""
        stored = {field.name: self.run.get(flag(field.name)) for field in fields(Options)}
        return Options.from_keywords(stored).without_drafts().without_beams()

    @property
    def lines(self) -> int:
        return sum(len(sources) for sources, _ in self.train)

    @property
    def tokens(self) -> tuple[int, int]:
        """The number of tokens in the training sources, and the number in their outputs."""
        sources, targets = (
            sum(file.tokens for file in side) for side in zip(*self.train, strict=True)
        )
        return sources, targets


def fairseq_flags(
    data: Distilled, seconds: float, device: torch.device, shard: Shard, is_trained: bool
) -> list[str]:
    """The flags for fairseq-train, without the paths. `is_trained` is for `--start-from`."""
    source_tokens, output_tokens = data.tokens
    # fairseq counts the longer side of each example, and drops one that fills a batch.
    counted = max(source_tokens, output_tokens)
    longest = max(file.longest for sides in data.train for file in sides)
    batch = min(_OUTPUT_TOKENS_PER_UPDATE * counted // output_tokens, _MAX_BATCH_TOKENS)
    batch = max(batch, longest)
    updates = (_MAX_EPOCHS_IF_TRAINED if is_trained else _MAX_EPOCHS) * -(
        -counted // (batch * shard.world_size)
    )
    flags = [*_SETTINGS.split(), "-s", data.languages[0], "-t", data.languages[1]]
    flags += ["--lr", _RATE_IF_TRAINED if is_trained else _RATE]
    flags += ["--max-tokens", batch, "--max-tokens-valid", max(batch // 2, data.longest_held_out)]
    flags += ["--max-update", updates, "--stop-time-hours", f"{seconds / 3600:.6f}"]
    for side in ("source", "target"):
        flags += [f"--max-{side}-positions", max(longest, data.longest_held_out)]
    saving = _SAVE_INTERVAL if data.has_states else _SAVE_INTERVAL_WITHOUT_STATES
    flags += ["--save-interval-updates", saving, "--distributed-world-size", shard.world_size]
    if device.type == "cuda":
        flags += ["--device-id", device.index]
    else:
        flags += ["--cpu", "--distributed-backend", "gloo", "--ddp-backend", "legacy_ddp"]
        flags += ["--cpu-bf16"] if has_bfloat16_arithmetic() else []
    return list(map(str, flags))


def run_fairseq(
    arguments: Sequence[str],
    threads: int,
    log: Path,
    on_figures: Callable[[dict[str, Any]], object],
) -> None:
    """`on_figures` is given each row of figures that fairseq logs."""
    plugins = find_spec("fairseq_plugins")
    assert plugins
    assert plugins.origin
    command = [sys.executable, "-P", "-m", "fairseq_plugins.supervised", *arguments]
    command += ["--user-dir", os.path.dirname(plugins.origin)]
    settings = {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"}
    torch.cuda.empty_cache()  # free distillation's GPU memory for the child
    last_line = ""
    with (
        log.open("a", encoding="utf-8", buffering=1) as file,
        subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=_KEEP_FREED_MEMORY | os.environ | settings,
            encoding="utf-8",
            errors="replace",
        ) as child,
    ):
        assert child.stdout
        for line in child.stdout:
            file.write(line)
            last_line = line.strip().removeprefix("specdec: error: ") or last_line
            if figures := re.search(r'\{"epoch".*\}$', line):
                on_figures(json.loads(figures[0]))
        child.wait()  # closing its standard input first would end it
    if child.returncode:
        cause = last_line if child.returncode > 0 else f"signal {-child.returncode} ended it"
        raise SpecDecError(f"fairseq-train failed: {cause} (its log is {log})")
