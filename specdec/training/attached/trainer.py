"""The training loop. It ends when its time is up, and saves about once a minute."""

import math
import time
from collections.abc import Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import nn

from specdec.drafters.attached.model import AttachedModel
from specdec.drafters.attached.teacher import Teacher
from specdec.errors import SpecDecError, failing_as, option, out_of_memory_advice
from specdec.kernels.linear import has_bfloat16_arithmetic
from specdec.resuming.parts import Shard
from specdec.training.attached import replicas
from specdec.training.attached.building import state_predictor
from specdec.training.attached.examples import Examples
from specdec.training.attached.objective import Objective
from specdec.training.attached.padding import round_up_rows
from specdec.training.attached.saving import Saved
from specdec.training.attached.settings import Settings
from specdec.training.muon import Muon
from specdec.training.schedule import rate_share

_SECONDS_BETWEEN_SAVES = 60
_OUTPUT_TOKENS_PER_UPDATE, _MAX_BATCH_TOKENS = 1200, 4096
# The figure only shows progress, so it may be rough.
_VALIDATED_TOKENS = 1200
# After this many epochs the drafter has learned what the data can teach, so the run ends early.
_MAX_EPOCHS, _MAX_EPOCHS_IF_TRAINED = 15, 5
# A drafter that knows the task gets a lower rate, so that a little new data does not undo that.
_RATE, _RATE_IF_TRAINED = 0.005, 0.0015


class Status(NamedTuple):
    updates: int
    epochs: float
    # The share of the run that is done.
    done: float
    # The last batch's, in nats for a token.
    loss: float
    # After a save: on held-out examples, with a chain of drafts.
    tokens_per_pass: float | None

    def __str__(self) -> str:
        return (
            f"update {self.updates:,}: {self.tokens_per_pass:.2f} tokens per pass with a chain of "
            f"drafts, loss {self.loss:.2f}, epoch {self.epochs:.1f}, {self.done:.0%} done"
        )


def completed(settings: Settings, data: Examples, knows_task: bool) -> Settings:
    """Fill in what the data decides. `knows_task` is for a drafter that was trained on the task."""
    tokens = _OUTPUT_TOKENS_PER_UPDATE * int(data.sizes.sum()) // int(data.target_lengths.sum())
    epochs = _MAX_EPOCHS_IF_TRAINED if knows_task else _MAX_EPOCHS
    return replace(
        settings,
        lr=settings.lr or (_RATE_IF_TRAINED if knows_task else _RATE),
        max_tokens=settings.max_tokens or min(tokens, _MAX_BATCH_TOKENS),
        max_epoch=settings.max_epoch or (None if settings.max_update else epochs),
    )


def check_precision(settings: Settings, device: torch.device) -> None:
    if settings.cpu_bf16 and device.type != "cpu":
        raise SpecDecError("--cpu-bf16 is for training on a CPU; a GPU has --amp")
    if settings.amp and device.type == "cpu":
        raise SpecDecError("--amp is for training on a GPU; a CPU has --cpu-bf16")


