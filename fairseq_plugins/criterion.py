"""The glancing loss as a fairseq criterion. In validation it counts tokens per pass too."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from fairseq import metrics
from fairseq.criterions import FairseqCriterion, register_criterion
from fairseq.dataclass import FairseqDataclass
from omegaconf import II
from torch import Tensor

from specdec.errors import SpecDecError
from specdec.options import check_whole_number
from specdec.training.blocks import mask_blocks, random_prefix_lengths
from specdec.training.glancing import GlancingSchedule, glancing_loss
from specdec.training.validation import count_passes

# The authors' schedule, for a run that sets no --max-update.
_DEFAULT_UPDATES = 300_000


def _flag(default: Any, about: str, alias: str | None = None) -> Any:
    return field(default=default, metadata={"help": about, "argparse_alias": alias})


@dataclass
class GlancingConfig(FairseqDataclass):
    label_smoothing: float = _flag(0.1, "the share of the loss that is spread over all tokens")
    glancing_ratio: float = _flag(0.5, "tokens revealed for each mistake, at first", "--start-p")
    glancing_drop: float = _flag(0.2, "how far that ratio falls", "--minus-p")
    glancing_updates: int = _flag(0, "updates that it falls over (0: all of them)", "--total-up")
    prefixes: int = _flag(1, "prefixes to draw from each sentence; they share its encoder pass")
    cpu_bf16: bool = _flag(False, "compute in bfloat16, for CPUs that have it")
    max_update: int = II("optimization.max_update")


@register_criterion("glancing", dataclass=GlancingConfig)
class GlancingCriterion(FairseqCriterion):
    def __init__(self, cfg: GlancingConfig, task: Any) -> None:
        super().__init__(task)
        if not 0 <= cfg.glancing_drop <= cfg.glancing_ratio < 1:
            raise SpecDecError("--glancing-ratio must be below 1, and --glancing-drop from 0 to it")
        if not 0 <= cfg.label_smoothing < 1:
            raise SpecDecError("--label-smoothing must be 0 or more, and below 1")
        check_whole_number("prefixes", cfg.prefixes, least=1)
        check_whole_number("glancing_updates", cfg.glancing_updates, least=0)
        updates = cfg.glancing_updates or cfg.max_update or _DEFAULT_UPDATES
        self.schedule = GlancingSchedule(cfg.glancing_ratio, cfg.glancing_drop, updates)
        self.label_smoothing, self.prefixes = cfg.label_smoothing, cfg.prefixes
        self.cpu_bf16 = cfg.cpu_bf16

    def forward(self, model: Any, sample: dict[str, Any]) -> tuple[Tensor, int, dict[str, Any]]:
        return model(lambda drafter: self._run(drafter, model.updates, sample))

    def _run(
        self, drafter: Any, update: int, sample: dict[str, Any]
    ) -> tuple[Tensor, int, dict[str, Any]]:
        targets, lengths = sample["target"], sample["target_lengths"]
        if self.cpu_bf16 and not targets.is_cpu:
            raise SpecDecError("--cpu-bf16 is for training on a CPU; on a GPU, pass --fp16")
        log = {"ntokens": sample["ntokens"], "nsentences": len(targets)}
        with torch.autocast("cpu", torch.bfloat16, enabled=self.cpu_bf16):
            sources = drafter.encode(sample["source"], sample["source_lengths"])
            rows = list(range(len(targets))) * self.prefixes
            starts = random_prefix_lengths(lengths[rows])
            size, positions = drafter.config.block_size, drafter.max_positions
            blocks = mask_blocks(targets[rows], lengths[rows], starts, size, positions)
            ratio = self.schedule.ratio(update) if drafter.training else 0.0
            loss = glancing_loss(drafter, sources.select(rows), blocks, ratio, self.label_smoothing)
            if not drafter.training:
                log["passes"] = count_passes(drafter, sources, targets, lengths)
        return loss.total, loss.tokens, log | {"loss": loss.total.data, "sample_size": loss.tokens}

    @staticmethod
    def reduce_metrics(logs: list[dict[str, Any]]) -> None:
        loss, size, tokens, passes = (
            sum(log.get(name, 0) for log in logs)
            for name in ("loss", "sample_size", "ntokens", "passes")
        )
        metrics.log_scalar("loss", loss / size / math.log(2), size, round=3)
        if passes:
            # Weighted by passes, the mean over batches is all tokens over all passes.
            metrics.log_scalar("tokens_per_pass", tokens / passes, passes, round=3)

    @staticmethod
    def logging_outputs_can_be_summed() -> bool:
        return True


@register_criterion("glat_loss", dataclass=GlancingConfig)
class AuthorsCriterion(GlancingCriterion):
    """The SpecDec authors' name for it."""
