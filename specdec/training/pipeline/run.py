"""The stages of `specdec train`, in order. Each resumes from what an earlier run has saved."""

import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch
from tqdm import tqdm

from specdec.api import Generator
from specdec.drafters.attached.checkpoint import StoredDrafter, starting_points_for
from specdec.drafters.choice import attached_choice, open_attached
from specdec.hardware import cpu_name
from specdec.io.reading import LineReader
from specdec.loaders.fairseq.stored import StoredModel, read_checkpoint
from specdec.loaders.identity import portable_name
from specdec.loaders.opening import commit_of
from specdec.options import Options
from specdec.resuming.parts import Shard
from specdec.training.checkpoints import LAST_CHECKPOINT, repair_checkpoints
from specdec.training.distillation.corpora import text_corpus
from specdec.training.distillation.run import Distillation
from specdec.training.pipeline import trainer
from specdec.training.pipeline.card import Provenance, model_card
from specdec.training.pipeline.plan import Plan, Text, make_plan, write_sample
from specdec.training.pipeline.trainer import Distilled
from specdec.training.pipeline.trial import Trial, try_drafter
from specdec.training.pipeline.workspace import Workspace

_TRIAL_SHARE, _LONGEST_TRIAL = 0.02, 120
# fairseq-train's clock leaves out its start-up and its last validation.
_UNCOUNTED_SECONDS = 40
# Training gets this share of the time even if distillation has overrun.
_MIN_TRAINING_SHARE = 0.1


@dataclass
class Training:
    # This generator has no drafter.
    generator: Generator
    work: Workspace
    shard: Shard
    seconds: float
    # The `time.monotonic` at which the run would have begun, had it never been interrupted.
    began: float
    tell: Callable[[str], object]
    # Makes a progress bar, given its total and its unit.
    progress: Callable[[int, str], AbstractContextManager[tqdm]]
    # The name of a trained drafter to go on from.
    start_from: str | None = None

    def __post_init__(self) -> None:
        self.checkpoint = self.generator.checkpoint
        if self.start_from is not None:  # a wrong name must not wait for distillation
            open_attached(self.start_from, self.checkpoint)

    def starting_points(self) -> list[str]:
        """The trained drafters that this run could have started from."""
        return [] if self.start_from else starting_points_for(self.checkpoint)

    def distill(
        self,
        text: Text,
        dev: Text | None,
        options: Options,
        settings: dict[str, Any],
        model_digest: str,
    ) -> Distilled:
        """`settings` holds the flags outside `options` that also affect the stored data."""
        generator, work = self.generator, self.work

        def planned() -> dict[str, Any]:
            plan = make_plan(text, generator, options, self.seconds, self.shard.world_size)
            write_sample(text, dev, plan.lines, work.train_text, work.valid_text)
            return asdict(plan)

        plan = Plan(**work.decide_once("plan", planned))
        batch_size = options.batch_size or plan.batch_size
        options = replace(options, batch_size=batch_size, max_new_tokens=plan.max_new_tokens)
        with LineReader(str(work.train_text)) as train, LineReader(str(work.valid_text)) as valid:
            distillation = Distillation(
                generator, text_corpus(self.checkpoint, train, valid), options
            )
            settings = settings | {"digest_files": lambda _: model_digest}
            folder = distillation.open_folder(work.distilled, plan.part_size, "none", **settings)
            done = sum(len(part.examples) for part in folder.parts if part not in folder.missing)
            self.began -= done * plan.seconds_a_line
            parts = folder.share(self.shard)
            if folder.missing:
                self.tell(f"distilling {plan.lines:,} of the {text.count:,} lines of {text.name}")
            with self.progress(sum(len(part.examples) for part in parts), "line") as bar:
                distillation.decode(folder, parts, bar.update)
            while not folder.finish():  # the other processes are still at it
                time.sleep(1)
        return Distilled(work.distilled)

    def train(self, data: Distilled, more_flags: Sequence[str]) -> list[str]:
        """Run fairseq-train, and return the flags that it was given, without the paths."""

        def time_left() -> float:
            reserved = time.monotonic() - self.began + self._trial_seconds + _UNCOUNTED_SECONDS
            return max(self.seconds - reserved, _MIN_TRAINING_SHARE * self.seconds)

        seconds, work = self.work.decide_once("training_seconds", time_left), self.work
        device = self.generator.backend.device
        flags = trainer.fairseq_flags(data, seconds, device, self.shard, bool(self.start_from))
        flags += more_flags
        paths = [data.path.absolute(), "--save-dir", work.checkpoints.absolute()]
        arguments = [*map(str, paths), f"--verifier={self.checkpoint.name}", *flags]
        arguments += [f"--start-from={self.start_from}"] if self.start_from else []
        if commit := commit_of(self.checkpoint):
            arguments.append(f"--verifier-revision={commit}")
        if self.shard.rank == 0:
            repair_checkpoints(work.checkpoints)
        self.tell(f"training for up to {seconds / 60:.1f} minutes")
        with self.progress(round(seconds), "s") as bar:

            def show(figures: dict[str, Any]) -> None:
                if "wall" in figures:
                    bar.update(min(round(float(figures["wall"])), round(seconds)) - bar.n)
                if chained := figures.get("valid_tokens_per_pass"):
                    updates = figures["valid_num_updates"]
                    self.tell(f"update {updates}: {chained} tokens per pass with a chain of drafts")

            log = work.path / f"train{self.shard.rank}.log"
            trainer.run_fairseq(arguments, self.generator.threads, log, show)
        return flags

    def finish(self, data: Distilled, provenance: Provenance) -> Trial:
        """Measure the drafter in the form that will be stored, and write its folder."""
        last, plain = self.work.checkpoints / LAST_CHECKPOINT, self.generator
        stored = StoredDrafter.from_fairseq(StoredModel.read(last))
        drafted = plain.with_drafter(attached_choice(stored, self.checkpoint))
        trial = try_drafter(
            drafted, plain, data.held_out_sources, data.options, self._trial_seconds
        )
        name = portable_name(str(self.work.output))
        updates = read_checkpoint(last)["optimizer_history"][-1]["num_updates"]
        figures = f"{trial}; {_hardware(self.generator)}"
        card = model_card(name, stored, data, provenance, updates, figures)
        stored.write_folder(self.work.output, card)
        return trial

    @property
    def _trial_seconds(self) -> float:
        return min(_TRIAL_SHARE * self.seconds, _LONGEST_TRIAL)


def _hardware(generator: Generator) -> str:
    device, precision = generator.backend.device, generator.backend.precision_name
    if device.type == "cuda":
        return f"{precision} on {torch.cuda.get_device_name(device)}"
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{precision} on {cpu_name()} ({instructions}), --threads {generator.threads}"
