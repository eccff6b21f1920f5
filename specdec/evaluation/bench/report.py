"""The benchmark's figures, as they are stored in JSON and printed in Markdown tables."""

import os
import platform
from collections.abc import Mapping
from dataclasses import asdict, replace
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import chain
from typing import Any

import numpy as np
import torch

from specdec.errors import unlogged
from specdec.evaluation.bench.run import PLAIN, Benchmark
from specdec.evaluation.harness import Measurement, Report
from specdec.evaluation.markdown import Row, markdown, number, ratio, settings_given
from specdec.evaluation.metrics import Yardstick
from specdec.hardware import cpu_name, total_memory
from specdec.version import VERSION

# In version 1, a speed-up compared whole times, and in float32 only those of equal outputs.
FORMAT_VERSION = 2
_TRACED_INPUTS = 3

Json = dict[str, Any]


def make_report(
    benchmark: Benchmark,
    by_size: Mapping[int, Report],
    input_name: str,
    yardstick: Yardstick | None = None,
    for_page: bool = False,
) -> Json:
    """A page has traces, and without references it scores systems against plain decoding's text."""
    setup, relaxed, count = benchmark.setup, benchmark.relaxed, len(benchmark.sources)
    report = by_size[benchmark.batch_size]
    scores = _qualities(benchmark, report, yardstick) if yardstick or for_page else {}
    systems = [
        {
            "name": name,
            "lossy": name in benchmark.own and bool(benchmark.own[name].options.lossy_rule),
        }
        | system_figures(name, report, count)
        | {
            "quality": scores.get(name),
            "by_batch_size": [
                _at_batch_size(size, each[name])
                for size, each in sorted(by_size.items())
                if name in each
            ],
            "traces": _traces(benchmark, name) if for_page and name in benchmark.own else [],
        }
        for name in report
    ]
    packages = dict.fromkeys(["torch", "transformers", *benchmark.peers])
    return {
        "format": "specdec-bench",
        "format_version": FORMAT_VERSION,
        "date": datetime.now(UTC).date().isoformat(),
        "settings": {
            **asdict(setup),
            "relaxed": relaxed and {"beta": relaxed.beta, "tau": relaxed.tau},
            "input": os.path.basename(input_name),
            "inputs": count,
            "source_lengths": [len(source.tokens) for source in benchmark.sources],
            "repeats": len(report[PLAIN].outputs) // count,
        },
        "hardware": _hardware(setup.device),
        "versions": {"python": platform.python_version(), "specdec": VERSION}
        | {package: version(package) for package in packages},
        "systems": systems,
    }


def system_figures(name: str, report: Report, inputs: int) -> Json:
    """Totals are for one round of the inputs."""
    own, plain = report[name], report[PLAIN]
    outputs, repeats = own.outputs[:inputs], len(own.outputs) // inputs
    lengths = list(chain.from_iterable(own.accepted_lengths[:inputs]))
    tokens, encoder = sum(map(len, outputs)), own.parts.get("encode", 0)
    return {
        "seconds": own.seconds / repeats,
        "median_seconds": float(np.median(own.turn_seconds)),
        "p95_seconds": float(np.percentile(own.turn_seconds, 95)),
        "encoder_seconds": encoder / repeats if lengths else None,
        "decoder_seconds": (own.seconds - encoder) / repeats if lengths else None,
        "tokens": tokens,
        "tokens_per_pass": tokens / len(lengths) if lengths else None,
        "passes_by_yield": np.bincount(lengths)[1:].tolist() if lengths else None,
        "acceptance_by_position": own.acceptance_by_position if lengths else None,
        "equal_to_greedy": sum(a == b for a, b in zip(outputs, plain.outputs, strict=False)),
        "peak_memory_bytes": own.peak_memory.get("cpu", 0),
        "batch_seconds": own.turn_seconds,
        "speed_up_over": {
            other: {"ratio": own.speed_up(theirs), "inputs": inputs}
            for other, theirs in report.items()
            if other != name
        },
    }


