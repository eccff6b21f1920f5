"""The steps of tuning, and the choice that they lead to."""

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from tqdm import tqdm

from specdec.decoding.request import Request
from specdec.drafters.choice import DrafterChoice
from specdec.engine.engine import Engine
from specdec.evaluation.tuning import tables
from specdec.evaluation.tuning.probe import probe, require_timed
from specdec.evaluation.tuning.trials import (
    RELAXED_SETTINGS,
    Budget,
    Candidate,
    Trial,
    run_trials,
    score_relaxed,
)
from specdec.loaders.opening import AnyCheckpoint
from specdec.options import Options

# None means the adaptive draft length. Blocks of 5 and 11 fill a CPU kernel's tiles exactly.
_USUAL_BLOCK_SIZES = (1, 2, 3, 5, 8, 11, None)
# A smaller speed-up could be timing noise.
_MIN_SPEED_UP = 1.05


@dataclass(frozen=True)
class Tuning:
    checkpoint: AnyCheckpoint
    # This engine has no drafter.
    engine: Engine
    choices: Sequence[DrafterChoice]
    options: Options
    block_sizes: Sequence[int] | None
    # One for each line.
    requests: Sequence[Request]
    timed_lines: int
    budget: Budget | None
    progress: Callable[[int, str], tqdm]

    def run(self) -> Iterator[str]:
        """Yield the report one paragraph at a time. The last one gives the flags to use."""
        plain = Candidate(self.engine, self.options.without_drafts())
        drafters = [self.engine.with_drafter(choice) for choice in self.choices]
        candidates = [
            Candidate(engine, replace(self.options, block_size=size))
            for engine in drafters
            for size in self._sizes_for(engine.drafter)
        ]
        sizes = [each.options.block_size for each in candidates if each.options.block_size]
        batches, lenience = self._batches(), self.options.lenience or 1
        with self.progress(len(batches), "batch") as bar:
            costs, profiles = probe(plain, drafters, batches, sizes, lenience, bar.update)
        require_timed(costs, self.block_sizes or [])
        candidates = [c for c in candidates if (c.options.block_size or 0) in costs.one_pass]
        by_name = dict(zip((choice.name for choice in self.choices), profiles, strict=True))
        yield tables.signature(
            self.checkpoint.name, self.engine, self.options, sum(map(len, batches))
        )
        yield tables.pass_costs(costs)
        yield tables.drafters(by_name, costs)

        trials = self._time(plain, candidates)
        yield tables.speed_ups(trials, by_name, costs)
        best = fastest(trials)
        if self.budget:
            own = [t for t in trials if t.candidate.engine is best.candidate.engine]
            fixed = fastest([trial for trial in own if trial.candidate.options.block_size])
            to_text = self.checkpoint.tokenizer.decode
            with self.progress(len(RELAXED_SETTINGS) + 1, "setting") as bar:
                scores = list(
                    score_relaxed(
                        plain, fixed.candidate, self.requests, self.budget, to_text, bar.update
                    )
                )
            allowed = [scored.candidate for scored in scores[1:] if scored.within_budget]
            if allowed:
                best, *trials = self._time(plain, [best.candidate, *allowed])
            yield tables.quality(scores, trials if allowed else [], len(self.requests))
            best = _relaxed_if_faster(best, trials) if allowed else best
        yield advice(best, plain)

    def _sizes_for(self, choice: DrafterChoice) -> list[int | None]:
        if self.block_sizes:
            return [*sorted(set(self.block_sizes))]
        most = choice.max_block_size or sys.maxsize
        return list(dict.fromkeys(size and min(size, most) for size in _USUAL_BLOCK_SIZES))

    def _batches(self) -> list[list[Request]]:
        timed = [request for request in self.requests if request.source][: self.timed_lines]
        size = lines_per_turn(self.options.batch_size or 1)
        return [timed[start : start + size] for start in range(0, len(timed), size)]

    def _time(self, plain: Candidate, candidates: Sequence[Candidate]) -> list[Trial]:
        batches = self._batches()
        with self.progress(len(batches), "batch") as bar:
            return run_trials(plain, candidates, batches, bar.update)


def lines_per_turn(batch_size: int) -> int:
    """Keep the batch full for most of a turn: a draining batch would overstate the speed-up."""
    return 1 if batch_size == 1 else 6 * batch_size


def fastest(trials: Sequence[Trial]) -> Trial:
    return max(trials, key=lambda trial: trial.speed_up)


def _relaxed_if_faster(strict: Trial, relaxed: Sequence[Trial]) -> Trial:
    best = fastest(relaxed)
    return best if best.speed_up >= strict.speed_up * _MIN_SPEED_UP else strict


def advice(best: Trial, plain: Candidate) -> str:
    gain = f"{best.speed_up:.2f}x the speed of plain decoding"
    if best.speed_up < _MIN_SPEED_UP:
        verdict = f"Speculation will not pay on this text and machine: at best, it has {gain}."
        verdict += " Leave out --lenience." if best.candidate.options.lenience else ""
        return tables.verdict(verdict, plain)
    rule = best.candidate.options.lossy_rule
    lossy = f", with {rule} (lossy)" if rule else ""
    return tables.verdict(f"The best setting has {gain}{lossy}.", best.candidate)
