"""The experiments' Markdown tables and plots."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from decodings import Decoding
from matplotlib.figure import Figure
from safetensors.torch import load_file

from specdec.evaluation.markdown import markdown, number
from specdec.loaders.fairseq.stored import StoredModel

BEAM, GREEDY = "fairseq, beam 5", "fairseq, greedy"
OUR_BEAM, OUR_GREEDY = "specdec, beam 5", "specdec, greedy"
# The first shows what speculation and our runtime gain together, and the others speculation alone.
_BASELINES = {BEAM: "fairseq's beam 5", OUR_BEAM: "our beam 5", OUR_GREEDY: "our greedy"}

Decoded = Mapping[str, Decoding]
# For each line of a plot, its points.
Curves = Mapping[str, Mapping[Any, float]]


def main_table(systems: Decoded, scores: Mapping[str, Mapping[str, float]]) -> str:
    rows = [
        {"System": name}
        | {key: number(v, 0 if isinstance(v, int) else 2) for key, v in scores[name].items()}
        | {"Tokens per pass": number(own.tokens_per_pass), "Seconds": number(own.seconds, 1)}
        | _speed_ups(name, systems)
        for name, own in systems.items()
    ]
    about = f"{_size(systems)} test examples at batch size 1, on {systems[BEAM].hardware}."
    if systems[BEAM].gpu_memory:
        about += " Beam search uses no CUDA graphs, so only the last column is speculation's alone."
    return _section("Speed and quality", about, rows)


def drafters(systems: Decoded, files: Mapping[str, Path | None]) -> str:
    def row(name: str, file: Path | None) -> dict[str, str]:
        own = systems[name]
        parts = own.parts | {"other": own.seconds - sum(own.parts.values())}
        return (
            {
                "System": name,
                "Drafter's weights, M": number(_weights(file) / 1e6 if file else None, 1),
            }
            | {"Tokens per pass": number(own.tokens_per_pass)}
            | {p.title(): number(1000 * s / len(own.outputs)) for p, s in parts.items()}
            | _speed_ups(name, systems)
        )

    about = (
        f"{_size(systems)} dev examples at batch size 1. Times are in ms for each example. "
        "Drafting includes the drafter's own encoder."
    )
    rows = [row(OUR_GREEDY, None), *(row(name, file) for name, file in files.items())]
    return _section("Drafters, and where the time goes", about, rows)


def block_sizes(systems: Decoded, curves: Mapping[str, Mapping[int, str]], plot: Path) -> str:
    """`curves` names the system for each kind of decoding and block size."""
    rows = [
        {"System": name, "Tokens per pass": number(systems[name].tokens_per_pass)}
        | _speed_ups(name, systems)
        for own in curves.values()
        for name in own.values()
    ]
    drawn = {kind: {k: systems[name] for k, name in own.items()} for kind, own in curves.items()}
    plain = systems[OUR_GREEDY].seconds
    panels = {
        "tokens per pass": _each(drawn, lambda own: own.tokens_per_pass),
        "speed-up over our greedy": _each(drawn, lambda own: plain / own.seconds),
    }
    about = f"{_size(systems)} dev examples at batch size 1."
    return _section("Block size", about, rows, _plot(plot, "block size k", panels))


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
    panels = {
        metric: _each(by_beta, lambda own: own[0]),
        "tokens per pass": _each(by_beta, lambda own: own[1]),
    }
    about = (
        f"The dev set with k = {size}, as {metric} / tokens per pass. "
        f"Greedy decoding scores {grid[1, 0][0]:.2f}."
    )
    return _section("Relaxed acceptance (lossy)", about, rows, _plot(plot, "τ", panels))


def batches(by_size: Mapping[int, Decoded], plot: Path) -> str:
    rows = [
        {"System": name, "Batch size": str(size)}
        | {"Examples a second": number(len(own.outputs) / own.seconds, 1)}
        | _speed_ups(name, systems)
        | {"Peak memory, MiB": number(own.memory / 2**20, 0)}
        | ({"On the GPU, MiB": number(own.gpu_memory / 2**20, 0)} if own.gpu_memory else {})
        for size, systems in by_size.items()
        for name, own in systems.items()
    ]
    first = next(iter(by_size.values()))
    drawn = {name: {size: systems[name] for size, systems in by_size.items()} for name in first}
    panels = {
        "examples a second": _each(drawn, lambda own: len(own.outputs) / own.seconds),
        "peak memory, MiB": _each(drawn, lambda own: (own.gpu_memory or own.memory) / 2**20),
    }
    about = f"{_size(first)} dev examples. Memory is the peak while decoding, after loading."
    return _section("Batch size and memory", about, rows, _plot(plot, "batch size", panels, "log"))


def _speed_ups(name: str, systems: Decoded) -> dict[str, str]:
    return {
        f"Over {label}": f"{systems[baseline].seconds / systems[name].seconds:.2f}x"
        for baseline, label in _BASELINES.items()
    }


def _size(systems: Decoded) -> int:
    return len(systems[OUR_GREEDY].outputs)


def _weights(drafter: Path) -> int:
    """Tied tables count once. Training on a GPU saves a copy of each."""
    if drafter.is_dir():
        tensors = load_file(drafter / "model.safetensors")
    else:
        tensors = StoredModel.read(drafter).weights
    tables = {t.float().numpy().tobytes(): t.numel() for t in tensors.values() if t.dim() == 2}
    return sum(tables.values()) + sum(t.numel() for t in tensors.values() if t.dim() != 2)


def _section(title: str, about: str, rows: list[dict[str, str]], *plots: str) -> str:
    return "\n\n".join([f"## {title}", about, markdown(rows), *plots])


def _each(curves: Mapping[str, Mapping[Any, Any]], value: Any) -> Curves:
    return {
        name: {x: value(own) for x, own in line.items()} for name, line in curves.items() if line
    }


def _plot(path: Path, x_label: str, panels: Mapping[str, Curves], scale: str = "linear") -> str:
    """Draw the panels side by side, and return the Markdown that shows them."""
    figure = Figure(figsize=(4.5 * len(panels), 3.6), layout="constrained")
    all_axes: Sequence[Any] = figure.subplots(1, len(panels))
    for axes, (y_label, curves) in zip(all_axes, panels.items(), strict=True):
        for name, points in curves.items():
            axes.plot(list(points), list(points.values()), marker="o", label=name)
        ticks = sorted({x for points in curves.values() for x in points})
        axes.set(xlabel=x_label, ylabel=y_label, xscale=scale)
        axes.set_xticks(ticks, [f"{x:g}" for x in ticks])
        axes.minorticks_off()
        axes.grid(alpha=0.3)
    figure.legend(*all_axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3)
    figure.savefig(path, metadata={"Date": None})
    return f"![{' and '.join(panels)}, by {x_label}]({path.name})"
