#!/usr/bin/env python
"""SYNTHETIC: time full-size models with random weights, on drafts of a set accuracy.

The drafts are free, so this shows what the verifier's side allows, and no real drafter's speed.
"""

import argparse
import os
import random
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field, replace
from functools import partial
from statistics import fmean

import torch

from specdec.decoding.acceptance import Strict
from specdec.decoding.drafting import LoadedDrafter, Proposer
from specdec.decoding.logit_rules import LogitRules
from specdec.decoding.request import Request, Settings
from specdec.drafters.choice import NO_DRAFTER, DrafterChoice
from specdec.engine.engine import Engine
from specdec.evaluation.markdown import markdown, number
from specdec.model.backend import Backend
from specdec.model.blocks import Block
from specdec.model.build import build_encoder_decoder
from specdec.model.config import AbsolutePositions, ModelConfig, RelativePositions, StackConfig
from specdec.model.transformer import EncoderDecoder
from specdec.timing import in_turns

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
BASELINE = "greedy, graphs"


@dataclass
class Oracle(Proposer):
    """Knows each source's output, and drafts each token of it rightly with this probability."""

    outputs: dict[tuple[int, ...], list[int]]
    accuracy: float
    # By slot.
    guesses: dict[int, list[int]] = field(default_factory=dict)

    def start(self, requests: Sequence[Request]) -> None:
        draws = random.Random(requests[0].source[0])
        for request in requests:
            output = self.outputs[tuple(request.source)]
            self.guesses[request.slot] = [t ^ (draws.random() >= self.accuracy) for t in output]

    def draft(self, requests: Sequence[Request]) -> list[Block]:
        drafts = (self.guesses[r.slot][len(r.tokens) :][: r.draft_limit] for r in requests)
        return [
            Block.chain(r.slot, r.tokens[-1:] + d) for r, d in zip(requests, drafts, strict=True)
        ]


def random_weights(name: str, shape: torch.Size) -> torch.Tensor:
    is_gain = name.endswith("weight") and len(shape) == 1
    return torch.ones(shape) if is_gain else torch.randn(shape) * 0.02


def compare(
    model: EncoderDecoder, sources: list[list[int]], rules: LogitRules, accuracies: list[float]
) -> list[dict[str, str]]:
    def system(drafter: DrafterChoice, uses_graphs: bool) -> Callable[[object], list[Request]]:
        same_weights = copy(model)
        same_weights.backend = replace(model.backend, uses_graphs=uses_graphs)
        engine, tokens = Engine(same_weights, drafter), sum(map(len, sources))
        settings = Settings(Strict(), None, None, BLOCK_SIZE, len(sources), tokens)
        return lambda _: engine.complete([Request(source, rules, settings) for source in sources])

    def oracle(accuracy: float) -> DrafterChoice:
        return DrafterChoice("oracle", lambda _: LoadedDrafter(partial(Oracle, greedy, accuracy)))

    def is_greedy(request: Request) -> bool:
        return request.tokens == greedy[tuple(request.source)]

    systems = {BASELINE: system(NO_DRAFTER, True), "greedy, eager": system(NO_DRAFTER, False)}
    greedy = {tuple(request.source): request.tokens for request in systems[BASELINE](None)}
    systems |= {f"{each:.0%} right, graphs": system(oracle(each), True) for each in accuracies}
    first, *rounds = in_turns(systems, range(1 + ROUNDS))  # the first records the graphs
    seconds = {name: fmean(timed[name].seconds for timed in rounds) for name in systems}
    return [
        {
            "system": name,
            "seconds": number(seconds[name], 3),
            "per pass": number(fmean(n for each in requests for n in each.accepted_lengths)),
            "= greedy": f"{sum(map(is_greedy, requests))}/{len(greedy)}",
            "speed-up": number(seconds[BASELINE] / seconds[name]),
        }
        for name, (requests, _) in first.items()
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

    os.environ["SPECDEC_NATIVE"] = "0"  # on a CPU, the C code cannot run the CUDA-graph step
    torch.manual_seed(0)
    rules = LogitRules(0, (2,), max_new_tokens=flags.tokens, min_new_tokens=flags.tokens)
    where = torch.cuda.get_device_name(flags.device) if flags.device.type == "cuda" else "a CPU"
    for name in flags.models:
        config, length = MODELS[name]
        model = build_encoder_decoder(
            config, random_weights, Backend.choose(flags.device, flags.dtype)
        )
        for size in flags.batch_sizes:
            sources = torch.randint(3, config.encoder.vocab_size, (size, length)).tolist()
            print(f"SYNTHETIC {name}, batch {size}, {flags.dtype}, on {where}\n")
            print(markdown(compare(model, sources, rules, flags.accuracies)), end="\n\n")


if __name__ == "__main__":
    main()
