"""Score outputs against references, and warn of text that would make a score mislead."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import TYPE_CHECKING, Any

from specdec.errors import SpecDecError
from specdec.evaluation.comet.client import score_examples
from specdec.evaluation.rouge import ROUGE_NAMES, UNSPACED_SCRIPTS, rouge_of_examples

if TYPE_CHECKING:
    from sacrebleu.metrics.base import Metric

logger = logging.getLogger(__name__)

# These metrics need only references.
METRICS = ("bleu", "chrf", "compound-bleu", "rouge")
# `specdec tune` and `specdec bench` accept these.
QUICK_METRICS = ("bleu", "chrf", "rouge")
ALL_METRICS = (*METRICS, "comet")
# The sacreBLEU tokenizers that need no download and no other package.
TOKENIZERS = ("13a", "intl", "zh", "char", "none")
# This is stored inside each metric's object, so that every top-level key of the JSON is a metric.
FORMAT_VERSION = 1

_SUBWORD_MARK = re.compile(r"\S@@(?!\S)|\u2581")
_LOOSE_PUNCTUATION = re.compile(r" [.,](?!\S)")
# Tokenizers leave the full stop on initials and ordinals, so require two letters before it.
_ATTACHED_PUNCTUATION = re.compile(r"[^\W\d]{2}[.,](?!\S)")


@dataclass(frozen=True)
class CorpusScore:
    """A sacreBLEU score, with the texts that its metric was given."""

    result: dict
    value: float
    metric: "Metric"
    hypotheses: list[str]
    references: list[list[str]]


@dataclass(frozen=True)
class MeanScore:
    """The mean of a score for each example."""

    result: dict
    value: float
    examples: list[float]


@dataclass(frozen=True)
class Yardstick:
    """References and a metric, which score a system with one number. ROUGE means ROUGE-L."""

    references: list[list[str]]
    metric: str
    tokenize: str | None = None

    def of(self, texts: list[str]) -> tuple[str, float]:
        """The metric's name, and its score for these texts."""
        results = score(texts, self.references, [self.metric], tokenize=self.tokenize)
        result = results["rougeL" if self.metric == "rouge" else self.metric]
        return result["name"], result["score"]


def check_metrics(metrics: Sequence[str], tokenize: str | None = None) -> None:
    if isinstance(metrics, str) or not metrics:
        raise SpecDecError(f"metrics must be a list of one or more of {', '.join(ALL_METRICS)}")
    for metric in metrics:
        if metric not in ALL_METRICS:
            raise SpecDecError(f"no metric {metric!r}: choose from {', '.join(ALL_METRICS)}")
    if tokenize is not None and tokenize not in TOKENIZERS:
        raise SpecDecError(f"--tokenize must be one of {', '.join(TOKENIZERS)}")
    if tokenize is not None and "bleu" not in metrics:
        raise SpecDecError("--tokenize applies only to bleu, which is not among the metrics")


def check_comet(
    metrics: Sequence[str], has_sources: bool, comet_model: str | None, reference_sets: int
) -> None:
    if "comet" not in metrics:
        if has_sources or comet_model is not None:
            flag = "--source" if has_sources else "--comet-model"
            raise SpecDecError(f"{flag} applies only to comet, which is not among the metrics")
    elif not has_sources:
        raise SpecDecError("comet needs the texts that were translated: give them with --source")
    elif reference_sets > 1:
        raise SpecDecError(f"comet takes one set of references, not {reference_sets}")


def score(
    hypotheses: list[str],
    references: list[list[str]],
    metrics: Sequence[str],
    *,
    tokenize: str | None = None,
    sources: list[str] | None = None,
    comet_model: str | None = None,
) -> dict[str, dict]:
    """Each metric's name, 0-100 score and signature. `references` is a list of reference sets."""
    systems = {"hypotheses": hypotheses}
    [scores] = measure(systems, references, metrics, tokenize, sources, comet_model)
    return {key: found.result for key, found in scores.items()}


