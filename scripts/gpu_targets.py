#!/usr/bin/env python
"""Put the GPU's targets beside the figures of the main table that recipes/evaluate.py made.

A missed speed is only reported. The exit code is 1 if strict output differs from plain output, or
if decoding gave a warning, as the figures are then not those of the GPU path.
"""

import argparse
import re
import sys
from pathlib import Path

from specdec.evaluation.fairseq_log import read_log
from specdec.evaluation.markdown import Row, markdown

# The start of a system's name, a column of the main table, and the least speed-up in that column.
SPEED_UPS = [
    ("strict", "Over our greedy", 2.5),
    ("relaxed", "Over fairseq's beam 5", 5),
    ("relaxed", "Over our greedy", 3),
]


def first_table(report: str) -> list[Row]:
    lines = next(part for part in report.split("\n\n") if part.startswith("|")).splitlines()
    headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return [dict(zip(headings, row, strict=True)) for row in rows]


def outputs(work: Path, system: str) -> list[str]:
    """From the logs of the system's shards of the test set."""
    folder = work / "logs" / "test" / re.sub(r"[^\w.]+", "-", f"{system}, batch 1")
    logs = "".join(log.read_text("utf-8") for log in folder.glob("*.log"))
    return [output.text for output in read_log(logs.split("\n"))]


def target(system: str, measure: str, found: object, wanted: object, is_met: bool) -> Row:
    cells = system, measure, str(found), str(wanted), "yes" if is_met else "NO"
    return dict(zip(("System", "Measure", "Found", "Target", "Met"), cells, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="the --work of evaluate.py")
    work = parser.parse_args().work
    report = (work / "results.md").read_text("utf-8")
    table = first_table(report)

    speeds = [
        target(row["System"], column, row[column], f"{least}x", float(row[column][:-1]) >= least)
        for kind, column, least in SPEED_UPS
        for row in table
        if row["System"].startswith(kind)
    ]
    # The table's "= greedy" compares with fairseq, whose rounding is not ours.
    plain, checks = outputs(work, "specdec, greedy"), []
    for name in (row["System"] for row in table if row["System"].startswith("strict")):
        equal = sum(map(str.__eq__, outputs(work, name), plain))
        checks.append(target(name, "= our greedy", equal, len(plain), equal == len(plain)))
    warnings = report.partition("## Warnings")[2].count("\n- ")
    checks.append(target("all", "Warnings", warnings, 0, not warnings))
    print(f"## Targets\n\n{markdown(speeds + checks)}")
    sys.exit(any(row["Met"] != "yes" for row in checks))


if __name__ == "__main__":
    main()
