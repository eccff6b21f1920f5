"""A benchmark report as text. The tables are valid Markdown."""

from specdec.evaluation.bench.report import Report
from specdec.evaluation.markdown import markdown, number, settings_given

Rows = list[dict[str, str]]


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
