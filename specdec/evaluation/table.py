"""A benchmark report as text. The tables are valid Markdown."""

from specdec.evaluation.markdown import markdown, number, settings_given
from specdec.evaluation.report import Report


def format_table(report: Report) -> str:
    count, systems = report["settings"]["inputs"], report["systems"]
    plain = "plain" if report["settings"]["options"].get("sample") else "greedy"
    figures = [
        {
            "system": _title(system),
            "total s": number(system["seconds"]),
            "median s": number(system["median_seconds"], 3),
            "p95 s": number(system["p95_seconds"], 3),
            "encoder s": number(system["encoder_seconds"]),
            "decoder s": number(system["decoder_seconds"]),
            "tokens": str(system["tokens"]),
            "per pass": number(system["tokens_per_pass"]),
            f"= {plain}": f"{system['equal_to_greedy']}/{count}",
            "peak MB": number(system["peak_memory_bytes"] / 1e6, 0),
        }
        for system in systems
    ]
    speed_ups = [
        {"speed-up of": _title(system)}
        | {
            f"over {other['name']}": _ratio(system["speed_up_over"].get(other["name"]), count)
            for other in systems
        }
        for system in systems
        if system["tokens_per_pass"]
    ]
    return "\n\n".join([_signature(report), markdown(figures), markdown(speed_ups)])


def _signature(report: Report) -> str:
    settings, hardware = report["settings"], report["hardware"]
    given = settings_given(settings["options"])
    return "\n".join(
        [
            f"{settings['model']} on {settings['inputs']} lines of {settings['input']}",
            ", ".join([settings["dtype"], f"{settings['threads']} threads", *given]),
            hardware["gpu"] or f"{hardware['cpu']} ({hardware['instructions']})",
            ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        ]
    )


def _title(system: Report) -> str:
    return system["name"] + (" (lossy)" if system["lossy"] else "")


def _ratio(speed_up: Report | None, count: int) -> str:
    if speed_up is None:
        return "-"
    if speed_up["ratio"] is None:
        return "outputs differ"
    partly = f" (on {speed_up['inputs']}/{count})" if speed_up["inputs"] < count else ""
    return f"{speed_up['ratio']:.2f}x{partly}"
