"""Read a finished folder of `specdec distill`."""

from pathlib import Path

from specdec.errors import SpecDecError, failing_as
from specdec.loaders.fairseq.data_bin import TokenFile
from specdec.loaders.fairseq.dictionary import Dictionary
from specdec.training.distillation.corpora import DISTILLED_VALID
from specdec.training.distillation.folder import RECORD, read_record


class FinishedFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        record = read_record(path)
        if not record.get("finished"):
            raise SpecDecError(f"{path} is not a finished folder of `specdec distill`")
        with failing_as(f"{path / RECORD} is damaged", KeyError, TypeError, ValueError):
            self.run = record["run"]
            source, target = self.languages = self.run["direction"]
            splits = self.run["input"]
        self.dictionaries = (
            Dictionary.read(path / f"dict.{source}.txt"),
            Dictionary.read(path / f"dict.{target}.txt"),
        )
        self.dev_splits = splits.keys() & {DISTILLED_VALID, "valid"}
        self.train = [self.sides(name) for name in splits.keys() - self.dev_splits]

    def sides(self, split: str) -> tuple[TokenFile, TokenFile]:
        """Its sources, and the verifier's outputs."""
        stem = f"{split}.{'-'.join(self.languages)}"
        sources, targets = (TokenFile(self.path / f"{stem}.{side}") for side in self.languages)
        return sources, targets
