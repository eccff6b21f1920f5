"""The results of tuning as text. The tables are valid Markdown."""

import shlex
from collections.abc import Mapping, Sequence

import torch

from specdec.engine.engine import Engine
from specdec.evaluation.markdown import markdown, number, settings_given
from specdec.evaluation.tuning.probe import Costs, Profile
from specdec.evaluation.tuning.trials import Candidate, Scored, Trial
from specdec.hardware import cpu_name
from specdec.options import Options


def signature(model: str, engine: Engine, options: Options, lines: int) -> str:
    device, dtype = engine.model.device, engine.model.backend.precision_name
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else cpu_name()
    settings = [hardware, dtype, f"{engine.threads} threads"]
    settings += settings_given(vars(options))
    return f"{model}, timed on {lines} lines\n{', '.join(settings)}"


def pass_costs(costs: Costs) -> str:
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


def drafters(profiles: Mapping[str, Profile], costs: Costs) -> str:
    return markdown(
        [
            {"drafter": name, "alpha": number(p.alpha), "c": number(p.cost_ratio(costs), 3)}
            for name, p in profiles.items()
        ]
    )


def speed_ups(trials: Sequence[Trial], profiles: Mapping[str, Profile], costs: Costs) -> str:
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


def quality(scores: Sequence[Scored], trials: Sequence[Trial], lines: int) -> str:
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


def verdict(finding: str, chosen: Candidate) -> str:
    if chosen.options.batch_size == 1:
        finding += "\nThese flags turn batching off. For whole files, tune with --batch-size 8."
    return f"{finding}\nThe flags to use:\n\n{shlex.join(chosen.flags)}"


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"
