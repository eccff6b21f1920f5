"""The acceptance rules: strict, relaxed, sampling, and a user's own."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from specdec.decoding.drafting import Row
from specdec.decoding.ranking import top_tokens
from specdec.decoding.sampler import SamplingSettings, draw, race_size
from specdec.decoding.tensor_blocks import Trees
from specdec.errors import SpecDecError, option
from specdec.model.blocks import Block, Ragged
from specdec.model.cache import Extent
from specdec.model.recording import Graphs

_LARGEST_GAP = torch.finfo(torch.float32).max


class Verdicts(NamedTuple):
    """[rows, size] each."""

    # Whether a draft token is acceptable if those before it are. The root's verdict is not read.
    acceptable: Tensor
    # The token that the verifier adds if the accepted path ends here.
    following: Tensor


class Draws(NamedTuple):
    """A pass's random numbers. A draw depends on its position, so a tree has one for each depth."""

    shaping: SamplingSettings
    is_recorded: bool
    # [rows, depths, numbers] each: see `Sampler`. The drafter's come only for a rejection test.
    verifying: Tensor
    drafting: Tensor | None
    # [tokens, vocabulary]: the distribution that the drafter drew each next token from, or zeros.
    stated: Tensor | None = None

    @classmethod
    def of(
        cls,
        rows: Sequence[Row],
        blocks: Sequence[Block],
        deferred: Mapping[int, int],
        extent: Extent,
        vocab_size: int,
        graphs: Graphs,
    ) -> "Draws":
        """On the host. `deferred` has, by slot, how deep the drafts that are yet to come may be."""
        settings = rows[0].request.settings
        assert settings.sampling
        reaches = [max(map(len, b.paths)) + deferred.get(b.slot, 0) for b in blocks]
        shape = len(extent.sizes), max(extent.sizes if graphs.records else reaches)
        verifying = np.ones((*shape, 1 + race_size(vocab_size)), np.float32)
        tests = settings.acceptance.is_lossy or any(block.distributions for block in blocks)
        drafting = verifying[..., 1:].copy() if tests else None
        for row, block, reach in zip(rows, blocks, reaches, strict=True):
            sampler, index = row.request.draft_sampler, row.slot - extent.first
            assert sampler
            for depth, position in enumerate(range(len(row.tokens), len(row.tokens) + reach)):
                verifying[index, depth] = sampler.verifying_numbers(position, vocab_size)
                if drafting is not None and (depth < reach - 1 or block.distributions):
                    drafting[index, depth] = sampler.drafting_numbers(position, vocab_size)
        tested = None if drafting is None else torch.from_numpy(drafting)
        return cls(settings.sampling.shaping, graphs.records, torch.from_numpy(verifying), tested)

    @staticmethod
    def stated_by(blocks: Sequence[Block], extent: Extent, graphs: Graphs) -> Tensor | None:
        first = next((q for block in blocks for q in block.distributions.values()), None)
        if first is None:
            return None
        nothing = first.new_empty(0, len(first), dtype=torch.float32, device=graphs.device)
        by_slot = extent.rows({block.slot: block.distributions for block in blocks}, {})
        parts = [
            stated[index][None].to(nothing) if index in stated else nothing
            for stated, size in zip(by_slot, extent.sizes, strict=True)
            for index in range(size)
        ]
        return graphs.joined(parts, [1] * len(parts))


class AcceptanceRule(Hashable, Protocol):
    @property
    def is_lossy(self) -> bool:
        """Whether the draft can change the verifier's output, or its distribution."""

    def judge(self, scores: Tensor, layout: Ragged, trees: Trees, draws: Draws | None) -> Verdicts:
        """Judge every draft token of a pass as if those before it were accepted.

        scores: [tokens, vocabulary], for what follows each token, after the logit rules.
        """


@dataclass(frozen=True)
class Strict:
    """Accepts the verifier's top token only, which gives the greedy output."""

    is_lossy: ClassVar[bool] = False

    def judge(self, scores: Tensor, layout: Ragged, trees: Trees, draws: Draws | None) -> Verdicts:
        return _agreeing(trees, layout.pad(top_tokens(scores)))


