"""Measure the acceptance rate and the costs of drafts and passes, in one plain decoding."""

import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from statistics import fmean, median

import torch
from torch import Tensor

from specdec.decoding.acceptance import Drafts, Sampling, Strict
from specdec.decoding.drafting import LoadedDrafter, Proposer, trimmed
from specdec.decoding.graph import GraphStep
from specdec.decoding.request import Request
from specdec.drafters.choice import DrafterChoice
from specdec.engine.engine import Engine, Times, step_type
from specdec.errors import SpecDecError
from specdec.evaluation.tuning.trials import Candidate, decode
from specdec.model.blocks import Block
from specdec.model.cache import KVCache


@dataclass(frozen=True)
class Costs:
    """The verifier's costs, in seconds."""

    encoder: float
    # How many passes plain decoding takes.
    passes: int
    # The median time of a pass, for each block size. Size 0 is a plain pass.
    one_pass: dict[int, float]


@dataclass(frozen=True)
class Profile:
    """A drafter's acceptance rate and costs."""

    # The acceptance rate: the mean probability that its first token is accepted.
    alpha: float
    # The seconds that it takes to read all the sources, and to make one draft of each block size.
    start: float
    draft: dict[int, float]

    def cost_ratio(self, costs: Costs) -> float:
        return self.draft[1] / costs.one_pass[0]

    def expected_tokens(self, block_size: int) -> float:
        """(1 - alpha^(block size + 1)) / (1 - alpha), which this sum gives at alpha = 1 too."""
        return sum(self.alpha**depth for depth in range(block_size + 1))

    def ideal_speed_up(self, block_size: int, costs: Costs) -> float:
        """Leviathan et al.'s formula, which treats the encoder and extra pass tokens as free."""
        return self.expected_tokens(block_size) / (block_size * self.cost_ratio(costs) + 1)

    def expected_speed_up(self, block_size: int, costs: Costs) -> float:
        """The same model of acceptance, but with every cost as it was measured."""
        passes = costs.passes / self.expected_tokens(block_size)
        decoding = passes * (self.draft[block_size] + costs.one_pass[block_size])
        plain = costs.encoder + costs.passes * costs.one_pass[0]
        return plain / (costs.encoder + self.start + decoding)


@dataclass
class _Watched:
    """A drafter, and what has been measured of it."""

    drafter: LoadedDrafter
    blocks: list[Block] = field(default_factory=list)
    overlaps: list[float] = field(default_factory=list)
    start_seconds: float = 0.0
    draft_seconds: dict[int, list[float]] = field(default_factory=lambda: defaultdict(list))


class _Probe(Proposer):
    """Acts as both the engine's drafter and its acceptance rule.

    Before each pass it times a draft from every drafter. It then gives the verifier that many
    filler tokens, and rejects them all. So the output is that of plain decoding, and each of its
    tokens is one sample of alpha. The block size changes from pass to pass.
    """

    reads_states, may_skip_passes, is_lossy = True, False, False

    def __init__(self, drafters: Sequence[Engine], sizes: Sequence[int], lenience: float) -> None:
        self.watched = [_Watched(engine.loaded_drafter) for engine in drafters]
        self.pass_seconds: dict[int, list[float]] = defaultdict(list)
        self.passes = 0
        self._verifier, self._sizes, self._lenience = drafters[0].model, sizes, lenience

    def for_new_batch(self) -> "_Probe":
        self._proposers = [each.drafter.new_proposer() for each in self.watched]
        return self

    def share_cache(self, cache: KVCache) -> None:
        for proposer in self._proposers:
            proposer.share_cache(cache)

    def start(self, requests: Sequence[Request]) -> None:
        for each, proposer in zip(self.watched, self._proposers, strict=True):
            began = self._now()
            proposer.start(requests)
            each.start_seconds += self._now() - began
        self._has_new_requests = True

    def draft(self, requests: Sequence[Request]) -> list[Block]:
        room = max(request.draft_limit for request in requests)
        fitting = [size for size in self._sizes if size <= room and not self._has_new_requests]
        size = min(fitting or [0], key=lambda size: (len(self.pass_seconds[size]), -size))
        for request in requests:
            request.draft_limit = min(request.draft_limit, max(size, 1))
        vocab_sizes = [self._verifier.config.decoder.vocab_size] * len(requests)
        for each, proposer in zip(self.watched, self._proposers, strict=True):
            began = self._now()
            each.blocks = list(map(trimmed, proposer.draft(requests), requests, vocab_sizes))
            if self._has_new_requests:  # a drafter reads its sources at its first draft
                each.start_seconds += self._now() - began
            elif room:
                each.draft_seconds[max(size, 1)].append(self._now() - began)
        self._has_new_requests = False
        filler = next(token for token in count() if token not in requests[0].rules.eos_tokens)
        self._pass_began = self._now()
        return [Block.chain(each.slot, [each.tokens[-1], *[filler] * size]) for each in requests]

    def judge(
        self, scores: Tensor, drafted: Tensor, parents: Tensor, drafts: Drafts = ()
    ) -> tuple[Tensor, Tensor]:
        rule = Sampling() if drafts[0][0].sampler else Strict()
        acceptable, next_tokens = rule.judge(scores, drafted, parents, drafts)
        size = max(len(block.tokens) for _, block in drafts) - 1
        self.pass_seconds[size].append(self._now() - self._pass_began)
        self.passes += 1

        root = 0
        for index, (request, block) in enumerate(drafts):
            if request.draft_limit:
                p = _verifiers_distribution(request, scores[root])
                for each in self.watched:
                    each.overlaps.append(_overlap(p / self._lenience, each.blocks[index]))
            root += len(block.tokens)
        return torch.zeros_like(acceptable), next_tokens

    def _now(self) -> float:
        if self._verifier.device.type == "cuda":
            torch.cuda.synchronize(self._verifier.device)
        return time.perf_counter()


