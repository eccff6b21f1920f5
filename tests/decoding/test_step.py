"""The eager step, with drafters that are right, wrong and hostile."""

import math

import pytest
import torch
from reference import assert_greedy
from scripted import Scripted, following, other_than
from tiny import ARTICLE, POSITIONS, SENTENCES

import specdec

TEXT = SENTENCES[1]
BOS, PAD, EOS = 0, 1, 2
K = 5
# Long enough for several blocks, with no early EOS.
LONG = {"min_new_tokens": 19, "max_new_tokens": 20}
ANYTHING_GOES = {"beta": 10_000, "tau": 1e9}
RULES = pytest.mark.parametrize("rule", [{}, ANYTHING_GOES], ids=["strict", "relaxed"])


@pytest.fixture(scope="module")
def greedy(reference):
    return reference("bart").greedy(TEXT, **LONG)


def test_an_eos_inside_an_accepted_block_ends_the_output(scripted, reference):
    text, expected = next(
        (text, expected)
        for text in SENTENCES
        if 2 < len((expected := reference("bart").greedy(text, max_new_tokens=40)).tokens) < 40
    )
    generator = scripted(following([*expected.tokens, 10, 10, 10]))
    for rule in ({}, ANYTHING_GOES):
        [result] = generator.generate([text], block_size=50, **rule)
        assert_greedy(result, expected)
        assert (result.passes, result.finish_reason) == (1, "eos")


@pytest.mark.parametrize("name", ["bart", "t5"])  # BART forces an EOS at the limit, T5 does not
@pytest.mark.parametrize("limit", range(1, K + 3))
def test_a_limit_inside_a_block(name, limit, scripted, reference):
    unlimited = reference(name).greedy(TEXT, **LONG).tokens
    lengths = {"max_new_tokens": limit, "min_new_tokens": limit}
    [result] = scripted(following(unlimited), name).generate([TEXT], block_size=K, **lengths)
    assert_greedy(result, reference(name).greedy(TEXT, **lengths))
    assert (len(result.token_ids), result.finish_reason) == (limit, "length")


@pytest.mark.parametrize("wrong_at", range(K + 1))
def test_a_drafter_that_is_first_wrong_at_each_position(wrong_at, scripted, greedy):
    [result] = scripted(following(greedy.tokens, wrong_at)).generate([TEXT], block_size=K, **LONG)
    assert_greedy(result, greedy)
    assert result.passes == math.ceil(20 / (wrong_at + 1))


@pytest.mark.parametrize("draft", [[], [PAD] * K, [EOS] * K, [-1, 5], [10**9], [7] * 500])
def test_useless_drafts_do_no_harm(draft, scripted, greedy):
    [result] = scripted(lambda *_: draft).generate([TEXT], block_size=K, **LONG)
    assert_greedy(result, greedy)


def test_a_draft_longer_than_the_block_size_is_cut(scripted, greedy):
    generator = scripted(lambda source, output, limit: greedy.tokens[len(output) :])
    assert generator.generate([TEXT], block_size=3, **LONG)[0].passes == 5


@RULES
def test_an_early_eos_is_rejected(rule, scripted):
    [result] = scripted(lambda *_: [EOS]).generate([TEXT], min_new_tokens=9, **rule)
    assert len(result.token_ids) > 9
    assert EOS not in result.token_ids[:9]


@RULES
def test_a_draft_that_repeats_its_own_trigram_is_rejected_there(rule, scripted):
    generator = scripted(lambda source, output, limit: [] if output else [10, 11, 12] * 3)
    [result] = generator.generate([TEXT], block_size=9, no_repeat_ngram_size=3, **LONG, **rule)
    trigrams = [tuple(result.token_ids[i : i + 3]) for i in range(18)]
    assert len(set(trigrams)) == len(trigrams)
    if rule:
        assert result.token_ids[:5] == [10, 11, 12, 10, 11]


def test_a_forced_first_token_is_forced_only_there(scripted, reference):
    settings = {"forced_bos_token_id": 77, **LONG}
    expected = reference("bart").greedy(TEXT, **settings)
    for guess in (following(expected.tokens), lambda *_: [77, 77], lambda *_: [78]):
        assert_greedy(scripted(guess).generate([TEXT], block_size=2, **settings)[0], expected)


