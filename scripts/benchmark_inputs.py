"""The models and texts that the manual's experiments share."""

import random
from itertools import islice
from pathlib import Path

import specdec

SCRIPTS = Path(__file__).resolve().parent
PAIR = SCRIPTS.parent / "checkpoints/multi30k.en-de"
T5_SMALL, T5_BASE, BART = "google-t5/t5-small", "google-t5/t5-base", "facebook/bart-large-cnn"
NEWS, GERMAN_NEWS, ARTICLES = "wmt/newstest2014.en", "wmt/newstest2014.de", "cnndm/test.source"
CAPTIONS = [f"multi30k/{s}.{side}" for s in ("train", "valid", "test") for side in ("en", "de")]
TO_GERMAN, THREADS, QUICK_INPUTS = "translate English to German: ", 2, 2


def load(model: str, drafter: str = "auto", dtype: str = "int8") -> specdec.Generator:
    return specdec.load(model, drafter=drafter, device="cpu", dtype=dtype, threads=THREADS)


def in_paragraphs(lines: list[str]) -> list[list[str]]:
    """Of 3 to 12 lines each, and the same for a source and its reference."""
    rng, rest = random.Random(0), iter(lines)
    return list(iter(lambda: list(islice(rest, rng.randint(3, 12))), []))
