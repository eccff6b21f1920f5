"""The attached Spec-Drafter as a fairseq model."""

import json
import math
from argparse import ArgumentParser, Namespace
from typing import Any

import numpy as np
from fairseq.models import register_model, register_model_architecture
from torch import Tensor, nn

from fairseq_plugins.model import (
    DrafterModel,
    fill_defaults,
    keep_the_most_tokens_per_pass,
    restored_checkpoint,
)
from specdec.drafters.attached.checkpoint import describe
from specdec.drafters.attached.model import AttachedConfig, AttachedModel
from specdec.drafters.attached.teacher import (
    Teacher,
    count_generated_tokens,
    initialize_drafter,
    update_vocabulary,
)
from specdec.drafters.attached.transfer import transferred
from specdec.drafters.choice import open_attached
from specdec.errors import SpecDecError, failing_as
from specdec.loaders.fairseq.stored import ATTACHED_SETTING, PREFIX
from specdec.options import flag

ARCHITECTURE = "attached_drafter"
_SIZES = {
    "decoder_layers": "number of layers",
    "decoder_embed_dim": "width of the layers",
    "decoder_ffn_embed_dim": "feed-forward width (default: three times the width)",
    "decoder_attention_heads": "number of attention heads",
    "draft_vocabulary": "how many frequent tokens it can draft, besides those of the source",
    "glosses": "size of each source token's lexical shortlist (its likely translations)",
    "bigrams": "rows of the head's table of bigrams; 0 for none",
}
_DEFAULTS = {
    "block_size": 8,
    "decoder_layers": 2,
    "decoder_embed_dim": None,
    "decoder_ffn_embed_dim": None,
    "decoder_attention_heads": 4,
    "draft_vocabulary": 8192,
    "glosses": 8,
    "bigrams": None,
    "dropout": 0.0,
}
# The verifier's width is used instead if it is smaller.
_DEFAULT_WIDTH = 192
# Twice the drafter's vocabulary is used instead if that is less.
_DEFAULT_BIGRAMS = 16384
# How much data a new drafter's vocabulary, and its input statistics, are estimated from.
_COUNTED_EXAMPLES = 100_000
_SAMPLED_TOKENS = 8000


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
    def __init__(self, drafter: AttachedModel, teacher: Teacher) -> None:
        super().__init__(drafter, teacher)
        # Predicts the verifier's states for the state loss only. Its name is a checkpoint key.
        self.state_guess = nn.Linear(drafter.config.width, drafter.config.verifier_width)

    @staticmethod
    def add_args(parser: ArgumentParser) -> None:
        for name, about in _SIZES.items():
            parser.add_argument(flag(name), type=int, metavar="N", help=about)
        parser.add_argument("--dropout", type=float, metavar="P")
        parser.add_argument("--start-from", metavar="DRAFTER", help="go on from its weights")

    @classmethod
    def build_model(cls, args: Namespace, task: Any) -> "FairseqAttachedDrafter":
        teacher = cls.checked_teacher(args, task)
        if not 0 <= args.dropout < 1:
            raise SpecDecError("--dropout must be 0 or more, and below 1")
        if stored := vars(args).get(ATTACHED_SETTING):  # its weights are about to be loaded
            drafter = AttachedModel(AttachedConfig(**json.loads(stored)["model"]), args.dropout)
        else:
            task.load_dataset(args.train_subset, combine=True)
            build = _trained_drafter if vars(args).get("start_from") else _new_drafter
            drafter = build(args, teacher, task.dataset(args.train_subset))
            # fairseq saves `args` with the weights.
            record = describe(drafter.config, teacher.identity)
            setattr(args, ATTACHED_SETTING, json.dumps(record))
        model = cls(drafter, teacher)
        if vars(args).get("start_from"):
            # A drafter folder lacks this layer, and a random one would undo what was learned.
            nn.init.zeros_(model.state_guess.weight)
        return model


def _evenly(data: Any, count: int) -> list[int]:
    return np.linspace(0, len(data) - 1, min(count, len(data)), dtype=int).tolist()


def _token_counts(teacher: Teacher, data: Any) -> Tensor:
    pairs = (data.dataset[index] for index in _evenly(data, _COUNTED_EXAMPLES))
    return count_generated_tokens(
        ((teacher.in_output_ids(pair["source"]), pair["target"]) for pair in pairs),
        len(teacher.embedding),
    )


def _sample(data: Any) -> tuple[list[Tensor], list[Tensor], list[Tensor] | None]:
    """The arguments of `Teacher.batch`, for examples from all over the data."""
    mean_tokens = np.mean([data.num_tokens(index) for index in _evenly(data, 100)])
    count = int(_SAMPLED_TOKENS / mean_tokens) + 1
    sample = data.collater([data[index] for index in _evenly(data, count)])
    return sample["sources"], sample["targets"], sample["states"]


def _trained_drafter(args: Namespace, teacher: Teacher, data: Any) -> AttachedModel:
    if given := [name for name in ("block_size", *_SIZES) if vars(args).get(name) is not None]:
        raise SpecDecError(f"{flag(given[0])} has no use: --start-from keeps its drafter's sizes")
    stored, former = open_attached(args.start_from, teacher.checkpoint)
    drafter = stored.for_training(len(teacher.embedding), args.dropout)
    update_vocabulary(drafter, _token_counts(teacher, data))
    return transferred(drafter, former, teacher, *_sample(data)) if former else drafter


def _new_drafter(args: Namespace, teacher: Teacher, data: Any) -> AttachedModel:
    counts = _token_counts(teacher, data)
    with failing_as("these flags describe no drafter", ValueError, ZeroDivisionError):
        seen = min(max(int(counts.count_nonzero()), args.glosses), len(counts))
        config = _config(args, teacher.embedding.shape[1], seen)
    drafter = AttachedModel(config, args.dropout)
    batch = teacher.batch(*_sample(data))
    initialize_drafter(drafter, teacher.checkpoint, teacher.embedding, counts, batch)
    return drafter


def _config(args: Namespace, verifier_width: int, tokens_seen: int) -> AttachedConfig:
    width, inner = args.decoder_embed_dim, args.decoder_ffn_embed_dim
    if width is None:
        step = 2 * args.decoder_attention_heads
        width = step * math.ceil(min(_DEFAULT_WIDTH, verifier_width) / step)
    vocabulary = min(args.draft_vocabulary, tokens_seen)
    return AttachedConfig(
        verifier_width=verifier_width,
        vocabulary_size=vocabulary,
        block_size=args.block_size,
        width=width,
        layers=args.decoder_layers,
        heads=args.decoder_attention_heads,
        feed_forward_width=3 * width if inner is None else inner,
        glosses=args.glosses,
        bigrams=_default_bigrams(args, vocabulary) if args.bigrams is None else args.bigrams,
    )


def _default_bigrams(args: Namespace, vocabulary_size: int) -> int:
    """A run that began in format 1 goes on without the table."""
    restored = restored_checkpoint(args)
    if restored and f"{PREFIX}bigrams" not in restored.weights:
        return 0
    return min(_DEFAULT_BIGRAMS, 2 * vocabulary_size)


@register_model_architecture("attached_spec_drafter", ARCHITECTURE)
def _defaults(args: Namespace) -> None:
    defaults = {"dropout": _DEFAULTS["dropout"]} if vars(args).get("start_from") else _DEFAULTS
    fill_defaults(args, defaults)
    keep_the_most_tokens_per_pass(args)
