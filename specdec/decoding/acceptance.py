"""Acceptance rules: which draft tokens may stay."""

from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


class AcceptanceRule(Protocol):
    def judge(self, scores: Tensor, drafted: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        """Judge every draft token of a pass as if those before it were kept.

        scores: [tokens, vocabulary], for what follows each token, after the logit rules.
        drafted: [drafts], the draft tokens.
        parents: [drafts], the row of `scores` that each one is judged by.

        Returns whether each draft token is acceptable, [drafts], and the token that the verifier
        adds if the kept path ends at a row of `scores`, [tokens].
        """


class Strict:
    """Keeps the verifier's top token only, which gives the greedy output."""

    def judge(self, scores: Tensor, drafted: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        top_tokens = scores.max(dim=-1).indices
        return drafted == top_tokens[parents], top_tokens


@dataclass(frozen=True)
class Relaxed:
    """Spec-Verification (Xia et al. 2023): in the top `beta`, and within `tau` nats of the top."""

    beta: int
    tau: float

    def judge(self, scores: Tensor, drafted: Tensor, parents: Tensor) -> tuple[Tensor, Tensor]:
        top_scores, top_tokens = scores.max(dim=-1)
        draft_scores = scores[parents, drafted]
        better_tokens = (scores[parents] > draft_scores[:, None]).sum(dim=-1)
        # A gap in logits is the same gap in log-probabilities. A banned token's is infinite.
        gaps = top_scores[parents] - draft_scores
        return (better_tokens < self.beta) & (gaps <= self.tau) & gaps.isfinite(), top_tokens
