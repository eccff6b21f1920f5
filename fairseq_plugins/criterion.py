"""The drafters' losses as fairseq criteria. In validation they count tokens per pass too."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from fairseq import metrics
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.dataclass import FairseqDataclass
from omegaconf import II
from torch import Tensor

from fairseq_plugins.flags import described
from specdec.drafters import blockwise
from specdec.drafters.independent.model import EncodedSources, SpecDrafter
from specdec.drafters.independent.training import (
    GlancingSchedule,
    Loss,
    all_prefixes_loss,
    count_passes,
    glancing_loss,
    mask_blocks,
    random_prefix_lengths,
)
from specdec.errors import SpecDecError
from specdec.options import check_whole_number
from specdec.training.attached.examples import Sample
from specdec.training.attached.objective import Objective
from specdec.training.attached.settings import Settings

# The authors' schedule, for a run that sets no --max-update.
_DEFAULT_UPDATES = 300_000
_SMOOTHING = "the share of the loss that is spread over all tokens"
# A "place" is a depth in the block.
_PLACE_DECAY = "weight of each depth in the block, relative to the one before"

# A batch's summed loss, the number of its terms, and the figures to log.
Step = tuple[Tensor, int, dict[str, Any]]


@dataclass
class DrafterLossConfig(FairseqDataclass):
    cpu_bf16: bool = described(False, "compute in bfloat16, for CPUs that have it")


class DrafterCriterion(FairseqCriterion):
    """A subclass has `step(sample, model) -> Step`, which logs `passes` in validation."""

    def __init__(self, cfg: DrafterLossConfig, task: Any) -> None:
        super().__init__(task)
        self.cpu_bf16 = cfg.cpu_bf16

    def forward(self, model: Any, sample: dict[str, Any]) -> Step:
        loss, size, log = model(partial(self.step, sample))
        counts = {name: sample[name] for name in ("ntokens", "nsentences")}
        return loss, size, counts | {"loss": loss.data, "sample_size": size} | log

    def precision(self, device: torch.device) -> torch.autocast:
        if self.cpu_bf16 and device.type != "cpu":
            raise SpecDecError("--cpu-bf16 is for training on a CPU; a GPU has --fp16 and --amp")
        return torch.autocast("cpu", torch.bfloat16, enabled=self.cpu_bf16)

    @staticmethod
    def reduce_metrics(logs: list[dict[str, Any]]) -> None:
        loss, size, tokens, passes = (
            sum(log.get(name, 0) for log in logs)
            for name in ("loss", "sample_size", "ntokens", "passes")
        )
        metrics.log_scalar("loss", loss / max(size, 1) / math.log(2), size, round=3)
        if passes:
            # Weighted by passes, the mean over batches is all tokens over all passes.
            metrics.log_scalar("tokens_per_pass", tokens / passes, passes, round=3)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True


@dataclass
class IndependentConfig(DrafterLossConfig):
    label_smoothing: float = described(0.1, _SMOOTHING)


class IndependentCriterion(DrafterCriterion):
    """For the independent drafter. A subclass has `loss(model, sources, targets, lengths)`."""

    def __init__(self, cfg: IndependentConfig, task: Any) -> None:
        super().__init__(cfg, task)
        if not 0 <= cfg.label_smoothing < 1:
            raise SpecDecError("--label-smoothing must be 0 or more, and below 1")
        self.label_smoothing = cfg.label_smoothing

    def step(self, sample: dict[str, Any], model: Any) -> Step:
        drafter, log = model.drafter, {}
        targets, lengths = sample["target"], sample["target_lengths"]
        with self.precision(targets.device):
            sources = drafter.encode(sample["source"], sample["source_lengths"])
            loss = self.loss(model, sources, targets, lengths)
            if not drafter.training:
                log["passes"] = count_passes(drafter, sources, targets, lengths)
        return loss.total, loss.tokens, log


@dataclass
class GlancingConfig(IndependentConfig):
    glancing_ratio: float = described(
        0.5, "target tokens revealed for each mistake, at the start", "--start-p"
    )
    glancing_drop: float = described(0.2, "how far the glancing ratio falls", "--minus-p")
    glancing_updates: int = described(
        0, "updates over which the ratio falls (0: all)", "--total-up"
    )
    prefixes: int = described(1, "prefixes to draw from each sentence; they share its encoder pass")
    max_update: int = II("optimization.max_update")


@register_criterion("glancing", dataclass=GlancingConfig)
class GlancingCriterion(IndependentCriterion):
    """Glancing training (GLAT) for the independent, non-autoregressive drafter."""

    def __init__(self, cfg: GlancingConfig, task: Any) -> None:
        super().__init__(cfg, task)
        if not 0 <= cfg.glancing_drop <= cfg.glancing_ratio < 1:
            raise SpecDecError("--glancing-ratio must be below 1, and --glancing-drop from 0 to it")
        check_whole_number("prefixes", cfg.prefixes, least=1)
        check_whole_number("glancing_updates", cfg.glancing_updates, least=0)
        updates = cfg.glancing_updates or cfg.max_update or _DEFAULT_UPDATES
        self.schedule = GlancingSchedule(cfg.glancing_ratio, cfg.glancing_drop, updates)
        self.prefixes = cfg.prefixes

    def loss(self, model: Any, sources: EncodedSources, targets: Tensor, lengths: Tensor) -> Loss:
        drafter, examples = model.drafter, list(range(len(targets))) * self.prefixes
        starts = random_prefix_lengths(lengths[examples])
        size, positions = drafter.config.block_size, drafter.max_positions
        blocks = mask_blocks(targets[examples], lengths[examples], starts, size, positions)
        ratio = self.schedule.ratio(model.updates) if drafter.training else 0.0
        return glancing_loss(drafter, sources.select(examples), blocks, ratio, self.label_smoothing)


@register_criterion("glat_loss", dataclass=GlancingConfig)
class AuthorsCriterion(GlancingCriterion):
    """The glancing criterion, under the name that the SpecDec authors' scripts use."""


