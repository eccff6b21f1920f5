#!/usr/bin/env python
"""Quality beside speed, for several drafters and acceptance rules that take turns on each line.

    compare.py MODEL SOURCE REFERENCE --system none --system 'copy beta=3 tau=1' --beam 5

A system is a drafter, then any keywords of `generate`. The rest are compared with the first.
"""

import argparse
import json
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial

from tabulate import tabulate

import specdec
from specdec.evaluation.metrics import score
from specdec.io.reading import LineReader
from specdec.loaders.opening import open_verifier
from specdec.preprocess import trained_length
from specdec.timing import in_turns

# An output's text, with its numbers of tokens and passes. Both are 0 for transformers.
Output = tuple[str, int, int]


@dataclass
class System:
    name: str
    decode: Callable[[str], Output]
    outputs: list[Output] = field(default_factory=list)
    seconds: float = 0.0

    def row(self, first: "System", references: list[str], metric: str) -> dict[str, object]:
        texts, tokens, passes = zip(*self.outputs, strict=True)
        scores = score(list(texts), [references], [metric]).values()
        return {
            "system": self.name + (" (lossy)" if "beta=" in self.name else ""),
            **{each["name"]: each["score"] for each in scores},
            "= first": sum(a[0] == b[0] for a, b in zip(self.outputs, first.outputs, strict=True)),
            "tokens per pass": sum(tokens) / sum(passes) if any(passes) else None,
            "seconds": self.seconds,
            "speed-up": first.seconds / self.seconds,
        }


def ours(description: str, load: Callable[[str], specdec.Generator], source_limit: int) -> System:
    drafter, *keywords = shlex.split(description)
    options = {name: json.loads(value) for name, value in (k.split("=") for k in keywords)}
    options.setdefault("max_source_tokens", source_limit)
    generator = load(drafter)

    def decode(text: str) -> Output:
        [result] = generator.generate([text], **options)
        return result.text, len(result.token_ids), result.passes

    return System(description, decode)


def beam_search(name: str, beams: int) -> System:
    from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

    tokenizer, model = (
        AutoTokenizer.from_pretrained(name),
        AutoModelForSeq2SeqLM.from_pretrained(name),
    )
    longest = max(model.generation_config.max_length or 0, 256)  # T5 would stop at 20 tokens

    def decode(text: str) -> Output:
        inputs = tokenizer(text, return_tensors="pt", truncation=True)
        [tokens] = model.generate(**inputs, num_beams=beams, max_length=longest)
        return tokenizer.decode(tokens, skip_special_tokens=True), 0, 0

    return System(f"transformers, beam {beams}", decode)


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

    sources = [flags.prefix + line for line in lines(flags.source, flags.every)]
    references = lines(flags.reference, flags.every)
    if not 0 < len(sources) == len(references):
        raise specdec.SpecDecError(f"{len(sources)} sources, and {len(references)} references")
    load_on_cpu = partial(specdec.load, flags.model, device="cpu", dtype=flags.dtype)
    load = cache(lambda drafter: load_on_cpu(drafter=drafter))
    source_limit = trained_length(open_verifier(flags.model))
    systems = [ours(description, load, source_limit) for description in flags.system]
    systems += [beam_search(flags.model, flags.beam)] if flags.beam else []

    for system in systems:  # warm-up
        system.decode(sources[0])
    for timed in in_turns(dict(enumerate(system.decode for system in systems)), sources):
        for system, (output, seconds) in zip(systems, timed.values(), strict=True):
            system.outputs.append(output)
            system.seconds += seconds
    rows = [system.row(systems[0], references, flags.metric) for system in systems]
    print(f"{len(sources)} lines\n\n{tabulate(rows, 'keys', 'pipe', floatfmt='.2f')}")


if __name__ == "__main__":
    try:
        main()
    except specdec.SpecDecError as error:
        print(f"specdec: error: {error}", file=sys.stderr)
        sys.exit(2)
