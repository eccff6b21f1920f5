"""Measure alpha and the costs of drafts and passes, all in one plain decoding of the text."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count, islice
from statistics import fmean, median
from typing import Any

import torch
from torch import Tensor

from specdec.decoding.acceptance import Strict
from specdec.decoding.drafting import Draft, OutputRow, SourceRow
from specdec.decoding.loop import Loop
from specdec.decoding.proposals import Proposal, proposals_from
from specdec.decoding.sampling import Sampling
from specdec.engine.models import Models
from specdec.errors import SpecDecError
from specdec.evaluation.tuning.trials import Batch, decode


@dataclass(frozen=True)
class Costs:
    """The verifier's, in seconds."""

    encoder: float
    # How many passes plain decoding takes.
    passes: int
    # By block size, from 0.
    one_pass: dict[int, float]


@dataclass(frozen=True)
class Profile:
    """A drafter's."""

    # The mean chance that its first token is kept.
    alpha: float
    # Seconds: for all the sources, and for one draft by block size.
    start: float
    draft: dict[int, float]

    def cost_ratio(self, costs: Costs) -> float:
        return self.draft[1] / costs.one_pass[0]

    def expected_yield(self, block_size: int) -> float:
        """(1 - alpha^(block size + 1)) / (1 - alpha), which this sum gives at alpha = 1 too."""
        return sum(self.alpha**kept for kept in range(block_size + 1))

    def ideal_speed_up(self, block_size: int, costs: Costs) -> float:
        """Leviathan et al.'s formula, for which sources and a pass's extra tokens are free."""
        return self.expected_yield(block_size) / (block_size * self.cost_ratio(costs) + 1)

    def expected_speed_up(self, block_size: int, costs: Costs) -> float:
        """With every cost as it was measured."""
        passes = costs.passes / self.expected_yield(block_size)
        decoding = passes * (self.draft[block_size] + costs.one_pass[block_size])
        plain = costs.encoder + costs.passes * costs.one_pass[0]
        return plain / (costs.encoder + self.start + decoding)


@dataclass
class _Watched:
    models: Models
    state: Any = None
    proposals: list[Proposal] = field(default_factory=list)
    chances: list[float] = field(default_factory=list)
    start_seconds: float = 0.0
    draft_seconds: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))


class _Probe:
    """The loop's drafter and its acceptance rule in one.

    Before each pass it asks every drafter for a draft, and gives the verifier as many filler
    tokens, of which none is kept. So the output is plain decoding's, and each of its tokens is
    a trial for alpha. The block sizes take turns.
    """

    draft_affects_output = False

    def __init__(self, drafters: Sequence[Models], sizes: Sequence[int], lenience: float) -> None:
        self.watched = [_Watched(models) for models in drafters]
        self.pass_seconds: dict[int, list[float]] = defaultdict(list)
        self.passes = 0
        self._verifier, self._sizes, self._lenience = drafters[0].verifier, sizes, lenience

    def start(self, state: bool | None, rows: Sequence[SourceRow]) -> bool:
        for each in self.watched:
            began = self._now()
            each.state = each.models.drafter.start(each.state if state else None, rows)
            each.start_seconds += self._now() - began
        self._has_new_rows = True
        return True

    def draft(self, state: bool, rows: Sequence[OutputRow]) -> Draft:
        room, vocab_size = max(row.limit for row in rows), self._verifier.config.decoder.vocab_size
        fitting = [size for size in self._sizes if size <= room and not self._has_new_rows]
        size = min(fitting or [0], key=lambda size: (len(self.pass_seconds[size]), -size))
        asked = [replace(row, limit=min(row.limit, max(size, 1))) for row in rows]
        for each in self.watched:
            began = self._now()
            draft = each.models.drafter.draft(each.state, asked)
            each.proposals = proposals_from(draft, asked, vocab_size)
            if self._has_new_rows:  # a drafter may read its sources only now
                each.start_seconds += self._now() - began
            elif room:
                each.draft_seconds[max(size, 1)].append(self._now() - began)
        self._has_new_rows = False
        filler = next(token for token in count() if token not in rows[0].rules.eos_tokens)
        self._pass_began = self._now()
        return Draft.from_lists([[filler] * size for _ in rows])

    def judge(
        self, scores: Tensor, drafted: Tensor, parents: Tensor, proposals: Sequence[Proposal] = ()
    ) -> tuple[Tensor, Tensor]:
        rule = Sampling() if proposals[0].row.sampler else Strict()
        acceptable, own_tokens = rule.judge(scores, drafted, parents, proposals)
        size = max(len(proposal.block.tokens) for proposal in proposals) - 1
        self.pass_seconds[size].append(self._now() - self._pass_began)
        self.passes += 1

        root = 0
        for index, proposal in enumerate(proposals):
            if proposal.row.limit:
                p = _verifiers_distribution(proposal.row, scores[root])
                for each in self.watched:
                    each.chances.append(_chance_kept(p / self._lenience, each.proposals[index]))
            root += len(proposal.block.tokens)
        return torch.zeros_like(acceptable), own_tokens

    def _now(self) -> float:
        if self._verifier.device.type == "cuda":
            torch.cuda.synchronize(self._verifier.device)
        return time.perf_counter()


def probe(
    plain: Loop,
    drafters: Sequence[Models],
    batches: Sequence[Batch],
    block_sizes: Sequence[int],
    lenience: float,
    on_batch: Callable[[], object],
) -> tuple[Costs, list[Profile]]:
    """A block size that no output had room for is left out of the costs."""
    sizes = sorted({0, 1, *block_sizes})

    def new_loop() -> tuple[Loop, _Probe]:
        watcher = _Probe(drafters, sizes, lenience)
        return replace(plain, drafter=watcher, acceptance=watcher, block_size=sizes[-1]), watcher

    decode(new_loop()[0], dict(islice(batches[0].items(), plain.batch_size)))  # warm-up
    loop, watcher = new_loop()
    for batch in batches:
        decode(loop, batch)
        on_batch()
    costs = Costs(loop.encoder_seconds, watcher.passes, _by_size(median, watcher.pass_seconds))
    require_timed(costs, [1])
    return costs, [
        # The mean, as drafts that end early are part of the cost.
        Profile(fmean(each.chances), each.start_seconds, _by_size(fmean, each.draft_seconds))
        for each in watcher.watched
    ]


def require_timed(costs: Costs, block_sizes: Sequence[int]) -> None:
    if untried := [size for size in block_sizes if size not in costs.one_pass]:
        raise SpecDecError(
            f"the outputs are too few or too short to time a block of {untried[0]}: give more "
            "text, a higher --max-new-tokens or a smaller --block-size"
        )


def _by_size(
    average: Callable[[list[float]], float], seconds: Mapping[int, list[float]]
) -> dict[int, float]:
    return {size: average(seconds[size]) for size in sorted(seconds) if seconds[size]}


def _verifiers_distribution(row: OutputRow, scores: Tensor) -> Tensor:
    if row.sampler:
        return row.sampler.settings.distribution(scores[None])[0]
    return torch.zeros_like(scores).index_fill_(0, scores.argmax(), 1)


def _chance_kept(p: Tensor, proposal: Proposal) -> float:
    """The sum of min(p, q) for the draft's first token. With no q stated, it is a point mass."""
    if (q := proposal.distributions.get(0)) is not None:
        return p.minimum(q.to(p)).sum().item()
    tokens = proposal.block.tokens
    return min(p[tokens[1]].item(), 1) if len(tokens) > 1 else 0.0
