"""How far acceptance can be relaxed within a budget of quality."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from specdec.engine.prepare import Prepared
from specdec.errors import unlogged
from specdec.evaluation.metrics import Yardstick
from specdec.evaluation.tuning.trials import Candidate, decode

logger = logging.getLogger(__name__)

# Beta and tau, each pair laxer than the one before.
LADDER = ((2, 0.25), (2, 0.5), (3, 1.0), (3, 2.0), (5, 3.0), (5, 5.0))
# With fewer, chance alone moves BLEU by well over the usual budgets.
_ENOUGH_LINES = 300


@dataclass(frozen=True)
class Budget:
    yardstick: Yardstick
    # In the metric's points, out of 100.
    max_drop: float


@dataclass(frozen=True)
class Rung:
    candidate: Candidate
    metric_name: str
    score: float
    within_budget: bool


def climb(
    plain: Candidate,
    drafted: Candidate,
    tasks: Sequence[Prepared | None],
    budget: Budget,
    on_rung: Callable[[], object],
) -> Iterator[Rung]:
    """Greedy decoding's score, then the ladder's up to the first that is over the budget.

    A laxer one that came back within it would owe that to chance.
    """
    if len(tasks) < _ENOUGH_LINES:
        logger.warning(
            "scores on %d lines are mostly chance: give %d or more", len(tasks), _ENOUGH_LINES
        )
    name, greedy = _score(plain, tasks, budget)
    on_rung()
    yield Rung(plain, name, greedy, True)
    for beta, tau in LADDER:
        candidate = replace(drafted, options=replace(drafted.options, beta=beta, tau=tau))
        with unlogged():  # the text's oddities have been named once
            _, relaxed = _score(candidate, tasks, budget)
        on_rung()
        within = greedy - relaxed <= budget.max_drop
        yield Rung(candidate, name, relaxed, within)
        if not within:
            return


def _score(
    candidate: Candidate, tasks: Sequence[Prepared | None], budget: Budget
) -> tuple[str, float]:
    # Nothing is timed here, and the text does not depend on the batch.
    batch_size = candidate.options.batch_size
    options = replace(candidate.options, batch_size=None if batch_size == 1 else batch_size)
    batch = {number: task for number, task in enumerate(tasks) if task}
    texts = [""] * len(tasks)
    for number, row in zip(batch, decode(candidate.models.loop(options), batch), strict=True):
        texts[number] = candidate.models.checkpoint.tokenizer.decode(row.tokens[1:])
    return budget.yardstick.of(texts)
