"""The default block size, on made-up costs and with no clock."""

import math

import pytest
from tiny import ARTICLE, SENTENCES

from specdec.decoding.block_size import Outcome
from specdec.decoding.costs import PassCosts
from specdec.decoding.economy import EconomicalSizes

# Six tokens are almost free, and past those each costs a sixth of a plain pass.
COSTS = PassCosts((1, 6, 12), (1.0, 1.1, 2.1), seconds=1.0)


def test_costs_between_and_beyond_those_that_were_timed():
    assert list(map(COSTS.of, (1, 3, 9, 18))) == pytest.approx([1, 1.04, 1.6, 3.1])


def test_a_token_must_be_worth_its_row():
    sizes = EconomicalSizes(COSTS)
    assert sizes.least_chance([[0.9, 0.5, 0.1, 0.1, 0.05, 0.04, 0.04]]) == 0.05
    assert sizes.least_chance([[0.9] * 9 + [0.1]]) == 0.9
    assert sizes.least_chance([[0.01]]) == math.inf


def test_speculation_shrinks_away_in_a_full_batch():
    sizes = EconomicalSizes(COSTS)
    alone, few, many = (sizes.allow(range(rows))[0] for rows in (1, 3, 64))
    assert alone.min_confidence < few.min_confidence < many.min_confidence
    assert (bool(few.limit), many.limit) == (True, 0)


@pytest.mark.parametrize("draft_seconds", [0.05, 0.3, 2.0])
def test_a_useless_drafter_costs_under_a_twentieth(draft_seconds):
    sizes, spent, passes = EconomicalSizes(COSTS), 0.0, 2000
    for _ in range(passes):
        [allowance] = sizes.allow([0])
        stated = [0.9**depth for depth in range(1, allowance.limit + 1)]
        verified = [chance for chance in stated if chance >= sizes.least_chance([stated])]
        seconds = draft_seconds if allowance.limit else 0
        sizes.record({0: Outcome(verified, kept=0)}, seconds)
        spent += COSTS.of(1 + len(verified)) + seconds
    assert passes < spent < 1.05 * passes


def test_wins_on_one_row_do_not_end_the_pause_of_a_batch():
    sizes = EconomicalSizes(COSTS)
    assert sizes.allow(range(4))[0].limit
    sizes.record(dict.fromkeys(range(4), Outcome([0.9], kept=0)), draft_seconds=5)
    for _ in range(100):
        assert sizes.allow([0])[0].limit
        sizes.record({0: Outcome([0.9] * 3, kept=3)}, draft_seconds=0.1)
    sizes._made = sizes._made_plainly  # so that only the pause can be the reason
    assert not sizes.allow(range(4))[0].limit


def test_batch_tokens_bound_the_rows_and_change_no_output(scripted):
    texts, rows_seen = [ARTICLE[:900]] * 3 + SENTENCES[:1] * 6, []
    generator = scripted(lambda *_: [])
    unbounded = generator.generate(texts, max_new_tokens=3, min_new_tokens=3)
    drafter = generator._models.drafter
    with pytest.MonkeyPatch.context() as patch:
        draft = drafter.draft
        patch.setattr(
            drafter, "draft", lambda s, rows: rows_seen.append(len(rows)) or draft(s, rows)
        )
        bounded = generator.generate(texts, max_new_tokens=3, min_new_tokens=3, batch_tokens=130)
    assert [each.token_ids for each in bounded] == [each.token_ids for each in unbounded]
    assert rows_seen[0] == 2 < max(rows_seen)
