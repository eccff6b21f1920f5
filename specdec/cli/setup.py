"""Install COMET, for `specdec score`, in a virtual environment of its own."""

from argparse import ArgumentParser, Namespace

from specdec.evaluation.comet import environment


def add_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("tool", choices=("comet",), help=f"${environment.FOLDER_VARIABLE} can name its folder")
    add("--python", metavar="PATH", help="a Python 3.11 or 3.12 to build on (default: this one)")


def run(flags: Namespace) -> None:
    print(f"COMET is ready in {environment.install(flags.python)}")
