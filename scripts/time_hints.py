#!/usr/bin/env python3
"""Time translating a sentence again after one word has changed, with the old output as a hint."""

import argparse
import random
from pathlib import Path

import specdec
from specdec.timing import in_turns


def edited(line: str, words: list[str], rng: random.Random) -> str:
    own = line.split()
    own[rng.randrange(len(own))] = rng.choice(words)
    return " ".join(own)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--target-lang", default="fr")
    parser.add_argument("--dtype", default="int8")
    parser.add_argument("--lines", type=int, default=60)
    flags = parser.parse_args()
    lines, rng = flags.text.read_text("utf-8").split("\n")[: flags.lines], random.Random(0)
    words = [word for line in lines for word in line.split() if word.isalpha()]
    auto, plain = (
        specdec.load(flags.model, drafter=d, dtype=flags.dtype) for d in ("auto", "none")
    )
    options = {"target_lang": flags.target_lang, "max_new_tokens": 200}
    hints = {
        edited(line, words, rng): result.text
        for line, result in zip(lines, auto.generate(lines, **options), strict=True)
    }
    systems = {
        "plain decoding": lambda text: plain.generate([text], **options)[0],
        "auto": lambda text: auto.generate([text], **options)[0],
        "auto with the hint": lambda text: auto.generate([text], hint=hints[text], **options)[0],
    }
    turns = list(in_turns(systems, hints))
    seconds = {name: sum(turn[name].seconds for turn in turns) for name in systems}
    for name in systems:
        results = [turn[name].result for turn in turns]
        per_pass = sum(len(r.token_ids) for r in results) / sum(r.passes for r in results)
        same = sum(turn[name].result == turn["plain decoding"].result for turn in turns)
        speed_up = seconds["plain decoding"] / seconds[name]
        print(f"| {name} | {same}/{len(turns)} | {per_pass:.2f} | {speed_up:.2f} |")


if __name__ == "__main__":
    main()
