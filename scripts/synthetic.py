#!/usr/bin/env python
"""SYNTHETIC: time full-size models with random weights, on drafts of a set accuracy.

The drafts are free, so this shows what the verifier's side allows, and no real drafter's speed.
"""

import argparse
import os
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from transformers import AutoModelForSeq2SeqLM, BartConfig, PreTrainedTokenizerFast, T5Config

import specdec
from specdec.evaluation.harness import comparison, run_experiment
from specdec.evaluation.harness.ours import Ours
from specdec.evaluation.markdown import markdown
from specdec.options import FLOATS, Options

T5_BASE = T5Config(d_model=768, d_ff=3072, num_layers=12, num_heads=12, decoder_start_token_id=0)
# For rehearsals, as Triton's interpreter takes milliseconds for each head of each layer.
TINY = T5Config(
    vocab_size=256, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0
)
# Each with the length of its sources.
MODELS = {"bart-large": (BartConfig(), 800), "t5-base": (T5_BASE, 40), "tiny": (TINY, 9)}
# The ways to run greedy decoding, by their variables. The first is the baseline, and gets drafts.
WAYS = {
    "greedy": {"SPECDEC_STATIC": "1", "SPECDEC_TRITON": "1"},
    "greedy, SPECDEC_TRITON=0": {"SPECDEC_STATIC": "1", "SPECDEC_TRITON": "0"},
    "greedy, SPECDEC_STATIC=0": {"SPECDEC_STATIC": "0"},
}
BLOCK_SIZE, ROUNDS = 7, 3
# By slot, a guess at the whole output.
Guesses = dict[int, list[int]]


@dataclass
class Oracle:
    """Knows each source's output, and drafts each token of it rightly with this probability."""

    outputs: dict[tuple[int, ...], list[int]]
    accuracy: float

    def start(self, state: Guesses | None, rows: Sequence[specdec.SourceRow]) -> Guesses:
        draw = random.Random(rows[0].tokens[0]).random
        return (state or {}) | {
            row.slot: [t ^ (draw() >= self.accuracy) for t in self.outputs[tuple(row.tokens)]]
            for row in rows
        }

    def draft(self, state: Guesses, rows: Sequence[specdec.OutputRow]) -> specdec.Draft:
        return specdec.Draft.from_lists(
            [state[r.slot][len(r.tokens) - 1 :][: r.limit] for r in rows]
        )


def numbers_as_words(size: int) -> PreTrainedTokenizerFast:
    words = Tokenizer(WordLevel({str(token): token for token in range(size)}, "0"))
    return PreTrainedTokenizerFast(tokenizer_object=words)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", type=torch.device)
    parser.add_argument("--dtype", default="float16", choices=FLOATS)
    parser.add_argument("--models", nargs="+", default=["t5-base", "bart-large"], choices=MODELS)
    parser.add_argument("--batch-sizes", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--accuracies", nargs="+", type=float, default=[0.0, 0.6, 0.8])
    parser.add_argument("--tokens", type=int, default=64, help="in each output")
    flags = parser.parse_args()

    os.environ["SPECDEC_NATIVE"] = "0"  # on a CPU, the C code would run in place of the GPU's
    torch.manual_seed(0)
    where = torch.cuda.get_device_name(flags.device) if flags.device.type == "cuda" else "a CPU"
    for name in flags.models:
        config, length = MODELS[name]
        tokenizer = numbers_as_words(config.vocab_size)
        model, plain = AutoModelForSeq2SeqLM.from_config(config), {}
        for way, variables in WAYS.items():
            os.environ.update(variables)
            plain[way] = specdec.load(
                model, tokenizer=tokenizer, drafter="none", device=flags.device, dtype=flags.dtype
            )
        for size in flags.batch_sizes:
            sources = torch.randint(3, config.vocab_size, (size, length)).tolist()
            options = Options(
                min_new_tokens=flags.tokens, max_new_tokens=flags.tokens, batch_tokens=size * length
            )
            systems = {way: Ours(generator, options) for way, generator in plain.items()}
            baseline = systems["greedy"]
            outputs = dict(zip(map(tuple, sources), baseline(sources).outputs, strict=True))
            for accuracy in flags.accuracies:
                drafted = baseline.generator.with_drafter(Oracle(outputs, accuracy))
                system = Ours(drafted, replace(options, block_size=BLOCK_SIZE))
                systems[f"{accuracy:.0%} right"] = system
            report = run_experiment(systems, [sources] * ROUNDS, warm_up=size)
            print(f"SYNTHETIC {name}, batch {size}, {flags.dtype}, on {where}\n")
            print(markdown(comparison(report)), end="\n\n")


if __name__ == "__main__":
    main()
