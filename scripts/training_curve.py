#!/usr/bin/env python3
"""Plot tokens per pass against training sentences, from one short run for each point."""

import subprocess
import sys
from argparse import ArgumentParser
from pathlib import Path

import specdec
from specdec.evaluation.plots import curves, svg

PREFIX = "translate English to German: "
BLOCK_SIZE = 11
# As in news.sh, where an update then has about this many sentences.
SETTINGS, SENTENCES_AN_UPDATE = "--block-size 11 --place-decay 0.65 --max-tokens 2400", 59


def tokens_per_pass(model: str, drafter: str | Path, lines: list[str]) -> float:
    generator = specdec.load(model, drafter=drafter)
    results = generator.generate(lines, prefix=PREFIX, block_size=BLOCK_SIZE)
    return sum(len(each.token_ids) for each in results) / sum(each.passes for each in results)


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("model", help="a T5")
    add("distilled", help="its German outputs, from specdec distill")
    add("text", type=Path, help="English, to measure on")
    add("--work", type=Path, required=True, help="for the drafters; run again to resume")
    add("--sentences", type=int, nargs="+", default=[2000, 8000])
    add("--trained", nargs=2, metavar=("DRAFTER", "SENTENCES"), help="one more point")
    add("-o", "--output", type=Path, default=Path("training-curve.svg"))
    flags = parser.parse_args()

    drafters = {count: flags.work / str(count) for count in flags.sentences}
    for count, folder in drafters.items():
        if not (folder / "config.json").exists():
            settings = f"{SETTINGS} --max-update {round(count / SENTENCES_AN_UPDATE)}"
            train = ["train", flags.model, "--distilled", flags.distilled, "-o", str(folder)]
            command = [sys.executable, "-m", "specdec", *train, *settings.split()]
            subprocess.run(command, check=True)
    if flags.trained:
        drafters[int(flags.trained[1])] = flags.trained[0]
    lines = flags.text.read_text("utf-8").splitlines()
    points = {count: tokens_per_pass(flags.model, own, lines) for count, own in drafters.items()}
    print(points)
    labels = "sentences trained on, counting repeats", "tokens per pass"
    flags.output.write_text(svg(curves({flags.model: points}, *labels, "log")), "utf-8")


if __name__ == "__main__":
    main()
