"""Plots of measurements, as SVG."""

import io
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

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

# Draws on the axes that it is given.
Panel = Callable[[Axes], None]


def svg(*panels: Panel) -> str:
    """The panels side by side, over the first one's legend. It serves as a file, or inline."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():  # type: ignore[arg-type]
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the letters
        figure = Figure((3.2 + 3.2 * len(panels), 4.2), layout="constrained")
        for index, draw in enumerate(panels, start=1):
            draw(figure.add_subplot(1, len(panels), index))
        entries = figure.axes[0].get_legend_handles_labels()
        figure.legend(*entries, loc="outside lower center", ncols=2, frameon=False)
        metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
        figure.savefig(text := io.StringIO(), format="svg", metadata=metadata)
    return "<svg" + text.getvalue().partition("<svg")[2]


def curves(
    lines: Mapping[str, Mapping[Any, Any]],
    x_label: str,
    y_label: str,
    x_scale: str = "linear",
    y_from: float | None = 0,
) -> Panel:
    """`lines` has each line's points, as y by x. With `y_from` None, the axis fits the points."""

    def draw(axes: Axes) -> None:
        for index, (name, points) in enumerate(lines.items()):
            axes.plot(list(points), list(points.values()), label=name, **line_style(index))
        ticks = sorted({x for points in lines.values() for x in points})
        top = None if y_from is None else 1.05 * axes.get_ylim()[1]
        axes.set(xlabel=x_label, ylabel=y_label, xscale=x_scale, ylim=(y_from, top))
        axes.set_xticks(ticks, [f"{x:,g}" for x in ticks])
        axes.minorticks_off()

    return draw


def line_style(index: int) -> dict[str, Any]:
    return {"color": f"C{index}", "marker": _MARKERS[index % len(_MARKERS)]}
