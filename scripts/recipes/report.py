"""The experiments' Markdown tables and plots."""

import platform
from collections.abc import Callable, Mapping
from importlib.metadata import version
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any

from safetensors.torch import load_file

from specdec.evaluation.harness import Measurement, Report, comparison
from specdec.evaluation.markdown import Row, markdown, number
from specdec.evaluation.plots import curves, svg
from specdec.loaders.fairseq.stored import StoredModel
from specdec.version import VERSION

BEAM, GREEDY = "fairseq, beam 5", "fairseq, greedy"
OUR_BEAM, OUR_GREEDY = "specdec, beam 5", "specdec, greedy"
# The first shows what speculation and our runtime gain together, and the others speculation alone.
_BASELINES = {
    "Over fairseq's beam 5": BEAM,
    "Over our beam 5": OUR_BEAM,
    "Over our greedy": OUR_GREEDY,
}
_POSITIONS = 6
SMOKE = "**This is a smoke run: its models are untrained, and its figures mean nothing.**"


def versions(signatures: Mapping[str, str]) -> str:
    packages = [f"{name} {version(name)}" for name in ("fairseq", "torch", "transformers")]
    tools = f"specdec {VERSION}, {', '.join(packages)} and Python {platform.python_version()}"
    metrics = "".join(f" {name}: `{signature}`." for name, signature in signatures.items())
    return f"Measured with {tools}.{metrics}"


def main_table(systems: Report, scores: Mapping[str, Mapping[str, float]], hardware: str) -> str:
    def quality(name: str) -> Row:
        return {key: number(v, 0 if isinstance(v, int) else 2) for key, v in scores[name].items()}

    about = f"{_size(systems)} test examples at batch size 1, on {hardware}."
    return _section("Speed and quality", about, _compared(systems, quality))


def drafters(systems: Report, files: Mapping[str, Path | None]) -> str:
    def costs(name: str) -> Row:
        own, file = systems[name], files.get(name)
        parts = own.parts | {"other": own.seconds - sum(own.parts.values())}
        rates = " ".join(f"{100 * rate:.0f}" for rate in own.acceptance_by_position[:_POSITIONS])
        size = number(_weights(file) / 1e6 if file else None, 1)
        return {"Drafter's weights, M": size, "Accepted by position, %": rates} | {
            part.title(): number(1000 * seconds / len(own.outputs))
            for part, seconds in parts.items()
        }

    about = (
        f"{_size(systems)} dev examples at batch size 1. The parts of the time are in ms for each "
        "example. Drafting includes the drafter's own encoder. A position's acceptance is of the "
        "passes that accepted the positions before it."
    )
    rows = _only([OUR_GREEDY, *files], _compared(systems, costs))
    return _section("Drafters, and where the time goes", about, rows)


def block_sizes(systems: Report, names: Mapping[str, Mapping[int, str]], plot: Path) -> str:
    """`names` has the system for each kind of decoding and block size."""
    rows = _only([n for own in names.values() for n in own.values()], _compared(systems))
    lines = {kind: {k: systems[name] for k, name in own.items()} for kind, own in names.items()}
    panels: dict[str, Callable[[Measurement], Any]] = {
        "tokens per pass": attrgetter("tokens_per_pass"),
        "speed-up over our greedy": lambda own: own.speed_up(systems[OUR_GREEDY]),
    }
    about = f"{_size(systems)} dev examples at batch size 1."
    return _section("Block size", about, rows, _plot(plot, "block size k", lines, panels))


def relaxing(
    grid: Mapping[tuple[int, float], tuple[float, float]], metric: str, size: int, plot: Path
) -> str:
    """`grid` has the score and tokens per pass for each β and τ, and for (1, 0) greedy's."""
    by_beta: dict[str, dict[float, tuple[float, float]]] = {}
    for (beta, tau), figures in grid.items():
        if beta > 1:
            by_beta.setdefault(f"β = {beta}", {})[tau] = figures
    rows = [
        {"": beta} | {f"τ = {tau:g}": "{:.2f} / {:.2f}".format(*own) for tau, own in row.items()}
        for beta, row in by_beta.items()
    ]
    panels = {metric: itemgetter(0), "tokens per pass": itemgetter(1)}
    about = (
        f"The dev set with k = {size}, as {metric} / tokens per pass. "
        f"Greedy decoding scores {grid[1, 0][0]:.2f}."
    )
    return _section("Relaxed acceptance (lossy)", about, rows, _plot(plot, "τ", by_beta, panels))


def batches(by_size: Mapping[int, Report], plot: Path) -> str:
    def rows_at(size: int) -> list[Row]:
        def columns(name: str) -> Row:
            own = by_size[size][name]
            cpu, gpu = (own.peak_memory[device] / 2**20 for device in ("cpu", "cuda"))
            return {
                "Batch size": str(size),
                "Examples a second": number(len(own.outputs) / own.seconds, 1),
                "Peak memory, MiB": number(cpu, 0),
            } | ({"On the GPU, MiB": number(gpu, 0)} if gpu else {})

        return _compared(by_size[size], columns)

    first = next(iter(by_size.values()))
    lines = {name: {size: systems[name] for size, systems in by_size.items()} for name in first}
    panels: dict[str, Callable[[Measurement], float]] = {
        "examples a second": lambda own: len(own.outputs) / own.seconds,
        "peak memory, MiB": lambda own: (own.peak_memory["cuda"] or own.peak_memory["cpu"]) / 2**20,
    }
    about = f"{_size(first)} dev examples. Memory is the peak while decoding, after loading."
    rows = [row for size in by_size for row in rows_at(size)]
    shown = _plot(plot, "batch size", lines, panels, "log")
    return _section("Batch size and memory", about, rows, shown)


def _compared(systems: Report, columns: Callable[[str], Row] = lambda _: {}) -> list[Row]:
    baselines = {heading: name for heading, name in _BASELINES.items() if name in systems}
    return comparison(systems, baselines, columns)


def _only(names: list[str], rows: list[Row]) -> list[Row]:
    return [row for name in names for row in rows if row["System"] == name]


def _size(systems: Report) -> int:
    return len(systems[OUR_GREEDY].outputs)


def _weights(drafter: Path) -> int:
    """Tied tables count once. Training on a GPU saves a copy of each."""
    if drafter.is_dir():
        tensors = load_file(drafter / "model.safetensors")
    else:
        tensors = StoredModel.read(drafter).weights
    tables = {t.float().numpy().tobytes(): t.numel() for t in tensors.values() if t.dim() == 2}
    return sum(tables.values()) + sum(t.numel() for t in tensors.values() if t.dim() != 2)


def _section(title: str, about: str, rows: list[Row], *plots: str) -> str:
    return "\n\n".join([f"## {title}", about, markdown(rows), *plots])


def _plot(
    path: Path,
    x_label: str,
    lines: Mapping[str, Mapping[Any, Any]],
    panels: Mapping[str, Callable[[Any], Any]],
    scale: str = "linear",
) -> str:
    """Each panel's function gives a point's y. Returns the Markdown that shows the plot."""
    drawn = []
    for y_label, y in panels.items():
        points = {name: {x: y(v) for x, v in line.items()} for name, line in lines.items() if line}
        drawn.append(curves(points, x_label, y_label, scale, y_from=None))
    path.write_text(svg(*drawn), "utf-8")
    return f"![{' and '.join(panels)}, by {x_label}]({path.name})"
