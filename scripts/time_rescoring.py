#!/usr/bin/env python3
"""Time `rescore` beside CTranslate2's `score_batch`, from text to log-probabilities, in turns."""

from argparse import ArgumentParser
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

from specdec.timing import in_turns

PREFIX = "translate English to German: "
# Each of these is a system, for CTranslate2 to be judged by its best.
BATCH_TOKENS = (256, 1024, 4096)
PAIRS_A_TURN = 100

Pairs = list[tuple[str, str]]
# In each system's own process, as their OpenMP threads would compete.
loaded: Any = None


def load_ours(model: str, dtype: str, threads: int) -> None:
    import specdec

    global loaded
    loaded = specdec.load(model, drafter="none", device="cpu", dtype=dtype, threads=threads)


def ours(pairs: Pairs) -> list[float]:
    sources, targets = zip(*pairs, strict=True)
    return [sum(each.log_probs) for each in loaded.rescore(sources, targets, prefix=PREFIX)]


def load_theirs(model: str, folder: str, dtype: str, threads: int) -> None:
    from transformers import AutoTokenizer

    from specdec.evaluation.bench.ctranslate2_peer import load_translator

    global loaded
    loaded = AutoTokenizer.from_pretrained(model), load_translator(folder, "cpu", dtype, threads)


def theirs(pairs: Pairs, batch_tokens: int) -> list[float]:
    tokenizer, translator = loaded
    sources = [tokenizer.tokenize(PREFIX + source, add_special_tokens=True) for source, _ in pairs]
    targets = [tokenizer.tokenize(target) for _, target in pairs]
    found = translator.score_batch(
        sources, targets, max_batch_size=batch_tokens, batch_type="tokens"
    )
    return [sum(each.log_probs) for each in found]


def main() -> None:
    from specdec.evaluation.bench.ctranslate2_peer import convert

    parser = ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a T5")
    parser.add_argument("texts", type=Path, nargs=2, help="English, then German")
    parser.add_argument("--lines", type=int, default=500)
    parser.add_argument("--dtype", default="int8")
    parser.add_argument("--threads", type=int, default=2)
    flags = parser.parse_args()
    sides = (path.read_text("utf-8").split("\n")[: flags.lines] for path in flags.texts)
    pairs = list(zip(*sides, strict=True))
    turns = [pairs[first : first + PAIRS_A_TURN] for first in range(0, len(pairs), PAIRS_A_TURN)]

    process = partial(ProcessPoolExecutor, 1, get_context("spawn"))
    with TemporaryDirectory() as folder, process() as own, process() as peer:
        with process() as converter:
            converter.submit(convert, flags.model, folder).result()
        own.submit(load_ours, flags.model, flags.dtype, flags.threads).result()
        peer.submit(load_theirs, flags.model, folder, flags.dtype, flags.threads).result()

        def by_peer(size: int, turn: Pairs) -> list[float]:
            return peer.submit(theirs, turn, size).result()

        systems: dict[str, Callable[[Pairs], list[float]]] = {
            "specdec": lambda turn: own.submit(ours, turn).result(),
            **{f"CTranslate2, {n} tokens a batch": partial(by_peer, n) for n in BATCH_TOKENS},
        }
        list(in_turns(systems, [pairs[:8]]))
        timed = list(in_turns(systems, turns))
    for name in systems:
        seconds = sum(turn[name].seconds for turn in timed)
        mean = fmean(score for turn in timed for score in turn[name].result)
        print(f"{name}: {seconds:.1f} s, and a mean log-probability of {mean:.2f}")


if __name__ == "__main__":
    main()
