"""The option `acceptance`, held to the built-in rules, and the lengths that passes accept."""

import json

import pytest
import torch
from fairseq_tools import CAPTIONS, DRAFTER, VERIFIER
from tiny import DATA

import specdec
from specdec import SpecDecError
from specdec.decoding.acceptance import Relaxed
from specdec.evaluation.harness import Measurement


def strict(guesses):
    return guesses.log_probs.argmax(dim=1) == guesses.tokens


def relaxed(guesses):
    own = guesses.log_probs.gather(1, guesses.tokens[:, None])
    is_high = (guesses.log_probs > own).sum(dim=1) < 3
    return is_high & (guesses.log_probs.amax(dim=1) - own[:, 0] <= 2)


def load(drafter=DRAFTER):
    return specdec.load(VERIFIER, drafter=drafter, device="cpu")


def assert_same(ours, theirs):
    for own, other in zip(ours, theirs, strict=True):
        assert (own.token_ids, own.accepted_lengths) == (other.token_ids, other.accepted_lengths)
        assert own.log_probs == pytest.approx(other.log_probs, abs=1e-4)


@pytest.mark.parametrize(("rule", "built_in"), [(strict, {}), (relaxed, {"beta": 3, "tau": 2})])
def test_a_function_does_what_the_built_in_rule_does(rule, built_in, either_kernels):
    generator, options = load(), {"block_size": 6, "batch_size": 5, "no_repeat_ngram_size": 2}
    ours = generator.generate(CAPTIONS, acceptance=rule, **options)
    assert_same(ours, generator.generate(CAPTIONS, **built_in, **options))


@pytest.mark.parametrize("way", ["SPECDEC_NATIVE=1", "SPECDEC_NATIVE=0", "SPECDEC_SIMULATE_GPU=1"])
def test_it_judges_the_trees_of_a_drafter_that_reads_states(way, monkeypatch):
    monkeypatch.setenv(*way.split("="))
    monkeypatch.setenv("SPECDEC_TRITON", "0")
    generator = specdec.load("google-t5/t5-small", drafter="t5-small.en-de", device="cpu")
    options = {"prefix": "translate English to German: ", "block_size": 6}
    ours = generator.generate(CAPTIONS[:2], acceptance=strict, **options)
    assert_same(ours, generator.generate(CAPTIONS[:2], **options))
    assert max(ours[0].accepted_lengths) > 2


def test_a_rule_sees_depths_and_cannot_accept_a_banned_token():
    generator = load()
    [free] = generator.generate(CAPTIONS[:1], block_size=5, acceptance=lambda g: g.depths < 2)
    assert set(free.accepted_lengths[:-1]) == {3}
    options = {"block_size": 5, "suppress_tokens": free.token_ids[:2]}
    [ruled] = generator.generate(CAPTIONS[:1], acceptance=lambda g: g.depths < 2, **options)
    assert not set(ruled.token_ids) & set(free.token_ids[:2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"acceptance": Relaxed(3, 1)}, "must be a function"),
        ({"acceptance": "strict"}, "must be a function"),
        ({"acceptance": lambda g: True}, r"torch.bool \[2\] tensor.* not bool"),
        ({"acceptance": lambda g: g.log_probs > 0}, "with a verdict for each guess"),
        ({"acceptance": lambda g: torch.ones(2)}, "not torch.float32"),
        ({"acceptance": strict, "beam": 2}, "cannot go with beam"),
        ({"acceptance": strict, "beta": 2}, "cannot go with beta"),
        ({"acceptance": strict, "sample": True}, "cannot go with sample"),
    ],
)
def test_rules_that_are_refused(options, message):
    with pytest.raises(SpecDecError, match=message):
        load().generate(CAPTIONS[:1], block_size=2, **options)


def test_calls_that_would_not_honour_a_rule_refuse_it():
    with pytest.raises(SpecDecError, match="none makes none"):
        load("none").generate(CAPTIONS[:1], acceptance=strict)
    with pytest.raises(SpecDecError, match="takes no acceptance"):
        load().translate(CAPTIONS[0], acceptance=strict)


def test_jsonl_has_the_accepted_lengths(command):
    flags = ["--drafter", DRAFTER, "--block-size", 4, "--format", "jsonl"]
    _, printed, _ = command("generate", VERIFIER, "-i", DATA / "captions.en", *flags)
    rows = list(map(json.loads, printed.splitlines()))
    for row, result in zip(rows, load().generate(CAPTIONS, block_size=4), strict=True):
        assert row["accepted_lengths"] == result.accepted_lengths
        assert sum(result.accepted_lengths) == len(result.token_ids)
        assert len(result.accepted_lengths) == result.passes


def test_acceptance_by_position():
    # Four passes count. Three accepted a first guess, one of those a second, and that one a third.
    measured = Measurement(accepted_lengths=[[1, 2, 9], [4, 2, 1]])
    assert measured.acceptance_by_position == [3 / 4, 1 / 3, 1]
    assert Measurement(accepted_lengths=[[1]]).acceptance_by_position == []