def measure(
    systems: dict[str, list[str]],
    references: list[list[str]],
    metrics: Sequence[str],
    tokenize: str | None,
    sources: list[str] | None,
    comet_model: str | None,
) -> list[dict[str, CorpusScore | MeanScore]]:
    """Each system's scores, with the data to resample them. Messages use the keys of `systems`."""
    check_metrics(metrics, tokenize)
    for label, texts in systems.items():
        _check_shapes(label, texts, references)
    check_comet(metrics, sources is not None, comet_model, len(references))
    if sources is not None:
        _check_shapes("sources", sources, references)
        _warn_of_unfit_text("the sources", sources, ["comet"], None)
    for label, texts in systems.items():
        _warn_of_unfit_text(f"the {label}", texts, metrics, tokenize)
    for number, texts in enumerate(references, 1):
        label = "the references" if len(references) == 1 else f"the references of set {number}"
        _warn_of_unfit_text(label, texts, metrics, tokenize)

    outputs = list(systems.values())
    given = _blanks_as_missing(references)
    measured = [_overlap_scores(texts, given, metrics, tokenize) for texts in outputs]
    if sources is not None:
        rows, signature = score_examples(outputs, sources, references[0], comet_model)
        for scores, examples in zip(measured, rows, strict=True):
            scores["comet"] = _mean("COMET", examples, signature)
    return measured


def _overlap_scores(
    hypotheses: list[str], references: list[list[str]], metrics: Sequence[str], tokenize: str | None
) -> dict[str, CorpusScore | MeanScore]:
    scores: dict[str, CorpusScore | MeanScore] = {}
    if "bleu" in metrics:
        scores["bleu"] = _bleu("BLEU", hypotheses, references, tokenize=tokenize)
    if "chrf" in metrics:
        scores["chrf"] = _chrf(hypotheses, references)
    if "rouge" in metrics:
        scores |= _rouge(hypotheses, references)
    if "compound-bleu" in metrics:
        scores["compound_bleu"] = _compound_bleu(hypotheses, references)
    return scores


def _result(name: str, value: float, signature: str, **details: object) -> dict:
    # Rounding also keeps a perfect BLEU from being 100.00000000000004.
    common = {"name": name, "score": round(value, 4), "signature": signature}
    return common | details | {"format_version": FORMAT_VERSION}


def _mean(name: str, examples: list[float], signature: str) -> MeanScore:
    value = fmean(examples)
    return MeanScore(_result(name, value, signature), value, examples)


def _bleu(
    name: str, hypotheses: list[str], references: list[list[str]], **settings: Any
) -> CorpusScore:
    from sacrebleu.metrics import BLEU

    # `force` silences sacreBLEU's own warning of tokenized text, which takes 100 lines to fire.
    metric = BLEU(force=True, **settings)
    bleu = metric.corpus_score(hypotheses, references)
    result = _result(
        name,
        bleu.score,
        str(metric.get_signature()),
        precisions=[round(precision, 4) for precision in bleu.precisions],
        brevity_penalty=round(bleu.bp, 4),
        hypothesis_length=bleu.sys_len,
        reference_length=bleu.ref_len,
    )
    return CorpusScore(result, bleu.score, metric, hypotheses, references)


def _compound_bleu(hypotheses: list[str], references: list[list[str]]) -> CorpusScore:
    bleu = _bleu(
        "compound-split BLEU",
        [_split_compounds(text) for text in hypotheses],
        # fairseq never lets an unknown word match.
        [
            [t and _split_compounds(t).replace("<unk>", "<<unk>>") for t in own]
            for own in references
        ],
        tokenize="none",
        smooth_method="none",
    )
    bleu.result["signature"] = f"compounds:split|{bleu.result['signature']}"
    return bleu


