"""The acceptance rule of speculative sampling (Leviathan et al. 2023)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from specdec.decoding.proposals import Proposal
from specdec.decoding.sampler import Sampler, draw


@dataclass(frozen=True)
class Sampling:
    """Draws the token that follows each one of a block, and keeps the draft where it agrees.

    Where the drafter states a distribution q, its draw from q is made again, and that token
    stays with probability min(1, p / (lenience * q)). So the result follows the verifier's p
    even if the drafter drew from something else. With no q, one draw from p is the same rule.
    """

    lenience: float = 1.0
    drafter_samples: bool = True

    @property
    def draft_affects_output(self) -> bool:
        return self.drafter_samples or self.lenience < 1

    def judge(
        self, scores: Tensor, drafted: Tensor, parents: Tensor, proposals: Sequence[Proposal] = ()
    ) -> tuple[Tensor, Tensor]:
        places: list[tuple[Sampler, int]] = []
        stated: dict[int, Tensor] = {}
        for proposal in proposals:
            row, root = proposal.row, len(places)
            assert row.sampler
            places += [(row.sampler, len(row.tokens) + len(p) - 1) for p in proposal.block.paths]
            stated |= {root + i: q for i, q in self._distributions(proposal, scores).items()}

        weights = places[0][0].settings.distribution(scores)
        streams = [sampler.verifying_stream(position) for sampler, position in places]
        # Taken whether or not they are needed, so that the draws after them do not vary.
        chances = [stream.random() for stream in streams]
        if nodes := list(stated):
            weights[nodes] = self._after_trial(
                weights[nodes],
                torch.stack([q.to(weights) for q in stated.values()]),
                [places[node][0].drafting_stream(places[node][1]) for node in nodes],
                weights.new_tensor([chances[node] for node in nodes]),
            )
        own_tokens = draw(weights, streams)
        return drafted == own_tokens[parents], own_tokens

    def _distributions(self, proposal: Proposal, scores: Tensor) -> dict[int, Tensor]:
        """By index in the block: q for the token that follows."""
        if self.lenience == 1:
            return proposal.distributions
        point_masses: dict[int, Tensor] = {}
        for token, path in zip(proposal.block.tokens[1:], proposal.block.paths[1:], strict=True):
            if path[-2] not in point_masses:  # in a tree, the first child alone is favoured
                point_masses[path[-2]] = torch.zeros_like(scores[0])
                point_masses[path[-2]][token] = 1
        return point_masses | proposal.distributions

    def _after_trial(
        self, p: Tensor, q: Tensor, streams: Sequence[np.random.Generator], chances: Tensor
    ) -> Tensor:
        """What is left to draw from: q's token if it stays, or else the residual.

        p and q are [n, vocabulary]. `chances` are [n] uniform numbers.
        """
        q = q.clamp(min=0)
        q = (q / q.sum(dim=1, keepdim=True)).nan_to_num(0)
        tokens = draw(q, streams)[:, None]
        p_token, q_token = p.gather(1, tokens), q.gather(1, tokens)
        stays = (q_token > 0) & (chances[:, None] * self.lenience * q_token < p_token)
        kept = torch.zeros_like(p).scatter_(1, tokens, 1)
        return kept.where(stays, residual(p, self.lenience * q))


def residual(p: Tensor, q: Tensor) -> Tensor:
    """max(0, p - q) for [n, vocabulary] rows. Where rounding leaves nothing of it, p."""
    left = (p - q).clamp_(min=0)
    return left.where(left.sum(dim=1, keepdim=True) > 0, p)
