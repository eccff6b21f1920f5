"""Parse the command line, run the command, and turn each way of failing into an exit code."""

import argparse
import atexit
import gc
import logging
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from specdec.cli.console import log_to_stderr
from specdec.cli.files import checked_inputs
from specdec.errors import SpecDecError
from specdec.io.privacy import made_from
from specdec.options import flag
from specdec.version import VERSION

# The modules of this package that have `add_flags` and `run`, in the order of --help.
_COMMANDS = (
    *("translate", "summarize", "generate", "serve", "rescore"),
    *("tune", "train", "drafters", "distill", "ngram", "average", "score", "setup", "bench"),
)
_USER_ERROR = 2
# A shell reports a process that a signal killed as 128 plus the signal's number.
_SIGNALLED = 128
_SIGPIPE = 13
_OBJECTS_BETWEEN_COLLECTIONS = 100_000


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise SpecDecError(f"{message} (see {self.prog} --help)")


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # the command has the process to itself
        # Importing torch makes a million long-lived objects. Scanning them for garbage, on import
        # and at exit, would take a fifth of a short run.
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        atexit.register(gc.freeze)
    # Abbreviations are off, as each new flag would break some of them.
    parser = _Parser(
        prog="specdec",
        description="Speculative decoding for translation and summarization models.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"specdec {VERSION}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    # Importing every command would take longer than a small job does.
    first = (sys.argv[1:] if arguments is None else arguments)[:1]
    for name in [name for name in first if name in _COMMANDS] or _COMMANDS:
        command = import_module(f"specdec.cli.{name}")
        about = command.__doc__
        subparser = commands.add_parser(name, help=about, description=about, allow_abbrev=False)
        command.add_flags(subparser)
        subparser.set_defaults(run=command.run)

    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    # On SIGTERM, exit by an exception, so that the output file is cleaned up.
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_SIGNALLED + number))
    with log_to_stderr():
        try:
            flags = parser.parse_args(arguments)
            with made_from(checked_inputs(flags)):
                flags.run(flags)
        except SpecDecError as error:
            logging.getLogger("specdec").error("%s", error.worded(flag))
            return _USER_ERROR
        except BrokenPipeError:  # a reader such as `head` has closed the pipe
            return _SIGNALLED + _SIGPIPE
        except KeyboardInterrupt:
            return _SIGNALLED + signal.SIGINT
        finally:
            signal.signal(signal.SIGTERM, previous)
    return 0
