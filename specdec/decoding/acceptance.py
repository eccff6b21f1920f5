"""The three acceptance rules: strict, relaxed and sampling."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from specdec.decoding.request import Request
from specdec.decoding.sampler import Sampler, draw
from specdec.model.blocks import Block

Drafts = Sequence[tuple[Request, Block]]


class AcceptanceRule(Hashable, Protocol):
    @property
    def is_lossy(self) -> bool:
        """Whether the draft can change the verifier's output, or its distribution."""

    def judge(
        self, scores: Tensor, drafted: Tensor, parents: Tensor, drafts: Drafts = ()
    ) -> tuple[Tensor, Tensor]:
        """Judge every draft token of a pass as if those before it were accepted.

        scores: [tokens, vocabulary], for what follows each token, after the logit rules.
        drafted: [draft tokens], their ids. The verdict on a block's root is not read.
        parents: [draft tokens], the row of `scores` that each one is judged by.
        drafts: where they came from. Their blocks, end to end, are the rows of `scores`.

        Returns whether each draft token is acceptable, [draft tokens], and the token that the
        verifier adds if the accepted path ends at a row of `scores`, [tokens].
        """


@dataclass(frozen=True)
class Strict:
    """Accepts the verifier's top token only, which gives the greedy output."""

    is_lossy: ClassVar[bool] = False

    def judge(
        self, scores: Tensor, drafted: Tensor, parents: Tensor, drafts: Drafts = ()
    ) -> tuple[Tensor, Tensor]:
        best = top_tokens(scores)
        return drafted == best.index_select(0, parents), best


@dataclass(frozen=True)
class Relaxed:
    """Spec-Verification (Xia et al. 2023): in the top `beta`, and within `tau` nats of the top."""

    beta: int
    tau: float
    is_lossy: ClassVar[bool] = True

    def judge(
        self, scores: Tensor, drafted: Tensor, parents: Tensor, drafts: Drafts = ()
    ) -> tuple[Tensor, Tensor]:
        best = top_tokens(scores)
        draft_scores = scores[parents, drafted]
        better_tokens = (scores[parents] > draft_scores[:, None]).sum(dim=-1)
        # A gap in logits is the same gap in log-probabilities. A banned token's is infinite.
        gaps = scores[parents, best[parents]] - draft_scores
        return (better_tokens < self.beta) & (gaps <= self.tau) & gaps.isfinite(), best


@dataclass(frozen=True)
class Sampling:
    """Speculative sampling (Leviathan et al. 2023).

    It draws the token that follows each one of a block, and accepts the draft where that agrees.
    If the drafter states a distribution q, its draw from q is repeated, and that token stays with
    probability min(1, p / (lenience * q)). So the result follows the verifier's p even if the
    drafter drew from something else. With no q, a single draw from p is the same rule.
    """

    lenience: float = 1.0

    @property
    def is_lossy(self) -> bool:
        return self.lenience < 1

    def judge(
        self, scores: Tensor, drafted: Tensor, parents: Tensor, drafts: Drafts = ()
    ) -> tuple[Tensor, Tensor]:
        # For each row of `scores`: its request's sampler, and the position of the token to draw.
        draws: list[tuple[Sampler, int]] = []
        stated: dict[int, Tensor] = {}
        for request, block in drafts:
            sampler, root = request.draft_sampler, len(draws)
            assert sampler
            draws += [(sampler, len(request.tokens) + len(path) - 1) for path in block.paths]
            stated |= {root + i: q for i, q in self._distributions(block, scores).items()}

        weights = draws[0][0].settings.distribution(scores)
        streams = [sampler.verifying_stream(position) for sampler, position in draws]
        # Drawn even where they are not needed, so that the draws after them do not vary.
        uniforms = [stream.random() for stream in streams]
        if rows := list(stated):
            weights[rows] = self._after_rejection_test(
                weights[rows],
                torch.stack([q.to(weights) for q in stated.values()]),
                [draws[row][0].drafting_stream(draws[row][1]) for row in rows],
                weights.new_tensor([uniforms[row] for row in rows]),
            )
        next_tokens = draw(weights, streams)
        return drafted == next_tokens.index_select(0, parents), next_tokens

    def _distributions(self, block: Block, scores: Tensor) -> dict[int, Tensor]:
        """By index in the block: q for the token that follows."""
        if self.lenience == 1:
            return block.distributions
        point_masses: dict[int, Tensor] = {}
        for token, parent in zip(block.tokens[1:], block.parents[1:], strict=True):
            if parent not in point_masses:  # in a tree, only the first child is favoured
                point_masses[parent] = torch.zeros_like(scores[0])
                point_masses[parent][token] = 1
        return point_masses | block.distributions

    def _after_rejection_test(
        self, p: Tensor, q: Tensor, streams: Sequence[np.random.Generator], uniforms: Tensor
    ) -> Tensor:
        """What is left to draw from: q's token if it stays, or else the residual distribution.

        p and q are [n, vocabulary], and `uniforms` are [n].
        """
        q = q.clamp(min=0)
        q = (q / q.sum(dim=1, keepdim=True)).nan_to_num(0)
        tokens = draw(q, streams)[:, None]
        p_token, q_token = p.gather(1, tokens), q.gather(1, tokens)
        stays = (q_token > 0) & (uniforms[:, None] * self.lenience * q_token < p_token)
        point_mass = torch.zeros_like(p).scatter_(1, tokens, 1)
        return point_mass.where(stays, residual(p, self.lenience * q))


def residual(p: Tensor, q: Tensor) -> Tensor:
    """max(0, p - q) for [n, vocabulary] rows, or p where rounding leaves nothing of that."""
    left = (p - q).clamp_(min=0)
    return left.where(left.sum(dim=1, keepdim=True) > 0, p)


def top_tokens(scores: Tensor) -> Tensor:
    if scores.is_cpu:  # NumPy's argmax is vectorised, and eight times as fast
        return torch.from_numpy(scores.numpy().argmax(axis=-1))
    return scores.argmax(dim=-1)
