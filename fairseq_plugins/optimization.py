"""`--optimizer muon`, and `--lr-scheduler timed`, which reaches 0 when the run is to stop."""

import time
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as distributed
from fairseq.dataclass import FairseqDataclass
from fairseq.optim import FairseqOptimizer, register_optimizer
from fairseq.optim.lr_scheduler import FairseqLRScheduler, register_lr_scheduler
from omegaconf import II

from fairseq_plugins.flags import described
from specdec.errors import SpecDecError
from specdec.options import check_whole_number
from specdec.training.muon import Muon
from specdec.training.schedule import rate_share


@dataclass
class MuonConfig(FairseqDataclass):
    weight_decay: float = described(0.0, "weight decay, for the matrices only")
    lr: Any = II("optimization.lr")


@register_optimizer("muon", dataclass=MuonConfig)
class FairseqMuon(FairseqOptimizer):
    def __init__(self, cfg: MuonConfig, params: Any) -> None:
        super().__init__(cfg)
        self._optimizer = Muon(params, **self.optimizer_config)

    @property
    def optimizer_config(self) -> dict[str, float]:
        return {"lr": self.cfg.lr[0], "weight_decay": self.cfg.weight_decay}


@dataclass
class TimedConfig(FairseqDataclass):
    warmup_updates: int = described(0, "updates over which the learning rate rises")
    decay_share: float = described(0.7, "the last share of the run, over which it falls to 0")
    lr: Any = II("optimization.lr")
    max_update: int = II("optimization.max_update")
    stop_time_hours: float = II("optimization.stop_time_hours")


@register_lr_scheduler("timed", dataclass=TimedConfig)
class TimedSchedule(FairseqLRScheduler):
    """The run ends at `--stop-time-hours` or `--max-update`, whichever comes first."""

    def __init__(self, cfg: TimedConfig, optimizer: FairseqOptimizer) -> None:
        super().__init__(cfg, optimizer)
        if cfg.max_update <= 0 and cfg.stop_time_hours <= 0:
            raise SpecDecError("--lr-scheduler timed needs --stop-time-hours or --max-update")
        if not 0 < cfg.decay_share <= 1:
            raise SpecDecError("--decay-share must be above 0, and at most 1")
        check_whole_number("warmup_updates", cfg.warmup_updates, least=0)
        self._began = time.monotonic()
        self.step_update(0)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"seconds": time.monotonic() - self._began}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self._began = time.monotonic() - state.get("seconds", 0.0)

    def step_update(self, updates: int) -> float:
        cfg = self.cfg
        done = updates / cfg.max_update if cfg.max_update > 0 else 0.0
        if updates and cfg.stop_time_hours > 0:
            done = max(done, self._shared_seconds() / (3600 * cfg.stop_time_hours))
        share = rate_share(updates, done, cfg.warmup_updates, cfg.decay_share)
        self.optimizer.set_lr(cfg.lr[0] * share)
        return self.optimizer.get_lr()

    def _shared_seconds(self) -> float:
        """The time on rank 0's clock. Different learning rates would make the replicas diverge."""
        seconds = time.monotonic() - self._began
        if not distributed.is_initialized():
            return seconds
        shared = torch.tensor(seconds, device=next(self.optimizer.params).device)
        distributed.broadcast(shared, src=0)
        return shared.item()
