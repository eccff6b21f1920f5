#!/usr/bin/env python
"""Quality beside speed, for several drafters and acceptance rules that take turns on each line.

    compare.py MODEL SOURCE REFERENCE --system none --system 'copy beta=3 tau=1' --beam 5

A system is a drafter, then any keywords of `generate`. The rest are compared with the first.
"""

import argparse
import json
import shlex
import sys
from functools import cache

import specdec
from specdec.evaluation.harness import Measurement, System, comparison, in_groups, run_experiment
from specdec.evaluation.harness.ours import Ours, setup_like
from specdec.evaluation.markdown import Row, markdown, number
from specdec.evaluation.metrics import score
from specdec.io.reading import Input, LineReader
from specdec.options import Options


def beam_search(plain: specdec.Generator, model: str, options: Options) -> System:
    from specdec.evaluation.harness.transformers_peer import Runner

    def search(texts: list[str]) -> Measurement:
        sources = plain.tokenize([Input("a line", text) for text in texts], options, cuts=True)
        return runner([source.tokens for source in sources])

    runner = Runner(setup_like(plain, model, options))
    return search


def lines(path: str, every: int) -> list[str]:
    with LineReader(path) as reader:
        return [line for number, line in reader if number % every == 0]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    for name in ("model", "source", "reference"):
        parser.add_argument(name)
    parser.add_argument("--system", action="append", required=True)
    parser.add_argument("--beam", type=int, metavar="N", help="add transformers' beam search")
    parser.add_argument("--prefix", default="")
    parser.add_argument("--dtype", default="float32", help="as for `specdec generate`")
    parser.add_argument("--metric", default="bleu", choices=["bleu", "rouge"])
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth line")
    flags = parser.parse_args()
    if flags.beam and flags.dtype != "float32":
        raise specdec.SpecDecError("--beam runs transformers in float32, so it takes no --dtype")

    sources, references = lines(flags.source, flags.every), lines(flags.reference, flags.every)
    if not 0 < len(sources) == len(references):
        raise specdec.SpecDecError(f"{len(sources)} sources, and {len(references)} references")
    plain = specdec.load(flags.model, drafter="none", device="cpu", dtype=flags.dtype)
    with_drafter, systems = cache(plain.with_drafter), dict[str, System]()
    for description in flags.system:
        drafter, *words = shlex.split(description)
        keywords = {name: json.loads(value) for name, value in (w.split("=") for w in words)}
        options = Options.from_keywords({"prefix": flags.prefix} | keywords)
        name = description + (" (lossy)" if options.lossy_rule else "")
        systems[name] = Ours(with_drafter(drafter), options)
    if flags.beam:
        options = Options(prefix=flags.prefix, beam=flags.beam)
        systems[f"transformers, beam {flags.beam}"] = beam_search(plain, flags.model, options)
    report = run_experiment(systems, in_groups(sources, 1))

    def quality(name: str) -> Row:
        texts = list(map(plain.checkpoint.tokenizer.decode, report[name].outputs))
        scores = score(texts, [references], [flags.metric]).values()
        return {each["name"]: number(each["score"]) for each in scores}

    print(f"{len(sources)} lines\n\n{markdown(comparison(report, columns=quality))}")


if __name__ == "__main__":
    try:
        main()
    except specdec.SpecDecError as error:
        print(f"specdec: error: {error}", file=sys.stderr)
        sys.exit(2)
