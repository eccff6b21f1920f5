"""Score outputs against references, and warn of text that would make a score mislead."""

import logging
import re
import unicodedata
from collections.abc import Sequence
from functools import cache
from importlib.metadata import version
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from specdec.errors import SpecDecError
from specdec.evaluation.sentences import split_sentences

logger = logging.getLogger(__name__)

METRICS = ("bleu", "chrf", "compound-bleu", "rouge")
# Those of sacreBLEU's that need no download and no other package.
TOKENIZERS = ("13a", "intl", "zh", "char", "none")
# Each metric's object holds it, so that every top-level key of the JSON is a metric.
FORMAT_VERSION = 1

_ROUGE_NAMES = {
    "rouge1": "ROUGE-1",
    "rouge2": "ROUGE-2",
    "rougeL": "ROUGE-L",
    "rougeLsum": "ROUGE-Lsum",
}
_SUBWORD_MARK = re.compile(r"\S@@(?!\S)|\u2581")
_LOOSE_PUNCTUATION = re.compile(r" [.,](?!\S)")
# Tokenizers leave the stop on initials and ordinals, so it takes two letters to count.
_ATTACHED_PUNCTUATION = re.compile(r"[^\W\d]{2}[.,](?!\S)")
# Thai, Lao, Burmese, Khmer, kana and Han.
_UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")


def check_metrics(metrics: Sequence[str], tokenize: str | None = None) -> None:
    if isinstance(metrics, str) or not metrics:
        raise SpecDecError(f"metrics must be a list of one or more of {', '.join(METRICS)}")
    for metric in metrics:
        if metric not in METRICS:
            problem = "COMET is not supported yet" if metric == "comet" else f"no metric {metric!r}"
            raise SpecDecError(f"{problem}: choose from {', '.join(METRICS)}")
    if tokenize is not None and tokenize not in TOKENIZERS:
        raise SpecDecError(f"--tokenize must be one of {', '.join(TOKENIZERS)}")
    if tokenize is not None and "bleu" not in metrics:
        raise SpecDecError("--tokenize applies only to bleu, which is not among the metrics")


def score(
    hypotheses: list[str],
    references: list[list[str]],
    metrics: Sequence[str],
    *,
    tokenize: str | None = None,
) -> dict[str, dict]:
    """Each metric's name, 0-100 score and signature. `references` has one list a reference set."""
    check_metrics(metrics, tokenize)
    _check_shapes(hypotheses, references)
    _warn_of_unfit_text("the hypotheses", hypotheses, metrics, tokenize)
    for number, texts in enumerate(references, 1):
        label = "the references" if len(references) == 1 else f"the references of set {number}"
        _warn_of_unfit_text(label, texts, metrics, tokenize)

    results = {}
    if "bleu" in metrics:
        results["bleu"] = _bleu("BLEU", hypotheses, references, tokenize=tokenize)
    if "chrf" in metrics:
        results["chrf"] = _chrf(hypotheses, references)
    if "rouge" in metrics:
        results |= _rouge(hypotheses, references)
    if "compound-bleu" in metrics:
        results["compound_bleu"] = _compound_bleu(hypotheses, references)
    return results


def _result(name: str, value: float, signature: str, **details: object) -> dict:
    # Rounding also keeps a perfect BLEU from being 100.00000000000004.
    common = {"name": name, "score": round(value, 4), "signature": signature}
    return common | details | {"format_version": FORMAT_VERSION}


def _bleu(name: str, hypotheses: list[str], references: list[list[str]], **settings: Any) -> dict:
    from sacrebleu.metrics import BLEU

    # `force` silences sacreBLEU's own warning of tokenized text, which takes 100 lines to fire.
    metric = BLEU(force=True, **settings)
    bleu = metric.corpus_score(hypotheses, references)
    return _result(
        name,
        bleu.score,
        str(metric.get_signature()),
        precisions=[round(precision, 4) for precision in bleu.precisions],
        brevity_penalty=round(bleu.bp, 4),
        hypothesis_length=bleu.sys_len,
        reference_length=bleu.ref_len,
    )


def _compound_bleu(hypotheses: list[str], references: list[list[str]]) -> dict:
    result = _bleu(
        "compound-split BLEU",
        [_split_compounds(text) for text in hypotheses],
        # fairseq never lets an unknown word match.
        [[_split_compounds(t).replace("<unk>", "<<unk>>") for t in texts] for texts in references],
        tokenize="none",
        smooth_method="none",
    )
    return result | {"signature": f"compounds:split|{result['signature']}"}


def _split_compounds(text: str) -> str:
    # fairseq's script works on bytes and its matches cannot overlap, so "a-b-c" is split once
    # and "a-ä-c" twice. Published figures carry both quirks. The marks keep a compound's hyphen
    # from matching a dash.
    return re.sub(rb"(\S)-(\S)", rb"\1 ##AT##-##AT## \2", text.encode()).decode()


def _chrf(hypotheses: list[str], references: list[list[str]]) -> dict:
    from sacrebleu.metrics import CHRF

    metric = CHRF()
    chrf = metric.corpus_score(hypotheses, references)
    return _result("chrF", chrf.score, str(metric.get_signature()))


def _rouge(hypotheses: list[str], references: list[list[str]]) -> dict[str, dict]:
    from rouge_score import rouge_scorer, tokenizers  # type: ignore[import-untyped]

    # The stemmer is slow, so each word goes through it once. Passing a tokenizer also stops
    # rouge-score from logging through absl, which would add a handler to the root logger.
    stems = cache(tokenizers.DefaultTokenizer(use_stemmer=True).tokenize)
    tokenizer = SimpleNamespace(tokenize=lambda text: [s for w in text.split() for s in stems(w)])
    scorer = rouge_scorer.RougeScorer(list(_ROUGE_NAMES), tokenizer=tokenizer)
    rows = []
    for example in zip(*map(split_sentences, [hypotheses, *references]), strict=True):
        hypothesis, *targets = map("\n".join, example)
        rows.append(scorer.score_multi(targets, hypothesis))
    signature = f"nrefs:{len(references)}|stem:yes|mean:f1|rouge-score:{version('rouge-score')}"
    return {
        key: _result(name, 100 * fmean(row[key].fmeasure for row in rows), signature)
        for key, name in _ROUGE_NAMES.items()
    }


def _check_shapes(hypotheses: list[str], references: list[list[str]]) -> None:
    if not references or any(isinstance(texts, str) for texts in (hypotheses, *references)):
        raise SpecDecError("give a list of hypotheses, and a list of one or more reference lists")
    for number, texts in enumerate(references, 1):
        if len(texts) != len(hypotheses):
            raise SpecDecError(
                f"there are {len(hypotheses)} hypotheses, but reference set {number} "
                f"has {len(texts)}"
            )
    if not hypotheses:
        raise SpecDecError("there is nothing to score: the input is empty")
    if not all(isinstance(text, str) for texts in (hypotheses, *references) for text in texts):
        raise SpecDecError("every hypothesis and reference must be a string")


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
    if "compound-bleu" in metrics and attached > loose:
        warn("look detokenized: compound-split BLEU is comparable only on Moses-tokenized text")

    letters = "".join(filter(str.isalpha, whole))
    unspaced = len(_UNSPACED_SCRIPT.findall(letters)) > len(letters) / 2
    if "bleu" in metrics and tokenize is None and unspaced:
        warn("are in a script without spaces: BLEU needs --tokenize zh or --tokenize char")
    if "rouge" in metrics and sum(map(str.isascii, letters)) < len(letters) / 2:
        warn("are mostly in letters that ROUGE drops: it reads only a-z and 0-9")