@pytest.mark.parametrize("name", ["t5", "bart"])
def test_very_short_and_very_long_sources_in_one_batch(name, tiny):
    generator = specdec.load(tiny(name), device="cpu")
    texts = ["a", ARTICLE[: 700 if name == "t5" else 100], "a"]
    for text, result in zip(texts, generator.generate(texts, **LONG), strict=True):
        [alone] = generator.generate([text], **LONG)
        assert result.token_ids == alone.token_ids
        assert result.log_probs == pytest.approx(alone.log_probs, abs=1e-3)


def test_a_block_that_would_cross_the_last_position_is_clipped(scripted, reference):
    lengths = {"min_new_tokens": POSITIONS, "max_new_tokens": POSITIONS}
    expected = reference("bart").greedy(TEXT, **lengths)
    generator = scripted(lambda source, output, limit: [*expected.tokens[len(output) :], 5, 5, 5])
    [result] = generator.generate(
        [TEXT], block_size=25, min_new_tokens=POSITIONS, max_new_tokens=5000
    )
    assert_greedy(result, expected)


def test_outputs_longer_than_the_first_cache_allocation(scripted, reference):
    lengths = {"min_new_tokens": 150, "max_new_tokens": 150}
    expected = reference("t5").greedy(TEXT, **lengths)
    [result] = scripted(following(expected.tokens, 4), "t5").generate([TEXT], **lengths)
    assert_greedy(result, expected)


@pytest.mark.parametrize(("block_size", "most"), [(None, 0.25), (8, 1.0)])
def test_only_the_default_block_size_backs_off(block_size, most, scripted, reference):
    lengths = {"min_new_tokens": 150, "max_new_tokens": 150}
    expected, limits = reference("t5").greedy(TEXT, **lengths), []

    def always_wrong(source, output, limit):
        limits.append(limit)
        return [other_than(expected.tokens[len(output)])] * limit

    [result] = scripted(always_wrong, "t5").generate([TEXT], block_size=block_size, **lengths)
    assert result.passes == 150
    late = limits[40:140]
    assert 0 < sum(map(bool, late)) <= most * len(late)
    assert block_size is None or set(late) == {block_size}


def test_drafting_picks_up_again_after_backing_off(scripted, reference):
    lengths = {"min_new_tokens": 150, "max_new_tokens": 150}
    tokens = reference("t5").greedy(TEXT, **lengths).tokens

    def wrong_at_first(source, output, limit):
        return following(tokens, 0 if len(output) < 40 else None)(source, output, limit)

    assert scripted(wrong_at_first, "t5").generate([TEXT], **lengths)[0].passes < 80


def test_a_drafter_sees_the_verifiers_states_once_each(tiny, reference, greedy):
    class Watcher(Scripted):
        def start(self, state, rows):
            self.encoder_states, self.decoder_states = rows[0].states, []
            return super().start(state, rows)

        def draft(self, state, rows):
            self.decoder_states.append(rows[0].states)
            assert sum(map(len, self.decoder_states)) == len(rows[0].tokens) - 1
            return super().draft(state, rows)

    watcher = Watcher(following(greedy.tokens, wrong_at=2))
    specdec.load(tiny("bart"), drafter=watcher, device="cpu").generate([TEXT], **LONG)
    seen = torch.cat(watcher.decoder_states)
    theirs = reference("bart").model.model(
        **reference("bart").tokenizer(TEXT, return_tensors="pt"),
        decoder_input_ids=torch.tensor([[EOS, *greedy.tokens][: len(seen)]]),
    )
    close = {"atol": 1e-4, "rtol": 0}
    torch.testing.assert_close(watcher.encoder_states, theirs.encoder_last_hidden_state[0], **close)
    torch.testing.assert_close(seen, theirs.last_hidden_state[0], **close)


@pytest.mark.parametrize(
    "draft",
    [
        [[1, 2]],
        specdec.Draft(torch.tensor([1, 2]), torch.tensor([2])),
        specdec.Draft(torch.tensor([[1], [2]]), torch.tensor([1, 1])),
        specdec.Draft(torch.tensor([[1.5]]), torch.tensor([1])),
        specdec.Draft(torch.tensor([[1]]), torch.tensor([1]), parents=torch.tensor([[-1, 0]])),
    ],
)
def test_a_malformed_draft_is_a_clear_error(draft, tiny):
    drafter = Scripted()
    drafter.draft = lambda state, rows: draft
    with pytest.raises(specdec.SpecDecError, match="Draft"):
        specdec.load(tiny("bart"), drafter=drafter, device="cpu").generate([TEXT])