def _at_batch_size(size: int, own: Measurement) -> Json:
    return {
        "batch_size": size,
        "median_seconds": float(np.median(own.turn_seconds)),
        "tokens_per_second": own.tokens_per_second,
    }


def _qualities(benchmark: Benchmark, report: Report, given: Yardstick | None) -> dict[str, Json]:
    decode, sources = benchmark.plain.checkpoint.tokenizer.decode, benchmark.sources
    texts = {name: list(map(decode, own.outputs[: len(sources)])) for name, own in report.items()}
    yardstick, suffix = Yardstick([texts[PLAIN]], "chrf"), f" against {PLAIN}"
    if given:
        references = [[lines[source.number] for source in sources] for lines in given.references]
        yardstick, suffix = replace(given, references=references), ""
    metric = yardstick.of(texts[PLAIN])[0] + suffix
    with unlogged():  # the first score has already warned about the text
        return {name: {"name": metric, "score": yardstick.of(texts[name])[1]} for name in texts}


def _traces(benchmark: Benchmark, name: str) -> list[Json]:
    drafter, options = benchmark.own[name]
    if drafter == "none" or options.has_beams:
        return []
    generator, sources = benchmark.plain.with_drafter(drafter), benchmark.sources[:_TRACED_INPUTS]
    job = generator.submit(sources, replace(options, batch_size=1), cuts=True, traces=True)
    return [
        {"label": given.label, "text": given.text, "passes": finished.trace()}
        for finished in job.in_order()
        if (given := finished.source.given)
    ]


def _hardware(device: str) -> Json:
    return {
        "cpu": cpu_name(),
        "instructions": torch.backends.cpu.get_cpu_capability(),
        "cores": os.cpu_count(),
        "memory_bytes": total_memory(),
        "gpu": torch.cuda.get_device_name(device) if device.startswith("cuda") else None,
        "system": f"{platform.system()} {platform.machine()}",
    }


def format_table(report: Json) -> str:
    tables = [figures(report), speed_ups(report), _throughputs(report)]
    return "\n\n".join(["\n".join(signature(report)), *(markdown(rows) for rows in tables if rows)])


def signature(report: Json) -> list[str]:
    settings, hardware = report["settings"], report["hardware"]
    given = settings_given(settings["options"] | (settings["relaxed"] or {}))
    return [
        f"{settings['model']} on {settings['inputs']} lines of {settings['input']}",
        ", ".join([settings["dtype"], f"{settings['threads']} threads", *given]),
        hardware["gpu"] or f"{hardware['cpu']} ({hardware['instructions']})",
        ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
    ]


def figures(report: Json) -> list[Row]:
    settings = report["settings"]
    plain = "plain" if settings["options"]["sample"] or settings["beams"] else "greedy"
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
        | ({quality["name"]: number(quality["score"])} if (quality := system["quality"]) else {})
        for system in report["systems"]
    ]


def speed_ups(report: Json) -> list[Row]:
    names = [system["name"] for system in report["systems"]]
    return [
        {"speed-up of": title(system)}
        | {f"over {n}": ratio(system["speed_up_over"].get(n, {}).get("ratio")) for n in names}
        for system in report["systems"]
        if system["tokens_per_pass"]
    ]


def title(system: Json) -> str:
    return system["name"] + (" (lossy)" if system["lossy"] else "")


def by_batch_size(report: Json, key: str) -> dict[str, dict[int, float]]:
    return {
        title(system): {point["batch_size"]: point[key] for point in system["by_batch_size"]}
        for system in report["systems"]
    }


def _throughputs(report: Json) -> list[Row]:
    speeds = by_batch_size(report, "tokens_per_second")
    sizes = sorted({size for by_size in speeds.values() for size in by_size})
    return [
        {"tokens a second": name}
        | {f"batch {size}": number(by_size.get(size), 1) for size in sizes}
        for name, by_size in speeds.items()
        if len(sizes) > 1
    ]
