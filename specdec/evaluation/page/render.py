"""Fill the template. It escapes everything but the plots, so users' text stays text."""

from importlib.resources import files

from jinja2 import Environment, StrictUndefined

from specdec.evaluation import table
from specdec.evaluation.page import plots
from specdec.evaluation.report import Report

_PLOTS = {
    "Speed against quality": plots.speed_against_quality,
    "Accepted lengths": plots.accepted_lengths,
    "Latency by batch size": plots.latency,
    "Throughput by batch size": plots.throughput,
}


def render_page(report: Report) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    template = files(__package__).joinpath("template.html").read_text("utf-8")
    return environment.from_string(template).render(
        date=report["date"],
        signature=table.signature(report),
        tables=[table.figures(report), table.speed_ups(report)],
        plots={name: plots.svg(plot, report) for name, plot in _PLOTS.items()},
        traced={table.title(each): each["traces"] for each in report["systems"] if each["traces"]},
    )
