"""Translate and summarize the samples by plain greedy decoding and by speculation, and compare."""

import sys
import textwrap
from pathlib import Path

import specdec
from specdec.evaluation.harness import run_experiment
from specdec.evaluation.harness.ours import Ours
from specdec.options import Options

DATA = Path(__file__).parents[1] / "data"


def compare(model: str, texts: list[str], prefix: str = "") -> bool:
    """Whether the two agree."""
    plain, options = specdec.load(model, drafter="none"), Options(prefix=prefix, batch_size=1)
    generators = {"Plain greedy": plain, "Speculative": plain.with_drafter("auto")}
    systems = {title: Ours(generator, options) for title, generator in generators.items()}
    report = run_experiment(systems, [texts], warm_up=len(texts))
    decode = plain.checkpoint.tokenizer.decode
    greedy, speculative = (own.outputs for own in report.values())
    print(f"\n{textwrap.fill(' '.join(map(decode, speculative)), 90)}\n")
    for title, own in report.items():
        print(
            f"{title + ':':13} {own.seconds:.2f} s, {own.tokens} tokens in "
            f"{own.passes} passes, {own.tokens_per_pass:.2f} tokens per pass"
        )
    if differing := [a for a, b in zip(greedy, speculative, strict=True) if a != b]:
        print(f"They differ. Greedy gave: {decode(differing[0])}")
    else:
        print("Both agree, token for token.")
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