class Trainer:
    def __init__(
        self,
        drafter: AttachedModel,
        is_trained: bool,
        teacher: Teacher,
        data: Examples,
        settings: Settings,
        device: torch.device,
    ) -> None:
        """`settings` are from `completed`."""
        assert settings.lr
        assert settings.max_tokens
        self.drafter, self.settings, self._data, self._device = drafter, settings, data, device
        self._predictor = state_predictor(drafter.config, is_trained)
        # The names and their order are those of fairseq-train's checkpoints.
        self._network = nn.ModuleDict({"drafter": drafter, "state_guess": self._predictor})
        self._parameters = list(self._network.to(device).parameters())
        self._peak_rate, self._max_tokens = settings.lr, settings.max_tokens
        self._optimizer = Muon(self._parameters, settings.lr, settings.weight_decay)
        self._objective = Objective(teacher, settings.place_decay, settings.state_loss)
        self._batches = data.batches(settings.max_tokens, settings.max_sentences)
        self._scaler = torch.amp.GradScaler(device.type, init_scale=128.0, enabled=settings.amp)
        in_bfloat16 = has_bfloat16_arithmetic() if settings.cpu_bf16 is None else settings.cpu_bf16
        self._is_16_bit = in_bfloat16 if device.type == "cpu" else settings.amp
        if self._is_16_bit and device.type == "cpu":
            round_up_rows(self._network)
        self.updates, self._seconds = 0, 0.0

    @classmethod
    def resumed(
        cls,
        saved: Saved,
        teacher: Teacher,
        data: Examples,
        settings: Settings,
        device: torch.device,
    ) -> "Trainer":
        drafter = AttachedModel(saved.config, settings.dropout)
        trainer = cls(drafter, True, teacher, data, settings, device)
        with failing_as("the run's checkpoint is damaged", KeyError, RuntimeError, ValueError):
            trainer._network.load_state_dict(saved.weights)
            groups = trainer._optimizer.state_dict()["param_groups"]
            trainer._optimizer.load_state_dict(saved.optimizer | {"param_groups": groups})
        trainer.updates, trainer._seconds = saved.updates, saved.seconds
        return trainer

    def run(
        self, seconds: float, held_out: Examples, folder: Path, shard: Shard
    ) -> Iterator[Status]:
        """Train until `seconds` have gone, counting earlier runs, and yield after each update."""
        settings, per_epoch = self.settings, len(self._batches) / shard.world_size
        by_epochs = math.ceil(settings.max_epoch * per_epoch) if settings.max_epoch else math.inf
        last_update = min(settings.max_update or math.inf, by_epochs)

        def done() -> float:
            return max(self.updates / last_update, self._seconds / seconds)

        with replicas.joined(shard, self._device):
            replicas.copy_from_first(list(self._network.state_dict().values()))
            began, saved_at = time.monotonic() - self._seconds, self._seconds
            batches = self._order(self.updates * shard.world_size + shard.rank, shard.world_size)
            torch.manual_seed(settings.seed + self.updates * shard.world_size + shard.rank)
            while done() < 1:
                share = rate_share(
                    self.updates, done(), settings.warmup_updates, settings.decay_share
                )
                loss = self.update(next(batches), share)
                # Different clocks would give different rates, and the copies would drift apart.
                clock = torch.tensor(time.monotonic() - began, device=self._device)
                replicas.copy_from_first([clock])
                self._seconds, tokens_per_pass = clock.item(), None
                interval = settings.save_interval_updates
                is_due = self._seconds - saved_at >= _SECONDS_BETWEEN_SAVES or done() >= 1
                if shard.rank == 0 and (is_due or (interval and self.updates % interval == 0)):
                    self._saved().write(folder)
                    saved_at, tokens_per_pass = self._seconds, self.tokens_per_pass(held_out)
                epochs = self.updates / per_epoch
                yield Status(self.updates, epochs, min(done(), 1), loss, tokens_per_pass)

    def update(self, batch: list[int], share_of_rate: float) -> float:
        """Take one step on these examples, and return their loss for a token."""
        self._network.train()
        with out_of_memory_advice(f"lower {option('max_tokens')}"):
            sample = self._data.sample(batch).to(self._device)
            losses = self._objective.losses(self.drafter, self._predictor, sample, self._precision)
            sums = torch.stack([losses.of_tokens, losses.of_tokens.new_tensor(losses.queries)])
            replicas.add_up([sums])
            self._scaler.scale(losses.total / sums[1]).backward()
        replicas.add_up([each.grad for each in self._parameters if each.grad is not None])
        self._scaler.unscale_(self._optimizer)
        norm = nn.utils.clip_grad_norm_(self._parameters, self.settings.clip_norm or math.inf)
        if not (self.settings.amp or norm.isfinite()):  # in float16, the scaler skips such a step
            raise SpecDecError(f"training diverged at update {self.updates + 1}: lower --lr")
        for group in self._optimizer.param_groups:
            group["lr"] = self._peak_rate * share_of_rate
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()
        self.updates += 1
        return float(sums[0] / sums[1])

    @torch.no_grad()
    def tokens_per_pass(self, examples: Examples) -> float:
        """With a chain of drafts, on some of the examples. A tree makes more."""
        self._network.eval()
        chosen = examples.evenly(math.ceil(_VALIDATED_TOKENS / examples.target_lengths.mean()))
        # Every depth is computed here, so a token takes more memory than in training.
        batches = examples.batches(self._max_tokens // 4, among=chosen)
        samples = (examples.sample(batch).to(self._device) for batch in batches)
        passes = sum(self._objective.passes(self.drafter, s, self._precision) for s in samples)
        return int(examples.target_lengths[chosen].sum()) / passes

    def seconds_an_example(self) -> float:
        """Times some updates that change no weight. The first is slow, and does not count."""
        batch, times = self._batches[len(self._batches) // 2], []
        for _ in range(3):
            began = time.monotonic()
            self.update(batch, share_of_rate=0)
            times.append(time.monotonic() - began)
        tokens = self._data.sizes[batch].sum()
        return float(min(times[1:]) / tokens * self._data.sizes.mean())

    @property
    def _precision(self) -> torch.autocast:
        return torch.autocast(self._device.type, enabled=self._is_16_bit)

    def _order(self, first: int, step: int) -> Iterator[list[int]]:
        """Every `step`th batch from the `first` on. Each epoch has an order of its own."""
        shuffled, order = -1, np.arange(0)
        for position in count(first, step):
            epoch, index = divmod(position, len(self._batches))
            if epoch != shuffled:
                random = np.random.default_rng([self.settings.seed, epoch])
                shuffled, order = epoch, random.permutation(len(self._batches))
            yield self._batches[order[index]]

    def _saved(self) -> Saved:
        states = self._network.state_dict(), self._optimizer.state_dict()
        return Saved(self.drafter.config, self.settings, *states, self.updates, self._seconds)