@dataclass
class AllPrefixesConfig(IndependentConfig):
    label_smoothing: float = described(0.0, _SMOOTHING)
    place_decay: float = described(Settings.place_decay, _PLACE_DECAY)


@register_criterion("all_prefixes", dataclass=AllPrefixesConfig)
class AllPrefixesCriterion(IndependentCriterion):
    """Causal masks let the blocks after all of a sentence's prefixes share one pass."""

    def __init__(self, cfg: AllPrefixesConfig, task: Any) -> None:
        super().__init__(cfg, task)
        self.place_decay = Settings(place_decay=cfg.place_decay).place_decay

    def loss(self, model: Any, sources: EncodedSources, targets: Tensor, lengths: Tensor) -> Loss:
        drafter = model.drafter
        if not drafter.config.is_causal or type(drafter).decode is not SpecDrafter.decode:
            raise SpecDecError(
                "--criterion all_prefixes needs --causal-masks, and a network that does not "
                "override `decode`: pass --criterion glancing"
            )
        weighting = self.place_decay, self.label_smoothing
        return all_prefixes_loss(drafter, sources, targets, lengths, *weighting)


@dataclass
class AnchoredConfig(DrafterLossConfig):
    place_decay: float = described(Settings.place_decay, _PLACE_DECAY)
    state_loss: float = described(
        Settings.state_loss, "weight of the loss for predicting the verifier's states"
    )


@register_criterion("anchored", dataclass=AnchoredConfig)
class AnchoredCriterion(DrafterCriterion):
    """The attached drafter's loss. A block starts from every target position, its anchor."""

    def __init__(self, cfg: AnchoredConfig, task: Any) -> None:
        super().__init__(cfg, task)
        settings = Settings(place_decay=cfg.place_decay, state_loss=cfg.state_loss)
        self.objective = Objective(task.teacher, settings.place_decay, settings.state_loss)

    def step(self, sample: dict[str, Any], model: Any) -> Step:
        examples = Sample(sample["sources"], sample["targets"], sample["states"])
        precision = self.precision(examples.sources[0].device)
        losses = self.objective.losses(model.drafter, model.state_guess, examples, precision)
        log: dict[str, Any] = {"loss": losses.of_tokens}
        if not model.drafter.training:
            log["passes"] = self.objective.passes(model.drafter, examples, precision)
        return losses.total, losses.queries, log


@dataclass
class BlockwiseLossConfig(DrafterLossConfig):
    place_decay: float = described(Settings.place_decay, _PLACE_DECAY)


@register_criterion("blockwise", dataclass=BlockwiseLossConfig)
class BlockwiseCriterion(DrafterCriterion):
    """The cross-entropy of the heads of Blockwise Decoding."""

    def __init__(self, cfg: BlockwiseLossConfig, task: Any) -> None:
        super().__init__(cfg, task)
        self.place_decay = Settings(place_decay=cfg.place_decay).place_decay

    def step(self, sample: dict[str, Any], model: Any) -> Step:
        heads, log = model.drafter, {}
        teacher, targets = self.task.teacher, sample["targets"]
        states = teacher.batch(sample["sources"], targets, sample["states"]).decoder_states
        answers = blockwise.tokens_ahead(targets, heads.config.block_size)
        with self.precision(states.device):
            loss, size = blockwise.heads_loss(
                heads, teacher.logits, states, answers, self.place_decay
            )
            if not heads.training:
                log["passes"] = blockwise.count_passes(heads, teacher.logits, states, answers)
        return loss, size, log
