"""Seeded property tests: random drafters, block sizes, batches, limits and logit rules."""

import random
from functools import cache

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import assert_greedy
from scripted import Scripted
from tiny import SENTENCES

import specdec

TOKENS = st.integers(3, 140)


@st.composite
def logit_rules(draw, likely_tokens):
    """Settings that both sides spell alike. Bans are drawn from what the model likes to say."""
    longest = draw(st.integers(1, 24))
    likely = st.sampled_from(likely_tokens)
    optional = {
        "min_new_tokens": st.integers(0, longest),
        "no_repeat_ngram_size": st.integers(1, 4),
        "repetition_penalty": st.sampled_from([0.7, 1.3, 3.0]),
        "forced_bos_token_id": st.just(141),
        "forced_eos_token_id": st.just(142),
        "bad_words_ids": st.lists(st.lists(likely, min_size=1, max_size=3), min_size=1, max_size=6),
        "suppress_tokens": st.lists(likely, min_size=1, max_size=3),
    }
    if longest > 2:  # where a ban meets a forced token, transformers is left with no token at all
        optional["begin_suppress_tokens"] = st.lists(likely, min_size=1, max_size=6)
    return draw(st.fixed_dictionaries({"max_new_tokens": st.just(longest)}, optional=optional))


class RandomTrees(Scripted):
    """Grows chains or trees whose tokens are right with the chance `accuracy`."""

    def configure(self, answers, accuracy, branching, seed):
        self.answers, self.accuracy, self.branching = answers, accuracy, branching
        self.random = random.Random(seed)

    def draft(self, state, rows):
        size = self.random.randint(0, 12)
        trees = [self._tree(self.answers[tuple(state[r.slot])], r, size) for r in rows]
        tokens, parents = (
            torch.tensor(part, dtype=torch.long) for part in zip(*trees, strict=True)
        )
        lengths = torch.tensor([self.random.randint(0, size) for _ in rows])
        return specdec.Draft(tokens, lengths, parents if self.branching else None)

    def _tree(self, answer, row, size):
        tokens, parents, depths = [], [], {-1: len(row.tokens) - 2}
        for index in range(size):
            parent = (
                self.random.randint(max(index - 3, -1), index - 1) if self.branching else index - 1
            )
            depth = depths[index] = depths[parent] + 1
            right = depth < len(answer) and self.random.random() < self.accuracy
            tokens.append(answer[depth] if right else self.random.randint(-2, 145))
            parents.append(parent)
        return tokens, parents


@pytest.fixture(scope="module")
def subject(tiny, reference):
    @cache
    def load(name):
        drafter = RandomTrees()
        outputs = (reference(name).greedy(text, max_new_tokens=12) for text in SENTENCES[:6])
        likely = {token for output in outputs for token in output.tokens} - {0, 1, 2, 141, 142}
        return specdec.load(tiny(name), drafter=drafter, device="cpu"), drafter, sorted(likely)

    return load


@pytest.mark.parametrize("name", ["bart", "t5-gated", "m2m100"])
@settings(max_examples=60)
@given(data=st.data())
def test_strict_output_is_greedy_whatever_is_drafted(name, subject, reference, data):
    generator, drafter, likely = subject(name)
    rules = data.draw(logit_rules(likely))
    texts = data.draw(st.lists(st.sampled_from(SENTENCES[:6]), min_size=1, max_size=4))
    expected = [reference(name).greedy(text, **rules) for text in texts]
    sources = (tuple(reference(name).tokenizer(text)["input_ids"]) for text in texts)
    drafter.configure(
        {source: each.tokens for source, each in zip(sources, expected, strict=True)},
        accuracy=data.draw(st.sampled_from([0.9, 0.6, 1.0, 0.0])),
        branching=data.draw(st.booleans()),
        seed=data.draw(st.integers(0, 1000)),
    )
    block_size, batch_size = data.draw(st.none() | st.integers(1, 12)), data.draw(st.integers(1, 4))
    results = generator.generate(texts, block_size=block_size, batch_size=batch_size, **rules)
    for result, each in zip(results, expected, strict=True):
        assert_greedy(result, each)
        assert 1 <= result.passes <= len(result.token_ids)


@settings(max_examples=30)
@given(
    draft=st.lists(TOKENS, min_size=1, max_size=6),
    beta=st.integers(2, 300),
    tau=st.floats(0, 8),
    text=st.sampled_from(SENTENCES[:6]),
)
def test_relaxed_output_is_what_a_token_by_token_reading_of_the_rule_gives(
    scripted, reference, draft, beta, tau, text
):
    theirs = reference("t5")
    source = theirs.tokenizer(text, return_tensors="pt")
    expected, place = [], 0
    while len(expected) < 10 and 1 not in expected:
        history = torch.tensor([[0, *expected]])
        log_probs = theirs.model(**source, decoder_input_ids=history).logits[0, -1].log_softmax(-1)
        top = log_probs.topk(min(beta, len(log_probs)))
        drafted = draft[place] if place < len(draft) and len(expected) < 9 else None
        kept = drafted in top.indices.tolist() and top.values[0] - log_probs[drafted] <= tau
        expected.append(drafted if kept else top.indices[0].item())
        place = place + 1 if kept else 0
    [result] = scripted(lambda *_: draft, "t5").generate(
        [text], beta=beta, tau=tau, block_size=6, max_new_tokens=10
    )
    assert result.token_ids == expected
