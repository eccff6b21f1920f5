"""Passes and `self` drafts at the shapes of popular models, with RANDOM weights."""

from dataclasses import replace

import torch
from benchmark_inputs import THREADS
from synthetic import numbers_as_words
from transformers import AutoModelForSeq2SeqLM, M2M100Config, MarianConfig

import specdec
from specdec.evaluation.harness import run_experiment
from specdec.evaluation.harness.ours import Ours
from specdec.evaluation.markdown import Row, number
from specdec.options import Options

# Each with its vocabulary, width, layers, heads, feed-forward width and activation.
SHAPES = {
    "opus-mt": (MarianConfig, 58101, 512, 6, 8, 2048, "swish"),
    "NLLB-600M": (M2M100Config, 256206, 1024, 12, 16, 4096, "relu"),
}
SOURCE_TOKENS, OUTPUT_TOKENS, BLOCK_SIZE, ROUNDS = 30, 30, 4, 4


def shape_rows(quick: bool) -> list[Row]:
    torch.manual_seed(0)
    rows = []
    for name, (config, vocabulary, width, layers, heads, hidden, activation) in SHAPES.items():
        stack = {"layers": 1 if quick else layers, "attention_heads": heads, "ffn_dim": hidden}
        sizes = {f"{side}_{key}": n for side in ("encoder", "decoder") for key, n in stack.items()}
        shape = config(
            vocab_size=vocabulary, d_model=width, activation_function=activation, **sizes
        )
        model, tokenizer = AutoModelForSeq2SeqLM.from_config(shape), numbers_as_words(vocabulary)
        for dtype in ("float32", "int8"):
            plain = specdec.load(
                model,
                tokenizer=tokenizer,
                drafter="none",
                device="cpu",
                dtype=dtype,
                threads=THREADS,
            )
            rows.append({"Shape (random weights)": name, "Precision": dtype} | _times(plain))
    return rows


def _times(plain: specdec.Generator) -> Row:
    options = Options(min_new_tokens=OUTPUT_TOKENS, max_new_tokens=OUTPUT_TOKENS)
    systems = {
        "plain": Ours(plain, options),
        "self": Ours(plain.with_drafter("self"), replace(options, block_size=BLOCK_SIZE)),
    }
    turns = torch.randint(4, 1000, (ROUNDS, 1, SOURCE_TOKENS)).tolist()
    alone, drafted = run_experiment(systems, turns).values()
    # A draft is cut short only by the length limit.
    tokens = sum(
        min(BLOCK_SIZE, OUTPUT_TOKENS - 1 - sum(lengths[:index]))
        for lengths in drafted.accepted_lengths
        for index in range(len(lengths))
    )
    seconds = {
        "Plain pass, ms": alone.parts["verify"] / alone.passes,
        f"Pass with {BLOCK_SIZE} draft tokens, ms": drafted.parts["verify"] / drafted.passes,
        "`self` draft token, ms": drafted.parts["draft"] / tokens,
    }
    return {heading: number(1000 * each) for heading, each in seconds.items()}
