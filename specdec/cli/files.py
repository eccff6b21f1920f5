"""The files that a command's flags name: no output may replace an input or another output."""

import os
import stat
from argparse import Namespace
from collections.abc import Hashable, Iterator

from specdec.errors import SpecDecError, would_lose_input
from specdec.options import flag

_INPUTS = (
    *("input", "file", "glossary", "targets", "valid", "reference", "source", "baseline"),
    *("data_bin", "distilled", "checkpoints"),
)
_OUTPUTS = ("output", "json", "report")
_STDIN, _STDOUT = 0, 1


def checked_inputs(flags: Namespace) -> list[os.stat_result]:
    """The files and folders that the command reads. Raises if an output would replace an input."""
    paths = [path for _, path in _paths(flags, _INPUTS)]
    if paths.count("-") > 1:
        raise SpecDecError("standard input can be read only once: name a file for the other inputs")
    found = (_stat(path, _STDIN) for path in paths)
    inputs = [s for s in found if s and (stat.S_ISREG(s.st_mode) or stat.S_ISDIR(s.st_mode))]
    outputs = {flag(name): path for name, path in _paths(flags, _OUTPUTS)}
    if "output" not in flags and "-" not in outputs.values():  # the command prints to stdout
        outputs["standard output"] = "-"

    # `translate` fills a catalog in place, and itself refuses any other document as its output.
    fills = "overwrite" in flags and "-" not in (flags.file, flags.output)
    catalog = _stat(flags.file, _STDIN) if fills else None

    taken: dict[Hashable, str] = {}
    for name, path in outputs.items():
        status = _stat(path, _STDOUT)
        if status and stat.S_ISREG(status.st_mode):
            is_in_place = name == flag("output") and catalog and os.path.samestat(status, catalog)
            if not is_in_place and any(os.path.samestat(status, each) for each in inputs):
                target = "standard output" if path == "-" else path
                raise would_lose_input(target)
            place: Hashable = status.st_dev, status.st_ino
        else:
            place = path if path == "-" else os.path.realpath(path)
        if (other := taken.setdefault(place, name)) != name:
            raise SpecDecError(f"{other} and {name} cannot go to the same place")
    return inputs


def _paths(flags: Namespace, names: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    for name in names:
        value = vars(flags).get(name)
        for path in value if isinstance(value, list) else filter(None, [value]):
            yield name, os.fspath(path)


def _stat(path: str, stream: int) -> os.stat_result | None:
    """For "-", the status of `stream`, which the shell may have redirected to any file."""
    try:
        return os.stat(stream if path == "-" else path)
    except (OSError, ValueError):  # the command reports a path that it cannot use
        return None
