"""The drafter that a run begins with: a new one, or a trained one fitted to the new data."""

import math
from dataclasses import replace

from torch import Tensor, nn

from specdec.drafters.attached.model import AttachedConfig, AttachedModel
from specdec.drafters.attached.teacher import (
    Teacher,
    count_generated_tokens,
    initialize_drafter,
    update_vocabulary,
)
from specdec.drafters.attached.transfer import transferred
from specdec.drafters.choice import open_attached
from specdec.drafters.task import Task
from specdec.errors import SpecDecError, failing_as
from specdec.options import flag
from specdec.training.attached.examples import Examples, Sample
from specdec.training.attached.settings import Sizes

# The verifier's width is used instead if it is smaller.
_DEFAULT_WIDTH = 192
# Twice the drafter's vocabulary is used instead if that is less.
_DEFAULT_BIGRAMS = 16384
# How much data a drafter's vocabulary, and its input statistics, are estimated from.
_COUNTED_EXAMPLES = 100_000
_SAMPLED_TOKENS = 8000
_OF_ONE_TASK = ("vocabulary", "vocabulary_bias", "bigrams", "lens")


def new_drafter(sizes: Sizes, dropout: float, teacher: Teacher, data: Examples) -> AttachedModel:
    counts = _token_counts(teacher, data)
    seen = min(max(int(counts.count_nonzero()), sizes.glosses), len(counts))
    drafter = AttachedModel(config_for(sizes, teacher.embedding.shape[1], seen), dropout)
    batch = teacher.batch(*_typical_sample(data))
    initialize_drafter(drafter, teacher.checkpoint, teacher.embedding, counts, batch)
    return drafter


def trained_drafter(
    name: str, dropout: float, teacher: Teacher, data: Examples, task: Task | None = None
) -> tuple[AttachedModel, bool]:
    """A drafter that goes on from the named one, and whether that one knows the task."""
    stored, former = open_attached(name, teacher.checkpoint)
    drafter = stored.for_training(len(teacher.embedding), dropout)
    update_vocabulary(drafter, _token_counts(teacher, data))
    if former:
        drafter = transferred(drafter, former, teacher, *_typical_sample(data))
    if not (task and stored.task) or task.is_same(stored.task):
        return drafter, True
    # The layers know how to follow a source, whatever the task. The tables know only the old task.
    sizes = replace(sizes_of(drafter.config), draft_vocabulary=Sizes.draft_vocabulary, bigrams=None)
    new = new_drafter(sizes, dropout, teacher, data)
    tensors = drafter.state_dict().items()
    new.load_state_dict({k: t for k, t in tensors if k not in _OF_ONE_TASK}, strict=False)
    return new, False


def state_predictor(config: AttachedConfig, is_trained: bool) -> nn.Linear:
    """The layer that predicts the verifier's states. Only the loss uses it."""
    layer = nn.Linear(config.width, config.verifier_width)
    if is_trained:  # a drafter folder lacks this layer, and a random one would undo the training
        nn.init.zeros_(layer.weight)
    return layer


def refuse_sizes(given: list[str]) -> None:
    """`given` names the sizes that came with `--start-from`."""
    if given:
        raise SpecDecError(f"{flag(given[0])} has no use: --start-from keeps its drafter's sizes")


def config_for(sizes: Sizes, verifier_width: int, tokens_seen: int) -> AttachedConfig:
    step = 2 * sizes.decoder_attention_heads
    width = sizes.decoder_embed_dim or step * math.ceil(min(_DEFAULT_WIDTH, verifier_width) / step)
    vocabulary = min(sizes.draft_vocabulary, tokens_seen)
    usual_bigrams = min(_DEFAULT_BIGRAMS, 2 * vocabulary)
    with failing_as("these flags describe no drafter", ValueError):
        return AttachedConfig(
            verifier_width=verifier_width,
            vocabulary_size=vocabulary,
            block_size=sizes.block_size,
            width=width,
            layers=sizes.decoder_layers,
            heads=sizes.decoder_attention_heads,
            feed_forward_width=sizes.decoder_ffn_embed_dim or 3 * width,
            glosses=sizes.glosses,
            bigrams=usual_bigrams if sizes.bigrams is None else sizes.bigrams,
        )


def sizes_of(config: AttachedConfig) -> Sizes:
    return Sizes(
        block_size=config.block_size,
        decoder_layers=config.layers,
        decoder_attention_heads=config.heads,
        decoder_embed_dim=config.width,
        decoder_ffn_embed_dim=config.feed_forward_width,
        draft_vocabulary=config.vocabulary_size,
        glosses=config.glosses,
        bigrams=config.bigrams,
    )


def _token_counts(teacher: Teacher, data: Examples) -> Tensor:
    pairs = map(data.read_pair, data.evenly(_COUNTED_EXAMPLES))
    return count_generated_tokens(
        ((teacher.in_output_ids(source), target) for source, target in pairs),
        len(teacher.embedding),
    )


def _typical_sample(data: Examples) -> Sample:
    return data.sample(data.evenly(int(_SAMPLED_TOKENS / data.sizes.mean()) + 1))
