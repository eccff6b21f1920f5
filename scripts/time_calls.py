#!/usr/bin/env python
"""Time the API as a service uses it: one call for each line, and many threads at once."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any

import specdec
from specdec.evaluation.markdown import markdown, number
from specdec.io.reading import LineReader
from specdec.timing import in_turns

System = Callable[[Any], list[specdec.Result]]


def compare(systems: Mapping[str, System], work: Sequence[Any]) -> str:
    """A table, in which each system is compared with the first."""
    list(in_turns(systems, work[:1]))  # warm-up
    turns, first = list(in_turns(systems, work)), next(iter(systems))
    seconds = {name: sum(turn[name].seconds for turn in turns) for name in systems}
    results = {name: [each for turn in turns for each in turn[name].result] for name in systems}
    rows = []
    for name, own in results.items():
        equal = sum(a.token_ids == b.token_ids for a, b in zip(own, results[first], strict=True))
        tokens, passes = sum(len(r.token_ids) for r in own), sum(r.passes for r in own)
        rows.append(
            {
                "system": name,
                "seconds": number(seconds[name]),
                "per pass": number(tokens / passes),
                "equal outputs": f"{equal}/{len(own)}",
                "speed-up": number(seconds[first] / seconds[name], 3),
            }
        )
    return markdown(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("input")
    parser.add_argument("--prefix", default="")
    parser.add_argument("--drafter", default="auto")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--lines", type=int, default=200)
    parser.add_argument("--callers", type=int, default=8, help="threads with a line each")
    flags = parser.parse_args()

    with LineReader(flags.input) as reader:
        texts = [flags.prefix + line for _, line in islice(reader, flags.lines)]
    plain, drafted = (
        specdec.load(flags.model, drafter=name, dtype=flags.dtype)
        for name in ("none", flags.drafter)
    )
    by_line = {"--drafter none": plain.generate, f"--drafter {flags.drafter}": drafted.generate}
    print("One call for each line\n", compare(by_line, [[text] for text in texts]), sep="\n")

    with ThreadPoolExecutor(flags.callers) as pool:

        def in_threads(group: list[str]) -> list[specdec.Result]:
            return list(pool.map(lambda text: drafted.generate([text])[0], group))

        groups = [texts[i : i + flags.callers] for i in range(0, len(texts), flags.callers)]
        systems: dict[str, System] = {"one call": drafted.generate, "a thread each": in_threads}
        print(f"\n{flags.callers} lines at a time\n", compare(systems, groups), sep="\n")


if __name__ == "__main__":
    main()
