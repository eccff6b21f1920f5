#!/usr/bin/env python
"""Make every timed table of the manual, and write them into README.md and docs/.

Keep the machine otherwise idle. Run the same command again to resume.
"""

import argparse
import re
import sys
from pathlib import Path

from specdec.errors import SpecDecError
from specdec.io.writing import replacing
from specdec.options import flag

ROOT = Path(__file__).resolve().parents[1]
PAGES = ("README.md", "docs/benchmarks.md")
# A table's place in a page: the line that opens it, its name, and the line that closes it.
PLACE = re.compile(r"^(<!-- table: (\w+) -->\n).*?^(<!-- end -->)", re.MULTILINE | re.DOTALL)


def filled(page: str, tables: dict[str, str]) -> str:
    return PLACE.sub(lambda place: f"{place[1]}\n{tables[place[2]]}\n\n{place[3]}", page)


def write(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(text.encode())


def read_page(name: str) -> str:
    return (ROOT / name).read_text("utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("corpora", type=Path, help="holds wmt/, news/, cnndm/ and multi30k/")
    add("--work", type=Path, help="keeps the finished tables (default: build/benchmarks)")
    add("--quick", action="store_true", help="a smoke test, whose pages go to --work")
    flags = parser.parse_args()
    work = flags.work or ROOT / "build" / ("benchmarks-quick" if flags.quick else "benchmarks")

    # A peer's process imports this file too, and must not get torch with it.
    from benchmark_tables import Tables

    maker = Tables(flags.corpora.resolve(), work.resolve(), flags.quick)
    about, machine = work / "machine.md", maker.machine()
    if about.exists() and about.read_text("utf-8") != machine:
        raise SpecDecError(f"{work} has times from another machine, version or size: delete it")
    write(about, machine)
    names = [place[2] for name in PAGES for place in PLACE.finditer(read_page(name))]
    for name in [*names, "plot"]:
        if not (path := work / f"{name}.md").exists():
            print(f"== {name}", file=sys.stderr)
            write(path, getattr(maker, name)())
    tables = {path.stem: path.read_text("utf-8") for path in work.glob("*.md")}
    manual = work / "manual" if flags.quick else ROOT
    write(manual / "docs/speed.svg", tables["plot"])
    for name in PAGES:  # read again, to keep any edits that were made during the run
        write(manual / name, filled(read_page(name), tables))


if __name__ == "__main__":
    try:
        main()
    except SpecDecError as error:
        sys.exit(f"error: {error.worded(flag)}")
