"""Render a benchmark report as one self-contained HTML page, with its plots as inline SVG.

Everything but the plots is escaped, so the user's text cannot become markup.
"""

from functools import partial
from importlib.resources import files

import numpy as np
from jinja2 import Environment, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator, PercentFormatter

from specdec.evaluation.bench.report import (
    Json,
    by_batch_size,
    figures,
    signature,
    speed_ups,
    title,
)
from specdec.evaluation.plots import Panel, curves, line_style, svg

# The quality axis spans at least this many points, so that small differences look small.
_NARROWEST_QUALITY_AXIS = 4


def render_page(report: Json) -> str:
    def swept(key: str, label: str) -> Panel:
        return curves(by_batch_size(report, key), "batch size", label, "log")

    plots: dict[str, Panel] = {
        "Speed against quality": partial(speed_against_quality, report),
        "Accepted lengths": partial(accepted_lengths, report),
        "Latency by batch size": swept("median_seconds", "median seconds for a batch"),
        "Throughput by batch size": swept("tokens_per_second", "tokens a second"),
    }
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = files(__package__).joinpath("template.html").read_text("utf-8")
    return environment.from_string(template).render(
        date=report["date"],
        signature=signature(report),
        tables=[figures(report), speed_ups(report)],
        plots={name: svg(plot) for name, plot in plots.items()},
        traced={title(each): each["traces"] for each in report["systems"] if each["traces"]},
    )


def speed_against_quality(report: Json, axes: Axes) -> None:
    for index, system in enumerate(report["systems"]):
        speed, quality = system["tokens"] / system["seconds"], system["quality"]["score"]
        axes.plot(
            speed, quality, linestyle="", markersize=9, label=title(system), **line_style(index)
        )
    low, high = axes.get_ylim()
    margin = max(_NARROWEST_QUALITY_AXIS - (high - low), 0) / 2
    axes.set(xlabel="tokens a second", ylabel=report["systems"][0]["quality"]["name"])
    axes.set(xlim=(0, 1.08 * axes.get_xlim()[1]), ylim=(low - margin, high + margin))


def accepted_lengths(report: Json, axes: Axes) -> None:
    ours = [
        (index, each) for index, each in enumerate(report["systems"]) if each["passes_by_yield"]
    ]
    drafting = [(index, each) for index, each in ours if len(each["passes_by_yield"]) > 1] or ours
    width = 0.8 / len(drafting)
    for column, (index, system) in enumerate(drafting):
        counts = np.array(system["passes_by_yield"])
        middles = np.arange(1, len(counts) + 1) + (column + 0.5) * width - 0.4
        axes.bar(middles, counts / counts.sum(), width, color=f"C{index}", label=title(system))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    unit = "steps" if report["settings"]["beams"] else "tokens"
    axes.set(xlabel=f"{unit} that a pass added", ylabel="share of passes")
