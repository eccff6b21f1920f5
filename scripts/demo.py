"""Summarize the sample article by plain greedy decoding and by speculation, and compare."""

import sys
import textwrap
import time
from pathlib import Path
from statistics import median

import specdec

MODEL = "facebook/bart-large-cnn"
ARTICLE = Path(__file__).parents[1] / "data" / "article.txt"
DRAFTERS = {"Plain greedy": "none", "Speculative": "copy"}
ROUNDS = 3


def main() -> int:
    article = ARTICLE.read_text(encoding="utf-8").strip()
    print(f"Loading {MODEL} (a 1.6 GB download the first time) ...", file=sys.stderr)
    generators = {title: specdec.load(MODEL, drafter=name) for title, name in DRAFTERS.items()}

    results = {}
    seconds: dict[str, list[float]] = {title: [] for title in DRAFTERS}
    for _ in range(ROUNDS):  # in turns, and the median leaves out the warm-up
        for title, generator in generators.items():
            began = time.perf_counter()
            [results[title]] = generator.generate([article])
            seconds[title].append(time.perf_counter() - began)

    greedy, speculative = results.values()
    print(f"\n{textwrap.fill(speculative.text, 90)}\n")
    for title, result in results.items():
        tokens = len(result.token_ids)
        print(
            f"{title + ':':13} {median(seconds[title]):.2f} s, {tokens} tokens in "
            f"{result.passes} passes, {tokens / result.passes:.2f} tokens per pass"
        )
    agree = greedy.token_ids == speculative.token_ids
    print("Both agree, token for token." if agree else f"They differ. Greedy gave: {greedy.text}")
    return 0 if agree else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except specdec.SpecDecError as error:
        print(f"specdec: error: {error}", file=sys.stderr)
        sys.exit(2)
