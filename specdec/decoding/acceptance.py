"""Acceptance rules: which draft tokens may stay."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from specdec.decoding.proposals import Proposal


class AcceptanceRule(Protocol):
    @property
    def draft_affects_output(self) -> bool: ...

    def judge(
        self, scores: Tensor, drafted: Tensor, parents: Tensor, proposals: Sequence[Proposal] = ()
    ) -> tuple[Tensor, Tensor]:
        """Judge every draft token of a pass as if those before it were kept.

        scores: [tokens, vocabulary], for what follows each token, after the logit rules.
        drafted: [drafts], the draft tokens.
        parents: [drafts], the row of `scores` that each one is judged by.
        proposals: where they came from; their blocks, end to end, are the rows of `scores`.

        Returns whether each draft token is acceptable, [drafts], and the token that the verifier
        adds if the kept path ends at a row of `scores`, [tokens].
        """


@dataclass(frozen=True)
class Strict:
    """Keeps the verifier's top token only, which gives the greedy output."""

    draft_affects_output: ClassVar[bool] = False

    def judge(
        self, scores: Tensor, drafted: Tensor, parents: Tensor, proposals: Sequence[Proposal] = ()
    ) -> tuple[Tensor, Tensor]:
        best = top_tokens(scores)
        return drafted == best[parents], best


@dataclass(frozen=True)
class Relaxed:
    """Spec-Verification (Xia et al. 2023): in the top `beta`, and within `tau` nats of the top."""

    beta: int
    tau: float
    draft_affects_output: ClassVar[bool] = True

    def judge(
        self, scores: Tensor, drafted: Tensor, parents: Tensor, proposals: Sequence[Proposal] = ()
    ) -> tuple[Tensor, Tensor]:
        best = top_tokens(scores)
        draft_scores = scores[parents, drafted]
        better_tokens = (scores[parents] > draft_scores[:, None]).sum(dim=-1)
        # A gap in logits is the same gap in log-probabilities. A banned token's is infinite.
        gaps = scores[parents, best[parents]] - draft_scores
        return (better_tokens < self.beta) & (gaps <= self.tau) & gaps.isfinite(), best


def top_tokens(scores: Tensor) -> Tensor:
    if scores.is_cpu:  # NumPy's argmax is vectorised, and eight times as fast
        return torch.from_numpy(scores.numpy().argmax(axis=-1))
    return scores.argmax(dim=-1)
