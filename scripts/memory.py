#!/usr/bin/env python
"""Resident memory on Linux: once a model is loaded, and after each tenth of a file."""

import argparse
import re
from itertools import islice
from pathlib import Path

import specdec
from specdec.io.reading import LineReader
from specdec.loaders.opening import open_verifier
from specdec.preprocess import trained_length


def megabytes(field: str = "RssAnon") -> int:
    """The default leaves out the libraries' code."""
    return round(
        int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024e-6
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--drafter", default="copy")
    parser.add_argument("--input", help="decode its first lines too")
    parser.add_argument("--lines", type=int, default=2560)
    parser.add_argument("--prefix", default="")
    flags = parser.parse_args()

    checkpoint = open_verifier(flags.model)
    before = megabytes()
    generator = specdec.Generator.open(checkpoint, flags.drafter, "cpu", flags.dtype).load_weights()
    print(f"{megabytes() - before} MB for the weights, beside {before} MB of libraries")
    if flags.input:
        with LineReader(flags.input) as reader:
            texts = (line for _, line in islice(reader, flags.lines))
            limit = trained_length(checkpoint)
            decoded = generator.generate_iter(texts, prefix=flags.prefix, max_source_tokens=limit)
            results = enumerate(decoded, start=1)
            tenth = max(flags.lines // 10, 1)
            print("MB after each tenth:", *(megabytes() for n, _ in results if n % tenth == 0))


if __name__ == "__main__":
    main()
