"""A field of a fairseq config, which becomes a flag."""

from dataclasses import field
from typing import Any


def described(default: Any, about: str, alias: str | None = None) -> Any:
    return field(default=default, metadata={"help": about, "argparse_alias": alias})
