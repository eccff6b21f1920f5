"""The paired bootstrap, against sacreBLEU's and against cases whose answer is known."""

import os
import random

import numpy as np
import pytest
from sacrebleu.metrics import BLEU, CHRF
from sacrebleu.significance import PairedTest

from specdec.errors import SpecDecError
from specdec.evaluation.metrics import METRICS, score
from specdec.evaluation.significance import compare

WORDS = ["red", "green", "blue", "cat", "dog", "bird", "runs", "sits", "well-known", "here"]


def noisy(texts, rate, seed):
    rng = random.Random(seed)
    return [
        " ".join(rng.choice(WORDS) if rng.random() < rate else word for word in text.split())
        for text in texts
    ]


REF = noisy(["word " * 8] * 30, 1, 0)
NEW, OLD, BAD = noisy(REF, 0.2, 1), noisy(REF, 0.2, 2), noisy(REF, 0.7, 3)


def comparisons(new, old, metrics, references=REF, **settings):
    results = compare(new, old, [references], metrics, **{"resamples": 200} | settings)
    return {key: result["comparison"] for key, result in results.items()}


@pytest.mark.parametrize("seed", [12345, 7])
def test_p_values_are_sacrebleus(seed, monkeypatch):
    found = comparisons(NEW, OLD, ["bleu", "chrf"], seed=seed, tokenize="char")
    monkeypatch.setenv("SACREBLEU_SEED", str(seed))
    metrics = {"BLEU": BLEU(tokenize="char"), "chrF2": CHRF()}
    _, expected = PairedTest([("old", OLD), ("new", NEW)], metrics, [REF], "bs", 200)()
    assert [c["p_value"] for c in found.values()] == [expected[n][1].p_value for n in metrics]
    assert all(0.01 < c["p_value"] < 1 for c in found.values())


def test_the_interval_is_that_of_rescoring_each_resample():
    differences = []
    for draw in np.random.default_rng(5).choice(30, size=(40, 30)):
        new, old, ref = ([texts[n] for n in draw] for texts in (NEW, OLD, REF))
        differences.append(
            BLEU().corpus_score(new, [ref]).score - BLEU().corpus_score(old, [ref]).score
        )
    differences.sort()
    found = comparisons(NEW, OLD, ["bleu"], resamples=40, seed=5)["bleu"]
    assert found["interval"] == pytest.approx([differences[1], differences[-2]], abs=1e-4)


def test_a_mean_is_resampled_as_sacrebleu_resamples():
    # With one-letter texts, chrF and ROUGE-1 are both the share of right answers.
    rng = random.Random(1)
    new, old = (rng.choices("aab", k=61) for _ in range(2))
    found = comparisons(new, old, ["chrf", "rouge"], ["a"] * 61)
    assert found["rouge1"] == found["chrf"]
    assert 0.01 < found["chrf"]["p_value"] < 1


def test_a_worse_system_is_found_worse_by_every_metric():
    results = compare(BAD, OLD, [REF], METRICS, resamples=200)
    found = {key: result.pop("comparison") for key, result in results.items()}
    assert results == score(BAD, [REF], METRICS)
    for key, old in score(OLD, [REF], METRICS).items():
        low, high = found[key]["interval"]
        assert low < found[key]["difference"] < high < 0
        assert found[key]["baseline_score"] == old["score"]
        assert found[key]["p_value"] == 1 / 201


def test_a_system_does_not_differ_from_itself():
    for found in comparisons(NEW, NEW, METRICS).values():
        assert (found["difference"], found["interval"], found["p_value"]) == (0, [0, 0], 1)


def test_the_seed_alone_decides_and_the_environment_is_left_as_it_was(monkeypatch):
    monkeypatch.delenv("SACREBLEU_SEED", raising=False)
    first = comparisons(NEW, OLD, ["bleu"])
    assert "SACREBLEU_SEED" not in os.environ
    monkeypatch.setenv("SACREBLEU_SEED", "None")
    assert comparisons(NEW, OLD, ["bleu"]) == first
    assert comparisons(NEW, OLD, ["bleu"], seed=2)["bleu"]["interval"] != first["bleu"]["interval"]
    assert os.environ["SACREBLEU_SEED"] == "None"


def test_mistakes_and_warnings_name_the_baseline(caplog):
    with pytest.raises(SpecDecError, match="29 baseline's outputs"):
        comparisons(NEW, OLD[1:], ["bleu"])
    with pytest.raises(SpecDecError, match="two examples or more"):
        comparisons(["a"], ["b"], ["bleu"], ["a"])
    comparisons(NEW, ["", *OLD[1:]], ["bleu"])
    [message] = caplog.messages
    assert message.startswith("the baseline's outputs are blank")
