"""The systems that the benchmark times. Each turns the same token ids into token ids.

Nothing here imports torch, so that a peer's process holds only what the peer needs.
"""

from dataclasses import dataclass, field
from typing import Protocol

from specdec.decoding.logit_rules import LogitRules
from specdec.options import BeamSettings, Options, TextFiles

PEERS = ("transformers", "ctranslate2")
# transformers with a drafter as its assistant model. It runs only when it is asked for.
ASSISTED = "assisted"


@dataclass(frozen=True)
class Setup:
    """What all the systems of one run share."""

    model: str
    device: str
    dtype: str
    threads: int
    options: Options
    rules: LogitRules
    text_files: TextFiles = field(default_factory=TextFiles)
    beams: BeamSettings | None = None
    # For a hub model, so that every system loads the same files.
    commit: str | None = None


@dataclass(frozen=True)
class Outcome:
    """A batch's outputs, each without its start token and with its EOS."""

    outputs: list[list[int]]
    # Only specdec reports the fields below.
    passes: int | None = None
    encoder_seconds: float | None = None
    # How many tokens each pass added.
    accepted_lengths: list[int] = field(default_factory=list)


class System(Protocol):
    def run(self, sources: list[list[int]]) -> Outcome: ...
