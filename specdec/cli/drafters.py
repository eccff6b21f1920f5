"""List the trained drafters that `auto` finds, or add or remove one."""

import sys
from argparse import ArgumentParser, Namespace

from specdec.cli.flags import given_options
from specdec.io.writing import LineWriter
from specdec.options import Options


def add_flags(parser: ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="[ACTION]")
    actions.add_parser("list", help="the default", allow_abbrev=False)
    add = actions.add_parser("add", help="copy a drafter in", allow_abbrev=False).add_argument
    add("drafter", metavar="DRAFTER", help="a folder, a hub name or a fairseq-train checkpoint")
    add("--name", help="default: its folder's name")
    add("--model", help="its verifier, if that does not open by the name that it has recorded")
    add("--prefix", metavar="TEXT", help="its task, if it has recorded none")
    add("--source-lang", metavar="CODE", help="likewise")
    add("--target-lang", metavar="CODE", help="likewise")
    remove = actions.add_parser("remove", help="delete one of yours", allow_abbrev=False)
    remove.add_argument("name", metavar="NAME")


def run(flags: Namespace) -> None:
    from specdec.training import library

    if flags.action == "add":
        name = library.add(flags.drafter, flags.name, flags.model, Options(**given_options(flags)))
        note = f"added {name}"
    elif flags.action == "remove":
        library.remove(flags.name)
        note = f"removed {flags.name}"
    else:
        rows = [tuple(map(str.upper, library.Entry._fields)), *library.listed()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        with LineWriter("-") as writer:
            for row in rows:
                writer.write("  ".join(map(str.ljust, row, widths)).rstrip())
        note = f"yours go in {library.users_folder()}"
    print(f"specdec: {note}", file=sys.stderr)
