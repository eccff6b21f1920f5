"""The least time that this CPU needs for the work in `specdec bench --json` reports.

A pass cannot beat reading its weights, and an encoder cannot beat its arithmetic.
"""

import json
import sys
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import nn

from specdec.evaluation.markdown import Row, markdown, number
from specdec.kernels.linear import NativeLinear, pack
from specdec.loaders.opening import open_verifier
from specdec.model.backend import Backend
from specdec.model.config import ModelConfig
from specdec.timing import in_turns

CPU = Backend.choose("cpu")


def best_seconds(work: Callable[[], object], rounds: int) -> float:
    return min(timed[0].seconds for timed in in_turns({0: lambda _: work()}, range(rounds)))


def packed(inputs: int, outputs: int, dtype: torch.dtype) -> nn.Module:
    return pack(nn.Linear(inputs, outputs, bias=False), CPU.kernels(dtype))


@cache
def bandwidth() -> float:
    """Bytes a second, over far more than any cache holds."""
    layer, row, plain = packed(1024, 2**17, torch.float32), torch.ones(1, 1024), torch.ones(2**27)
    return plain.nbytes / min(best_seconds(lambda: layer(row), 10), best_seconds(plain.sum, 10))


@cache
def peak(dtype: torch.dtype) -> float:
    """Operations a second, on a product that stays in the cache."""
    layer, rows = packed(512, 2048, dtype), torch.ones(96, 512)
    return 2 * 96 * 512 * 2048 / best_seconds(lambda: layer(rows), 300)


@cache
def model_facts(name: str, dtype: torch.dtype) -> tuple[ModelConfig, int]:
    """Its config, and the bytes of weights that a pass reads."""
    model = open_verifier(name).load_model(Backend.choose("cpu", dtype))
    layers = [m for path, m in model.decoder.named_modules() if not path.endswith("key_value")]
    matrices = [m for m in (*layers, model.output) if isinstance(m, NativeLinear)]
    if not matrices:
        sys.exit("this needs the C kernels")
    return model.config, sum(matrix.weight_bytes for matrix in matrices)


def encoder_floor(config: ModelConfig, lengths: list[int], dtype: torch.dtype) -> float:
    encoder, decoder = config.encoder, config.decoder
    inner = encoder.heads * encoder.head_width
    outputs = encoder.layers * (4 * inner + (2 + config.gated) * encoder.feed_forward_width)
    outputs += decoder.layers * 2 * decoder.heads * decoder.head_width  # cross-attention's keys
    attention = sum(4 * length**2 * inner * encoder.layers for length in lengths)
    return 2 * sum(lengths) * config.width * outputs / peak(dtype) + attention / peak(torch.float32)


def rows_of(name: str, report: dict[str, Any]) -> list[Row]:
    settings = report["settings"]
    torch.set_num_threads(settings["threads"])
    dtype = torch.int8 if settings["dtype"] == "int8" else torch.float32
    config, weight_bytes = model_facts(settings["model"], dtype)
    rows = []
    for system in [each for each in report["systems"] if each["tokens_per_pass"]]:
        passes = system["tokens"] / system["tokens_per_pass"] / settings["options"]["batch_size"]
        times = {
            "encoder s": system["encoder_seconds"],
            "encoder's floor": encoder_floor(config, settings["source_lengths"], dtype),
            "decoder s": system["decoder_seconds"],
            "decoder's floor": passes * weight_bytes / bandwidth(),
        }
        cells = {title: number(value) for title, value in times.items()}
        rows.append({"system": f"{name}: {system['name']}"} | cells)
    return rows


@torch.inference_mode()
def floors(reports: Iterable[tuple[str, dict[str, Any]]]) -> str:
    """The machine's rates and a table, from named reports."""
    rows = [row for name, report in reports for row in rows_of(name, report)]
    floats, integers = (peak(dtype) / 1e9 for dtype in (torch.float32, torch.int8))
    return (
        f"The machine reached {bandwidth() / 1e9:.1f} GB/s, {floats:.0f} GFLOP/s in float32 and "
        f"{integers:.0f} GOP/s in int8.\n\n{markdown(rows)}"
    )


if __name__ == "__main__":
    if not (paths := list(map(Path, sys.argv[1:]))):
        sys.exit(f"usage: floors.py REPORT.json ...\n\n{__doc__}")
    print(floors((path.stem, json.loads(path.read_bytes())) for path in paths))
