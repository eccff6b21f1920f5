"""The stages of `specdec train`, in order. Each goes on from what an earlier run has left."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from specdec.engine.drafters import load_attached
from specdec.engine.long_jobs.shard import Shard
from specdec.engine.models import Models
from specdec.engine.prepare import Preparer
from specdec.hardware import cpu_name
from specdec.loaders.attached import StoredDrafter
from specdec.loaders.fairseq.stored import StoredModel, read_checkpoint
from specdec.loaders.identity import portable_name
from specdec.options import Options
from specdec.text.reading import LineReader
from specdec.training.distillation.corpora import text_corpus
from specdec.training.distillation.run import describe_run, distill_parts, open_folder
from specdec.training.pipeline import trainer
from specdec.training.pipeline.card import Provenance, model_card
from specdec.training.pipeline.distilled import Distilled
from specdec.training.pipeline.plan import Plan, Text, make_plan, write_sample
from specdec.training.pipeline.trial import Trial, try_drafter
from specdec.training.pipeline.workspace import Workspace

_TRIAL_SHARE, _LONGEST_TRIAL = 0.02, 120
# fairseq-train's clock leaves out its start-up and its last validation.
_UNCOUNTED_SECONDS = 40
# Training gets this share of the time even if distillation has overrun.
_LEAST_TRAINING_SHARE = 0.1


@dataclass
class Training:
    models: Models
    work: Workspace
    shard: Shard
    seconds: float
    # By `time.monotonic`: when the run began, as if it had never been interrupted.
    began: float
    tell: Callable[[str], object]
    # From a total and its unit.
    progress: Callable[[int, str], AbstractContextManager[tqdm]]

    def distill(
        self, text: Text, dev: Text | None, options: Options, settings: dict[str, Any]
    ) -> Distilled:
        """`settings` are the flags, beside the options, that decide what is stored."""
        checkpoint, work = self.models.checkpoint, self.work

        def planned() -> dict[str, Any]:
            preparer, loop = Preparer(checkpoint, options), self.models.loop(options)
            plan = make_plan(text, preparer, loop, self.seconds, self.shard.world_size)
            write_sample(text, dev, plan.lines, work.train_text, work.valid_text)
            return asdict(plan)

        plan = Plan(**work.settled("plan", planned))
        batch_size = options.batch_size or plan.batch_size
        options = replace(options, batch_size=batch_size, max_new_tokens=plan.max_new_tokens)
        with LineReader(str(work.train_text)) as train, LineReader(str(work.valid_text)) as valid:
            corpus = text_corpus(checkpoint, train, valid)
            run = describe_run(checkpoint, corpus, options, "none", **settings)
            folder = open_folder(work.distilled, checkpoint, corpus, options, run, plan.part_size)
            done = sum(len(part.examples) for part in folder.parts if part not in folder.missing)
            self.began -= done * plan.seconds_a_line
            parts = folder.share(self.shard)
            if folder.missing:
                self.tell(f"distilling {plan.lines:,} of the {text.count:,} lines of {text.name}")
            preparer, loop = Preparer(checkpoint, options), self.models.loop(options)
            with self.progress(sum(len(part.examples) for part in parts), "line") as bar:
                distill_parts(parts, corpus, folder, preparer, loop, bar.update)
            while not folder.finish():  # the other processes are still at it
                time.sleep(1)
        return Distilled(work.distilled)

    def train(self, data: Distilled, more_flags: Sequence[str]) -> list[str]:
        """Returns the flags that fairseq-train was given, but for the paths."""

        def time_left() -> float:
            kept_back = time.monotonic() - self.began + self._trial_seconds + _UNCOUNTED_SECONDS
            return max(self.seconds - kept_back, _LEAST_TRAINING_SHARE * self.seconds)

        seconds, work = self.work.settled("training_seconds", time_left), self.work
        device = self.models.verifier.device
        flags = [*trainer.fairseq_flags(data, seconds, device, self.shard), *more_flags]
        paths = [data.path.absolute(), "--save-dir", work.checkpoints.absolute()]
        arguments = [*map(str, paths), f"--verifier={self.models.checkpoint.name}", *flags]
        if self.shard.rank == 0:
            trainer.mend_checkpoints(work.checkpoints)
        self.tell(f"training for up to {seconds / 60:.1f} minutes")
        with self.progress(round(seconds), "s") as bar:

            def show(figures: dict[str, Any]) -> None:
                if "wall" in figures:
                    bar.update(min(round(float(figures["wall"])), round(seconds)) - bar.n)
                if chained := figures.get("valid_tokens_per_pass"):
                    updates = figures["valid_num_updates"]
                    self.tell(f"update {updates}: {chained} tokens per pass with a chain of drafts")

            log = work.path / f"train{self.shard.rank}.log"
            trainer.run_fairseq(arguments, self.models.threads, log, show)
        return flags

    def finish(self, data: Distilled, provenance: Provenance) -> Trial:
        """Try the drafter as it will be stored, and write its folder."""
        checkpoint, verifier = self.models.checkpoint, self.models.verifier
        last = self.work.checkpoints / trainer.LAST_CHECKPOINT
        stored = StoredDrafter.from_fairseq(StoredModel.read(last))
        trial = try_drafter(
            verifier,
            load_attached(stored, checkpoint, verifier),
            data.held_out_sources,
            Preparer(checkpoint, data.options).row_rules(),
            self._trial_seconds,
            self.models.most_threads,
        )
        name, updates = portable_name(str(self.work.output)), _updates(last)
        figures = f"{trial}; {_hardware(verifier.device, verifier.precision, self.models.threads)}"
        card = model_card(name, stored, data, provenance, updates, figures)
        stored.write_folder(self.work.output, card)
        return trial

    @property
    def _trial_seconds(self) -> float:
        return min(_TRIAL_SHARE * self.seconds, _LONGEST_TRIAL)


def _updates(checkpoint: Path) -> int:
    return read_checkpoint(checkpoint)["optimizer_history"][-1]["num_updates"]


def _hardware(device: torch.device, dtype: torch.dtype, threads: int) -> str:
    precision = str(dtype).removeprefix("torch.")
    if device.type == "cuda":
        return f"{precision} on {torch.cuda.get_device_name(device)}"
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{precision} on {cpu_name()} ({instructions}), --threads {threads}"
