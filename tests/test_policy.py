"""The adaptive draft length, on made-up costs and with no clock."""

import math

import pytest
from scripted import Scripted
from tiny import ARTICLE, SENTENCES

from specdec.decoding.step import PassReport
from specdec.engine.costs import PassCosts
from specdec.engine.policy import AdaptiveLength

# Six tokens are almost free, and past those each costs a sixth of a plain pass.
COSTS = PassCosts((1, 6, 12), (1.0, 1.1, 2.1), seconds=1.0)


def test_costs_between_and_beyond_those_that_were_timed():
    assert list(map(COSTS.of, (1, 3, 9, 18))) == pytest.approx([1, 1.04, 1.6, 3.1])


def report(path_probs, accepted, draft_seconds, requests=1):
    tokens = requests * (1 + len(path_probs))
    return PassReport([path_probs] * requests, [accepted] * requests, tokens, draft_seconds)


def test_a_token_must_be_worth_its_row():
    learner = AdaptiveLength(COSTS)
    assert learner.cutoff(1, 1, [0.9, 0.5, 0.1, 0.1, 0.05, 0.04, 0.04]) == 0.05
    assert learner.cutoff(1, 1, [0.9] * 9 + [0.1]) == 0.9
    assert learner.cutoff(1, 1, [0.01]) == math.inf


def test_speculation_shrinks_away_in_a_full_batch():
    limits, thresholds = zip(*map(AdaptiveLength(COSTS).plan, (1, 3, 64)), strict=True)
    assert thresholds[0] < thresholds[1] < thresholds[2]
    assert (bool(limits[1]), limits[2]) == (True, 0)


@pytest.mark.parametrize("draft_seconds", [0.05, 0.3, 2.0])
def test_a_useless_drafter_costs_under_a_twentieth(draft_seconds):
    learner, spent, passes = AdaptiveLength(COSTS), 0.0, 2000
    for _ in range(passes):
        limit, _ = learner.plan(1)
        stated = [0.9**depth for depth in range(1, limit + 1)]
        verified = [path_prob for path_prob in stated if path_prob >= learner.cutoff(1, 1, stated)]
        seconds = draft_seconds if limit else 0
        learner.record(report(verified, 0, seconds))
        spent += COSTS.of(1 + len(verified)) + seconds
    assert passes < spent < 1.05 * passes


def test_wins_on_one_request_do_not_end_the_pause_of_a_batch():
    learner = AdaptiveLength(COSTS)
    assert learner.plan(4)[0]
    learner.record(report([0.9], 0, draft_seconds=5, requests=4))
    for _ in range(100):
        assert learner.plan(1)[0]
        learner.record(report([0.9] * 3, 3, draft_seconds=0.1))
    learner._made = learner._made_plainly  # so that only the pause can be the reason
    assert not learner.plan(4)[0]


def test_what_is_learned_outlives_the_call(scripted):
    limits = []
    generator = scripted(lambda source, output, limit: limits.append(limit) or [3] * limit, "t5")
    for _ in range(60):
        generator.generate(SENTENCES[:1], min_new_tokens=4, max_new_tokens=4, suppress_tokens=[3])
    assert limits[0]
    assert sum(map(bool, limits[-120:])) < 20  # a fresh start in each call would give 90


def test_batch_tokens_bound_the_rows_and_change_no_output(scripted):
    texts, rows_seen = [ARTICLE[:900]] * 3 + SENTENCES[:1] * 6, []
    generator = scripted(lambda *_: [])
    unbounded = generator.generate(texts, max_new_tokens=3, min_new_tokens=3)
    with pytest.MonkeyPatch.context() as patch:
        draft = Scripted.draft
        patch.setattr(Scripted, "draft", lambda *a: rows_seen.append(len(a[-1])) or draft(*a))
        bounded = generator.generate(texts, max_new_tokens=3, min_new_tokens=3, batch_tokens=130)
    assert [each.token_ids for each in bounded] == [each.token_ids for each in unbounded]
    assert rows_seen[0] == 2 < max(rows_seen)
