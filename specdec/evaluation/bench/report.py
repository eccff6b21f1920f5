"""The benchmark's figures, as they are stored in JSON and printed in Markdown tables."""

import os
import platform
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import zip_longest
from typing import Any

import numpy as np
import torch

from specdec.errors import unlogged
from specdec.evaluation.bench.plan import GREEDY, Plan
from specdec.evaluation.bench.run import Measurement
from specdec.evaluation.markdown import markdown, number, settings_given
from specdec.evaluation.metrics import Yardstick
from specdec.hardware import cpu_name, total_memory
from specdec.version import VERSION

FORMAT_VERSION = 1

Report = dict[str, Any]
Rows = list[dict[str, str]]


def make_report(
    plan: Plan,
    measurements: list[Measurement],
    input_name: str,
    yardstick: Yardstick | None = None,
    needs_quality: bool = False,
) -> Report:
    """Without references, `needs_quality` scores each system against plain decoding's text."""
    setup, batch_count = plan.setup, len(plan.batches)
    packages = dict.fromkeys(["torch", "transformers", *plan.peers])
    systems = compare(
        measurements, batch_count, setup.dtype, setup.options.is_random, bool(setup.beams)
    )
    scores = _qualities(plan, measurements, yardstick) if yardstick or needs_quality else []
    for system, measurement, quality in zip_longest(systems, measurements, scores):
        by_size = sorted({plan.batch_size: measurement, **measurement.sweep}.items())
        system["quality"] = quality
        system["by_batch_size"] = [_at_batch_size(*pair) for pair in by_size]
        system["traces"] = [
            {"label": given.label, "text": given.text, "passes": trace}
            for given, trace in zip(plan.inputs, measurement.traces, strict=False)
        ]
    relaxed = [own.options for own in plan.own_systems if own.lossy and setup.beams]
    return {
        "format": "specdec-bench",
        "format_version": FORMAT_VERSION,
        "date": datetime.now(UTC).date().isoformat(),
        "settings": {
            **asdict(setup),
            "relaxed": {"beta": relaxed[0].beta, "tau": relaxed[0].tau} if relaxed else None,
            "input": os.path.basename(input_name),
            "inputs": len(plan.sources),
            "source_lengths": [len(source) for source in plan.sources],
            "repeats": len(measurements[0].seconds) // batch_count,
        },
        "hardware": _hardware(setup.device),
        "versions": {"python": platform.python_version(), "specdec": VERSION}
        | {p: version(p) for p in packages},
        "systems": systems,
    }


def compare(
    measurements: list[Measurement],
    batch_count: int,
    dtype: str,
    sampled: bool = False,
    has_beams: bool = False,
) -> list[Report]:
    """Each system's figures for one round of the inputs, and its speed over each other system."""
    greedy = next(m for m in measurements if m.name == GREEDY)

    def did_the_same_work(system: Measurement, turn: int) -> bool:
        # Below float32, rounding alone changes outputs, and a lossy system is labelled as such.
        # No two toolkits' beam searches are quite the same.
        excused = sampled or has_beams or dtype != "float32" or system.lossy
        return excused or system.outcomes[turn].outputs == greedy.outcomes[turn].outputs

    def speed_up(system: Measurement, other: Measurement) -> Report:
        turns = range(len(system.seconds))
        fair = [t for t in turns if did_the_same_work(system, t) and did_the_same_work(other, t)]
        ours, theirs = (sum(m.seconds[turn] for turn in fair) for m in (system, other))
        if sampled:  # samples differ in length, so compare the time per token
            ours, theirs = ours / _tokens(system), theirs / _tokens(other)
        batches = {turn % batch_count for turn in fair}
        inputs = sum(len(greedy.outcomes[batch].outputs) for batch in batches)
        return {"ratio": theirs / ours if fair else None, "inputs": inputs}

    return [
        _figures(system, greedy, batch_count)
        | {"speed_up_over": {m.name: speed_up(system, m) for m in measurements if m is not system}}
        for system in measurements
    ]


def _qualities(plan: Plan, systems: list[Measurement], given: Yardstick | None) -> list[Report]:
    plain, *others = (
        [
            plan.decode(tokens)
            for each in system.outcomes[: len(plan.batches)]
            for tokens in each.outputs
        ]
        for system in systems
    )
    yardstick, suffix = Yardstick([plain], "chrf"), f" against {GREEDY}"
    if given:
        references = [[lines[each.number] for each in plan.inputs] for lines in given.references]
        yardstick, suffix = replace(given, references=references), ""
    scores = [yardstick.of(plain)]
    with unlogged():  # the first score has already warned about the text
        scores += map(yardstick.of, others)
    return [{"name": name + suffix, "score": value} for name, value in scores]


