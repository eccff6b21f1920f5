"""The adaptive draft length and the choice of a drafter, on made-up costs and with no clock."""

import math
import random
from collections import Counter
from itertools import takewhile

import pytest
from attached_tools import Untrained
from scripted import Scripted, running_row
from tiny import ARTICLE, SENTENCES

import specdec
from specdec.decoding.step import PassReport
from specdec.engine import patience, policy
from specdec.engine.adaptive import AdaptiveLength, Selection, hoped_speed_up
from specdec.engine.costs import PassCosts
from specdec.engine.slowdown import Slowdown

# Six tokens are almost free, and past those each costs a sixth of a plain pass.
COSTS = PassCosts((1, 6, 12), (1.0, 1.1, 2.1), seconds=0.01)


def test_costs_between_and_beyond_those_that_were_timed():
    assert list(map(COSTS.of, (1, 3, 9, 18))) == pytest.approx([1, 1.04, 1.6, 3.1])


def report(path_probs, accepted, draft_seconds, requests=1):
    tokens = requests * (1 + len(path_probs))
    seconds = draft_seconds, COSTS.of(tokens)
    return PassReport([path_probs] * requests, [accepted] * requests, tokens, *seconds)


def test_a_token_must_be_worth_its_row():
    learner = AdaptiveLength(COSTS, hope=1.0)
    assert learner.cutoff(1, 1, [0.9, 0.5, 0.1, 0.1, 0.05, 0.04, 0.04]) == 0.05
    assert learner.cutoff(1, 1, [0.9] * 9 + [0.1]) == 0.9
    assert learner.cutoff(1, 1, [0.01]) == math.inf


def test_speculation_shrinks_away_in_a_full_batch():
    thresholds = [AdaptiveLength(COSTS, hope=1.0).plan(requests)[1] for requests in (1, 3, 64)]
    assert thresholds[0] < thresholds[1] < thresholds[2]
    assert [selection_of(0, requests=count).choose() for count in (3, 64)] == [0, None]


def selection_of(*token_costs, costs=COSTS, requests=1, row_seconds=0.0):
    hopes = [hoped_speed_up(costs, requests, cost, row_seconds) for cost in token_costs]
    return Selection({index: AdaptiveLength(costs, hope) for index, hope in enumerate(hopes)})


def simulate(selection, drafters, passes, slowdown=1.0):
    """Each drafter is its acceptance rate and its seconds. Gives the speed-up, and who drafted."""
    chance, made, spent, used = random.Random(0).random, 0, 0.0, Counter()
    for _ in range(passes):
        verified, accepted, seconds = [], 0, 0.0
        if (index := selection.choose()) is not None:
            (rate, seconds), length = drafters[index], selection.lengths[index]
            stated = [0.9**depth for depth in range(1, length.plan(1)[0] + 1)]
            verified = [each for each in stated if each >= length.cutoff(1, 1, stated)]
            accepted = len(list(takewhile(lambda _, rate=rate: chance() < rate, verified)))
        factor = slowdown if verified else 1
        seconds, verifying = factor * seconds, factor * COSTS.of(1 + len(verified))
        selection.record(
            index, report(verified, accepted, seconds)._replace(verify_seconds=verifying)
        )
        used[index] += 1
        made, spent = made + 1 + accepted, spent + verifying + seconds
    return made / spent, used


@pytest.mark.parametrize("seconds", [0.05, 0.3, 2.0])
@pytest.mark.parametrize("count", [1, 3])
def test_useless_drafters_cost_under_three_hundredths(count, seconds):
    speed_up, _ = simulate(selection_of(*[0] * count), [(0, seconds)] * count, 4000)
    assert 0.97 < speed_up < 1