def probe(
    plain: Candidate,
    drafters: Sequence[Engine],
    batches: Sequence[Sequence[Request]],
    block_sizes: Sequence[int],
    lenience: float,
    on_batch: Callable[[], object],
) -> tuple[Costs, list[Profile]]:
    """A block size that no output had room for is left out of the costs."""
    sizes = sorted({0, 1, *block_sizes})

    def watch(
        batches: Sequence[Sequence[Request]], on_batch: Callable[[], object]
    ) -> tuple[_Probe, float]:
        watcher = _Probe(drafters, sizes, lenience)
        token_bytes = sum(each.drafter.token_bytes for each in watcher.watched)
        loaded = LoadedDrafter(watcher.for_new_batch, token_bytes=token_bytes)
        engine = plain.engine.with_drafter(DrafterChoice("probe", lambda _: loaded))
        settings = replace(plain.settings(), acceptance=watcher, block_size=sizes[-1])
        for batch in batches:
            decode(engine, settings, batch)
            on_batch()
        return watcher, engine.times.encode

    watch([batches[0][: plain.options.batch_size]], lambda: None)  # warm-up
    watcher, encoder_seconds = watch(batches, on_batch)
    costs = Costs(encoder_seconds, watcher.passes, _by_size(median, watcher.pass_seconds))
    require_timed(costs, [1])
    profiles = [
        # Use the mean and not the median, so that drafts which end early count.
        Profile(fmean(each.overlaps), each.start_seconds, _by_size(fmean, each.draft_seconds))
        for each in watcher.watched
    ]
    request = replace(batches[0][0], settings=plain.settings())
    if step_type(plain.engine.model, request) is GraphStep:
        return _timed_in_graphs(plain, drafters, batches, costs, profiles)
    return costs, profiles


def _timed_in_graphs(
    plain: Candidate,
    drafters: Sequence[Engine],
    batches: Sequence[Sequence[Request]],
    costs: Costs,
    profiles: list[Profile],
) -> tuple[Costs, list[Profile]]:
    """The probe takes the eager step, which on a GPU is far slower than the one that decodes."""

    def per_pass(engine: Engine, block_size: int) -> Times:
        settings = replace(plain.settings(), block_size=block_size or None)
        for _ in range(2):  # the first round records the graphs
            engine.times = Times()
            for batch in batches:
                decode(engine, settings, batch)
        times = engine.times
        return replace(times, draft=times.draft / times.passes, verify=times.verify / times.passes)

    sizes = costs.one_pass.keys() - {0}
    timed = [{size: per_pass(engine, size) for size in sorted(sizes)} for engine in drafters]
    one_pass = {0: per_pass(plain.engine, 0).verify}
    # A drafter such as `copy` does not fill its blocks, so the dearest pass is the full one.
    one_pass |= {size: max(own[size].verify for own in timed) for size in sorted(sizes)}
    return replace(costs, one_pass=one_pass), [
        Profile(profile.alpha, own[1].start, {size: times.draft for size, times in own.items()})
        for profile, own in zip(profiles, timed, strict=True)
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


def _verifiers_distribution(request: Request, scores: Tensor) -> Tensor:
    if sampling := request.settings.sampling:
        return sampling.distribution(scores[None])[0]
    return torch.zeros_like(scores).index_fill_(0, scores.argmax(), 1)


def _overlap(p: Tensor, block: Block) -> float:
    """The sum of min(p, q) for the first draft token. A draft without q is a point mass."""
    if (q := block.distributions.get(0)) is not None:
        return p.minimum(q.to(p)).sum().item()
    return min(p[block.tokens[1]].item(), 1) if len(block.tokens) > 1 else 0.0
