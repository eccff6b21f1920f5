"""Render a benchmark report as one self-contained HTML page, with its plots as inline SVG.

Everything but the plots is escaped, so the user's text cannot become markup.
"""

import io
import warnings
from collections.abc import Callable
from importlib.resources import files

import matplotlib
import numpy as np
from jinja2 import Environment, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from specdec.evaluation.bench.report import Report, figures, signature, speed_ups, title

_STYLE = {
    "svg.fonttype": "none",
    "svg.hashsalt": "specdec",
    "text.parse_math": False,  # a drafter's name may hold dollar signs
    "font.family": "sans-serif",
    "font.sans-serif": ["DejaVu Sans", "Arial"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.alpha": 0.3,
}
# Each system has its own marker, so that colour is never the only difference.
_MARKERS = "osD^vP*X"
# The quality axis spans at least this many points, so that small differences look small.
_NARROWEST_QUALITY_AXIS = 4


def render_page(report: Report) -> str:
    plots = {
        "Speed against quality": speed_against_quality,
        "Accepted lengths": accepted_lengths,
        "Latency by batch size": latency,
        "Throughput by batch size": throughput,
    }
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = files(__package__).joinpath("template.html").read_text("utf-8")
    return environment.from_string(template).render(
        date=report["date"],
        signature=signature(report),
        tables=[figures(report), speed_ups(report)],
        plots={name: svg(plot, report) for name, plot in plots.items()},
        traced={title(each): each["traces"] for each in report["systems"] if each["traces"]},
    )


def svg(plot: Callable[[Axes, Report], None], report: Report) -> str:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the letters
        figure = Figure((6.4, 4.2), layout="constrained")
        plot(figure.subplots(), report)
        figure.legend(loc="outside lower center", ncols=2, frameon=False)
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text := io.StringIO(), format="svg", metadata=metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]


def speed_against_quality(axes: Axes, report: Report) -> None:
    for index, system in enumerate(report["systems"]):
        speed, quality = system["tokens"] / system["seconds"], system["quality"]["score"]
        axes.plot(
            speed,
            quality,
            linestyle="",
            markersize=9,
            label=title(system),
            **_line_style(index),
        )
    low, high = axes.get_ylim()
    margin = max(_NARROWEST_QUALITY_AXIS - (high - low), 0) / 2
    axes.set(xlabel="tokens a second", ylabel=report["systems"][0]["quality"]["name"])
    axes.set(xlim=(0, 1.08 * axes.get_xlim()[1]), ylim=(low - margin, high + margin))


def accepted_lengths(axes: Axes, report: Report) -> None:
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
    unit = "steps" if report["settings"].get("beams") else "tokens"
    axes.set(xlabel=f"{unit} that a pass added", ylabel="share of passes")


def latency(axes: Axes, report: Report) -> None:
    _by_batch_size(axes, report, "median_seconds", "median seconds for a batch")


def throughput(axes: Axes, report: Report) -> None:
    _by_batch_size(axes, report, "tokens_per_second", "tokens a second")


def _by_batch_size(axes: Axes, report: Report, key: str, label: str) -> None:
    for index, system in enumerate(report["systems"]):
        points = [(point["batch_size"], point[key]) for point in system["by_batch_size"]]
        axes.plot(*zip(*points, strict=True), label=title(system), **_line_style(index))
    sizes = [point["batch_size"] for point in report["systems"][0]["by_batch_size"]]
    axes.set_xscale("log", base=2)
    axes.set_xticks(sizes, list(map(str, sizes)))
    axes.minorticks_off()
    axes.set(xlabel="batch size", ylabel=label, ylim=(0, 1.05 * axes.get_ylim()[1]))


def _line_style(index: int) -> dict:
    return {"color": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)]}
