"""Compare a system with a baseline by the paired bootstrap."""

import os
from collections.abc import Sequence

import numpy as np

from specdec.errors import SpecDecError, out_of_memory_advice
from specdec.evaluation.metrics import CorpusScore, MeanScore, measure

# sacreBLEU's defaults.
RESAMPLES = 1000
SEED = 12345

# The 95% interval leaves out 1/40 of the resamples at each end.
_TAIL = 40


def check_settings(resamples: int, seed: int) -> None:
    if resamples < _TAIL:
        raise SpecDecError(f"--resamples must be {_TAIL} or more, for a 95% interval")
    # sacreBLEU takes 0 to mean no seed.
    if seed < 1:
        raise SpecDecError("--seed must be 1 or more")


def compare(
    hypotheses: list[str],
    baseline: list[str],
    references: list[list[str]],
    metrics: Sequence[str],
    *,
    tokenize: str | None = None,
    sources: list[str] | None = None,
    comet_model: str | None = None,
    resamples: int = RESAMPLES,
    seed: int = SEED,
) -> dict[str, dict]:
    """What `metrics.score` gives for the hypotheses, with a `comparison` in each metric."""
    check_settings(resamples, seed)
    if len(hypotheses) < 2:
        raise SpecDecError("a comparison needs two examples or more to resample")
    systems = {"hypotheses": hypotheses, "baseline's outputs": baseline}
    new, old = measure(systems, references, metrics, tokenize, sources, comet_model)
    with out_of_memory_advice("lower --resamples"):
        # Draw as sacreBLEU's PairedTest does, so that all figures use the same resamples.
        draws = np.random.default_rng(seed).choice(len(baseline), size=(resamples, len(baseline)))
        return {
            key: new[key].result | {"comparison": _comparison(new[key], old[key], draws, seed)}
            for key in new
        }


def _comparison(
    new: CorpusScore | MeanScore, old: CorpusScore | MeanScore, draws: np.ndarray, seed: int
) -> dict:
    difference = new.value - old.value
    differences = np.sort(_resample(new, draws) - _resample(old, draws))
    if difference == 0 and not differences.any():
        # sacreBLEU's strict inequality gives its smallest p-value to a system against itself.
        p_value = 1.0
    elif isinstance(new, CorpusScore) and isinstance(old, CorpusScore):
        p_value = _paired_test(new, old, len(draws), seed)
    else:
        sizes = np.abs(differences)
        p_value = (int(np.sum(sizes - sizes.mean() > abs(difference))) + 1) / (len(draws) + 1)
    tail = len(draws) // _TAIL
    return {
        "baseline_score": old.result["score"],
        "difference": round(difference, 4),
        "interval": [round(float(differences[end]), 4) for end in (tail, -tail - 1)],
        "p_value": p_value,
        "resamples": len(draws),
        "seed": seed,
    }


def _resample(score: CorpusScore | MeanScore, draws: np.ndarray) -> np.ndarray:
    if isinstance(score, MeanScore):
        examples = np.array(score.examples)
        return np.array([examples[draw].mean() for draw in draws])
    # PairedTest does not expose its resampled scores, and gives no interval for the difference.
    metric = score.metric
    counts = np.array(metric._extract_corpus_statistics(score.hypotheses, score.references))
    return np.array(
        [metric._compute_score_from_stats(counts[draw].sum(0).tolist()).score for draw in draws]
    )


def _paired_test(new: CorpusScore, old: CorpusScore, resamples: int, seed: int) -> float:
    from unittest.mock import patch

    from sacrebleu.significance import PairedTest, Result

    systems: list = [("baseline", old.hypotheses), ("system", new.hypotheses)]
    with patch.dict(os.environ, SACREBLEU_SEED=str(seed)):  # the only way to seed sacreBLEU
        _, columns = PairedTest(systems, {"": new.metric}, new.references, "bs", resamples)()
    [(_, result)] = (column for name, column in columns.items() if name != "System")
    assert isinstance(result, Result)
    assert result.p_value is not None
    return result.p_value