def _at_batch_size(size: int, system: Measurement) -> Report:
    return {
        "batch_size": size,
        "median_seconds": float(np.median(system.seconds)),
        "tokens_per_second": _tokens(system) / sum(system.seconds),
    }


def _tokens(system: Measurement) -> int:
    return sum(len(output) for outcome in system.outcomes for output in outcome.outputs)


def _figures(system: Measurement, greedy: Measurement, batch_count: int) -> Report:
    repeats = len(system.seconds) // batch_count
    outputs, greedy_outputs = (
        [output for outcome in m.outcomes[:batch_count] for output in outcome.outputs]
        for m in (system, greedy)
    )
    tokens, seconds = sum(map(len, outputs)), sum(system.seconds) / repeats
    passes = sum(outcome.passes or 0 for outcome in system.outcomes[:batch_count])
    accepted_lengths = [
        count for outcome in system.outcomes[:batch_count] for count in outcome.accepted_lengths
    ]
    encoder = sum(outcome.encoder_seconds or 0 for outcome in system.outcomes) / repeats
    return {
        "name": system.name,
        "lossy": system.lossy,
        "seconds": seconds,
        "median_seconds": float(np.median(system.seconds)),
        "p95_seconds": float(np.percentile(system.seconds, 95)),
        "encoder_seconds": encoder if passes else None,
        "decoder_seconds": seconds - encoder if passes else None,
        "tokens": tokens,
        "tokens_per_pass": tokens / passes if passes else None,
        "passes_by_yield": np.bincount(accepted_lengths)[1:].tolist() if accepted_lengths else None,
        "equal_to_greedy": sum(a == b for a, b in zip(outputs, greedy_outputs, strict=True)),
        "peak_memory_bytes": system.peak_memory,
        "batch_seconds": system.seconds,
    }


def _hardware(device: str) -> Report:
    return {
        "cpu": cpu_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "memory_bytes": total_memory(),
        "gpu": torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
        "system": f"{platform.system()} {platform.machine()}",
    }


def format_table(report: Report) -> str:
    tables = [figures(report), speed_ups(report), _throughputs(report)]
    return "\n\n".join(["\n".join(signature(report)), *(markdown(rows) for rows in tables if rows)])


def signature(report: Report) -> list[str]:
    settings, hardware = report["settings"], report["hardware"]
    given = settings_given(settings["options"] | (settings.get("relaxed") or {}))
    return [
        f"{settings['model']} on {settings['inputs']} lines of {settings['input']}",
        ", ".join([settings["dtype"], f"{settings['threads']} threads", *given]),
        hardware["gpu"] or f"{hardware['cpu']} ({hardware['instructions']})",
        ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
    ]


def figures(report: Report) -> Rows:
    settings = report["settings"]
    plain = "plain" if settings["options"].get("sample") or settings.get("beams") else "greedy"
    return [
        {
            "system": title(system),
            "total s": number(system["seconds"]),
            "median s": number(system["median_seconds"], 3),
            "p95 s": number(system["p95_seconds"], 3),
            "encoder s": number(system["encoder_seconds"]),
            "decoder s": number(system["decoder_seconds"]),
            "tokens": str(system["tokens"]),
            "per pass": number(system["tokens_per_pass"]),
            f"= {plain}": f"{system['equal_to_greedy']}/{settings['inputs']}",
            "peak MB": number(system["peak_memory_bytes"] / 1e6, 0),
        }
        | (
            {quality["name"]: number(quality["score"])}
            if (quality := system.get("quality"))
            else {}
        )
        for system in report["systems"]
    ]


def speed_ups(report: Report) -> Rows:
    count, systems = report["settings"]["inputs"], report["systems"]
    return [
        {"speed-up of": title(system)}
        | {
            f"over {other['name']}": _ratio(system["speed_up_over"].get(other["name"]), count)
            for other in systems
        }
        for system in systems
        if system["tokens_per_pass"]
    ]


def title(system: Report) -> str:
    return system["name"] + (" (lossy)" if system["lossy"] else "")


def _throughputs(report: Report) -> Rows:
    speeds = {
        title(system): {
            p["batch_size"]: p["tokens_per_second"] for p in system.get("by_batch_size", [])
        }
        for system in report["systems"]
    }
    sizes = sorted({size for by_size in speeds.values() for size in by_size})
    return [
        {"tokens a second": name}
        | {f"batch {size}": number(by_size.get(size), 1) for size in sizes}
        for name, by_size in speeds.items()
        if len(sizes) > 1
    ]


def _ratio(speed_up: Report | None, count: int) -> str:
    if speed_up is None:
        return "-"
    if speed_up["ratio"] is None:
        return "outputs differ"
    partly = f" (on {speed_up['inputs']}/{count})" if speed_up["inputs"] < count else ""
    return f"{speed_up['ratio']:.2f}x{partly}"
