import math

import pytest
from reference import assert_greedy
from scripted import running_row
from tiny import ARTICLE, SENTENCES

import specdec
from specdec.decoding.logit_rules import LogitRules
from specdec.drafters.copy import CopyDrafter, source_origin

START, EOS = 0, 2
FILLER = list(range(100, 300))


def copied(source, output, limit=3, min_confidence=0.0, **rules):
    rules = LogitRules(START, (EOS,), 100, **rules)
    row = running_row(source, [START, *output], limit, min_confidence, rules, slot=3)
    drafter = CopyDrafter(source_origin(None))
    drafter.start([row])
    [block] = drafter.draft([row])
    end = 0
    for index, parent in enumerate(block.parents):  # the likeliest come first
        if parent == end:
            end = index
    return block.draft_to(end)


def test_copy_continues_the_longest_match():
    source = [*FILLER[:50], 7, 8, 20, 21, 22, *FILLER[50:], 5, 6, 7, 8, 30, 31, 32]
    assert copied(source, [99, 5, 6, 7, 8]) == [30, 31, 32]


def test_copy_picks_up_after_a_changed_token():
    assert copied(FILLER, [150, 151, 152, 99, 154]) == [155, 156, 157]


def test_copy_stops_at_eos_and_at_its_limit():
    assert copied([*FILLER, EOS], [297, 298], limit=9) == [299, EOS]
    assert copied(FILLER, [150, 151], limit=0) == []


def test_copy_drafts_what_is_forced_and_nothing_that_is_banned():
    assert copied(FILLER, [], forced_first_token=150)[0] == 150
    assert 153 not in copied(FILLER, [150, 151], suppress_tokens=(153,))


def test_copy_drafts_nothing_when_it_has_no_idea():
    assert copied(FILLER, [7, 8, 9], min_confidence=0.15) == []


@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_model_drafting_for_itself_is_always_right(batch_size, tiny):
    generator = specdec.load(tiny("t5"), drafter=tiny("t5"), device="cpu")
    options = {"max_new_tokens": 23, "no_repeat_ngram_size": 2, "forced_bos_token_id": 9}
    for result in generator.generate(SENTENCES[:7], block_size=4, batch_size=batch_size, **options):
        assert result.passes == math.ceil(len(result.token_ids) / 5)


@pytest.mark.parametrize(
    "difference", [{"max_position_embeddings": 12}, {"vocab_size": 380}, {"vocab_size": 450}]
)
def test_a_model_drafter_with_fewer_positions_or_another_table_size(difference, tiny, reference):
    generator = specdec.load(tiny("bart"), drafter=tiny("bart", **difference), device="cpu")
    lengths = {"min_new_tokens": 30, "max_new_tokens": 30}
    [result] = generator.generate([ARTICLE], block_size=4, max_source_tokens=64, **lengths)
    assert_greedy(result, reference("bart").greedy(ARTICLE, **lengths))


@pytest.mark.parametrize("drafter", [3, None, object(), CopyDrafter, "copyy/no/such"])
def test_what_is_not_a_drafter_is_refused(drafter, tiny):
    with pytest.raises(specdec.SpecDecError, match="copy"):
        specdec.load(tiny("bart"), drafter=drafter)