@pytest.mark.parametrize("best", range(3))
def test_the_best_drafter_gets_nearly_all_the_passes(best):
    drafters = [(0.1, 0.05), (0.6, 0.5)]
    drafters.insert(best, (0.8, 0.2))
    alone, _ = simulate(selection_of(0), [drafters[best]], 3000)
    speed_up, used = simulate(selection_of(0, 0, 0), drafters, 3000)
    assert used[best] > 2700
    assert speed_up > 0.95 * alone


def test_it_changes_drafters_when_the_text_changes():
    selection, good, bad = selection_of(0, 0), (0.8, 0.2), (0.05, 0.2)
    assert simulate(selection, [good, bad], 3000)[1][0] > 2900
    assert simulate(selection, [bad, good], 3000)[1][1] > 2700


def test_a_drafter_that_lost_to_plain_decoding_returns_when_the_text_suits_it():
    selection = selection_of(0)
    assert simulate(selection, [(0, 0.2)], 5000)[1][0] < 200
    assert simulate(selection, [(0.8, 0.2)], 3000)[1][0] > 2400


def watched_selection():
    return Selection(selection_of(0).lengths, Slowdown(COSTS))


def test_drafts_stop_where_their_passes_are_slower_than_the_costs_say():
    drafters = [(0.55, 0.4)]
    assert simulate(selection_of(0), drafters, 4000, slowdown=1.7)[0] < 0.85
    assert simulate(watched_selection(), drafters, 4000, slowdown=1.7)[0] > 0.97


@pytest.mark.parametrize(("rate", "most_plain_passes"), [(0.55, 80), (0.9, 0)])
def test_plain_decoding_gets_few_trials_beside_drafts_that_pay(rate, most_plain_passes):
    assert simulate(watched_selection(), [(rate, 0.4)], 4000)[1][None] <= most_plain_passes


def test_drafts_return_once_a_slowdown_is_over():
    selection, drafters = watched_selection(), [(0.55, 0.4)]
    assert simulate(selection, drafters, 2000, slowdown=1.7)[1][0] < 300
    assert simulate(selection, drafters, 3000)[1][0] > 2300


@pytest.mark.parametrize(("block_size", "is_watched"), [(None, True), (3, False)])
def test_a_block_size_leaves_no_passes_for_a_trial_of_plain_decoding(block_size, is_watched, tiny):
    generator = specdec.load(tiny("t5"), device="cpu")
    if not generator._engine.model.native:
        pytest.skip("needs the C code")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(policy, "SHORT_PASS", 1e9)
        generator.generate(
            SENTENCES[:1], min_new_tokens=80, max_new_tokens=80, block_size=block_size
        )
    selections = generator._engine._policy._selections.values()
    assert any(selection._slowdown for selection in selections) == is_watched


def test_a_stall_of_the_machine_does_not_unseat_a_good_drafter():
    selection = selection_of(0)
    simulate(selection, [(0.8, 0.2)], 100)
    selection.record(0, report([0.9], 1, draft_seconds=1000))
    assert selection.choose() == 0


def test_a_drafter_that_is_too_sure_of_itself_gets_shorter_drafts():
    def threshold(stated):
        length = AdaptiveLength(COSTS, hope=1.0)
        for _ in range(50):
            length.record(report([stated] * 4, 1, draft_seconds=0.1))
        return length.plan(1)[1]

    assert threshold(0.9) > 3 * threshold(0.25)


def test_a_drafter_that_cannot_beat_the_leader_is_never_asked():
    assert 1 not in simulate(selection_of(0, 0.4), [(0.85, 0.1), (1, 3.0)], 3000)[1]


def test_a_drafter_whose_own_work_grows_with_the_batch_is_not_tried_in_a_large_one():
    flat = PassCosts((1, 64), (1.0, 2.0), seconds=0.01)
    selections = [selection_of(0, costs=flat, requests=n, row_seconds=0.005) for n in (1, 16)]
    assert [selection.choose() for selection in selections] == [0, None]


def test_nothing_is_drafted_for_a_verifier_whose_pass_is_quicker_than_python():
    quick = PassCosts(COSTS.tokens, COSTS.costs, seconds=5e-5)
    assert selection_of(0, costs=quick).choose() is None


