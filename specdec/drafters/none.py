"""The drafter that makes the loop plain greedy decoding."""

from collections.abc import Sequence

from specdec.decoding.drafting import Draft, OutputRow, SourceRow


class NoDrafter:
    def start(self, state: None, rows: Sequence[SourceRow]) -> None:
        return None

    def draft(self, state: None, rows: Sequence[OutputRow]) -> Draft:
        return Draft.from_lists([[] for _ in rows])