def _split_compounds(text: str) -> str:
    # fairseq's script works on bytes and its matches cannot overlap, so "a-b-c" is split once
    # and "a-ä-c" twice. Published figures carry both quirks. The marks keep a compound's hyphen
    # from matching a dash.
    return re.sub(rb"(\S)-(\S)", rb"\1 ##AT##-##AT## \2", text.encode()).decode()


def _chrf(hypotheses: list[str], references: list[list[str]]) -> CorpusScore:
    from sacrebleu.metrics import CHRF

    metric = CHRF()
    chrf = metric.corpus_score(hypotheses, references)
    result = _result("chrF", chrf.score, str(metric.get_signature()))
    return CorpusScore(result, chrf.score, metric, hypotheses, references)


def _rouge(hypotheses: list[str], references: list[list[str]]) -> dict[str, MeanScore]:
    examples, signature = rouge_of_examples(hypotheses, references)
    return {key: _mean(name, examples[key], signature) for key, name in ROUGE_NAMES.items()}


def _blanks_as_missing(references: list[list[str]]) -> list[list[Any]]:
    """None for each blank reference, which BLEU would take for the shortest one.

    An example with only blank references keeps them, as sacreBLEU needs one.
    """
    rows = zip(*references, strict=True)
    kept = ([t if t.strip() else None for t in r] if "".join(r).strip() else r for r in rows)
    return [list(texts) for texts in zip(*kept, strict=True)]


def _check_shapes(label: str, hypotheses: list[str], references: list[list[str]]) -> None:
    if not references or any(isinstance(texts, str) for texts in (hypotheses, *references)):
        raise SpecDecError(f"give a list of {label}, and a list of one or more reference lists")
    for number, texts in enumerate(references, 1):
        if len(texts) != len(hypotheses):
            raise SpecDecError(
                f"there are {len(hypotheses)} {label}, but reference set {number} has {len(texts)}"
            )
    if not hypotheses:
        raise SpecDecError("there is nothing to score: the input is empty")
    if not all(isinstance(text, str) for texts in (hypotheses, *references) for text in texts):
        raise SpecDecError(f"each of the {label} and references must be a string")


def _warn_of_unfit_text(
    label: str, texts: list[str], metrics: Sequence[str], tokenize: str | None
) -> None:
    def warn(problem: str) -> None:
        logger.warning("%s %s", label, problem)

    if blank := [number for number, text in enumerate(texts, 1) if not text.strip()]:
        warn(f"are blank in {len(blank)} of {len(texts)} examples, first in number {blank[0]}")
    whole = "\n".join(texts)
    if _SUBWORD_MARK.search(whole):
        warn("hold subword marks (@@ or \u2581): join the pieces first, as --post-process does")
    if "<<unk>>" in whole:
        warn("hold <<unk>>, where fairseq's dictionary lost a word: give the original with -r")
    # A few stray accents are found in real test sets.
    if sum(not unicodedata.is_normalized("NFC", text) for text in texts) > len(texts) / 10:
        warn("are not in Unicode form NFC, and letters match only when written the same way")

    loose = len(_LOOSE_PUNCTUATION.findall(whole))
    attached = len(_ATTACHED_PUNCTUATION.findall(whole))
    if "bleu" in metrics and tokenize != "none" and loose > attached:
        warn("look tokenized: BLEU is comparable with published sacreBLEU only on detokenized text")
    if "comet" in metrics and loose > attached:
        warn("look tokenized: COMET was trained on detokenized text")
    if "compound-bleu" in metrics and attached > loose:
        warn("look detokenized: compound-split BLEU is comparable only on Moses-tokenized text")

    letters = "".join(filter(str.isalpha, whole))
    unspaced = len(re.findall(f"[{UNSPACED_SCRIPTS}]", letters)) > len(letters) / 2
    if "bleu" in metrics and tokenize is None and unspaced:
        warn("are in a script without spaces: BLEU needs --tokenize zh or --tokenize char")
