"""Translate and summarize the samples by plain greedy decoding and by speculation, and compare."""

import sys
import textwrap
from functools import partial
from pathlib import Path
from statistics import median

import specdec
from specdec.timing import in_turns

DATA = Path(__file__).parents[1] / "data"
ROUNDS = 3


def compare(model: str, texts: list[str], prefix: str = "") -> bool:
    """Whether the two agree."""
    drafters = {"Plain greedy": "none", "Speculative": "auto"}
    generators = {title: specdec.load(model, drafter=name) for title, name in drafters.items()}
    systems = {
        title: partial(generator.generate, prefix=prefix, batch_size=1)
        for title, generator in generators.items()
    }
    rounds = list(in_turns(systems, [texts] * ROUNDS))
    results = {title: timed.result for title, timed in rounds[-1].items()}
    # The median leaves out the warm-up.
    seconds = {title: median(timed[title].seconds for timed in rounds) for title in systems}

    greedy, speculative = results.values()
    print(f"\n{textwrap.fill(' '.join(result.text for result in speculative), 90)}\n")
    for title, each in results.items():
        tokens, passes = sum(len(r.token_ids) for r in each), sum(r.passes for r in each)
        print(
            f"{title + ':':13} {seconds[title]:.2f} s, {tokens} tokens in "
            f"{passes} passes, {tokens / passes:.2f} tokens per pass"
        )
    differing = [
        a.text for a, b in zip(greedy, speculative, strict=True) if a.token_ids != b.token_ids
    ]
    print(
        f"They differ. Greedy gave: {differing[0]}" if differing else "Both agree, token for token."
    )
    return not differing


def main() -> int:
    article = (DATA / "article.txt").read_text(encoding="utf-8").strip()
    sentences = [f"{sentence}." for sentence in article.split(". ")[:3]]
    print("Translating with t5-small (a 240 MB download the first time) ...", file=sys.stderr)
    to_german = "translate English to German: "
    agree = compare("google-t5/t5-small", sentences, to_german)
    print("\nSummarizing with bart-large-cnn (a 1.6 GB download) ...", file=sys.stderr)
    agree &= compare("facebook/bart-large-cnn", [article])
    return 0 if agree else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except specdec.SpecDecError as error:
        print(f"specdec: error: {error}", file=sys.stderr)
        sys.exit(2)
