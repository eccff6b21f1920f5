"""Try candidate settings on the text: time them, and score the quality of relaxed acceptance."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from specdec.decoding.request import Request, Settings
from specdec.engine.engine import Engine, Times
from specdec.errors import out_of_memory_advice, unlogged
from specdec.evaluation.metrics import Yardstick
from specdec.options import BeamSettings, Options
from specdec.preprocess import decoding_settings
from specdec.timing import in_turns

logger = logging.getLogger(__name__)

# The values of beta and tau to try, from the strictest to the most lenient.
RELAXED_SETTINGS = ((2, 0.25), (2, 0.5), (3, 1.0), (3, 2.0), (5, 3.0), (5, 5.0))
# On fewer lines than this, noise alone moves BLEU by more than the usual budgets.
_MIN_LINES = 300


@dataclass(frozen=True)
class Candidate:
    engine: Engine
    options: Options

    def settings(self) -> Settings:
        return decoding_settings(self.options, BeamSettings())

    @property
    def flags(self) -> list[str]:
        """The flags of `specdec generate` that select this candidate."""
        options, flags = self.options, ["--drafter", self.engine.drafter.name]
        if options.block_size:
            flags += ["--block-size", str(options.block_size)]
        if options.beta > 1:
            flags += ["--beta", str(options.beta), "--tau", f"{options.tau:g}"]
        return [*flags, "--batch-size", str(options.batch_size)]


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    tokens_per_pass: float
    # The speed relative to plain decoding, scaled to outputs of equal length.
    speed_up: float


@dataclass(frozen=True)
class Budget:
    yardstick: Yardstick
    # The largest allowed loss, in the metric's points out of 100.
    max_drop: float


@dataclass(frozen=True)
class Scored:
    """A candidate's quality on the whole text."""

    candidate: Candidate
    metric_name: str
    score: float
    within_budget: bool


def decode(engine: Engine, settings: Settings, requests: Sequence[Request]) -> list[Request]:
    """Finished copies of the requests, decoded with these settings."""
    with out_of_memory_advice("lower --batch-size or --max-source-tokens"):
        return engine.complete([replace(request, settings=settings) for request in requests])


def run_trials(
    plain: Candidate,
    candidates: Sequence[Candidate],
    batches: Sequence[Sequence[Request]],
    on_batch: Callable[[], object],
) -> list[Trial]:
    def run(engine: Engine, settings: Settings, batch: Sequence[Request]) -> list[float]:
        """The tokens, the passes and the encoder's seconds."""
        engine.times = Times()
        lengths = [n for each in decode(engine, settings, batch) for n in each.accepted_lengths]
        return [sum(lengths), len(lengths), engine.times.encode]

    everyone = [plain, *candidates]
    systems = {i: partial(run, each.engine, each.settings()) for i, each in enumerate(everyone)}
    if plain.engine.model.backend.uses_graphs:  # recording a graph is no part of decoding
        list(in_turns(systems, batches))
    totals = np.zeros((len(everyone), 4))
    for timed in in_turns(systems, batches):
        totals += [[*result, seconds] for result, seconds in timed.values()]
        on_batch()
    (plain_tokens, _, _, plain_seconds), *others = totals.tolist()
    trials = []
    for candidate, (tokens, passes, encoder, seconds) in zip(candidates, others, strict=True):
        # Under sampling or relaxed acceptance, a shorter output must not count as speed.
        scaled_seconds = encoder + (seconds - encoder) * plain_tokens / tokens
        trials.append(Trial(candidate, tokens / passes, plain_seconds / scaled_seconds))
    return trials


def score_relaxed(
    plain: Candidate,
    drafted: Candidate,
    requests: Sequence[Request],
    budget: Budget,
    to_text: Callable[[list[int]], str],
    on_setting: Callable[[], object],
) -> Iterator[Scored]:
    """Score greedy decoding, then each relaxed setting until one exceeds the budget.

    If a more lenient setting came back within the budget, that would be luck.
    """
    if len(requests) < _MIN_LINES:
        logger.warning(
            "scores on %d lines are mostly chance: give %d or more", len(requests), _MIN_LINES
        )
    name, greedy = _score(plain, requests, budget, to_text)
    on_setting()
    yield Scored(plain, name, greedy, True)
    for beta, tau in RELAXED_SETTINGS:
        candidate = replace(drafted, options=replace(drafted.options, beta=beta, tau=tau))
        with unlogged():  # the first score has already warned about the text
            _, relaxed = _score(candidate, requests, budget, to_text)
        on_setting()
        within = greedy - relaxed <= budget.max_drop
        yield Scored(candidate, name, relaxed, within)
        if not within:
            return


def _score(
    candidate: Candidate,
    requests: Sequence[Request],
    budget: Budget,
    to_text: Callable[[list[int]], str],
) -> tuple[str, float]:
    # Nothing is timed here, and the text does not depend on the batch.
    settings = candidate.settings()
    settings = replace(settings, batch_size=None) if settings.batch_size == 1 else settings
    finished = decode(candidate.engine, settings, requests)
    return budget.yardstick.of([to_text(request.outputs[0].tokens) for request in finished])
