#!/usr/bin/env python3
"""Measure `translate` on a test set: as paragraphs, with spans put in, or at growing sizes."""

import argparse
import random
import re
import resource
import textwrap
import time
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path

from sacrebleu import corpus_bleu

import specdec


def in_paragraphs(lines: list[str]) -> list[str]:
    """Of 3 to 12 lines each, and the same for a source and its reference."""
    rng, rest = random.Random(0), iter(lines)
    return list(iter(lambda: " ".join(islice(rest, rng.randint(3, 12))), ""))


def paragraphs(
    model: specdec.Generator, sources: list[str], references: list[str], to: str
) -> None:
    joined = in_paragraphs(sources)

    def lines() -> list[str]:
        return in_paragraphs([result.text for result in model.generate(sources, target_lang=to)])

    def document(own: list[str]) -> list[str]:
        return model.translate("\n\n".join(own), target_lang=to).text.split("\n\n")

    wrapped = [
        textwrap.fill(each, 70, break_on_hyphens=False, break_long_words=False) for each in joined
    ]
    systems: dict[str, Callable[[], list[str]]] = {
        "`generate`, a sentence a line": lines,
        "`translate`, a paragraph a line": partial(document, joined),
        "`translate`, wrapped at 70 columns": partial(document, wrapped),
    }
    model.generate(sources[:64], target_lang=to)
    seconds, scores = dict.fromkeys(systems, 0.0), {}
    for name in [*systems, *reversed(systems)]:  # so that a drift in speed meets all alike
        began = time.perf_counter()
        outputs = [" ".join(output.split()) for output in systems[name]()]
        seconds[name] += (time.perf_counter() - began) / 2
        scores[name] = corpus_bleu(outputs, [in_paragraphs(references)]).score
    for name, own in seconds.items():
        ratio = own / next(iter(seconds.values()))
        print(f"| {name} | {scores[name]:.2f} | {own:.1f} | {ratio:.2f} |")


def spans(model: specdec.Generator, sources: list[str], references: list[str], to: str) -> None:
    """A tag goes around one to three words. A placeholder replaces a name that both sides have."""
    rng = random.Random(0)
    cases: dict[str, list[tuple[str, str, str, dict[str, str]]]] = {"tag": [], "placeholder": []}
    for source, reference in zip(sources, references, strict=True):
        if runs := re.findall(
            rf"(?<= )[a-zA-Z]{{4,}}(?: \w+){{0,{rng.randrange(3)}}}(?= )", source
        ):
            run = rng.choice(runs)
            marked = source.replace(f" {run} ", f" <b>{run}</b> ", 1)
            cases["tag"].append((source, marked, reference, {"<b>": "", "</b>": ""}))
        if names := [
            n for n in re.findall(r"(?<= )[A-Z]\w+(?= )", source) if n in reference.split()
        ]:
            name, placeholder = rng.choice(names), rng.choice(["{name}", "%s", "%(name)s"])
            marked = source.replace(f" {name} ", f" {placeholder} ", 1)
            cases["placeholder"].append((source, marked, reference, {placeholder: name}))

    for kind, own in cases.items():
        plain, with_spans, wanted, put_in = zip(*own[:200], strict=True)
        before, after = (
            model.translate("\n\n".join(each), target_lang=to) for each in (plain, with_spans)
        )
        outputs, lost = after.text.split("\n\n"), 0
        for index, originals in enumerate(put_in):
            for span, original in originals.items():
                lost += outputs[index].count(span) != 1
                outputs[index] = outputs[index].replace(span, original)
        flagged = [
            len({passage.line for passage in after.flagged if code in passage.warnings})
            for code in ("in_pieces", "markup_guessed")
        ]
        bleu = [corpus_bleu(each, [wanted]).score for each in (before.text.split("\n\n"), outputs)]
        print(
            "", kind, len(plain), lost, *flagged, f"{bleu[1]:.2f}", f"{bleu[0]:.2f}", "", sep=" | "
        )


def sizes(model: specdec.Generator, sources: list[str], _: list[str], to: str) -> None:
    text = "\n\n".join(in_paragraphs(list(dict.fromkeys(sources))))
    for size in (100_000, 1_000_000):
        began = time.perf_counter()
        model.translate(own := text[:size], format="markdown", target_lang=to)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
        print(f"| {len(own):,} | {time.perf_counter() - began:.1f} s | {peak:.0f} MB |")


def main() -> None:
    experiments = {each.__name__: each for each in (paragraphs, spans, sizes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("model")
    parser.add_argument("source", type=Path)
    parser.add_argument("reference", type=Path, nargs="?")
    parser.add_argument("--target-lang", default="de")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--lines", type=int)
    flags = parser.parse_args()
    if flags.experiment != "sizes" and not flags.reference:
        parser.error(f"{flags.experiment} needs a reference")
    sources, references = (
        path.read_text("utf-8").strip().split("\n")[: flags.lines]
        for path in (flags.source, flags.reference or flags.source)
    )
    model = specdec.load(flags.model, dtype=flags.dtype)
    experiments[flags.experiment](model, sources, references, flags.target_lang)


if __name__ == "__main__":
    main()
