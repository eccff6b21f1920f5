"""The stages of `specdec train`, in order. Each resumes from what an earlier run has saved."""

import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import torch
from tqdm import tqdm

from specdec.api import Generator
from specdec.drafters.attached.checkpoint import StoredDrafter, compacted
from specdec.drafters.attached.teacher import Teacher
from specdec.drafters.choice import attached_choice, open_attached
from specdec.drafters.task import Task
from specdec.errors import SpecDecError
from specdec.hardware import cpu_name
from specdec.io.reading import LineReader
from specdec.kernels.threads import at_most_threads
from specdec.loaders.identity import portable_name
from specdec.options import Options, flag
from specdec.resuming.parts import Shard
from specdec.training.attached import building
from specdec.training.attached.examples import Examples
from specdec.training.attached.saving import Saved
from specdec.training.attached.settings import Settings, Sizes
from specdec.training.attached.trainer import Trainer, check_precision, completed
from specdec.training.distillation.corpora import text_corpus
from specdec.training.distillation.folder import teacher_for
from specdec.training.distillation.run import Distillation
from specdec.training.pipeline.card import Provenance, model_card
from specdec.training.pipeline.distilled import Distilled
from specdec.training.pipeline.plan import Plan, make_plan, write_sample
from specdec.training.pipeline.starting import related_start
from specdec.training.pipeline.text import Text
from specdec.training.pipeline.trial import Trial, trial_seconds, try_drafter
from specdec.training.pipeline.workspace import Workspace

# For data that was distilled elsewhere, at an unknown speed.
_USUAL_TRIAL_SHARE, _LONGEST_TRIAL = 0.03, 60
# Training gets this share of the time even if distillation has overrun.
_MIN_TRAINING_SHARE = 0.1
_SECONDS_BETWEEN_REPORTS = 60


@dataclass(frozen=True)
class Wanted:
    """What the user has asked of the drafter."""

    task: Task
    # The name of a trained drafter to go on from, or "none". None leaves the choice to the run.
    start_from: str | None
    # The fields of `Sizes` and of `Settings` that flags have set.
    sizes: Mapping[str, Any]
    settings: Mapping[str, Any]


