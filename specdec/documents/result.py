"""What `translate` and `summarize` return."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol, TypeAlias

from specdec.checks import in_order

if TYPE_CHECKING:
    from specdec.io.reading import Input
    from specdec.preprocess import Preprocessor


class Decoded(Protocol):
    """All that documents read of a `Result`."""

    @property
    def token_ids(self) -> list[int]: ...

    @property
    def warnings(self) -> Sequence[str]: ...


# Decodes inputs with a call's options, and gives their results in order: `Generator.decoder`.
Decode: TypeAlias = Callable[["Preprocessor", list["Input"]], Iterable[Decoded]]
# Gives what the model is first asked about a passage. That is slow, and few passages may be wanted.
Prompts: TypeAlias = Callable[[], list[str]]


@dataclass(frozen=True, kw_only=True)
class Passage:
    """A sentence of a translation, or a part of a summary, that a person should look at."""

    # Where its paragraph, cue, entry or row begins, from 1.
    line: int
    source: str
    output: str
    warnings: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class DocumentResult:
    text: str
    flagged: tuple[Passage, ...] = ()
    # The translated file, if the source was given as a file's bytes. An Office file has no `text`.
    data: bytes | None = None

    @property
    def warnings(self) -> tuple[str, ...]:
        """The codes of all the flagged passages."""
        return in_order({code for passage in self.flagged for code in passage.warnings})
