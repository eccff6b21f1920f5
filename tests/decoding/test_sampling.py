"""Sampling as users meet it: seeds, several samples, options and the command."""

import json
import math
import re

import numpy as np
import pytest
import torch
import transformers
from exact import SIGNIFICANCE, p_value
from hypothesis import given
from hypothesis import strategies as st
from reference import assert_greedy
from scripted import following
from tiny import DATA, SENTENCES

import specdec
from specdec.decoding.sampler import SamplingSettings, draw, race_numbers
from specdec.model.transformer import EncoderDecoder

SEEDED = {"sample": True, "seed": 7, "max_new_tokens": 12}


def tokens(results):
    return [result.token_ids for result in results]


@pytest.fixture(scope="module")
def drafted(tiny):
    return specdec.load(tiny("bart"), drafter=tiny("bart", seed=1), device="cpu")


@pytest.mark.parametrize("more", [{}, {"lenience": 0.3}, {"num_samples": 3, "top_p": 0.9}])
def test_a_line_does_not_depend_on_the_rest_of_its_batch(more, drafted):
    options = SEEDED | more
    alone = tokens(drafted.generate(SENTENCES[:7], batch_size=1, **options))
    assert tokens(drafted.generate(SENTENCES[:7], batch_size=5, **options)) == alone
    among_others = tokens(drafted.generate(["", "other", *SENTENCES[2:5]], **options))
    count = more.get("num_samples", 1)
    assert among_others[2 * count :] == alone[2 * count : 5 * count]


def test_seeds_and_equal_lines_give_other_samples(bart):
    seeds = [{"seed": 0}, {"seed": 2**64 - 1}, {"seed": None}, {"seed": None}]
    torch_state = torch.get_rng_state()
    runs = [bart.generate(SENTENCES[:1] * 2, **SEEDED | seed, min_new_tokens=9) for seed in seeds]
    assert len({tuple(each) for run in runs for each in tokens(run)}) == 8
    assert torch.equal(torch.get_rng_state(), torch_state)


def test_a_drafter_that_states_no_distribution_changes_no_sample(scripted, tiny):
    [plain] = specdec.load(tiny("bart"), drafter="none").generate(SENTENCES[:1], **SEEDED)
    for wrong_at in (0, 2, None):
        generator = scripted(following(plain.token_ids, wrong_at))
        [result] = generator.generate(SENTENCES[:1], block_size=3, **SEEDED)
        assert result.token_ids == plain.token_ids
        assert result.log_probs == pytest.approx(plain.log_probs, abs=1e-4)
    assert result.passes == math.ceil(len(plain.token_ids) / 4)


def test_a_model_that_drafts_for_itself_is_always_kept(tiny):
    generator = specdec.load(tiny("t5"), drafter=tiny("t5"), device="cpu")
    options = {"temperature": 1.3, "top_k": 20, "top_p": 0.9, "no_repeat_ngram_size": 1}
    for result in generator.generate(SENTENCES[:6], block_size=4, **SEEDED, **options):
        assert result.passes == math.ceil(len(result.token_ids) / 5)


@pytest.mark.parametrize(
    "narrow",
    [{"temperature": 0}, {"temperature": 1e-300}, {"top_k": 1}, {"top_p": 1e-9, "lenience": 0.1}],
    ids=str,
)
def test_temperature_0_and_its_like_are_greedy(narrow, drafted, reference):
    results = drafted.generate(SENTENCES[:4], **SEEDED, **narrow)
    for text, result in zip(SENTENCES, results, strict=False):
        assert_greedy(result, reference("bart").greedy(text, max_new_tokens=12))


@pytest.mark.parametrize("batch_size", [1, 3, 16])
def test_samples_of_a_source_share_one_encoder_pass(batch_size, drafted, monkeypatch):
    encoded, start = [], EncoderDecoder._store
    monkeypatch.setattr(
        EncoderDecoder, "_store", lambda *given: encoded.extend(given[-1]) or start(*given)
    )
    texts = [SENTENCES[0], "", *SENTENCES[1:3]]
    results = drafted.generate(texts, num_samples=5, batch_size=batch_size, **SEEDED)
    assert len(encoded) == 2 * 3  # the verifier's and the drafter's
    assert [result.passes > 0 for result in results] == [True] * 5 + [False] * 5 + [True] * 10
    assert tokens(results[::5]) == tokens(drafted.generate(texts, **SEEDED))


@given(st.lists(st.sampled_from(["a b", "b a", "a", "of the"]), max_size=9), st.integers(1, 4))
def test_equal_sources_in_any_order_get_their_own_encoding(bart, texts, batch_size):
    results = bart.generate(texts, batch_size=batch_size, max_new_tokens=1)
    solo = {text: bart.generate([text], max_new_tokens=1)[0].log_probs for text in set(texts)}
    assert [r.log_probs for r in results] == [pytest.approx(solo[t], abs=1e-4) for t in texts]


