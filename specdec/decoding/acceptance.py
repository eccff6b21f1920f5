"""Where a draft is accepted: the three acceptance rules, and `accept`, which applies them."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import groupby
from typing import ClassVar, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from specdec.decoding.logit_rules import LogitRules, apply_rules
from specdec.decoding.request import Request, TracedPass
from specdec.decoding.sampler import Sampler, draw
from specdec.errors import SpecDecError
from specdec.model.blocks import Block
from specdec.model.graphs import to_device

Drafts = Sequence[tuple[Request, Block]]


class Accepted(NamedTuple):
    """What a pass adds to one request."""

    # The longest path of the block whose draft tokens are all acceptable.
    path: list[int]
    # Those draft tokens, then the verifier's correction or bonus token, unless they end in EOS.
    tokens: list[int]
    log_probs: list[float]
    # For each of `tokens`, the row of the pass's states and logits that chose it.
    rows: list[int]

    def traced(self, block: Block) -> TracedPass:
        branch = self.path[-1]
        for index, parent in enumerate(block.parents):  # a drafter lists likelier tokens first
            if parent == branch:
                branch = index
        count = len(self.path) - 1
        rejected = block.draft_to(branch)[count:]
        return TracedPass(self.tokens[:count], rejected, self.tokens[count:], len(block.tokens) - 1)


def accept(logits: Tensor, drafts: Drafts, first_row: int = 0) -> list[Accepted]:
    """Decide each request's new tokens, from the [tokens, vocabulary] logits of their blocks.

    `first_row` is the row of the pass at which these blocks start.
    """
    accepted: list[Accepted] = []
    first = 0
    # Neighbours with the same rule are judged together.
    for _, neighbours in groupby(drafts, key=_rule_and_temperatures):
        group = list(neighbours)
        end = first + sum(len(block.tokens) for _, block in group)
        own = logits if len(group) == len(drafts) else logits[first:end]
        accepted += _accept_group(own, group, first_row + first)
        first = end
    return accepted


def _rule_and_temperatures(draft: tuple[Request, Block]) -> tuple:
    settings = draft[0].settings
    return settings.acceptance, settings.sampling, settings.log_prob_temperature


def _accept_group(logits: Tensor, drafts: Drafts, first_row: int) -> list[Accepted]:
    settings = drafts[0][0].settings
    roots, drafted, parents = [], [], []
    contexts: list[tuple[LogitRules, list[int]]] = []
    for request, block in drafts:
        roots.append(root := len(contexts))
        drafted += block.tokens[1:]
        parents += [root + parent for parent in block.parents[1:]]
        histories = (request.tokens + block.draft_to(i) for i in range(len(block.tokens)))
        contexts += [(request.rules, history) for history in histories]
    scores = logits.clone()
    apply_rules(scores, contexts)
    if drafted:
        edges = to_device(drafted, scores.device), to_device(parents, scores.device)
    else:
        edges = _no_edges(scores.device)
    verdicts, next_tokens = (t.tolist() for t in settings.acceptance.judge(scores, *edges, drafts))

    paths, additions, rows = [], [], []
    for number, ((request, block), root) in enumerate(zip(drafts, roots, strict=True)):
        first = root - number  # roots have no verdict
        path = _longest_path(block, verdicts[first : first + len(block.tokens) - 1])
        tokens = block.draft_to(path[-1])
        if not tokens or tokens[-1] not in request.rules.eos_tokens:
            tokens.append(next_tokens[root + path[-1]])
        paths.append(path)
        additions.append(tokens)
        rows.append([root + index for index in path[: len(tokens)]])
    log_probs = iter(_log_probs(logits, rows, additions, settings.log_prob_temperature))
    return [
        Accepted(path, tokens, [next(log_probs) for _ in tokens], [first_row + r for r in own_rows])
        for path, tokens, own_rows in zip(paths, additions, rows, strict=True)
    ]


@cache
def _no_edges(device: torch.device) -> tuple[Tensor, Tensor]:
    """Kept, as making even empty tensors takes a hundredth of a small model's pass."""
    empty = torch.zeros(0, dtype=torch.long, device=device)
    return empty, empty


def _longest_path(block: Block, acceptable: list[bool]) -> list[int]:
    """`acceptable` has a verdict for each token after the root."""
    paths = (path for path in block.paths if all(acceptable[index - 1] for index in path[1:]))
    return max(paths, key=len)


def _log_probs(
    logits: Tensor, rows: list[list[int]], tokens: list[list[int]], temperature: float
) -> list[float]:
    logits = select_rows(logits, [row for own in rows for row in own])
    table = (logits if temperature == 1 else logits / temperature).log_softmax(dim=-1)
    columns = [token for own in tokens for token in own]
    return (table.numpy() if table.is_cpu else table)[range(len(columns)), columns].tolist()


def select_rows(tensor: Tensor, rising: list[int]) -> Tensor:
    """Rows that are evenly spaced are not copied."""
    if len(rising) == tensor.shape[0]:
        return tensor
    first, end, step = rising[0], rising[-1] + 1, rising[1] - rising[0] if rising[1:] else 1
    return tensor[first:end:step] if rising == [*range(first, end, step)] else tensor[rising]


def overflow_error(log_probs: Sequence[float]) -> SpecDecError | None:
    if not any(map(math.isnan, log_probs)):
        return None
    return SpecDecError(
        "the model's scores are not numbers: it overflows in float16 (try bfloat16 or "
        "float32), or its weights are damaged"
    )


class AcceptanceRule(Hashable, Protocol):
    @property
    def is_lossy(self) -> bool:
        """Whether the draft can change the verifier's output, or its distribution."""

    def judge(
        self, scores: Tensor, drafted: Tensor, parents: Tensor, drafts: Drafts = ()
    ) -> tuple[Tensor, Tensor]:
        """Judge every draft token of a pass as if those before it were accepted.

        scores: [tokens, vocabulary], for what follows each token, after the logit rules.
        drafted: [draft tokens], their ids.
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