@dataclass(frozen=True)
class Relaxed:
    """Spec-Verification (Xia et al. 2023): in the top `beta`, and within `tau` nats of the top."""

    beta: int
    tau: float
    is_lossy: ClassVar[bool] = True

    def judge(self, scores: Tensor, layout: Ragged, trees: Trees, draws: Draws | None) -> Verdicts:
        rivals = scores.index_select(0, layout.unpad(trees.places.gather(1, trees.parents)))
        drafted = rivals.gather(1, layout.unpad(trees.tokens)[:, None])
        is_high = (rivals > drafted).sum(dim=1) < self.beta
        # A gap in logits is the same gap in log-probabilities. A banned token's is infinite.
        is_near = rivals.amax(dim=1) - drafted[:, 0] <= min(self.tau, _LARGEST_GAP)
        return Verdicts(layout.pad(is_high & is_near), layout.pad(top_tokens(scores)))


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

    def judge(self, scores: Tensor, layout: Ragged, trees: Trees, draws: Draws | None) -> Verdicts:
        assert draws

        def by_token(by_depth: Tensor) -> Tensor:
            return layout.unpad(by_depth.take_along_dim(trees.depths[..., None], dim=1))

        weights = draws.shaping.distribution(scores, may_wait=not draws.is_recorded)
        verifying = by_token(draws.verifying)
        if draws.drafting is not None:
            q = draws.stated
            if self.is_lossy:
                points = _point_masses(trees, layout, scores)
                q = points if q is None else q.where(q.any(dim=1, keepdim=True), points)
            assert q is not None
            weights = self._after_rejection_test(
                weights, q, by_token(draws.drafting), verifying[:, :1]
            )
        return _agreeing(trees, layout.pad(draw(weights, verifying[:, 1:])))

    def _after_rejection_test(
        self, p: Tensor, q: Tensor, numbers: Tensor, uniforms: Tensor
    ) -> Tensor:
        """What is left to draw from: q's token if it stays, or else the residual distribution.

        p and q are [n, vocabulary], and `uniforms` are [n, 1]. Where q is all zeros, p is left.
        """
        q = q.clamp(min=0)
        q = (q / q.sum(dim=1, keepdim=True)).nan_to_num(0)
        tokens = draw(q, numbers)[:, None]
        p_token, q_token = p.gather(1, tokens), q.gather(1, tokens)
        stays = (q_token > 0) & (uniforms * self.lenience * q_token < p_token)
        point_mass = torch.zeros_like(p).scatter_(1, tokens, 1)
        return point_mass.where(stays, residual(p, self.lenience * q))


@dataclass(frozen=True, kw_only=True)
class Guesses:
    """A pass's draft tokens, for a rule of one's own. Each is judged as if those before it stay."""

    # [guesses]
    tokens: Tensor
    # [guesses, vocabulary]: the verifier's, at each guess's position, after the logit rules.
    log_probs: Tensor
    # [guesses]: how many guesses come before each in its draft.
    depths: Tensor
    # [guesses]: the drafter's estimate that strict acceptance takes the draft up to each.
    path_probs: Tensor


@dataclass(frozen=True, eq=False)
class CustomRule:
    """The option `acceptance`, which `CustomRuleStep` runs."""

    function: Callable[[Guesses], Tensor]
    is_lossy: ClassVar[bool] = True

    def accepts(self, guesses: Guesses) -> Tensor:
        found, count = self.function(guesses), len(guesses.tokens)
        is_tensor = isinstance(found, Tensor)
        if not (is_tensor and found.dtype == torch.bool and found.shape == (count,)):
            given = f"{found.dtype} {list(found.shape)}" if is_tensor else type(found).__name__
            raise SpecDecError(
                f"{option('acceptance')} must return a torch.bool [{count}] tensor, with a verdict "
                f"for each guess, not {given}"
            )
        return found.to(guesses.tokens.device)


def residual(p: Tensor, q: Tensor) -> Tensor:
    """max(0, p - q) for [n, vocabulary] rows, or p where rounding leaves nothing of that."""
    left = (p - q).clamp_(min=0)
    return left.where(left.sum(dim=1, keepdim=True) > 0, p)


def _agreeing(trees: Trees, following: Tensor) -> Verdicts:
    """A draft token is acceptable if it is the token that follows its parent."""
    if following.shape[1] == 1:  # a root's verdict is not read
        return Verdicts(trees.ancestors[:, 0], following)
    return Verdicts(trees.tokens == following.gather(1, trees.parents), following)


def _point_masses(trees: Trees, layout: Ragged, like: Tensor) -> Tensor:
    """[tokens, vocabulary]: a 1 at each token's first child. In a tree, only that is favoured."""
    is_child = (trees.parents[:, None] == trees.indices[..., None]) & (trees.depths > 0)[:, None]
    has_child, first = is_child.max(dim=2)
    children = layout.unpad(trees.tokens.gather(1, first))[:, None]
    return torch.zeros_like(like).scatter_(1, children, layout.unpad(has_child)[:, None].float())