@given(st.integers(0, 99), st.floats(0.2, 5), st.integers(1, 3000), st.floats(0.01, 0.99))
def test_the_distribution_is_that_of_transformers(seed, temperature, top_k, top_p):
    scores = torch.randn(3, 2000, generator=torch.Generator().manual_seed(seed))
    scores[:, :5] = -math.inf
    expected = transformers.TemperatureLogitsWarper(temperature)(None, scores)
    expected = transformers.TopKLogitsWarper(top_k)(None, expected)
    expected = transformers.TopPLogitsWarper(top_p)(None, expected).softmax(-1)
    settings = SamplingSettings(seed=0, temperature=temperature, top_k=top_k, top_p=top_p)
    ours = settings.distribution(scores)
    # Rounding can move the edge of a nucleus of hundreds by one token.
    assert (ours - expected).abs().sum(dim=1).max() <= 1e-4 + 2 * expected[expected > 0].min()
    assert ((ours > 0) != (expected > 0)).sum() <= 1


def test_draws_across_and_within_buckets():
    chances = {0: 0.05, 255: 0.3, 256: 0.1, 300: 0.25, 301: 0.2, 599: 0.1}
    weights = torch.zeros(600)
    weights[list(chances)] = 7 * torch.tensor(list(chances.values()))
    stream = np.random.default_rng(0)
    numbers = np.array([race_numbers(stream, weights.shape[-1]) for _ in range(4000)], np.float32)
    drawn = draw(weights.expand(4000, -1), torch.from_numpy(numbers))
    assert p_value(drawn.tolist(), chances) > SIGNIFICANCE


class Stating:
    def __init__(self, probabilities):
        self.probabilities = probabilities

    def start(self, state, rows):
        return None

    def draft(self, state, rows):
        return specdec.Draft.from_lists([[9]], probabilities=[[self.probabilities]])


@pytest.mark.parametrize("value", [0.0, -1.0, math.nan, math.inf])
def test_probabilities_that_mean_nothing_count_for_nothing(value, tiny, bart):
    generator = specdec.load(tiny("bart"), drafter=Stating(torch.full([400], value)))
    assert tokens(generator.generate(["a"], **SEEDED)) == tokens(bart.generate(["a"], **SEEDED))


def test_probabilities_of_another_size_are_refused(tiny):
    generator = specdec.load(tiny("bart"), drafter=Stating(torch.ones(3)))
    with pytest.raises(specdec.SpecDecError, match=r"\[rows, k, 400\]"):
        generator.generate(["a"], **SEEDED)


def test_the_command_names_a_seed_that_repeats_its_run(command, tiny, bart):
    flags = ["generate", tiny("bart"), "-i", DATA / "sentences.en", "--format", "jsonl", "--sample"]
    flags += ["--num-samples", 2, "--max-new-tokens", 6, "--lenience", 0.5, "--top-k", 9]
    code, out, err = command(*flags)
    assert code == 0
    [seed] = re.findall(r"--seed (\d+), lenience \(lossy\)", err)
    assert command(*flags, "--seed", seed)[1] == out
    options = {"num_samples": 2, "max_new_tokens": 6, "lenience": 0.5, "top_k": 9}
    expected = bart.generate(SENTENCES, sample=True, seed=int(seed), **options)
    assert [json.loads(line)["token_ids"] for line in out.splitlines()] == tokens(expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--sample --beta 3", "cannot go with --sample"),
        ("--sample --tau 1", "cannot go with --sample"),
        ("--top-p 0.9", "--top-p needs --sample"),
        ("--top-k 5", "--top-k needs --sample"),
        ("--temperature 1", "--temperature needs --sample"),
        ("--lenience 0.5", "--lenience needs --sample"),
        ("--seed 0", "--seed needs --sample"),
        ("--num-samples 2", "--num-samples needs --sample"),
        ("--sample --temperature 0 --lenience 0.5", "--lenience changes nothing"),
        ("--sample --temperature -1", "--temperature must"),
        ("--sample --temperature nan", "--temperature must"),
        ("--sample --top-p 0", "--top-p must"),
        ("--sample --top-p 1.1", "--top-p must"),
        ("--sample --top-k 0", "--top-k must"),
        ("--sample --lenience 0", "--lenience must"),
        ("--sample --lenience 2", "--lenience must"),
        ("--sample --seed -1", "--seed must"),
        ("--sample --num-samples 0", "--num-samples must"),
    ],
)
def test_a_mistake_is_one_line_before_any_model_loads(flags, message, command):
    code, out, err = command("generate", "no/such-model", *flags.split())
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err
