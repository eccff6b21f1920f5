"""Score the experiments' outputs against the references, and against greedy decoding."""

import logging
from dataclasses import dataclass, field
from pathlib import Path

from sacremoses import MosesTokenizer
from subwords import lines

from specdec.errors import SpecDecError, unlogged
from specdec.evaluation.comet.client import score_examples
from specdec.evaluation.comet.environment import is_installed
from specdec.evaluation.harness import Measurement, Report
from specdec.evaluation.metrics import score

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Judge:
    metrics: list[str]
    # Without a corpus, the references are the data-bin's, and are taken to be tokenized already.
    corpus: Path | None
    language: str | None
    # By the name of each score that it has computed.
    signatures: dict[str, str] = field(default_factory=dict)

    @property
    def metric_name(self) -> str:
        """The name of the score that `quality` gives."""
        return next(iter(self._scores(["a"], ["a"])))

    def quality(self, split: str, decoding: Measurement) -> float:
        return next(
            iter(self._scores(_texts(decoding), self._references(split, decoding)).values())
        )

    def table(self, split: str, systems: Report, greedy: str) -> dict[str, dict[str, float]]:
        """Each system's scores, by their headings."""
        plain = _texts(systems[greedy])
        references = self._references(split, systems[greedy])
        rows = {name: self._scores(_texts(own), references) for name, own in systems.items()}
        for name, comet in self._comet(systems, references).items():
            rows[name]["COMET"] = comet
        for name, own in systems.items():
            with unlogged():  # the scores above have already warned about the text
                closeness = score(_texts(own), [plain], ["bleu"])["bleu"]["score"]
            rows[name]["BLEU against greedy"] = closeness
            rows[name]["= greedy"] = sum(map(str.__eq__, _texts(own), plain))
        return rows

    def _references(self, split: str, decoding: Measurement) -> list[str]:
        if self.corpus:
            return list(lines(self.corpus, f"{split}.{self.language}"))
        if any(output.reference is None for output in decoding.outputs):
            raise SpecDecError(f"the data-bin's {split} split has no references: give --corpus")
        return [output.reference or "" for output in decoding.outputs]

    def _scores(self, texts: list[str], references: list[str]) -> dict[str, float]:
        scores: dict[str, float] = {}
        for metric in self.metrics:
            sides = [texts, references]
            if metric == "compound-bleu" and self.corpus:
                moses = MosesTokenizer(self.language)
                sides = [[moses.tokenize(t, return_str=True) for t in side] for side in sides]
            for found in score(sides[0], sides[1:], [metric]).values():
                scores[found["name"]] = found["score"]
                self.signatures[found["name"]] = found["signature"]
        return scores

    def _comet(self, systems: Report, references: list[str]) -> dict[str, float]:
        """Empty for summaries, and where COMET is not installed."""
        if "rouge" in self.metrics or not is_installed():
            return {}
        sources = [output.source or "" for output in next(iter(systems.values())).outputs]
        try:
            scores, self.signatures["COMET"] = score_examples(
                list(map(_texts, systems.values())), sources, references, None
            )
        except SpecDecError as error:  # on a node that is offline, its model may be missing
            logger.warning("the table has no COMET column: %s", error)
            return {}
        return {name: sum(own) / len(own) for name, own in zip(systems, scores, strict=True)}


def _texts(decoding: Measurement) -> list[str]:
    return [output.text for output in decoding.outputs]
