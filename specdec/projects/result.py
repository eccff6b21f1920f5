"""What `translate_files` returns."""

from dataclasses import dataclass
from typing import Literal

from specdec.documents.result import Passage
from specdec.errors import SpecDecError

Status = Literal["created", "updated", "unchanged", "skipped", "failed", "orphaned"]


@dataclass(frozen=True, kw_only=True)
class Correction:
    """A person's edit that an update took out of a translation."""

    # What the person wrote. It is empty if the person had deleted the passage.
    correction: str
    # What the model had written there, and what the file has now. Each may be empty.
    before: str
    output: str
    # Where `output` was put in the translated file, from 1.
    line: int | None = None
    # A copy of the person's whole file, if more was taken out than a passage can show.
    copy: str | None = None


@dataclass(frozen=True, kw_only=True)
class FileResult:
    """What became of one file in one language."""

    source: str
    # None for a file that was skipped.
    output: str | None = None
    target_lang: str | None = None
    status: Status
    # Why the file was skipped, or failed.
    error: SpecDecError | None = None
    flagged: tuple[Passage, ...] = ()
    # The corrections that this run took out, and those that earlier runs did.
    replaced: tuple[Correction, ...] = ()
    replaced_earlier: tuple[Correction, ...] = ()
