"""The stages of tuning, the choice that they lead to, and the report in Markdown tables."""

import shlex
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from tqdm import tqdm

from specdec.api import Generator
from specdec.decoding.request import Request
from specdec.drafters.choice import DrafterChoice, choose_drafter, names_in_auto
from specdec.engine.engine import Engine
from specdec.errors import SpecDecError
from specdec.evaluation.markdown import markdown, number, settings_given
from specdec.evaluation.tuning.probe import Costs, Profile, probe, require_timed
from specdec.evaluation.tuning.trials import (
    RELAXED_SETTINGS,
    Budget,
    Candidate,
    Scored,
    Trial,
    run_trials,
    score_relaxed,
)
from specdec.hardware import cpu_name
from specdec.io.reading import Input
from specdec.loaders.opening import AnyCheckpoint
from specdec.options import Options
from specdec.preprocess import Preprocessor
from specdec.timing import MIN_SPEED_UP

# None means the adaptive draft length. Blocks of 5 and 11 fill a CPU kernel's tiles exactly.
_USUAL_BLOCK_SIZES = (1, 2, 3, 5, 8, 11, None)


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
        yield _signature(self.checkpoint.name, self.engine, self.options, sum(map(len, batches)))
        yield _cost_table(costs)
        yield _drafter_table(by_name, costs)

        trials = self._time(plain, candidates)
        yield _speed_table(trials, by_name, costs)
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
            yield _quality_table(scores, trials if allowed else [], len(self.requests))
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


def load_tuning(
    plain: Generator,
    drafters: Sequence[str],
    options: Options,
    block_sizes: Sequence[int] | None,
    inputs: Sequence[Input],
    timed_lines: int,
    budget: Budget | None,
    progress: Callable[[int, str], tqdm],
) -> Tuning:
    checkpoint, names = plain.checkpoint, list[str]()
    for name in drafters:
        names += names_in_auto(checkpoint, plain.backend) if name == "auto" else [name]
    choices = [choose_drafter(name, checkpoint) for name in dict.fromkeys(names) if name != "none"]
    for choice in choices:
        for size in block_sizes or []:
            choice.check(replace(options, block_size=size))
    requests = list(map(Preprocessor(checkpoint, options, cuts=True).request, inputs))
    if not any(request.source for request in requests):
        raise SpecDecError("the input has no text to time")
    engine = plain.load_weights()._engine
    return Tuning(
        checkpoint, engine, choices, options, block_sizes, requests, timed_lines, budget, progress
    )


def lines_per_turn(batch_size: int) -> int:
    """Keep the batch full for most of a turn: a draining batch would overstate the speed-up."""
    return 1 if batch_size == 1 else 6 * batch_size


def fastest(trials: Sequence[Trial]) -> Trial:
    return max(trials, key=lambda trial: trial.speed_up)


def _relaxed_if_faster(strict: Trial, relaxed: Sequence[Trial]) -> Trial:
    best = fastest(relaxed)
    return best if best.speed_up >= strict.speed_up * MIN_SPEED_UP else strict


def advice(best: Trial, plain: Candidate) -> str:
    gain = f"{best.speed_up:.2f}x the speed of plain decoding"
    if best.speed_up < MIN_SPEED_UP:
        verdict = f"Speculation will not pay on this text and machine: at best, it has {gain}."
        verdict += " Leave out --lenience." if best.candidate.options.lenience else ""
        return _verdict(verdict, plain)
    rule = best.candidate.options.lossy_rule
    lossy = f", with {rule} (lossy)" if rule else ""
    return _verdict(f"The best setting has {gain}{lossy}.", best.candidate)


def _signature(model: str, engine: Engine, options: Options, lines: int) -> str:
    device, dtype = engine.model.device, engine.model.backend.precision_name
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name()
    settings = [hardware, dtype, f"{engine.threads} threads"]
    settings += settings_given(vars(options))
    return f"{model}, timed on {lines} lines\n{', '.join(settings)}"


def _cost_table(costs: Costs) -> str:
    plain = costs.one_pass[0]
    share = costs.encoder / (costs.encoder + costs.passes * plain)
    table = markdown(
        [
            {"block size": title} | {str(k): show(s) for k, s in costs.one_pass.items()}
            for title, show in (
                ("a pass, in ms", lambda seconds: number(1000 * seconds, 1)),
                ("over a plain one", lambda seconds: number(seconds / plain)),
            )
        ]
    )
    return f"{table}\n\nThe encoder takes {share:.0%} of plain decoding, whatever the drafter."


def _drafter_table(profiles: Mapping[str, Profile], costs: Costs) -> str:
    return markdown(
        [
            {"drafter": name, "alpha": number(p.alpha), "c": number(p.cost_ratio(costs), 3)}
            for name, p in profiles.items()
        ]
    )


def _speed_table(trials: Sequence[Trial], profiles: Mapping[str, Profile], costs: Costs) -> str:
    def row(trial: Trial) -> dict[str, str]:
        name, size = trial.candidate.engine.drafter.name, trial.candidate.options.block_size
        profile = profiles[name]
        return {
            "drafter": name,
            "block size": str(size or "default"),
            "expected per pass": number(size and profile.expected_tokens(size)),
            "per pass": number(trial.tokens_per_pass),
            "ideal speed-up": _ratio(size and profile.ideal_speed_up(size, costs)),
            "expected": _ratio(size and profile.expected_speed_up(size, costs)),
            "measured": _ratio(trial.speed_up),
        }

    return markdown([row(trial) for trial in trials])


def _quality_table(scores: Sequence[Scored], trials: Sequence[Trial], lines: int) -> str:
    """`scores` starts with greedy decoding. `trials` times the settings within the budget."""
    greedy, *relaxed = scores
    rows = [
        {
            "relaxed (lossy)": f"beta {scored.candidate.options.beta}, "
            f"tau {scored.candidate.options.tau:g}",
            scored.metric_name: number(scored.score),
            "change": f"{scored.score - greedy.score:+.2f}",
            "in budget": "yes" if scored.within_budget else "no",
            "per pass": number(trial.tokens_per_pass if trial else None),
            "measured": _ratio(trial.speed_up if trial else None),
        }
        for scored, trial in zip(relaxed, [*trials, None], strict=False)
    ]
    drafted = relaxed[0].candidate
    return (
        f"On {lines} lines, greedy decoding scores {greedy.score:.2f}. With "
        f"{drafted.engine.drafter.name} and blocks of {drafted.options.block_size}:\n\n"
        + markdown(rows)
    )


def _verdict(finding: str, chosen: Candidate) -> str:
    if chosen.options.batch_size == 1:
        finding += "\nThese flags turn batching off. For whole files, tune with --batch-size 32."
    return f"{finding}\nThe flags to use:\n\n{shlex.join(chosen.flags)}"


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"
