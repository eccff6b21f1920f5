"""The attached drafter's loss on a batch, for `specdec train` and for fairseq-train."""

from typing import NamedTuple

from torch import Tensor, autocast, nn

from specdec.drafters.attached import loss
from specdec.drafters.attached.model import AttachedModel
from specdec.drafters.attached.teacher import ShortlistCache, Teacher
from specdec.training.attached.examples import Sample


class Losses(NamedTuple):
    # Sums over the batch's queries: what is minimized, and the tokens' part of that.
    total: Tensor
    of_tokens: Tensor
    queries: int


class Objective:
    def __init__(self, teacher: Teacher, depth_decay: float, state_weight: float) -> None:
        self._teacher, self._depth_decay, self._state_weight = teacher, depth_decay, state_weight
        self._shortlists = ShortlistCache()

    def losses(
        self,
        drafter: AttachedModel,
        state_predictor: nn.Module,
        sample: Sample,
        precision: autocast,
    ) -> Losses:
        batch, prediction = self._predict(drafter, sample, precision)
        with precision:
            tokens = loss.token_loss(drafter, self._teacher.embedding, prediction)
            states = loss.state_loss(drafter, state_predictor, batch, prediction)
        total = tokens + self._state_weight * states
        return Losses(total, tokens.detach(), len(prediction.targets))

    def passes(self, drafter: AttachedModel, sample: Sample, precision: autocast) -> int:
        """How many the sample takes with a chain of drafts. The drafter must not be training."""
        batch, prediction = self._predict(drafter, sample, precision)
        with precision:
            embedding, lengths = self._teacher.embedding, batch.target_lengths
            return loss.count_passes(drafter, embedding, prediction, lengths)

    def _predict(
        self, drafter: AttachedModel, sample: Sample, precision: autocast
    ) -> tuple[loss.Batch, loss.Prediction]:
        batch = self._teacher.batch(*sample)
        embedding, decay = self._teacher.embedding, self._depth_decay if drafter.training else 1.0
        shortlist = self._shortlists.shortlist(drafter, embedding, sample.sources, batch)
        with precision:
            return batch, loss.predict(drafter, embedding, batch, shortlist, decay)