@dataclass
class Training:
    # This generator has no drafter.
    generator: Generator
    wanted: Wanted
    work: Workspace
    shard: Shard
    seconds: float
    # The `time.monotonic` at which the run would have begun, had it never been interrupted.
    began: float
    tell: Callable[[str], object]
    # Makes a progress bar, given its total and its unit.
    progress: Callable[[int, str], AbstractContextManager[tqdm]]
    # How much of the text there was no time for. None for data that was distilled elsewhere.
    spare_lines: int | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        """Finds mistakes now, so that they need not wait for distillation."""
        wanted, self.checkpoint = self.wanted, self.generator.checkpoint
        self._device = self.generator.backend.device
        self._trial_seconds = min(_USUAL_TRIAL_SHARE * self.seconds, _LONGEST_TRIAL)
        self._sizes, self._settings = Sizes(**wanted.sizes), Settings(**wanted.settings)
        check_precision(self._settings, self._device)
        if wanted.start_from in (None, "none"):
            vocabulary = self.checkpoint.config.decoder.vocab_size
            building.config_for(self._sizes, self.checkpoint.config.width, vocabulary)
        else:
            building.refuse_sizes(list(wanted.sizes))
            open_attached(wanted.start_from, self.checkpoint)

    def distill(
        self,
        text: Text,
        dev: Text | None,
        options: Options,
        settings: dict[str, Any],
        model_digest: str,
    ) -> Distilled:
        """`settings` holds the flags outside `options` that also affect the stored data."""
        generator, work, processes = self.generator, self.work, self.shard.world_size

        def time_training(examples: Examples) -> float:
            teacher = Teacher(self.checkpoint, generator.logit_rules(options).start_token)
            examples = examples if settings["keep_states"] else replace(examples, read_states=None)
            with at_most_threads(generator.threads):
                return self._new_trainer(teacher, examples, None).seconds_an_example()

        def planned() -> dict[str, Any]:
            plan = make_plan(text, generator, options, self.seconds, processes, time_training)
            write_sample(text, dev, plan.lines, work.train_text, work.valid_text)
            return asdict(plan)

        plan = Plan(**work.decide_once("plan", planned))
        self.spare_lines = max(text.count - plan.lines, 0)
        batch_size = options.batch_size or plan.batch_size
        options = replace(options, batch_size=batch_size, max_new_tokens=plan.max_new_tokens)
        with LineReader(str(work.train_text)) as train, LineReader(str(work.valid_text)) as valid:
            corpus = text_corpus(self.checkpoint, train, valid)
            held_out = len(corpus.splits["valid"])
            self._trial_seconds = trial_seconds(held_out, plan.seconds_a_line * processes)
            distillation = Distillation(generator, corpus, options)
            settings = settings | {"digest_files": lambda _: model_digest}
            folder = distillation.open_folder(work.distilled, plan.part_size, "none", **settings)
            done = sum(len(part.examples) for part in folder.parts if part not in folder.missing)
            self.began -= done * plan.seconds_a_line
            parts = folder.share(self.shard)
            if folder.missing:
                self.tell(f"distilling {plan.lines:,} of the {text.count:,} lines of {text.name}")
            with self.progress(count := sum(len(part.examples) for part in parts), "line") as bar:
                distillation.decode(folder, parts, self._counter(count, bar))
            while not folder.finish():  # the other processes are still at it
                time.sleep(1)
        return Distilled(work.distilled)

    def _counter(self, total: int, bar: tqdm) -> Callable[[], None]:
        """Counts a distilled line. A log, which shows no bar, gets a line every minute."""
        done, reported = 0, time.monotonic()

        def count() -> None:
            nonlocal done, reported
            done += 1
            bar.update()
            if bar.disable and time.monotonic() - reported > _SECONDS_BETWEEN_REPORTS:
                self.tell(f"distillation is {done / total:.0%} done")
                reported = time.monotonic()

        return count

    def train(self, data: Distilled) -> tuple[StoredDrafter, int]:
        """The drafter in the form that will be stored, and the number of its updates."""

        def time_left() -> float:
            reserved = time.monotonic() - self.began + self._trial_seconds
            return max(self.seconds - reserved, _MIN_TRAINING_SHARE * self.seconds)

        with at_most_threads(self.generator.threads):
            teacher = teacher_for(self.checkpoint, data.path)
            trainer = self._trainer(teacher, data.training_examples(teacher))
            seconds = self.work.decide_once("training_seconds", time_left)
            resumed = f", from update {trainer.updates:,}" if trainer.updates else ""
            self.tell(f"training for up to {seconds / 60:.1f} minutes{resumed}")
            held_out = data.held_out_examples(teacher)
            with self.progress(100, "%") as bar:
                for status in trainer.run(seconds, held_out, self.work.checkpoints, self.shard):
                    bar.update(int(100 * status.done) - bar.n)
                    if status.tokens_per_pass:
                        self.tell(str(status))
        name, drafter = portable_name(str(self.work.output)), trainer.drafter
        tensors, task = compacted(drafter.state_dict()), self.wanted.task
        return StoredDrafter(
            name, drafter.config, teacher.identity, tensors.copy, task
        ), trainer.updates

    def _trainer(self, teacher: Teacher, examples: Examples) -> Trainer:
        saved = Saved.find(self.work.checkpoints)
        if not saved:
            self.work.note("start", start := self._start())
            if start and not self.wanted.start_from:
                self.tell(f"starting from the shipped drafter {start} (see --start-from)")
            return self._new_trainer(teacher, examples, start)
        config, sizes = saved.config, building.sizes_of(saved.config)
        for name, value in self.wanted.sizes.items():
            asked = replace(sizes, **{name: value})
            if building.config_for(asked, config.verifier_width, config.vocabulary_size) != config:
                raise SpecDecError(
                    f"{self.work.output} holds a drafter with another {flag(name)}: go on with "
                    "the same one, or leave it out"
                )
        settings = completed(replace(saved.settings, **self.wanted.settings), examples, False)
        settings = replace(settings, amp=self._settings.amp, cpu_bf16=self._settings.cpu_bf16)
        return Trainer.resumed(saved, teacher, examples, settings, self._device)

    def _start(self) -> str | None:
        if named := self.wanted.start_from:
            return None if named == "none" else named
        if self.wanted.sizes:
            return None
        return self.work.decide_once("related", lambda: related_start(self.checkpoint, self.tell))

    def _new_trainer(self, teacher: Teacher, examples: Examples, start: str | None) -> Trainer:
        torch.manual_seed(self._settings.seed)
        dropout, knows_task = self._settings.dropout, False
        if start is None:
            drafter = building.new_drafter(self._sizes, dropout, teacher, examples)
        else:
            drafter, knows_task = building.trained_drafter(
                start, dropout, teacher, examples, self.wanted.task
            )
        settings = completed(self._settings, examples, knows_task)
        return Trainer(drafter, bool(start), teacher, examples, settings, self._device)

    def finish(self, data: Distilled, drafter: StoredDrafter, origin: Provenance) -> Trial:
        """Measure the drafter, and write its folder."""
        plain = self.generator
        drafted = plain.with_drafter(attached_choice(drafter, self.checkpoint))
        self.tell("measuring on held-out lines")
        trial = try_drafter(drafted, plain, data.held_out_sources, data.options)
        # A run of an earlier release noted no start, and chose none by itself.
        if start := self.work.decide_once("start", lambda: self.wanted.start_from):
            origin = replace(origin, start=portable_name(start))
        card = model_card(drafter, data, origin, f"{trial}; on {_hardware(plain)}")
        drafter.write_folder(self.work.output, card)
        return trial


def _hardware(generator: Generator) -> str:
    if (device := generator.backend.device).type == "cuda":
        return torch.cuda.get_device_name(device)
    instructions = torch.backends.cpu.get_cpu_capability()
    return f"{cpu_name()} ({instructions}), with --threads {generator.threads}"
