"""The attached Spec-Drafter as a fairseq model."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from typing import Any

import numpy as np
from fairseq.models import register_model, register_model_architecture

from fairseq_plugins.model import (
    DrafterModel,
    fill_defaults,
    keep_the_most_tokens_per_pass,
    restored_checkpoint,
)
from specdec.drafters.attached.checkpoint import describe
from specdec.drafters.attached.model import AttachedConfig, AttachedModel
from specdec.drafters.attached.teacher import Teacher
from specdec.errors import SpecDecError
from specdec.loaders.fairseq.stored import ATTACHED_SETTING, PREFIX
from specdec.options import flag
from specdec.training.attached import building
from specdec.training.attached.examples import Examples
from specdec.training.attached.settings import Settings, Sizes

ARCHITECTURE = "attached_drafter"


class FrozenVerifierDrafter(DrafterModel):
    """A drafter that reads the verifier's states. The task holds that verifier, as its teacher."""

    def __init__(self, drafter: Any, teacher: Teacher) -> None:
        super().__init__(drafter)
        self._verifier_config = teacher.checkpoint.config

    @classmethod
    def checked_teacher(cls, args: Namespace, task: Any) -> Teacher:
        cls.check_task(task)
        if any(vars(args).get(name) for name in ("fp16", "bf16", "memory_efficient_fp16")):
            raise SpecDecError("this drafter's weights stay float32: pass --amp or --cpu-bf16")
        return task.teacher

    def max_positions(self) -> tuple[int, int]:
        config = self._verifier_config
        return config.encoder.max_positions or 2**31, config.decoder.max_positions or 2**31


@register_model("attached_spec_drafter")
class FairseqAttachedDrafter(FrozenVerifierDrafter):
    def __init__(self, drafter: AttachedModel, teacher: Teacher, is_trained: bool) -> None:
        super().__init__(drafter, teacher)
        # Its name is a checkpoint key.
        self.state_guess = building.state_predictor(drafter.config, is_trained)

    @staticmethod
    def add_args(parser: ArgumentParser) -> None:
        add = parser.add_argument
        for size in fields(Sizes):
            if size.name != "block_size":  # the task has that flag
                add(flag(size.name), type=int, metavar="N", help=size.metadata["about"])
        add("--dropout", type=float, metavar="P")
        add("--start-from", metavar="DRAFTER", help="go on from its weights")

    @classmethod
    def build_model(cls, args: Namespace, task: Any) -> "FairseqAttachedDrafter":
        teacher, dropout = cls.checked_teacher(args, task), Settings(dropout=args.dropout).dropout
        if stored := vars(args).get(ATTACHED_SETTING):  # its weights are about to be loaded
            drafter = AttachedModel(AttachedConfig(**json.loads(stored)["model"]), dropout)
        else:
            task.load_dataset(args.train_subset, combine=True)
            drafter = _first_drafter(args, teacher, _examples(task.dataset(args.train_subset)))
            # fairseq saves `args` with the weights.
            setattr(args, ATTACHED_SETTING, json.dumps(describe(drafter.config, teacher.identity)))
        return cls(drafter, teacher, bool(vars(args).get("start_from")))


def _examples(data: Any) -> Examples:
    """From a `PairsWithStates`."""
    pairs = data.dataset
    return Examples(
        np.asarray(pairs.src_sizes),
        np.asarray(pairs.tgt_sizes),
        lambda index: (pairs[index]["source"], pairs[index]["target"]),
        data.states and data.states.read,
    )


def _first_drafter(args: Namespace, teacher: Teacher, data: Examples) -> AttachedModel:
    named = ((size.name, vars(args).get(size.name)) for size in fields(Sizes))
    sizes = {name: value for name, value in named if value is not None}
    if start := vars(args).get("start_from"):
        building.refuse_sizes(list(sizes))
        return building.trained_drafter(start, args.dropout, teacher, data)[0]
    restored = restored_checkpoint(args)
    if restored and f"{PREFIX}bigrams" not in restored.weights:  # a run that began in format 1
        sizes.setdefault("bigrams", 0)
    return building.new_drafter(Sizes(**sizes), args.dropout, teacher, data)


@register_model_architecture("attached_spec_drafter", ARCHITECTURE)
def _defaults(args: Namespace) -> None:
    fill_defaults(args, {"dropout": Settings.dropout})
    keep_the_most_tokens_per_pass(args)
