"""A benchmark report as text. The tables are valid Markdown."""

from specdec.evaluation.report import Report


def format_table(report: Report) -> str:
    count, systems = report["settings"]["inputs"], report["systems"]
    figures = [
        {
            "system": _title(system),
            "total s": _number(system["seconds"]),
            "median s": _number(system["median_seconds"], 3),
            "p95 s": _number(system["p95_seconds"], 3),
            "encoder s": _number(system["encoder_seconds"]),
            "decoder s": _number(system["decoder_seconds"]),
            "tokens": str(system["tokens"]),
            "per pass": _number(system["tokens_per_pass"]),
            "= greedy": f"{system['equal_to_greedy']}/{count}",
            "peak MB": _number(system["peak_memory_bytes"] / 1e6, 0),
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
    return "\n\n".join([_signature(report), _markdown(figures), _markdown(speed_ups)])


def _signature(report: Report) -> str:
    settings, hardware = report["settings"], report["hardware"]
    given = [
        f"{name}={value!r}"
        for name, value in settings["options"].items()
        if value not in (None, "")
    ]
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


def _number(value: float | None, decimals: int = 2) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def _ratio(speed_up: Report | None, count: int) -> str:
    if speed_up is None:
        return "-"
    if speed_up["ratio"] is None:
        return "outputs differ"
    partly = f" (on {speed_up['inputs']}/{count})" if speed_up["inputs"] < count else ""
    return f"{speed_up['ratio']:.2f}x{partly}"


def _markdown(rows: list[dict[str, str]]) -> str:
    lines = [list(rows[0]), *(list(row.values()) for row in rows)]
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    lines.insert(1, ["-" * first, *("-" * (width - 1) + ":" for width in widths)])
    cells = ([name.ljust(first), *map(str.rjust, rest, widths)] for name, *rest in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in cells)
