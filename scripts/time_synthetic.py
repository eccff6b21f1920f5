"""SYNTHETIC: time full-size models with random weights, on drafts of a set accuracy.

The drafts are free, so this shows what the verifier's side allows, and no real drafter's speed.
"""

import argparse
import os
import random
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from specdec import Draft, OutputRow, SourceRow
from specdec.decoding.acceptance import Strict
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.loop import Loop
from specdec.decoding.static.loop import StaticLoop
from specdec.evaluation.markdown import markdown, number
from specdec.model.build import build_encoder_decoder
from specdec.model.config import AbsolutePositions, ModelConfig, RelativePositions, StackConfig
from specdec.model.transformer import EncoderDecoder

BART = StackConfig(50264, 12, 16, 64, 4096, max_positions=1024)
T5 = StackConfig(32128, 12, 12, 64, 3072, pre_norm=True, final_norm=True)
# Each with the length of its sources.
MODELS = {
    "bart-large": (ModelConfig(1024, BART, BART, AbsolutePositions(), "gelu"), 800),
    "t5-base": (
        ModelConfig(768, T5, T5, RelativePositions(32, 128), "relu", bias=False, norm="rms"),
        40,
    ),
}
BLOCK_SIZE, ROUNDS = 7, 3


@dataclass
class Oracle:
    """Knows each source's output, and drafts each token of it rightly with this chance."""

    outputs: dict[tuple[int, ...], list[int]]
    accuracy: float

    def start(self, state: dict | None, rows: Sequence[SourceRow]) -> dict:
        state, draws = state or {}, random.Random(rows[0].tokens[0])
        for row in rows:
            output = self.outputs.get(tuple(row.tokens), [])
            state[row.slot] = [token ^ (draws.random() >= self.accuracy) for token in output]
        return state

    def draft(self, state: dict, rows: Sequence[OutputRow]) -> Draft:
        return Draft.from_lists([state[row.slot][len(row.tokens) :][: row.limit] for row in rows])


def random_weights(name: str, shape: torch.Size) -> torch.Tensor:
    is_gain = name.endswith("weight") and len(shape) == 1
    return torch.ones(shape) if is_gain else torch.randn(shape) * 0.02


def compare(
    model: EncoderDecoder, sources: list[list[int]], rules: LogitRules, accuracies: list[float]
) -> list[dict[str, str]]:
    def static(loop: Loop) -> Loop:
        return StaticLoop(**vars(loop), spares=[], keeps_drafter_state=False)

    def decode(loop: Loop) -> dict[tuple[int, ...], list[int]]:
        rows = list(loop.run(sources, [rules] * len(sources)))
        yields[id(loop)] = sum(len(row.log_probs) for row in rows) / sum(r.passes for r in rows)
        return {tuple(sources[row.index]): row.tokens for row in rows}

    yields: dict[int, float] = {}
    eager = Loop(model, Oracle({}, 0), Strict(), len(sources), block_size=0)
    loops = {"greedy, graphs": static(eager), "greedy, eager": eager}
    greedy = decode(loops["greedy, graphs"])
    for accuracy in accuracies:
        drafting = replace(eager, drafter=Oracle(greedy, accuracy), block_size=BLOCK_SIZE)
        loops[f"{accuracy:.0%} right, graphs"] = static(drafting)
    outputs = {name: decode(loop) for name, loop in loops.items()}  # records the graphs too
    seconds = dict.fromkeys(loops, 0.0)
    for name in [*loops] * ROUNDS:
        began = time.perf_counter()
        decode(loops[name])
        seconds[name] += (time.perf_counter() - began) / ROUNDS
    return [
        {
            "system": name,
            "seconds": number(seconds[name], 3),
            "per pass": number(yields[id(loop)]),
            "= greedy": f"{sum(outputs[name][key] == greedy[key] for key in greedy)}/{len(greedy)}",
            "speed-up": number(seconds["greedy, graphs"] / seconds[name]),
        }
        for name, loop in loops.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--dtype", default="float16", choices=["float32", "float16", "bfloat16"])
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--accuracies", nargs="+", type=float, default=[0.0, 0.6, 0.8])
    parser.add_argument("--tokens", type=int, default=64, help="in each output")
    flags = parser.parse_args()

    os.environ["SPECDEC_NATIVE"] = "0"  # on a CPU, the C code would take the static pass's place
    torch.manual_seed(0)
    rules = LogitRules(0, (2,), max_new_tokens=flags.tokens, min_new_tokens=flags.tokens)
    where = torch.cuda.get_device_name(flags.device) if flags.device.type == "cuda" else "a CPU"
    for name in flags.models:
        config, length = MODELS[name]
        model = build_encoder_decoder(
            config, random_weights, getattr(torch, flags.dtype), flags.device
        )
        for size in flags.batch_sizes:
            sources = torch.randint(3, config.encoder.vocab_size, (size, length)).tolist()
            print(f"SYNTHETIC {name}, batch {size}, {flags.dtype}, on {where}\n")
            print(markdown(compare(model, sources, rules, flags.accuracies)), end="\n\n")


if __name__ == "__main__":
    main()