def test_a_forced_prefix_is_not_credited_to_a_drafter():
    generator = specdec.load("google-t5/t5-small", device="cpu")
    text, prefix = "translate English to German: The house is wonderful.", "Das Haus ist"
    [result] = generator.generate([text], target_prefix=prefix)
    assert (result.text.startswith(prefix), result.passes) == (True, 2)
    assert generator._engine.drafters_used() == "drafted by t5-small.en-de in 50% of passes"


def test_an_idle_drafter_does_not_shrink_a_batch_of_beams():
    def largest_batch(drafter):
        generator = specdec.load("google-t5/t5-small", drafter=drafter, device="cpu")
        sizes, step = [], generator._engine.step
        generator._engine.step = lambda: sizes.append(len(step()))
        generator.generate([ARTICLE[:1200]] * 32, beam=4, batch_size=32, max_new_tokens=2)
        return max(sizes)

    assert largest_batch("auto") == largest_batch("none") == 32


def test_wins_on_one_request_do_not_end_the_pause_of_a_batch(scripted):
    policy = scripted(lambda *_: [])._engine._policy
    batch = [running_row([5], [0], 0, slot=slot).request for slot in range(4)]
    for _ in range(3):
        plan = policy.plan(batch, object)
        policy.record(plan, report([0.9] * plan.rows[0].limit, 0, 0, requests=4))
    for _ in range(100):
        plan = policy.plan(batch[:1], object)
        assert plan.rows[0].limit
        policy.record(plan, report([0.9] * 3, 3, draft_seconds=0.1))
    assert not policy.plan(batch, object).rows[0].limit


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
    options = {"max_new_tokens": 3, "min_new_tokens": 3, "max_source_tokens": 64}
    unbounded = generator.generate(texts, **options)
    with pytest.MonkeyPatch.context() as patch:
        draft = Scripted.draft
        patch.setattr(Scripted, "draft", lambda *a: rows_seen.append(len(a[-1])) or draft(*a))
        bounded = generator.generate(texts, batch_tokens=130, **options)
    assert [each.token_ids for each in bounded] == [each.token_ids for each in unbounded]
    assert rows_seen[0] == 2 < max(rows_seen)


def test_drafts_pay_in_a_batch_whose_passes_mostly_read_long_sources():
    def chosen(cache_cost):
        selection, requests = selection_of(0, requests=64), 64
        for _ in range(16):
            selection.record(None, report([], 0, 0, requests)._replace(cache_cost=cache_cost))
        return selection.choose()

    assert (chosen(0), chosen(30)) == (None, 0)


def test_one_odd_output_does_not_put_a_good_drafter_to_sleep():
    selection, good, useless = selection_of(0), [(0.7, 0.2)], [(0, 0.2)]
    simulate(selection, good, 800)
    while selection.choose() is not None:
        simulate(selection, useless, 1)
    assert simulate(selection, good, 100)[1][0] > 80


@pytest.mark.parametrize(
    ("count", "loading_seconds", "drafts"), [(16, 1e9, 0), (16, 1e-9, 1), (2, 1e9, 1)]
)
def test_a_large_batch_loads_a_drafter_only_once_that_may_be_repaid(
    count, loading_seconds, drafts, tiny, home, monkeypatch
):
    monkeypatch.setattr(patience, "_LOADING_SECONDS", loading_seconds)
    monkeypatch.setattr(policy, "hoped_speed_up", lambda *_: 4.0)
    Untrained(tiny("t5")).save(home / "own")
    generator = specdec.load(tiny("t5"), device="cpu")
    if not generator._engine.model.native:
        pytest.skip("needs the C code")
    generator.generate(SENTENCES[:1] * count, min_new_tokens=8, max_new_tokens=8, batch_size=16)
    assert generator._engine._members.is_loaded(0) == drafts
